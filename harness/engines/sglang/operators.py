"""SGLang's compiled operators that the tiny models reach, in torch."""

import torch
from sglang.kernels.ops.sampling import renorm_triton
from torch import Tensor

from harness.engines.serving import operators as shared
from harness.engines.serving.operators import CALLED, normed, replacement


def is_arch_support_pdl() -> bool:
    return torch.cuda.get_device_capability() >= (9, 0)


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    CALLED["rmsnorm"] = None
    return normed(x, weight, eps)


@replacement
def fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    total = x.float() + residual
    residual.copy_(total)
    x.copy_(normed(total, weight, eps))


rotary_embedding = replacement(shared.rotary_embedding)


@replacement
def apply_rope_inplace(
    q: Tensor, k: Tensor, table: Tensor, positions: Tensor, *, is_neox: bool, rope_dim: int = 0
) -> None:
    shared.rotary_embedding(positions, q, k, rope_dim or table.shape[1], table, is_neox)


@replacement
def silu_and_mul(x: Tensor, out: Tensor) -> None:
    shared.silu_and_mul(out, x)


def run_activation(x: Tensor, out: Tensor, name: str) -> None:
    assert name == "silu"
    silu_and_mul(x, out)


@replacement
def store_cache(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, size: int, skipped: int
) -> None:
    _store(keys[:size], slots, k, skipped)
    _store(values[:size], slots, v, skipped)


@replacement
def set_mla_kv_buffer(
    cache: Tensor, slots: Tensor, latent: Tensor, rope: Tensor, warps: int, skipped: int,
    page_size: int, row_stride: int,
) -> None:  # fmt: skip
    assert page_size == 1, "the rows of a cache are evenly spaced"
    _store(cache, slots, torch.cat([latent, rope], -1), skipped)


# SGLang has FlashInfer's filters in Triton too, for AMD, and so they are not written again.
def top_k_renorm_prob(probs: Tensor, top_k: Tensor) -> Tensor:
    CALLED["top_k_renorm_probs"] = None
    return renorm_triton.top_k_renorm_probs_triton(probs, top_k)


def top_p_renorm_prob(probs: Tensor, top_p: Tensor) -> Tensor:
    CALLED["top_p_renorm_probs"] = None
    return renorm_triton.top_p_renorm_probs_triton(probs, top_p)


@replacement
def argmax(logits: Tensor, out: Tensor, workspace: Tensor | None) -> None:
    out.copy_(logits.argmax(-1))


def _store(cache: Tensor, slots: Tensor, rows: Tensor, skipped: int) -> None:
    is_live = slots != skipped
    cache.view(torch.uint8).index_copy_(0, slots[is_live].long(), rows[is_live].view(torch.uint8))
