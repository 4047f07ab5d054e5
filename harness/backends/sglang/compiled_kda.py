"""SGLang's CUDA kernels for a recurrent layer. Its decode kernels take one token for a sequence."""

import torch
from torch import Tensor

from harness.backends.packages.sglang_cuda import import_from
from harness.backends.vendor import SM
from harness.core.errors import Unsupported

packed_decode = import_from("attention.kda_packed_decode", "kda_packed_decode")
fused_decode = import_from("attention.kda_fused_decode", "kda_fused_decode")
FUSED_HEADS = sorted(import_from("attention.kda_fused_decode", "SUPPORTED_HEADS"))
conv_update = import_from("mamba.causal_conv1d", "causal_conv1d_update")
conv_prefill = import_from("mamba.causal_conv1d", "causal_conv1d_fwd")

NO_SLOT = -1


def contiguous_aligned_slots(state: Tensor) -> bool:
    is_aligned = state.data_ptr() % 16 == state.stride(0) * state.itemsize % 16 == 0
    return is_aligned and state[0].is_contiguous()


def _slots_of_rows(rows: int, cu_seqlens: Tensor, state_indices: Tensor) -> Tensor:
    """A padding row gets no slot, as in the engine's graphs."""
    row = torch.arange(rows, device=cu_seqlens.device)[:, None]
    is_owner = (cu_seqlens[:-1] <= row) & (row < cu_seqlens[1:])
    return ((state_indices - NO_SLOT) * is_owner).sum(1).int() + NO_SLOT


def _require_plain_decode(width: int) -> None:
    if width != 1:
        raise Unsupported("it decodes one token for each sequence")


def _require_kimis_heads(activations: Tensor, state: Tensor) -> None:
    types = activations.dtype, state.dtype
    if types != (torch.bfloat16, torch.float32) or state.shape[2:] != (128, 128):
        raise Unsupported("it takes heads of 128 in bfloat16, and a float32 state")


def kda_recurrent(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, cu_seqlens: Tensor, state_indices: Tensor, num_accepted: Tensor, out: Tensor,
    *, lower_bound: float | None,
) -> None:  # fmt: skip
    _require_plain_decode(state_indices.shape[1])
    _require_kimis_heads(q, state)
    T, H, K = q.shape
    if T:  # The engine's convolution leaves Q, K and V in one tensor.
        packed_decode(
            torch.cat([q, k, v], 1).flatten(1), gate.flatten(1), beta, a_log, dt_bias.flatten(),
            K**-0.5, state, out, _slots_of_rows(T, cu_seqlens, state_indices[:, 0]), H, lower_bound,
        )  # fmt: skip


def kda_layer(
    hidden: Tensor, in_proj: Tensor, conv_weight: Tensor, a_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, conv_state: Tensor, state: Tensor, decode_rows: Tensor | None,
    decode_cu_seqlens: Tensor, decode_indices: Tensor, num_accepted: Tensor,
    prefill_rows: Tensor | None, prefill_cu_seqlens: Tensor, prefill_indices: Tensor,
    has_initial_state: Tensor, out: Tensor, *, lower_bound: float | None, eps: float,
) -> None:  # fmt: skip
    T, (_, H, _, K) = len(hidden), state.shape
    _require_plain_decode(decode_indices.shape[1])
    _require_kimis_heads(hidden, state)
    if SM < 90 or len(prefill_indices) or H not in FUSED_HEADS:
        raise Unsupported(f"it needs sm_90, no prompts, and a number of heads in {FUSED_HEADS}")
    qkv, gate, output_gate, beta = (hidden @ in_proj.T).split([3 * H * K, H * K, H * K, H], dim=1)
    # The engine prepares these weights when it loads them, and keeps its pool channels last.
    taps = [each.T.contiguous() for each in conv_weight.chunk(3)]
    history = conv_state.mT.contiguous()
    out[:T] = fused_decode(
        qkv, gate, beta, history, *taps, conv_weight.new_zeros(3 * H * K), a_log, dt_bias.flatten(),
        output_gate, norm_weight.float(), state,
        _slots_of_rows(T, decode_cu_seqlens, decode_indices[:, 0]), K**-0.5, eps, lower_bound,
    )[0]  # fmt: skip
    out[T:] = 0
    conv_state.copy_(history.mT)


# Both convolutions work in place, and take weights of the activations' type.


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, state_indices: Tensor,
    num_accepted: Tensor, out: Tensor,
) -> None:  # fmt: skip
    _require_plain_decode(state.shape[2] - 2)
    if len(x):
        slots = _slots_of_rows(len(x), cu_seqlens, state_indices)
        tokens = out.copy_(x)[..., None]
        conv_update(tokens, state, weight.to(x.dtype), None, True, None, slots, NO_SLOT)


def causal_conv_prefill(
    x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, state_indices: Tensor,
    has_initial_state: Tensor, out: Tensor,
) -> None:  # fmt: skip
    if len(x) and len(state_indices):
        tokens = x.T.clone(memory_format=torch.contiguous_format)
        conv_prefill(
            tokens, weight.to(x.dtype), None, state[..., :3], cu_seqlens, state_indices,
            has_initial_state, True, NO_SLOT,
        )  # fmt: skip
        out.copy_(tokens.T)
