"""The weighted sums of hyper-connections. A program takes a tile of tokens × features, and reads
each stream once."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.common import indices
from harness.backends.triton.launch import tiles, with_strides, with_tile_sizes
from harness.backends.triton.logits import program_rows, row_tiles


def hyper_collapse(streams: Tensor, pre: Tensor, out: Tensor) -> None:
    (T, M, H), tile = streams.shape, tiles().mix
    if T == 0:
        return
    BT, BH = row_tiles(T, H, tile)
    grid = triton.cdiv(T, BT), triton.cdiv(H, BH)
    collapse_kernel[grid](*with_strides(streams, pre, out), T, M, H, BT, BH, **tile.options)


def hyper_expand(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    (T, M, H), tile = streams.shape, tiles().mix
    if T == 0:
        return
    BT, BH = row_tiles(T, H, tile)
    grid, tensors = (triton.cdiv(T, BT), triton.cdiv(H, BH)), (x, streams, post, comb, out)
    expand_kernel[grid](*with_strides(*tensors), T, *with_tile_sizes(M), H, BT, BH, **tile.options)


@triton.jit
def collapse_kernel(
    streams, streams_s, pre, pre_s, out, out_s, T,
    M: tl.constexpr, H: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    ts, hs = program_rows(BT), indices(tl.program_id(1) * BH, BH)[None, :]
    inside = (ts < T) & (hs < H)
    streams += ts * streams_s[0] + hs * streams_s[2]
    pre += ts * pre_s[0]
    total = tl.zeros((BT, BH), tl.float32)
    for _ in tl.static_range(M):
        stream = tl.load(streams, mask=inside, other=0.0).to(tl.float32)
        total += tl.load(pre, mask=ts < T, other=0.0) * stream
        streams += streams_s[1]
        pre += pre_s[1]
    tl.store(out + ts * out_s[0] + hs * out_s[1], total, mask=inside)


@triton.jit
def expand_kernel(
    x, x_s, streams, streams_s, post, post_s: tl.constexpr, comb, comb_s: tl.constexpr,
    out, out_s, T,
    M: tl.constexpr, BM: tl.constexpr, H: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    """With their strides known, a token's weights are loaded as vectors."""
    ts, js = program_rows(BT)[:, :, None], indices(0, BM)[None, :, None]
    hs = indices(tl.program_id(1) * BH, BH)[None, None, :]
    has_feature, has_stream = (ts < T) & (hs < H), (ts < T) & (js < M)
    added = tl.load(x + ts * x_s[0] + hs * x_s[1], mask=has_feature, other=0.0).to(tl.float32)
    total = tl.load(post + ts * post_s[0] + js * post_s[1], mask=has_stream, other=0.0) * added
    streams += ts * streams_s[0] + hs * streams_s[2]
    comb += ts * comb_s[0] + js * comb_s[2]
    for _ in tl.static_range(M):
        stream = tl.load(streams, mask=has_feature, other=0.0).to(tl.float32)
        total += tl.load(comb, mask=has_stream, other=0.0) * stream
        streams += streams_s[1]
        comb += comb_s[1]
    out += ts * out_s[0] + js * out_s[1] + hs * out_s[2]
    tl.store(out, total, mask=has_feature & has_stream)
