// Loads, stores and atomics.
#pragma once
#include "memory.h"

struct Transfer {
  Address address;
  Manner manner;
  s32 size, count;  // of each element, and of elements
  s32 is_signed, is_wide;  // `is_wide`: whether the registers have 64 bits
  Register values[];
};

// Call `function` with the element's type and the register's.
template <class Function> void with_types(const Transfer &op, const Function &function) {
  auto with_register = [&](auto element) {
    op.is_wide ? function(element, u64()) : function(element, u32());
  };
  if (op.size == 8) function(u64(), u64());
  else if (op.size == 4) op.is_signed ? with_register(s32()) : with_register(u32());
  else if (op.size == 2) op.is_signed ? with_register(s16()) : with_register(u16());
  else op.is_signed ? with_register(s8()) : with_register(u8());
}

HANDLER(load, Transfer) {
  alignas(64) char bytes[WARP * WIDEST];
  read(warp, {op.address.space, op.address.of(warp), lanes, op.size * op.count, op.manner}, bytes);
  with_types(op, [&](auto element, auto word) {
    with_constant(op.count, [&](auto count) {
      if constexpr (count * sizeof element <= WIDEST) {
        decltype(word) values[count][WARP];
        FOR_LANES(lane) for (int part = 0; part < count; part++)
          values[part][lane] = ((decltype(element) *)bytes)[lane * count + part];
        for (int part = 0; part < count; part++) {
          auto *target = warp.reg<decltype(word)>(op.values[part]);
          COMMIT(target, values[part], lanes);
        }
      }
    });
  });
}

// A load at a fixed place among the kernel's parameters, which is the same for every lane.
HANDLER(load_parameter, Transfer) {
  const char *bytes = launch_of(warp).parameters + op.address.offset;
  with_types(op, [&](auto element, auto word) {
    for (int part = 0; part < op.count; part++) {
      std::memcpy(&element, bytes + part * sizeof element, sizeof element);
      decltype(word) values[WARP], *target = warp.reg<decltype(word)>(op.values[part]);
      FOR_LANES(lane) values[lane] = element;
      COMMIT(target, values, lanes);
    }
  });
}

HANDLER(store, Transfer) {
  alignas(64) char bytes[WARP * WIDEST];
  with_types(op, [&](auto element, auto word) {
    with_constant(op.count, [&](auto count) {
      if constexpr (count * sizeof element <= WIDEST) {
        const decltype(word) *sources[count];
        for (int part = 0; part < count; part++)
          sources[part] = warp.reg<decltype(word)>(op.values[part]);
        VECTORISE FOR_LANES(lane) for (int part = 0; part < count; part++)
          ((decltype(element) *)bytes)[lane * count + part] = sources[part][lane];
      }
    });
  });
  write(warp, {op.address.space, op.address.of(warp), lanes, op.size * op.count, op.manner}, bytes);
}

// An atomic is a load, an ordinary instruction and a store, for one lane after another.
struct Atomic {
  Address address;
  Manner manner;
  s32 size, count, is_lock;
  u32 combine[2];  // the address of that instruction's handler
  // For each element, its operands: the new value, the old one and two more. Then the result.
  struct { Register updated, old, b, c, result; } parts[];
};

HANDLER(atomic, Atomic) {
  Handler *combine;
  std::memcpy(&combine, op.combine, sizeof combine);
  int width = std::max(op.size, 4);
  Addresses addresses = op.address.of(warp);
  bool changes = false;
  Manner manner = warp.block->has_fenced ? ORDERED : op.manner;
  Request request = {op.address.space, addresses, lanes, op.size * op.count, manner};
  update(warp, request, [&](int lane, char *bytes) {
    for (int part = 0; part < op.count; part++, bytes += op.size) {
      auto &[updated, old, b, c, result] = op.parts[part];
      char *own = warp.registers + lane * width;
      std::memset(own + old, 0, width);
      std::memcpy(own + old, bytes, op.size);
      combine(warp.registers, &updated, 1u << lane, &warp, nullptr, nullptr);
      changes |= std::memcmp(bytes, own + updated, op.size) != 0;
      std::memcpy(bytes, own + updated, op.size);
      std::memcpy(own + result, own + old, width);
    }
  });
  if (!changes) warp.poll = Warp::ON_MEMORY;  // It may be waiting for a lock or a count.
  bool is_global =
      op.address.space != SHARED && space_of(addresses[__builtin_ctz(lanes)]) == GLOBAL;
  if (op.is_lock && is_global) launch_of(warp).blocks_synchronize = true;
  if (is_global && !changes)
    warp.block->grid->unchanged_by_atomics += __builtin_popcount(lanes) * request.size;
}

// ldmatrix and stmatrix. Each of eight lanes points to a row of eight 16-bit elements, and each
// lane's register holds two adjacent elements of a row, or of a column.
struct Matrices {
  Address address;
  s32 count, is_transposed;
  Register values[];

  u32 rows() const { return first_lanes(8 * count); }

  u16 &element(u16 (&rows)[WARP][8], int matrix, int lane, int half) const {
    int row = lane / 4, column = lane % 4 * 2 + half;
    return is_transposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
  }
};

HANDLER(load_matrices, Matrices) {
  u16 rows[WARP][8];
  read(warp, {op.address.space, op.address.of(warp), op.rows(), 16}, rows);
  for (int matrix = 0; matrix < op.count; matrix++) {
    u32 *target = warp.reg(op.values[matrix]);
    FOR_LANES(lane)
      target[lane] = op.element(rows, matrix, lane, 0) | op.element(rows, matrix, lane, 1) << 16;
  }
}

HANDLER(store_matrices, Matrices) {
  u16 rows[WARP][8];
  for (int matrix = 0; matrix < op.count; matrix++)
    FOR_LANES(lane) for (int half : {0, 1})
      op.element(rows, matrix, lane, half) = warp.reg(op.values[matrix])[lane] >> 16 * half;
  write(warp, {op.address.space, op.address.of(warp), op.rows(), 16}, rows);
}
