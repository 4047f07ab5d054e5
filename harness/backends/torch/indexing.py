"""Ragged reads and writes with fixed shapes, so that the host never waits for the device."""

import torch
from torch import Tensor


def token_grid(cu_seqlens: Tensor, length: int, first: int = 0) -> tuple[Tensor, Tensor]:
    """The rows [N, length] of each sequence's tokens from `first` on, and which of them exist."""
    rows = cu_seqlens[:-1, None] + torch.arange(first, first + length, device=cu_seqlens.device)
    exists = rows < cu_seqlens[1:, None]
    return rows.where(exists, 0), exists


def put_where(
    target: Tensor, index: Tensor | tuple[Tensor, ...], values: Tensor, chosen: Tensor
) -> None:
    """`target[index[chosen]] = values[chosen]`, where `chosen` and each index have one axis.

    The entries that are not chosen repeat one that is. If none is, they rewrite entry 0 as it is.
    """
    indices = index if isinstance(index, tuple) else (index,)
    everyone = torch.arange(len(chosen), device=chosen.device)
    source = everyone.where(chosen, chosen.int().argmax())
    anyone = chosen.any()
    values = values[source].to(target.dtype).where(anyone, target[(0,) * len(indices)])
    target[tuple(each[source].where(anyone, 0).long() for each in indices)] = values
