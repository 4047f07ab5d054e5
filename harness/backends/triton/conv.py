# mypy: disable-error-code="no-untyped-def"
"""The causal convolution. A program takes a tile of tokens by channels."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.blocks import find_chunk, rows_of
from harness.backends.triton.launch import strided, tiles, token_major

PREFILL_TOKENS = 16


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, state_indices: Tensor,
    num_accepted: Tensor, out: Tensor,
) -> None:  # fmt: skip
    _launch(x, weight, state, cu_seqlens, state_indices, num_accepted, out, prefill=False)


def causal_conv_prefill(
    x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, state_indices: Tensor,
    has_initial_state: Tensor, out: Tensor,
) -> None:  # fmt: skip
    _launch(x, weight, state, cu_seqlens, state_indices, has_initial_state, out, prefill=True)


def _launch(
    x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, slots: Tensor, start: Tensor,
    out: Tensor, prefill: bool,
) -> None:  # fmt: skip
    (T, channels), N, tile = x.shape, len(slots), tiles()
    if N == 0 or T == 0:
        return
    BT = PREFILL_TOKENS if prefill else triton.next_power_of_2(state.shape[2])
    BC = min(triton.next_power_of_2(channels), tile.conv_channels)
    conv_kernel[(T // BT + N if prefill else N, triton.cdiv(channels, BC))](
        *strided(*token_major(x), weight, state, cu_seqlens, slots, start, out),
        N, channels, prefill, BT, BC, triton.next_power_of_2(N) if prefill else 1,
        num_warps=tile.conv_warps,
    )  # fmt: skip


@triton.jit
def inputs_at(tokens, length, x, x_s, history, state_s, in_c, has_history):
    """A sequence's inputs, where tokens −3 to −1 are its history."""
    new = (tokens >= 0) & (tokens < length)
    from_x = tl.load(x + tokens.to(tl.int64) * x_s[0], mask=new & in_c, other=0.0)
    old = (tokens < 0) & has_history
    from_state = tl.load(history + (tokens + 3) * state_s[2], mask=old & in_c, other=0.0)
    return tl.where(new, from_x, from_state)


@triton.jit
def conv_kernel(
    x, x_s, weight, weight_s, state, state_s, cu_seqlens, cu_s, slots, slots_s, start, start_s,
    out, out_s, N, CHANNELS: tl.constexpr, PREFILL: tl.constexpr, BT: tl.constexpr,
    BC: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """`start` is `has_initial_state` in a prefill, and otherwise `num_accepted`."""
    if PREFILL:
        n, offset = find_chunk(cu_seqlens, cu_s, N, tl.program_id(0), BT, BN)
    else:
        n = tl.program_id(0)
        offset = 0
    first, length = rows_of(cu_seqlens, cu_s, n)
    slot = tl.load(slots + n * slots_s[0]).to(tl.int64)
    if (offset >= length) | (slot < 0):
        return

    ts, cs = tl.arange(0, BT)[:, None], (tl.program_id(1) * BC + tl.arange(0, BC))[None, :]
    in_c = cs < CHANNELS
    x += first * x_s[0] + cs
    state += slot * state_s[0] + cs * state_s[1]
    if PREFILL:
        history = state
        has_history = tl.load(start + n * start_s[0])
        kept = 3
    else:
        history = state + (tl.load(start + n * start_s[0]) - 1) * state_s[2]
        has_history = True
        kept = 2 + length

    tokens = offset + ts
    total = tl.zeros((BT, BC), tl.float32)
    for tap in tl.static_range(4):
        taps = tl.load(weight + cs * weight_s[0] + tap * weight_s[1], mask=in_c, other=0.0)
        earlier = tokens - 3 + tap
        total += taps * inputs_at(earlier, length, x, x_s, history, state_s, in_c, has_history)
    out += (first + tokens) * out_s[0] + cs * out_s[1]
    tl.store(out, total * tl.sigmoid(total), mask=(tokens < length) & in_c)

    # Only a sequence's first tile reads its history, so that is the one to replace it.
    if offset == 0:
        latest = inputs_at(length - kept + ts, length, x, x_s, history, state_s, in_c, has_history)
        tl.debug_barrier()  # Other threads of this program may still be reading these columns.
        tl.store(state + ts * state_s[2], latest, mask=(ts < kept) & in_c)
