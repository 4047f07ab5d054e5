"""Send one case to a backend as an engine would: step by step, eagerly or from a graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from harness.core.case import ALL, Case
from harness.core.errors import Unsupported, require_one_of
from harness.core.findings import Failure, FailureKind, Severity, finding
from harness.core.layouts import LAYOUTS
from harness.core.op import Draw, Op, Problem, Role, list_of
from harness.core.operators import tensors_in
from harness.core.placement import place
from harness.core.poison import poisoned, with_garbage
from harness.emulation.memory.checker import Checker, Order
from harness.runtime.call import Call, Step
from harness.runtime.device_memory import DeviceMemory
from harness.runtime.far_memory import FarMemory
from harness.runtime.graphs import Graph, graph_for
from harness.runtime.new_memory import new_memory
from harness.runtime.requirements import require_layouts
from harness.runtime.subject import Subject
from harness.runtime.traffic import Traffic


@dataclass
class Launch:
    """A call in progress. `Session.watch` sets the fields after `orders`."""

    step: Step
    when: str
    how: Literal["eager", "warm_up", "capture", "replay"] = "eager"
    orders: Mapping[int, Order] = field(default_factory=dict)  # see `Checker`
    same_as: Call | None = None  # see `Call`
    work: Callable[[], object] = field(init=False)  # the backend, with its arguments bound
    checker: Checker = field(init=False)
    traffic: Traffic = field(init=False)

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.traffic.arguments.values())


class Session(ExitStack):
    def __init__(self, subject: Subject, op: Op, case: Case, count_traffic: bool = False) -> None:
        super().__init__()
        self.subject, self.platform = subject, subject.platform
        self.op, self.case, self.count_traffic = op, case, count_traffic
        self.implementation = subject.backend.implementations[op.name]
        if unmade := sorted(case.needs().difference(self.implementation.promises)):
            names = ", ".join(f'"{name}"' for name in unmade)
            raise Unsupported(f"not promised. To declare it: implements(..., promises={{{names}}})")
        self.memory = DeviceMemory(self.platform.device)
        self.effort = 0.0  # of all its calls
        self._built: dict[str, Callable[..., object]] = {}  # by operation
        self._last: Call | None = None
        self._graph: tuple[Graph, object] | None = None  # and the shape that it was captured in
        self._containers: list[Any] = []
        self._new_layouts: dict[str, str] = {}  # of the pools that were replaced

    def beside(self, op: Op, case: Case) -> "Session":
        """Another session on the same instances of the backend's classes."""
        other = Session(self.subject, op, case)
        other._built = self._built
        return other

    def steps(self) -> Iterator[Step]:
        """In each step, the pools' live elements hold what the backend has written so far."""
        first_slot, case = self.implementation.first_slot, self.case
        problems = self.op.problems(case.params, Draw(case.generator(), first_slot))
        written: dict[str, Tensor] = {}
        for number, problem in enumerate(problems, start=1):
            problem = poisoned(problem, self.op, case.poison, first_slot)
            if number == 1 and (case.far or case.high):
                self.memory = FarMemory(self.platform.device, self.op, problem, case.far, case.high)
                self.enter_context(self.memory.in_use())
            if number == 1 and not any(mask.any() for mask in problem.defined.values()):
                # With nothing to compute, guard bands may be the only memory to compare.
                self.case = replace(case, guards=True)
            left = self._last.after.views() if self._last else {}
            for name in written:
                # As on a server, what is no longer live has been freed and overwritten.
                written[name] = written[name] & problem.live.get(name, torch.tensor(True))
                problem.args[name] = torch.where(written[name], left[name], problem.args[name])
            yield self.step_of(problem, number)
            for name, mask in problem.defined.items():
                if self.op.argument(name).role is Role.STATE:
                    written[name] = written.get(name, mask) | mask

    def step_of(self, problem: Problem, number: int = 1) -> Step:
        # Written memory never overlaps itself, so an input that is clobbered is not broadcast.
        layouts = {
            name: key
            for name, key in (self.case.layouts(self.op) | self._new_layouts).items()
            if not self.implementation.may_clobber(name) or LAYOUTS[key].broadcast is None
        }
        sent = replace(problem, args=self.implementation.with_null_slot(self.op, problem.args))
        if self.case.garbage:
            sent = with_garbage(sent, self.op, self.case.generator())
        before = place(sent, self.op, layouts, self.case.poison, self.case.guards)
        return Step(self.op, self.implementation, problem, before, number)

    def call(self, step: Step, when: str = "") -> Iterator[Call]:
        """An eager call. If programs share an address, it is repeated with them in other orders,
        since sharing is a fault only if some order gives a wrong result."""
        call = self.call_once(Launch(step, when))
        yield call
        if self.case.twice:
            yield self._repeat(call)
        racy = call.checker.conflicts
        for order in [Order.REVERSE, Order.TOGETHER] if racy else []:
            again = f"{when} With the programs run {order}:".strip()
            yield self.call_once(Launch(step, again, orders=dict.fromkeys(racy, order)))

    def _repeat(self, call: Call) -> Call:
        """On a chip, programs finish in another order each time. The emulator reverses them, unless
        they wait for each other, which in reverse could take for ever."""
        launches = range(len(call.checker.launches) if self.platform.on_host else 0)
        orders = {n: Order.REVERSE for n in launches if n not in call.checker.synchronized}
        how = f", with the programs run {Order.REVERSE}" if orders else ""
        when = f"{call.when} In a second call{how}:".strip()
        return self.call_once(Launch(call.step, when, orders=orders, same_as=call))

    def call_once(self, launch: Launch) -> Call:
        with self.watch(launch):
            returned = launch.work()
        return self.finish(launch, returned)

    def consult(self, op: Op, args: dict[str, Any], when: str) -> Mapping[str, Any]:
        """The arguments after another operation: the backend's, or else the reference's."""
        if op.name not in self.subject.backend.implementations:
            self.subject.remark(finding("fallback/missing", op=op.name))
            op.invoke(op.reference, args)
            return args
        with self.beside(op, Case(op.typical)) as other:
            call = next(other.call(other.step_of(Problem(args)), when))
        self.effort += other.effort
        return call.after.views()

    def capture(self, step: Step, when: str = "") -> Iterator[Call]:
        """Warm up with one eager call, which is yielded, and then capture."""
        graph = graph_for(self.platform)
        with self.watch(Launch(step, f"{when} In the warm-up:".strip(), "warm_up")) as launch:
            returned = graph.warm_up(launch.work, launch.tensors)
        yield self.finish(launch, returned)
        with self.watch(Launch(step, f"{when} During capture:".strip(), "capture")) as launch:
            graph.capture(launch.work, launch.tensors)
        self._graph = graph, step.shape

    def fits_graph(self, step: Step) -> bool:
        return self._graph is not None and self._graph[1] == step.shape

    def replay(self, step: Step, when: str, *, side_stream: bool = False) -> Call:
        assert self._graph is not None
        with self.watch(Launch(step, when, "replay")) as launch:
            self._graph[0].replay(side_stream)
        return self.finish(launch)

    def unwatched(self, step: Step, tensors: dict[str, Tensor]) -> Callable[[], object]:
        """The step's work alone, to be timed: its graph, or else the bare call."""
        if self._graph is not None:
            return partial(self._graph[0].replay, side_stream=False)
        return self._bound(step.problem.args | tensors)

    def replace(self, pool: str, layout: str | None = None) -> None:
        """From the next call on, pass a new tensor for that pool, or with ALL for every pool."""
        assert self._last is not None
        pools = self.op.pools(self._last.problem.args)
        require_one_of(dict.fromkeys([ALL, *map(list_of, pools), *pools]), pool, "pool to rebind")
        replaced = [name for name in pools if pool in (ALL, name, list_of(name))]
        self.memory.retire(replaced)
        self._new_layouts = dict.fromkeys(map(list_of, replaced), layout) if layout else {}
        self._graph = None

    @contextmanager
    def watch(self, launch: Launch) -> Iterator[Launch]:
        """Load the step's tensors, and watch the backend's work in the block."""
        step, poison = launch.step, self.case.poison
        tensors = self.memory.load(step.before)
        require_layouts(self.implementation.requires, tensors)
        named = tensors | self.memory.retired_views()
        writable = list(filter(step.may_write, tensors))
        launch.checker = Checker(
            named, writable, poison=poison, orders=launch.orders,
            counts_costs=self.subject.counts_costs,
        )  # fmt: skip
        launch.traffic = Traffic(tensors)
        # torch may pick other kernels while it is watched, so a graph that is timed never is.
        is_counted = self.count_traffic and launch.how == "eager"
        self.subject.before_call(self.case)
        try:
            with self.subject.running_backend(launch.checker), self.memory.around_call():
                launch.work = self._bound(step.problem.args | tensors)
                with (
                    new_memory(poison, self.platform.emulated),
                    launch.traffic.watching() if is_counted else nullcontext(),
                ):
                    yield launch
                self.platform.synchronize()
        except Failure as failure:
            failure.when = launch.when
            if failure.kind is FailureKind.WRONG:
                failure.findings += tuple(self.memory.clues())
            if launch.how == "capture" and failure.kind is FailureKind.EXCEPTION:
                failure.kind = FailureKind.CAPTURE
            raise

    def finish(self, launch: Launch, returned: object = None) -> Call:
        """Read back what the backend has left."""
        call = Call(launch.step, self.memory.read(), launch.checker, launch.traffic, launch.when)
        call.same_as, call.remarks = launch.same_as, launch.checker.remarks()
        call.remarks += [finding("call/returned")] * (returned is not None) + self.memory.clues()
        call.stray_writes = self.memory.stray_writes()
        self.subject.remark(*(each for each in call.remarks if each.severity is Severity.WARNING))
        if served_by := getattr(self._built[self.op.name], "served_by", None):
            self.subject.served_by = served_by()
        self.effort += launch.checker.effort
        self.subject.elements_watched += sum(map(len, call.after.buffers.values()))
        self._last = call
        return self.counted(call)

    def counted(self, call: Call) -> Call:
        """Add the call's error, and the number of elements compared, to the test's metrics."""
        metrics = self.subject.metrics
        shares = [float(error.max()) for error in call.errors.values() if error.numel()]
        metrics["error"] = max([metrics.get("error", 0.0), *shares])
        compared = sum(int(mask.sum()) for mask in call.problem.defined.values())
        metrics["compared"] = metrics.get("compared", 0) + compared
        return call

    def _bound(self, args: dict[str, Any]) -> Callable[[], object]:
        built = self._built
        if self.op.name not in built:
            with new_memory(self.case.poison, self.platform.emulated):
                built[self.op.name] = self.implementation.build()
        bound = self.op.bind(args)
        positional = [self._reused(x) if isinstance(x, list | dict) else x for x in bound.args]
        return partial(built[self.op.name], *positional, **bound.kwargs)

    def _reused(self, container: Any) -> Any:
        """A list or dict is the same object until all its tensors are replaced, as in an engine."""
        for old in self._containers:
            if not set(map(id, tensors_in(old))).isdisjoint(map(id, tensors_in(container))):
                if isinstance(old, list):
                    old[:] = container
                else:
                    old.update(container)
                return old
        self._containers.append(container)
        return container
