// The product of a few queries with a block's keys, or of their weights with its values.
#pragma once

#include "cache.h"

namespace ahsd {

constexpr int kStripVectors = 2, kStrip = kStripVectors * kLanes;  // the columns of one tile
constexpr int kTileQueries = kRegisters == 32 ? 12 : 6;

// Adds the products of the numbers in each word.
AHSD_INLINE Floats add_products(Floats sums, Floats a, Floats b) {
  return multiply_add(a, b, sums);
}

AHSD_INLINE Ints add_products(Ints sums, Ints a, Ints b) {
#if defined(AHSD_VNNI) && defined(AHSD_AVX512)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(AHSD_VNNI)
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#elif defined(AHSD_AVX512)
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(AHSD_AVX2)
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(AHSD_NEON)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  auto low = [](Ints words) { return Ints(Words(words) << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// Of a query, or of its weights, as the factors of a product. `count` is a multiple of the lanes.
template <class Number>
AHSD_INLINE float factor_scale(const float* numbers, int count) {
  if constexpr (std::is_same_v<Number, float>) return 1;
  Floats totals{}, peaks{};
#pragma GCC unroll 4
  for (int at = 0; at < count; at += kLanes) {
    const Floats sizes = absolute(load(numbers + at));
    totals += sizes;
    peaks = larger(sizes, peaks);
  }
  // The factors' sizes add up to less than this, so no sum of products leaves 32 bits.
  const float most_in_all = (1 << (31 - kStateBits)) - count - 64;
  const float least = std::max(largest_lane(peaks) * (1.f / INT16_MAX), 0x1p-120f);
  return std::max(sum_of_lanes(totals) / most_in_all, least);
}

AHSD_INLINE void to_factors(const float* from, int count, float, float* to) {
  for (int at = 0; at < count; at += kLanes) store(to + at, load(from + at));
}

AHSD_INLINE void to_factors(const float* from, int count, float scale, int16_t* to) {
  // A scale that is not finite hands that on to the result.
  if (!std::isfinite(scale)) return void(std::fill_n(to, count, 0));
  const Floats inverse = broadcast(1 / scale);
#pragma GCC unroll 4
  for (int at = 0; at < count; at += kLanes) {
    store_low_halves(to + at, Words(multiply_add(load(from + at), inverse, broadcast(kRounder))));
  }
}

// Rows of 32-bit words.
struct WordRows {
  const void* start;
  int64_t stride;  // in words

  const uint8_t* at(int64_t row, int column = 0) const {
    return static_cast<const uint8_t*>(start) + 4 * (row * stride + column);
  }
};

// The tiles that read a strip each prefetch a share of a later one, so that memory never idles.
struct Lookahead {
  const void* start;
  int offset, per_step;  // in bytes

  Lookahead(const void* strip, int steps, int tile, int tiles)
      : start(strip),
        offset(4 * kStrip * steps * tile / tiles),
        per_step(ceil_div(4 * kStrip, tiles)) {}
};

// For `width` rows of factors and one strip of columns, it adds up `steps` words in their order,
// and calls `finish(row, column, sums)`.
template <class Number, int width, class Finish>
AHSD_INLINE void multiply_strip(WordRows factors, WordRows columns, int steps, Lookahead ahead,
                                Finish finish) {
  using Vector = std::conditional_t<std::is_same_v<Number, float>, Floats, Ints>;
  Vector sums[width][kStripVectors];
  AHSD_UNROLL
  for (int row = 0; row < width; ++row) {
    AHSD_UNROLL
    for (int at = 0; at < kStripVectors; ++at) sums[row][at] = Vector{};
  }
#pragma GCC unroll 4
  for (int64_t step = 0; step < steps; ++step) {
    for (int line = 0; line < 4 * kStrip; line += kCacheLine) {
      prefetch<kL2>(ahead.start, ahead.offset + step * ahead.per_step + line);
    }
    Vector strip[kStripVectors];
    AHSD_UNROLL
    for (int at = 0; at < kStripVectors; ++at)
      strip[at] = load<Vector>(columns.at(step, at * kLanes));
    AHSD_UNROLL
    for (int row = 0; row < width; ++row) {
      const Vector factor = Vector(Ints{} + load<int32_t>(factors.at(row, step)));
      AHSD_UNROLL
      for (int at = 0; at < kStripVectors; ++at) {
        sums[row][at] = add_products(sums[row][at], factor, strip[at]);
      }
    }
  }
  AHSD_UNROLL
  for (int row = 0; row < width; ++row) {
    AHSD_UNROLL
    for (int at = 0; at < kStripVectors; ++at) {
      finish(row, at * kLanes, __builtin_convertvector(sums[row][at], Floats));
    }
  }
}

// Calls `run(first, width, tile, tiles)` for each tile of `count` queries, with the width as a
// constant.
template <class Run>
AHSD_INLINE void each_query_tile(int count, Run run) {
  const Split tiles(count, kTileQueries);
  for (int tile = 0; tile < tiles.pieces; ++tile) {
    with_width<kTileQueries>(
        tiles.length(tile), [&](auto width) { run(tiles.start(tile), width, tile, tiles.pieces); });
  }
}

}  // namespace ahsd
