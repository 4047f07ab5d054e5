"""One case of `speed`: first its verdict, then its counts, and on real hardware its time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness.checks.speed import peaks
from harness.checks.speed.least_work import least_work
from harness.checks.speed.repeats import RepeatedMemory
from harness.checks.speed.stopwatch import Stopwatch, seconds_by_kernel, seconds_of
from harness.core.errors import Inconclusive
from harness.emulation.memory.checker import Checker, Interpreter
from harness.runtime.call import Call
from harness.runtime.session import Session

STOPWATCH = Stopwatch()
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS_OF_ROUNDS = 5, 50, 0.2


class Bench:
    def __init__(self, session: Session) -> None:
        self.session, self.device = session, session.platform.device
        self.repeats = session.case.repeats or 1
        if self.repeats > 1:
            null_slot = session.implementation.null_slot
            session.memory = RepeatedMemory(self.device, session.op, self.repeats, null_slot)
        self.step = next(session.steps())

    def calls(self) -> Iterator[Call]:
        """Two calls to be judged. The second is made in the same way as the timed ones."""
        session, step, memory = self.session, self.step, self.session.memory
        last = self.first = next(session.call(step))
        is_interpreted = session.platform.on_host and last.checker.launches  # and so never timed
        if session.implementation.capturable and not session.platform.on_host:
            list(session.capture(step))
            last = session.replay(step, "In a replay:")
        elif not is_interpreted:
            last = next(session.call(step, "In a second call:"))
        yield from (self.first, last)
        if isinstance(memory, RepeatedMemory):
            for repeat in memory.distinct_repeats(step.problem.defined):
                after, when = memory.read(repeat), f"In repeat {repeat}:"
                yield session.counted(replace(last, after=after, when=when))

    def counts(self) -> dict[str, float]:
        call, seen, work = self.first, self.first.checker, least_work(self.first, self.repeats)
        counts: dict[str, float] = {
            "least_bytes": sum(work.bytes.values()),
            "flops": work.flops,
            "launches": len(seen.launches),
            **call.traffic.metrics(),
        }
        if self.session.subject.is_emulated:
            counts["torch_bytes"] = call.traffic.bytes_moved
        # A kernel that ran as source has no costs, and a part must not pass for the whole.
        if seen.costs and seen.interpreters == {Interpreter.PTX}:
            counts |= {**seen.costs, "least_sectors": work.sectors}
        if self.session.subject.is_emulated and seen.launches:
            counts |= {"bytes_loaded": seen.loaded.total(), "bytes_stored": seen.stored.total()}
            if pools := call.op.pools(call.problem.args):
                counts["pool_bytes"] = sum(seen.loaded[name] + seen.stored[name] for name in pools)
                counts["least_pool_bytes"] = sum(work.bytes[name] for name in pools)
        return counts

    def times(self, benchmark: Any) -> dict[str, float]:
        """`benchmark` is pytest-benchmark's fixture, with `STOPWATCH` as its timer."""
        session, device = self.session, self.device
        if benchmark.disabled:
            raise Inconclusive("pytest-benchmark is disabled, so nothing was timed.")
        tensors = session.memory.load(self.step.before)
        changed = [
            (tensor, tensor.clone())
            for name, tensor in tensors.items()
            if self.step.may_write(name)
        ]

        def restore() -> None:
            session.subject.before_call(session.case)
            for tensor, original in changed:
                tensor.copy_(original)

        with session.subject.running_backend(Checker({}), timed=True):
            work = session.unwatched(self.step, tensors)
            rounds = int(SECONDS_OF_ROUNDS / max(seconds_of(work, device), 1e-6))
            benchmark.group = f"{session.op.name} {session.case.id}"
            benchmark.pedantic(
                partial(STOPWATCH.run, work, device),
                setup=restore,
                rounds=min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS),
            )
            restore()
            traced = seconds_by_kernel(work, device) if self.session.subject.kernels else {}
        stats, floor = benchmark.stats.stats, self._floor()
        times = {"seconds": stats.median, "spread": stats.iqr / stats.median, **floor}
        times["floor_share"] = floor["floor_seconds"] / stats.median
        own = {
            f"{name}.seconds": traced[name]
            for name in self.session.subject.kernels
            if name in traced
        }
        return times | own | ({"kernel_seconds": sum(own.values())} if own else {})

    def _floor(self) -> dict[str, float]:
        work = least_work(self.first, self.repeats)
        # bfloat16 is a matrix unit's fastest type apart from fp8. On most CPUs it is slow.
        on_matrix_units = self.session.op.matrix_units and self.device.type != "cpu"
        bandwidth = peaks.bytes_per_second(self.device)
        rate = peaks.flops_per_second(
            self.device, torch.bfloat16 if on_matrix_units else torch.float32
        )
        return {
            "floor_seconds": max(sum(work.bytes.values()) / bandwidth, work.flops / rate),
            "device_bytes_per_second": bandwidth,
            "device_flops_per_second": rate,
        }
