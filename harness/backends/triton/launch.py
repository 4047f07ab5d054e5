"""What the launch code shares: tile sizes for each vendor, and how tensors are passed."""

from dataclasses import dataclass
from functools import cache

import triton
from torch import Tensor

SMALLEST_DOT = 16  # along any axis


@dataclass(frozen=True)
class Tiles:
    recurrent_rows: int  # of the state, held in one program's registers
    recurrent_warps: int
    chunk: int  # tokens. A power of two, and at least 16 for the matrix units.
    chunk_features: int  # of the keys, that are in registers at a time
    chunk_warps: int
    scan_rows: int
    scan_warps: int
    scan_stages: int
    conv_tokens: int  # in a prefill
    conv_channels: int
    conv_warps: int
    query_rows: int  # of heads and draft tokens, which share a tile of keys
    key_tile: int  # of 16-bit keys. Shared memory holds `attention_stages` of them.
    attention_warps: int
    attention_stages: int
    row_warps: int  # that share a row of logits
    row_stages: int

    def keys(self, cache: Tensor) -> int:
        """Half as many of float32, and of fp8, which is widened in registers."""
        return self.key_tile if cache.itemsize == 2 else self.key_tile // 2


# An AMD wavefront has twice a warp's lanes, so half as many hold the same tile.
_TILES = {
    "cuda": Tiles(32, 4, 32, 64, 4, 64, 4, 2, 16, 256, 4, 16, 64, 8, 2, 16, 3),
    "hip": Tiles(32, 2, 32, 64, 4, 64, 4, 1, 16, 256, 4, 16, 32, 4, 1, 8, 1),
}
# Ascend has few, wide cores, which favour fewer and larger programs.
_ELSEWHERE = Tiles(64, 4, 32, 128, 4, 64, 4, 1, 16, 512, 4, 16, 64, 4, 1, 8, 1)


def tiles() -> Tiles:
    return _TILES.get(triton.runtime.driver.active.get_current_target().backend, _ELSEWHERE)


def on_amd() -> bool:
    return triton.runtime.driver.active.get_current_target().backend == "hip"


def multiprocessors(on: Tensor) -> int:
    return _properties(on.device.index or 0).get("multiprocessor_count", 1)


@cache
def _properties(device: int) -> dict[str, int]:
    return triton.runtime.driver.active.utils.get_device_properties(device)


def with_tiles(*sizes: int, least: int = 1) -> list[int]:
    """Each size, then that of the tile that covers it."""
    return [item for size in sizes for item in (size, max(triton.next_power_of_2(size), least))]


def strided(*tensors: Tensor) -> list[object]:
    """Each tensor, then its strides. The compiler makes a stride of 1 a constant."""
    return [item for tensor in tensors for item in (tensor, tensor.stride())]


def token_major(*activations: Tensor) -> list[Tensor]:
    """Copy only those whose features are not adjacent, since their loads could not coalesce."""
    return [x if x.stride(-1) == 1 else x.contiguous() for x in activations]
