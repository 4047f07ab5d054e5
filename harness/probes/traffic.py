"""Watch the torch operators of a call: count its copies, and poison what it allocates."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.probes.poison import poison_value

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Operators that only move elements, and the position of what they read.
COPIES = {
    **dict.fromkeys(("clone", "_to_copy", "cat", "stack", "repeat", "constant_pad_nd"), 0),
    **dict.fromkeys(("index", "index_select", "gather"), 0),
    "copy_": 1,
    "index_put_": 2,
    "index_copy_": 3,
}


class Traffic(TorchDispatchMode):
    def __init__(self, arguments: Mapping[str, Tensor], poison: str | None) -> None:
        super().__init__()
        self.arguments = arguments
        self.poison = poison
        self.operators = 0  # those that do work: neither views nor bare allocations
        self.bytes_copied = 0
        self.bytes_allocated = 0
        self.copied: dict[str, str] = {}  # argument -> the operator that first copied it

    def metrics(self) -> dict[str, int]:
        return {
            "torch_operators": self.operators,
            "bytes_copied": self.bytes_copied,
            "bytes_allocated": self.bytes_allocated,
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports dynamo, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would quietly run its function eagerly.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Look inside custom operators, and the composite ones that inference mode leaves whole.
        if _is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.namespace not in ("aten", "prim") and (tensors := _tensors([args, kwargs])):
            with self:
                return func.redispatch(_kernel_key(tensors[0].device), *args, **kwargs)
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        name = func.overloadpacket.__name__
        given = {_address(tensor) for tensor in _tensors([args, kwargs])}
        fresh = [tensor for tensor in _tensors(result) if _address(tensor) not in given]
        self.bytes_allocated += sum(tensor.untyped_storage().nbytes() for tensor in fresh)
        if name in UNINITIALISED:
            self._spoil(result)
        elif fresh or func._schema.is_mutable:
            self.operators += 1
        if name in COPIES:
            sources = _tensors(args[COPIES[name]])
            moved = sources if name.startswith("index_") and not fresh else _tensors(result)
            self.bytes_copied += sum(tensor.nbytes for tensor in moved)
            for source in sources:
                if argument := self._argument_holding(source):
                    self.copied.setdefault(argument, name)
        return result

    def _spoil(self, tensor: Tensor) -> None:
        if self.poison is None or tensor.is_complex():
            return
        if tensor.itemsize == 1 and tensor.is_floating_point():
            tensor.view(torch.uint8).fill_(0xFF)  # NaN, or in the fnuz types the lowest value
        elif not tensor.is_floating_point():
            tensor.fill_(2 ** (min(8 * tensor.itemsize, 32) - 1) - 1)
        else:
            tensor.fill_(poison_value(self.poison, tensor.dtype))

    def _argument_holding(self, tensor: Tensor) -> str | None:
        """Fused arguments share their rows, so the column tells which one `tensor` is part of."""
        for name, view in self.arguments.items():
            if tensor.numel() and view.numel() and _address(view) == _address(tensor):
                row = max(view.stride(0), 1) * view.itemsize
                column = (tensor.data_ptr() - view.data_ptr()) % row
                shared = sum(_address(other) == _address(view) for other in self.arguments.values())
                if shared == 1 or column < view[0].nbytes:
                    return name
        return None


class _TrafficBesideDynamo(Traffic):
    """Keeps torch.compile from tracing the watcher itself."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    __torch_dispatch__ = Traffic.__torch_dispatch__


def watch_traffic(arguments: Mapping[str, Tensor], poison: str | None) -> Traffic:
    kind = _TrafficBesideDynamo if "torch._dynamo" in sys.modules else Traffic
    return kind(arguments, poison)


@cache
def _is_composite(func: Any) -> bool:
    return torch._C._dispatch_has_kernel(func.name()) and func.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )


def _kernel_key(device: torch.device) -> Any:
    """Dispatches straight to an operator's kernel for `device`."""
    name = torch._C._dispatch_key_for_device(device.type)
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
