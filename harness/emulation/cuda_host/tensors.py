"""The tensors whose addresses host code has taken. A kernel is given only the numbers."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from harness.emulation.graphs.addresses import Freed, TensorAddress

REMEMBERED = 64


class Noted(NamedTuple):
    address: int
    allocation: range
    tensor: TensorAddress  # which does not keep it alive
    launches: int  # that had been made by then


class RecentTensors:
    def __init__(self) -> None:
        self._noted: deque[Noted] = deque(maxlen=REMEMBERED)
        self.launches = 0
        self.allocated: dict[int, Tensor] = {}  # by host code, and not yet freed

    def note(self, tensor: Tensor) -> None:
        start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        noted = Noted(
            tensor.data_ptr(), range(start, start + size), TensorAddress(tensor), self.launches
        )
        self._noted.appendleft(noted)

    def starting_at(self, address: int) -> Tensor | None:
        """None too if one call has taken the addresses of two views that both start there."""
        if address in self.allocated:
            return self.allocated[address]
        found = [each for each in self._noted if each.address == address and address]
        rivals = {
            (x.tensor.dtype, *x.tensor.geometry) for x in found if x.launches == found[0].launches
        }
        return next(_alive(found[:1]), None) if len(rivals) == 1 else None

    def around(self, address: int) -> Tensor | None:
        """The latest whose allocation holds the address."""
        for start, memory in self.allocated.items():
            if start <= address < start + len(memory):
                return memory
        return next(_alive([each for each in self._noted if address in each.allocation]), None)


def _alive(noted: list[Noted]) -> Iterator[Tensor]:
    for each in noted:
        with suppress(Freed):
            yield each.tensor.tensor()


RECENT = RecentTensors()
