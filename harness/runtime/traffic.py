"""Watch the torch operators of a call: count their copies, allocations and bytes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.core.operators import UNINITIALISED, address_of, intercept, name_of, tensors_in

# Operators that only move elements, and the position of their source argument.
COPIES = {
    **dict.fromkeys(("clone", "_to_copy", "cat", "stack", "repeat", "constant_pad_nd"), 0),
    **dict.fromkeys(("index", "index_select", "gather"), 0),
    "copy_": 1,
    "index_put_": 2,
    "index_copy_": 3,
}
# Operators that touch only the elements of their first argument that the others pick.
GATHERS = {"index", "index_select", "gather", "embedding"}
SCATTERS = {"index_put_", "index_copy_", "index_add_", "index_fill_", "scatter_", "scatter_add_"}
# Operators that read nothing of their first argument.
FILLS = {"copy_", "fill_", "zero_", "new_zeros", "new_ones", "new_full"}
FILLS |= {"zeros_like", "ones_like", "full_like"}


class Traffic:
    def __init__(self, arguments: Mapping[str, Tensor]) -> None:
        self.arguments = arguments
        self.operators = 0  # that do work, and so not views or bare allocations
        self.bytes_moved = 0  # the least that those operators read and write
        self.bytes_copied = 0
        self.bytes_allocated = 0
        self.copied: dict[str, str] = {}  # argument -> the operator that first copied it

    def metrics(self) -> dict[str, int]:
        return {
            "torch_operators": self.operators,
            "bytes_copied": self.bytes_copied,
            "bytes_allocated": self.bytes_allocated,
        }

    @contextmanager
    def watching(self) -> Iterator["Traffic"]:
        with intercept(self._count):
            yield self

    def _count(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        name = name_of(func)
        given = {address_of(tensor) for tensor in tensors_in(args, kwargs)}
        fresh = [tensor for tensor in tensors_in(result) if address_of(tensor) not in given]
        self.bytes_allocated += sum(tensor.untyped_storage().nbytes() for tensor in fresh)
        if name not in UNINITIALISED and (fresh or func._schema.is_mutable):
            self.operators += 1
            self.bytes_moved += _least_bytes(name, args, kwargs, result)
        if name in COPIES:
            sources = tensors_in(args[COPIES[name]])
            moved = sources if name.startswith("index_") and not fresh else tensors_in(result)
            self.bytes_copied += sum(tensor.nbytes for tensor in moved)
            for source in sources:
                if argument := self._argument_holding(source):
                    self.copied.setdefault(argument, name)
        return result

    def _argument_holding(self, tensor: Tensor) -> str | None:
        """Fused arguments share their rows, so the column tells which one `tensor` is part of."""
        for name, view in self.arguments.items():
            if (
                tensor.numel()
                and view.numel()
                and view.ndim
                and address_of(view) == address_of(tensor)
            ):
                row = max(view.stride(0), 1) * view.itemsize
                column = (tensor.data_ptr() - view.data_ptr()) % row
                shared = sum(
                    address_of(other) == address_of(view) for other in self.arguments.values()
                )
                if shared == 1 or column < view[0].nbytes:
                    return name
        return None


def _least_bytes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """What an operator moves if it reads each input once, and writes each result once."""
    if name in SCATTERS:
        others = tensors_in(args[1:])
        return _bytes_of(others) + _bytes_of(others[-1:])
    written = _bytes_of(tensors_in(result))
    if name in GATHERS:
        return _bytes_of(tensors_in(args[1:])) + 2 * written
    keywords = {key: value for key, value in kwargs.items() if key != "out"}
    return _bytes_of(tensors_in(args[name in FILLS :], keywords)) + written


def _bytes_of(tensors: list[Tensor]) -> int:
    """An axis that is broadcast counts once."""
    return sum(
        x.itemsize * math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors
        if x.numel() and x.layout is torch.strided
    )
