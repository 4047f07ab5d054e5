"""SGLang's kernels in CUDA. In emulation those that its `load_jit` builds run as PTX."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any

from torch import Tensor

from harness.backends.conventions import as_rows, is_fp8
from harness.backends.packages.sglang_cuda import import_from, sglang_cuda
from harness.backends.sglang import compiled_kda, sampling
from harness.backends.vendor import EMULATED, SM
from harness.core.errors import Unsupported
from harness.runtime.backend import Backend

write_rows = import_from("kvcache.set_mla_kv_buffer", "set_mla_kv_buffer")
paged_layout = import_from("kvcache.paged_rows", "paged_layout")
route_warp = import_from("moe.moe_route_warp", "moe_route_warp")
route_warp_covers = import_from("moe.moe_route_warp", "covered")
keep_top_k = import_from("sampling.renorm", "top_k_renorm_prob")
keep_top_p = import_from("sampling.renorm", "top_p_renorm_prob")
verifier = sampling.import_verifier(import_from)

backend = Backend("sglang-compiled", platforms={"cuda"}, known_failures="known-compiled.toml")


def _is_aligned(x: Tensor, row_bytes: int) -> bool:
    """A warp moves a row in the widest vectors, of up to 16 bytes, that give each lane as many."""
    alignment = gcd(row_bytes, 4) if row_bytes % 128 else gcd(row_bytes // 32, 16)
    steps = [step for size, step in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    offsets = x.data_ptr(), *(step * x.itemsize for step in steps)
    return x.stride(-1) == 1 and all(offset % alignment == 0 for offset in offsets)


def aligned_rows(x: Tensor) -> bool:
    return _is_aligned(x, x.shape[-1] * x.itemsize)


def aligned_entries(cache: Tensor, latent: Tensor) -> bool:
    return _is_aligned(cache, latent.shape[1] * cache.itemsize)


def mla_cache_write(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, scale: Tensor
) -> None:
    if is_fp8(cache):
        raise Unsupported("the kernel takes no fp8 scale: the engine divides beforehand, in torch")
    if SM < 90 or k_rope.shape[1] == 0 or cache.shape[2] * cache.itemsize % 16:
        raise Unsupported("it needs sm_90, a rotary part, and entries of a multiple of 16 bytes")
    paged = cache[:, :, None]
    write_rows(as_rows(cache) if paged_layout(paged) is None else paged, slots, latent, k_rope)


def route_experts(
    logits: Tensor, bias: Tensor, experts: Tensor, weights: Tensor, *, scale: float
) -> None:
    k = experts.shape[1]
    if not route_warp_covers(logits.dtype, logits.shape[1], k, "sqrtsoftplus"):
        raise Unsupported("it takes 128 to 512 experts, a multiple of 32, and no float16")
    shares, chosen = route_warp(
        logits, bias, k, "sqrtsoftplus", routed_scaling_factor=scale,
        apply_routed_scaling_factor_on_output=True,
    )  # fmt: skip
    experts.copy_(chosen)
    weights.copy_(shares)


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor, out: Tensor) -> None:
    if len(logits):
        sampling.filter_probabilities(keep_top_k, keep_top_p, logits, top_k, top_p, out)


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    if out.shape[2] * out.itemsize % 16:
        raise Unsupported("a head must be a multiple of 16 bytes")
    if len(out):
        merge_state(out_a, lse_a, out_b, lse_b, out, lse)


def _bind(op: str, function: Callable[..., None], **declarations: Any) -> None:
    backend.implements(op, **declarations)(sglang_cuda.as_on_a_device()(function))


_bind(
    "kda_recurrent",
    compiled_kda.kda_recurrent,
    requires={
        "a_log dt_bias out": "contiguous",
        "gate beta": "contiguous-last-axis",
        "state": "contiguous-rows",
    },
)
_bind(
    "kda_layer",
    compiled_kda.kda_layer,
    requires={"a_log dt_bias": "contiguous", "state": compiled_kda.contiguous_aligned_slots},
)
_bind("causal_conv", compiled_kda.causal_conv)
_bind(
    "causal_conv_prefill",
    compiled_kda.causal_conv_prefill,
    requires={"cu_seqlens state_indices has_initial_state": "contiguous"},
)
_bind(
    "mla_cache_write",
    mla_cache_write,
    null_slot=0,
    requires={"latent": aligned_rows, "k_rope": aligned_rows, "cache latent": aligned_entries},
)
_bind("route_experts", route_experts, requires={"logits": aligned_rows, "bias": aligned_rows})
_bind("top_k_top_p", top_k_top_p)
_bind("rejection_sample", partial(sampling.verify, verifier))
if not EMULATED:  # It is in sgl_kernel, which has no source in SGLang's wheel.
    merge_state = sglang_cuda.import_from(
        "sglang.srt.layers.attention.merge_state", "merge_state_v2"
    )
    _bind("merge_attention", merge_attention)
