// What each format of weights does, and tokens in the form that a matrix's product reads.
#pragma once

#include "block4_product.h"
#include "float_product.h"
#include "team.h"

namespace ahsd {

// The most tokens that meet a panel at once, so that their activations stay in the cache.
constexpr int kStack = 72;
constexpr int kLongestChunk = 512;

// The tokens that share one reading of the weights. A stack keeps about four cores busy for as
// long as the memory needs to deliver a panel, so more cores need more stacks.
constexpr int chunk_for(int threads) {
  return std::min(kStack * ceil_div(threads, 4), kLongestChunk);
}

// Calls `run(row, slice)` for all of the rows. With fewer rows than threads, each is cut into
// slices that can be rounded on their own, unless they have to stay whole.
template <class Run>
void share_slices(Worker& worker, int rows, int size, bool stay_whole, Run run) {
  const int groups = ceil_div(size, kWidestGroup), threads = stay_whole ? 1 : worker.threads;
  const Split slices(groups, ceil_div(groups, ceil_div(threads, std::max(rows, 1))));
  worker.share(rows * slices.pieces, [&](int task) {
    const int slice = task % slices.pieces, end = slices.start(slice + 1) * kWidestGroup;
    run(task / slices.pieces, Slice{slices.start(slice) * kWidestGroup, std::min(end, size)});
  });
}

// A token's place: it is number `index` of the `count` tokens from `first` on, which share a
// product.
struct Seat {
  int first, index, count;
};

template <class Weight>
struct FloatFormat {
  static constexpr bool kHasOwnTokens = false, kReorders = false;

  static int64_t bytes(const Matrix& matrix) {
    return int64_t{matrix.outputs} * matrix.inputs * sizeof(Weight);
  }

  static void prepare(const Matrix& matrix, const float* row, Slice slice, const Seat* seats,
                      int count, void* tokens) {
    for (const Seat* seat = seats; seat < seats + count; ++seat) {
      float* const to = from(matrix, tokens, seat->first);
      if (matrix.is_transposed) {
        float* const own = to + int64_t{seat->index} * matrix.inputs;
        std::copy_n(row + slice.first, slice.size(), own + slice.first);
      } else {
        arrange_token<Weight>(row, matrix.inputs, slice, seat->index, seat->count, to);
      }
    }
  }

  static void multiply(const Matrix& matrix, int panel, void* tokens, int first, int count,
                       Totals* totals) {
    const auto product = matrix.is_transposed ? transposed_panel<Weight> : float_panel<Weight>;
    product(matrix, panel, from(matrix, tokens, first), count, totals);
  }

 private:
  static float* from(const Matrix& matrix, void* tokens, int64_t first) {
    return static_cast<float*>(tokens) + first * round_up(matrix.inputs, kBlock);
  }
};

template <int bits>
struct QuantizedFormat {
  static constexpr bool kHasGains = bits == 4, kHasOwnTokens = kHasGains, kReorders = false;

  static int64_t bytes(const Matrix& matrix) {
    const Groups groups(matrix.inputs);
    const int64_t panels = ceil_div(matrix.outputs, kPanel);
    return before_panels(matrix) + panels * groups.count * groups.bytes(bits);
  }

  static void prepare(const Matrix& matrix, const float* row, Slice slice, const Seat* seats,
                      int count, void* tokens) {
    const Groups groups(matrix.inputs);
    const auto* gains = static_cast<const Bfloat16*>(matrix.weights);
    for (int input = slice.first; input < slice.end;) {
      const int group = input / groups.size;
      alignas(kCacheLine) float values[kWidestGroup];
      for (int at = 0; at < groups.size; at += kLanes, input += kLanes) {
        const Floats inputs = load(row + input);
        store(values + at, kHasGains ? inputs * widen(gains + input) : inputs);
      }
      auto place = [&](const Seat& seat) -> TokenGroup& {
        return from(groups, tokens, seat.first)[group * seat.count + seat.index];
      };
      quantize_token_group(values, groups.size, place(seats[0]));
      for (int other = 1; other < count; ++other) place(seats[other]) = place(seats[0]);
    }
  }

  static void multiply(const Matrix& matrix, int panel, void* tokens, int first, int count,
                       Totals* totals) {
    const Groups groups(matrix.inputs);
    const uint8_t* panels = static_cast<const uint8_t*>(matrix.weights) + before_panels(matrix);
    quantized_panel<bits>(panels, groups, panel, from(groups, tokens, first), count, totals);
  }

 private:
  static int before_panels(const Matrix& matrix) { return kHasGains ? gain_bytes(matrix) : 0; }
  static TokenGroup* from(Groups groups, void* tokens, int64_t first) {
    return static_cast<TokenGroup*>(tokens) + first * groups.count;
  }
};

// If it `reorders`, its header is followed by the input that stands in each place of its blocks.
template <bool reorders>
struct Block4Format {
  static constexpr bool kHasOwnTokens = reorders, kReorders = reorders;

  static int64_t bytes(const Matrix& matrix) {
    return before_panel(matrix, ceil_div(matrix.outputs, kPanel));
  }

  static void prepare(const Matrix& matrix, const float* row, Slice slice, const Seat* seats,
                      int count, void* tokens) {
    const auto* order = reinterpret_cast<const uint32_t*>(header(matrix) + 1);
    for (int input = slice.first; input < slice.end; input += kBlock) {
      float gathered[kBlock];
      for (int at = 0; reorders && at < kBlock; ++at) {  // the order comes from a file
        gathered[at] = row[std::min<uint32_t>(order[input + at], matrix.inputs - 1)];
      }
      TokenBlock rounded;
      quantize_token_block(reorders ? gathered : row + input, rounded);
      for (const Seat* seat = seats; seat < seats + count; ++seat) {
        from(matrix, tokens, seat->first)[input / kBlock * seat->count + seat->index] = rounded;
      }
    }
  }

  static void multiply(const Matrix& matrix, int panel, void* tokens, int first, int count,
                       Totals* totals) {
    const auto* own = static_cast<const uint8_t*>(matrix.weights) + before_panel(matrix, panel);
    block4_panel(*header(matrix), reinterpret_cast<const Block4*>(own), blocks(matrix),
                 from(matrix, tokens, first), count, totals);
  }

 private:
  static int blocks(const Matrix& matrix) { return ceil_div(matrix.inputs, kBlock); }
  static const Block4Header* header(const Matrix& matrix) {
    return static_cast<const Block4Header*>(matrix.weights);
  }
  static int64_t before_panel(const Matrix& matrix, int64_t panel) {
    const int64_t order = reorders ? kBlock * sizeof(uint32_t) : 0;
    return sizeof(Block4Header) + blocks(matrix) * (order + panel * sizeof(Block4));
  }
  static TokenBlock* from(const Matrix& matrix, void* tokens, int64_t first) {
    return static_cast<TokenBlock*>(tokens) + first * blocks(matrix);
  }
};

struct Format {
  // If so, each matrix needs the tokens prepared for itself.
  bool has_own_tokens;
  // If so, it prepares only whole rows.
  bool reorders;
  int64_t (*bytes)(const Matrix&);
  // Puts a slice of one token into several seats. `row` is padded with zeros to a whole block.
  void (*prepare)(const Matrix&, const float* row, Slice slice, const Seat* seats, int count,
                  void* tokens);
  // Adds one panel's products to the totals of the `count` tokens from `first` on.
  void (*multiply)(const Matrix&, int panel, void* tokens, int first, int count, Totals*);
};

template <class Kind>
constexpr Format kFormat{Kind::kHasOwnTokens, Kind::kReorders, Kind::bytes, Kind::prepare,
                         Kind::multiply};

// In the order of `Type`.
inline constexpr Format kFormats[] = {
    kFormat<FloatFormat<float>>, kFormat<FloatFormat<Bfloat16>>, kFormat<FloatFormat<Float16>>,
    kFormat<QuantizedFormat<8>>, kFormat<QuantizedFormat<4>>,    kFormat<Block4Format<false>>,
    kFormat<Block4Format<true>>,
};

inline const Format& format_of(const Matrix& matrix) { return kFormats[int(matrix.type)]; }

class TokenBuffer {
 public:
  TokenBuffer(int tokens, int widest_input)
      : memory_(tokens, ceil_div(widest_input, kBlock) * sizeof(TokenGroup)) {}

  void put(const Matrix& matrix, const float* row, Slice slice, const Seat* seats,
           int count) const {
    format_of(matrix).prepare(matrix, row, slice, seats, count, memory_[0]);
  }

  // Sets the totals of the `count` tokens from `first` on.
  void multiply(const Matrix& matrix, int panel, int first, int count, Totals* totals) const {
    std::memset(totals, 0, count * sizeof(Totals));
    format_of(matrix).multiply(matrix, panel, memory_[0], first, count, totals);
  }

 private:
  Rows<uint8_t> memory_;
  static_assert(sizeof(TokenGroup) >= kBlock * sizeof(float), "Every form must fit.");
};

// Only a row's last slice can end within a block.
inline void pad_to_block(float* row, Slice slice) {
  std::fill(row + slice.end, row + round_up(slice.end, kBlock), 0);
}

// Adds the bias, and writes a panel's totals into each token's row of outputs.
inline void write_panel(const Matrix& matrix, int panel, Totals* totals, int tokens, float* outputs,
                        int64_t stride) {
  const int first = panel * kPanel, count = std::min(kPanel, matrix.outputs - first);
  for (int token = 0; token < tokens; ++token) {
    for (int at = 0; matrix.bias && at < count; ++at) totals[token][at] += matrix.bias[first + at];
    float* const to = outputs + token * stride + first;
    if (count < kPanel) convert(totals[token], count, to);
    else convert(totals[token], kPanel, to);  // a constant length saves the tests for an end
  }
}

}  // namespace ahsd
