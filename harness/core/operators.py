"""Intercept the torch operators that a backend runs, however it has wrapped them."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from harness.core.errors import CannotEmulate

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# Takes an operator, its arguments and its keywords, and must call the operator.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
Context = AbstractContextManager[Any]


def intercept(handler: Handler, *, compiled: bool = True, inside: Context | None = None) -> Context:
    """Send each operator to `handler`. `inside` is entered again in each custom operator.

    With `compiled=False`, torch.compile runs its functions eagerly, so that every operator is seen.
    """
    return _mode("torch._dynamo" in sys.modules, compiled)(handler, inside or nullcontext())


def name_of(operator: Any) -> str:
    return operator.overloadpacket.__name__


def tensors_in(*tree: Any) -> list[Tensor]:
    """Several times faster than torch's `tree_leaves`, and it runs for every operator."""
    found = []
    for branch in tree:
        if isinstance(branch, Tensor):
            found.append(branch)
        elif isinstance(branch, (list, tuple, dict)):
            found += tensors_in(*(branch.values() if isinstance(branch, dict) else branch))
    return found


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@cache
def _mode(dynamo_is_loaded: bool, compiled: bool) -> Callable[[Handler, Context], Context]:
    """One class for each setting, since torch reads these two from class methods."""

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, handler: Handler, inside: Context) -> None:
            super().__init__()
            self.handler, self.inside = handler, inside

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Dynamo must not trace the handler. But telling it so imports it, which takes seconds.
            return dynamo_is_loaded

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return compiled

        def __torch_dispatch__(
            self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if isinstance(func, HigherOrderOperator):  # As in compiled code, its parts are hidden.
                if not compiled:
                    raise CannotEmulate(f"torch's {func.name()} in a graph")
                return func(*args, **kwargs)
            # Inference mode does not decompose composites. As in torch, a device kernel wins.
            if _has_kernel(func, _COMPOSITE) and not _has_kernel(func, _key_for(args, kwargs)):
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            if func.namespace not in ("aten", "prim") and tensors_in(args, kwargs):
                with self, self.inside:
                    keys = torch._C.DispatchKeySet(_key_for(args, kwargs))
                    return func.redispatch(keys, *args, **kwargs)
            return self.handler(func, args, kwargs)

    return Mode


@cache
def _has_kernel(func: Any, key: Any) -> bool:
    """Ask the dispatcher itself, which leaves out decompositions that only the compiler uses."""
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )


def _key_for(*arguments: Any) -> Any:
    """The dispatch key of the device that an operator runs on."""
    device = next((x.device.type for x in tensors_in(arguments) if not x.is_cpu), "cpu")
    return getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device))
