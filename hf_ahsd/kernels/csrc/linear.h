// A linear layer, or several that read one input, as steps of a parallel region.
#pragma once

#include "float_product.h"
#include "int8_product.h"
#include "rowwise.h"
#include "team.h"

namespace ahsd {

// Longer inputs go through in chunks, whose activations stay in the cache.
constexpr int kChunk = 72;
constexpr int kRescored = 8;  // int8 rounding does not lift a ninth token to the top

inline int outputs_of(const Projection& projection) {
  int outputs = 0;
  for (int part = 0; part < projection.count; ++part) outputs += projection.parts[part].outputs;
  return outputs;
}

// Holds a chunk of tokens in the form that the weights' product reads.
class Projector {
 public:
  Projector(int threads, int tokens, int widest_input)
      : rows_(threads, round_up(widest_input, kBlock)),
        tokens_(tokens, ceil_div(widest_input, kBlock) * sizeof(TokenGroup)) {}

  // `fill(token, row)` writes a token's inputs.
  template <class Fill>
  void project(Worker& worker, const Projection& projection, int tokens, Fill fill, float* outputs,
               int64_t stride) const {
    if (!tokens) return;
    const Matrix& first = projection.parts[0];
    float* row = rows_[worker.index];
    worker.share(tokens, [&](int token) {
      fill(token, row);
      prepare(first, row, token, tokens);
    });
    multiply(worker, projection, tokens, outputs, stride);
    if (!first.exact_rows) return;
    worker.share(tokens, [&](int token) {
      fill(token, row);
      rescore(first, row, outputs + token * stride);
    });
  }

 private:
  TokenGroup* token_groups() const { return reinterpret_cast<TokenGroup*>(tokens_[0]); }
  float* floats() const { return reinterpret_cast<float*>(tokens_[0]); }

  void prepare(const Matrix& matrix, float* row, int token, int tokens) const {
    std::fill(row + matrix.inputs, row + round_up(matrix.inputs, kBlock), 0);
    if (matrix.type != Type::kInt8) {
      return with_type(matrix.type, [&](auto weight) {
        arrange_token<decltype(weight)>(row, matrix.inputs, token, tokens, floats());
      });
    }
    const Groups groups(matrix.inputs);
    for (int group = 0; group < groups.count; ++group) {
      quantize_token_group(row + group * groups.size, groups.size,
                           token_groups()[group * tokens + token]);
    }
  }

  void multiply(Worker& worker, const Projection& projection, int tokens, float* outputs,
                int64_t stride) const {
    int panels = 0;
    for (int part = 0; part < projection.count; ++part) {
      panels += ceil_div(projection.parts[part].outputs, kPanel);
    }
    worker.share(panels, [&](int panel) {
      const Matrix* matrix = projection.parts;
      float* columns = outputs;
      for (; panel * kPanel >= matrix->outputs; columns += matrix++->outputs) {
        panel -= ceil_div(matrix->outputs, kPanel);
      }
      multiply_panel(*matrix, panel, tokens, columns, stride);
    });
  }

  void multiply_panel(const Matrix& matrix, int panel, int tokens, float* outputs,
                      int64_t stride) const {
    alignas(kCacheLine) Totals totals[kChunk];
    std::memset(totals, 0, tokens * sizeof(Totals));
    if (matrix.type == Type::kInt8) {
      int8_panel(matrix, panel, token_groups(), tokens, totals);
    } else {
      with_type(matrix.type, [&](auto weight) {
        float_panel<decltype(weight)>(matrix, panel, floats(), tokens, totals);
      });
    }
    const int first = panel * kPanel, count = std::min(kPanel, matrix.outputs - first);
    for (int token = 0; token < tokens; ++token) {
      for (int at = 0; matrix.bias && at < count; ++at)
        totals[token][at] += matrix.bias[first + at];
      convert(totals[token], count, outputs + token * stride + first);
    }
  }

  static void rescore(const Matrix& head, const float* inputs, float* scores) {
    int64_t best[kRescored];
    const int count = std::min(kRescored, head.outputs);
    rank(scores, head.outputs, count, best);
    with_type(head.exact_type, [&](auto weight) {
      const auto* rows = static_cast<const decltype(weight)*>(head.exact_rows);
      for (const int64_t* at = best; at < best + count; ++at) {
        scores[*at] =
            dot(rows + *at * head.inputs, inputs, head.inputs) + (head.bias ? head.bias[*at] : 0);
      }
    });
  }

  Rows<float> rows_;
  Rows<uint8_t> tokens_;
  static_assert(sizeof(TokenGroup) >= kBlock * sizeof(float), "Both forms must fit.");
};

}  // namespace ahsd
