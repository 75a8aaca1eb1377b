// Tokens times float weights, which are read where the model keeps them. Each lane adds its share
// of a row in order, whatever the tile, so a token's result does not depend on its neighbours.
#pragma once

#include <array>

#include "formats.h"
#include "panel.h"

namespace ahsd {

constexpr int kFloatStep = 2 * kLanes;  // inputs; a register of 16-bit weights
constexpr int kFloatRows = kRegisters == 32 ? 4 : 2, kFloatTokens = 6;
// A row is multiplied in slabs of this many inputs, so that the tokens stay in the L1 cache.
constexpr int kSlab = 1024;

// How a step of weights meets a step of a token: in `kParts` registers of each.
template <class Weight>
struct FloatDot {
  static constexpr int kParts = 2;

  static void arrange(const float* step, float* to) { std::copy_n(step, kFloatStep, to); }
  static AHSD_INLINE Floats weights(const Weight* step, int part) {
    return widen(step + part * kLanes);
  }
  static AHSD_INLINE Floats add(Floats a, Floats b, Floats sums) {
    return multiply_add(a, b, sums);
  }
};

#if defined(AHSD_BF16)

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

// Tokens lie tile by tile, and within a tile step by step, so that a kernel reads one stream.
// `values` are padded with zeros to whole steps.
template <class Weight>
void arrange_token(const float* values, int inputs, Slice slice, int token, int count,
                   float* tokens) {
  constexpr int kStepFloats = FloatDot<Weight>::kParts * kLanes;
  const Split tiles(count, kFloatTokens);
  const int tile = tiles.piece_of(token);
  float* to = tokens + tiles.start(tile) * int64_t{round_up(inputs, kFloatStep)} +
              (token - tiles.start(tile)) * kStepFloats;
  const int stride = tiles.length(tile) * kStepFloats;
  for (int at = slice.first; at < slice.end; at += kFloatStep) {
    FloatDot<Weight>::arrange(values + at, to + at / kFloatStep * stride);
  }
}

template <class Weight>
using TileRows = std::array<const Weight*, kFloatRows>;

template <int width, class Weight>
AHSD_INLINE void float_step(TileRows<Weight> rows, int input, const float* tokens,
                            Floats (&sums)[width][kFloatRows]) {
  using Dot = FloatDot<Weight>;
  AHSD_UNROLL
  for (int part = 0; part < Dot::kParts; ++part) {
    asm("" ::: "memory");  // or the compiler keeps the loaded weights, and spills the sums
    Floats weights[kFloatRows];
    AHSD_UNROLL
    for (int row = 0; row < kFloatRows; ++row) weights[row] = Dot::weights(rows[row] + input, part);
    AHSD_UNROLL
    for (int token = 0; token < width; ++token) {
      const Floats values = load(tokens + (token * Dot::kParts + part) * kLanes);
      AHSD_UNROLL
      for (int row = 0; row < kFloatRows; ++row) {
        sums[token][row] = Dot::add(weights[row], values, sums[token][row]);
      }
    }
  }
}

// Lane i gets the sum of the lanes of `rows[i]`.
AHSD_INLINE Floats sum_each(const Floats (&rows)[kFloatRows]) {
  auto merge = [](auto partners, Floats a, Floats b) {
    return partners.lowers(a, b) + partners.uppers(a, b);
  };
  Floats merged = merge(Partners<1>{}, rows[0], rows[1]);
  if constexpr (kFloatRows == 4) {
    merged = merge(Partners<2>{}, merged,
                   merge(Partners<1>{}, rows[kFloatRows - 2], rows[kFloatRows - 1]));
  }
  return fold<kFloatRows>(merged);
}

// The tiles that read the same rows take turns to prefetch, so that memory never idles.
struct Turn {
  int index, count;
};

// Adds the products of `length` inputs to `totals`, from `column` on. On its turns it prefetches
// the rows that lie `ahead` bytes on.
template <int width, class Weight>
__attribute__((noinline)) void float_tile(const TileRows<Weight>& starts, int length,
                                          const float* tokens, int64_t ahead, Turn turn,
                                          Totals* totals, int column) {
  const TileRows<Weight> rows = starts;
  Floats sums[width][kFloatRows] = {};
  int input = 0;
  for (int wait = turn.index; input + kFloatStep <= length; input += kFloatStep) {
    if (wait-- == 0) {
      wait = turn.count - 1;
      AHSD_UNROLL
      for (const Weight* row : rows) {
        for (size_t at = 0; at < kFloatStep * sizeof(Weight); at += kCacheLine)
          prefetch<kL2>(row + input, ahead + at);
      }
    }
    // A checkpoint's rows are seldom aligned, and a load that spans two lines misses slowly.
    AHSD_UNROLL
    for (const Weight* row : rows) prefetch<kL1>(row + input, 4 * kCacheLine);
    float_step<width>(rows, input, tokens, sums);
    tokens += width * FloatDot<Weight>::kParts * kLanes;
  }
  if (input < length) {
    Weight padded[kFloatRows][kFloatStep] = {};
    TileRows<Weight> ends;
    for (int row = 0; row < kFloatRows; ++row) {
      for (int at = 0; at < kFloatStep; ++at) {
        if (input + at < length) padded[row][at] = starts[row][input + at];
      }
      ends[row] = padded[row];
    }
    float_step<width>(ends, 0, tokens, sums);
  }
  AHSD_UNROLL
  for (int token = 0; token < width; ++token) {
    const Floats each = sum_each(sums[token]);
    AHSD_UNROLL
    for (int row = 0; row < kFloatRows; ++row) totals[token][column + row] += each[row];
  }
}

// A slab of a tile of tokens stays in the L1 cache while the panel's rows pass.
template <class Weight>
void float_panel(const Matrix& matrix, int panel, const float* tokens, int count, Totals* totals) {
  const Split tiles(count, kFloatTokens);
  const int64_t inputs = matrix.inputs, padded = round_up(matrix.inputs, kFloatStep);
  const int first_row = panel * kPanel, last_row = std::min(first_row + kPanel, matrix.outputs) - 1;
  for (int slab = 0; slab < inputs; slab += kSlab) {
    const int length = std::min(kSlab, matrix.inputs - slab);
    const int64_t ahead = (slab + kSlab < inputs ? kSlab : kPanel * inputs - slab) * sizeof(Weight);
    for (int tile = 0; tile < tiles.pieces; ++tile) {
      const int first = tiles.start(tile), width = tiles.length(tile);
      const float* own = tokens + first * padded + slab / 2 * FloatDot<Weight>::kParts * width;
      for (int row = first_row; row <= last_row; row += kFloatRows) {
        TileRows<Weight> rows;
        for (int at = 0; at < kFloatRows; ++at) {
          rows[at] = static_cast<const Weight*>(matrix.weights) +
                     std::min(row + at, last_row) * inputs + slab;
        }
        with_width<kFloatTokens>(width, [&](auto known) {
          float_tile<known>(rows, length, own, ahead, {tile, tiles.pieces}, totals + first,
                            row - first_row);
        });
      }
    }
  }
}

// For weights that lie as [inputs, outputs], and tokens that lie one after another.
template <class Weight>
void transposed_panel(const Matrix& matrix, int panel, const float* tokens, int count,
                      Totals* totals) {
  constexpr int kVectors = kPanel / kLanes, kTokens = std::max(3 * kRegisters / 4 / kVectors, 1);
  constexpr int kRowsAhead = 16;
  const int outputs = std::min(kPanel, matrix.outputs - panel * kPanel);
  for (int first = 0; first < count; first += kTokens) {
    with_width<kTokens>(std::min(kTokens, count - first), [&](auto known) {
      constexpr int width = known;
      Floats sums[width][kVectors] = {};
      const Weight* row = static_cast<const Weight*>(matrix.weights) + panel * kPanel;
      for (int64_t input = 0; input < matrix.inputs; ++input) {
        const Weight* weights = row + input * matrix.outputs;
        prefetch<kL1>(weights, kRowsAhead * matrix.outputs * sizeof(Weight));
        AHSD_UNROLL
        for (int at = 0; at < kVectors; ++at) {
          if (at * kLanes >= outputs) break;
          const Floats own = widen(weights + at * kLanes, outputs - at * kLanes);
          AHSD_UNROLL
          for (int token = 0; token < width; ++token) {
            const float value = tokens[(first + token) * int64_t{matrix.inputs} + input];
            sums[token][at] = multiply_add(own, broadcast(value), sums[token][at]);
          }
        }
      }
      std::memcpy(totals + first, sums, sizeof sums);
    });
  }
}

}  // namespace ahsd
