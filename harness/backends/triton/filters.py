# mypy: disable-error-code="no-untyped-def"
"""Top-k and top-p with no sort: each finds its threshold a digit at a time, in a pass for each."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.launch import strided, tiles
from harness.backends.triton.rows import load_tile, own_rows, row_tiles, row_top
from harness.backends.triton.softmax import EMPTY, finite

DIGIT_BITS = 4


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor, out: Tensor) -> None:
    (R, V), tile = logits.shape, tiles().filter
    if R == 0:
        return
    BR, BV = row_tiles(R, V, tile)
    # As a float32, a narrower type has only this many bits that are not 0.
    bits = {"torch.bfloat16": 16, "torch.float16": 19}.get(str(logits.dtype), 32)
    filter_kernel[(triton.cdiv(R, BR),)](
        *strided(logits, top_k, top_p, out), R, V, triton.cdiv(bits, DIGIT_BITS), DIGIT_BITS,
        BR, BV, tile.stages, **tile.options,
    )  # fmt: skip


@triton.jit
def ordered(logits):
    """Unsigned integers in the order of the floats."""
    bits = logits.to(tl.uint32, bitcast=True)
    return tl.where(logits < 0, ~bits, bits | 0x80000000)


@triton.jit
def measure(row, live, floors, BY_MASS: tl.constexpr, BV: tl.constexpr, STAGES: tl.constexpr):
    """The count, or the mass, of the logits from each of a row's `floors` up."""
    rows, stride, V, top = row
    totals = tl.zeros((floors.shape[1], floors.shape[0], BV), tl.float32)
    floors = tl.trans(floors)[:, :, None]
    for start in tl.range(0, V, BV, num_stages=STAGES):
        logits = load_tile(rows, stride, live, start + tl.arange(0, BV)[None, :], V, EMPTY)
        weights = tl.exp(logits - top)[None, :, :] if BY_MASS else 1.0
        totals = tl.where(ordered(logits)[None, :, :] >= floors, totals + weights, totals)
    return tl.trans(tl.sum(totals, 2))


@triton.jit
def highest_floor(
    row, live, goal, BY_MASS: tl.constexpr, DIGITS: tl.constexpr, BITS: tl.constexpr,
    BV: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The highest threshold that leaves at least `goal`. It is 0 for rows that are not live."""
    floor = tl.zeros(live.shape, tl.uint32)
    if tl.max(live.to(tl.int32)) > 0:
        digits = tl.arange(0, 1 << BITS).to(tl.uint32)[None, :] << (32 - BITS)
        for _ in range(DIGITS):
            floors, digits = floor | digits, digits >> BITS
            enough = measure(row, live, floors, BY_MASS, BV, STAGES) >= goal
            floor = row_top(tl.where(live & enough, floors, floor))
    return floor


@triton.jit
def filter_kernel(
    logits, logits_s, top_k, top_k_s, top_p, top_p_s, out, out_s, R, V, DIGITS: tl.constexpr,
    BITS: tl.constexpr, BR: tl.constexpr, BV: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    rs, lanes = own_rows(BR), tl.arange(0, BV)[None, :]
    live, rows, stride = rs < R, logits + rs * logits_s[0], logits_s[1]
    k = tl.load(top_k + rs * top_k_s[0], mask=live, other=V)
    p = tl.load(top_p + rs * top_p_s[0], mask=live, other=1.0)
    tops = tl.full((BR, BV), EMPTY, tl.float32)
    for start in tl.range(0, V, BV, num_stages=STAGES):
        tops = tl.maximum(tops, load_tile(rows, stride, p < 1, start + lanes, V, EMPTY))
    row = rows, stride, V, finite(row_top(tops))
    floor = highest_floor(row, k < V, k.to(tl.float32), False, DIGITS, BITS, BV, STAGES)
    goal = p * measure(row, p < 1, floor, True, BV, STAGES)
    floor = tl.maximum(floor, highest_floor(row, p < 1, goal, True, DIGITS, BITS, BV, STAGES))
    for start in tl.range(0, V, BV, num_stages=STAGES):
        vs = start + lanes
        tile = load_tile(rows, stride, live, vs, V, EMPTY)
        kept = tl.where(ordered(tile) >= floor, tile, EMPTY)
        tl.store(out + rs * out_s[0] + vs * out_s[1], kept, mask=live & (vs < V))
