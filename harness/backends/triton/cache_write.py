"""Write MLA cache entries, alone or fused with RoPE and the decode query."""

import triton
import triton.language as tl
from torch import Tensor

from harness.backends.triton.launch import dense_features, with_strides, with_tile_sizes
from harness.backends.triton.paged import entries_at, fp8_limit, store_scaled
from harness.backends.triton.rope import load_rotated

HEADS = 16  # per program of `rope_cache_kernel`, which takes one token


def mla_cache_write(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None
) -> None:
    (T, L), R = latent.shape, k_rope.shape[1]
    if T == 0:
        return
    tensors = with_strides(*dense_features(latent, k_rope), cache, slots)
    constants = cache.shape[1], fp8_limit(cache), *with_tile_sizes(L, R)
    write_kernel[(T,)](*tensors, scale, *constants, num_warps=1)  # so that a slot is loaded once


def mla_rope_cache(
    q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, positions: Tensor,
    cos_sin: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None, out: Tensor,
    *, interleaved: bool,
) -> None:  # fmt: skip
    (T, H, L), R = q_latent.shape, k_rope.shape[1]
    if T == 0:
        return
    activations = dense_features(q_latent, q_rope, latent, k_rope)
    tensors = with_strides(*activations, positions, cos_sin, cache, slots, out)
    constants = H, cache.shape[1], fp8_limit(cache), *with_tile_sizes(L, R), HEADS, interleaved
    rope_cache_kernel[(T, triton.cdiv(H, HEADS))](*tensors, scale, len(cos_sin), *constants)


@triton.jit
def write_kernel(
    latent, latent_s, k_rope, k_rope_s, cache, cache_s, slots, slots_s, scale,
    P: tl.constexpr, LIMIT: tl.constexpr, L: tl.constexpr, BL: tl.constexpr,
    R: tl.constexpr, BR: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row * slots_s[0])
    entries = entries_at(cache, cache_s, slot, P)
    ls, rs = tl.arange(0, BL), tl.arange(0, BR)
    in_l, in_r = (slot >= 0) & (ls < L), (slot >= 0) & (rs < R)
    first = tl.load(latent + row * latent_s[0] + ls, mask=in_l, other=0.0)
    second = tl.load(k_rope + row * k_rope_s[0] + rs, mask=in_r, other=0.0)
    store_scaled(entries + ls * cache_s[2], first, scale, in_l, LIMIT)
    store_scaled(entries + (L + rs) * cache_s[2], second, scale, in_r, LIMIT)


@triton.jit
def rope_cache_kernel(
    q_latent, q_latent_s, q_rope, q_rope_s, latent, latent_s, k_rope, k_rope_s,
    positions, positions_s, cos_sin, cos_sin_s, cache, cache_s, slots, slots_s, out, out_s, scale,
    angle_rows, H: tl.constexpr, P: tl.constexpr, LIMIT: tl.constexpr, L: tl.constexpr,
    BL: tl.constexpr, R: tl.constexpr, BR: tl.constexpr, BH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    hs = (tl.program_id(1).to(tl.int64) * BH + tl.arange(0, BH))[:, None]
    ls, rs = tl.arange(0, BL)[None, :], tl.arange(0, BR)[None, :]
    in_h, in_l, in_r = hs < H, ls < L, rs < R
    position = tl.load(positions + row * positions_s[0])  # A padding row's may be out of range.
    angles = cos_sin + tl.minimum(tl.maximum(position, 0), angle_rows - 1) * cos_sin_s[0]

    out += row * out_s[0] + hs * out_s[1]
    q_latent += row * q_latent_s[0] + hs * q_latent_s[1]
    tl.store(out + ls * out_s[2], tl.load(q_latent + ls, mask=in_h & in_l, other=0.0), in_h & in_l)
    q_rope += row * q_rope_s[0] + hs * q_rope_s[1]
    query = load_rotated(q_rope, angles + 0 * hs, cos_sin_s[1], in_h, R, BR, INTERLEAVED)
    tl.store(out + (L + rs) * out_s[2], query, mask=in_h & in_r)

    slot = tl.load(slots + row * slots_s[0])
    if slot >= 0 and tl.program_id(1) == 0:
        entry = entries_at(cache, cache_s, slot, P)
        first = tl.load(latent + row * latent_s[0] + ls, mask=in_l, other=0.0)
        key_row = k_rope + row * k_rope_s[0]
        key = load_rotated(key_row, angles, cos_sin_s[1], in_r, R, BR, INTERLEAVED)
        store_scaled(entry + ls * cache_s[2], first, scale, in_l, LIMIT)
        store_scaled(entry + (L + rs) * cache_s[2], key, scale, in_r, LIMIT)
