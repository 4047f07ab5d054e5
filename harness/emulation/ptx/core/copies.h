// Asynchronous copies, and the mbarriers that wait for them.
//
// A copy's bytes move at once, but its cells stay `NOT_YET` until the kernel waits for it.
#pragma once
#include "memory.h"

struct AsyncCopy {
  Address target, source;
  s32 size;
  Register source_size;  // The rest is filled with zeros.
  s32 size_is_a_switch;  // or else `source_size` is a predicate, which says to read nothing
};

HANDLER(copy_async, AsyncCopy) {
  char values[WARP * WIDEST] = {};
  Addresses targets = op.target.of(warp), sources = op.source.of(warp);
  u32 whole = 0;
  std::vector<Span> &group = warp.copies.back();
  FOR_EACH(lane, lanes) {
    u32 given = warp.reg(op.source_size)[lane];
    u32 size = op.size_is_a_switch ? !given * op.size : given;
    if (size >= u32(op.size)) whole |= 1u << lane;
    else if (size) {
      Addresses bytes;
      FOR_LANES(byte) bytes[byte] = sources[lane] + byte;
      if (sources[lane] % op.size) stop(warp, MISALIGNED, LOAD, GLOBAL, sources[lane], op.size);
      read(warp, {GLOBAL, bytes, (1u << size) - 1, 1}, values + lane * op.size);
    }
    bool continues = !group.empty() && group.back().address + group.back().size == targets[lane];
    if (continues) group.back().size += op.size;
    else group.emplace_back() = {u32(targets[lane]), u32(op.size)};
  }
  read(warp, {GLOBAL, sources, whole, op.size}, values);
  write(warp, {SHARED, targets, lanes, op.size, ASYNC_COPY}, values);
}

HANDLER(commit_copies, NoOperands) { warp.copies.emplace_back(); }

// Wait until at most `op` committed groups are left. -1 waits for the open group too.
HANDLER(wait_for_copies, s32) {
  while (s32(warp.copies.size()) > op + 1) {
    land(*warp.block, warp.copies.front(), warp.block->time);
    warp.copies.erase(warp.copies.begin());
  }
  if (warp.copies.empty()) warp.copies.emplace_back();
}

inline Mbarrier &mbarrier_at(Warp &warp, u32 address) {
  auto found = warp.block->mbarriers.find(address);
  if (found == warp.block->mbarriers.end())
    stop(warp, UNWRITTEN, ATOMIC, SHARED, address - SHARED_START);
  return found->second;
}

inline void complete_if_due(Warp &warp, Mbarrier &barrier) {
  advance_time(*warp.block);
  if (barrier.pending > 0 || barrier.bytes) return;
  barrier.phase++, barrier.pending = barrier.expected, barrier.released = barrier.arrivals;
  barrier.landed.insert(barrier.landed.end(), barrier.landing.begin(), barrier.landing.end());
  barrier.landing.clear();
}

// Nobody will wait for its copies any more, so they must not stay in flight.
inline void abandon(Block &block, const Mbarrier &barrier, Time time) {
  land(block, barrier.landing, time);
  land(block, barrier.landed, time);
}

inline void require_shared(Warp &warp, Access access, u32 address, u64 size, u32 alignment) {
  u32 available = launch_of(warp).shared_bytes, offset = address - SHARED_START;
  if (address % alignment) stop(warp, MISALIGNED, access, SHARED, address, alignment);
  if (offset + size > available)
    stop(warp, OUTSIDE, access, SHARED, offset < available ? s32(available) : s32(offset),
         available);
}

struct MbarrierUse {
  Address address;
  Register count, bytes, result;
  s32 by_parity;
};

HANDLER(mbarrier_init, MbarrierUse) {
  Addresses addresses = op.address.of(warp);
  FOR_EACH(lane, lanes) {
    s32 count = warp.reg(op.count)[lane];
    require_shared(warp, STORE, addresses[lane], 8, 8);
    Mbarrier &barrier = warp.block->mbarriers[addresses[lane]];
    abandon(*warp.block, barrier, warp.block->start);
    barrier = {count, count};
  }
}

// Expect some more bytes, and arrive some number of times. Either number may be 0.
HANDLER(mbarrier_arrive, MbarrierUse) {
  Addresses addresses = op.address.of(warp);
  FOR_EACH(lane, lanes) {
    Mbarrier &barrier = mbarrier_at(warp, addresses[lane]);
    barrier.bytes += warp.reg(op.bytes)[lane], barrier.pending -= warp.reg(op.count)[lane];
    warp.reg<u64>(op.result)[lane] = barrier.phase;
    release(warp, barrier.arrivals);
    complete_if_due(warp, barrier);
  }
}

// It arrives when this warp's cp.async copies are done, which here is at once.
HANDLER(mbarrier_arrive_after_copies, MbarrierUse) {
  for (auto &group : warp.copies) land(*warp.block, group, warp.block->time);
  mbarrier_arrive_body(warp, op, lanes);
}

HANDLER(mbarrier_test, MbarrierUse) {
  Addresses addresses = op.address.of(warp);
  FOR_EACH(lane, lanes) {
    Mbarrier &barrier = mbarrier_at(warp, addresses[lane]);
    u64 phase = op.by_parity ? warp.reg(op.count)[lane] : warp.reg<u64>(op.count)[lane];
    if ((warp.reg(op.result)[lane] = (barrier.phase ^ phase) & 1)) {
      acquire(warp, barrier.released);
      land(*warp.block, barrier.landed, warp.block->start);
      barrier.landed.clear();
    } else if (!warp.poll) {
      warp.poll = Warp::ON_MBARRIER;
    }
  }
}

// Rows of 128 bytes have their 16-byte chunks permuted, within spans of `width` bytes.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 3 & (width - 16)); }

// Move adjacent bytes, 16 at a time, between a buffer and the kernel's memory.
inline void move_chunks(Warp &warp, Access access, Space space, u64 address, char *bytes, u32 size,
                        Manner manner = BY_UNIT, u32 swizzle = 16) {
  if (size % 16) stop(warp, MISALIGNED, access, space, address + size, 16);
  for (u32 done = 0; done < size; done += 16 * WARP) {
    Addresses chunks;
    FOR_LANES(n) chunks[n] = address + done + 16 * n;
    if (swizzle > 16) FOR_LANES(n) chunks[n] = swizzled(chunks[n], swizzle);
    Request request = {space, chunks, first_lanes((size - done) / 16), 16, manner};
    access == LOAD ? read(warp, request, bytes + done) : write(warp, request, bytes + done);
  }
}

inline void deliver(Warp &warp, u32 target, std::vector<char> &bytes, u32 mbarrier, u32 swizzle) {
  move_chunks(warp, STORE, SHARED, target, bytes.data(), bytes.size(), BULK_COPY, swizzle);
  Mbarrier &barrier = mbarrier_at(warp, mbarrier);
  barrier.landing.push_back({target, u32(bytes.size())});
  barrier.bytes -= bytes.size();
  complete_if_due(warp, barrier);
}

struct BulkCopy {
  Address target, source, mbarrier;
  Register size;
  s32 is_for_the_warp;  // Its lanes make one copy together, and not one each.
};

HANDLER(copy_bulk, BulkCopy) {
  Addresses targets = op.target.of(warp), sources = op.source.of(warp);
  FOR_EACH(lane, op.is_for_the_warp ? lanes & -lanes : lanes) {
    u32 size = warp.reg(op.size)[lane];
    if (op.target.space == SHARED) require_shared(warp, STORE, targets[lane], size, 16);
    else require_shared(warp, LOAD, sources[lane], size, 16);
    std::vector<char> bytes(size);
    move_chunks(warp, LOAD, op.source.space, sources[lane], bytes.data(), size);
    if (op.target.space == SHARED)
      deliver(warp, targets[lane], bytes, op.mbarrier.of(warp)[lane], 16);
    else
      move_chunks(warp, STORE, GLOBAL, targets[lane], bytes.data(), size);
  }
}
