// Run a launch. Start reading at `run_launch`, at the end.
//
// A warp runs until it waits, and then the next one does. Within a warp, the lanes that are
// furthest behind go first, so that they meet the others again where their paths join.
#include <climits>

#include "control.h"
#include "deadlocks.h"
#include "matrices.h"
#include "tensor_maps.h"
#include "transfers.h"

// A block that has polled for this many rounds may be waiting for a block that has not started.
constexpr int ROUNDS_BEFORE_GIVING_WAY = 16;
constexpr int ROUNDS_BETWEEN_FINGERPRINTS = 16;  // while nothing seems to happen

static u32 guarded(const Warp &warp, const Instruction &instruction, u32 lanes) {
  if (instruction.guard == NONE) return lanes;
  return lanes & (mask_of(warp.reg(instruction.guard)) ^ instruction.guard_flip);
}

// The live lanes that a shuffle or the like names, and that are not among those `present`.
static u32 absent(const Warp &warp, const Instruction &instruction, u32 lanes, u32 present) {
  u32 members = 0;
  FOR_EACH(lane, guarded(warp, instruction, lanes)) members |= warp.reg(instruction.members)[lane];
  return members & warp.alive & ~present;
}

// A load takes long on a chip, so the other warps have usually made theirs before this one stores.
// The first run of a launch is that likely one. In the others, each warp gets as far as it can.
static bool lets_others_load_first(Warp &warp) {
  return std::exchange(warp.has_loaded, false) && !warp.poll && launch_of(warp).order == FORWARD;
}

// Run these lanes until they branch, wait, or catch up with the lanes at `limit`.
static void run_lanes(Warp &warp, u32 lanes, s32 pc, s32 limit) {
  Launch &launch = launch_of(warp);
  const Instruction *code = launch.code;
  char *registers = warp.registers;
  const bool is_diverged = lanes != warp.alive;
  for (s32 start = pc;; pc++) {
    if (const Instruction *first = code + pc; !is_diverged && first->formulas) {
      first->run(registers, first->operands, lanes, &warp, first + 1, first + first->formulas);
      pc += first->formulas - 1;
      continue;
    }
    const Instruction &instruction = code[pc];
    if (is_diverged) {
      bool waits = instruction.members != NONE && absent(warp, instruction, lanes, lanes);
      if (pc == limit || waits) {
        launch.instructions += pc - start;
        return park(warp, lanes, pc, pc == limit ? Group::READY : Group::CONVERGING);
      }
    }
    u32 active = guarded(warp, instruction, lanes);
    if (!active) continue;
    if (instruction.run == store && lets_others_load_first(warp)) {
      launch.instructions += pc - start;
      warp.has_paused = true;
      return park(warp, lanes, pc);
    }
    warp.pc = pc;
    if (instruction.moves_lanes && active != lanes) park(warp, lanes & ~active, pc + 1);
    instruction.run(registers, instruction.operands, active, &warp, nullptr, nullptr);
    if (instruction.moves_lanes) {
      launch.instructions += pc + 1 - start;
      return;
    }
  }
}

// Let lanes go on whose partners have arrived or exited. Those at different `bar.warp.sync`
// instructions meet each other.
static bool wake_converged(Warp &warp) {
  const Instruction *code = launch_of(warp).code;
  auto is_at_warp_barrier = [&](const Group &group) {
    return group.state == Group::CONVERGING && code[group.pc].run == warp_barrier;
  };
  u32 at_warp_barriers = 0, woken = 0;
  for (Group &group : warp.groups) at_warp_barriers |= is_at_warp_barrier(group) ? group.lanes : 0;
  for (Group &group : warp.groups) {
    bool skips = is_at_warp_barrier(group);
    if (group.state == Group::CONVERGING &&
        !absent(warp, code[group.pc], group.lanes, skips ? at_warp_barriers : group.lanes))
      group.state = Group::READY, group.pc += skips, woken++;
  }
  return woken;
}

static void run_warp(Warp &warp) {
  for (Group &group : warp.groups)
    if (group.state == Group::YIELDED) group.state = Group::READY;
  warp.poll = Warp::NO_POLL, warp.has_paused = false;
  while (!warp.has_paused) {
    s32 pc = INT_MAX, limit = INT_MAX;
    for (Group &group : warp.groups)
      if (group.state == Group::READY) pc = std::min(pc, group.pc);
    if (pc == INT_MAX && wake_converged(warp)) continue;
    if (pc == INT_MAX) return;
    u32 lanes = 0;
    for (auto group = warp.groups.begin(); group != warp.groups.end();) {
      if (group->state == Group::READY && group->pc == pc) {
        lanes |= group->lanes, group = warp.groups.erase(group);
        continue;
      }
      if (group->state == Group::READY) limit = std::min(limit, group->pc);
      group++;
    }
    run_lanes(warp, lanes, pc, limit);
  }
}

// Returns whether the block has ended. If not, it is polling for something.
static bool run_block(Block &block) {
  bool is_reversed = block.grid->launch.order == REVERSE;
  Cycle cycle;
  for (u64 polls = 0, idle = 0; block.live_warps;) {
    Time time = block.time;
    Warp::Poll poll = Warp::NO_POLL;
    for (size_t n = 0; n < block.warps.size(); n++) {
      Warp &warp = block.warps[is_reversed ? block.warps.size() - 1 - n : n];
      run_warp(warp);
      for (Group &group : warp.groups)
        if (group.state == Group::YIELDED) poll = std::max(poll, warp.poll);
    }
    idle = block.time == time && poll != Warp::ON_MEMORY ? idle + 1 : 0;
    if (!idle) cycle = {};
    else if (idle % ROUNDS_BETWEEN_FINGERPRINTS == 0 && cycle.is_closed_by(fingerprint(block)))
      stop_stuck(block);
    if (poll == Warp::ON_MEMORY && ++polls > ROUNDS_BEFORE_GIVING_WAY) {
      reveal_stores(*block.grid);  // It may be waiting for one of them.
      return false;
    }
  }
  advance_time(block);
  hide_stores(*block.grid);
  return true;
}

static u32 &special(Warp &warp, int name, int lane) { return warp.reg(name * 4 * WARP)[lane]; }

static u32 coordinate(u32 number, const u32 *sizes, int axis) {
  return axis ? coordinate(number / sizes[0], sizes + 1, axis - 1) : number % sizes[0];
}

static std::unique_ptr<Block> new_block(Grid &grid) {
  Launch &launch = grid.launch;
  u32 warps = (launch.block[0] * launch.block[1] * launch.block[2] + WARP - 1) / WARP;
  auto block = std::make_unique<Block>();
  block->grid = &grid;
  block->warps.resize(warps);
  block->registers.resize(size_t(warps) * launch.register_bytes + 64);
  block->local.resize(size_t(warps) * WARP * launch.local_bytes);
  block->cells.resize(launch.shared_bytes / launch.granule + 1);
  char *registers = (char *)((u64(block->registers.data()) + 63) / 64 * 64);
  for (u32 index = 0; index < warps; index++) {
    Warp &warp = block->warps[index];
    warp.block = block.get(), warp.index = index;
    warp.registers = registers + size_t(index) * launch.register_bytes;
    warp.local = block->local.data() + size_t(index) * WARP * launch.local_bytes;
    std::memcpy(warp.registers, launch.registers, launch.register_bytes);
    FOR_LANES(lane) {
      for (int axis : {0, 1, 2}) {
        special(warp, TID + axis, lane) = coordinate(index * WARP + lane, launch.block, axis);
        special(warp, NTID + axis, lane) = launch.block[axis];
        special(warp, NCTAID + axis, lane) = launch.grid[axis];
      }
      special(warp, WARPID, lane) = index;
      special(warp, DYNAMIC_SMEM_SIZE, lane) = launch.dynamic_shared_bytes;
    }
  }
  return block;
}

static void start_block(Block &block, u32 number) {
  Launch &launch = block.grid->launch;
  u32 threads = launch.block[0] * launch.block[1] * launch.block[2];
  block.number = number, block.live_warps = first_lanes(block.warps.size());
  block.start = block.time + 1, block.time += 2;
  for (auto &[address, barrier] : block.mbarriers) abandon(block, barrier, 0);
  block.barriers = {}, block.mbarriers.clear(), block.has_fenced = false;
  block.shared.assign(launch.shared_bytes, launch.garbage);
  std::fill(block.local.begin(), block.local.end(), launch.garbage);
  for (Warp &warp : block.warps) {
    for (auto &copies : warp.copies) land(block, copies, 0);
    warp.copies.assign(1, {});
    warp.alive = first_lanes(threads - warp.index * WARP);
    warp.seen.fill(warp.ordered = block.start);
    for (int axis : {0, 1, 2}) {
      u32 value = coordinate(number, launch.grid, axis);
      FOR_LANES(lane) special(warp, CTAID + axis, lane) = value;
    }
    park(warp, warp.alive, 0);
  }
}

// Blocks run one after another, unless one waits. Then as many take turns as the chip could hold.
static void run_grid(Grid &grid) {
  Launch &launch = grid.launch;
  u32 blocks = launch.grid[0] * launch.grid[1] * launch.grid[2];
  std::vector<std::unique_ptr<Block>> waiting;
  std::unique_ptr<Block> next;
  Cycle cycle;
  for (u32 started = 0, rounds = 0; started < blocks || !waiting.empty();) {
    if (started < blocks && waiting.size() < launch.most_resident) {
      if (!next) next = new_block(grid);
      start_block(*next, launch.order == REVERSE ? blocks - 1 - started : started);
      started++;
      if (!run_block(*next)) waiting.push_back(std::move(next)), launch.blocks_synchronize = true;
    } else if (++rounds % ROUNDS_BETWEEN_FINGERPRINTS == 0) {
      if (cycle.is_closed_by(fingerprint(grid, waiting))) stop_stuck(*waiting.front());
    }
    auto ends = [](auto &block) { return run_block(*block); };
    waiting.erase(std::remove_if(waiting.begin(), waiting.end(), ends), waiting.end());
  }
  reveal_stores(grid);
  find_conflict_between_blocks(grid);
}

extern "C" void run_launch(Launch *launch) {
  try {
    Grid grid = {*launch};
    for (u32 n = 0; n < launch->region_count; n++) grid.regions.push_back(&launch->regions[n]);
    grid.latest.resize(launch->instruction_count);
    grid.tolerated.resize(launch->instruction_count);
    run_grid(grid);
  } catch (const Report &fault) {
    launch->fault = fault;
  } catch (const std::bad_alloc &) {
    launch->fault.event = OUT_OF_MEMORY;
  }
}
