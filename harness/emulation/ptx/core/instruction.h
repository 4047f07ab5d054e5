// A decoded instruction. This is plain C, since the handlers that lanes.py makes include it.
#pragma once
#include "numbers.h"

typedef s32 Register;  // its offset among a warp's registers. A constant has one too.
typedef struct Instruction Instruction;
struct Warp;

// What a shuffle reads from a lane that takes no part. `operands` says which shuffle it is.
#ifdef __cplusplus
extern "C"
#endif
u32 read_idle_lane(struct Warp *warp, const s32 *operands);

// A formula's handler goes on to run those from `next` up to `end`. With a jump of its own in each
// handler, the host predicts them better than from one loop.
typedef void Handler(char *registers, const s32 *operands, u32 lanes, struct Warp *warp,
                     const Instruction *next, const Instruction *end);

struct Instruction {
  Handler *run;
  const s32 *operands;
  Register guard;    // the predicate of `@p`, or NONE
  u32 guard_flip;    // all ones for `@!p`
  Register members;  // the mask of lanes that must get here together, or NONE
  s16 moves_lanes;   // whether `run` parks the lanes, as a branch or a barrier does
  s16 formulas;      // how many in a row, from here on, are formulas with no guard
};
