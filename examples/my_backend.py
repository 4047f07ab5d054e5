"""harness run --backend examples/my_backend.py"""

import torch
from torch import Tensor

from harness import Backend, Unsupported

backend = Backend("mine")


@backend.implements("gated_norm")
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, out: Tensor, *, eps: float) -> None:
    if x.shape[-1] != 128:
        raise Unsupported("the head size must be 128")
    x = x.float()
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    out.copy_(weight * (x * scale) * gate.float().sigmoid())
