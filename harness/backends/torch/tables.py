"""The tables that attention reads: a draft block's window, and a rank's share of the batch."""

import torch
from torch import Tensor


def draft_window_indices(
    block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor, indices: Tensor, lengths: Tensor,
    *, window: int, page_size: int,
) -> None:  # fmt: skip
    (T, W), N, P = indices.shape, len(seq_lens), page_size
    if N == 0:
        indices.fill_(-1)
        lengths.zero_()
        return
    start = (seq_lens - cu_seqlens.diff() - window).clamp(min=0)
    positions = start[:, None] + torch.arange(W, device=indices.device)
    seen = positions < seq_lens[:, None]
    slots = block_table.gather(1, positions.where(seen, 0) // P) * P + positions % P
    owner = (torch.arange(T, device=indices.device)[:, None] >= cu_seqlens[1:]).sum(1)
    live, owner = owner < N, owner.clamp(max=N - 1)
    indices.copy_(slots[owner].where(seen[owner] & live[:, None], -1))
    lengths.copy_((seq_lens - start)[owner].where(live, 0))


def context_shard(
    cu_seqlens: Tensor, seq_lens: Tensor, rank_cu_seqlens: Tensor, rank_seq_lens: Tensor,
    *, tokens: int, rank: int, ranks: int, causal: bool,
) -> None:  # fmt: skip
    run = -(-tokens // ranks)
    offsets = cu_seqlens - rank * run
    rank_cu_seqlens.copy_(offsets.clamp(0, run))
    lengths = seq_lens - (offsets[1:] - rank_cu_seqlens[1:]) if causal else seq_lens
    rank_seq_lens.copy_(lengths * ((rank_cu_seqlens.diff() > 0) & (seq_lens > 0)))
