// Find global memory that two blocks both use, or two warps with no barrier between them.
#pragma once
#include "machine.h"

inline void note_touches(Warp &warp, Access access, const u64 *addresses, u32 lanes, int size) {
  u64 start = addresses[__builtin_ctz(lanes)], stop = start;
  if (are_spaced(addresses, lanes, size)) stop += WARP * size, lanes = 0;  // the usual case
  FOR_EACH(lane, lanes) {
    if (addresses[lane] - start > stop - start) {
      warp.block->touches.push_back({start, stop, site_of(warp, access)});
      start = stop = addresses[lane];
    }
    stop = std::max(stop, addresses[lane] + size);
  }
  warp.block->touches.push_back({start, stop, site_of(warp, access)});
}

// Sweep the touches by address. For each kind of access, only the two that reach furthest, by
// different users, can matter. Loads do not conflict with loads, nor atomics with atomics.
template <class User>
void find_conflict(std::vector<Touch> &touches, Event event, Report &conflict, User user) {
  if (conflict.event) return;
  std::sort(touches.begin(), touches.end(), [](auto &a, auto &b) { return a.start < b.start; });
  Touch furthest[3][2] = {};
  for (const Touch &touch : touches) {
    for (Access access : {STORE, ATOMIC, LOAD})
      for (const Touch &other : furthest[access]) {
        bool collide = access == STORE || access != touch.site.access;
        if (collide && other.stop > touch.start && user(other) != user(touch)) {
          conflict = {event, GLOBAL, touch.start, 0, other.site, touch.site};
          if (access == LOAD) std::swap(conflict.site, conflict.other);
          return;
        }
      }
    auto &[first, second] = furthest[touch.site.access];
    Touch &rival = user(touch) == user(first) ? first : second;
    if (touch.stop > rival.stop) rival = touch;
    if (second.stop > first.stop) std::swap(first, second);
  }
}

// Whenever warps synchronise, and when a block ends.
inline void settle_touches(Block &block) {
  Grid &grid = *block.grid;
  find_conflict(block.touches, BETWEEN_WARPS, grid.launch.conflict,
                [](const Touch &touch) { return touch.site.warp; });
  for (const Touch &touch : block.touches) {
    Touch *last = grid.touches.empty() ? nullptr : &grid.touches.back();
    bool continues = last && last->site.block == block.number &&
                     last->site.access == touch.site.access && last->start <= touch.start &&
                     touch.start <= last->stop;
    if (continues) last->stop = std::max(last->stop, touch.stop);
    else if (!grid.launch.conflict.event) grid.touches.push_back(touch);
  }
  block.touches.clear();
}

inline void find_conflict_between_blocks(Grid &grid) {
  find_conflict(grid.touches, BETWEEN_BLOCKS, grid.launch.conflict,
                [](const Touch &touch) { return touch.site.block; });
}

// With `TOGETHER`, a block's stores are undone when it ends, and redone when the launch ends
// or another block waits.
inline void note_store(Grid &grid, char *address, int size) {
  grid.undoable.push_back({address, size, {}, {}});
  std::memcpy(grid.undoable.back().before, address, size);
}

inline void hide_stores(Grid &grid) {
  for (Store &store : grid.undoable) std::memcpy(store.after, store.address, store.size);
  for (auto store = grid.undoable.rbegin(); store != grid.undoable.rend(); store++)
    std::memcpy(store->address, store->before, store->size);
  grid.hidden.insert(grid.hidden.end(), grid.undoable.begin(), grid.undoable.end());
  grid.undoable.clear();
}

inline void reveal_stores(Grid &grid) {
  for (Store &store : grid.hidden) std::memcpy(store.address, store.after, store.size);
  grid.hidden.clear(), grid.undoable.clear();
}
