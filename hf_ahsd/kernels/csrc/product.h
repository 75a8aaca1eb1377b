// Tokens in the form that a matrix's product reads, and that product for one panel.
#pragma once

#include "float_product.h"
#include "int8_product.h"
#include "team.h"

namespace ahsd {

// More tokens go through a product in chunks, whose activations stay in the cache.
constexpr int kChunk = 72;

// A token's place: it is number `index` of the `count` tokens from `first` on, which share a
// product.
struct Seat {
  int first, index, count;
};

class TokenBuffer {
 public:
  TokenBuffer(int tokens, int widest_input)
      : memory_(tokens, ceil_div(widest_input, kBlock) * sizeof(TokenGroup)) {}

  // Puts one token into several seats. `row` is padded with zeros to a whole block, and an int8
  // matrix uses it up.
  void put(const Matrix& matrix, float* row, const Seat* seats, int count) const {
    if (matrix.type == Type::kInt8) return put_int8(matrix, row, seats, count);
    for (const Seat* seat = seats; seat < seats + count; ++seat) {
      float* const tokens = floats(matrix, seat->first);
      if (matrix.is_transposed) {
        std::copy_n(row, matrix.inputs, tokens + int64_t{seat->index} * matrix.inputs);
        continue;
      }
      with_type(matrix.type, [&](auto weight) {
        arrange_token<decltype(weight)>(row, matrix.inputs, seat->index, seat->count, tokens);
      });
    }
  }

  // Sets the totals of the `count` tokens from `first` on.
  void multiply(const Matrix& matrix, int panel, int first, int count, Totals* totals) const {
    std::memset(totals, 0, count * sizeof(Totals));
    if (matrix.type == Type::kInt8) {
      return int8_panel(matrix, panel, token_groups(matrix, first), count, totals);
    }
    with_type(matrix.type, [&](auto weight) {
      using Weight = decltype(weight);
      const auto product = matrix.is_transposed ? transposed_panel<Weight> : float_panel<Weight>;
      product(matrix, panel, floats(matrix, first), count, totals);
    });
  }

 private:
  TokenGroup* token_groups(const Matrix& matrix, int64_t first) const {
    return reinterpret_cast<TokenGroup*>(memory_[0]) + first * Groups(matrix.inputs).count;
  }
  float* floats(const Matrix& matrix, int64_t first) const {
    return reinterpret_cast<float*>(memory_[0]) + first * round_up(matrix.inputs, kBlock);
  }

  void put_int8(const Matrix& matrix, float* row, const Seat* seats, int count) const {
    const Groups groups(matrix.inputs);
    for (int group = 0; group < groups.count; ++group) {
      auto place = [&](const Seat& seat) -> TokenGroup& {
        return token_groups(matrix, seat.first)[group * seat.count + seat.index];
      };
      quantize_token_group(row + group * groups.size, groups.size, place(seats[0]));
      for (int other = 1; other < count; ++other) place(seats[other]) = place(seats[0]);
    }
  }

  Rows<uint8_t> memory_;
  static_assert(sizeof(TokenGroup) >= kBlock * sizeof(float), "Every form must fit.");
};

inline void pad_to_block(float* row, int size) {
  std::fill(row + size, row + round_up(size, kBlock), 0);
}

// Adds the bias, and writes a panel's totals into each token's row of outputs.
inline void write_panel(const Matrix& matrix, int panel, Totals* totals, int tokens, float* outputs,
                        int64_t stride) {
  const int first = panel * kPanel, count = std::min(kPanel, matrix.outputs - first);
  for (int token = 0; token < tokens; ++token) {
    for (int at = 0; matrix.bias && at < count; ++at) totals[token][at] += matrix.bias[first + at];
    convert(totals[token], count, outputs + token * stride + first);
  }
}

}  // namespace ahsd
