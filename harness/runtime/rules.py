"""What a call must not do. Each rule yields a finding for each argument that breaks it."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import torch
from torch import Tensor

from harness.core.errors import BadInput, Inconclusive
from harness.core.findings import Finding, finding
from harness.core.op import Role, Verdict
from harness.core.placement import bits
from harness.core.tolerance import Choice, Expected, mask_fills
from harness.emulation.memory.views import View
from harness.runtime.call import Call

NEAR = 0.05  # An error within this share of its row's largest element is `inexact`.


def wrong_values(call: Call) -> Iterator[Finding]:
    """A defined element that is further from the oracle than its bound, or does not repeat."""
    before, after = call.step.before.views(), call.after.views()
    for name, error in call.errors.items():
        _require_an_answer(call, name)
        expected = call.expected[name]
        # What a sampler's own choices left out still counts in the message.
        defined = (
            call.problem.defined[name] if isinstance(expected, Choice) else call.compared(name)
        )
        for wrong in _by_fault(expected, error > 1):
            worst = _index(error.where(wrong, 0).argmax(), error)
            unwritten = not _changed(before[name], after[name])[wrong].any()
            symptom = "unwritten" if unwritten else _symptom(call, name, wrong, worst)
            yield finding(
                f"value/{symptom}",
                name,
                element=worst,
                got=_number(after[name][worst]),
                expected=expected.describe(worst),
                count=int(wrong.sum()),
                total=int(defined.sum()),
                only=_pattern(call, name, wrong, among=defined),
            )
    if call.same_as:
        yield from _other_bits(call, call.same_as.after.views())


def stray_changes(call: Call) -> Iterator[Finding]:
    """A changed bit outside what may be written: in an input, another slot, a gap, a guard band."""
    memory = call.step.before
    before, after = memory.views(), call.after.views()
    changed = {name: _changed(x, call.after.buffers[name]) for name, x in memory.buffers.items()}
    for name, place in memory.places.items():
        stray = place.within(changed[place.buffer])
        if not stray.any():
            continue
        forbidden = ~call.problem.defined.get(name, torch.tensor(False)) & stray
        # Clear this view's part of `changed`. What is left at the end lies in no view.
        torch.atleast_1d(stray)[stray.nonzero(as_tuple=True)] = False
        if call.step.may_write_all_of(name) or not forbidden.any():
            continue
        first = _index(forbidden.int().argmax(), forbidden)
        yield finding(
            "stray-write/state"
            if call.op.argument(name).role is Role.STATE
            else "stray-write/input",
            name,
            element=first,
            before=_number(before[name][first]),
            after=_number(after[name][first]),
            count=int(forbidden.sum()),
            only=_pattern(call, name, forbidden, among=torch.ones_like(forbidden)),
        )
    for name, outside in changed.items():
        if outside.any():
            buffer = memory.buffers[name]
            address = buffer.data_ptr() + int(outside.int().argmax()) * buffer.itemsize
            where = View(name, before[name]).locate(address, buffer.itemsize)
            yield finding("stray-write/outside", name, count=int(outside.sum()), where=where)
    yield from call.stray_writes


def _other_bits(call: Call, first: dict[str, Tensor]) -> Iterator[Finding]:
    after = call.after.views()
    for name in call.errors:
        compared = call.compared(name)
        differs = _changed(first[name], after[name]) & compared
        if differs.any():
            where = _index(differs.int().argmax(), differs)
            yield finding(
                "value/not-repeatable",
                name,
                element=where,
                got=f"{after[name][where].item():.10g}",  # enough digits to show the last bit
                first=f"{first[name][where].item():.10g}",
                count=int(differs.sum()),
                total=int(compared.sum()),
                only=_pattern(call, name, differs, among=compared),
            )


def _require_an_answer(call: Call, name: str) -> None:
    """Refuse an oracle of NaN or an infinite bound, since any result would pass against them."""
    expected, defined = call.expected[name], call.compared(name)
    if isinstance(expected, Expected):
        if (expected.value.isnan() & defined).any():
            raise BadInput(f"the reference gives NaN in `{name}` on this case. Choose another.")
        if (~expected.bound.isfinite() & defined).any():
            raise Inconclusive(f"`{name}` overflows the case's own types. Choose wider ones.")
        sizes = expected.value.abs().where(defined, 0)
        if call.op.is_users and sizes.any() and (sizes <= expected.bound).all():
            raise Inconclusive(
                f"Zeros would pass in `{name}`, since the reference in its own types is so far "
                "from the reference in float64."
            )


def _by_fault(expected: Verdict, wrong: Tensor) -> Iterator[Tensor]:
    """A choice can be wrong in several ways. Each gets a finding, so that none hides another."""
    for fault in expected.faults.values() if isinstance(expected, Choice) else [wrong]:
        if (wrong & fault).any():
            yield wrong & fault
            wrong = wrong & ~fault


def _symptom(call: Call, name: str, wrong: Tensor, worst: tuple[int, ...]) -> str:
    """What all the wrong elements have in common, if anything."""
    expected, values = call.expected[name], call.after.views()[name].double()[wrong]
    if values.isnan().all():
        return "nan"
    if isinstance(expected, Choice):
        return expected.fault_at(worst)[0]
    if values.isinf().all():
        return "infinite"
    if not values.any():
        return "zero"
    assert isinstance(expected, Expected)
    right = expected.as_stored.nan_to_num(0, 0, 0)
    # Poison, or a value that stands for -inf, would make any error look small.
    is_real = call.compared(name)
    if call.op.is_users:
        is_real = is_real & ~mask_fills(right, is_real)
    near = NEAR * right.abs().where(is_real, 0).amax(-1, keepdim=True).expand_as(right)[wrong]
    return "inexact" if ((values - right[wrong]).abs() <= near).all() else "wrong"


def _changed(before: Tensor, after: Tensor) -> Tensor:
    return bits(before) != bits(after)


def _number(element: Tensor) -> str:
    return f"{element:.7g}" if element.is_floating_point() else str(element.item())


def _index(flat: Tensor, tensor: Tensor) -> tuple[int, ...]:
    return tuple(int(i) for i in torch.unravel_index(flat, tensor.shape))


def _pattern(call: Call, name: str, marked: Tensor, among: Tensor) -> dict[str, str]:
    """The sequences, and the positions along each axis, that hold all the marked elements."""
    along = [
        (axis, _positions(marked, number), _positions(among, number))
        for number, axis in enumerate(call.op.argument(name).axes)
    ]
    if not along:
        return {}
    owner, rows = call.problem.sequence_of.get(name, {}), along[0][1]
    if rows <= owner.keys():
        along.insert(0, ("sequence", {owner[row] for row in rows}, set(owner.values())))
    facts = [(axis, _ranges(found)) for axis, found, possible in along if found != possible]
    # A long list would not help the reader.
    return {axis: ", ".join(ranges) for axis, ranges in facts if len(ranges) <= 4}


def _positions(mask: Tensor, axis: int) -> set[int]:
    return set(mask.nonzero()[:, axis].unique().tolist())


def _ranges(numbers: Iterable[int]) -> list[str]:
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends]
