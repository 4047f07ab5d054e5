# mypy: disable-error-code="no-untyped-def"
"""harness run --platform rocm --backend examples/my_kernel.py"""

import triton
import triton.language as tl
from torch import Tensor

from harness import Backend

backend = Backend("mine")


@backend.implements("gated_norm")
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, out: Tensor, *, eps: float) -> None:
    T, H, V = x.shape
    if T:
        kernel[T, H](
            x, x.stride(), gate, gate.stride(), weight, weight.stride(0), out, out.stride(),
            eps, V, triton.next_power_of_2(V),
        )  # fmt: skip


@triton.jit
def kernel(x, x_s, gate, gate_s, weight, weight_s, out, out_s, eps, V, BV: tl.constexpr):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    vs = tl.arange(0, BV)
    values = tl.load(x + token * x_s[0] + head * x_s[1] + vs * x_s[2], vs < V, 0).to(tl.float32)
    gates = tl.load(gate + token * gate_s[0] + head * gate_s[1] + vs * gate_s[2], vs < V, 0)
    values *= tl.rsqrt(tl.sum(values * values) / V + eps) * tl.sigmoid(gates.to(tl.float32))
    values *= tl.load(weight + vs * weight_s, vs < V, 0)
    tl.store(out + token * out_s[0] + head * out_s[1] + vs * out_s[2], values, vs < V)
