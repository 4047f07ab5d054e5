# mypy: disable-error-code="no-untyped-def"
"""Online softmax. A row carries its top score, its total weight and its weighted sum of values."""

import triton
import triton.language as tl

EMPTY = tl.constexpr(float("-inf"))


@triton.jit
def finite(top):
    """What to subtract from scores. For a row with none yet, -inf − -inf would be NaN."""
    return tl.where(top == EMPTY, 0.0, top)


@triton.jit
def attend(scores, values, top, total, weighted):
    """Take in a tile of keys. The scores of those that a row does not see are -inf."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = finite(new_top)
    weights, kept = tl.exp(scores - base[:, None]), tl.exp(top - base)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * kept[:, None])
    return new_top, total * kept + tl.sum(weights, 1), weighted


@triton.jit
def join(out, lse, top, total, weighted):
    """Take in a finished part. The `out` of an empty part must have been loaded as zeros."""
    new_top = tl.maximum(top, lse)
    base = finite(new_top)
    weight, kept = tl.exp(lse - base), tl.exp(top - base)
    return new_top, total * kept + weight, weighted * kept + weight * out


@triton.jit
def reciprocal(total):
    return tl.where(total > 0, 1 / total, 0.0)
