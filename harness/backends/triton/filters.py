# mypy: disable-error-code="no-untyped-def"
"""Top-k and top-p with no sort: each finds its threshold one bit at a time."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.launch import strided
from harness.backends.triton.rows import load_tile, row_tiles, summarise
from harness.backends.triton.softmax import EMPTY


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor, out: Tensor) -> None:
    R, V = logits.shape
    if R == 0:
        return
    BR, BV = row_tiles(R, V)
    # As a float32, a narrower type has only this many bits that are not 0.
    bits = {"torch.bfloat16": 16, "torch.float16": 19}.get(str(logits.dtype), 32)
    filter_kernel[(triton.cdiv(R, BR),)](
        *strided(logits, top_k, top_p, out), R, V, bits, BR, BV, num_warps=8
    )


@triton.jit
def ordered(logits):
    """Unsigned integers in the order of the floats."""
    bits = logits.to(tl.uint32, bitcast=True)
    return tl.where(logits < 0, ~bits, bits | 0x80000000)


@triton.jit
def measure(rows, stride, live, floor, top, V, BY_MASS: tl.constexpr, BV: tl.constexpr):
    """The count, or the mass, of the logits from `floor` up."""
    total = tl.zeros(live.shape, tl.float32)
    for start in range(0, V, BV):
        logits = load_tile(rows, stride, live, start + tl.arange(0, BV), V, EMPTY)
        weights = tl.exp(logits - top[:, None]) if BY_MASS else 1.0
        total += tl.sum(tl.where(ordered(logits) >= floor[:, None], weights, 0.0), 1)
    return total


@triton.jit
def highest_floor(
    rows, stride, live, goal, top, V, BY_MASS: tl.constexpr, BITS: tl.constexpr, BV: tl.constexpr
):
    """The highest threshold that leaves at least `goal`. It is 0 for rows that are not live."""
    floor = tl.zeros(live.shape, tl.uint32)
    if tl.max(live.to(tl.int32)) > 0:
        bit = tl.full((), 0x80000000, tl.uint32)
        for _ in range(BITS):
            higher, bit = floor | bit, bit >> 1
            enough = measure(rows, stride, live, higher, top, V, BY_MASS, BV) >= goal
            floor = tl.where(live & enough, higher, floor)
    return floor


@triton.jit
def filter_kernel(
    logits, logits_s, top_k, top_k_s, top_p, top_p_s, out, out_s, R, V,
    BITS: tl.constexpr, BR: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    rs = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    live, rows, stride = rs < R, logits + rs * logits_s[0], logits_s[1]
    k = tl.load(top_k + rs * top_k_s[0], mask=live, other=V)
    p = tl.load(top_p + rs * top_p_s[0], mask=live, other=1.0)
    top, _, _ = summarise(rows, stride, live, tl.full((BR,), 1.0, tl.float32), V, BV)
    floor = highest_floor(rows, stride, k < V, k.to(tl.float32), top, V, False, BITS, BV)
    goal = p * measure(rows, stride, p < 1, floor, top, V, True, BV)
    floor = tl.maximum(floor, highest_floor(rows, stride, p < 1, goal, top, V, True, BITS, BV))
    for start in range(0, V, BV):
        vs = start + tl.arange(0, BV)
        tile = load_tile(rows, stride, live, vs, V, EMPTY)
        kept = tl.where(ordered(tile) >= floor[:, None], tile, EMPTY)
        tl.store(
            out + rs[:, None] * out_s[0] + vs * out_s[1], kept, live[:, None] & (vs < V)[None, :]
        )
