// A linear layer, or several that read one input, as steps of a parallel region.
#pragma once

#include <deque>

#include "adapters.h"
#include "product.h"
#include "rowwise.h"

namespace ahsd {

constexpr int kRescored = 8;  // int8 rounding does not lift a ninth token to the top

inline int outputs_of(const Projection& projection) {
  int outputs = 0;
  for (int part = 0; part < projection.count; ++part) outputs += projection.parts[part].outputs;
  return outputs;
}

// Calls `visit(adapter, part, column)`. A token's ranks of all the adapters lie side by side.
template <class Visit>
AHSD_INLINE void each_adapter(const Projection& projection, Visit visit) {
  for (int part = 0, column = 0; part < projection.count; ++part) {
    const Matrix& matrix = projection.parts[part];
    for (int at = 0; at < matrix.adapter_count; column += matrix.adapters[at++].rank) {
      visit(matrix.adapters[at], part, column);
    }
  }
}

class Projector {
 public:
  // `picks` has the `adapter` of each token that is going to be projected.
  Projector(int threads, int tokens, int widest_input, int most_ranks = 0,
            const int32_t* picks = nullptr)
      : picks_(picks),
        chunk_(std::min(tokens, chunk_for(threads))),
        rows_(threads, round_up(widest_input, kBlock)),
        adapter_inputs_(most_ranks ? chunk_ : 0, round_up(widest_input, kBlock)),
        ranks_(chunk_, most_ranks) {
    for (int part = 0; part < kMostParts; ++part) tokens_.emplace_back(chunk_, widest_input);
  }

  // `fill(token, slice, row)` writes some of a token's inputs. `then(token, slice)` is called for
  // each slice of its outputs, by the thread that has just written it.
  template <class Fill, class Then>
  void project(Worker& worker, const Projection& projection, int tokens, Fill fill, float* outputs,
               int64_t stride, Then then) const {
    const Split chunks(tokens, chunk_for(worker.threads));
    const int size = projection.parts[0].inputs;
    const bool reorders = std::any_of(projection.parts, projection.parts + projection.count,
                                      [](const Matrix& part) { return format_of(part).reorders; });
    float* const row = rows_[worker.index];
    for (int chunk = 0; chunk < chunks.pieces; ++chunk) {
      const int first = chunks.start(chunk), count = chunks.length(chunk);
      const Split stacks(count, kStack);
      share_slices(worker, count, size, reorders, [&](int token, Slice slice) {
        fill(first + token, slice, row);
        prepare(projection, row, slice, seat_in(stacks, token));
      });
      const int32_t* const picks = picks_ ? picks_ + first : nullptr;
      lower(worker, projection, picks, count);
      multiply(worker, projection, picks, stacks, outputs + first * stride, stride,
               [&](int token, Slice slice) { then(first + token, slice); });
    }
    worker.share(projection.parts[0].exact_rows ? tokens : 0, [&](int token) {
      fill(token, Slice{0, size}, row);
      rescore(projection.parts[0], row, outputs + token * stride);
    });
  }

  template <class Fill>
  void project(Worker& worker, const Projection& projection, int tokens, Fill fill, float* outputs,
               int64_t stride) const {
    project(worker, projection, tokens, fill, outputs, stride, [](int, Slice) {});
  }

 private:
  // Parts that read their tokens in the same form share the first one's.
  static int buffer_of(const Projection& projection, int part) {
    if (format_of(projection.parts[part]).has_own_tokens) return part;
    int first = 0;
    while (projection.parts[first].type != projection.parts[part].type) ++first;
    return first;
  }

  static Seat seat_in(const Split& stacks, int token) {
    const int stack = stacks.piece_of(token);
    return {stacks.start(stack), token - stacks.start(stack), stacks.length(stack)};
  }

  void prepare(const Projection& projection, float* row, Slice slice, Seat seat) const {
    pad_to_block(row, slice);
    bool is_adapted = false;
    for (int part = 0; part < projection.count; ++part) {
      const Matrix& matrix = projection.parts[part];
      if (buffer_of(projection, part) == part) tokens_[part].put(matrix, row, slice, &seat, 1);
      is_adapted |= matrix.adapter_count > 0;
    }
    if (!is_adapted) return;
    float* const copy = adapter_inputs_[seat.first + seat.index];
    std::copy(row + slice.first, row + round_up(slice.end, kBlock), copy + slice.first);
  }

  void lower(Worker& worker, const Projection& projection, const int32_t* picks, int tokens) const {
    int tiles = 0;
    each_adapter(projection, [&](const Adapter& adapter, int, int) {
      tiles += ceil_div(adapter.rank, kTileRanks);
    });
    worker.share(tiles, [&](int tile) {
      each_adapter(projection, [&](const Adapter& adapter, int, int column) {
        if (const int first = tile * kTileRanks; 0 <= first && first < adapter.rank) {
          each_served(adapter, picks, {0, tokens}, [&](Slice served) {
            lower_ranks(adapter, first, projection.parts[0].inputs, adapter_inputs_, served,
                        ranks_[0] + column, ranks_.stride());
          });
        }
        tile -= ceil_div(adapter.rank, kTileRanks);
      });
    });
  }

  // A panel's stacks are neighbouring tasks, so that its weights come from memory only once.
  template <class Then>
  void multiply(Worker& worker, const Projection& projection, const int32_t* picks,
                const Split& stacks, float* outputs, int64_t stride, Then then) const {
    int panels = 0;
    for (int part = 0; part < projection.count; ++part) {
      panels += ceil_div(projection.parts[part].outputs, kPanel);
    }
    worker.share(panels * stacks.pieces, [&](int task) {
      const int stack = task % stacks.pieces;
      int panel = task / stacks.pieces, part = 0, column = 0;
      for (; panel * kPanel >= projection.parts[part].outputs; ++part) {
        panel -= ceil_div(projection.parts[part].outputs, kPanel);
        column += projection.parts[part].outputs;
      }
      const Slice tokens{stacks.start(stack), stacks.start(stack + 1)};
      multiply_panel(projection, part, panel, picks, tokens, outputs + column, stride);
      const int end = std::min((panel + 1) * kPanel, projection.parts[part].outputs);
      for (int token = tokens.first; token < tokens.end; ++token) {
        then(token, Slice{column + panel * kPanel, column + end});
      }
    });
  }

  void multiply_panel(const Projection& projection, int part, int panel, const int32_t* picks,
                      Slice tokens, float* outputs, int64_t stride) const {
    const Matrix& matrix = projection.parts[part];
    const int first = tokens.first, count = tokens.size();
    for (int at = 0; at < matrix.adapter_count; ++at) {
      const Adapter& adapter = matrix.adapters[at];
      each_served(adapter, picks, tokens, [&](Slice) { prefetch_up_panel(adapter, panel); });
    }
    alignas(kCacheLine) Totals totals[kStack];
    tokens_[buffer_of(projection, part)].multiply(matrix, panel, first, count, totals);
    each_adapter(projection, [&](const Adapter& adapter, int owner, int column) {
      if (owner != part) return;
      each_served(adapter, picks, tokens, [&](Slice served) {
        add_up_panel(adapter, panel, matrix.outputs, ranks_[served.first] + column, ranks_.stride(),
                     served.size(), totals + (served.first - first));
      });
    });
    write_panel(matrix, panel, totals, count, outputs + first * stride, stride);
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

  const int32_t* picks_;
  int chunk_;
  Rows<float> rows_;
  Rows<float> adapter_inputs_, ranks_;
  std::deque<TokenBuffer> tokens_;
};

}  // namespace ahsd
