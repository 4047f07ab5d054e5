"""The gated RMS norm that follows KDA's recurrence."""

import torch
from torch import Tensor

from reference.kernels.common import widen


def gated_norm(
    x: Tensor,  # [T, H, V]
    gate: Tensor,  # [T, H, V]
    weight: Tensor,  # [V], in x's type
    out: Tensor,  # [T, H, V]
    *,
    eps: float,
) -> None:
    """RMS-norm each token and head, and multiply by the sigmoid of the gate."""
    x = widen(x)
    normed = weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    out.copy_(normed * torch.sigmoid(widen(gate)))
