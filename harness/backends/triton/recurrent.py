"""KDA decode. A program holds some rows of one head's state in registers, across all tokens."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.common import load_features, log_decay, sequence_rows, state_tile
from harness.backends.triton.launch import dense_features, tiles, with_strides


def kda_recurrent(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, cu_seqlens: Tensor, state_indices: Tensor, num_accepted: Tensor, out: Tensor,
    *, lower_bound: float | None,
) -> None:  # fmt: skip
    (_, H, V, K), N = state.shape, len(state_indices)
    tile = tiles().recurrent if state_indices.shape[1] > 1 else tiles().one_token
    if N == 0 or len(q) == 0:
        return
    BV = min(triton.next_power_of_2(V), tile.rows)
    inputs = with_strides(*dense_features(q, k, v, gate), beta, a_log, dt_bias)
    tensors = *inputs, *with_strides(state, cu_seqlens, state_indices, num_accepted, out)
    constants = (
        lower_bound,
        state_indices.shape[1],
        H // q.shape[1],
        K,
        V,
        triton.next_power_of_2(K),
        BV,
    )
    recurrent_kernel[(triton.cdiv(V, BV), H, N)](*tensors, *constants, num_warps=tile.warps)


@triton.jit
def recurrent_kernel(
    q, q_s, k, k_s, v, v_s, gate, gate_s, beta, beta_s, a_log, a_log_s, dt_bias, dt_bias_s,
    state, state_s, cu_seqlens, cu_s, slots, slots_s, accepted, accepted_s, out, out_s,
    LOWER_BOUND: tl.constexpr, W: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    h, n = tl.program_id(1).to(tl.int64), tl.program_id(2)
    first, length = sequence_rows(cu_seqlens, cu_s, n)
    # Padding needs only an early return and no masks, since its output rows are undefined.
    if length == 0:
        return
    slots += n * slots_s[0]
    column = tl.load(accepted + n * accepted_s[0]) - 1
    start = tl.load(slots + column * slots_s[1], mask=(column >= 0) & (column < W), other=-1)
    if start < 0:
        return

    ks, vs = tl.arange(0, BK), tl.program_id(0) * BV + tl.arange(0, BV)
    in_k, in_v = ks < K, vs < V
    in_tile = in_v[:, None] & in_k[None, :]
    tile = state_tile(state, state_s, h, vs, ks)
    S = tl.load(tile + start.to(tl.int64) * state_s[0], mask=in_tile, other=0.0).to(tl.float32)
    rate = tl.exp(tl.load(a_log + h * a_log_s[0]))
    bias = tl.load(dt_bias + h * dt_bias_s[0] + ks * dt_bias_s[1], mask=in_k, other=0.0)

    for i in range(length if W > 1 else 1):  # A known count frees the registers that a loop holds.
        row = first + i
        q_i = load_features(q, q_s, row, h // GROUP, ks, in_k)
        k_i = load_features(k, k_s, row, h // GROUP, ks, in_k)
        v_i = load_features(v, v_s, row, h, vs, in_v)
        g_i = log_decay(load_features(gate, gate_s, row, h, ks, in_k) + bias, rate, LOWER_BOUND)
        beta_i = tl.sigmoid(tl.load(beta + row * beta_s[0] + h * beta_s[1]).to(tl.float32))
        q_i *= tl.rsqrt(tl.sum(q_i * q_i) + 1e-6) * K**-0.5
        k_i *= tl.rsqrt(tl.sum(k_i * k_i) + 1e-6)

        S *= tl.exp(g_i)[None, :]
        delta = beta_i * (v_i - tl.sum(S * k_i[None, :], 1))
        S += delta[:, None] * k_i[None, :]
        o = tl.sum(S * q_i[None, :], 1)
        tl.store(out + row * out_s[0] + h * out_s[1] + vs * out_s[2], o, mask=in_v)
        slot = tl.load(slots + i * slots_s[1]).to(tl.int64)
        if slot >= 0:
            tl.store(tile + slot * state_s[0], S, mask=in_tile)
