// Attention for trees and ragged rows, read from the cache in place.
//
// A query's result depends only on the keys and values that it sees. Blocks cover fixed positions,
// and are added up in order within a span of a few. Spans are merged in order too, so threads can
// share them. A guess whose ancestors lie out of place gets a copy of its last blocks, in which
// they stand at their positions.
#pragma once

#include "attention_product.h"
#include "team.h"

namespace ahsd {

constexpr int kSpanBlocks = 4, kSpanCells = kSpanBlocks * kBlockCells;
constexpr int kMostQueries = 72;  // that share one reading of the cache
constexpr float kLog2E = 1.44269504f;

// For x <= 0. With degree 4 it is good to 5e-5, and with 7 to 1e-7.
template <int degree>
AHSD_INLINE Floats power_of_two(Floats x) {
  constexpr float kTaylor[] = {1,
                               0.69314718f,
                               0.24022651f,
                               0.055504109f,
                               0.009618129f,
                               0.0013333558f,
                               1.5403530e-4f,
                               1.5252734e-5f};
  // At -127 the exponent's bits are zero, and so is the result.
  const Floats bounded = larger(broadcast(-127), x), shifted = bounded + (kRounder + 127);
  const Floats rest = bounded - (shifted - (kRounder + 127));
  Floats series = broadcast(kTaylor[degree]);
  AHSD_UNROLL
  for (int term = degree - 1; term >= 0; --term) {
    series = multiply_add(series, rest, broadcast(kTaylor[term]));
  }
  return series * Floats(Words(shifted) << 23);
}

// A query's softmax over some positions, before it is divided by its total.
class Mixture {
 public:
  static int floats(int size) { return round_up(size, kStrip) + 2; }

  Mixture(float* memory, int size) : sums(memory), padded_(round_up(size, kStrip)) {}

  float* const sums;                             // of the weighted values
  float& peak() const { return sums[padded_]; }  // the score whose weight is 1
  float& total() const { return sums[padded_ + 1]; }

  void clear() const {
    std::fill_n(sums, padded_ + 2, 0);
    peak() = -INFINITY;
  }

  void raise_peak(float score) const {
    if (!(score > peak())) return;
    const Floats factor = power_of_two<7>(broadcast(peak() - score));
    for (int at = 0; at < padded_; at += kLanes) store(sums + at, load(sums + at) * factor);
    total() *= factor[0];
    peak() = score;
  }

  void merge(const Mixture& later) const {
    if (later.total() == 0) return;
    raise_peak(later.peak());
    const Floats factor = power_of_two<7>(broadcast(later.peak() - peak()));
    for (int at = 0; at < padded_; at += kLanes) {
      store(sums + at, multiply_add(load(later.sums + at), factor, load(sums + at)));
    }
    total() += later.total() * factor[0];
  }

  void add_sink(float score) const {
    raise_peak(score);
    total() += power_of_two<7>(broadcast(score - peak()))[0];
  }

  void write_result(int size, float* to) const {
    const float share = 1 / total();
    for (int at = 0; at < size; ++at) to[at] = sums[at] * share;
  }

 private:
  int padded_;
};

// Neighbouring tokens of one row, with the key head that `group` queries of each attend to.
struct Run {
  const Cache& cache;
  const Token* tokens;
  const uint8_t* ancestry;
  int count, group, layer, head, window;

  int queries() const { return count * group; }
  int earliest(const Token& token) const {
    return window ? std::max(token.position - window + 1, 0) : 0;
  }
  // The positions from the first that any of the tokens sees, to the one after the last.
  std::pair<int, int> positions() const {
    int first = INT32_MAX, end = 0;
    for (const Token* token = tokens; token < tokens + count; ++token) {
      first = std::min(first, earliest(*token));
      end = std::max(end, token->position + 1);
    }
    return {first, end};
  }
};

// One worker's scratch.
template <class Number>
class Attender {
 public:
  Attender(int most_queries, int size)
      : size_(size),
        padded_(round_up(size, kStrip)),
        floats_(kTileQueries, std::max(kBlockCells, padded_)),
        queries_(most_queries, padded_),
        weights_(most_queries, kBlockCells),
        scales_(2, most_queries),
        ends_(1, most_queries),
        copy_(1, Block::bytes(size)) {
    std::fill_n(copy_[0], Block::bytes(size), 0);
  }

  void set_query(int query, const float* channels, float scale) const {
    float* scaled = floats_[0];
    for (int at = 0; at < size_; ++at) scaled[at] = channels[at] * (scale * kLog2E);
    std::fill(scaled + size_, scaled + padded_, 0);
    query_scales()[query] = factor_scale<Number>(scaled, padded_);
    to_factors(scaled, padded_, query_scales()[query], queries_[query]);
  }

  // Fills one mixture for each query, in rows that are `stride` apart.
  void attend_span(const Run& run, int span, float* mixtures, int64_t stride) const {
    const Outputs outputs{mixtures, stride, size_};
    for (int query = 0; query < run.queries(); ++query) outputs[query].clear();
    const auto [first, end] = run.positions();
    const int blocks = ceil_div(end, kBlockCells);
    const int stop = std::min((span + 1) * kSpanBlocks, blocks);
    for (int index = std::max(span * kSpanBlocks, first / kBlockCells); index < stop; ++index) {
      attend_block(run, index, block_of(run, std::min(index + 1, blocks - 1)), outputs);
    }
  }

 private:
  using Block = HeadBlock<Number>;
  static constexpr int kPerWord = Block::kPerWord;
  static constexpr int kDegree = std::is_same_v<Number, float> ? 7 : 4;

  struct Outputs {
    float* start;
    int64_t stride;
    int size;

    Mixture operator[](int query) const { return {start + query * stride, size}; }
  };

  // What a token sees of one block.
  struct View {
    int first, end;
    bool needs_copy;

    View(const Run& run, const Token& token, int start)
        : first(std::max(run.earliest(token) - start, 0)),
          end(std::min(token.position + 1 - start, kBlockCells)),
          needs_copy(token.cell != token.position && token.trunk_end < start + end) {}

    // In int16, a weight of 0 hides any value, so tokens that see less can share a tile.
    bool joins(const View& next) const {
      const bool ends_agree = end == next.end || (kPerWord > 1 && first < std::min(end, next.end));
      return first == next.first && ends_agree && !needs_copy && !next.needs_copy;
    }
  };

  float* query_scales() const { return scales_[0]; }
  float* weight_scales() const { return scales_[1]; }

  static Block block_of(const Run& run, int index) {
    return {run.cache, run.tokens->slot, run.layer, run.head, index};
  }

  void attend_block(const Run& run, int index, const Block& next, const Outputs& outputs) const {
    const int start = index * kBlockCells;
    const Block block = block_of(run, index), copy(copy_[0], size_);
    bool has_trunk = false;
    for (int at = 0, end = 1; at < run.count; at = end++) {
      const Token& token = run.tokens[at];
      const View view(run, token, start);
      while (end < run.count && view.joins(View(run, run.tokens[end], start))) ++end;
      if (view.first >= view.end) continue;
      if (view.needs_copy) {
        if (!std::exchange(has_trunk, true))
          copy.copy_cells(block, std::max(token.trunk_end - start, 0));
        copy_ancestors(run, token, start, copy);
      }
      for (int each = at; each < end; ++each) {
        std::fill_n(ends_[0] + each * run.group, run.group, View(run, run.tokens[each], start).end);
      }
      const Block& seen = view.needs_copy ? copy : block;
      weigh(seen, view.first, at * run.group, (end - at) * run.group, outputs);
      mix(seen, next, view.first, at * run.group, (end - at) * run.group, outputs);
    }
  }

  int latest_end(int first_query, int count) const {
    return *std::max_element(ends_[0] + first_query, ends_[0] + first_query + count);
  }

  static void copy_ancestors(const Run& run, const Token& token, int start, const Block& to) {
    const uint8_t* flags = run.ancestry + token.ancestry;
    for (int cell = token.trunk_end, target = cell - start; cell <= token.cell; ++cell) {
      if (!flags[cell - token.trunk_end]) continue;
      if (0 <= target && target < kBlockCells) {
        to.copy_cell(block_of(run, cell / kBlockCells), cell % kBlockCells, target);
      }
      ++target;
    }
  }

  // Scores the queries against the keys in view, and leaves their weights in `weights_`.
  void weigh(const Block& block, int first_cell, int first_query, int count,
             const Outputs& outputs) const {
    const int words = Block::key_words(size_);
    const int begin = first_cell / kStrip * kStrip;
    each_query_tile(count, [&](int first, auto width, int tile, int tiles) {
      first += first_query;
      const WordRows queries{queries_[first], queries_.stride() / kPerWord};
      float* const scores = floats_[0];
      const int64_t stride = floats_.stride();
      for (int cell = begin, end = latest_end(first, width); cell < end; cell += kStrip) {
        const float *key_scales = block.key_scales() + cell, *scales = query_scales() + first;
        auto finish = [=](int row, int column, Floats sums) {
          store(scores + row * stride + cell + column,
                sums * load(key_scales + column) * scales[row]);
        };
        multiply_strip<Number, width>(queries, {block.key(cell), kPanelCells}, words,
                                      Lookahead(block.value(cell), words, tile, tiles), finish);
      }
      softmax(block, first_cell, first, width, outputs);
    });
  }

  // Each stage ends in a slow sum across lanes, so it is done for all rows before the next.
  void softmax(const Block& block, int first_cell, int first, int rows,
               const Outputs& outputs) const {
    const int begin = first_cell / kLanes * kLanes, *const ends = ends_[0] + first;
    auto end_of = [&](int row) { return round_up(ends[row], kLanes); };
    auto hide_edges = [&](int row, float value) {
      if (first_cell == begin && ends[row] == end_of(row)) return;
      std::fill(floats_[row] + begin, floats_[row] + first_cell, value);
      std::fill(floats_[row] + ends[row], floats_[row] + end_of(row), value);
    };
    float peaks[kTileQueries];
    for (int row = 0; row < rows; ++row) {
      const int end = end_of(row);
      hide_edges(row, -INFINITY);
      Floats lanes = broadcast(-INFINITY);
#pragma GCC unroll 4
      for (int cell = begin; cell < end; cell += kLanes)
        lanes = larger(load(floats_[row] + cell), lanes);
      peaks[row] = largest_lane(lanes);
    }
    const float* value_scales = block.value_scales();
    for (int row = 0; row < rows; ++row) {
      const Mixture mixture = outputs[first + row];
      mixture.raise_peak(peaks[row]);
      float *const scores = floats_[row], peak = mixture.peak();
      const int end = end_of(row);
      Floats totals{};
#pragma GCC unroll 4
      for (int cell = begin; cell < end; cell += kLanes) {
        const Floats weights = power_of_two<kDegree>(load(scores + cell) - peak);
        totals += weights;
        store(scores + cell, weights * load(value_scales + cell));
      }
      hide_edges(row, 0);  // a hidden cell's scale may be anything
      mixture.total() += sum_of_lanes(totals);
    }
    for (int row = 0; row < rows; ++row) {
      weight_scales()[first + row] =
          factor_scale<Number>(floats_[row] + begin, end_of(row) - begin);
    }
    for (int row = 0, latest = round_up(latest_end(first, rows), kLanes); row < rows; ++row) {
      Number* const weights = weights_[first + row];
      to_factors(floats_[row] + begin, end_of(row) - begin, weight_scales()[first + row],
                 weights + begin);
      std::fill(weights + end_of(row), weights + latest, 0);
    }
  }

  // Adds the weighted values. A strip may reach past the head's size, into sums that nothing reads.
  void mix(const Block& block, const Block& next, int first_cell, int first_query, int count,
           const Outputs& outputs) const {
    const int begin = first_cell / kPerWord * kPerWord;
    for (int line = 0; line < 8 * kBlockCells; line += kCacheLine)
      prefetch<kL2>(next.key_scales(), line);
    each_query_tile(count, [&](int first, auto width, int tile, int tiles) {
      first += first_query;
      const int words = ceil_div(latest_end(first, width) - begin, kPerWord);
      const WordRows weights{weights_[first] + begin, weights_.stride() / kPerWord};
      const float* scales = weight_scales() + first;
      for (int channel = 0; channel < size_; channel += kStrip) {
        float* const sums = outputs[first].sums + channel;
        auto finish = [=, stride = outputs.stride](int row, int column, Floats added) {
          float* to = sums + row * stride + column;
          store(to, multiply_add(added, broadcast(scales[row]), load(to)));
        };
        multiply_strip<Number, width>(
            weights, {block.value(begin, channel), size_}, words,
            Lookahead(next.key(0) + channel * kBlockCells, words, tile, tiles), finish);
      }
    });
  }

  int size_, padded_;
  Rows<float> floats_;
  Rows<Number> queries_, weights_;
  Rows<float> scales_;
  Rows<int> ends_;  // of each query's view of the block at hand
  Rows<uint8_t> copy_;
};

}  // namespace ahsd
