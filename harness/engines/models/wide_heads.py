"""A trained pair with MLA heads of Kimi's sizes, which are the only ones compiled operators take.

Features are repeated or left at zero, so the pair computes what it did, apart from rounding.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from harness.engines.models import tiny
from harness.engines.models.pairs import Pair

SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def with_wide_heads(pair: Pair, tensors: tiny.Tensors) -> tuple[Pair, tiny.Tensors]:
    if not set(SIZES) <= set(pair.draft_document):
        return pair, tensors
    L, P, R, V = (pair.draft_document[name] for name in SIZES)
    wide_L, wide_P, wide_R, wide_V = SIZES.values()
    # Each of these takes a tiny vector to a wide one. A rotated pair keeps its frequency.
    latent, plain = torch.eye(L).repeat(wide_L // L, 1), torch.eye(P).repeat(wide_P // P, 1)
    rope = torch.kron(torch.eye(R // 2), torch.eye(2 * wide_R // R, 2))
    value = torch.eye(wide_V, V)
    gain = math.sqrt((wide_P + wide_R) / (P + R))  # which the softmax's scale takes away again

    def each_head(*parts: Tensor) -> Tensor:
        return torch.block_diag(*parts * pair.draft_document["num_attention_heads"])

    widen = {
        "q_b_proj": lambda x: gain * each_head(plain * P / wide_P, rope) @ x,
        "kv_a_proj_with_mqa": lambda x: torch.block_diag(latent, rope) @ x,
        "kv_a_layernorm": lambda x: latent @ x,
        "kv_b_proj": lambda x: each_head(plain, value) @ x @ latent.T * L / wide_L,
        "o_proj": lambda x: x @ each_head(value).T,
    }
    layers = [name.partition("kv_b_proj")[0] for name in tensors if "kv_b_proj" in name]
    changes = {f"{layer}{name}.weight": f for layer in layers for name, f in widen.items()}
    target, draft = ({**x, **SIZES} for x in (pair.target_document, pair.draft_document))
    return (
        replace(pair, target_document=target, draft_document=draft),
        {**tensors, **{name: change(tensors[name]) for name, change in changes.items()}},
    )
