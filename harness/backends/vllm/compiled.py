"""vLLM's operators in CUDA and HIP. In emulation the CUDA ones run as PTX."""

import torch
from torch import Tensor

from harness.backends.conventions import as_bytes_if_fp8, cache_type_name, is_fp8
from harness.backends.packages.vllm import import_from
from harness.backends.packages.vllm_cuda import load_extensions
from harness.backends.vendor import EMULATED
from harness.core.errors import Unsupported
from harness.runtime.backend import Backend

if EMULATED:
    load_extensions()

cache_one = import_from("_custom_ops", "concat_and_cache_mla")
cache_all = import_from("_custom_ops", "concat_and_cache_mla_grouped")
rotate_and_cache = import_from("_custom_ops", "concat_and_cache_mla_rope_fused")
rotate = import_from("_custom_ops", "rotary_embedding")
rms_norm = import_from("_custom_ops", "rms_norm")
merge_states = import_from("_custom_ops", "merge_attn_states")

backend = Backend("vllm-compiled", platforms={"cuda", "rocm"}, known_failures="known-compiled.toml")


@backend.implements("mla_cache_write")
def mla_cache_write(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, scale: Tensor
) -> None:
    if len(slots):
        cache_one(latent, k_rope, as_bytes_if_fp8(cache), slots, cache_type_name(cache), scale)


@backend.implements("mla_rope_cache", clobbers={"q_rope", "k_rope"})
def mla_rope_cache(
    q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, positions: Tensor,
    cos_sin: Tensor, cache: Tensor, slots: Tensor, scale: Tensor, out: Tensor, *, interleaved: bool,
) -> None:  # fmt: skip
    if len(slots):  # The engine keeps the table in the queries' type, which the operator requires.
        rotate_and_cache(
            positions, q_rope, k_rope, latent, cos_sin.to(q_rope.dtype), not interleaved, slots,
            as_bytes_if_fp8(cache), cache_type_name(cache), scale,
        )  # fmt: skip
        out.copy_(torch.cat([q_latent, q_rope], dim=-1))


# The engine caches the table of addresses, but this adapter uploads it on each call.
@backend.implements(
    "mla_context_insert", capturable=False, requires={"norm_weight scales": "contiguous"}
)
def mla_context_insert(
    kv: Tensor, norm_weight: Tensor, positions: Tensor, cos_sin: Tensor, caches: list[Tensor],
    slots: Tensor, scales: Tensor, *, eps: float, interleaved: bool,
) -> None:  # fmt: skip
    is_grouped = len({(cache.shape[1], *cache.stride()) for cache in caches}) == 1
    if is_grouped and kv.dtype != torch.bfloat16:
        raise Unsupported("the grouped cache write takes only bfloat16")
    if len(kv) == 0:
        return
    # As in the Kimi-K3 draft's `_precompute_fused_context_kv`, which makes these two copies.
    (layers, L), R, first = norm_weight.shape, cos_sin.shape[1], caches[0]
    raw, keys = (
        part.transpose(0, 1).clone(memory_format=torch.contiguous_format)
        for part in kv.split([L, R], dim=-1)
    )
    latents = torch.empty_like(raw)
    rms_norm(latents, raw, norm_weight, eps)
    rotate(positions.repeat(layers), keys.view(-1, 1, R), None, R, cos_sin, not interleaved)
    if not is_grouped:
        for layer in zip(latents, keys, caches, slots, scales, strict=True):
            mla_cache_write(*layer)
        return
    addresses = positions.new_tensor([cache.data_ptr() for cache in caches])
    cache_all(
        latents, keys, addresses, slots, first.shape[1], first.stride(0), first.stride(1),
        scales if is_fp8(first) else None, cache_type_name(first),
    )  # fmt: skip


@backend.implements("merge_attention")
def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    if out.shape[2] * out.itemsize % 16:
        raise Unsupported("a head must be a multiple of 16 bytes")
    if len(out):
        merge_states(out, out_a, lse_a.T, out_b, lse_b.T, lse.T)
