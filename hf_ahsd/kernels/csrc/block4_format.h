// Reads four-bit blocks, and rounds tokens for them. kernels/block4_format.py describes the format.
#pragma once

#include "int4_format.h"

namespace ahsd {

// The first line of a matrix.
struct Block4Header {
  int8_t levels[16];
  float factor;  // on every scale and offset
  uint8_t unused[44];
};
static_assert(sizeof(Block4Header) == kCacheLine);

// One block of one panel. A word has four inputs in its low nibbles, and in its high nibbles the
// four that lie half a block further on.
struct Block4 {
  uint32_t words[kBlock / kStep / 2][kPanel];
  Float16 scales[kPanel], offsets[kPanel];
};

struct TokenBlock {
  int8_t values[kBlock];
  int32_t correction;  // which takes the levels' zero point back out
  float scale;
  float sum;  // of the inputs as they were rounded, which is what an offset multiplies
};

// Rounds a block to whole numbers, and gives the sums of its two halves.
AHSD_INLINE Floats round_token_block(const float* from, TokenBlock& to) {
  Floats peaks = broadcast(1e-30f), poison{};
  AHSD_UNROLL
  for (int at = 0; at < kBlock; at += kLanes) {
    peaks = larger(absolute(load(from + at)), peaks);
    poison += load(from + at) * 0;
  }
  // It is NaN if any input is not finite, and then so are all the token's outputs.
  to.scale = largest_lane(peaks) * (1 / 127.f) + sum_of_lanes(poison);
  const float gain = 1 / to.scale;
  alignas(kCacheLine) float whole[kBlock];
  AHSD_UNROLL
  for (int at = 0; at < kBlock; at += kLanes) {
    store(whole + at, gain == gain ? load(from + at) * gain + kRounder - kRounder : Floats{});
  }
  for (int at = 0; at < kBlock; ++at) to.values[at] = int8_t(int32_t(whole[at]));
  const Floats halves = half_block_sums(whole, [](Floats each) { return each; });
  to.sum = to.scale * (halves[0] + halves[2]);
  return halves;
}

}  // namespace ahsd
