"""The causal convolution. A program takes a tile of tokens by channels."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.common import find_chunk, sequence_rows
from harness.backends.triton.launch import dense_features, tiles, with_strides

HISTORY = 3  # earlier inputs that each output depends on


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, state_indices: Tensor,
    num_accepted: Tensor, out: Tensor,
) -> None:  # fmt: skip
    _launch(x, weight, state, (cu_seqlens, state_indices, num_accepted), out, prefill=False)


def causal_conv_prefill(
    x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, state_indices: Tensor,
    has_initial_state: Tensor, out: Tensor,
) -> None:  # fmt: skip
    _launch(x, weight, state, (cu_seqlens, state_indices, has_initial_state), out, prefill=True)


def _launch(
    x: Tensor, weight: Tensor, state: Tensor, tables: tuple[Tensor, ...], out: Tensor, prefill: bool
) -> None:
    (T, channels), N = x.shape, len(tables[1])
    if N == 0 or T == 0:
        return
    tile = tiles().conv_prefill if prefill else tiles().conv
    columns = HISTORY if prefill else state.shape[2]
    W = columns - HISTORY + 1
    BT = tile.rows if prefill else triton.next_power_of_2(W)
    BC = min(triton.next_power_of_2(channels), tile.columns)
    BN = triton.next_power_of_2(N) if prefill else 1
    grid = T // BT + N if prefill else N, triton.cdiv(channels, BC)
    tensors = with_strides(*dense_features(x), weight, state, *tables, out)
    constants = channels, W, prefill, BT, BC, triton.next_power_of_2(columns), BN
    conv_kernel[grid](*tensors, N, *constants, **tile.options)


@triton.jit
def inputs_at(tokens, length, x, x_s, in_c):
    """Load the inputs at `tokens`, with zeros outside the sequence."""
    inside = (tokens >= 0) & (tokens < length) & in_c
    return tl.load(x + tokens.to(tl.int64) * x_s[0], mask=inside, other=0.0)


@triton.jit
def load_taps(weight, stride, in_c):
    """The channels' four weights. They share their sectors, so one load takes them all."""
    taps = tl.load(weight[:, :, None] + tl.arange(0, 4) * stride, in_c[:, :, None], other=0.0)
    even, odd = tl.split(tl.reshape(taps, (1, taps.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def conv_kernel(
    x, x_s, weight, weight_s, state, state_s, cu_seqlens, cu_s, slots, slots_s, start, start_s,
    out, out_s, N, CHANNELS: tl.constexpr, W: tl.constexpr, PREFILL: tl.constexpr,
    BT: tl.constexpr, BC: tl.constexpr, COLUMNS: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """`start` is `has_initial_state` in a prefill, and otherwise `num_accepted`."""
    if PREFILL:
        n, offset = find_chunk(cu_seqlens, cu_s, N, tl.program_id(0), BT, BN)
    else:
        n = tl.program_id(0)
        offset = 0
    first, length = sequence_rows(cu_seqlens, cu_s, n)
    slot = tl.load(slots + n * slots_s[0]).to(tl.int64)
    if (offset >= length) | (slot < 0):
        return
    if not PREFILL:
        accepted = tl.load(start + n * start_s[0])
        if (accepted < 1) | (accepted > W):
            return

    ts = tl.arange(0, BT)[:, None]
    tokens = offset + ts
    cs = (tl.program_id(1) * BC + tl.arange(0, BC))[None, :]
    in_c = cs < CHANNELS
    x += first * x_s[0] + cs
    state += slot * state_s[0] + cs * state_s[1]
    weight += cs * weight_s[0]
    if PREFILL:
        history, kept = state, 3
        known = in_c & (offset == 0) & tl.load(start + n * start_s[0])
    else:
        history = state + (accepted - 1) * state_s[2]
        known, kept = in_c, 2 + length
    w = load_taps(weight, weight_s[1], in_c)
    h = [tl.load(history + age * state_s[2], mask=known, other=0.0) for age in (0, 1, 2)]
    xs = [inputs_at(tokens - 3 + tap, length, x, x_s, in_c) for tap in (0, 1, 2, 3)]

    total = w[0] * xs[0] + w[1] * xs[1] + w[2] * xs[2] + w[3] * xs[3]
    total = tl.where(ts == 0, total + (w[0] * h[0] + w[1] * h[1] + w[2] * h[2]), total)
    total = tl.where(ts == 1, total + (w[0] * h[1] + w[1] * h[2]), total)
    total = tl.where(ts == 2, total + w[0] * h[2], total)
    out += (first + tokens) * out_s[0] + cs * out_s[1]
    tl.store(out, total * tl.sigmoid(total), mask=(tokens < length) & in_c)

    # Only a sequence's first tile reads the history, so that tile must be the one to overwrite it.
    if offset == 0:
        columns = tl.arange(0, COLUMNS)[:, None]
        last = length - kept + columns
        latest = inputs_at(last, length, x, x_s, in_c)
        latest = tl.where(last == -2, h[1], tl.where(last == -1, h[2], latest))
        tl.debug_barrier()  # Other threads of this program may still be reading these columns.
        tl.store(state + columns * state_s[2], latest, mask=(columns < kept) & in_c)
