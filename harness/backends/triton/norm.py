"""The gated RMS norm. A program takes a tile of (token, head) pairs."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.common import load_features
from harness.backends.triton.launch import dense_features, with_strides, with_tile_sizes

PAIRS = 32


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, out: Tensor, *, eps: float) -> None:
    T, H, V = x.shape
    if T == 0:
        return
    tensors = with_strides(*dense_features(x, gate), weight, out)
    norm_kernel[(triton.cdiv(T * H, PAIRS),)](*tensors, T, eps, H, *with_tile_sizes(V), PAIRS)


@triton.jit
def norm_kernel(
    x, x_s, gate, gate_s, weight, weight_s, out, out_s, T, eps,
    H: tl.constexpr, V: tl.constexpr, BV: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    pairs = (tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS))[:, None]
    rows, h, vs = pairs // H, pairs % H, tl.arange(0, BV)[None, :]
    inside = (rows < T) & (vs < V)
    values = load_features(x, x_s, rows, h, vs, inside)
    values *= tl.rsqrt(tl.sum(values * values, 1) / V + eps)[:, None]
    values *= tl.load(weight + vs * weight_s[0], mask=vs < V, other=0.0)
    values *= tl.sigmoid(load_features(gate, gate_s, rows, h, vs, inside))
    tl.store(out + rows * out_s[0] + h * out_s[1] + vs * out_s[2], values, mask=inside)
