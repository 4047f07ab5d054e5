// Tell a kernel that will wait for ever from one that is only slow: its state comes round again.
#pragma once
#include <string_view>

#include "machine.h"

// Brent's method, which remembers one state at a time.
struct Cycle {
  u64 remembered = 0, count = 0;

  bool is_closed_by(u64 state) {
    if (count && state == remembered) return true;
    if (__builtin_popcountll(++count) == 1) remembered = state;
    return false;
  }
};

inline void mix(u64 &hash, u64 value) { hash = (hash ^ hash >> 29 ^ value) * 0x9e3779b97f4a7c15; }

template <class T> void mix(u64 &hash, const std::vector<T> &items) {
  mix(hash, std::hash<std::string_view>()({(const char *)items.data(), items.size() * sizeof(T)}));
}

// Of all that decides what a block does next, apart from global memory.
inline u64 fingerprint(const Block &block) {
  u64 hash = block.number;
  for (auto *memory : {&block.registers, &block.local, &block.shared}) mix(hash, *memory);
  for (const Warp &warp : block.warps) mix(hash, warp.groups);
  for (auto &[address, barrier] : block.mbarriers)
    for (s32 field : {s32(barrier.phase), barrier.pending, barrier.bytes}) mix(hash, field);
  return hash;
}

// Global memory is as it was if nothing has been stored.
inline u64 fingerprint(const Grid &grid, const std::vector<std::unique_ptr<Block>> &blocks) {
  u64 hash = -grid.unchanged_by_atomics;
  for (const Region *region : grid.regions) hash += region->stored;
  for (auto &block : blocks) mix(hash, fingerprint(*block));
  return hash;
}

// Lanes at two different shuffles may be each other's partners, which is legal but not emulated.
[[noreturn]] inline void stop_stuck(Block &block) {
  Warp *stuck = nullptr;
  for (Warp &warp : block.warps) {
    int converging = 0;
    for (Group &group : warp.groups)
      if (!stuck || group.state != Group::AT_BARRIER) {
        stuck = &warp, converging += group.state == Group::CONVERGING;
        warp.pc = group.pc - (group.state == Group::AT_BARRIER);
      }
    if (converging > 1) stop(warp, LACKING);
  }
  stop(*stuck, STUCK);
}
