"""Run a kernel on the core, under the memory checker, and let a graph record it."""

import ctypes
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from harness.core.chips import RESOURCES
from harness.emulation.graphs import recorder
from harness.emulation.memory import checker
from harness.emulation.memory.checker import Checker, Interpreter, Order
from harness.emulation.memory.views import View
from harness.emulation.ptx import outcome
from harness.emulation.ptx.interface import NONE, CoreLaunch, Judge, core
from harness.emulation.ptx.kernel import PtxKernel
from harness.emulation.ptx.regions import Regions

Size = tuple[int, int, int]
THREADS_PER_MULTIPROCESSOR, BLOCKS_PER_MULTIPROCESSOR = 2048, 32
# What memory holds before it is written: NaN or -1, a large number, and a large negative one.
GARBAGE = {Order.FORWARD: 0xFF, Order.REVERSE: 0x7B, Order.TOGETHER: 0xFB}
# The interpreter's cost. Work is counted and not timed, so that runs repeat.
SECONDS_PER_LAUNCH, SECONDS_PER_INSTRUCTION, SECONDS_PER_ACCESS = 3e-4, 5e-9, 1e-7


@dataclass(frozen=True)
class KernelLaunch:
    """All that a graph freezes."""

    kernel: PtxKernel
    arch: str
    grid: Size
    block: Size
    dynamic_shared_bytes: int
    parameters: bytes
    pointers: Mapping[int, str]  # from an offset among the parameters to the name of its tensor


def launch(frozen: KernelLaunch, tensors: dict[str, Tensor]) -> None:
    """`tensors` may have more than the pointers name, such as those behind a tensor map."""
    if math.prod(frozen.grid):
        recorder.launch(partial(_run, frozen), tensors)


def _run(frozen: KernelLaunch, tensors: dict[str, Any]) -> None:
    kernel, watcher = frozen.kernel, checker.active()
    with watcher.launch(kernel.name, Interpreter.PTX) as order:
        origins, written = kernel.origins(tuple(frozen.pointers))
        tensors = tensors | kernel.tensors
        views = {name: View(name, tensor) for name, tensor in tensors.items()}
        others = [name for name in views if name not in frozen.pointers.values()]
        regions = Regions(watcher, kernel, [views[x] for x in (*frozen.pointers.values(), *others)])
        if NONE not in written:
            regions.only_these_are_written(written)
        state = _start(frozen, order, watcher)
        state.origins, state.judge = origins, Judge(regions.judge)
        state.regions, state.region_count = regions.given, len(regions.given)
        core().run_launch(ctypes.byref(state))
        regions.finish()
        _count(state, watcher)
        outcome.tell(watcher, kernel, state, regions)


def _start(frozen: KernelLaunch, order: Order, watcher: Checker) -> CoreLaunch:
    kernel = frozen.kernel
    at_once = min(THREADS_PER_MULTIPROCESSOR // math.prod(frozen.block), BLOCKS_PER_MULTIPROCESSOR)
    return CoreLaunch(
        code=kernel.code,
        instruction_count=len(kernel.code),
        registers=kernel.registers,
        register_bytes=len(kernel.registers),
        parameters=frozen.parameters,
        parameter_bytes=len(frozen.parameters),
        shared_bytes=kernel.static_shared_bytes + frozen.dynamic_shared_bytes,
        dynamic_shared_bytes=frozen.dynamic_shared_bytes,
        local_bytes=kernel.local_bytes,
        granule=kernel.granule,
        grid=frozen.grid,
        block=frozen.block,
        most_resident=RESOURCES[frozen.arch].multiprocessors * at_once,
        garbage=GARBAGE[order],
        order=list(Order).index(order),
        counts_costs=watcher.costs is not None,
    )


def _count(state: CoreLaunch, watcher: Checker) -> None:
    watcher.effort += SECONDS_PER_LAUNCH + SECONDS_PER_INSTRUCTION * state.instructions
    watcher.effort += SECONDS_PER_ACCESS * state.accesses
    if watcher.costs is not None:
        for name in ("instructions", "sectors", "bank_conflicts"):
            watcher.costs[name] += getattr(state, name)
