// The tensor memory accelerator, in tiled mode: copy a box between a tensor and shared memory.
#pragma once
#include "copies.h"

// A chip's own layout is opaque. tensor_maps.py has this one. Axes go from the innermost out.
struct alignas(16) TensorMap {
  u64 global_address, global_stride[4];
  u32 global_dim[5];
  u16 box_dim[5];
  u8 element_stride[5], rank, elemtype, interleave_layout, swizzle_mode, fill_mode;

  int itemsize() const { return (int[]){1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4}[elemtype]; }
  bool rounds_to_tf32() const { return elemtype > 10; }
  u32 swizzle() const { return 16 << swizzle_mode; }

  bool is_emulated() const {
    bool is_dense = std::count(element_stride, element_stride + rank + 1, 1) == rank + 1;
    bool is_small = *std::max_element(box_dim, box_dim + rank + 1) <= 256;
    return is_small && elemtype <= 12 && !interleave_layout && is_dense && swizzle_mode <= 3 &&
           (!swizzle_mode || box_dim[0] * itemsize() == s32(swizzle()));
  }
};

struct BoxCopy {
  Address shared, map, mbarrier;
  s32 is_load, rank;
  Register corner[5];
};

// Move the box's elements that are inside the tensor.
inline void move_box(Warp &warp, const TensorMap &map, const s32 *corner, Access access,
                     std::vector<char> &box) {
  int size = map.itemsize(), count = box.size() / size;
  for (int first = 0; first < count; first += WARP) {
    Addresses addresses = {};
    u32 inside = 0;
    for (int n = 0; n < std::min(WARP, count - first); n++) {
      bool is_inside = true;
      addresses[n] = map.global_address;
      for (int axis = 0, rest = first + n; axis <= map.rank; rest /= map.box_dim[axis++]) {
        s64 index = s64(corner[axis]) + rest % map.box_dim[axis];
        is_inside &= index >= 0 && index < map.global_dim[axis];
        addresses[n] += index * (axis ? map.global_stride[axis - 1] : size);
      }
      inside |= u32(is_inside) << n;
    }
    Request request = {GLOBAL, addresses, inside, size};
    char *bytes = &box[first * size];
    access == LOAD ? read(warp, request, bytes) : write(warp, request, bytes);
  }
}

HANDLER(copy_box, BoxCopy) {
  FOR_EACH(lane, lanes) {
    TensorMap map;
    move_chunks(warp, LOAD, GENERIC, op.map.of(warp)[lane], (char *)&map, sizeof map);
    if (map.rank + 1 != op.rank || !map.is_emulated()) stop(warp, LACKING);
    s32 corner[5];
    s64 size = map.itemsize();
    u32 shared = op.shared.of(warp)[lane];
    u64 row_starts = map.global_address | s64(warp.reg<s32>(op.corner[0])[lane]) * size;
    for (int axis = 0; axis < op.rank; axis++) {
      corner[axis] = warp.reg<s32>(op.corner[axis])[lane], size *= map.box_dim[axis];
      row_starts |= axis ? map.global_stride[axis - 1] : 0;
    }
    Access access = op.is_load ? LOAD : STORE;
    if (row_starts % 16)
      stop(warp, MISALIGNED, access, GLOBAL, map.global_address | row_starts % 16, 16);
    require_shared(warp, op.is_load ? STORE : LOAD, shared, size, 128);
    std::vector<char> box(size, map.fill_mode ? 0xff : 0);
    if (!op.is_load)
      move_chunks(warp, LOAD, SHARED, shared, box.data(), size, BY_UNIT, map.swizzle());
    move_box(warp, map, corner, access, box);
    if (!op.is_load) continue;
    for (f32 *x = (f32 *)box.data(); map.rounds_to_tf32() && x < (f32 *)(box.data() + size); x++)
      *x = widen(narrow(*x, TF32, RN, false), TF32);
    deliver(warp, shared, box, op.mbarrier.of(warp)[lane], map.swizzle());
  }
}
