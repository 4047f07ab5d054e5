# mypy: disable-error-code="no-untyped-def"
"""The verifier, in one launch. It reads no row of logits after a request's first rejection."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.launch import strided
from harness.backends.triton.rows import (
    ACCEPT,
    REPLACE,
    load_tile,
    pick_in_tile,
    row_tiles,
    summarise,
    uniform,
)
from harness.backends.triton.softmax import EMPTY


def rejection_sample(
    draft_tokens: Tensor, num_draft: Tensor, draft_probs: Tensor | None, target_logits: Tensor,
    temperature: Tensor, seeds: Tensor, tokens: Tensor, count: Tensor,
) -> None:  # fmt: skip
    R, _, V = target_logits.shape
    if R == 0:
        return
    BR, BV = row_tiles(R, V)
    rejection_kernel[(triton.cdiv(R, BR),)](
        *strided(draft_tokens, num_draft, target_logits, temperature, seeds, tokens, count),
        draft_probs, (0, 0, 0) if draft_probs is None else draft_probs.stride(),
        R, V, BR, BV, num_warps=8,
    )  # fmt: skip


@triton.jit
def leftover(p_row, q_row, x, live, rejected, vs, V):
    """max(p − q, 0) for the requests whose draft x was rejected, and p for the others."""
    logits, stride, top, total, heat = p_row
    p = tl.exp((load_tile(logits, stride, live, vs, V, EMPTY) - top[:, None]) / heat[:, None])
    p /= total[:, None]
    if q_row is None:
        q = (rejected[:, None] & (vs[None, :] == x[:, None])).to(tl.float32)
    else:
        q = load_tile(q_row[0], q_row[1], rejected, vs, V, 0.0)
    return tl.where(p > q, p - q, 0.0)


@triton.jit
def rejection_kernel(
    drafts, drafts_s, num_draft, num_draft_s, logits, logits_s, temperature, temperature_s,
    seeds, seeds_s, tokens, tokens_s, count, count_s, probs, probs_s, R, V,
    BR: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    rs = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    live = rs < R
    limit = tl.load(num_draft + rs * num_draft_s[0], mask=live, other=0)
    seed = tl.load(seeds + rs * seeds_s[0], mask=live, other=0)
    heat = tl.load(temperature + rs * temperature_s[0], mask=live, other=1.0)
    sampled = heat > 0
    heat = tl.where(sampled, heat, 1.0)

    # What each request knows of the position where it stops.
    accepted, x, token = (
        tl.zeros((BR,), tl.int32),
        tl.zeros((BR,), tl.int32),
        tl.zeros((BR,), tl.int32),
    )
    top, total = tl.zeros((BR,), tl.float32), tl.zeros((BR,), tl.float32)
    going, k = live, tl.zeros((), tl.int64)
    while tl.max(going.to(tl.int32)) > 0:
        rows = logits + rs * logits_s[0] + k * logits_s[1]
        top_k, best, total_k = summarise(rows, logits_s[2], going, heat, V, BV)
        top, total = tl.where(going, top_k, top), tl.where(going, total_k, total)
        token = tl.where(going, best, token)
        going &= k < limit
        x = tl.where(going, tl.load(drafts + rs * drafts_s[0] + k * drafts_s[1], going, other=0), x)
        logit = tl.load(rows + x * logits_s[2], mask=going, other=0.0).to(tl.float32)
        if probs is None:
            q = 1.0
        else:
            q = tl.load(probs + rs * probs_s[0] + k * probs_s[1] + x * probs_s[2], going, other=1.0)
        p = tl.exp((logit - top) / heat) / total
        going &= tl.where(sampled, uniform(seed, ACCEPT + k.to(tl.int32)) * q < p, x == best)
        tl.store(tokens + rs * tokens_s[0] + k * tokens_s[1], x, mask=going)
        accepted += going.to(tl.int32)
        k += 1

    sampled &= live
    rejected, stop = sampled & (accepted < limit), accepted.to(tl.int64)
    p_row = (logits + rs * logits_s[0] + stop * logits_s[1], logits_s[2], top, total, heat)
    q_row = None if probs is None else (probs + rs * probs_s[0] + stop * probs_s[1], probs_s[2])
    mass = tl.zeros((BR,), tl.float32)
    for start in range(0, V, BV):
        vs = start + tl.arange(0, BV)
        mass += tl.sum(leftover(p_row, q_row, x, sampled, rejected, vs, V), 1)
    # Where rounding left nothing over, p is q, and the draft is as good as a draw.
    token = tl.where(rejected & (mass == 0) & (total > 0), x, token)
    goal, so_far = uniform(seed, REPLACE) * mass, tl.zeros((BR,), tl.float32)
    for start in range(0, V, BV):
        vs = start + tl.arange(0, BV)
        goal, so_far, token = pick_in_tile(
            leftover(p_row, q_row, x, sampled, rejected, vs, V), vs, goal, so_far, token
        )
    tl.store(tokens + rs * tokens_s[0] + stop * tokens_s[1], token, mask=live)
    tl.store(count + rs * count_s[0], accepted + 1, mask=live)
