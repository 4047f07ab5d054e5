"""The memory checker: what the kernels of one call may read and write."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from enum import StrEnum
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from torch import Tensor

from harness.core.findings import Failure, Finding, SourceLine, finding
from harness.emulation.memory import races
from harness.emulation.memory.live_tensors import view_at
from harness.emulation.memory.source import kernel_line
from harness.emulation.memory.views import Addresses, Array, View

# The emulator's cost, arithmetic included. Work is counted and not timed, so that runs repeat.
SECONDS_PER_ACCESS, SECONDS_PER_LANE = 3e-4, 1e-7


class Access(StrEnum):
    LOAD = "loads"
    STORE = "stores"
    ATOMIC = "updates"


class Order(StrEnum):
    """The order in which a launch's programs run. A chip guarantees none of these."""

    FORWARD = "in order"
    REVERSE = "in reverse order"
    TOGETHER = "all at once"


class Interpreter(StrEnum):
    SOURCE = "source"  # of Triton's Python
    PTX = "ptx"


class NotInLockstep(Exception):
    """The programs of this launch must run one by one."""


class Checker:
    """A stray access raises `Failure` before it happens, so it cannot harm the process."""

    def __init__(
        self,
        arguments: Mapping[str, Tensor],
        writable: Collection[str] = (),
        *,
        poison: str | None = None,
        orders: Mapping[int, Order] | None = None,
        counts_costs: bool = False,
    ) -> None:
        self.arguments = [View(name, tensor) for name, tensor in arguments.items()]
        self.writable = writable
        self.poison = poison  # for the lanes that a masked load leaves undefined
        self.orders = orders or {}  # by the launch's number, where it is not FORWARD
        self.launches: list[str] = []
        self.interpreters: set[Interpreter] = set()  # that ran them
        self.stray: Exception | None = None  # kept, in case the backend swallows or wraps it
        self.warnings: dict[SourceLine, Finding] = {}
        self.undefined_loads: dict[SourceLine, None] = {}
        self.conflicts: dict[int, Finding] = {}  # why a launch, by its number, is in doubt
        self.synchronized: set[int] = set()  # the launches whose programs wait for each other
        self.program: int | Array = 0  # the running program, or several in lockstep
        self.line: Callable[[], SourceLine] = kernel_line  # the one that is running
        self.effort = 0.0  # estimated seconds of work
        self.loaded: Counter[str] = Counter()  # bytes, by the name of the view
        self.stored: Counter[str] = Counter()
        self.costs: Counter[str] | None = Counter() if counts_costs else None  # of compiled code
        self._log: races.AccessLog | None = None
        self._owners: dict[View, View | None] = {}
        self._pointed_to: list[View] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        _active.append(self)
        try:
            yield
        except Exception as error:
            if self.stray in (None, error):
                raise
        finally:
            _active.pop()
        if self.stray:
            raise self.stray

    @contextmanager
    def launch(self, kernel: str, interpreter: Interpreter) -> Iterator[Order]:
        number = len(self.launches)
        self.launches.append(kernel)
        self.interpreters.add(interpreter)
        self._log, self.line = races.AccessLog(), kernel_line
        yield self.orders.get(number, Order.FORWARD)
        if self._log and (conflict := self._log.conflict()):
            self.doubt(conflict)
        self._log, self._owners, self._pointed_to = None, {}, []

    def doubt(self, reason: Finding) -> None:
        """This launch's result may depend on what a chip does not promise, so it is run again."""
        self.conflicts.setdefault(len(self.launches) - 1, reason)

    def fail(self, found: Finding) -> NoReturn:
        self.stray = Failure(found)
        raise self.stray

    def checkpoint(self) -> dict[str, Any]:
        """The attributes that accesses in lockstep change, as they are now."""
        names = ("loaded", "stored", "undefined_loads")
        return {name: copy(getattr(self, name)) for name in names} | {"stray": self.stray}

    def rule_out_conflicts(self) -> None:
        if self._log and self._log.conflict():
            raise NotInLockstep
        self.forget_accesses()

    def forget_accesses(self) -> None:
        self._log = races.AccessLog()

    def remarks(self) -> list[Finding]:
        """The warnings, and the clues that may explain a wrong result."""
        found = [*self.warnings.values(), *self.conflicts.values()]
        lanes = (
            finding("memory/undefined-lanes", line=line, poison=self.poison)
            for line in self.undefined_loads
        )
        return [*(each for n, each in enumerate(found) if each not in found[:n]), *lanes]

    def programs_synchronize(self) -> None:
        """This launch takes locks or waits on flags, so sharing an address is no sign of a race."""
        self._log = None
        self.synchronized.add(len(self.launches) - 1)

    def undefined_lanes(self, dtype: np.dtype[Any]) -> float:
        if self.poison is None:
            return 0
        self.undefined_loads[kernel_line()] = None
        return (
            float(ml_dtypes.finfo(dtype).max) / 2 if self.poison == "huge" else float(self.poison)
        )

    def count_effort(self, lanes: int) -> None:
        """Add the cost of one access. `lanes` counts those of all programs, masked or not."""
        self.effort += SECONDS_PER_ACCESS + SECONDS_PER_LANE * lanes

    def access(
        self,
        access: Access,
        origin: View | None,
        addresses: Addresses,
        size: int,
        shares: int | Array,
    ) -> None:
        """Check an access. `shares` is how many of the addresses belong to each program."""
        if origin is not None and len(addresses):
            self._record(access, origin, addresses, size, shares)
        # A pointer that was read from a table has no origin, and each lane may go elsewhere.
        while origin is None and len(addresses):
            view = self.view_at(access, int(addresses[0]))
            here = (addresses >= view.allocation.start) & (addresses < view.allocation.stop)
            self._record(access, view, addresses[here], size, here.sum())
            addresses = addresses[~here]

    def _record(
        self, access: Access, view: View, addresses: Addresses, size: int, shares: int | Array
    ) -> None:
        bounds, is_writable = self.bounds(view)
        moved = self.loaded if access is Access.LOAD else self.stored
        moved[bounds.name] += len(addresses) * size
        self.judge(access, view, addresses, size)
        if self._log is not None and is_writable:
            self._log.add(bounds, races.Touch(self.program, shares, access, self.line(), addresses))

    def bounds(self, view: View) -> tuple[View, bool]:
        """What a pointer into this view may reach, and whether it may write there.

        A kernel may be given a part of an argument as a base pointer to the whole of it.
        """
        if view not in self._owners:
            self._owners[view] = _holder(self.arguments, view.start)
        owner = self._owners[view]
        return owner or view, owner is None or owner.name in self.writable

    def judge(self, access: Access, view: View, addresses: Addresses, size: int) -> None:
        bounds, is_writable = self.bounds(view)
        if access is Access.LOAD:
            outside = view.outside(addresses, size)
            if len(outside) and bounds is not view:
                outside = bounds.outside(outside, size)
        elif is_writable:
            outside = bounds.outside(addresses, size)
        else:
            self._fail_here("memory/read-only", bounds.name)
        if not len(outside):
            return
        if not isinstance(self.program, int):
            raise NotInLockstep
        allocation = bounds.allocation
        beyond = outside[(outside < allocation.start) | (outside + size > allocation.stop)]
        where = bounds.locate(int(beyond[0] if len(beyond) else outside[0]), size)
        if access is not Access.LOAD or len(beyond):
            self._fail_here("memory/outside", bounds.name, access=access, where=where)
        # A load that stays within the allocation is harmless unless its value is used.
        warning = finding("memory/outside-view", bounds.name, line=self.line(), where=where)
        self.warnings.setdefault(self.line(), warning)

    def view_at(self, access: Access, address: int) -> View:
        known = [*self.arguments, *self._pointed_to]
        view = _holder(known, address) or next((v for v in known if address in v.allocation), None)
        if view is None and (view := view_at(address)):
            self._pointed_to.append(view)
        return view or self._fail_here("memory/no-tensor", access=access, address=address)

    def _fail_here(self, name: str, argument: str = "", **details: Any) -> NoReturn:
        self.fail(finding(name, argument, line=self.line(), program=str(self.program), **details))


_active: list[Checker] = [Checker({})]  # The first checks launches outside any call.


def active() -> Checker:
    return _active[-1]


def _holder(views: list[View], address: int) -> View | None:
    near = (view for view in views if view.start <= address < view.end)
    return next((view for view in near if not len(view.outside(np.array([address]), 1))), None)
