// The state of a running launch: its grid, its blocks and their warps.
#pragma once
#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "interface.h"

// Accesses are stamped with their block's time, which advances whenever warps synchronise.
// A clock says, for each warp, up to what time its accesses are known to have happened.
using Time = u32;
using Clock = std::array<Time, WARP>;
constexpr Time NOT_YET = ~0u;  // the stamp of an asynchronous copy that nobody has waited for

// For each granule of shared memory, a cell: its last write, and its latest reads.
struct Cells {
  std::vector<Time> written, read;
  std::vector<u32> writers, readers;  // masks of warps
  std::vector<u32> write_instruction, read_instruction;
  static constexpr u32 BY_ATOMIC = 1u << 31;  // a flag in `write_instruction`

  void resize(size_t count) {
    for (auto *field : {&written, &read, &writers, &readers, &write_instruction, &read_instruction})
      field->resize(count);
  }
};

struct Span { u32 address, size; };  // of shared memory

// Adjacent bytes of global memory that one instruction of one warp has used.
struct Touch {
  u64 start, stop;
  Site site;
};

// Lanes of a warp that stand at the same instruction.
struct Group {
  enum State { READY, YIELDED, CONVERGING, AT_BARRIER } state;
  u32 lanes;
  s32 pc, barrier;
};

struct Block;

struct Warp {
  Block *block;
  char *registers, *local;
  s32 index, pc;  // `pc` is the instruction that is running
  u32 alive;
  bool has_loaded;  // since its last store, from global memory that the launch may write
  bool has_paused;  // before a store, until the other warps have had a turn
  std::vector<Group> groups;  // all its lanes but those that are running
  enum Poll { NO_POLL, ON_MBARRIER, ON_MEMORY } poll;  // since its last backward branch
  Clock seen;
  Time ordered;  // every warp's accesses up to this time have happened
  std::vector<std::vector<Span>> copies;  // by cp.async group. The last is still open.

  template <class T = u32> T *reg(Register offset) const { return (T *)(registers + offset); }
  u32 bit() const { return 1u << index; }
};

constexpr int NAMED_BARRIERS = 16, WARPGROUP = 4;

struct Barrier {
  u32 waiting, arrived, expected;  // a mask of warps, and two counts. 0 expects every live warp.
  u32 votes, voters;               // of `bar.red`
  Clock clock;
};

struct Mbarrier {
  s32 expected, pending, bytes;
  u32 phase;
  Clock arrivals, released;
  std::vector<Span> landing, landed;  // the bulk copies of this phase, and of earlier ones
};

struct Grid;

struct Block {
  Grid *grid;
  u32 number, live_warps;
  bool has_fenced;  // From then on, even a relaxed atomic may tell other warps of earlier stores.
  std::vector<Warp> warps;
  std::vector<char> registers, local, shared;
  Cells cells;
  Time time, start;  // A block reuses its predecessor's cells, whose stamps are before `start`.
  std::array<Barrier, NAMED_BARRIERS + WARP / WARPGROUP> barriers;  // then one for each warpgroup
  std::map<u32, Mbarrier> mbarriers;
  std::vector<Touch> touches;  // since its warps last synchronised
};

struct Store {
  char *address;
  s32 size;
  char before[16], after[16];
};

struct Grid {
  Launch &launch;
  std::vector<Region *> regions;
  std::vector<Region *> latest;     // by instruction: the region that it last used
  std::vector<Region *> tolerated;  // by instruction: where it may load from the whole allocation
  std::vector<Touch> touches;
  std::vector<Store> undoable, hidden;  // for `TOGETHER`
  u64 unchanged_by_atomics;             // bytes, of those that the regions count as stored
};

inline Launch &launch_of(const Warp &warp) { return warp.block->grid->launch; }

inline Site site_of(const Warp &warp, Access access = LOAD) {
  return {warp.pc, warp.index, warp.block->number, access};
}

[[noreturn]] inline void stop(const Warp &warp, Event event, Access access = LOAD,
                              Space space = GLOBAL, u64 address = 0, u64 size = 0) {
  throw Report{event, space, address, size, site_of(warp, access), {}};
}

inline u32 first_lanes(u32 count) { return (1ull << MIN(count, WARP)) - 1; }

inline void join(Clock &clock, const Clock &other) {
  FOR_LANES(warp) clock[warp] = std::max(clock[warp], other[warp]);
}

inline void park(Warp &warp, u32 lanes, s32 pc, Group::State state = Group::READY,
                 s32 barrier = NONE) {
  for (Group &group : warp.groups)
    if (group.pc == pc && group.state == state && group.barrier == barrier) {
      group.lanes |= lanes;
      return;
    }
  if (lanes) warp.groups.emplace_back() = {state, lanes, pc, barrier};
}

// Whether every lane's address is `step` bytes after its neighbour's.
inline bool are_spaced(const u64 *addresses, u32 lanes, u64 step) {
  u64 gaps = ~lanes;
  for (u64 lane = 0; lane < WARP; lane++) gaps |= addresses[lane] - addresses[0] - lane * step;
  return !gaps;
}

// Call `function` with a power of two up to 16 as a constant, so that its loops are unrolled.
template <class Function> INLINE void with_constant(int size, const Function &function) {
  if (size == 1) function(std::integral_constant<int, 1>());
  else if (size == 2) function(std::integral_constant<int, 2>());
  else if (size == 4) function(std::integral_constant<int, 4>());
  else if (size == 8) function(std::integral_constant<int, 8>());
  else function(std::integral_constant<int, 16>());
}

#define VECTORISE _Pragma("GCC ivdep") _Pragma("GCC unroll 1")

// Define an instruction's handler. Python lists its operands in the order of the struct's fields.
#define HANDLER(name, Operands)                                                                   \
  static void name##_body(Warp &warp, const Operands &op, u32 lanes);                             \
  extern "C" void name(char *, const s32 *operands, u32 lanes, Warp *warp, const Instruction *,   \
                       const Instruction *) {                                                     \
    name##_body(*warp, *(const Operands *)operands, lanes);                                       \
  }                                                                                               \
  static void name##_body(Warp &warp, const Operands &op, u32 lanes)

struct NoOperands {};
