// The matrix units: mma for a warp, and wgmma for four. Products are exact, and sums are float32.
#pragma once
#include "copies.h"

enum Element : s32 {
  OF_F16, OF_BF16, OF_TF32, OF_E4M3, OF_E5M2, OF_S8, OF_U8, OF_F32, OF_S32, OF_F64
};

inline int bytes_of(Element type) { return (int[]){2, 2, 4, 1, 1, 1, 1, 4, 4, 8}[type]; }

template <class Real>
void decode(Element type, const void *bytes, int count, Real *__restrict values) {
  auto each = [&](auto bits, auto value_of) {
    for (int n = 0; n < count; n++) values[n] = value_of(((const decltype(bits) *)bytes)[n]);
  };
  auto as_it_is = [](auto x) { return x; };
  switch (type) {
    case OF_F16: return each(u16(), [](u32 x) { return read_f16(x); });
    case OF_BF16: return each(u16(), [](u32 x) { return read_bf16(x); });
    case OF_TF32: return each(u32(), [](u32 x) { return read_f32(x >> 13 << 13); });
    case OF_E4M3: return each(u8(), [](u32 x) { return widen(x, E4M3); });
    case OF_E5M2: return each(u8(), [](u32 x) { return widen(x, E5M2); });
    case OF_S8: return each(s8(), as_it_is);
    case OF_U8: return each(u8(), as_it_is);
    default: return each(f64(), as_it_is);
  }
}

constexpr int DEEPEST = 32;  // k of one instruction

// A register of A or of B holds eight rows, or columns. Four lanes share each, in order along k.
template <class Real, class Put>
void unpack(const Warp &warp, Element type, Register reg, Put put) {
  Real values[4 * WARP];
  int depth = 4 * std::max(4 / bytes_of(type), 1);
  decode(type, warp.reg(reg), 8 * depth, values);
  for (int line = 0; line < 8; line++)
    for (int k = 0; k < depth; k++) put(line, k, depth, values[line * depth + k]);
}

template <class Real>
void unpack_a(const Warp &warp, Element type, const Register *regs, int count, int rows,
              Real (&a)[16][DEEPEST]) {
  for (int n = 0, halves = rows / 8; n < count; n++)
    unpack<Real>(warp, type, regs[n], [&](int row, int k, int depth, Real value) {
      a[n % halves * 8 + row][n / halves * depth + k] = value;
    });
}

// D = A·B + C, for 8 rows and 8 columns. Each lane has two adjacent sums of one row, in one
// register if they are float16, and otherwise in two. C's are at the offsets `c` from `addends`.
template <class Real>
void multiply_tile(Warp &warp, const Real (*a)[DEEPEST], const Real *b, int b_stride, int depth,
                   Element type, const char *addends, const Register *c, const Register *d,
                   bool saturates) {
  Real sums[8][8] = {};
  for (int k = 0; k < depth; k++)
    for (int row = 0; row < 8; row++)
      for (int column = 0; column < 8; column++)
        sums[row][column] += a[row][k] * b[k * b_stride + column];
  const Real *pairs = sums[0];
  for (int half : {0, 1}) {
    if (type == OF_F16) {
      FOR_LANES(lane) {
        u32 addend = ((const u32 *)(addends + *c))[lane] >> 16 * half, &both = warp.reg(*d)[lane];
        u32 sum = write_f16(read_f16(addend) + pairs[2 * lane + half]);
        both = (both & 0xffff0000 >> 16 * half) | sum << 16 * half;
      }
    } else if (type == OF_S32) {
      FOR_LANES(lane) {
        s64 sum = ((const s32 *)(addends + c[half]))[lane] + s64(pairs[2 * lane + half]);
        warp.reg(d[half])[lane] = saturates ? CLAMP(sum, INT32_MIN, INT32_MAX) : sum;
      }
    } else {
      Real results[WARP];
      std::memcpy(results, addends + c[half], sizeof results);
      FOR_LANES(lane) results[lane] += pairs[2 * lane + half];
      std::memcpy(warp.reg(d[half]), results, sizeof results);
    }
  }
}

struct Mma {
  Element d_type, a_type, b_type;
  s32 rows, depth, saturates, a_count, b_count;
  Register d[4], a[8], b[4], c[4];
};

template <class Real> void multiply(Warp &warp, const Mma &op) {
  Real a[16][DEEPEST], b[DEEPEST][8];
  unpack_a(warp, op.a_type, op.a, op.a_count, op.rows, a);
  for (int n = 0; n < op.b_count; n++)
    unpack<Real>(warp, op.b_type, op.b[n], [&](int column, int k, int depth, Real value) {
      b[n * depth + k][column] = value;
    });
  Real addends[4][WARP];  // a copy, since any of D's registers may be any of C's
  Register c[4];
  for (int n = 0; n < 4; n++) {
    std::memcpy(addends[n], warp.reg(op.c[n]), sizeof addends[n]);
    c[n] = n * sizeof addends[n];
  }
  for (int row = 0, n = 0; row < op.rows; row += 8, n += op.d_type == OF_F16 ? 1 : 2)
    multiply_tile(warp, a + row, b[0], 8, op.depth, op.d_type, (const char *)addends, c + n,
                  op.d + n, op.saturates);
}

HANDLER(mma, Mma) { op.d_type == OF_F64 ? multiply<f64>(warp, op) : multiply<f32>(warp, op); }

// Read `count` rows of A, or columns of B, from `first` on. `put` gets each element.
//
// A descriptor has the tile's start, two strides and its swizzle. The tile is made of lines of
// `width` bytes, in groups of eight. A line runs along k, or if it is transposed, across k.
template <class Put>
void read_tile(Warp &warp, u64 descriptor, Element type, bool is_transposed, int first, int count,
               Put put) {
  auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) * 16; };
  u32 start = field(0), leading = field(16), stride = field(32);
  u32 width = (u32[]){16, 128, 64, 32}[descriptor >> 62];
  if (descriptor >> 49 & 7) stop(warp, LACKING);  // a tile that starts inside a swizzle's pattern
  if (is_transposed && width == 16) std::swap(leading, stride);
  int size = bytes_of(type), per_chunk = 16 / size, depth = 32 / size;
  for (int done = 0; done < count; done += 16) {
    int lines[WARP], ks[WARP], chunks = std::min(WARP, 2 * (count - done));
    Addresses addresses = {};
    for (int n = 0; n < chunks; n++) {
      int line = lines[n] = done + (is_transposed ? n / depth * per_chunk : n / 2);
      int k = ks[n] = is_transposed ? n % depth : n % 2 * per_chunk;
      u32 across = is_transposed ? k : first + line;
      u32 along = (is_transposed ? first + line : k) * size;
      u32 offset = across / 8 * stride + across % 8 * width;
      offset += along / width * leading + along % width;
      addresses[n] = swizzled(start + offset, width);
    }
    char bytes[WARP * 16];
    f32 values[WARP * 16];
    read(warp, {SHARED, addresses, first_lanes(chunks), 16, BY_UNIT}, bytes);
    decode(type, bytes, chunks * per_chunk, values);
    for (int n = 0; n < chunks; n++)
      for (int e = 0; e < per_chunk; e++)
        put(lines[n] + e * is_transposed, ks[n] + e * !is_transposed, values[n * per_chunk + e]);
  }
}

struct Wgmma {
  Element d_type, a_type, b_type;
  s32 columns, saturates, sign, transposes_a, transposes_b, a_is_in_registers;
  Register a[4], b, accumulates, zero, d[];
};

// Each of the four warps computes its own 16 rows, when it gets here.
HANDLER(wgmma, Wgmma) {
  f32 a[16][DEEPEST], b[DEEPEST * 256];
  int depth = 32 / bytes_of(op.a_type), columns = op.columns;
  int per_tile = op.d_type == OF_F16 ? 1 : 2, first_row = warp.index % WARPGROUP * 16;
  if (op.a_is_in_registers) unpack_a(warp, op.a_type, op.a, 4, 16, a);
  else
    read_tile(warp, *warp.reg<u64>(op.a[0]), op.a_type, op.transposes_a, first_row, 16,
              [&](int row, int k, f32 value) { a[row][k] = value; });
  read_tile(warp, *warp.reg<u64>(op.b), op.b_type, op.transposes_b, 0, columns,
            [&](int column, int k, f32 value) { b[k * columns + column] = op.sign * value; });
  const Register zeros[] = {op.zero, op.zero}, *d = op.d;
  for (int column = 0; column < columns; column += 8)
    for (int row = 0; row < 16; row += 8, d += per_tile)
      multiply_tile(warp, a + row, b + column, columns, depth, op.d_type, warp.registers,
                    *warp.reg(op.accumulates) ? d : zeros, d, op.saturates);
}
