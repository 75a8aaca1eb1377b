// Attention for trees and ragged rows, read from the cache in place.
//
// A query's result depends only on the keys that it sees, and not on the cells where they lie or on
// the other queries. Scores add up channel by channel. Values add up cell by cell, which for a
// token's ancestors is the order of their positions, and a hidden cell adds exactly zero.
#pragma once

#include "rowwise.h"
#include "team.h"

namespace ahsd {

constexpr int kStripVectors = kRegisters == 32 ? 4 : 2, kStripQueries = 6;
constexpr int kStrip = kStripVectors * kLanes;  // the keys, or the channels, of one tile
constexpr int kMostQueries = 48;                // that share one reading of the cache

// sums[query] += factors[query][at] * strips[at], for each `at` below `depth` in turn.
template <int width>
void add_strips(const float* factors, int64_t factor_stride, const float* strips,
                int64_t strip_stride, int depth, float* sums, int64_t sum_stride) {
  Floats tile[width][kStripVectors];
  AHSD_UNROLL
  for (int query = 0; query < width; ++query) {
    AHSD_UNROLL
    for (int part = 0; part < kStripVectors; ++part)
      tile[query][part] = load(sums + query * sum_stride + part * kLanes);
  }
  for (int at = 0; at < depth; ++at, strips += strip_stride) {
    AHSD_UNROLL
    for (int query = 0; query < width; ++query) {
      const Floats factor = broadcast(factors[query * factor_stride + at]);
      AHSD_UNROLL
      for (int part = 0; part < kStripVectors; ++part) {
        tile[query][part] = multiply_add(factor, load(strips + part * kLanes), tile[query][part]);
      }
    }
  }
  AHSD_UNROLL
  for (int query = 0; query < width; ++query) {
    AHSD_UNROLL
    for (int part = 0; part < kStripVectors; ++part)
      store(sums + query * sum_stride + part * kLanes, tile[query][part]);
  }
}

inline void add_strips(int queries, const float* factors, int64_t factor_stride,
                       const float* strips, int64_t strip_stride, int depth, float* sums,
                       int64_t sum_stride) {
  const Split tiles(queries, kStripQueries);
  for (int tile = 0; tile < tiles.pieces; ++tile) {
    const int first = tiles.start(tile);
    with_width<kStripQueries>(tiles.length(tile), [&](auto width) {
      add_strips<width>(factors + first * factor_stride, factor_stride, strips, strip_stride, depth,
                        sums + first * sum_stride, sum_stride);
    });
  }
}

// The cells that one token sees.
struct View {
  const Token& token;
  const uint8_t* ancestry;
  int earliest;  // position

  View(const Token& token, const uint8_t* flags, int window)
      : token(token),
        ancestry(flags + token.ancestry),
        earliest(window ? std::max(token.position - window + 1, 0) : 0) {}

  int first_cell() const { return std::min(earliest, token.trunk_end); }

  // Calls `visit(cell, position)` for each guess past the trunk. A hidden one has position -1.
  template <class Visit>
  void each_guess(Visit visit) const {
    for (int cell = token.trunk_end, next = cell; cell <= token.cell; ++cell) {
      const int position = ancestry[cell - token.trunk_end] ? next++ : -1;
      visit(cell, position >= earliest ? position : -1);
    }
  }
};

// Turns the scores of cells `begin` to `end` into unnormalized weights, and returns their total.
inline float softmax(const View& view, float* scores, int begin, int end) {
  std::fill(scores + begin, scores + view.first_cell(), -INFINITY);
  std::fill(scores + view.token.cell + 1, scores + end, -INFINITY);
  view.each_guess([&](int cell, int position) {
    if (position < 0) scores[cell] = -INFINITY;
  });
  Floats peaks = broadcast(-INFINITY), totals{};
  for (int cell = begin; cell < end; cell += kLanes) peaks = larger(load(scores + cell), peaks);
  const float peak = largest_lane(peaks);
  for (int cell = begin; cell < end; cell += kLanes) {
    store(scores + cell, exponential(load(scores + cell) - peak));
  }
  // A weight joins the lane of its position, so that it sums alike as a guess and once committed.
  int cell = begin;
  for (; cell + kLanes <= view.token.trunk_end; cell += kLanes) totals += load(scores + cell);
  float lanes[kLanes];
  store(lanes, totals);
  for (; cell < view.token.trunk_end; ++cell) lanes[cell % kLanes] += scores[cell];
  view.each_guess([&](int guess, int position) {
    if (position >= 0) lanes[position % kLanes] += scores[guess];
  });
  return sum_of_lanes(load(lanes));
}

// One worker's scratch, for the queries of some tokens of one row that share a key head.
class Attender {
 public:
  Attender(int most_queries, int head_size, int span)
      : size_(head_size),
        padded_(round_up(head_size, kStrip)),
        queries_(most_queries, head_size),
        scores_(most_queries, span + kStrip),
        mixed_(most_queries, padded_),
        tile_(1, kStrip * padded_) {}

  float* query(int index) const { return queries_[index]; }
  const float* result(int index) const { return mixed_[index]; }

  // Each token has `group` queries in a row. `keys` and `values` are [cells, head size].
  template <class Number>
  void attend(const Token* tokens, int count, int group, const uint8_t* ancestry, int window,
              const Number* keys, const Number* values) const {
    const int queries = count * group;
    int begin = INT32_MAX, end = 0;
    for (const Token* token = tokens; token < tokens + count; ++token) {
      begin = std::min(begin, View(*token, ancestry, window).first_cell() / kLanes * kLanes);
      end = std::max(end, token->cell + 1);
    }
    for (int cell = begin; cell < end; cell += kStrip) {
      const Number* next = cell + kStrip < end ? keys + int64_t{cell + kStrip} * size_
                                               : values + int64_t{begin} * size_;
      transpose_keys(keys + int64_t{cell} * size_, std::min(kStrip, end - cell), next);
      for (int query = 0; query < queries; ++query) std::fill_n(scores_[query] + cell, kStrip, 0);
      add_strips(queries, queries_[0], queries_.stride(), tile_[0], kStrip, size_,
                 scores_[0] + cell, scores_.stride());
    }
    for (int query = 0; query < queries; ++query) {
      const View view(tokens[query / group], ancestry, window);
      total(query) = softmax(view, scores_[query], begin, round_up(end, kLanes));
      std::fill_n(mixed_[query], padded_, 0);
    }
    for (int cell = begin; cell < end; cell += kStrip) {
      const int depth = std::min(kStrip, end - cell);
      widen_values(values + int64_t{cell} * size_, depth);
      for (int channel = 0; channel < size_; channel += kStrip) {
        add_strips(queries, scores_[0] + cell, scores_.stride(), tile_[0] + channel, padded_, depth,
                   mixed_[0] + channel, mixed_.stride());
      }
    }
    for (int query = 0; query < queries; ++query) {
      const float share = 1 / total(query);
      for (int channel = 0; channel < size_; ++channel) mixed_[query][channel] *= share;
    }
  }

 private:
  float& total(int query) const { return queries_[query][0]; }  // the query is spent by then

  // To [head size, kStrip], so that a lane holds a key. It prefetches the tile at `next`.
  template <class Number>
  void transpose_keys(const Number* keys, int count, const Number* next) const {
    for (int first = 0; first < kStrip; first += kLanes) {
      for (int channel = 0; channel < size_; channel += kLanes) {
        Floats square[kLanes];
        const bool is_whole = first + kLanes <= count && channel + kLanes <= size_;
        AHSD_UNROLL
        for (int key = 0; key < kLanes; ++key) {
          const int at = (first + key) * size_ + channel;
          square[key] =
              is_whole ? widen(keys + at) : edge(keys, at, first + key < count, size_ - channel);
          prefetch<kL2>(next, (first * size_ + (channel + key) * kLanes) * sizeof(Number));
        }
        transpose(square);
        AHSD_UNROLL
        for (int at = 0; at < kLanes; ++at)
          store(tile_[0] + (channel + at) * kStrip + first, square[at]);
      }
    }
  }

  template <class Number>
  static __attribute__((noinline)) Floats edge(const Number* keys, int at, bool exists,
                                               int channels) {
    return exists ? widen(keys + at, channels) : Floats{};
  }

  template <class Number>
  void widen_values(const Number* values, int count) const {
    for (int cell = 0; cell < count; ++cell, values += size_) {
      float* row = tile_[0] + cell * padded_;
      int channel = 0;
      for (; channel < size_; channel += kLanes) {
        prefetch<kL2>(values + channel, kStrip * size_ * sizeof(Number));
        store(row + channel, widen(values + channel, size_ - channel));
      }
      for (; channel < padded_; channel += kLanes) store(row + channel, Floats{});
    }
  }

  int size_, padded_;
  Rows<float> queries_, scores_, mixed_, tile_;
};

}  // namespace ahsd
