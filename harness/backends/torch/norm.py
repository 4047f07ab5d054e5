"""The gated RMS norm."""

import torch.nn.functional as F
from torch import Tensor


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, out: Tensor, *, eps: float) -> None:
    out.copy_(F.rms_norm(x.float(), weight.shape, weight.float(), eps) * gate.float().sigmoid())
