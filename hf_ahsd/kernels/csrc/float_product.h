// Tokens times float weights, which are read where the model keeps them. Each lane adds its share
// of a row in order, whatever the tile, so a token's result does not depend on its neighbours.
#pragma once

#include "formats.h"

namespace ahsd {

constexpr int kFloatStep = 2 * kLanes;  // inputs; a register of 16-bit weights
constexpr int kFloatRows = kRegisters == 32 ? 4 : 2, kFloatTokens = 6;
// A row is multiplied in slabs of this many inputs, so that the tokens stay in the L2 cache.
constexpr int kSlab = 2048;

// How a step of weights meets a step of a token: in `kParts` registers of each.
template <class Weight>
struct FloatDot {
  static constexpr int kParts = 2;

  static void arrange(const float* step, float* to) { std::copy_n(step, kFloatStep, to); }
  static AHSD_INLINE Floats weights(const Weight* step, int part) { return widen(step + part * kLanes); }
  static AHSD_INLINE Floats add(Floats a, Floats b, Floats sums) { return multiply_add(a, b, sums); }
};

#if defined(__AVX512BF16__)

// Twice the speed of fp32 on AMD's cores. Tokens are rounded to bf16, as torch rounds them.
template <>
struct FloatDot<Bfloat16> {
  static constexpr int kParts = 1;

  static void arrange(const float* step, float* to) {
    convert(step, kFloatStep, reinterpret_cast<Bfloat16*>(to));
  }
  static AHSD_INLINE Floats weights(const Bfloat16* step, int) { return load(step); }
  static AHSD_INLINE Floats add(Floats a, Floats b, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }
};

#else

// A shift widens the even weights and a mask the odd ones, so tokens are sorted in the same way.
template <>
struct FloatDot<Bfloat16> : FloatDot<float> {
  static void arrange(const float* step, float* to) {
    for (int lane = 0; lane < kLanes; ++lane) {
      to[lane] = step[2 * lane];
      to[kLanes + lane] = step[2 * lane + 1];
    }
  }
  static AHSD_INLINE Floats weights(const Bfloat16* step, int part) {
    return Floats(part ? load<Words>(step) & 0xffff0000 : load<Words>(step) << 16);
  }
};

#endif

// `values` are padded with zeros to whole steps.
template <class Weight>
void arrange_token(const float* values, int inputs, float* to) {
  for (int at = 0; at < inputs; at += kFloatStep, to += FloatDot<Weight>::kParts * kLanes) {
    FloatDot<Weight>::arrange(values + at, to);
  }
}

template <int width, class Weight>
AHSD_INLINE void float_step(const Weight* const (&rows)[kFloatRows], int input, const float* tokens,
                            int64_t stride, Floats (&sums)[width][kFloatRows]) {
  using Dot = FloatDot<Weight>;
  AHSD_UNROLL
  for (int part = 0; part < Dot::kParts; ++part) {
    Floats weights[kFloatRows];
    AHSD_UNROLL
    for (int row = 0; row < kFloatRows; ++row) weights[row] = Dot::weights(rows[row] + input, part);
    AHSD_UNROLL
    for (int token = 0; token < width; ++token) {
      const Floats values = load(tokens + token * stride + part * kLanes);
      AHSD_UNROLL
      for (int row = 0; row < kFloatRows; ++row) {
        sums[token][row] = Dot::add(weights[row], values, sums[token][row]);
      }
    }
  }
}

// Adds `length` inputs' products to `outputs`. Meanwhile it prefetches, `ahead` bytes on, the
// steps from `first_fetched` to `end_fetched`.
template <int width, class Weight>
__attribute__((noinline)) void float_tile(const Weight* const (&rows)[kFloatRows], int row_count, int length,
                const float* tokens, int64_t stride, float* outputs, int64_t output_stride,
                int64_t ahead, int turn, int turns) {
  Floats sums[width][kFloatRows] = {};
  int input = 0;
  for (; input + kFloatStep <= length; input += kFloatStep) {
    if (turn-- == 0) {
      turn = turns - 1;
      AHSD_UNROLL
      for (const Weight* row : rows) {
        for (size_t at = 0; at < kFloatStep * sizeof(Weight); at += kCacheLine) prefetch(row + input, ahead + at);
      }
    }
    float_step<width>(rows, input, tokens, stride, sums);
    tokens += FloatDot<Weight>::kParts * kLanes;
  }
  if (input < length) {
    Weight padded[kFloatRows][kFloatStep] = {};
    const Weight* ends[kFloatRows];
    for (int row = 0; row < kFloatRows; ++row) {
      std::copy(rows[row] + input, rows[row] + length, padded[row]);
      ends[row] = padded[row];
    }
    float_step<width>(ends, 0, tokens, stride, sums);
  }
  AHSD_UNROLL
  for (int token = 0; token < width; ++token) {
    AHSD_UNROLL
    for (int row = 0; row < kFloatRows; ++row) {
      if (row < row_count) outputs[token * output_stride + row] += sum_of_lanes(sums[token][row]);
    }
  }
}

// Adds the products of the rows from `begin` to `end` to those columns of `outputs`.
template <class Weight>
void float_rows(const Matrix& matrix, int begin, int end, const float* tokens, int64_t stride,
                int count, float* outputs, int64_t output_stride) {
  const Split tiles(count, kFloatTokens);
  const int64_t inputs = matrix.inputs, ahead = kFloatRows * inputs * sizeof(Weight);
  for (int slab = 0; slab < inputs; slab += kSlab) {
    const int length = std::min(kSlab, matrix.inputs - slab);
    for (int first_row = begin; first_row < end; first_row += kFloatRows) {
      const Weight* rows[kFloatRows];
      for (int row = 0; row < kFloatRows; ++row) {
        rows[row] = static_cast<const Weight*>(matrix.weights) + std::min(first_row + row, end - 1) * inputs + slab;
      }
      for (int tile = 0; tile < tiles.pieces; ++tile) {
        const int first = tiles.start(tile);
        with_width<kFloatTokens>(tiles.length(tile), [&](auto width) {
          float_tile<width>(rows, end - first_row, length, tokens + first * stride, stride,
                            outputs + first * output_stride + first_row, output_stride, ahead, tile, tiles.pieces);
        });
      }
    }
    tokens += kSlab / 2 * FloatDot<Weight>::kParts;
  }
}

}  // namespace ahsd
