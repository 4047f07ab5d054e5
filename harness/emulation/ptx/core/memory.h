// Every access of every instruction goes through `read`, `write` or `update`, and is checked.
#pragma once
#include "costs.h"
#include "hazards.h"

using Addresses = std::array<u64, WARP>;
constexpr int WIDEST = 16;  // bytes of one lane's access

enum Manner : s32 {
  PLAIN,
  ORDERED,     // volatile, relaxed, acquire or release: it may be a flag that another warp waits on
  BY_UNIT,     // by a matrix unit or a copy engine, and so free of bank conflicts
  ASYNC_COPY,  // a write to shared memory that has not happened until it is waited for
  BULK_COPY,   // both of those
};

struct Request {
  Space space;
  const Addresses &addresses;
  u32 lanes;
  int size;
  Manner manner = PLAIN;
};

struct Run { u64 start, stop; };

// The adjacent bytes of a tensor around an address. They are none if it is outside the tensor.
inline Run run_around(const Region &region, u64 address) {
  u64 offset = address - region.start;
  for (int axis = 0; axis < region.axis_count; axis++) {
    u64 stride = region.axes[2 * axis], size = region.axes[2 * axis + 1];
    if (offset / stride >= size) return {};
    offset %= stride;
  }
  return offset < region.run ? Run{address - offset, address - offset + region.run} : Run{};
}

// Decide whether an access to global memory may happen, and return the bytes that equally may.
// Whatever is not plainly inside its tensor is for the memory checker to judge.
inline Run admit(Warp &warp, Access access, u64 address, int size) {
  Grid &grid = *warp.block->grid;
  Region *&region = grid.latest[warp.pc];
  s32 origin = grid.launch.origins[warp.pc];
  Run run;
  auto admits = [&](Region *candidate) {
    region = candidate, run = run_around(*region, address);
    return address + size <= run.stop && run.stop && (access == LOAD || region->is_writable);
  };
  if (origin != NONE) {
    if (admits(grid.regions[origin])) return run;
  } else {
    if (region && admits(region)) return run;
    for (Region *candidate : grid.regions)
      if (admits(candidate)) return run;
  }
  Region *&tolerated = grid.tolerated[warp.pc];
  if (!tolerated || address < tolerated->allocation_start ||
      address > tolerated->allocation_stop - size) {
    Site site = site_of(warp, access);
    Region *expected = origin == NONE ? nullptr : grid.regions[origin];
    region = grid.launch.judge(&site, expected, address, size);
    if (!region) stop(warp, JUDGED);
    if (region->number == s32(grid.regions.size())) grid.regions.push_back(region);
    if (access == LOAD && !admits(region)) tolerated = region;
  } else {
    region = tolerated;
  }
  return {address, address + size};
}

inline u32 lanes_within(const u64 *addresses, u64 first, u64 last_offset) {
  u64 mask = 0;
  for (u64 lane = 0; lane < WARP; lane++)
    mask |= u64(addresses[lane] - first <= last_offset) << lane;
  return mask;
}

// Of adjacent lanes that share an address, keep the last, whose store is the one that stays.
inline u32 without_repeats(const u64 *addresses, u32 lanes) {
  u64 repeats = 0;
  for (u64 lane = 0; lane < WARP - 1; lane++)
    repeats |= u64(addresses[lane] == addresses[lane + 1]) << lane;
  return lanes & ~(repeats & lanes >> 1);
}

// `use(lane, bytes)` does the access itself. The two usual patterns get loops that vectorise.
template <int SIZE, Access ACCESS, class Use>
void for_each_address(u64 base, const u64 *addresses, u32 lanes, Use use) {
  char *first = (char *)(base + addresses[0]);
  if (ACCESS != ATOMIC && are_spaced(addresses, lanes, SIZE)) {
    VECTORISE FOR_LANES(lane) use(lane, first + lane * SIZE);
  } else if (ACCESS == LOAD && are_spaced(addresses, lanes, 0)) {
    char same[SIZE];
    std::memcpy(same, first, SIZE);
    VECTORISE FOR_LANES(lane) use(lane, same);
  } else {
    FOR_ACTIVE(lane, lanes, use(lane, (char *)(base + addresses[lane])));
  }
}

template <int SIZE, Access ACCESS, class Use>
void in_global(Warp &warp, const Request &request, Use use) {
  Grid &grid = *warp.block->grid;
  if (grid.launch.counts_costs)
    grid.launch.sectors += count_sectors(request.addresses.data(), request.lanes);
  if (request.manner == ORDERED && ACCESS == LOAD) warp.poll = Warp::ON_MEMORY;
  if (ACCESS == ATOMIC) grid.undoable.clear();  // It makes its block's earlier stores visible.
  const u64 *addresses = request.addresses.data();
  for (u32 rest = request.lanes; rest;) {
    Run run = admit(warp, ACCESS, addresses[__builtin_ctz(rest)], SIZE);
    Region &region = *grid.latest[warp.pc];
    u32 lanes = rest & lanes_within(addresses, run.start, run.stop - run.start - SIZE);
    rest &= ~lanes;
    (ACCESS == LOAD ? region.loaded : region.stored) += __builtin_popcount(lanes) * SIZE;
    if (region.may_conflict) note_touches(warp, ACCESS, addresses, lanes, SIZE);
    if (region.may_conflict && ACCESS == LOAD) warp.has_loaded = true;
    if (ACCESS == STORE && grid.launch.order == TOGETHER)
      FOR_EACH(lane, lanes) note_store(grid, (char *)addresses[lane], SIZE);
    for_each_address<SIZE, ACCESS>(0, addresses, lanes, use);
  }
}

template <int SIZE, Access ACCESS, class Use>
void in_shared(Warp &warp, const Request &request, Use use) {
  Launch &launch = launch_of(warp);
  const u64 *addresses = request.addresses.data();
  const u32 size = launch.shared_bytes;
  const Manner manner = request.manner;
  if (launch.counts_costs && manner != BY_UNIT && manner != BULK_COPY)
    launch.bank_conflicts += count_bank_conflicts(addresses, request.lanes, SIZE);
  u32 inside = size < SIZE ? 0 : lanes_within(addresses, SHARED_START, size - SIZE);
  FOR_EACH(lane, request.lanes & ~inside)
    stop(warp, OUTSIDE, ACCESS, SHARED, s32(addresses[lane] - SHARED_START), size);
  const u64 base = u64(warp.block->shared.data()) - SHARED_START;
  u32 lanes = ACCESS == ATOMIC ? request.lanes : without_repeats(addresses, request.lanes);
  u32 changes = 0;
  if (ACCESS == LOAD) for_each_address<SIZE, LOAD>(base, addresses, request.lanes, use);
  else FOR_EACH(lane, lanes) {
    char before[SIZE], *bytes = (char *)(base + addresses[lane]);
    std::memcpy(before, bytes, SIZE);
    use(lane, bytes);
    changes |= u32(std::memcmp(before, bytes, SIZE) != 0) << lane;
  }
  if (manner == ORDERED && ACCESS != STORE)
    FOR_EACH(lane, lanes) acquire_from_writers(warp, addresses[lane]);
  if (manner == ORDERED && ACCESS == LOAD) {
    warp.poll = Warp::ON_MEMORY;
    return;
  }
  if (ACCESS == ATOMIC)
    FOR_EACH(lane, lanes)
      if (u32 cell = cell_at(*warp.block, addresses[lane]); !is_written(*warp.block, cell))
        note_unwritten(warp, ATOMIC, cell);
  Time stamp = manner == ASYNC_COPY || manner == BULK_COPY ? NOT_YET : warp.block->time;
  Access as = manner == ORDERED ? ATOMIC : ACCESS;
  with_constant(SIZE >> __builtin_ctz(launch.granule), [&](auto cells) {
    if (ACCESS == LOAD) check_reads<cells>(warp, addresses, lanes);
    else check_writes<cells>(warp, addresses, lanes, changes, as, stamp);
  });
}

template <int SIZE, Access ACCESS, class Use>
void in_private(Warp &warp, const Request &request, Use use) {
  Launch &launch = launch_of(warp);
  u64 size = request.space == LOCAL ? launch.local_bytes : launch.parameter_bytes;
  FOR_EACH(lane, request.lanes) {
    u64 address = request.addresses[lane];
    if (address >= size || address + SIZE > size)
      stop(warp, OUTSIDE, ACCESS, request.space, address, size);
    use(lane, (request.space == LOCAL ? warp.local + lane * size : launch.parameters) + address);
  }
}

template <int SIZE, Access ACCESS, class Use>
void in_space(Warp &warp, const Request &request, Use use) {
  launch_of(warp).accesses++;
  u64 low_bits = 0;
  for (u64 address : request.addresses) low_bits |= address;
  if (low_bits % SIZE)
    FOR_EACH(lane, request.lanes)
      if (u64 address = request.addresses[lane]; address % SIZE)
        stop(warp, MISALIGNED, ACCESS, request.space, address, SIZE);
  if (request.space == GLOBAL) in_global<SIZE, ACCESS>(warp, request, use);
  else if (request.space == SHARED) in_shared<SIZE, ACCESS>(warp, request, use);
  else in_private<SIZE, ACCESS>(warp, request, use);
}

inline Space space_of(u64 generic) {
  return generic >> SPACE_SHIFT < GENERIC ? Space(generic >> SPACE_SHIFT) : GLOBAL;
}

template <int SIZE, Access ACCESS, class Use>
void visit(Warp &warp, const Request &request, Use use) {
  if (request.space != GENERIC) return in_space<SIZE, ACCESS>(warp, request, use);
  Addresses within = {};
  u32 lanes[GENERIC] = {};
  FOR_EACH(lane, request.lanes) {
    Space space = space_of(request.addresses[lane]);
    within[lane] = request.addresses[lane] - (u64(space) << SPACE_SHIFT);
    lanes[space] |= 1u << lane;
  }
  for (Space space : {GLOBAL, SHARED, LOCAL, PARAM})
    if (lanes[space])
      visit<SIZE, ACCESS>(warp, {space, within, lanes[space], SIZE, request.manner}, use);
}

// `values` has `request.size` bytes for each lane.
inline void read(Warp &warp, const Request &request, void *values) {
  with_constant(request.size, [&](auto size) {
    visit<size, LOAD>(warp, request, [=](int lane, char *bytes) {
      std::memcpy((char *)values + lane * size, bytes, size);
    });
  });
}

inline void write(Warp &warp, const Request &request, const void *values) {
  with_constant(request.size, [&](auto size) {
    visit<size, STORE>(warp, request, [=](int lane, char *bytes) {
      std::memcpy(bytes, (const char *)values + lane * size, size);
    });
  });
}

template <class Use> void update(Warp &warp, const Request &request, Use use) {
  with_constant(request.size, [&](auto size) { visit<size, ATOMIC>(warp, request, use); });
}

// An instruction's `[base + offset]`.
struct Address {
  Space space;
  Register base;
  s32 is_wide, offset;

  Addresses of(const Warp &warp) const {
    Addresses addresses;
    u64 bits = space == SHARED ? 0xffffffff : ~0ull;
    if (is_wide) FOR_LANES(lane) addresses[lane] = (warp.reg<u64>(base)[lane] + offset) & bits;
    else FOR_LANES(lane) addresses[lane] = warp.reg(base)[lane] + offset;
    return addresses;
  }
};
