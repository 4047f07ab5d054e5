# mypy: disable-error-code="no-untyped-def"
"""MLA decode, split along the keys.

A sequence's heads and draft tokens are the rows of one matrix. A program takes a tile of those rows
and one split of the keys. It loads each entry once, and uses it as both key and value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.blocks import rows_of
from harness.backends.triton.launch import (
    SMALLEST_DOT,
    multiprocessors,
    strided,
    tiles,
    token_major,
    with_tiles,
)
from harness.backends.triton.paged import entries_on, fp8_limit, read_scale
from harness.backends.triton.softmax import EMPTY, attend, join, reciprocal

# In keys. Below this, the partial results cost more traffic than the keys.
SHORTEST_SPLIT = 256
WAVES = 8  # programs for each multiprocessor, so that ragged lengths even out
PAIRS = 4  # of token and head, whose splits one program joins


def mla_decode(
    q: Tensor, cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor,
    scale: Tensor, out: Tensor, lse: Tensor, *, softmax_scale: float, causal: bool,
    max_query_len: int,
) -> None:  # fmt: skip
    (T, H, L), N, P = out.shape, len(seq_lens), cache.shape[1]
    if N == 0 or T == 0:
        return
    tile = tiles().for_attention(tiles().wide_decode, max_query_len * H, cache)
    row_tiles = triton.cdiv(max_query_len * H, tile.rows)
    # By what the block table can hold, since the lengths are not on the host.
    longest = block_table.shape[1] * P
    to_fill_the_chip = triton.cdiv(WAVES * multiprocessors(q), row_tiles * N)
    splits = min(triton.cdiv(longest, SHORTEST_SPLIT), to_fill_the_chip)
    if splits == 1:
        parts, part_lse = out[:, :, None], lse[:, :, None]
    else:
        parts = q.new_empty(T, H, splits, L, dtype=torch.float32)
        part_lse = q.new_empty(T, H, splits, dtype=torch.float32)
    split_kernel[(row_tiles, splits, N)](
        *strided(*token_major(q), cache, block_table, cu_seqlens, seq_lens, parts, part_lse),
        scale, softmax_scale, causal, H, P, fp8_limit(cache),
        *with_tiles(L, q.shape[2] - L, least=SMALLEST_DOT), tile.rows, tile.columns,
        SHORTEST_SPLIT, **tile.options,
    )  # fmt: skip
    if splits > 1:
        join_kernel[(triton.cdiv(T * H, PAIRS),)](
            parts, part_lse, *strided(out, lse), T, splits, H, *with_tiles(L), PAIRS
        )


@triton.jit
def pages_of(table, stride, start, stop, P: tl.constexpr, BN: tl.constexpr):
    """Those of a tile of keys. If it cannot span two, that is one number."""
    ts = start if P % BN == 0 else start + tl.arange(0, BN)
    return tl.load(table + ts // P * stride, mask=ts < stop, other=0)


@triton.jit
def split_kernel(
    q, q_s, cache, cache_s, table, table_s, cu_seqlens, cu_s, seq_lens, seq_lens_s,
    parts, parts_s, part_lse, part_lse_s, scale, softmax_scale,
    CAUSAL: tl.constexpr, H: tl.constexpr, P: tl.constexpr, LIMIT: tl.constexpr,
    L: tl.constexpr, BL: tl.constexpr, R: tl.constexpr, BR: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, SHORTEST: tl.constexpr,
):  # fmt: skip
    split, n = tl.program_id(1), tl.program_id(2).to(tl.int64)
    first, queries = rows_of(cu_seqlens, cu_s, n)
    length = tl.load(seq_lens + n * seq_lens_s[0])
    if length == 0 or tl.program_id(0) * BM >= queries * H:
        return
    ms = tl.program_id(0) * BM + tl.arange(0, BM)
    i, h = ms // H, (ms % H).to(tl.int64)
    ls, rs = tl.arange(0, BL)[None, :], L + tl.arange(0, BR)[None, :]
    in_m, in_l, in_r = i < queries, ls < L, rs < L + R
    per_split = tl.cdiv(tl.maximum(tl.cdiv(length, tl.num_programs(1)), SHORTEST), BN) * BN
    part_lse += (first + i) * part_lse_s[0] + h * part_lse_s[1] + split * part_lse_s[2]
    if split * per_split >= length:
        tl.store(part_lse, EMPTY, mask=in_m)
        return

    q += ((first + i) * q_s[0] + h * q_s[1])[:, None]
    q_latent = tl.load(q + ls, mask=in_m[:, None] & in_l, other=0.0)
    q_rope = tl.load(q + rs, mask=in_m[:, None] & in_r, other=0.0)
    cache_scale = read_scale(scale, LIMIT)
    stop = tl.minimum((split + 1) * per_split, length)
    seen = tl.minimum(length - queries + i + 1, stop)[:, None] if CAUSAL else stop
    top, total = tl.full((BM,), EMPTY, tl.float32), tl.zeros((BM,), tl.float32)
    weighted = tl.zeros((BM, BL), tl.float32)
    # Pages are looked up a tile ahead. Otherwise the compiler would not load entries ahead.
    table += n * table_s[0]
    pages = pages_of(table, table_s[1], split * per_split, stop, P, BN)
    # What LICM would hoist out of this loop does not fit in registers.
    for start in tl.range(split * per_split, stop, BN, disable_licm=True):
        ts = start + tl.arange(0, BN)
        cached = ts < stop
        entries = entries_on(cache, cache_s, pages, ts % P)[:, None]
        pages = pages_of(table, table_s[1], start + BN, stop, P, BN)
        latent = tl.load(entries + ls * cache_s[2], mask=cached[:, None] & in_l, other=0.0)
        k_rope = tl.load(entries + rs * cache_s[2], mask=cached[:, None] & in_r, other=0.0)
        latent, k_rope = latent.to(q_latent.dtype), k_rope.to(q_latent.dtype)
        scores = tl.dot(q_rope, tl.trans(k_rope), tl.dot(q_latent, tl.trans(latent)))
        scores = tl.where(ts[None, :] < seen, scores * (softmax_scale * cache_scale), EMPTY)
        top, total, weighted = attend(scores, latent, top, total, weighted)

    tl.store(part_lse, top + tl.log(total), mask=in_m)
    parts += ((first + i) * parts_s[0] + h * parts_s[1] + split * parts_s[2])[:, None]
    result = weighted * (reciprocal(total) * cache_scale)[:, None]
    tl.store(parts + ls * parts_s[3], result, mask=in_m[:, None] & in_l)


@triton.jit
def join_kernel(
    parts, part_lse, out, out_s, lse, lse_s, T, splits,
    H: tl.constexpr, L: tl.constexpr, BL: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Nothing has written the parts of padding rows. That is no matter: they are undefined."""
    pairs = (tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS))[:, None]
    rows, h, ls = pairs // H, pairs % H, tl.arange(0, BL)[None, :]
    inside = (rows < T) & (ls < L)
    top, total = tl.full((PAIRS, 1), EMPTY, tl.float32), tl.zeros((PAIRS, 1), tl.float32)
    weighted = tl.zeros((PAIRS, BL), tl.float32)
    for split in range(splits):
        index = pairs * splits + split
        one_lse = tl.load(part_lse + index, mask=rows < T, other=EMPTY)
        one = tl.load(parts + index * L + ls, mask=inside & (one_lse != EMPTY), other=0.0)
        top, total, weighted = join(one, one_lse, top, total, weighted)
    out += rows * out_s[0] + h * out_s[1] + ls * out_s[2]
    tl.store(out, weighted * reciprocal(total), mask=inside)
    tl.store(lse + rows * lse_s[0] + h * lse_s[1], top + tl.log(total), mask=rows < T)
