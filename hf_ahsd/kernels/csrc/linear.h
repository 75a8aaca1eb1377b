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
        // The extra line keeps the tokens from falling into one set of the cache.
        floats_(tokens, round_up(widest_input, kBlock) + kCacheLine / sizeof(float)),
        bytes_(1, tokens * ceil_div(widest_input, kBlock) * sizeof(TokenGroup)) {}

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
  TokenGroup* token_groups() const { return reinterpret_cast<TokenGroup*>(bytes_[0]); }

  void prepare(const Matrix& matrix, float* row, int token, int tokens) const {
    std::fill(row + matrix.inputs, row + round_up(matrix.inputs, kBlock), 0);
    if (matrix.type != Type::kInt8) {
      return with_type(matrix.type, [&](auto weight) {
        arrange_token<decltype(weight)>(row, matrix.inputs, floats_[token]);
      });
    }
    const Groups groups(matrix.inputs);
    for (int group = 0; group < groups.count; ++group) {
      quantize_token_group(row + group * groups.size, groups.size, token_groups()[group * tokens + token]);
    }
  }

  void multiply(Worker& worker, const Projection& projection, int tokens, float* outputs,
                int64_t stride) const {
    int panels = 0;
    for (int part = 0; part < projection.count; ++part) {
      panels += ceil_div(projection.parts[part].outputs, kPanel);
    }
    worker.share_ranges(panels, [&](int begin, int end) {
      float* columns = outputs;
      for (const Matrix* matrix = projection.parts; end > 0; columns += matrix++->outputs) {
        const int own = ceil_div(matrix->outputs, kPanel);
        if (begin < own) {
          multiply_panels(*matrix, std::max(begin, 0), std::min(end, own), tokens, columns, stride);
        }
        begin -= own, end -= own;
      }
    });
  }

  void multiply_panels(const Matrix& matrix, int begin, int end, int tokens, float* outputs,
                       int64_t stride) const {
    const int first = begin * kPanel, last = std::min(end * kPanel, matrix.outputs);
    if (matrix.type == Type::kInt8) {
      for (int panel = begin; panel < end; ++panel) {
        alignas(kCacheLine) float totals[kChunk][kPanel];
        std::memset(totals, 0, tokens * sizeof totals[0]);
        int8_panel(matrix, panel, token_groups(), tokens, totals);
        const int column = panel * kPanel, count = std::min(kPanel, last - column);
        for (int token = 0; token < tokens; ++token) {
          convert(totals[token], count, outputs + token * stride + column);
        }
      }
    } else {
      for (int token = 0; token < tokens; ++token) {
        std::fill_n(outputs + token * stride + first, last - first, 0);
      }
      with_type(matrix.type, [&](auto weight) {
        float_rows<decltype(weight)>(matrix, first, last, floats_[0], floats_.stride(), tokens, outputs, stride);
      });
    }
    for (int token = 0; matrix.bias && token < tokens; ++token) {
      for (int at = first; at < last; ++at) outputs[token * stride + at] += matrix.bias[at];
    }
  }

  static void rescore(const Matrix& head, const float* inputs, float* scores) {
    int64_t best[kRescored];
    const int count = std::min(kRescored, head.outputs);
    rank(scores, head.outputs, count, best);
    with_type(head.exact_type, [&](auto weight) {
      const auto* rows = static_cast<const decltype(weight)*>(head.exact_rows);
      for (const int64_t* at = best; at < best + count; ++at) {
        scores[*at] = dot(rows + *at * head.inputs, inputs, head.inputs) + (head.bias ? head.bias[*at] : 0);
      }
    });
  }

  Rows<float> rows_, floats_;
  Rows<uint8_t> bytes_;
};

}  // namespace ahsd
