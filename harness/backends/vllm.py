"""vLLM's Triton kernels for Kimi-K3, called as its KDA layer calls them: AMD's or NVIDIA's."""

import importlib.util
import os
import sys
from types import ModuleType

import torch
from torch import Tensor

from harness import Backend, Unsupported
from harness.backends.vendor import EMULATED, ON_AMD, Package, on_dense_states


def _import_only_the_kernels() -> None:
    """Without a GPU, vLLM would disable Triton, and its packages would import the whole engine."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    for name in ("model_executor", "models.kimi_k3", "models.kimi_k3.nvidia.ops"):
        spec = importlib.util.find_spec(f"vllm.{name}")
        if spec is not None:
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    stand_ins: dict[str, dict[str, object]] = {
        "v1.attention.backends.utils": {"NULL_BLOCK_ID": 0, "PAD_SLOT_ID": -1},
        "model_executor.custom_op": {"CustomOp": _CustomOp},
    }
    for name, contents in stand_ins.items():
        module = sys.modules[f"vllm.{name}"] = ModuleType(f"vllm.{name}")
        vars(module).update(contents)
    vars(importlib.import_module("vllm.utils.torch_utils"))["PIN_MEMORY"] = False


class _CustomOp(torch.nn.Module):
    """The base of a class that shares a file with the norm's kernel, and that is never built."""

    @staticmethod
    def register(name: str) -> object:
        return lambda cls: cls


vllm = Package("vllm", tested="0.33.0")
if EMULATED:
    _import_only_the_kernels()
_KDA = f"vllm.models.kimi_k3.{'amd' if ON_AMD else 'nvidia'}.ops.third_party.kda"
_CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
fused_recurrent_kda = vllm.entry_point(_KDA, "fused_recurrent_kda")
chunk_kda = vllm.entry_point(_KDA, "chunk_kda_with_fused_gate")
conv_update = vllm.entry_point(_CONV, "causal_conv1d_update")
conv_prefill = vllm.entry_point(_CONV, "causal_conv1d_fn")
rms_norm_gated = vllm.entry_point(
    "vllm.third_party.flash_linear_attention.ops.kda", "rms_norm_gated"
)

backend = Backend("vllm", platforms={"cuda", "rocm"}, known_failures="vllm.toml")


@backend.implements("kda_recurrent", null_slot=0)
def kda_recurrent(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, cu_seqlens: Tensor, state_indices: Tensor, num_accepted: Tensor, out: Tensor,
    *, lower_bound: float | None,
) -> None:  # fmt: skip
    if k.shape != v.shape and k.stride(0) != v.stride(0):
        raise Unsupported("K and V differ in size, and the kernel has one token stride for both")
    fused_recurrent_kda(
        q[None], k[None], v[None], gate[None], beta[None], a_log, dt_bias, lower_bound,
        initial_state=state, cu_seqlens=cu_seqlens, ssm_state_indices=state_indices,
        num_accepted_tokens=num_accepted, out=out[None],
    )  # fmt: skip


@backend.implements("kda_prefill", null_slot=0, capturable=False, clobbers={"v"})
def kda_prefill(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, cu_seqlens: Tensor, state_indices: Tensor, has_initial_state: Tensor,
    out: Tensor, *, lower_bound: float | None,
) -> None:  # fmt: skip
    if ON_AMD and (k.shape[2] * k.itemsize % 16 or v.shape[1] * v.shape[2] * v.itemsize % 16):
        raise Unsupported("its tensor descriptors need head sizes that are multiples of 16 bytes")

    def chunked(initial: Tensor) -> tuple[Tensor, Tensor]:
        return chunk_kda(
            q[None], k[None], v[None], gate[None], beta[None], a_log, dt_bias,
            initial_state=initial, output_final_state=True, lower_bound=lower_bound,
            use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens,
        )  # fmt: skip

    live = (cu_seqlens.diff() > 0) & (state_indices > 0)
    if live.any():  # The layer calls its prefill kernels only if there is a prompt.
        on_dense_states(chunked, state, state_indices, has_initial_state, live, out)


@backend.implements("causal_conv", null_slot=0)
def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, state_indices: Tensor,
    num_accepted: Tensor, out: Tensor,
) -> None:  # fmt: skip
    conv_update(
        x, state, weight, activation="silu", conv_state_indices=state_indices,
        num_accepted_tokens=num_accepted, query_start_loc=cu_seqlens,
        max_query_len=state.shape[2] - 2, out=out,
    )  # fmt: skip


@backend.implements("causal_conv_prefill", null_slot=0, capturable=False)
def causal_conv_prefill(
    x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor, state_indices: Tensor,
    has_initial_state: Tensor, out: Tensor,
) -> None:  # fmt: skip
    result = conv_prefill(x.T, weight, None, state, cu_seqlens, state_indices, has_initial_state)
    out.copy_(result.T)


@backend.implements("gated_norm", clobbers={"x"})
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, out: Tensor, *, eps: float) -> None:
    out.copy_(rms_norm_gated(x, gate, weight, None, activation="sigmoid", eps=eps))
