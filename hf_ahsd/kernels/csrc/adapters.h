// LoRA's two products. The adapters are read where they lie, so a change to one needs no copy.
#pragma once

#include "formats.h"
#include "panel.h"
#include "team.h"

namespace ahsd {

constexpr int kTileRanks = 4, kAdapterTokens = 3;

// Calls `run(tokens)` for each stretch of the tokens that the adapter serves. `picks` has each
// token's `adapter`, unless it is null.
template <class Run>
AHSD_INLINE void each_served(const Adapter& adapter, const int32_t* picks, Slice tokens, Run run) {
  auto serves = [&](int token) {
    return picks && picks[token] ? picks[token] == adapter.number : adapter.is_active != 0;
  };
  for (int first = tokens.first, end; first < tokens.end; first = end + 1) {
    for (end = first; end < tokens.end && serves(end);) ++end;
    if (first < end) run(Slice{first, end});
  }
}

// Writes `kTileRanks` ranks from `first` on, for each token: down * input, scaled.
inline void lower_ranks(const Adapter& adapter, int first, int size, const Rows<float>& inputs,
                        Slice tokens, float* ranks, int64_t stride) {
  const int count = std::min(kTileRanks, adapter.rank - first);
  auto tile = [&](auto* down, int token, auto known) {
    constexpr int width = known;
    Floats sums[width][kTileRanks] = {};
    auto step = [&](int at, int left) {
      AHSD_UNROLL
      for (int rank = 0; rank < kTileRanks; ++rank) {
        const auto* row = down + int64_t{first + std::min(rank, count - 1)} * size;
        const Floats weights = widen(row + at, left);
        AHSD_UNROLL
        for (int own = 0; own < width; ++own) {
          sums[own][rank] = multiply_add(weights, load(inputs[token + own] + at), sums[own][rank]);
        }
      }
    };
    int at = 0;
    for (; at + kLanes <= size; at += kLanes) step(at, kLanes);
    if (at < size) step(at, size - at);
    for (int own = 0; own < width; ++own) {
      for (int rank = 0; rank < count; ++rank) {
        ranks[(token + own) * stride + first + rank] =
            sum_of_lanes(sums[own][rank]) * adapter.scale;
      }
    }
  };
  with_type(adapter.type, [&](auto weight) {
    const auto* down = static_cast<const decltype(weight)*>(adapter.down);
    for (int token = tokens.first; token < tokens.end; token += kAdapterTokens) {
      with_width<kAdapterTokens>(std::min(kAdapterTokens, tokens.end - token),
                                 [&](auto width) { tile(down, token, width); });
    }
  });
}

inline void prefetch_up_panel(const Adapter& adapter, int panel) {
  const int64_t bytes = int64_t{kPanel} * adapter.rank * bytes_of(adapter.type);
  for (int at = 0; at < bytes; at += kCacheLine) prefetch<kL2>(adapter.up, panel * bytes + at);
}

// Adds up * ranks to one panel of a matrix's `outputs`.
inline void add_up_panel(const Adapter& adapter, int panel, int outputs, const float* ranks,
                         int64_t stride, int tokens, Totals* totals) {
  with_type(adapter.type, [&](auto weight) {
    const auto* up = static_cast<const decltype(weight)*>(adapter.up);
    for (int column = 0; column < kPanel; column += kLanes) {
      for (int first = 0; first < adapter.rank; first += kLanes) {
        const int count = std::min(kLanes, adapter.rank - first);
        Floats by_rank[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          const int64_t output = std::min(panel * kPanel + column + lane, outputs - 1);
          by_rank[lane] = widen(up + output * adapter.rank + first, count);
        }
        transpose(by_rank);
        for (int token = 0; token < tokens; ++token) {
          const float* own = ranks + token * stride + first;
          Floats sums = load(totals[token] + column);
          AHSD_UNROLL
          for (int rank = 0; rank < kLanes; ++rank) {
            if (rank < count) sums = multiply_add(by_rank[rank], broadcast(own[rank]), sums);
          }
          store(totals[token] + column, sums);
        }
      }
    }
  });
}

}  // namespace ahsd
