# mypy: disable-error-code="no-untyped-def"
"""The drafter. For each position, one launch corrects the logits on `tl.dot`, and one draws."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.launch import SMALLEST_DOT, strided
from harness.backends.triton.rows import (
    DRAFT,
    TILE,
    load_tile,
    pick_in_tile,
    row_tiles,
    summarise,
    uniform,
)
from harness.backends.triton.softmax import EMPTY

RANK_TILE, MOST_COLUMNS = 32, 256


def markov_sample(
    base_logits: Tensor, anchors: Tensor, w1: Tensor, w2: Tensor, d2t: Tensor | None,
    temperature: Tensor, seeds: Tensor, tokens: Tensor, logits: Tensor, probs: Tensor,
) -> None:  # fmt: skip
    (R, K, V), rank = base_logits.shape, w1.shape[1]
    if R == 0:
        return
    BR, BV = row_tiles(R, V)
    columns = max(min(BV, MOST_COLUMNS), SMALLEST_DOT)
    rows = max(min(TILE // columns, triton.next_power_of_2(R)), SMALLEST_DOT)
    for k in range(K):
        previous = tokens[:, k - 1] if k else anchors
        correct_kernel[(triton.cdiv(R, rows), triton.cdiv(V, columns))](
            *strided(base_logits[:, k], previous, w1, w2, logits[:, k]),
            R, V, rank, rows, columns, RANK_TILE, num_stages=1,
        )  # fmt: skip
        draw_kernel[(triton.cdiv(R, BR),)](
            *strided(logits[:, k], temperature, seeds, tokens[:, k], probs[:, k]),
            d2t, 0 if d2t is None else d2t.stride(0), k, R, V, BR, BV, num_warps=8,
        )  # fmt: skip


@triton.jit
def correct_kernel(
    base, base_s, previous, previous_s, w1, w1_s, w2, w2_s, logits, logits_s, R, V,
    RANK: tl.constexpr, BR: tl.constexpr, BV: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    rs = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    vs = tl.program_id(1).to(tl.int64) * BV + tl.arange(0, BV)
    token = tl.load(previous + rs * previous_s[0], mask=rs < R, other=0).to(tl.int64)
    bias = tl.zeros((BR, BV), tl.float32)
    for start in range(0, RANK, BK):
        ks = start + tl.arange(0, BK)
        features = tl.load(
            w1 + token[:, None] * w1_s[0] + ks * w1_s[1], (ks < RANK)[None, :], other=0.0
        )
        inside = (ks < RANK)[:, None] & (vs < V)[None, :]
        bias = tl.dot(
            features, tl.load(w2 + vs * w2_s[0] + ks[:, None] * w2_s[1], inside, other=0.0), bias
        )
    corrected = load_tile(base + rs * base_s[0], base_s[1], rs < R, vs, V, 0.0) + bias
    logits += rs[:, None] * logits_s[0] + vs * logits_s[1]
    tl.store(logits, corrected, mask=(rs < R)[:, None] & (vs < V)[None, :])


@triton.jit(do_not_specialize=["k"])
def draw_kernel(
    logits, logits_s, temperature, temperature_s, seeds, seeds_s, tokens, tokens_s, probs, probs_s,
    d2t, d2t_stride, k, R, V, BR: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    rs = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    live, rows = rs < R, logits + rs * logits_s[0]
    heat = tl.load(temperature + rs * temperature_s[0], mask=live, other=1.0)
    sampled = heat > 0
    heat = tl.where(sampled, heat, 1.0)
    top, best, total = summarise(rows, logits_s[1], live, heat, V, BV)
    goal = uniform(tl.load(seeds + rs * seeds_s[0], mask=live, other=0), DRAFT + k)
    token, so_far = best, tl.zeros((BR,), tl.float32)
    for start in range(0, V, BV):
        vs = start + tl.arange(0, BV)
        q = tl.exp(
            (load_tile(rows, logits_s[1], live, vs, V, EMPTY) - top[:, None]) / heat[:, None]
        )
        q = tl.where(
            sampled[:, None], q / total[:, None], (vs[None, :] == best[:, None]).to(tl.float32)
        )
        goal, so_far, token = pick_in_tile(q, vs, goal, so_far, token)
        pointers = probs + rs[:, None] * probs_s[0] + vs * probs_s[1]
        tl.store(pointers, q, mask=live[:, None] & (vs < V)[None, :])
    if d2t is not None:
        token += tl.load(d2t + token * d2t_stride, mask=live, other=0).to(tl.int32)
    tl.store(tokens + rs * tokens_s[0], token, mask=live)
