# mypy: disable-error-code="no-untyped-def"
"""Prefill in chunks, on the matrix units.

Within a chunk that starts from state S, let G be the running sum of the log decays, and let
`A[i, j] = Σ k_i · k_j · exp(G_i − G_j)` for j < i, and `P` the same with q_i, for j ≤ i. Then

    Δ   = U − W Sᵀ                      with [U, W] = (I + βA)⁻¹ β [v, k · exp(G)]
    out = (q · exp(G)) Sᵀ + P Δ
    S   = S · exp(G_last) + Δᵀ (k · exp(G_last − G))

`chunk_kernel` computes all that does not depend on S, for every chunk in parallel. `scan_kernel`
then walks each sequence's chunks, with its rows of S in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.blocks import (
    find_chunk,
    load_features,
    log_decay,
    rows_of,
    state_tile,
)
from harness.backends.triton.launch import SMALLEST_DOT, strided, tiles, token_major

# A token's decay below exp of this is zero in effect. Cutting it off keeps G precise.
FASTEST_DECAY = tl.constexpr(-30.0)


def kda_prefill(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, cu_seqlens: Tensor, state_indices: Tensor, has_initial_state: Tensor,
    out: Tensor, *, lower_bound: float | None,
) -> None:  # fmt: skip
    (_, H, V, K), N, T, tile = state.shape, len(state_indices), len(q), tiles()
    if N == 0 or T == 0:
        return
    C = tile.chunk
    BK, BV = (max(triton.next_power_of_2(size), SMALLEST_DOT) for size in (K, V))
    chunks = T // C + N
    # Whole tiles, so that neither kernel needs a mask for them.
    scratch = [q.new_empty(chunks, H, C, size) for size in (BK, BK, BK, BV, C)]
    decay = q.new_empty(chunks, H, BK, dtype=torch.float32)
    chunk_kernel[(chunks, H)](
        *strided(*token_major(q, k, v, gate), beta, a_log, dt_bias, cu_seqlens), *scratch, decay,
        N, lower_bound, H, K, V, BK, BV, C, C.bit_length() - 1, triton.next_power_of_2(N),
        num_warps=tile.chunk_warps,
    )  # fmt: skip
    rows = min(BV, tile.scan_rows)
    stages = 2 if q.itemsize == 2 else 1  # Two stages of float32 overflow gfx942's shared memory.
    scan_kernel[(triton.cdiv(V, rows), H, N)](
        *scratch, decay, *strided(state, cu_seqlens, state_indices, has_initial_state, out),
        H, K, V, BK, BV, C, rows, num_warps=tile.scan_warps, num_stages=stages,
    )  # fmt: skip


@triton.jit
def block(base, number, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers into one of the [HEIGHT, WIDTH] blocks of a scratch tensor."""
    return base + (number * HEIGHT + rows[:, None]) * WIDTH + columns[None, :]


@triton.jit
def chunk_kernel(
    q, q_s, k, k_s, v, v_s, gate, gate_s, beta, beta_s, a_log, a_log_s, dt_bias, dt_bias_s,
    cu_seqlens, cu_s, q_decayed, k_decayed, w, u, p, decay, N, LOWER_BOUND: tl.constexpr,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    C: tl.constexpr, LOG2_C: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    chunk, h = tl.program_id(0), tl.program_id(1).to(tl.int64)
    n, offset = find_chunk(cu_seqlens, cu_s, N, chunk, C, BN)
    first, length = rows_of(cu_seqlens, cu_s, n)
    if offset >= length:
        return

    # Tokens past the end are zeros, which leave the state as it is.
    ts, ks, vs = tl.arange(0, C), tl.arange(0, BK), tl.arange(0, BV)
    i, j = ts[:, None], ts[None, :]
    rows, exists = first + offset + i, offset + i < length
    in_k = exists & (ks < K)[None, :]
    queries = load_features(q, q_s, rows, h, ks[None, :], in_k)
    keys = load_features(k, k_s, rows, h, ks[None, :], in_k)
    queries *= tl.rsqrt(tl.sum(queries * queries, 1) + 1e-6)[:, None] * K**-0.5
    keys *= tl.rsqrt(tl.sum(keys * keys, 1) + 1e-6)[:, None]
    strength = tl.load(beta + rows * beta_s[0] + h * beta_s[1], mask=exists, other=0.0)
    strength = tl.sigmoid(strength.to(tl.float32))
    bias = tl.load(dt_bias + h * dt_bias_s[0] + ks * dt_bias_s[1], mask=ks < K, other=0.0)
    x = load_features(gate, gate_s, rows, h, ks[None, :], in_k) + bias[None, :]
    g = log_decay(x, tl.exp(tl.load(a_log + h * a_log_s[0])), LOWER_BOUND)
    G = tl.cumsum(tl.where(in_k, tl.maximum(g, FASTEST_DECAY), 0.0), 0)

    # exp(G_i) · exp(−G_j) overflows at real gate sizes. So join blocks of 1, 2, 4, … tokens in
    # pairs, and split the decay at the token between the two: then neither factor exceeds 1.
    # The inverse of I + βA grows over the same blocks.
    dtype: tl.constexpr = q.dtype.element_ty
    P = tl.where(i == j, tl.sum(queries * keys, 1)[:, None], 0.0)
    inverse = tl.where(i == j, 1.0, 0.0)
    for level in tl.static_range(LOG2_C):
        if offset + (1 << level) < length:  # A short chunk has no tokens left to join.
            middle = (i >> level | 1) << level
            G_middle = tl.gather(G, tl.broadcast_to(middle, (C, BK)), 0)
            factor = tl.exp(-tl.abs(G - G_middle))
            near = (keys * factor).to(dtype)
            across = (i >> level == (j >> level) + 1) & (i >= middle)
            P += tl.where(across, tl.dot((queries * factor).to(dtype), tl.trans(near)), 0.0)
            A = tl.where(across, strength * tl.dot(near, tl.trans(near)), 0.0)
            inverse -= tl.dot(tl.dot(inverse, A), inverse)

    number = chunk * H + h
    G_last = tl.min(G, 0)
    values = load_features(v, v_s, rows, h, vs[None, :], exists & (vs < V)[None, :])
    inverse = inverse.to(dtype)
    W = tl.dot(inverse, (strength * keys * tl.exp(G)).to(dtype))
    tl.store(block(w, number, ts, ks, C, BK), W)
    tl.store(block(u, number, ts, vs, C, BV), tl.dot(inverse, (strength * values).to(dtype)))
    tl.store(block(p, number, ts, ts, C, C), P)
    tl.store(block(q_decayed, number, ts, ks, C, BK), queries * tl.exp(G))
    tl.store(block(k_decayed, number, ts, ks, C, BK), keys * tl.exp(G_last[None, :] - G))
    tl.store(decay + number * BK + ks, tl.exp(G_last))


@triton.jit
def scan_kernel(
    q_decayed, k_decayed, w, u, p, decay, state, state_s, cu_seqlens, cu_s, slots, slots_s,
    resumes, resumes_s, out, out_s, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    h, n = tl.program_id(1).to(tl.int64), tl.program_id(2)
    first, length = rows_of(cu_seqlens, cu_s, n)
    slot = tl.load(slots + n * slots_s[0]).to(tl.int64)
    if (length == 0) | (slot < 0):
        return

    ts, ks, vs = tl.arange(0, C), tl.arange(0, BK), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    in_tile = (vs < V)[:, None] & (ks < K)[None, :]
    tile = state_tile(state, state_s, h, vs, ks) + slot * state_s[0]
    has_state = tl.load(resumes + n * resumes_s[0])
    S = tl.load(tile, mask=in_tile & has_state, other=0.0).to(tl.float32)
    out += h * out_s[1] + vs[None, :] * out_s[2]

    dtype: tl.constexpr = w.dtype.element_ty
    for offset in range(0, length, C):
        number = (first // C + n + offset // C) * H + h
        before = tl.trans(S.to(dtype))
        delta = tl.load(block(u, number, ts, vs, C, BV)).to(tl.float32)
        delta = (delta - tl.dot(tl.load(block(w, number, ts, ks, C, BK)), before)).to(dtype)
        o = tl.dot(tl.load(block(q_decayed, number, ts, ks, C, BK)), before)
        o = tl.dot(tl.load(block(p, number, ts, ts, C, C)), delta, o)
        tokens = offset + ts[:, None]
        tl.store(out + (first + tokens) * out_s[0], o, mask=(tokens < length) & (vs < V)[None, :])
        S *= tl.load(decay + number * BK + ks)[None, :]
        S = tl.dot(tl.trans(delta), tl.load(block(k_decayed, number, ts, ks, C, BK)), S)
    tl.store(tile, S, mask=in_tile)
