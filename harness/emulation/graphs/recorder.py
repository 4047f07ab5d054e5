"""Record the torch operators and kernel launches of a call, and run them again.

As in a real graph, Python does not run at replay. Numbers, grids and branches are frozen, and
tensors are kept by address.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

from harness.core.errors import CannotEmulate
from harness.core.findings import Failure, SourceLine, finding
from harness.core.frames import backend_line
from harness.core.operators import UNINITIALISED, intercept, name_of, tensors_in
from harness.emulation.graphs.addresses import Freed, TensorAddress, map_instances
from harness.emulation.graphs.locations import Location, LocationTracker
from harness.emulation.graphs.syncs import sync_reason


class HostSync(RuntimeError):
    """The error that a real driver raises when the host waits for the device in a capture."""


@dataclass(frozen=True)
class Node:
    """One recorded operator or kernel launch."""

    run: Callable[..., Any]
    arguments: Any  # (args, kwargs), with an address in place of each tensor
    outputs: list[TensorAddress | None]  # None for a returned tensor that is one of the inputs
    where: SourceLine | None  # the backend's source line

    def replay(self) -> None:
        try:
            args, kwargs = map_instances(TensorAddress, TensorAddress.tensor, self.arguments)
        except Freed as what:
            raise Failure(finding("memory/freed", line=self.where, tensor=str(what))) from None
        results = tensors_in(self.run(*args, **kwargs))
        for address, result in zip(self.outputs, results, strict=True):
            if address:
                address.tensor().copy_(result)


_running: list["GraphRecorder"] = []


def is_capturing() -> bool:
    return bool(_running) and _running[-1].capturing


def refuse(reason: str) -> None:
    """Raise `HostSync` if a graph is being captured."""
    if _running:
        _running[-1].refuse(reason)


def synchronize(device: Any = None) -> None:
    refuse("`synchronize` waits for the device")


def launch(run: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Run a kernel, and record it if a graph is being captured."""
    if _running:
        _running[-1].launch(run, arguments)
    else:
        run(arguments)


class GraphRecorder:
    def __init__(self) -> None:
        self.capturing = False
        self._locations = LocationTracker(self.refuse)
        self._nodes: list[Node] = []
        self._refusal: HostSync | None = None
        self._pool: list[UntypedStorage] = []  # The graph owns what the capture allocates.
        self._originals: dict[UntypedStorage, Tensor] = {}  # the bytes before the capture
        self._latest: dict[UntypedStorage, Tensor] = {}  # the bytes after the last recorded work

    def warm_up(self, call: Callable[[], object], arguments: list[Tensor]) -> object:
        with self._watching(arguments):
            return call()

    def capture(self, call: Callable[[], object], arguments: list[Tensor]) -> None:
        with self.recording(arguments):
            call()

    @contextmanager
    def recording(self, arguments: list[Tensor]) -> Iterator[None]:
        """The block's work really runs, so that its shapes are known, and is then undone."""
        self._save_or_verify(arguments)
        self.capturing = True
        try:
            with self._watching(arguments):
                yield
            if self._refusal:  # A real capture fails even if the backend catches the error.
                raise self._refusal
            self._save_or_verify(arguments)
        finally:
            self.capturing = False
            for storage, original in self._originals.items():
                _bytes(storage)[: len(original)] = original
            for storage in self._pool:
                _bytes(storage).fill_(0xFF)
            self._originals, self._latest = {}, {}

    def replay(self, side_stream: bool = False) -> None:
        with _disable_current_modes():  # A real replay dispatches no operator.
            for node in self._nodes:
                node.replay()

    def refuse(self, reason: str) -> None:
        if self.capturing:
            self._refusal = HostSync(f"{reason}, which a graph cannot capture")
            raise self._refusal

    def launch(self, run: Callable[..., None], arguments: dict[str, Any]) -> None:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            tensors: list[Tensor] = []
            map_instances(Tensor, tensors.append, arguments)
            self._locations.mark(Location.DEVICE, tensors)
            if self.capturing:
                self._save_or_verify(tensors)
            run(arguments)
            if self.capturing:
                self._add_node(run, ((arguments,), {}), [])
                self._note_writes(list(self._latest))  # Kernels can write through pointer tables.

    @contextmanager
    def _watching(self, arguments: list[Tensor]) -> Iterator[None]:
        self._locations.mark(Location.DEVICE, arguments)
        _running.append(self)
        try:
            with self._locations, intercept(self._operator, compiled=False, inside=self._locations):
                yield
        finally:
            _running.pop()

    def _operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run_operator(func, args, kwargs)

    def _run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        locations, inputs = self._locations, tensors_in(args, kwargs)
        if name_of(func) == "lift_fresh":  # torch has made a tensor from a list or a number.
            locations.mark(Location.HOST, args)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if reason := self.capturing and sync_reason(func, args, kwargs, locations):
            self.refuse(reason)
        location = locations.of(inputs) if inputs else locations.allocates_on
        if name_of(func).endswith("_like") or name_of(func).startswith("new_"):
            location = locations.allocates_on
        recorded = self.capturing and location is not Location.HOST
        if recorded:
            self._save_or_verify(inputs)
        given = {tensor.untyped_storage() for tensor in inputs}
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        fresh = [tensor for tensor in outputs if tensor.untyped_storage() not in given]
        locations.mark(location, fresh)
        if recorded:
            self._pool += [tensor.untyped_storage() for tensor in fresh]
            if outputs or func._schema.is_mutable:
                self._note_writes([tensor.untyped_storage() for tensor in outputs + inputs])
            if name_of(func) not in UNINITIALISED and (fresh or func._schema.is_mutable):
                targets = [None if x.untyped_storage() in given else x for x in outputs]
                self._add_node(func, (args, kwargs), targets)
        return result

    def _add_node(self, run: Any, arguments: Any, outputs: list[Tensor | None]) -> None:
        def freeze(tensor: Tensor) -> Tensor | TensorAddress:
            # A scalar tensor on the host is passed to the kernel by value.
            by_value = tensor.ndim == 0 and self._locations.of(tensor) is Location.HOST
            return tensor.clone() if by_value else TensorAddress(tensor)

        where = backend_line(traceback.walk_stack(sys._getframe()))
        frozen = map_instances(Tensor, freeze, arguments)
        self._nodes.append(Node(run, frozen, map_instances(Tensor, TensorAddress, outputs), where))

    def _save_or_verify(self, tensors: list[Tensor]) -> None:
        """Save a new tensor's bytes. Check that only recorded work has changed a known one."""
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if self._locations.of(tensor) is Location.HOST:
                continue
            if (latest := self._latest.get(storage)) is None:
                self._originals[storage] = self._latest[storage] = _bytes(storage).clone()
            elif not torch.equal(_bytes(storage)[: len(latest)], latest):
                raise CannotEmulate(
                    "a graph of work that is neither torch's nor an emulated kernel's"
                )

    def _note_writes(self, storages: list[UntypedStorage]) -> None:
        for storage in storages:
            self._latest[storage] = _bytes(storage).clone()


def _bytes(storage: UntypedStorage) -> Tensor:
    with _disable_current_modes():
        return torch.empty(0, dtype=torch.uint8).set_(storage)
