// Rounds weights and tokens to int8. kernels/int8_format.py describes the format, and gives the
// same bytes, so the order of every float operation here is part of it.
#pragma once

#include "formats.h"
#include "panel.h"

namespace ahsd {

constexpr int kStep = 4;           // inputs that one lane multiplies at once
constexpr int kBlock = 32;         // inputs whose products fit two 16-bit sums
constexpr int kWidestGroup = 256;  // inputs that are rotated together, and share a scale
constexpr int kZeroPoint = 128;    // weights are stored unsigned

// Half a block of a token and of a weight row is at most this long. Rounding adds up to 2 to
// each, and 168 * 195 < 2^15, so by Cauchy-Schwarz their product fits in 16 bits.
constexpr float kLongestTokenHalf = 166, kLongestWeightHalf = 193;

struct Groups {
  int size, count;

  // The size is the largest power of two that divides the padded inputs.
  explicit Groups(int inputs) {
    const int padded = round_up(inputs, kBlock), doublings = __builtin_ctz(padded | kWidestGroup);
    size = 1 << doublings;
    count = padded >> doublings;
  }
  // One group of one panel: its weights, and then kPanel bf16 scales. In int8 the weights are
  // [size / kStep, kPanel, kStep] bytes.
  int64_t bytes(int bits = 8) const { return kPanel * (size * bits / 8 + sizeof(Bfloat16)); }
};

struct TokenGroup {
  int8_t values[kWidestGroup];
  // These take the weights' zero point back out: of each half block, modulo 2^16, and of the group.
  uint16_t block_offsets[kWidestGroup / kBlock][2];
  int32_t offset;
  float scale;
};

template <int distance = 1>
AHSD_INLINE Floats rotate_lanes(Floats values) {
  if constexpr (distance == kLanes) {
    return values;
  } else {
    const Floats partners = Partners<distance>::swap(values);
    return rotate_lanes<2 * distance>(partners + Partners<distance>::blend(values, -values));
  }
}

// The Walsh-Hadamard transform, which spreads an outlier over its whole group.
inline void rotate(float* values, int size) {
  for (int at = 0; at < size; at += kLanes) store(values + at, rotate_lanes(load(values + at)));
  for (int distance = kLanes; distance < size; distance *= 2) {
    for (int start = 0; start < size; start += 2 * distance) {
      for (float* at = values + start; at < values + start + distance; at += kLanes) {
        const Floats a = load(at), b = load(at + distance);
        store(at, a + b);
        store(at + distance, a - b);
      }
    }
  }
}

// A half block is the first two inputs of each step, or the last two. Lanes 0 and 2 get their sums.
template <class Term>
AHSD_INLINE Floats half_block_sums(const float* block, Term term) {
  Floats terms[kBlock / kLanes];
  AHSD_UNROLL
  for (int at = 0; at < kBlock / kLanes; ++at) terms[at] = term(load(block + at * kLanes));
  AHSD_UNROLL
  for (int distance = kBlock / kLanes / 2; distance > 0; distance /= 2) {
    AHSD_UNROLL
    for (int at = 0; at < distance; ++at) terms[at] += terms[at + distance];
  }
  const Floats steps = fold<kStep>(terms[0]);
  return steps + Partners<1>::swap(steps);
}

// Rotates a group and rounds it, in place and into `bytes`. Returns its scale, a bf16 number.
template <bool is_token>
float round_group(float* values, int size, int8_t* __restrict bytes) {
  rotate(values, size);
  Floats peaks = broadcast(1e-30f), squares{};
  for (int at = 0; at < size; at += kLanes) {
    const Floats each = load(values + at);
    peaks = larger(peaks, absolute(each));
    // x86 adds two neighbours' products with saturation, which 255 * 128 just escapes.
    if (is_token) peaks = larger(peaks, absolute(each + Partners<1>::swap(each)));
  }
  const float peak = largest_lane(peaks), shrink = 1 / peak;
  if (!(peak < 1e38f)) {
    std::fill_n(values, size, 0);
    std::fill_n(bytes, size, 0);
    return NAN;
  }
  for (int at = 0; at < size; at += kBlock) {
    auto square = [&](Floats each) { return (each * shrink) * (each * shrink); };
    squares = larger(squares, half_block_sums(values + at, square));
  }
  const float length = std::sqrt(largest_lane(squares));
  const float longest = is_token ? kLongestTokenHalf : kLongestWeightHalf;
  const float least_scale = peak * std::max(length * (1 / longest), 1 / 127.f);
  const uint32_t rounded_up = (load<uint32_t>(&least_scale) + 0xffff) & 0xffff0000;
  const float scale = load<float>(&rounded_up), gain = 1 / scale;
  for (int at = 0; at < size; at += kLanes) {
    store(values + at, load(values + at) * gain + kRounder - kRounder);
  }
  for (int at = 0; at < size; ++at) bytes[at] = int8_t(int32_t(values[at]));
  return scale;
}

inline void quantize_token_group(float* values, int size, TokenGroup& to) {
  // Both sides' rotations lengthen them by the root of `size`.
  to.scale = round_group<true>(values, size, to.values) / size;
  to.offset = 0;
  for (int block = 0; block < size / kBlock; ++block) {
    const Floats sums = half_block_sums(values + block * kBlock, [](Floats each) { return each; });
    for (int half = 0; half < 2; ++half) {
      const int32_t offset = -kZeroPoint * int32_t(sums[2 * half]);
      to.block_offsets[block][half] = uint16_t(offset);
      to.offset += offset;
    }
  }
}

inline void quantize_panel(const Matrix& floats, int panel, uint8_t* panels) {
  const Groups groups(floats.inputs);
  uint8_t* to = panels + panel * groups.bytes() * groups.count;
  for (int first = 0; first < floats.inputs; first += groups.size, to += groups.bytes()) {
    const int count = std::min(groups.size, floats.inputs - first);
    for (int channel = 0; channel < kPanel; ++channel) {
      alignas(kCacheLine) float values[kWidestGroup];
      int8_t bytes[kWidestGroup];
      const int64_t output = panel * kPanel + channel;
      const int known = output < floats.outputs ? count : 0;
      if (known)
        read_floats(floats.weights, floats.type, output * floats.inputs + first, known, values);
      std::fill(values + known, values + groups.size, 0);
      const float scale = round_group<false>(values, groups.size, bytes);
      for (int at = 0; at < groups.size; at += kStep) {
        store(to + at * kPanel + channel * kStep, load<uint32_t>(bytes + at) ^ 0x80808080);
      }
      store(to + groups.size * kPanel + 2 * channel, uint16_t(load<uint32_t>(&scale) >> 16));
    }
  }
}

// One output's weights as floats, which is how an embedding table is read.
inline void read_int8_row(const Matrix& matrix, int64_t output, float* to) {
  const Groups groups(matrix.inputs);
  const int channel = output % kPanel;
  const uint8_t* from = static_cast<const uint8_t*>(matrix.weights);
  from += output / kPanel * groups.count * groups.bytes();
  for (int first = 0; first < matrix.inputs; first += groups.size, from += groups.bytes()) {
    const auto* scales = reinterpret_cast<const Bfloat16*>(from + groups.size * kPanel);
    const float scale = widen(scales + channel, 1)[0] / groups.size;
    alignas(kCacheLine) float values[kWidestGroup];
    for (int at = 0; at < groups.size; ++at) {
      values[at] = from[(at / kStep * kPanel + channel) * kStep + at % kStep] - kZeroPoint;
    }
    rotate(values, groups.size);
    for (int at = 0; at < std::min(groups.size, matrix.inputs - first); ++at) {
      to[first + at] = values[at] * scale;
    }
  }
}

}  // namespace ahsd
