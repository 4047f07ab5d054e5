"""Large problems on a CPU, in pieces that fit its cache.

A batched operator would stream every temporary through memory, and work on padding. These loops
read lengths on the host instead, which costs a CPU nothing but which no graph could replay.
"""

import torch
from torch import Tensor

from harness.emulation.graphs.recorder import is_capturing
from reference.kernels.fp8 import FP8_TYPES
from reference.sampling import noise

WORTH_A_LOOP = 2**16  # elements in one turn. With fewer, calling the operators takes longer.
KEYS = 512  # of the cache at a time


def suits(tensor: Tensor, elements: int) -> bool:
    return tensor.is_cpu and elements >= WORTH_A_LOOP and not is_capturing()


def kda_recurrent(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor,
    cu_seqlens: Tensor, state_indices: Tensor, num_accepted: Tensor, out: Tensor,
) -> None:  # fmt: skip
    """On activated inputs. A float32 state goes from slot to slot, with no copy between."""
    recalled = q.new_zeros(*v.shape[:2], 2, v.shape[2])  # S k and S q, before the update
    deltas, spare = (v * beta)[:, :, None], q.new_empty(state.shape[1:])
    # All the views at once, which is several times quicker than indexing for each.
    columns = decay[:, :, None], torch.stack([k, q], dim=2), recalled, recalled[:, :, :1]
    tokens = list(zip(*columns, deltas, -beta[:, :, None], k[:, :, None], strict=True))
    bounds = cu_seqlens.tolist()
    for n, (slots, accepted) in enumerate(
        zip(state_indices.tolist(), num_accepted.tolist(), strict=True)
    ):
        rows = range(bounds[n], bounds[n + 1])
        if not rows or slots[accepted - 1] < 0:
            continue
        S = state[slots[accepted - 1]]
        for row, slot in zip(rows, slots, strict=False):
            kept, probes, both, known, delta, forgotten, key = tokens[row]
            in_place = slot >= 0 and state.dtype == spare.dtype
            S = torch.mul(S, kept, out=state[slot] if in_place else spare)
            torch.bmm(probes, S.mT, out=both)
            S.addcmul_(delta.addcmul_(known, forgotten).mT, key)
            if slot >= 0 and not in_place:
                state[slot] = S
    out.copy_(recalled[:, :, 1].addcmul_(deltas[:, :, 0], (k * q).sum(-1, keepdim=True)))


def mla_decode(
    q: Tensor, cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor,
    scale: Tensor, out: Tensor, lse: Tensor, softmax_scale: float, causal: bool,
) -> None:  # fmt: skip
    (_, H, L), (_, P, width), bounds = out.shape, cache.shape, cu_seqlens.tolist()
    cache_scale = float(scale) if cache.dtype in FP8_TYPES else 1.0
    widened = q.new_empty(max(KEYS // P, 1), P, width, dtype=torch.float32)
    gathered = torch.empty_like(widened, dtype=cache.dtype)
    for n, length in enumerate(seq_lens.tolist()):
        first, last = bounds[n : n + 2]
        if length == 0 or first == last:
            continue
        queries = q[first:last].flatten(0, 1).float() * (softmax_scale * cache_scale)
        # Each query's first hidden key.
        ends = torch.arange(length - (last - first), length).repeat_interleave(H)[:, None] + 1
        tops, totals, parts, start = [], [], [], 0
        for pages in block_table[n, : -(-length // P)].split(len(widened)):
            count = len(pages)
            torch.index_select(cache, 0, pages, out=gathered[:count])
            entries = widened[:count].copy_(gathered[:count]).view(-1, width)[: length - start]
            scores, stop = queries @ entries.T, start + len(entries)
            if causal and stop > length - (last - first) + 1:
                scores.masked_fill_(torch.arange(start, stop) >= ends, -torch.inf)
            tops.append(scores.amax(1, keepdim=True).clamp_(min=torch.finfo().min))
            totals.append(scores.sub_(tops[-1]).exp_().sum(1, keepdim=True))
            parts.append(scores @ entries[:, :L])
            start = stop
        top = torch.stack(tops)
        row_lse = (top + torch.stack(totals).log()).logsumexp(0)
        result, shares = torch.zeros_like(parts[0]), (top - row_lse).exp() * cache_scale
        for part, share in zip(parts, shares, strict=True):
            result.addcmul_(part, share)
        out[first:last], lse[first:last] = result.view(-1, H, L), row_lse.view(-1, H)


def rejection_sample(
    draft_tokens: Tensor, num_draft: Tensor, draft_probs: Tensor | None, target_logits: Tensor,
    temperature: Tensor, seeds: Tensor, tokens: Tensor, count: Tensor,
) -> None:  # fmt: skip
    """It reads no row of logits after a request's first rejection."""
    chances = noise.uniform(seeds, noise.ACCEPT, draft_tokens.shape[1]).tolist()
    for_replacing = noise.uniform(seeds, noise.REPLACE, 1)[:, 0]
    tokens[:, :-1] = draft_tokens
    for r, (limit, heat) in enumerate(zip(num_draft.tolist(), temperature.tolist(), strict=True)):
        for k, x in enumerate([*draft_tokens[r, :limit].tolist(), None]):
            logits = target_logits[r, k].float()
            if heat == 0:
                token = logits.argmax()
                if x is None or token != x:
                    break
                continue
            p = (logits / heat).softmax(0)
            if x is not None:
                if chances[r][k] * (1 if draft_probs is None else draft_probs[r, k, x]) < p[x]:
                    continue
                q = torch.arange(len(p)) == x if draft_probs is None else draft_probs[r, k]
                residual = (p - q.float()).clamp_(min=0)
                p = residual if residual.amax() > 0 else p
            token = _pick(p, for_replacing[r])
            break
        tokens[r, k], count[r] = token, k + 1


def _pick(weights: Tensor, u: Tensor) -> Tensor:
    """`noise.pick`, by a search. That finds nothing in a row of NaN, or if rounding falls short."""
    running = weights.cumsum(0)
    found = torch.searchsorted(running, u * running[-1], right=True)
    return found if found < len(weights) else noise.pick(weights, u)
