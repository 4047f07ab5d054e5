"""One backend's implementation of one operation, under test on one platform."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from harness.backend import Backend
from harness.call import Call, Trial
from harness.case import Case
from harness.emulation.checker import Checker, Order
from harness.errors import Failure, Kind, Unsupported
from harness.op import NONE, Draw, Op, Problem, Role
from harness.platforms.platform import Platform
from harness.probes.launches import device_launches
from harness.probes.layouts import LAYOUTS
from harness.probes.placement import Memory, place
from harness.probes.poison import poisoned
from harness.probes.traffic import watch_traffic
from harness.raised import blamed_on_backend


class Subject:
    """Lives for one test, and gathers what goes into that test's result."""

    def __init__(
        self,
        op: Op[Any],
        backend: Backend,
        platform: Platform,
        before_call: Callable[[Case], None] = lambda case: None,
    ) -> None:
        self.op = op
        self.backend = backend
        self.platform = platform
        self.implementation = backend.implementations[op.name]
        self.metrics: dict[str, float] = {}
        self.kernels: dict[str, None] = {}
        self.notes: dict[str, None] = {}
        self._before_call = before_call
        self._function: Callable[..., object] | None = None

    def run(self, case: Case, *, count_traffic: bool = False) -> Trial:
        """Make the case's calls. Raises `Unsupported`, or `Failure` if a call does not return.

        Cases are small, to be quick. If the backend declines one that is not about its sizes, it
        gets the same case at a real model's, so that a kernel for one model meets every check.
        """
        try:
            return self._run_or_refuse(case, count_traffic)
        except Unsupported as reason:
            sizes, typical = self.op.cases.model_sizes, self.op.cases.typical
            if any(getattr(case.params, name) != getattr(typical, name) for name in sizes):
                raise
            settings = ",".join(f"{name}={size}" for name, size in sizes.items())
            self.notes[f"Run at {settings}, since the backend declined less: {reason}"] = None
        return self._run_or_refuse(case.at_model_sizes(self.op), count_traffic)

    def fresh(self) -> None:
        """Build a stateful implementation anew at the next call."""
        self._function = None

    def _run_or_refuse(self, case: Case, count_traffic: bool) -> Trial:
        try:
            return Trial(list(self._calls(case, count_traffic)))
        except (Unsupported, Failure) as error:
            complained = isinstance(error, Unsupported) or error.kind is Kind.EXCEPTION
            # After a fault on a device, nothing more can be learnt in this process.
            may_be_refusal = complained and case.layouts(self.op) and self.platform.answers()
            if not (may_be_refusal and self._accepts(replace(case, views=()))):
                raise
            views = ", ".join(f"{name}:{layout}" for name, layout in case.views)
            message = f"Refusal of a view ({views}) whose contiguous twin is accepted: {error}"
            raise Failure(message, Kind.REFUSAL) from error

    def _accepts(self, case: Case) -> bool:
        try:
            next(self._calls(case, count_traffic=False))
        except Unsupported:
            return False
        except Failure as failure:
            return failure.kind is not Kind.EXCEPTION
        return True

    def _calls(self, case: Case, count_traffic: bool) -> Iterator[Call]:
        """Later calls find the pools as the backend left them, and new values in old buffers."""
        null_slot = self.implementation.null_slot
        draw = Draw(case.generator(), first_slot=int(null_slot is not None))
        pools: dict[str, torch.Tensor] = {}
        memory: Memory | None = None
        for step, problem in enumerate(self.op.problems(case.params, draw), start=1):
            problem = poisoned(problem, self.op, case.poison, null_slot)
            problem.args.update(pools)
            for name, argument in self.op.arguments.items():
                if argument.slots_of and null_slot is not None:
                    problem.args[name][problem.args[name] == NONE] = null_slot
            before = place(problem, self.op, self._layouts(case), case.poison, case.guards)
            memory = before.copy(self.platform.device, reuse=memory)
            call, racy = self._call(case, problem, before, memory, count_traffic, {})
            call.when = f"At step {step}:" if step > 1 else ""
            yield call
            # Programs that share an address are no fault unless some order gives a wrong result.
            for order in [Order.REVERSE, Order.TOGETHER] if racy else []:
                memory = before.copy(self.platform.device, reuse=memory)
                orders = dict.fromkeys(racy, order)
                again, _ = self._call(case, problem, before, memory, count_traffic, orders)
                again.when = f"{call.when} With the programs run {order}:".strip()
                yield again
            after = call.after.views()
            pools = {n: after[n] for n, a in self.op.arguments.items() if a.role is Role.STATE}

    def _layouts(self, case: Case) -> dict[str, str]:
        """What is written never overlaps itself, so an input that is clobbered is not broadcast."""
        return {
            name: key
            for name, key in case.layouts(self.op).items()
            if name not in self.implementation.clobbers or LAYOUTS[key].broadcast is None
        }

    def _call(
        self,
        case: Case,
        problem: Problem,
        before: Memory,
        memory: Memory,
        count_traffic: bool,
        orders: dict[int, Order],
    ) -> tuple[Call, list[int]]:
        """The call, and the numbers of its launches in which programs shared an address."""
        tensors = memory.views()
        written = {name for name, argument in self.op.arguments.items() if argument.is_written}
        checker = Checker(
            memory.views(),
            written | self.implementation.clobbers,
            poison=case.poison,
            orders=orders,
        )
        traffic = watch_traffic(memory.views(), case.poison)
        launches = checker.launches
        self._before_call(case)
        try:
            with (
                blamed_on_backend(checker, self.platform.on_host),
                checker.watching() if self.platform.on_host else device_launches(launches),
            ):
                if self._function is None:
                    with watch_traffic({}, case.poison) if case.poison else nullcontext():
                        self._function = self.implementation.build()
                with traffic if count_traffic or case.poison else nullcontext():
                    returned = self.op.invoke(self._function, problem.args | tensors)
                self.platform.synchronize()
        finally:
            self.kernels.update(dict.fromkeys(launches))
        warnings, clues = checker.remarks()
        self.notes.update(dict.fromkeys(warnings))
        if returned is not None:
            clues.append("The backend returned a value. Only what it writes in place counts.")
        after = memory.copy("cpu")
        call = Call(
            self.op, self.implementation, problem, before, after, launches, traffic, warnings, clues
        )
        shares = [float(error.max()) for error in call.errors.values() if error.numel()]
        self.metrics["error"] = max([self.metrics.get("error", 0.0), *shares])
        compared = sum(int(mask.sum()) for mask in problem.defined.values())
        self.metrics["compared"] = self.metrics.get("compared", 0) + compared
        return call, list(checker.conflicts)
