"""The drafter. For each position, one launch corrects the logits on `tl.dot`, and one draws.

The first launch also stores the maximum and the total weight of each span of logits. From those,
any program of the second can draw a span and then a token in it, so many programs share a row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.launch import MIN_DOT, tiles, with_strides
from harness.backends.triton.logits import (
    DRAFT,
    load_temperature,
    load_tile,
    pick,
    program_rows,
    row_max,
    row_sum,
    row_tiles,
    uniforms,
    weigh,
)
from harness.backends.triton.softmax import NEG_INF, finite

RANK_TILE = 64


def markov_sample(
    base_logits: Tensor, anchors: Tensor, w1: Tensor, w2: Tensor, d2t: Tensor | None,
    temperature: Tensor, seeds: Tensor, tokens: Tensor, logits: Tensor, probs: Tensor,
) -> None:  # fmt: skip
    (R, K, V), rank = base_logits.shape, w1.shape[1]
    if R == 0:
        return
    correct, draw = tiles().correct, tiles().draw
    BR, BV = row_tiles(R, V, draw)
    span = max(min(BV, correct.columns), MIN_DOT)
    rows = min(correct.rows * correct.columns // span, triton.next_power_of_2(R))
    rows, spans = max(rows, MIN_DOT), triton.cdiv(V, span)
    ranks = max(min(triton.next_power_of_2(rank), RANK_TILE), MIN_DOT)
    tops, totals = (logits.new_empty(R, spans, dtype=torch.float32) for _ in range(2))
    d2t_args = d2t, 0 if d2t is None else d2t.stride(0)
    for k in range(K):
        previous = tokens[:, k - 1] if k else anchors
        tensors = with_strides(base_logits[:, k], previous, w1, w2, temperature, logits[:, k])
        correct_kernel[(triton.cdiv(R, rows), spans)](
            *tensors, tops, totals, R, V, len(w1), rank, rows, span, ranks, **correct.options
        )
        tensors = with_strides(logits[:, k], temperature, seeds, tokens[:, k], probs[:, k])
        constants = BR, BV, span, triton.next_power_of_2(spans)
        draw_kernel[(triton.cdiv(R, BR), triton.cdiv(V, BV))](
            *tensors, tops, totals, *d2t_args, k, R, V, spans, *constants, **draw.options
        )


@triton.jit
def correct_kernel(
    base, base_s, previous, previous_s, w1, w1_s, w2, w2_s, temperature, temperature_s,
    logits, logits_s, tops, totals, R, V, w1_rows,
    RANK: tl.constexpr, BR: tl.constexpr, SPAN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    rs, vs = program_rows(BR), (tl.program_id(1).to(tl.int64) * SPAN + tl.arange(0, SPAN))[None, :]
    live = rs < R
    token = tl.load(previous + rs * previous_s[0], mask=live, other=0).to(tl.int64)
    token = tl.minimum(tl.maximum(token, 0), w1_rows - 1)  # Padding may be out of range.
    bias = tl.zeros((BR, SPAN), tl.float32)
    for start in range(0, RANK, BK):
        ks = start + tl.arange(0, BK)
        features = tl.load(w1 + token * w1_s[0] + ks * w1_s[1], live & (ks < RANK), other=0.0)
        inside = (ks < RANK)[:, None] & (vs < V)
        directions = tl.load(w2 + vs * w2_s[0] + ks[:, None] * w2_s[1], inside, other=0.0)
        bias = tl.dot(features, directions, bias)
    corrected = load_tile(base + rs * base_s[0], base_s[1], live, vs, V, NEG_INF) + bias
    tl.store(logits + rs * logits_s[0] + vs * logits_s[1], corrected, mask=live & (vs < V))

    _, inv_temp = load_temperature(temperature + rs * temperature_s[0], live)
    top, own = row_max(corrected), rs * tl.num_programs(1) + tl.program_id(1)
    tl.store(tops + own, top, mask=live)
    tl.store(totals + own, row_sum(weigh(corrected, finite(top), inv_temp)), mask=live)


@triton.jit(do_not_specialize=["k"])
def draw_kernel(
    logits, logits_s, temperature, temperature_s, seeds, seeds_s, tokens, tokens_s, probs, probs_s,
    tops, totals, d2t, d2t_stride, k, R, V, spans,
    BR: tl.constexpr, BV: tl.constexpr, SPAN: tl.constexpr, BS: tl.constexpr,
):  # fmt: skip
    rs, vs = program_rows(BR), (tl.program_id(1) * BV + tl.arange(0, BV))[None, :]
    live, rows, ss = rs < R, logits + rs * logits_s[0], tl.arange(0, BS)[None, :]
    own_logits = load_tile(rows, logits_s[1], live, vs, V, NEG_INF)
    sampled, inv_temp = load_temperature(temperature + rs * temperature_s[0], live)
    span_tops = load_tile(tops + rs * spans, 1, live, ss, spans, NEG_INF)
    top = finite(row_max(span_tops))
    masses = weigh(span_tops, top, inv_temp) * load_tile(totals + rs * spans, 1, live, ss, spans, 0)

    # At temperature 0 only the maxima have weight, and drawing with u = 0 picks the first of them.
    for_span, for_token = uniforms(tl.load(seeds + rs * seeds_s[0], mask=live, other=0), DRAFT + k)
    span = pick(tl.where(sampled, masses, span_tops == top), for_span * sampled)
    first = tl.maximum(span, 0) * SPAN
    in_span = load_tile(rows, logits_s[1], live, first + tl.arange(0, SPAN)[None, :], V, NEG_INF)
    weights = tl.where(sampled, weigh(in_span, top, inv_temp), in_span == top)
    token = first + tl.maximum(pick(weights, for_token * sampled), 0)

    q = tl.where(sampled, weigh(own_logits, top, inv_temp) * (1 / row_sum(masses)), vs == token)
    tl.store(probs + rs * probs_s[0] + vs * probs_s[1], q, mask=live & (vs < V))
    if tl.program_id(1) == 0:
        if d2t is not None:
            token += tl.load(d2t + token * d2t_stride, mask=live, other=0).to(tl.int32)
        tl.store(tokens + rs * tokens_s[0], token, mask=live)
