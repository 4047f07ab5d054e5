"""A small kernel in PTX, with its inputs and the results that the manual defines for them."""

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

UNWRITTEN = 0xA5  # each byte of an output, before the kernel runs


@dataclass
class Expected:
    """An element must have these bits, or be nearer than its `slack`. Any NaN does for a NaN."""

    values: np.ndarray
    slack: object = 0.0  # It is infinite where the manual defines no result.
    label: str = ""
    operands: tuple = ()  # to show beside a wrong element

    def allows(self, got):
        is_allowed = same_bits(got, self.values) | np.isinf(self.slack)
        if got.dtype.kind in "iu":
            return is_allowed
        with np.errstate(all="ignore"):
            x, y = got.astype(np.float64), self.values.astype(np.float64)
            return is_allowed | (abs(x - y) < self.slack) | (np.isnan(x) & np.isnan(y))

    def describe(self, name, is_wrong, **results):
        at = tuple(np.argwhere(is_wrong)[0].tolist())
        shown = {**results, "the manual": self.values}
        given = ", ".join(str(each[at[0]].tolist()) for each in self.operands)
        return (
            f"{self.label or name}: {is_wrong.sum()} of {is_wrong.size} differ. At {list(at)}"
            f"{f', for {given}' * bool(given)}: "
            + ", ".join(f"{who} gives {values[at].item()}" for who, values in shown.items())
        )


def same_bits(a, b):
    return a.view(f"u{a.itemsize}") == b.view(f"u{b.itemsize}")


@dataclass
class Case:
    """In the body, `%x` points to the buffer `x`, and `%my_x` to the row for this thread.
    `%tile` is the address of `shared` bytes, and `%p`, `%h`, `%r` and `%d` are free registers."""

    body: str
    inputs: dict = field(default_factory=dict)
    expected: dict = field(default_factory=dict)
    threads: int | tuple = 32
    blocks: int | tuple = 1
    shared: int = 16
    dynamic_shared: int = 0
    module: str = ""  # variables and functions
    arch: str = "sm_80"  # the oldest that has its instructions
    clues: set = field(default_factory=set)  # that the interpreter may give, though all is well

    def __post_init__(self):
        self.expected = {
            name: each if isinstance(each, Expected) else Expected(np.ascontiguousarray(each))
            for name, each in self.expected.items()
        }
        self.grid, self.block = (
            (size, 1, 1) if isinstance(size, int) else size for size in (self.blocks, self.threads)
        )

    def buffers(self):
        """New ones, in the order of the kernel's parameters."""
        found = {name: np.array(values, order="C") for name, values in self.inputs.items()}
        for name, each in self.expected.items():
            if name not in found:
                found[name] = np.empty(each.values.shape, each.values.dtype)
                found[name].view(np.uint8).fill(UNWRITTEN)
        return found

    def ptx(self):
        buffers = self.buffers()
        pointers = (
            f""".reg .b64 %{name}, %my_{name};
            ld.param.u64 %{name}, [{name}_pointer];
            cvta.to.global.u64 %{name}, %{name};
            mad.wide.u32 %my_{name}, %index, {values[0].nbytes}, %{name};
            """
            for name, values in buffers.items()
        )
        text = f"""
            .version 8.4
            .target {self.arch}
            .address_size 64
            {self.module}
            .visible .entry test({", ".join(f".param .u64 {name}_pointer" for name in buffers)}) {{
            .reg .pred %p<8>;
            .reg .b16 %h<16>;
            .reg .b32 %r<160>, %thread, %lane, %warp, %block, %index, %tile;
            .reg .b64 %d<24>;
            .shared .align 1024 .b8 tile[{self.shared}];
            mov.u32 %thread, %tid.x;
            mov.u32 %block, %ctaid.x;
            mov.u32 %lane, %laneid;
            mov.u32 %tile, tile;
            shr.u32 %warp, %thread, 5;
            mad.lo.u32 %index, %block, {self.block[0]}, %thread;
            {"".join(pointers)}
            {self.body}
            ret;
            }}
        """
        return "\n".join(line.strip() for line in text.splitlines())

    def mistakes(self, results):
        return [
            expected.describe(name, is_wrong, it=results[name])
            for name, expected in self.expected.items()
            if (is_wrong := ~expected.allows(results[name])).any()
        ]


@dataclass
class Recipe:
    """A case that is built only when it is run, since its expected values take time."""

    name: str
    build: Callable
    is_soak: bool = False

    def case(self, seed=0):
        return self.build(np.random.default_rng([seed, zlib.crc32(self.name.encode())]))


def recipes(build, **choices):
    """One for each combination of the choices."""
    return [
        Recipe(
            "-".join(str(x) for x in (build.__name__, *values) if x != ""),
            partial(build, **dict(zip(choices, values, strict=True))),
        )
        for values in itertools.product(*choices.values())
    ]
