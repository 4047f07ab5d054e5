"""KDA over all sequences at once: a token at a time to decode, a chunk at a time to prefill."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.backends.torch import compiled, cpu
from harness.backends.torch.indexing import put_where, token_grid

CHUNK = 16
# A token's decay below exp of this is zero in effect. Cutting it off keeps sums of logs precise.
FASTEST_DECAY = -30.0


def kda_recurrent(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, cu_seqlens: Tensor, state_indices: Tensor, num_accepted: Tensor, out: Tensor,
    *, lower_bound: float | None,
) -> None:  # fmt: skip
    N, W = state_indices.shape
    if N == 0 or len(q) == 0:
        return
    if cpu.suits(q, state[0].numel()):
        given = q, k, v, gate, beta, a_log, dt_bias, lower_bound
        if compiled.suits(state, state_indices, cu_seqlens.diff()):
            states = [state[slot] for slot in state_indices[:, 0].tolist()]
            out[:N] = compiled.decode(states, *compiled.version_of(_with_decay)(*given))
        else:
            tables = cu_seqlens, state_indices, num_accepted
            cpu.kda_recurrent(*_with_decay(*given), state, *tables, out)
        return
    start = state_indices.gather(1, num_accepted[:, None].long() - 1)[:, 0]
    rows, exists = token_grid(cu_seqlens, W)
    live = exists & (start >= 0)[:, None]
    q, k, v, g, beta = _activate(rows, q, k, v, gate, beta, a_log, dt_bias, lower_bound)
    decay = g.exp()
    S = state[start.clamp(min=0)].float()  # [N, H, V, K]
    for i in range(W):
        # Sums, not matrix products, which a process may have set to round to tf32.
        S *= decay[:, i, :, None]
        delta = beta[:, i] * (v[:, i] - (S * k[:, i, :, None]).sum(-1))
        S.addcmul_(delta[..., None], k[:, i, :, None])
        put_where(out, rows[:, i], (S * q[:, i, :, None]).sum(-1), live[:, i])
        put_where(state, state_indices[:, i], S, live[:, i] & (state_indices[:, i] >= 0))


def kda_prefill(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, cu_seqlens: Tensor, state_indices: Tensor, has_initial_state: Tensor,
    out: Tensor, *, lower_bound: float | None,
) -> None:  # fmt: skip
    lengths = cu_seqlens.diff().where(state_indices >= 0, 0)
    if not lengths.any():
        return
    S = state[state_indices.clamp(min=0)].float().where(has_initial_state[:, None, None, None], 0)
    for first in range(0, int(lengths.max()), CHUNK):
        running = (lengths > first).nonzero()[:, 0]
        rows, exists = (x[running] for x in token_grid(cu_seqlens, CHUNK, first))
        chunk = _activate(rows, q, k, v, gate, beta, a_log, dt_bias, lower_bound)
        # A token of zeros leaves the state as it is.
        chunk = tuple(x.where(exists[:, :, None, None], 0).transpose(1, 2) for x in chunk)
        o, S[running] = _chunk(S[running], *chunk)
        out[rows[exists]] = o.transpose(1, 2)[exists].to(out.dtype)
    put_where(state, state_indices, S, lengths > 0)


def _chunk(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs of C tokens [N, H, C, ·], and the state after them."""
    G = g.clamp(min=FASTEST_DECAY).cumsum(2)
    # Key j as token i sees it. One exponential of the difference cannot overflow, where two could.
    seen = k[:, :, None] * (G[:, :, :, None] - G[:, :, None]).clamp(max=0).exp()  # [N, H, i, j, K]
    kk, qk = ((seen @ x[..., None])[..., 0] for x in (k, q))
    delta = torch.linalg.solve_triangular(
        beta * kk, beta * (v - (k * G.exp()) @ S.mT), upper=False, unitriangular=True
    )
    o = (q * G.exp()) @ S.mT + qk.tril() @ delta
    return o, S * G[:, :, -1:].exp() + delta.mT @ seen[:, :, -1]


def _with_decay(*given: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    q, k, v, g, beta = _activate(slice(None), *given)
    return q, k, v, g.exp(), beta


def _activate(
    rows: Tensor | slice, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor,
    a_log: Tensor, dt_bias: Tensor, lower_bound: float | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Unit queries and keys, values, log decays and write strengths, each [N, tokens, H, ·]."""
    q, k, v, gate, beta = (x[rows].float() for x in (q, k, v, gate, beta))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    x, rate = gate + dt_bias, a_log.exp()[:, None]
    g = -rate * F.softplus(x) if lower_bound is None else lower_bound * (rate * x).sigmoid()
    return q * q.shape[-1] ** -0.5, k, v, g, beta.sigmoid()[..., None]
