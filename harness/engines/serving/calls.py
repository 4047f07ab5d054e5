"""Record the arguments with which Triton kernels are really called, in emulation."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import Tensor

Calls = dict[str, set[str]]  # for each kernel, every trait that some launch had


@contextmanager
def recording_calls(calls: Calls) -> Iterator[None]:
    import triton  # late, since Triton is optional
    from triton.runtime.interpreter import InterpretedFunction

    kind = InterpretedFunction if triton.knobs.runtime.interpret else triton.JITFunction
    launch = kind.run

    def record(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        names = inspect.getargs(kernel.fn.__code__).args
        given = dict(zip(names, args, strict=False)) | {n: kwargs[n] for n in names if n in kwargs}
        found = calls.setdefault(f"{kernel.fn.__module__}.{kernel.fn.__name__}", set())
        found.update(f"{name}: {trait}" for name, x in given.items() for trait in traits(x))
        return launch(kernel, *args, **kwargs)

    with mock.patch.object(kind, "run", record):
        yield


def traits(value: object) -> Iterator[str]:
    """What can change a kernel's path or its addressing, apart from sizes and values."""
    if value is None or isinstance(value, bool):
        yield str(value)
    if not isinstance(value, Tensor):
        return
    yield "float" if value.is_floating_point() else str(value.dtype).removeprefix("torch.")
    dense = 1
    for axis in reversed(range(value.ndim)):
        if value.shape[axis] > 1:
            if value.stride(axis) != dense:
                yield "strided last axis" if axis == value.ndim - 1 else f"gaps along axis {axis}"
            dense = value.stride(axis) * value.shape[axis]
