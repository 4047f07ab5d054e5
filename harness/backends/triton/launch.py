"""Helpers for launching kernels: each vendor's tile sizes, and how tensors are passed."""

from dataclasses import dataclass, replace
from functools import cache

import triton
from torch import Tensor

from harness.core.errors import Unsupported
from harness.runtime.backend import Backend

MIN_DOT = 16  # the smallest size that tl.dot takes along any axis


@dataclass(frozen=True)
class Tile:
    """The block that one program works on at a time. Sizes are powers of two."""

    rows: int
    columns: int = 0  # 0 if a program takes all columns
    warps: int = 4
    stages: int = 1  # pipeline depth: a loop's loads that are in flight, in shared memory

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class Tiles:
    recurrent: Tile  # rows of the state
    one_token: Tile  # replaces it with no drafts, when no loop over tokens needs to be short
    chunk: Tile  # tokens (at least 16, for the matrix units) × key features
    scan: Tile  # rows of the state
    conv: Tile  # tokens × channels. A decode program takes all of a sequence's tokens.
    conv_prefill: Tile
    attention: Tile  # (heads · draft tokens) × keys, for a 16-bit cache
    wide_decode: Tile | None  # replaces `attention` if the rows fill over half of it
    wide_sparse: Tile | None
    correct: Tile  # requests × logits
    draw: Tile  # If a row of logits is shorter than the tile, a program takes several rows.
    reject: Tile
    filter: Tile
    project: Tile  # tokens (at least 16, for the matrix units) × features
    mix: Tile  # tokens × features. If a row is shorter, a program takes several.
    route: Tile  # the same for tokens × experts

    def for_attention(self, wide: Tile | None, rows: int, cache: Tensor) -> Tile:
        if cache.itemsize != 2:  # float32 takes twice the room, and fp8 is widened in registers.
            return replace(self.attention, columns=self.attention.columns // 2)
        return wide if wide and 2 * rows > wide.rows else self.attention


_SM_90 = Tiles(
    recurrent=Tile(32),
    one_token=Tile(64, warps=2),
    chunk=Tile(32, 32),
    scan=Tile(64, stages=2),
    conv=Tile(0, 128, warps=2),
    conv_prefill=Tile(32, 128),
    attention=Tile(16, 32, stages=3),
    wide_decode=Tile(64, 32, warps=8, stages=3),
    wide_sparse=Tile(64, 32, warps=8, stages=3),
    correct=Tile(64, 128, stages=3),
    draw=Tile(1, 8192, warps=8),
    reject=Tile(1, 8192, warps=16, stages=3),
    filter=Tile(1, 1024, warps=8, stages=4),
    project=Tile(16, 128, stages=3),
    mix=Tile(1, 1024),
    route=Tile(1, 256, warps=1),
)
_NVIDIA = replace(_SM_90, wide_decode=None, wide_sparse=None)
# A wavefront has twice a warp's lanes, and gfx942 has little shared memory for stages.
_AMD = Tiles(
    recurrent=Tile(32, warps=2),
    one_token=Tile(32, warps=2),
    chunk=Tile(32, 64),
    scan=Tile(64),
    conv=Tile(0, 256),
    conv_prefill=Tile(16, 256),
    attention=Tile(16, 32),
    wide_decode=None,
    wide_sparse=None,
    correct=Tile(64, 128),
    draw=Tile(1, 8192, warps=8),
    reject=Tile(1, 8192, warps=8),
    filter=Tile(1, 2048, warps=8),
    project=Tile(16, 256),
    mix=Tile(1, 2048),
    route=Tile(1, 512, warps=1),
)
# Ascend has few, wide cores, which favour fewer and larger programs.
_OTHER = replace(
    _AMD,
    recurrent=Tile(64),
    one_token=Tile(64),
    chunk=Tile(32, 128),
    conv=Tile(0, 512),
    attention=Tile(16, 64),
)
_TILES = {90: _SM_90, "cuda": _NVIDIA, "hip": _AMD}


def tiles() -> Tiles:
    target = triton.runtime.driver.active.get_current_target()
    return _TILES.get(target.arch) or _TILES.get(target.backend, _OTHER)


def on_amd() -> bool:
    return triton.runtime.driver.active.get_current_target().backend == "hip"


def multiprocessors(on: Tensor) -> int:
    return _properties(on.device.index or 0).get("multiprocessor_count", 1)


@cache
def _properties(device: int) -> dict[str, int]:
    return triton.runtime.driver.active.utils.get_device_properties(device)


def with_tile_sizes(*sizes: int, least: int = 1) -> list[int]:
    """Each size, followed by the power of two that covers it."""
    return [item for size in sizes for item in (size, max(triton.next_power_of_2(size), least))]


def with_strides(*tensors: Tensor) -> list[object]:
    """Each tensor, followed by its strides. Triton specialises a stride of 1 to a constant."""
    return [item for tensor in tensors for item in (tensor, tensor.stride())]


def decline_if_too_old(backend: Backend) -> None:
    """Strides are passed as tuples, which Ascend's Triton 3.2 does not take."""

    def decline(*args: object, **kwargs: object) -> None:
        raise Unsupported(
            f"Triton {triton.__version__} takes no tuple arguments, which these kernels need"
        )

    if not hasattr(triton.language, "tuple"):
        for op, implementation in backend.implementations.items():
            backend.implementations[op] = replace(implementation, target=decline)


def dense_features(*activations: Tensor) -> list[Tensor]:
    """Copy each activation whose features are non-contiguous, since loads could not coalesce."""
    return [x if x.stride(-1) == 1 else x.contiguous() for x in activations]
