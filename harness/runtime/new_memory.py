"""Decide what `torch.empty` and its kin hold in a backend's call, so that it is not luck."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.core.operators import UNINITIALISED, Context, intercept, name_of
from harness.core.poison import poison_value

# A larger allocation is always mapped afresh, and so is zero. It may never be touched.
LARGEST_RECYCLED_BYTES = 32 * 2**20


def new_memory(poison: str | None, emulated: bool) -> Context:
    """With no poison, native code is left alone, since torch may pick other kernels if watched."""
    if poison:
        return filling_new_memory(partial(_poison, poison))
    return filling_new_memory(_make_stale) if emulated else nullcontext()


def filling_new_memory(fill: Callable[[Tensor], object]) -> Context:
    def allocate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if name_of(func) in UNINITIALISED and result.layout is torch.strided:
            fill(result)
        return result

    return intercept(allocate)


def _poison(kind: str, tensor: Tensor) -> None:
    if tensor.is_floating_point():
        # 0xFF is NaN, or in the fnuz types the lowest value.
        _fill(tensor, 0xFF if tensor.itemsize == 1 else poison_value(kind, tensor.dtype))
    elif not tensor.is_complex():
        _fill(tensor, 2 ** (min(8 * tensor.itemsize, 32) - 1) - 1)


def _make_stale(tensor: Tensor) -> None:
    """1 is harmless under a weight of zero and as an index, and does not pass for zeroed memory."""
    if tensor.nbytes <= LARGEST_RECYCLED_BYTES:
        _fill(tensor, 1)


def _fill(tensor: Tensor, value: float) -> None:
    """A type of one byte takes `value` as its bits, since torch cannot fill them all."""
    as_bits = tensor.itemsize == 1 and tensor.dtype is not torch.bool
    (tensor.view(torch.uint8) if as_bits else tensor).fill_(value)
