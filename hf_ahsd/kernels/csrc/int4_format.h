// Reads int4 weights, by expanding them to int8 ones. kernels/int4_format.py describes the format.
#pragma once

#include "int8_format.h"

namespace ahsd {

// What each nibble stands for. Half a block of the largest is 4 * 48 long, so the bound of
// int8_format.h on 16-bit sums holds for any nibbles.
constexpr int kLevels[16] = {-48, -36, -28, -22, -17, -12, -7, -2, 2, 7, 12, 17, 22, 28, 36, 48};
static_assert(4 * kLevels[15] <= kLongestWeightHalf);

// The levels as int8 weights are stored, repeated for each 16 bytes of a vector.
struct LevelBytes {
  uint8_t bytes[sizeof(Ints)] = {};
  constexpr LevelBytes() {
    for (unsigned at = 0; at < sizeof bytes; ++at) bytes[at] = kLevels[at % 16] + kZeroPoint;
  }
};
inline constexpr LevelBytes kLevelBytes;

// Replaces each byte by the entry of the table that its low or its high nibble names.
AHSD_INLINE Ints look_up_nibbles(Ints table, Words pairs, bool high) {
  const Words nibbles = (high ? pairs >> 4 : pairs) & 0x0f0f0f0f;
#if defined(AHSD_AVX512)
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(nibbles)));
#elif defined(AHSD_AVX2)
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(nibbles)));
#elif defined(AHSD_NEON)
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(nibbles)));
#else
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
  Bytes entries = Bytes(nibbles);
  for (unsigned at = 0; at < sizeof entries; ++at) entries[at] = Bytes(table)[entries[at]];
  return Ints(entries);
#endif
}

// Writes one group of a panel as the int8 format has it.
inline void expand_group(const uint8_t* from, int size, uint8_t* to) {
  constexpr int kStepBytes = kPanel * kStep;
  const Ints table = load<Ints>(kLevelBytes.bytes);
  for (int input = 0; input < size; input += 2 * kStep, from += kStepBytes, to += 2 * kStepBytes) {
    AHSD_UNROLL
    for (int at = 0; at < kStepBytes; at += sizeof(Words)) {
      const Words pairs = load<Words>(from + at);
      store(to + at, look_up_nibbles(table, pairs, false));
      store(to + kStepBytes + at, look_up_nibbles(table, pairs, true));
    }
  }
  std::memcpy(to, from, kPanel * sizeof(Bfloat16));
}

// The panels follow a gain for each input, by which tokens are multiplied.
inline int gain_bytes(const Matrix& matrix) {
  return round_up(matrix.inputs, kBlock) * sizeof(Bfloat16);
}

}  // namespace ahsd
