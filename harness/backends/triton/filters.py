"""Top-k and top-p with no sort: a quickselect with many pivots finds each cutoff.

A round totals a row's candidates at or above each pivot, and packs those that lie between the two
pivots around the cutoff into `packed`. The pivots are evenly spaced candidates, so about an eighth
is left however the logits are distributed, and all rounds together read the row about twice.

A row's candidates are given as `(source, count, is_packed)`: the first `count` elements of its row
of `packed`, or else of its logits.
"""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.launch import tiles, with_strides
from harness.backends.triton.logits import (
    load_tile,
    program_rows,
    row_max,
    row_min,
    row_sum,
    row_tiles,
)
from harness.backends.triton.softmax import NEG_INF, finite

PIVOTS = tl.constexpr(16)
WIDEST = 4096  # columns a step in all passes but `totals_from`, which holds a tile for each pivot
LARGEST = tl.constexpr(3.4028234663852886e38)  # in place of +inf, which means "no upper bound"


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor, out: Tensor) -> None:
    (R, V), tile = logits.shape, tiles().filter
    if R == 0:
        return
    BR, BV = row_tiles(R, V, tile)
    wide = min(triton.next_power_of_2(V), WIDEST)
    tensors = *with_strides(logits, top_k, top_p, out), logits.new_empty(R, V)
    filter_kernel[(triton.cdiv(R, BR),)](*tensors, R, V, BR, BV, wide, tile.stages, **tile.options)


@triton.jit
def load_candidates(candidates, vs):
    source, count, is_packed = candidates
    rows, stride, packed, V = source
    # A mask that may end anywhere would keep the loads from being vectorised.
    inside = vs < tl.minimum((count + 15) // 16 * 16, V)
    in_row = tl.load(rows + vs * stride, mask=inside & ~is_packed, other=0.0)
    in_packed = tl.load(packed + vs, mask=inside & is_packed, other=0.0)
    logits = tl.where(is_packed, in_packed, in_row).to(tl.float32)
    return tl.where(vs < count, tl.minimum(logits, LARGEST), NEG_INF)


@triton.jit
def pack(candidates, low, high, INCLUSIVE: tl.constexpr, WIDE: tl.constexpr):
    """Pack the candidates between `low`, which may be INCLUSIVE, and `high`. Count them."""
    packed, count = candidates[0][2], tl.zeros(low.shape, tl.int32)
    for start in range(0, tl.max(candidates[1]), WIDE):
        logits = load_candidates(candidates, start + tl.arange(0, WIDE)[None, :])
        stays = (logits >= low) & (logits > NEG_INF) if INCLUSIVE else logits > low
        stays = (stays & (logits < high)).to(tl.int32)
        tl.debug_barrier()  # Other threads may still be reading what this overwrites.
        tl.store(packed + (count + tl.cumsum(stays, 1) - 1), logits, mask=stays > 0)
        count += row_sum(stays)
    tl.debug_barrier()
    return count


@triton.jit
def top_and_mass(candidates, WIDE: tl.constexpr, STAGES: tl.constexpr):
    """The candidates' maximum, and their softmax denominator."""
    top = tl.full(candidates[1].shape, NEG_INF, tl.float32)
    masses = tl.zeros((top.shape[0], WIDE), tl.float32)
    for start in tl.range(0, tl.max(candidates[1]), WIDE, num_stages=STAGES):
        logits = load_candidates(candidates, start + tl.arange(0, WIDE)[None, :])
        new_top = tl.maximum(top, row_max(logits))
        base = finite(new_top)
        top, masses = new_top, masses * tl.exp(top - base) + tl.exp(logits - base)
    return finite(top), row_sum(masses)


@triton.jit
def totals_from(candidates, pivots, top, BV: tl.constexpr, STAGES: tl.constexpr):
    """The count of the candidates at or above each pivot or, if `top` is given, their mass."""
    totals = tl.zeros((PIVOTS, pivots.shape[0], BV), tl.float32)
    pivots = tl.trans(pivots)[:, :, None]
    for start in tl.range(0, tl.max(candidates[1]), BV, num_stages=STAGES):
        logits = load_candidates(candidates, start + tl.arange(0, BV)[None, :])
        weights = 1.0 if top is None else tl.exp(logits - top)[None, :, :]
        totals = tl.where(logits[None, :, :] >= pivots, totals + weights, totals)
    return tl.trans(tl.sum(totals, 2))


@triton.jit
def select(candidates, goal, top, BV: tl.constexpr, WIDE: tl.constexpr, STAGES: tl.constexpr):
    """The highest cutoff that keeps a total of at least `goal`, and that total. Without one, the
    cutoff is -inf."""
    source, count, is_packed = candidates
    low, high = tl.full(goal.shape, NEG_INF, tl.float32), tl.full(goal.shape, -NEG_INF, tl.float32)
    from_low, from_high = high, tl.zeros(goal.shape, tl.float32)  # the totals at or above each
    while tl.max(count) > 0:
        candidates = source, count, is_packed
        pivots = load_candidates(candidates, tl.arange(0, PIVOTS)[None, :] * count // PIVOTS)
        totals = from_high + totals_from(candidates, pivots, top, BV, STAGES)
        is_low, is_high = (count > 0) & (totals >= goal), (count > 0) & ~(totals >= goal)
        low = row_max(tl.where(is_low, pivots, low))
        high = row_min(tl.where(is_high, pivots, high))
        from_low = row_min(tl.where(is_low, totals, from_low))
        from_high = row_max(tl.where(is_high, totals, from_high))
        count, is_packed = pack(candidates, low, high, False, WIDE), count > 0
    return low, from_low


@triton.jit
def filter_kernel(
    logits, logits_s, top_k, top_k_s, top_p, top_p_s, out, out_s, packed, R, V,
    BR: tl.constexpr, BV: tl.constexpr, WIDE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    rs = program_rows(BR)
    live, rows, stride = rs < R, logits + rs * logits_s[0], logits_s[1]
    k = tl.load(top_k + rs * top_k_s[0], mask=live, other=V)
    p = tl.load(top_p + rs * top_p_s[0], mask=live, other=1.0)
    source, has_k, has_p = (rows, stride, packed + rs * V, V), k < V, p < 1
    never = tl.zeros((BR, 1), tl.int1)
    every = source, tl.where(has_k, V, 0), never
    cutoff, count = select(every, k.to(tl.float32), None, BV, WIDE, STAGES)

    # Top-p looks only at what top-k has left.
    left = pack((source, tl.where(has_k & has_p, V, 0), never), cutoff, -NEG_INF, True, WIDE)
    candidates = source, tl.where(has_p & ~has_k, V, left), has_k
    top, mass = top_and_mass(candidates, WIDE, STAGES)
    p_cutoff, _ = select(candidates, p * mass, top, BV, WIDE, STAGES)

    # Logits that tie at the cutoff can make more than k. The first of those are dropped.
    surplus = tl.where((cutoff > NEG_INF) & (p_cutoff <= cutoff), count - k, 0).to(tl.int32)
    cutoff, has_surplus = tl.maximum(cutoff, p_cutoff), tl.max(surplus) > 0
    for start in tl.range(0, V, WIDE, num_stages=STAGES):
        vs = start + tl.arange(0, WIDE)[None, :]
        tile = load_tile(rows, stride, live, vs, V, NEG_INF)
        kept = tl.where(tile >= cutoff, tile, NEG_INF)
        if has_surplus:
            ties = (tile == cutoff).to(tl.int32)
            kept = tl.where((ties > 0) & (tl.cumsum(ties, 1) <= surplus), NEG_INF, kept)
            surplus -= row_sum(ties)
        tl.store(out + rs * out_s[0] + vs * out_s[1], kept, mask=live & (vs < V))
