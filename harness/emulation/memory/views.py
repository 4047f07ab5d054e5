"""The addresses that a tensor covers."""

from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

Array = npt.NDArray[Any]
Addresses = npt.NDArray[np.int64]


class View:
    def __init__(self, name: str, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.name = name
        self.tensor = tensor  # held, so that nothing else is allocated at these addresses
        self.allocation = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        self.start = tensor.data_ptr()
        # The view is `run` adjacent bytes, repeated along each of `axes`: (stride, size), outermost
        # first. Axes that overlap are merged into the run.
        self.run = tensor.itemsize if tensor.numel() else 0
        self.axes: list[tuple[int, int]] = []
        extent = self.run
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if size > 1 and stride > 0 and self.run:
                stride *= tensor.itemsize
                overlaps = stride < extent or (stride == extent and not self.axes)
                extent += (size - 1) * stride
                if overlaps:
                    self.run, self.axes = extent, []
                else:
                    self.axes.insert(0, (stride, size))
        self.end = self.start + extent

    def outside(self, addresses: Addresses, size: int) -> Addresses:
        """The accesses of `size` bytes that leave this view. `addresses` must not be empty."""
        low, high = addresses[addresses.argmin()], addresses[addresses.argmax()]
        if self.start <= low and high + size <= self.start + self.run:
            return addresses[:0]  # the usual case, and the quickest to test
        offsets = addresses - self.start
        inside = (offsets >= 0) & (addresses + size <= self.end)
        for stride, count in self.axes:
            index, offsets = np.divmod(offsets, stride)
            inside &= index < count
        return addresses[~(inside & (offsets + size <= self.run))]

    def locate(self, address: int, size: int) -> str:
        """Where an access first leaves this view, in words. A vector may start inside it."""
        elements = np.arange(address, address + size, self.tensor.itemsize)
        address = int(next(iter(self.outside(elements, self.tensor.itemsize)), address))
        element = (address - self.start) // self.tensor.itemsize
        if address < self.start:
            where = "before its start"
        else:
            where = "past its end" if address >= self.end else "in a gap between its elements"
        shape, strides = list(self.tensor.shape), list(self.tensor.stride())
        return f"offset {element} is {where} (shape {shape}, strides {strides})"
