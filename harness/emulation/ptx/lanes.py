"""Make an instruction's handler from its formula: a few statements of C, for one lane."""

import ctypes
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness.emulation.building import built, cache_folder, digest, host_compiler, run_tool
from harness.emulation.ptx.interface import (
    CORE,
    FLAGS,
    address_of_function,
    build_key,
    core,
    core_file,
)

OUTPUTS, INPUTS = "dpqr", "abce"  # a formula's variables, in the order of the operands
FLOATS = ("f16", "bf16", "f32", "f64")
_HOST_ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}

_PARAMETERS = (
    "char *registers, const s32 *operands, u32 lanes, struct Warp *warp, "
    "const Instruction *next, const Instruction *end"
)
_GO_ON = "if (next != end) next->run(registers, next->operands, lanes, warp, next + 1, end);"


class Formula(NamedTuple):
    """`outputs` and `inputs` are the variables' types. For a pair such as `f16x2`, the code runs
    on each half. It may also use `lane`, the mask `lanes`, and `A[n]` for `a` in another lane."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    code: str
    flushes: bool = False  # `.ftz`
    rounding: str = "rn"  # of the host's own arithmetic
    before: str = ""  # once for the warp


class Handler(NamedTuple):
    """A formula, for operands of certain kinds."""

    formula: Formula
    # For each operand: `u32` or `u64` for the width of its register, `!` for a negated predicate,
    # or a number that is compiled in.
    operands: tuple[str | int, ...]

    def source(self) -> str:
        """A C function, but for its name."""
        formula, split = self.formula, len(self.formula.outputs)
        outputs = list(zip(OUTPUTS, formula.outputs, self.operands[:split], strict=False))
        inputs = list(zip(INPUTS, formula.inputs, self.operands[split:], strict=False))
        lines = [f"{kind} {name.upper()}[WARP] = {{0}};" for name, _, kind in outputs]
        for n, (name, _, kind) in enumerate(inputs, start=split):
            if isinstance(kind, int):
                lines.append(f"static const u32 {name.upper()}[] = {{[0 ... WARP - 1] = {kind}}};")
                continue
            width = "u64" if kind == "u64" else "u32"
            lines.append(f"const {width} *{name.upper()} = (void *)(registers + operands[{n}]);")
            if kind == "!":
                lines.append(
                    f"pred not_{name}[WARP]; FOR_LANES(n) not_{name}[n] = !{name.upper()}[n];"
                )
                lines.append(f"{name.upper()} = not_{name};")
        if mode := _HOST_ROUNDING.get(formula.rounding):
            lines.append(f"fesetround({mode});")
        lines += [formula.before, "FOR_LANES(lane) {"]
        for half in range(1 + any(x.endswith("x2") for x in formula.outputs + formula.inputs)):
            lines += ["{", *(self._read(*each, half) for each in inputs)]
            lines += [f"{type_.removesuffix('x2')} {name};" for name, type_, _ in outputs]
            lines += [f"{formula.code};", *(self._write(*each[:2], half) for each in outputs), "}"]
        lines.append("}")
        for n, (name, _, kind) in enumerate(outputs):
            lines.append(f"{kind} *target{n} = (void *)(registers + operands[{n}]);")
            lines.append(f"COMMIT(target{n}, {name.upper()}, lanes);")
        lines += ["fesetround(FE_TONEAREST);"] * bool(mode)
        return "\n".join([f"({_PARAMETERS}) {{", *lines, _GO_ON, "}"])

    def _read(self, name: str, type_: str, kind: str | int, half: int) -> str:
        element, bits = type_.removesuffix("x2"), f"{name.upper()}[lane]"
        if isinstance(kind, int):
            bits = str(kind)
        if element != type_:
            bits = f"({bits} >> {16 * half} & 0xffff)"
        if element in FLOATS:
            bits = f"read_{element}({self._flushed(element, bits)})"
        return f"{element} {name} = {bits};"

    def _write(self, name: str, type_: str, half: int) -> str:
        element, bits = type_.removesuffix("x2"), name
        if element in FLOATS:
            bits = self._flushed(element, f"write_{element}({name})")
        if element != type_:
            return f"{name.upper()}[lane] |= (u32)(u16){bits} << {16 * half};"
        return f"{name.upper()}[lane] = {bits};"

    def _flushed(self, type_: str, bits: str) -> str:
        return f"flush_{type_}({bits})" if self.formula.flushes else bits


_loaded: dict[Handler, int] = {}


def addresses_of(handlers: Collection[Handler]) -> dict[Handler, int]:
    """Those that no run has needed before are compiled now, together."""
    sources = {each: each.source() for each in handlers if each not in _loaded}
    names = {each: f"handler_{digest(build_key(), source)}" for each, source in sources.items()}
    index = cache_folder() / "handlers"  # with a link from each name to the library that has it
    if new := {name: sources[x] for x, name in names.items() if not (index / name).exists()}:
        library = built("handlers", sorted(new), lambda folder: _compile(new, folder)) / "all.so"
        index.mkdir(exist_ok=True)
        for name in new:
            with suppress(FileExistsError):  # Another process has been quicker.
                (index / name).hardlink_to(library)
    core()  # first, since they may call it
    for each, name in names.items():
        _loaded[each] = address_of_function(ctypes.CDLL(str(index / name)), name)
    return _loaded


def _compile(sources: dict[str, str], folder: Path) -> None:
    (file := folder / "all.c").write_text("\n".join(_unit(sources)))
    inputs = "-x", "c", file, "-x", "none", core_file()
    run_tool(host_compiler(), *FLAGS, "-I", CORE, *inputs, "-o", folder / "all.so")


def _unit(sources: dict[str, str]) -> Iterator[str]:
    yield '#include <fenv.h>\n#include <math.h>\n#include "instruction.h"'
    for name, source in sources.items():
        yield f"void {name}{source}"
