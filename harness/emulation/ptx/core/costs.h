// What one warp's access costs a chip, beyond its bytes.
#pragma once
#include "machine.h"

constexpr int SECTOR = 32, BANKS = 32, BANK_BYTES = 4;

// Global memory moves in whole sectors.
inline int count_sectors(const u64 *addresses, u32 lanes) {
  u64 sectors[WARP], *end = sectors;
  FOR_EACH(lane, lanes) *end++ = addresses[lane] / SECTOR;
  std::sort(sectors, end);
  return std::unique(sectors, end) - sectors;
}

// Shared memory serves as many lanes at once as its banks could fill. Among those, each further
// word of one bank takes a further pass. Lanes that want the same word share it.
inline int count_bank_conflicts(const u64 *addresses, u32 lanes, int size) {
  int conflicts = 0, at_once = BANKS * BANK_BYTES / std::max(size, BANK_BYTES);
  for (int first = 0; first < WARP; first += at_once) {
    u64 words[WARP], *end = words;
    FOR_EACH(lane, lanes & (ALL_LANES >> (WARP - at_once) << first))
      *end++ = addresses[lane] / BANK_BYTES;
    std::sort(words, end);
    end = std::unique(words, end);
    int in_bank[BANKS] = {}, passes = 1;
    for (u64 *word = words; word != end; word++)
      passes = std::max(passes, ++in_bank[*word % BANKS]);
    conflicts += passes - 1;
  }
  return conflicts;
}
