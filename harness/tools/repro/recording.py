"""Record each call of a case as it lay in memory, with what it should have left there."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from harness.core.case import Case
from harness.core.op import Role
from harness.core.placement import bits
from harness.core.tolerance import Choice, Expected
from harness.core.words import Scalar
from harness.emulation.memory.checker import Checker
from harness.runtime.call import Call, Step
from harness.runtime.device_memory import DeviceBuffer
from harness.runtime.far_rows import FarRows
from harness.runtime.op_subject import OpSubject
from harness.runtime.rules import stray_changes, wrong_values
from harness.runtime.session import Launch, Session
from harness.runtime.traffic import Traffic
from harness.tools.repro.player import CALLS, TENSORS


@dataclass
class RecordedCall:
    facts: dict[str, Any]  # for calls.json
    tensors: dict[str, Tensor]  # under the names that docs/repro.md lists
    call: Call  # until it returns, as if it had changed nothing
    is_wrong: bool = False


@dataclass
class Recording:
    folder: Path
    calls: list[RecordedCall] = field(default_factory=list)
    names: dict[DeviceBuffer, str] = field(default_factory=dict)

    def name(self, buffer: DeviceBuffer) -> str:
        """A buffer is named after its first argument, with a number to tell a replacement apart."""
        first = next(iter(buffer.views))
        return self.names.setdefault(buffer, f"{first}#{len(self.names)}")

    def save(self) -> None:
        """Write the calls up to the first wrong one."""
        calls, tensors = [], dict[str, Tensor]()
        for number, recorded in enumerate(self.calls, start=1):
            choices, expected = _expectations(recorded.call)
            calls.append(recorded.facts | {"choices": choices})
            tensors |= {
                f"call{number}.{name}": x.clone(memory_format=torch.contiguous_format)
                for name, x in (recorded.tensors | expected).items()
            }
            if recorded.is_wrong:
                break
        save_file(tensors, self.folder / TENSORS)
        (self.folder / CALLS).write_text(json.dumps(calls, indent=1), encoding="utf-8")


class RecordingSubject(OpSubject):
    recording: Recording
    case: Case

    def session(self, case: Case, count_traffic: bool = False) -> Session:
        if (case.views, case.far) != (self.case.views, self.case.far):  # A refusal is being probed.
            return super().session(case)
        session = RecordingSession(self, self.op, case)
        session.recording = self.recording = Recording(self.recording.folder)
        return session


class RecordingSession(Session):
    recording: Recording

    @contextmanager
    def watch(self, launch: Launch) -> Iterator[Launch]:
        self.recording.calls.append(self._record(launch))
        self.recording.save()  # now, since the call may kill the process
        with super().watch(launch):
            yield launch

    def finish(self, launch: Launch, returned: object = None) -> Call:
        call, recorded = super().finish(launch, returned), self.recording.calls[-1]
        recorded.call, recorded.is_wrong = call, any([*wrong_values(call), *stray_changes(call)])
        return call

    def _record(self, launch: Launch) -> RecordedCall:
        step, memory = launch.step, launch.step.before
        views = self.memory.load(memory)
        free = {name: torch.zeros(len(x), dtype=torch.bool) for name, x in memory.buffers.items()}
        for name, place in memory.places.items():
            if step.may_write(name):
                place.within(free[place.buffer]).logical_or_(_may_change(step, name))
        buffers = [(buffer, free[name]) for name, buffer in self.memory.buffers.items()]
        tensors, sizes = dict[str, Tensor](), {}
        for buffer, mask in [*buffers, *((old.buffer, None) for old in self.memory.retired)]:
            name = self.recording.name(buffer)
            sizes[name] = {"size": len(buffer.flat), "dtype": _named(buffer.flat.dtype)}
            tensors |= {f"{key}.{name}": x for key, x in _contents(buffer, mask).items()}
        arguments = {}
        for name, view in views.items():
            buffer = self.memory.buffers[memory.places[name].buffer]
            arguments[name] = {
                "buffer": self.recording.name(buffer),
                "shape": list(view.shape),
                "strides": list(view.stride()),
                "offset": view.storage_offset(),
                "written": step.may_write(name),
            }
            if isinstance(buffer, FarRows):
                tensors[f"rows.{name}"] = buffer.rows[: memory.places[name].shape[0]]
        values = {k: x for k, x in step.problem.args.items() if isinstance(x, Scalar)}
        facts: dict[str, Any] = {"how": launch.how, "when": launch.when, "orders": launch.orders}
        facts |= {"poison": self.case.poison, "buffers": sizes, "tensors": arguments}
        unchanged = Call(step, memory, Checker({}), Traffic({}))
        return RecordedCall(facts | {"values": values}, tensors, unchanged)


def _may_change(step: Step, name: str) -> Tensor:
    everywhere = torch.tensor(step.may_write_all_of(name))
    is_state = step.op.argument(name).role is Role.STATE
    return step.problem.defined.get(name, everywhere) if is_state else everywhere


def _contents(buffer: DeviceBuffer, may_change: Tensor | None) -> dict[str, Tensor]:
    """For a buffer of gigabytes, this is only the elements that were set, with their offsets."""
    if isinstance(buffer, FarRows):
        where, mask = buffer.touched(may_change)
        return {"where": where.cpu(), "bits": bits(buffer.flat)[where].cpu(), "may_change": mask}
    held = bits(buffer.read())
    return {
        "bits": held,
        "may_change": torch.zeros_like(held).bool() if may_change is None else may_change,
    }


def _expectations(call: Call) -> tuple[dict[str, str], dict[str, Tensor]]:
    """What is wrong with each output that is a choice, and the tensors to compare with."""
    choices, tensors = {}, dict[str, Tensor]()
    for name, error in call.errors.items():
        expected, defined = call.expected[name], call.problem.defined[name]
        if isinstance(expected, Choice):
            wrong = (error > 1).nonzero()[:1].tolist()
            choices[name] = "".join(
                f"{name}{i} is not {expected.describe(tuple(i))}" for i in wrong
            )
            named = {"chosen": call.after.views()[name].double()}
        else:
            assert isinstance(expected, Expected)
            defined = call.compared(name)
            named = dict(zip(("low", "high"), expected.limits, strict=True))
            named["expected"] = expected.as_stored
        tensors |= {f"{key}.{name}": x.where(defined, torch.nan) for key, x in named.items()}
        if call.same_as:
            tensors[f"repeats.{name}"] = call.compared(name)
    return choices, tensors


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
