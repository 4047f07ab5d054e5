"""SGLang's two Triton routers: the general one, and AMD's for DeepSeek-V4.1's 384 experts."""

import torch
from torch import Tensor

from harness.backends.packages.sglang import import_from
from harness.backends.vendor import ARCH, EMULATED, ON_AMD
from harness.runtime.usual_kernel import server_runs

general_gate = import_from("moe.moe_fused_gate", "moe_fused_gate")
if ON_AMD:
    amd_gate = import_from("moe.rocm_router_gate", "rocm_router_gate")


def _takes_amd_gate(logits: Tensor) -> bool:
    return ON_AMD and logits.shape[1] == 384 and logits.dtype == torch.float32


def contiguous_rows_of_384_experts(logits: Tensor, bias: Tensor) -> bool:
    return not _takes_amd_gate(logits) or (logits.stride(1) == 1 and bias.is_contiguous())


def route_experts(
    logits: Tensor, bias: Tensor, experts: Tensor, weights: Tensor, *, scale: float
) -> None:
    (T, E), k = logits.shape, experts.shape[1]
    uses_amd_gate = _takes_amd_gate(logits) and k <= 16
    if ON_AMD and not (uses_amd_gate and ARCH == "gfx950" and T <= 64):
        server_runs("route_experts", "AITER's compiled gate")
    elif EMULATED and not ON_AMD and E in range(128, 513, 32) and logits.dtype != torch.float16:
        server_runs("route_experts", "a CUDA kernel, which `sglang-compiled` binds")
    if uses_amd_gate:
        # The engine passes the logits as a split product's parts, and a buffer for their sum.
        total = logits.new_empty(T, E)
        shares, chosen = amd_gate(total, bias, k, True, scale, partials=logits[None])
    else:
        shares, chosen = general_gate(
            logits, bias, k, "sqrtsoftplus", routed_scaling_factor=scale,
            apply_routed_scaling_factor_on_output=True,
        )  # fmt: skip
    experts.copy_(chosen)
    weights.copy_(shares)
