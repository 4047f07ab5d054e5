# mypy: disable-error-code="no-untyped-def"
"""Passes over rows of logits. A program takes one row, or several if the vocabulary is small.

A row is given as a pointer to its start, its stride, and whether it is live.
"""

import triton
import triton.language as tl

from harness.backends.triton.softmax import EMPTY, finite

TILE = 4096  # elements
# Each user of a seed counts from its own offset. Noise that drafter and verifier shared would bias
# the output.
DRAFT, ACCEPT, REPLACE = tl.constexpr(1 << 20), tl.constexpr(2 << 20), tl.constexpr(3 << 20)


def row_tiles(R: int, V: int) -> tuple[int, int]:
    """The rows and the columns of a tile."""
    columns = min(triton.next_power_of_2(V), TILE)
    return min(TILE // columns, triton.next_power_of_2(R)), columns


@triton.jit
def load_tile(rows, stride, live, vs, V, other):
    mask = live[:, None] & (vs < V)[None, :]
    return tl.load(rows[:, None] + vs[None, :] * stride, mask=mask, other=other).to(tl.float32)


@triton.jit
def uniform(seeds, counter):
    return tl.rand(seeds, tl.zeros(seeds.shape, tl.int32) + counter)


@triton.jit
def summarise(rows, stride, live, heat, V, BV: tl.constexpr):
    """The top logit, its column, and the sum of exp((logit − top) / heat)."""
    top, total = tl.full(live.shape, EMPTY, tl.float32), tl.zeros(live.shape, tl.float32)
    best = tl.zeros(live.shape, tl.int32)
    for start in range(0, V, BV):
        logits = load_tile(rows, stride, live, start + tl.arange(0, BV), V, EMPTY)
        tile_top, column = tl.max(logits, 1, return_indices=True)
        best = tl.where(tile_top > top, start + column, best)
        new_top = tl.where(tile_top > top, tile_top, top)
        base = finite(new_top)
        weights = tl.exp((logits - base[:, None]) / heat[:, None])
        top, total = new_top, total * tl.exp((top - base) / heat) + tl.sum(weights, 1)
    return finite(top), best, total


@triton.jit
def pick_in_tile(weights, vs, goal, so_far, token):
    """Walk a running sum up to `goal`. If rounding falls short, the last possible token wins."""
    running = so_far[:, None] + tl.cumsum(weights, 1)
    possible = weights > 0
    first_past = tl.min(tl.where(possible & (running > goal[:, None]), vs[None, :], 1 << 30), 1)
    last = tl.max(tl.where(possible, vs[None, :], -1), 1)
    is_past = first_past < 1 << 30
    token = tl.where(
        is_past, first_past, tl.where((last >= 0) & (goal < float("inf")), last, token)
    )
    # A row that has its token gets a goal that no later tile can pass.
    return tl.where(is_past, float("inf"), goal), so_far + tl.sum(weights, 1), token
