# mypy: disable-error-code="no-untyped-def"
"""Passes over rows of logits. A program takes one row, or several if the vocabulary is small.

A row is given as a pointer to its start, its stride, and whether it is live. Values that are one to
a row are columns, of shape [rows, 1].
"""

import triton
import triton.language as tl

from harness.backends.triton.launch import Tile

# Each user of a seed counts from its own offset. Noise that drafter and verifier shared would bias
# the output.
DRAFT, ACCEPT, REPLACE = tl.constexpr(1 << 20), tl.constexpr(2 << 20), tl.constexpr(3 << 20)
NOWHERE = tl.constexpr(1 << 30)  # past any column


def row_tiles(R: int, V: int, tile: Tile) -> tuple[int, int]:
    """The rows and the columns of a tile."""
    columns = min(triton.next_power_of_2(V), tile.columns)
    return min(tile.columns // columns, triton.next_power_of_2(R)), columns


@triton.jit
def own_rows(BR: tl.constexpr):
    return (tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR))[:, None]


@triton.jit
def load_tile(rows, stride, live, vs, V, other):
    return tl.load(rows + vs * stride, mask=live & (vs < V), other=other).to(tl.float32)


@triton.jit
def uniforms(seeds, counter):
    """Two independent numbers for each seed."""
    first, second, _, _ = tl.rand4x(seeds, tl.zeros(seeds.shape, tl.int32) + counter)
    return first, second


@triton.jit
def load_temperature(pointers, live):
    """Whether each row is sampled, and its `coldness`, which is for `weigh`."""
    heat = tl.load(pointers, mask=live, other=1.0)
    return heat > 0, 1.4426950408889634 / tl.where(heat > 0, heat, 1.0)


@triton.jit
def weigh(logits, top, coldness):
    """exp((logits − top) / temperature)."""
    return tl.exp2((logits - top) * coldness)


@triton.jit
def row_top(logits):
    return tl.max(logits, 1, keep_dims=True)


@triton.jit
def row_sum(weights):
    return tl.sum(weights, 1, keep_dims=True)


@triton.jit
def first_where(chosen, vs):
    return tl.min(tl.where(chosen, vs, NOWHERE), 1, keep_dims=True)


@triton.jit
def pick(weights, u):
    """Draw a column. If rounding falls short, the last possible one wins, and if none is, -1."""
    vs, possible = tl.arange(0, weights.shape[1])[None, :], weights > 0
    first_past = first_where(possible & (tl.cumsum(weights, 1) > u * row_sum(weights)), vs)
    return tl.minimum(first_past, row_top(tl.where(possible, vs, -1)))
