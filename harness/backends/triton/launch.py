"""What the launch code shares: tile sizes for each vendor, and how tensors are passed."""

from dataclasses import dataclass

import triton
from torch import Tensor


@dataclass(frozen=True)
class Tiles:
    recurrent_rows: int  # of the state, held in one program's registers
    recurrent_warps: int
    chunk: int  # tokens. A power of two, and at least 16 for the matrix units.
    chunk_warps: int
    scan_rows: int
    scan_warps: int
    conv_channels: int
    conv_warps: int


# An AMD wavefront has twice a warp's lanes, so half as many hold the same tile.
_TILES = {
    "cuda": Tiles(32, 4, 32, 8, 32, 4, 256, 8),
    "hip": Tiles(32, 2, 32, 4, 32, 4, 256, 4),
}
# Ascend has few, wide cores, which favour fewer and larger programs.
_ELSEWHERE = Tiles(64, 4, 32, 4, 64, 4, 512, 4)


def tiles() -> Tiles:
    return _TILES.get(triton.runtime.driver.active.get_current_target().backend, _ELSEWHERE)


def strided(*tensors: Tensor) -> list[object]:
    """Each tensor, then its strides. The compiler makes a stride of 1 a constant."""
    return [item for tensor in tensors for item in (tensor, tensor.stride())]


def token_major(*activations: Tensor) -> list[Tensor]:
    """Copy only those whose features are not adjacent, since their loads could not coalesce."""
    return [x if x.stride(-1) == 1 else x.contiguous() for x in activations]
