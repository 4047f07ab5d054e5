// Branches, exits and barriers.
#pragma once
#include "hazards.h"

HANDLER(nothing, NoOperands) {}
HANDLER(warp_barrier, NoOperands) {}  // The scheduler has brought its members together.
HANDLER(fence, NoOperands) { warp.block->has_fenced = true; }
HANDLER(sleep_briefly, NoOperands) { warp.poll = Warp::ON_MEMORY; }
HANDLER(lacking, NoOperands) { stop(warp, LACKING); }
HANDLER(trap, NoOperands) { stop(warp, TRAPPED); }

// The timer counts instructions, so that runs repeat.
HANDLER(read_timer, Register) {
  FOR_EACH(lane, lanes) warp.reg<u64>(op)[lane] = launch_of(warp).instructions;
}

extern "C" u32 read_idle_lane(Warp *warp, const s32 *operands) {
  Launch &launch = launch_of(*warp);
  if (!launch.undefined.event) {
    warp->pc = 0;
    while (launch.code[warp->pc].operands != operands || launch.code[warp->pc].members == NONE)
      warp->pc++;
    launch.undefined = {IDLE_LANE, GLOBAL, 0, 0, site_of(*warp), {}};
  }
  return launch.garbage * 0x01010101;
}

// A loop that polls memory lets the others run, or what it waits for would never happen.
inline void jump(Warp &warp, u32 lanes, s32 target) {
  park(warp, lanes, target, target <= warp.pc && warp.poll ? Group::YIELDED : Group::READY);
}

HANDLER(branch, s32) { jump(warp, lanes, op); }

struct Table {
  Register index;
  s32 size, targets[];
};

HANDLER(branch_by_table, Table) {
  FOR_EACH(lane, lanes) {
    u32 index = warp.reg(op.index)[lane];
    if (index >= u32(op.size)) stop(warp, TRAPPED);
    jump(warp, 1u << lane, op.targets[index]);
  }
}

struct Meeting {
  Register barrier, threads;  // With 0 threads, it is for all that have not exited.
  enum Reduction : s32 { NO_REDUCTION, POPC, AND, OR } reduction;
  Register result, vote;
  u32 vote_flip;
};

inline void complete_if_all_arrived(Block &block, s32 number) {
  Barrier &barrier = block.barriers[number];
  u32 expected = barrier.expected ? barrier.expected : __builtin_popcount(block.live_warps);
  if (!barrier.arrived || barrier.arrived < expected) return;
  bool is_for_all = !barrier.expected;  // It then orders the warps that have exited too.
  advance_time(block);
  FOR_EACH(index, barrier.waiting) {
    Warp &warp = block.warps[index];
    if (is_for_all) warp.seen.fill(warp.ordered = block.time - 1);
    else acquire(warp, barrier.clock);
    for (Group &group : warp.groups) {
      auto &op = *(const Meeting *)launch_of(warp).code[group.pc - 1].operands;
      u32 results[] = {0, barrier.votes, barrier.votes == barrier.voters, barrier.votes > 0};
      if (op.reduction)
        FOR_EACH(lane, group.lanes) warp.reg(op.result)[lane] = results[op.reduction];
      group.state = Group::READY, group.barrier = NONE;
    }
  }
  barrier = {};
}

// A warp arrives at a barrier when all its live lanes have, by whatever path.
inline void arrive_if_all_wait(Warp &warp) {
  if (warp.groups.empty()) return;
  s32 number = warp.groups[0].barrier;
  u32 waiting = 0;
  for (Group &group : warp.groups) waiting |= group.barrier == number ? group.lanes : 0;
  if (number == NONE || waiting != warp.alive) return;
  Barrier &barrier = warp.block->barriers[number];
  barrier.waiting |= warp.bit(), barrier.arrived++;
  if (barrier.expected) release(warp, barrier.clock);
  complete_if_all_arrived(*warp.block, number);
}

inline s32 prepare_barrier(Warp &warp, const Meeting &op, u32 lanes) {
  int lane = __builtin_ctz(lanes), number = warp.reg(op.barrier)[lane] % NAMED_BARRIERS;
  warp.block->barriers[number].expected = warp.reg(op.threads)[lane] / WARP;
  return number;
}

HANDLER(barrier_sync, Meeting) {
  s32 number = prepare_barrier(warp, op, lanes);
  if (Barrier &barrier = warp.block->barriers[number]; op.reduction) {
    barrier.votes += __builtin_popcount((mask_of(warp.reg(op.vote)) ^ op.vote_flip) & lanes);
    barrier.voters += __builtin_popcount(lanes);
  }
  park(warp, lanes, warp.pc + 1, Group::AT_BARRIER, number);
  arrive_if_all_wait(warp);
}

HANDLER(barrier_arrive, Meeting) {
  s32 number = prepare_barrier(warp, op, lanes);
  warp.block->barriers[number].arrived++;
  release(warp, warp.block->barriers[number].clock);
  advance_time(*warp.block);
  complete_if_all_arrived(*warp.block, number);
}

// A wgmma is one operation of four warps, so a warp that has waited for it may speak for them all.
HANDLER(wait_for_warpgroup, Meeting) {
  s32 number = NAMED_BARRIERS + warp.index / WARPGROUP;
  warp.block->barriers[number].expected = WARPGROUP;
  park(warp, lanes, warp.pc + 1, Group::AT_BARRIER, number);
  arrive_if_all_wait(warp);
}

// Nobody waits for a thread that has exited.
HANDLER(exit_lanes, NoOperands) {
  Block &block = *warp.block;
  if ((warp.alive &= ~lanes)) return arrive_if_all_wait(warp);
  if (!(block.live_warps &= ~warp.bit())) return;
  for (s32 number = 0; number < NAMED_BARRIERS; number++) complete_if_all_arrived(block, number);
}
