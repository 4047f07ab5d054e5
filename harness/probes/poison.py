"""Fill what must not matter with values that show if it does."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.op import Argument, Op, Problem, Role

# NaN survives a zero weight, but not `fmax` or a comparison. Infinite and huge values do.
POISONS = ("nan", "inf", "huge")


def poison_value(kind: str | None, dtype: torch.dtype) -> float:
    if kind == "huge":
        return torch.finfo(dtype).max / 2
    return float(kind or "nan")


def poisoned(problem: Problem, op: Op[Any], kind: str | None, null_slot: int | None) -> Problem:
    """With `kind`, spoil all that is not live. Outputs and a null slot are always spoiled."""
    args = dict(problem.args)
    for name, argument in op.arguments.items():
        if args[name] is None:
            continue
        tensor = args[name] = args[name].clone()
        if argument.role is Role.OUTPUT:
            _mark_unwritten(tensor, kind)
        unused = torch.zeros_like(tensor, dtype=torch.bool)
        if kind and name in problem.live:
            unused = ~problem.live[name]
        if argument.role is Role.STATE:
            # Stale and null indices lead here. Half stays finite, or NaN over NaN would hide.
            half = (torch.arange(unused[0].numel()) % 2 == 0).view_as(unused[0])
            if kind:
                unused[-1] = half
            if null_slot is not None:
                unused[null_slot] = half
        if argument.slots_of:
            tensor[unused] = _stale_slots(tensor, unused, _spare_slot(argument, problem))
        elif unused.any():
            tensor[unused] = poison_value(kind, tensor.dtype)
    return replace(problem, args=args)


def _mark_unwritten(output: Tensor, kind: str | None) -> None:
    output.fill_(poison_value(kind, output.dtype))
    if output.isnan().any():  # One bit tells this NaN from those that arithmetic makes.
        output.view(torch.uint8)[..., :: output.itemsize] |= 2


def filler(name: str, argument: Argument, problem: Problem, kind: str | None) -> float:
    """What goes in the gaps of a view and in its guard bands.

    For integers that is wrong but in range, so that a stray read gives a wrong result on a real
    device and does not take it down.
    """
    tensor = problem.args[name]
    if tensor.is_floating_point():
        return poison_value(kind, tensor.dtype)
    if argument.slots_of:
        return _spare_slot(argument, problem)
    return tensor.flatten()[0].item() if tensor.numel() else 0


def _spare_slot(argument: Argument, problem: Problem) -> int:
    assert argument.slots_of is not None
    return len(problem.args[argument.slots_of]) - 1


def _stale_slots(table: Tensor, unused: Tensor, spare: int) -> Tensor:
    """By turns a slot that nobody uses, and one that a live sequence does."""
    stale = torch.full((int(unused.sum()),), spare, dtype=table.dtype)
    in_use = table[~unused & (table >= 0)]
    if len(in_use):
        stale[1::2] = in_use[0]
    return stale
