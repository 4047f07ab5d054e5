"""The tensors of a launch, as the core knows them. The memory checker judges whatever strays."""

import ctypes
from collections.abc import Collection
from typing import Any

import numpy as np

from harness.emulation.memory.checker import Access, Checker
from harness.emulation.memory.views import View
from harness.emulation.ptx.interface import Region
from harness.emulation.ptx.kernel import PtxKernel

ACCESSES = list(Access)  # as the core numbers them


class Regions:
    def __init__(self, watcher: Checker, kernel: PtxKernel, views: list[View]) -> None:
        self._watcher, self._kernel = watcher, kernel
        self._views: list[View] = []
        self._all: list[Region] = []
        self._error: BaseException | None = None
        self.given = (Region * len(views))()
        for region, view in zip(self.given, views, strict=True):
            self._describe(region, view)

    def only_these_are_written(self, numbers: Collection[int]) -> None:
        """Loads from any other allocation need not be logged."""
        written = {self._all[number].allocation_start for number in numbers}
        for region in self._all:
            region.may_conflict &= region.allocation_start in written

    def judge(self, site: Any, origin: Any, address: int, size: int) -> int | None:
        """The core's `Judge`. An exception cannot pass through the core, so it waits here."""
        watcher, access = self._watcher, ACCESSES[site[0].access]
        watcher.program, watcher.line = (
            site[0].block,
            lambda: self._kernel.line(site[0].instruction),
        )
        try:
            view = self._views[origin[0].number] if origin else watcher.view_at(access, address)
            watcher.judge(access, view, np.array([address]), size)
            if view not in self._views:
                self._describe(Region(), view)
            return ctypes.addressof(self._all[self._views.index(view)])
        except BaseException as error:
            self._error = error
            return None

    def finish(self) -> None:
        if self._error:
            raise self._error
        for region, view in zip(self._all, self._views, strict=True):
            name = self._watcher.bounds(view)[0].name
            self._watcher.loaded[name] += region.loaded
            self._watcher.stored[name] += region.stored

    def name_at(self, address: int) -> str:
        """Of the tensor that holds the address, or else of one whose allocation does."""
        views = [self._watcher.bounds(view)[0] for view in self._views]
        near = [view for view in views if address in view.allocation]
        inside = [view for view in near if not len(view.outside(np.array([address]), 1))]
        return next((view.name for view in inside + near), "global memory")

    def _describe(self, region: Region, view: View) -> None:
        bounds, is_writable = self._watcher.bounds(view)
        region.start, region.run, region.number = bounds.start, bounds.run, len(self._all)
        region.allocation_start = bounds.allocation.start
        region.allocation_stop = bounds.allocation.stop
        region.axes = (ctypes.c_uint64 * (2 * len(bounds.axes)))(*sum(bounds.axes, ()))
        region.axis_count = len(bounds.axes)
        region.is_writable = region.may_conflict = is_writable
        self._views.append(view)
        self._all.append(region)
