"""The RMS norm, and the gated one that follows KDA's recurrence."""

import torch
from torch import Tensor

from reference.common import widen


def gated_norm(
    x: Tensor,  # [T, H, V]
    gate: Tensor,  # [T, H, V]
    weight: Tensor,  # [V], in x's type
    out: Tensor,  # [T, H, V]
    *,
    eps: float,
) -> None:
    """RMS-norm each token and head, and multiply by the sigmoid of the gate."""
    out.copy_(rms_norm(x, weight, eps) * torch.sigmoid(widen(gate)))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = widen(x)
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
