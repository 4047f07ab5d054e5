"""Passes over rows of logits. A program takes one row, or several if the vocabulary is small.

A row is given as a pointer to its start, its stride, and whether it is live. Per-row values have
the shape [rows, 1].
"""

import triton
import triton.language as tl

from harness.backends.triton.launch import Tile

# One counter offset per use of a seed. Noise shared by drafter and verifier would bias the output.
DRAFT, ACCEPT, REPLACE = tl.constexpr(1 << 20), tl.constexpr(2 << 20), tl.constexpr(3 << 20)
PAST_THE_END = tl.constexpr(1 << 30)  # larger than any column


def row_tiles(R: int, V: int, tile: Tile) -> tuple[int, int]:
    """The rows and the columns of a tile."""
    columns = min(triton.next_power_of_2(V), tile.columns)
    return min(tile.columns // columns, triton.next_power_of_2(R)), columns


@triton.jit
def program_rows(BR: tl.constexpr):
    return (tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR))[:, None]


@triton.jit
def load_tile(rows, stride, live, vs, V, other):
    return tl.load(rows + vs * stride, mask=live & (vs < V), other=other).to(tl.float32)


@triton.jit
def uniforms(seeds, counter):
    """Two independent uniform numbers for each seed."""
    first, second, _, _ = tl.rand4x(seeds, tl.zeros(seeds.shape, tl.int32) + counter)
    return first, second


@triton.jit
def load_temperature(pointers, live):
    """Whether each row is sampled, and its `inv_temp`: log2(e) / temperature, for `weigh`."""
    temperature = tl.load(pointers, mask=live, other=1.0)
    return temperature > 0, 1.4426950408889634 / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def weigh(logits, top, inv_temp):
    """exp((logits − top) / temperature)."""
    return tl.exp2((logits - top) * inv_temp)


@triton.jit
def row_max(logits):
    return tl.max(logits, 1, keep_dims=True)


@triton.jit
def row_min(logits):
    return tl.min(logits, 1, keep_dims=True)


@triton.jit
def row_sum(weights):
    return tl.sum(weights, 1, keep_dims=True)


@triton.jit
def first_where(chosen, vs):
    return tl.min(tl.where(chosen, vs, PAST_THE_END), 1, keep_dims=True)


@triton.jit
def pick(weights, u):
    """Draw a column: the last with weight if rounding falls short, or -1 if none has weight."""
    vs, possible = tl.arange(0, weights.shape[1])[None, :], weights > 0
    first_past = first_where(possible & (tl.cumsum(weights, 1) > u * row_sum(weights)), vs)
    return tl.minimum(first_past, row_max(tl.where(possible, vs, -1)))
