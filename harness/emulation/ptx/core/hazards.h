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

[[noreturn]] inline void stop_at_race(const Warp &warp, Event event, Access access, u32 cell,
                                      u32 others, s32 instruction, Access other_access) {
  Site other = {instruction, __builtin_ctz(others), warp.block->number, other_access};
  throw Report{event, SHARED, cell * launch_of(warp).granule, 0, site_of(warp, access), other};
}

inline u32 cell_at(const Block &block, u32 address) {
  return (address - SHARED_START) >> __builtin_ctz(block.grid->launch.granule);
}

inline void require_write_is_over(const Warp &warp, u32 cell, Access access) {
  const Cells &cells = warp.block->cells;
  u32 writers = cells.writers[cell];
  u32 instruction = cells.write_instruction[cell] & ~Cells::BY_ATOMIC;
  bool was_atomic = cells.write_instruction[cell] & Cells::BY_ATOMIC;
  if (cells.written[cell] == NOT_YET && (access != STORE || writers != warp.bit()))
    stop_at_race(warp, IN_FLIGHT, access, cell, writers, instruction, STORE);
  u32 pending = unordered(warp, writers, cells.written[cell]);
  // Several plain writers all wrote the same bytes, so any one of them will do.
  if (was_atomic ? pending && access != ATOMIC : pending == writers)
    stop_at_race(warp, SHARED_RACE, access, cell, pending, instruction,
                 was_atomic ? ATOMIC : STORE);
}

inline bool is_written(const Block &block, u32 cell) {
  return block.cells.written[cell] >= block.start;
}

inline void note_unwritten(const Warp &warp, Access access, u32 cell) {
  Launch &launch = launch_of(warp);
  if (!launch.undefined.event)
    launch.undefined = {UNWRITTEN, SHARED, cell * launch.granule, 0, site_of(warp, access), {}};
}

// Each lane reads COUNT cells, from its address on.
template <int COUNT> void check_reads(const Warp &warp, const u64 *addresses, u32 lanes) {
  Block &block = *warp.block;
  const Time start = block.start, ordered = warp.ordered, now = block.time;
  const u32 bit = warp.bit(), pc = warp.pc, shift = __builtin_ctz(launch_of(warp).granule);
  u32 *__restrict written = block.cells.written.data(), *__restrict read = block.cells.read.data();
  u32 *__restrict readers = block.cells.readers.data();
  u32 *__restrict instructions = block.cells.read_instruction.data();
  FOR_EACH(lane, lanes) {
    size_t first = u32(addresses[lane] - SHARED_START) >> shift;
    u32 is_doubtful = false;
    VECTORISE for (size_t n = 0; n < COUNT; n++) {
      u32 same_time = -(read[first + n] == now);
      is_doubtful |= written[first + n] - start > ordered - start;
      readers[first + n] = (readers[first + n] & same_time) | bit;
      instructions[first + n] = (instructions[first + n] & same_time) | (pc & ~same_time);
      read[first + n] = now;
    }
    for (u32 cell = first; is_doubtful && cell < first + COUNT; cell++)
      if (written[cell] < start) note_unwritten(warp, LOAD, cell);
      else if (written[cell] > ordered) require_write_is_over(warp, cell, LOAD);
  }
}

inline void check_write(const Warp &warp, u32 cell, Access access, bool changes, Time stamp) {
  Cells &cells = warp.block->cells;
  bool is_recent = cells.written[cell] > warp.ordered;
  bool was_atomic = cells.write_instruction[cell] & Cells::BY_ATOMIC;
  if (is_written(*warp.block, cell) && !changes) {
    if (is_recent && !was_atomic) cells.writers[cell] |= warp.bit();
    return;
  }
  if (is_recent) require_write_is_over(warp, cell, access);
  if (u32 readers = unordered(warp, cells.readers[cell], cells.read[cell]))
    stop_at_race(warp, SHARED_RACE, access, cell, readers, cells.read_instruction[cell], LOAD);
  bool accumulates = access == ATOMIC && was_atomic && cells.written[cell] == stamp;
  cells.writers[cell] = warp.bit() | (accumulates ? cells.writers[cell] : 0);
  cells.written[cell] = stamp;
  cells.write_instruction[cell] = warp.pc | (access == ATOMIC ? Cells::BY_ATOMIC : 0);
}

// Each lane has written COUNT cells. `changes` are the lanes that made any byte different.
template <int COUNT>
void check_writes(const Warp &warp, const u64 *addresses, u32 lanes, u32 changes, Access access,
                  Time stamp) {
  Cells &cells = warp.block->cells;
  const u32 ordered = warp.ordered, bit = warp.bit(), pc = warp.pc;
  const u32 granule = launch_of(warp).granule;
  u32 *__restrict written = cells.written.data(), *__restrict read = cells.read.data();
  u32 *__restrict writers = cells.writers.data();
  u32 *__restrict instructions = cells.write_instruction.data();
  FOR_EACH(lane, lanes) {
    size_t first = u32(addresses[lane] - SHARED_START) >> __builtin_ctz(granule);
    u32 is_doubtful = access == ATOMIC || !(changes >> lane & 1);
    VECTORISE for (size_t n = 0; n < COUNT; n++)
      is_doubtful |= MAX(written[first + n], read[first + n]) > ordered;
    if (is_doubtful)
      for (u32 n = 0; n < COUNT; n++)
        check_write(warp, first + n, access, changes >> lane & 1, stamp);
    else
      VECTORISE for (size_t n = 0; n < COUNT; n++)
        written[first + n] = stamp, writers[first + n] = bit, instructions[first + n] = pc;
  }
}

// A flag that is read as volatile, or by an atomic, orders what its writers did before.
inline void acquire_from_writers(Warp &warp, u32 address) {
  Block &block = *warp.block;
  Time written = block.cells.written[cell_at(block, address)];
  if (written < block.start || written == NOT_YET) return;
  FOR_EACH(writer, block.cells.writers[cell_at(block, address)] & ~warp.bit()) {
    acquire(warp, block.warps[writer].seen);
    warp.seen[writer] = std::max(warp.seen[writer], written);
  }
}

// The asynchronous copies into these spans count as written at `time`.
inline void land(Block &block, const std::vector<Span> &spans, Time time) {
  for (auto [address, size] : spans) {
    Time *written = block.cells.written.data();
    size_t end = cell_at(block, address + size);
    for (size_t cell = cell_at(block, address); cell < end; cell++)
      written[cell] = written[cell] == NOT_YET ? time : written[cell];
  }
}
