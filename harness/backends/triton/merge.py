"""Join two attention results. A program takes a tile of (token, head) pairs."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.common import load_features
from harness.backends.triton.launch import dense_features, with_strides, with_tile_sizes
from harness.backends.triton.softmax import NEG_INF, join, reciprocal

PAIRS = 8
WARPS = 2  # Each one loads the pairs' `lse` for itself.


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    T, H, D = out.shape
    if T == 0:
        return
    tensors = with_strides(*dense_features(out_a, out_b), lse_a, lse_b, out, lse)
    merge_kernel[(triton.cdiv(T * H, PAIRS),)](
        *tensors, T, H, *with_tile_sizes(D), PAIRS, num_warps=WARPS
    )


@triton.jit
def merge_kernel(
    out_a, out_a_s, out_b, out_b_s, lse_a, lse_a_s, lse_b, lse_b_s, out, out_s, lse, lse_s, T,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    pairs = (tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS))[:, None]
    rows, h, ds = pairs // H, pairs % H, tl.arange(0, BD)[None, :]
    inside = (rows < T) & (ds < D)
    a_lse = tl.load(lse_a + rows * lse_a_s[0] + h * lse_a_s[1], mask=rows < T, other=NEG_INF)
    b_lse = tl.load(lse_b + rows * lse_b_s[0] + h * lse_b_s[1], mask=rows < T, other=NEG_INF)
    a = load_features(out_a, out_a_s, rows, h, ds, inside & (a_lse != NEG_INF))
    b = load_features(out_b, out_b_s, rows, h, ds, inside & (b_lse != NEG_INF))
    top, total, weighted = join(b, b_lse, a_lse, 1.0, a)
    out += rows * out_s[0] + h * out_s[1] + ds * out_s[2]
    tl.store(out, weighted * reciprocal(total), mask=inside)
    tl.store(lse + rows * lse_s[0] + h * lse_s[1], top + tl.log(total), mask=rows < T)
