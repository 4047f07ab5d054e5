"""MLA decode, split along the keys.

A sequence's heads and draft tokens are the rows of one matrix. A program takes a tile of those rows
and one split of the keys. It loads each entry once, and uses it as both key and value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.common import sequence_rows
from harness.backends.triton.launch import (
    MIN_DOT,
    dense_features,
    multiprocessors,
    tiles,
    with_strides,
    with_tile_sizes,
)
from harness.backends.triton.paged import entries_in, fp8_limit, read_scale
from harness.backends.triton.softmax import NEG_INF, attend, join, reciprocal

MIN_SPLIT = 256  # keys. With fewer, the partial results cost more memory traffic than the keys.
WAVES = 8  # programs per multiprocessor, so that ragged lengths even out
PAIRS = 4  # (token, head) pairs per program of `join_kernel`


def mla_decode(
    q: Tensor, cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor,
    scale: Tensor | None, out: Tensor, lse: Tensor, *, softmax_scale: float, causal: bool,
    max_query_len: int,
) -> None:  # fmt: skip
    (T, H, L), N, P = out.shape, len(seq_lens), cache.shape[1]
    if N == 0 or T == 0:
        return
    tile = tiles().for_attention(tiles().wide_decode, max_query_len * H, cache)
    row_tiles = triton.cdiv(max_query_len * H, tile.rows)
    # Size the splits by the block table's capacity, since the lengths are not on the host.
    longest = block_table.shape[1] * P
    to_fill_the_chip = triton.cdiv(WAVES * multiprocessors(q), row_tiles * N)
    splits = min(triton.cdiv(longest, MIN_SPLIT), to_fill_the_chip)
    if splits == 1:
        parts, part_lse = out[:, :, None], lse[:, :, None]
    else:
        parts = q.new_empty(T, H, splits, L, dtype=torch.float32)
        part_lse = q.new_empty(splits, T, H, dtype=torch.float32).permute(1, 2, 0)
    tables = block_table, cu_seqlens, seq_lens
    tensors = with_strides(*dense_features(q), cache, *tables, parts, part_lse)
    sizes = with_tile_sizes(L, q.shape[2] - L, least=MIN_DOT)
    constants = causal, H, P, fp8_limit(cache), *sizes, tile.rows, tile.columns, MIN_SPLIT
    split_kernel[(row_tiles, splits, N)](*tensors, scale, softmax_scale, *constants, **tile.options)
    if splits > 1:
        join_kernel[(triton.cdiv(T * H, PAIRS),)](
            parts, part_lse, *with_strides(out, lse), T, splits, H, *with_tile_sizes(L), PAIRS
        )


@triton.jit
def pages_of(table, stride, start, stop, P: tl.constexpr, BN: tl.constexpr):
    """The page of each key in a tile, or one scalar if a tile cannot span two pages."""
    ts = start if P % BN == 0 else start + tl.arange(0, BN)
    return tl.load(table + ts // P * stride, mask=ts < stop, other=0)


@triton.jit
def split_kernel(
    q, q_s, cache, cache_s, table, table_s, cu_seqlens, cu_s, seq_lens, seq_lens_s,
    parts, parts_s, part_lse, part_lse_s, scale, softmax_scale,
    CAUSAL: tl.constexpr, H: tl.constexpr, P: tl.constexpr, LIMIT: tl.constexpr,
    L: tl.constexpr, BL: tl.constexpr, R: tl.constexpr, BR: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, MIN_SPLIT: tl.constexpr,
):  # fmt: skip
    split, n = tl.program_id(1), tl.program_id(2).to(tl.int64)
    first, queries = sequence_rows(cu_seqlens, cu_s, n)
    length = tl.load(seq_lens + n * seq_lens_s[0])
    if length == 0 or tl.program_id(0) * BM >= queries * H:
        return
    ms = tl.program_id(0) * BM + tl.arange(0, BM)
    i, h = ms // H, (ms % H).to(tl.int64)
    ls, rs = tl.arange(0, BL)[None, :], L + tl.arange(0, BR)[None, :]
    in_m, in_l, in_r = i < queries, ls < L, rs < L + R
    per_split = tl.cdiv(tl.maximum(tl.cdiv(length, tl.num_programs(1)), MIN_SPLIT), BN) * BN
    part_lse += (first + i) * part_lse_s[0] + h * part_lse_s[1] + split * part_lse_s[2]
    if split * per_split >= length:
        tl.store(part_lse, NEG_INF, mask=in_m)
        return

    q += ((first + i) * q_s[0] + h * q_s[1])[:, None]
    q_latent = tl.load(q + ls, mask=in_m[:, None] & in_l, other=0.0)
    q_rope = tl.load(q + rs, mask=in_m[:, None] & in_r, other=0.0)
    cache_scale = read_scale(scale, LIMIT)
    stop = tl.minimum((split + 1) * per_split, length)
    seen = tl.minimum(length - queries + i + 1, stop)[:, None] if CAUSAL else stop
    top, total = tl.full((BM,), NEG_INF, tl.float32), tl.zeros((BM,), tl.float32)
    weighted = tl.zeros((BM, BL), tl.float32)
    # Look up pages one tile ahead, or the compiler would not prefetch the entries.
    table += n * table_s[0]
    pages = pages_of(table, table_s[1], split * per_split, stop, P, BN)
    # The values that LICM would hoist out of this loop do not fit in registers.
    for start in tl.range(split * per_split, stop, BN, disable_licm=True):
        ts = start + tl.arange(0, BN)
        cached = ts < stop
        entries = entries_in(cache, cache_s, pages, ts % P)[:, None]
        pages = pages_of(table, table_s[1], start + BN, stop, P, BN)
        latent = tl.load(entries + ls * cache_s[2], mask=cached[:, None] & in_l, other=0.0)
        k_rope = tl.load(entries + rs * cache_s[2], mask=cached[:, None] & in_r, other=0.0)
        latent, k_rope = latent.to(q_latent.dtype), k_rope.to(q_latent.dtype)
        scores = tl.dot(q_rope, tl.trans(k_rope), tl.dot(q_latent, tl.trans(latent)))
        scores = tl.where(ts[None, :] < seen, scores * (softmax_scale * cache_scale), NEG_INF)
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
    """Padding rows read uninitialised parts, which is harmless: their output is undefined."""
    pairs = (tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS))[:, None]
    # A 16-bit `out` would give a thread 8 columns, and its loads of `parts` half of each sector.
    ls = tl.max_contiguous(tl.arange(0, BL), min(BL, 4))[None, :]
    rows, h = pairs // H, pairs % H
    inside = (rows < T) & (ls < L)
    top, total = tl.full((PAIRS, 1), NEG_INF, tl.float32), tl.zeros((PAIRS, 1), tl.float32)
    weighted = tl.zeros((PAIRS, BL), tl.float32)
    for split in range(splits):
        one_lse = tl.load(part_lse + split * T * H + pairs, mask=rows < T, other=NEG_INF)
        index = pairs * splits + split
        one = tl.load(parts + index * L + ls, mask=inside & (one_lse != NEG_INF), other=0.0)
        top, total, weighted = join(one, one_lse, top, total, weighted)
    out += rows * out_s[0] + h * out_s[1] + ls * out_s[2]
    tl.store(out, weighted * reciprocal(total), mask=inside)
    tl.store(lse + rows * lse_s[0] + h * lse_s[1], top + tl.log(total), mask=rows < T)
