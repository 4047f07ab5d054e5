"""Make the calls of a repro folder, and compare what they leave. Each folder has a copy of this."""

import importlib.util
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from harness import emulation
from harness.core.chips import accelerator
from harness.core.findings import Failure
from harness.core.placement import bits
from harness.core.platform import Platform, choose
from harness.emulation.memory.checker import Checker, Order
from harness.runtime.far_rows import allocate
from harness.runtime.graphs import graph_for
from harness.runtime.new_memory import new_memory

CALLS, TENSORS = "calls.json", "tensors.safetensors"
RIGHT, WRONG, UNDECIDED = 0, 1, 3
PLAYING = "Making the calls."  # If the script fails before printing this, the kernel never ran.


def start(name: str, arch: str, compiled: bool = False) -> Platform:
    """Use the device if there is one. With none, or with `--emulate`, start the emulator."""
    platform = choose(name, None, emulate="--emulate" in sys.argv and name != "cpu")
    if platform.emulated:
        platform = choose(name, arch if arch in accelerator(name).archs else None, emulate=True)
    platform = platform.as_compiled() if compiled else platform
    if platform.on_host:
        emulation.install(platform.name, platform.arch, platform.compiled)
    print(f"On {platform.device_name}", flush=True)
    return platform


def load(file: Path) -> Any:
    sys.path.append(str(file.parent))
    spec = importlib.util.spec_from_file_location("backend_under_test", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Player:
    def __init__(self, folder: Path, platform: Platform) -> None:
        self.calls = json.loads((folder / CALLS).read_text(encoding="utf-8"))
        self.stored, self.platform = load_file(folder / TENSORS), platform
        self.buffers: dict[str, Tensor] = {}  # which stay where they are, from call to call
        self.views: dict[str, Tensor] = {}
        self.groups: dict[str, Any] = {}
        self.graph: Any = None

    def play(self, kernel: Callable[..., object]) -> int:
        """Returns the exit code. Whatever the kernel raises is left to show its traceback."""
        print(PLAYING, flush=True)
        verdict, previous = RIGHT, dict[str, Tensor]()
        for number, call in enumerate(self.calls, start=1):
            prefix = f"call{number}."
            own = {
                k.removeprefix(prefix): x for k, x in self.stored.items() if k.startswith(prefix)
            }
            tensors = self._tensors(call, own)
            try:
                self._run(
                    call, partial(kernel, **self._grouped(tensors), **call["values"]), tensors
                )
                findings = list(_stray_changes(call, own, self.buffers))
            except Failure as stray:
                findings = [str(stray)]
            got = {k: bits(x)[own.get(f"rows.{k}", ...)].view(x.dtype) for k, x in tensors.items()}
            got = {name: x.cpu().double() for name, x in got.items()}
            findings, previous = findings or list(_other_bits(got, previous, own)), got
            if call["how"] != "capture" and not findings:
                if all(_is_same(got[name], own[f"chosen.{name}"]) for name in call["choices"]):
                    findings = [*filter(None, call["choices"].values()), *_wrong_values(got, own)]
                else:
                    verdict = UNDECIDED
            if findings:
                print("\n".join([f"Call {number} is wrong. {call['when']}".strip(), *findings]))
                return WRONG
        if verdict == UNDECIDED:
            print("The kernel made other choices, which only the harness can judge.")
        else:
            print(f"All {len(self.calls)} calls are right.")
        return verdict

    def _tensors(self, call: dict[str, Any], own: dict[str, Tensor]) -> dict[str, Tensor]:
        device = self.platform.device
        for name, buffer in call["buffers"].items():
            if name not in self.buffers:
                dtype, size = getattr(torch, buffer["dtype"]), buffer["size"]
                if f"where.{name}" in own:  # gigabytes, of which little is ever touched
                    self.buffers[name] = allocate(size, dtype, device)
                else:
                    self.buffers[name] = torch.empty(size, dtype=dtype, device=device)
            bits(self.buffers[name])[own.get(f"where.{name}", ...)] = own[f"bits.{name}"].to(device)
        return {
            name: self.views.setdefault(
                f"{name} {at}",
                self.buffers[at["buffer"]].as_strided(at["shape"], at["strides"], at["offset"]),
            )
            for name, at in call["tensors"].items()
        }

    def _grouped(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """`caches[0]` goes into a list and `weights[x]` into a dict, which later calls reuse."""
        arguments: dict[str, Any] = {}
        for name, tensor in tensors.items():
            group, _, key = name.removesuffix("]").partition("[")
            if not key:
                arguments[name] = tensor
                continue
            held = arguments[group] = self.groups.setdefault(group, [] if key == "0" else {})
            if isinstance(held, list):
                held[int(key) : int(key) + 1] = [tensor]
            else:
                held[key] = tensor
        return arguments

    def _run(
        self, call: dict[str, Any], work: Callable[[], object], tensors: dict[str, Tensor]
    ) -> None:
        written = [name for name, at in call["tensors"].items() if at["written"]]
        orders = {int(launch): Order(order) for launch, order in call["orders"].items()}
        checker = Checker(tensors, written, poison=call["poison"], orders=orders)
        if call["how"] == "warm_up":
            self.graph = graph_for(self.platform)
        with checker.watching(), new_memory(call["poison"], self.platform.emulated):
            if call["how"] == "eager":
                work()
            elif call["how"] == "replay":
                self.graph.replay(False)
            else:
                getattr(self.graph, call["how"])(work, list(tensors.values()))
        self.platform.synchronize()


def _is_same(got: Tensor, recorded: Tensor) -> bool:
    return bool(((got == recorded) | recorded.isnan()).all())


def _wrong_values(got: dict[str, Tensor], own: dict[str, Tensor]) -> Iterator[str]:
    for name in (name for name in got if f"expected.{name}" in own):
        low, high, expected = (own[f"{key}.{name}"] for key in ("low", "high", "expected"))
        wrong = ~((low <= got[name]) & (got[name] <= high)) & ~expected.isnan()
        for index in map(tuple, wrong.nonzero()[:1].tolist()):
            yield (
                f"{name}{list(index)} is {got[name][index]:.7g}, expected {low[index]:.7g} to "
                f"{high[index]:.7g}. {int(wrong.sum())} elements are wrong."
            )


def _other_bits(
    got: dict[str, Tensor], previous: dict[str, Tensor], own: dict[str, Tensor]
) -> Iterator[str]:
    for name in (name for name in got if f"repeats.{name}" in own):
        if count := int(((bits(got[name]) != bits(previous[name])) & own[f"repeats.{name}"]).sum()):
            yield f"{count} elements of {name} differ from the last call's, on the same inputs."


def _stray_changes(
    call: dict[str, Any], own: dict[str, Tensor], buffers: dict[str, Tensor]
) -> Iterator[str]:
    for name in call["buffers"]:
        now = bits(buffers[name])[own.get(f"where.{name}", ...)].cpu()
        if count := int(((now != own[f"bits.{name}"]) & ~own[f"may_change.{name}"]).sum()):
            yield f"{count} elements of the buffer {name} changed, where nothing may be written."
