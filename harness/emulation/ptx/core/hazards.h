// Find races in shared memory, and reads of what nothing has written yet.
//
// Two accesses race if different warps make them, one changes the bytes, and nothing has ordered
// them. Wherever a cell cannot remember enough, it forgets in the kernel's favour.
#pragma once
#include "conflicts.h"

// Publish this warp's accesses, and all that it has seen, to whoever later acquires the clock.
inline void release(Warp &warp, Clock &clock) {
  warp.seen[warp.index] = warp.block->time;
  join(clock, warp.seen);
}

inline void acquire(Warp &warp, const Clock &clock) {
  join(warp.seen, clock);
  warp.ordered = warp.block->time - 1;
  FOR_EACH(other, warp.block->live_warps & ~warp.bit())
    warp.ordered = std::min(warp.ordered, warp.seen[other]);
}

inline void advance_time(Block &block) {
  block.time++;
  if (!block.touches.empty()) settle_touches(block);
}

// Those of `warps` whose accesses at `time` may still be to come.
inline u32 unordered(const Warp &warp, u32 warps, Time time) {
  u32 found = 0;
  if (time > warp.ordered)
    FOR_EACH(other, warps & ~warp.bit()) found |= u32(warp.seen[other] < time) << other;
  return found;
}

[[noreturn]] inline void stop_at_race(const Warp &warp, Event event, Access access, u32 address,
                                      u32 others, s32 instruction, Access other_access) {
  Site other = {instruction, __builtin_ctz(others), warp.block->number, other_access};
  throw Report{event, SHARED, address - SHARED_START, 0, site_of(warp, access), other};
}

inline void require_write_is_over(const Warp &warp, const Cell &cell, Access access, u32 address) {
  if (cell.written == NOT_YET && (access != STORE || cell.writers != warp.bit()))
    stop_at_race(warp, IN_FLIGHT, access, address, cell.writers, cell.write_instruction, STORE);
  u32 pending = unordered(warp, cell.writers, cell.written);
  // Several plain writers all wrote the same bytes, so any one of them will do.
  if (cell.is_atomic ? pending && access != ATOMIC : pending == cell.writers)
    stop_at_race(warp, SHARED_RACE, access, address, pending, cell.write_instruction,
                 cell.is_atomic ? ATOMIC : STORE);
}

inline void note_unwritten(const Warp &warp, Access access, u32 address) {
  Report &report = launch_of(warp).unwritten;
  if (!report.event)
    report = {UNWRITTEN, SHARED, address - SHARED_START, 0, site_of(warp, access), {}};
}

inline void check_read(const Warp &warp, Cell &cell, u32 address) {
  const Block &block = *warp.block;
  if (cell.written < block.start) note_unwritten(warp, LOAD, address);
  else if (cell.written > warp.ordered) require_write_is_over(warp, cell, LOAD, address);
  if (cell.read != block.time) cell.read = block.time, cell.readers = 0, cell.read_instruction = warp.pc;
  cell.readers |= warp.bit();
}

// A flag that is read as volatile, or by an atomic, orders what its writers did before.
inline void acquire_from_writers(Warp &warp, const Cell &cell) {
  if (cell.written < warp.block->start || cell.written == NOT_YET) return;
  FOR_EACH(writer, cell.writers & ~warp.bit()) {
    acquire(warp, warp.block->warps[writer].seen);
    warp.seen[writer] = std::max(warp.seen[writer], cell.written);
  }
}

inline void check_write(const Warp &warp, Cell &cell, u32 address, Access access, bool changes,
                        Time stamp) {
  bool is_written = cell.written >= warp.block->start;
  if (is_written && !changes) {
    if (cell.written > warp.ordered && !cell.is_atomic) cell.writers |= warp.bit();
    return;
  }
  if (!is_written && access == ATOMIC) note_unwritten(warp, ATOMIC, address);
  if (is_written && cell.written > warp.ordered) require_write_is_over(warp, cell, access, address);
  if (u32 readers = unordered(warp, cell.readers, cell.read))
    stop_at_race(warp, SHARED_RACE, access, address, readers, cell.read_instruction, LOAD);
  bool accumulates = access == ATOMIC && cell.is_atomic && cell.written == stamp;
  cell.writers = warp.bit() | (accumulates ? cell.writers : 0);
  cell.written = stamp, cell.write_instruction = warp.pc, cell.is_atomic = access == ATOMIC;
}

inline Cell *cell_at(Block &block, u32 address) {
  return &block.cells[(address - SHARED_START) >> __builtin_ctz(block.grid->launch.granule)];
}

// The asynchronous copies into these spans count as written at `time`.
inline void land(Block &block, const std::vector<Span> &spans, Time time) {
  for (auto [address, size] : spans)
    for (Cell *cell = cell_at(block, address); cell <= cell_at(block, address + size - 1); cell++)
      if (cell->written == NOT_YET) cell->written = time;
}
