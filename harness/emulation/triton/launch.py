"""Replace the interpreter's kernel launch, and the autotuner's benchmarking.

The stock launch types its arguments unlike the compiler, and runs the programs in a fixed order.
This one runs them in the order that the memory checker asks for, and lets a graph record them.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import TensorWrapper, _normalize_ty, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.emulation.graphs import recorder
from harness.emulation.memory import checker
from harness.emulation.memory.checker import Checker, Interpreter, Order
from harness.emulation.memory.views import View
from harness.emulation.triton import lockstep
from harness.emulation.triton.builder import pointer_into
from harness.emulation.triton.language import builder, scalar, semantic
from harness.emulation.triton.raw_memory import HiddenStores


def install() -> None:
    interpreter.InterpretedFunction.run = _run
    # There is nothing to time, so autotuning takes the first configuration that survives pruning.
    allowed = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, kwargs: allowed(self, kwargs)[:1]
    Autotuner._bench = lambda self, *args, **kwargs: [0.0, 0.0, 0.0]


def _run(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    signature, declared = _parameters(self.fn)
    # The other keywords are launch options, such as num_warps.
    kwargs = {name: value for name, value in kwargs.items() if name in declared}
    for hook in self.pre_run_hooks:
        hook(*args, **kwargs)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    sizes = [int(size) for size in (grid(bound.arguments) if callable(grid) else grid)]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"a grid has one to three axes, not {len(sizes)}")
    recorder.launch(partial(_run_programs, self, sizes), bound.arguments)


def _run_programs(self: Any, sizes: list[int], arguments: dict[str, Any]) -> None:
    declared = _parameters(self.fn)[1]
    nx, ny, nz = [*sizes, 1, 1][:3]
    builder.set_grid_dim(nx, ny, nz)
    values = {name: _convert(name, x, declared[name]) for name, x in arguments.items()}
    kernel, watcher = partial(self.rewrite(), **values), checker.active()
    with watcher.launch(self.fn.__name__, Interpreter.SOURCE) as order, np.errstate(all="ignore"):
        if order is not Order.FORWARD or not lockstep.try_run(kernel, nx * ny * nz, watcher):
            _one_by_one(kernel, order, watcher)


def _one_by_one(kernel: Callable[[], object], order: Order, watcher: Checker) -> None:
    programs = list(enumerate(product(*map(range, reversed(builder.grid_dim)))))
    builder.undo_log = hidden = HiddenStores() if order is Order.TOGETHER else None
    for number, (z, y, x) in reversed(programs) if order is Order.REVERSE else programs:
        watcher.program = number
        builder.set_grid_idx(x, y, z)
        kernel()
        if hidden is not None:
            hidden.end_program()
    if hidden is not None:
        hidden.end_launch()


@cache
def _parameters(function: Any) -> tuple[inspect.Signature, dict[str, str]]:
    """Return the kernel's signature, and each parameter's annotation as Triton spells it."""
    signature = inspect.signature(function)
    return signature, {
        name: "" if p.annotation is p.empty else _normalize_ty(p.annotation)
        for name, p in signature.parameters.items()
    }


def _convert(name: str, value: Any, declared: str = "") -> Any:
    """Give an argument the type that the compiler would. A tensor becomes a pointer to its view."""
    if "constexpr" in declared or isinstance(value, tl.constexpr):
        return value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, bool | int | float):
        is_typed = declared[:1] in ("i", "u", "f") and declared[-1:].isdigit()
        return scalar(value, tl.str_to_ty(declared if is_typed else mangle_type(value), None))
    if isinstance(value, tuple):
        items = [_convert(f"{name}[{i}]", item) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, TensorDescriptor):
        return semantic.make_tensor_descriptor(
            _convert(name, value.base),
            [_convert(name, size) for size in value.shape],
            [*(_convert(name, stride) for stride in value.strides[:-1]), tl.constexpr(1)],
            [tl.constexpr(size) for size in value.block_shape],
            value.padding,
        )
    if hasattr(value, "data_ptr"):
        view = View(name, value.base if isinstance(value, TensorWrapper) else value)
        pointer = scalar(view.start, tl.str_to_ty(mangle_type(value), None))
        pointer.handle.dtype = pointer_into(pointer.dtype, view)
        return pointer
    return value
