"""Track which tensors would be on the device and which on the host, though all are on the CPU.

A call's arguments are on the device. So is every tensor that is computed from them, or allocated
with a `torch.device` such as `q.device`. A tensor allocated with no device is on the host. Any
other tensor's location is unknown, and it is never blamed for a sync.
"""

import sys
from collections.abc import Callable, Collection
from enum import IntEnum, auto
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.core.operators import tensors_in

_TRUE_DEVICE: Any = Tensor.device
# On a CPU tensor these dispatch no operator that shows a sync, so they are caught by name.
_READ_ON_HOST = {"cpu", "tolist", "numpy", "__array__", "__repr__", "__format__"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Location(IntEnum):
    """An operator runs at the greatest of its inputs' locations."""

    HOST = auto()
    UNKNOWN = auto()
    DEVICE = auto()


class HostAsGpu(str):
    """A device that torch reads as "cpu", and a vendor's launch code as the first GPU."""

    type = "cuda"
    index = 0  # type: ignore[assignment]


def devices_as_gpu(packages: Collection[str]) -> Any:
    """A context or decorator, in which `.device` tells only the code of `packages` of a GPU."""

    def device_of(tensor: Tensor) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.partition(".")[0] in packages:
            return HostAsGpu("cpu")
        return _TRUE_DEVICE.__get__(tensor)

    return mock.patch.object(Tensor, "device", property(device_of))


class LocationTracker(TorchFunctionMode):
    def __init__(self, on_sync: Callable[[str], None]) -> None:
        super().__init__()
        self.on_sync = on_sync
        self.allocates_on = Location.UNKNOWN  # where the running torch function allocates
        self.cpu_only_check = False  # whether that function reads its input only on a CPU
        self._known: WeakKeyDictionary[Any, Location] = WeakKeyDictionary()

    def of(self, *tree: Any) -> Location:
        found = [self._known.get(storage, Location.UNKNOWN) for storage in _storages(tree)]
        return max(found, default=Location.HOST)

    def mark(self, location: Location, *tree: Any) -> None:
        self._known.update(dict.fromkeys(_storages(tree), location))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        source, target = self.of(args, kwargs), self._target(name, args, kwargs)
        to_cpu = name == "to" and target is Location.UNKNOWN
        if name == "to" and self.of(args[0]) is Location.HOST and target is Location.DEVICE:
            return self._upload(args[0], func(*args, **kwargs), kwargs.get("non_blocking", False))
        if name in _READ_ON_HOST and source is Location.DEVICE:
            self.on_sync(f"`{name}` reads a device tensor on the host")
        elif to_cpu and self.of(args[0]) is Location.DEVICE:
            self.on_sync('`to("cpu")` reads a device tensor on the host')
        data = args[name == "new_tensor" :][:1]
        from_host = name in _FROM_HOST_DATA and self.of(data) is Location.HOST
        if from_host and (target or source) is Location.DEVICE:
            self.on_sync(f"`{name}` copies host values to the device")
        outer = self.allocates_on, self.cpu_only_check
        self.allocates_on = target or source
        classes = [*args[1:], kwargs.get("num_classes", -1)][0] if func is F.one_hot else -1
        self.cpu_only_check = classes > 0
        try:
            result = func(*args, **kwargs)
        finally:
            self.allocates_on, self.cpu_only_check = outer
        if name == "cpu" or (to_cpu and source is Location.DEVICE):
            result = result.clone()  # A real download is a copy, and not an alias.
            self.mark(Location.HOST, result)
        elif from_host:
            self.mark(target or source, result)
        return result

    def _target(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Location | None:
        """Return where a call asks for its result. "cpu" may be a fallback for a missing GPU."""
        for given in [kwargs.get("device"), *(args[1:2] if name == "to" else [])]:
            if isinstance(given, torch.device | HostAsGpu):
                return Location.DEVICE
            if isinstance(given, str):
                return Location.UNKNOWN
            if isinstance(given, Tensor) and self.of(given) is Location.DEVICE:
                return Location.DEVICE
        return None

    def _upload(self, source: Tensor, converted: Tensor, non_blocking: bool) -> Tensor:
        """Copy explicitly, because on a CPU `to` returns the same tensor."""
        result = torch.empty_like(converted)
        self.mark(Location.DEVICE, result)
        return result.copy_(source, non_blocking=non_blocking)


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    """Inside `vmap`, a tensor is a wrapper with no storage of its own."""
    return [torch.func.debug_unwrap(tensor).untyped_storage() for tensor in tensors_in(tree)]
