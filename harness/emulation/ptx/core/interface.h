// What Python and the core give each other. interface.py has the same fields, in the same order.
#pragma once
#include "instruction.h"

enum Space : s32 { GLOBAL, SHARED, LOCAL, PARAM, GENERIC };
enum Access : s32 { LOAD, STORE, ATOMIC };
enum Order : s32 { FORWARD, REVERSE, TOGETHER };

// A generic address has its space in its top byte, and so a global one is the host's own.
constexpr int SPACE_SHIFT = 56;
constexpr u32 SHARED_START = 1024;  // As on sm_90, a block's shared memory does not start at 0.
constexpr s32 NONE = -1;

// The registers at the start of every warp's, which the core fills.
enum Special { TID = 0, NTID = 3, CTAID = 6, NCTAID = 9, WARPID = 12, DYNAMIC_SMEM_SIZE };

// A tensor: `run` adjacent bytes from `start`, repeated along each axis, outermost first.
struct Region {
  u64 start, run, allocation_start, allocation_stop;
  const u64 *axes;  // a stride and a size for each
  s32 axis_count, is_writable, may_conflict, number;
  u64 loaded, stored;  // bytes
};

enum Event : s32 {
  NOTHING,
  JUDGED,  // the memory checker has stopped the launch
  LACKING,
  TRAPPED,
  MISALIGNED,
  OUTSIDE,
  SHARED_RACE,
  IN_FLIGHT,
  UNWRITTEN,
  IDLE_LANE,
  STUCK,
  BETWEEN_BLOCKS,
  BETWEEN_WARPS,
  OUT_OF_MEMORY,
};

struct Site {
  s32 instruction, warp;
  u32 block;
  Access access;
};

struct Report {
  Event event;
  Space space;
  u64 address, size;
  Site site, other;
};

// Asked about an access that is not plainly inside a tensor. It returns null to stop the launch.
using Judge = Region *(*)(const Site *site, Region *origin, u64 address, s32 size);

struct Launch {
  const Instruction *code;
  const s32 *origins;  // for each instruction, the region that its address derives from, or NONE
  const char *registers;  // as they start, with the constants
  char *parameters;
  Region *regions;
  Judge judge;
  u32 instruction_count, register_bytes, parameter_bytes, region_count;
  u32 shared_bytes, dynamic_shared_bytes, local_bytes;
  u32 granule;  // the fewest bytes of shared memory that any instruction touches
  u32 grid[3], block[3], most_resident, garbage;
  Order order;
  s32 counts_costs;
  // The results.
  s32 blocks_synchronize;
  u64 instructions, accesses, sectors, bank_conflicts;
  Report fault, conflict, undefined;  // The last is the first read of an undefined value.
};
