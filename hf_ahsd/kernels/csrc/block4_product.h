// Int8 tokens times four-bit blocks. A block's sum is exact, and each token adds up its blocks in
// their order, so its bits do not depend on the tile.
#pragma once

#include "block4_format.h"
#include "quantized_product.h"

namespace ahsd {

// Where sums have only 16 bits, levels must lie within this of 0: 16 * 16 * 127 < 2^15.
constexpr int kNarrowLevel = 16;
constexpr int kLevelZero = Int8Dot::kHasWideSums ? kZeroPoint : kNarrowLevel;
constexpr int kStretch = 8;  // blocks that stay in the L1 cache while all the tiles pass

// A matrix's levels as `Int8Dot` takes them. If they are too wide for it, each is split into two
// digits of base 16, which take a turn each.
struct LevelTables {
  int digits = 1;
  Ints tables[2];

  explicit LevelTables(const int8_t (&levels)[16]) {
    auto is_wide = [](int level) { return std::abs(level) > kNarrowLevel; };
    if (!Int8Dot::kHasWideSums && std::any_of(levels, levels + 16, is_wide)) digits = 2;
    for (int digit = 0; digit < digits; ++digit) {
      uint8_t bytes[sizeof(Ints)];
      for (unsigned at = 0; at < sizeof bytes; ++at) {
        const int level = levels[at % 16];
        bytes[at] = kLevelZero + (digits == 1 ? level : digit ? level >> 4 : level & 15);
      }
      tables[digit] = Int8Dot::weights(bytes);
    }
  }
};

inline void quantize_token_block(const float* from, TokenBlock& to) {
  const Floats halves = round_token_block(from, to);
  to.correction = Int8Dot::correction(-kLevelZero * int(halves[0]), -kLevelZero * int(halves[2]));
}

// A stretch's levels, looked up once for all the tiles: [block, step, output].
using LookedUp = int32_t[kStretch][kBlock / kStep][kPanel];

// What a tile needs of some blocks, and of one digit of their levels.
struct Stretch {
  const Block4* blocks;
  int count;
  Ints table;
  const LookedUp* looked_up;
  float digit_value;
};

inline void look_up_stretch(const Stretch& stretch, LookedUp& to) {
  constexpr int kWords = kBlock / kStep / 2;
  for (int block = 0; block < stretch.count; ++block) {
    AHSD_UNROLL
    for (int at = 0; at < kWords * kPanel; at += kLanes) {
      const int word = at / kPanel, channel = at % kPanel;
      const Words pairs = load<Words>(stretch.blocks[block].words[word] + channel);
      store(to[block][word] + channel, look_up_nibbles(stretch.table, pairs, false));
      store(to[block][kWords + word] + channel, look_up_nibbles(stretch.table, pairs, true));
    }
  }
}

// Adds a stretch's products to `totals`, for `width` tokens and the outputs from `channel` on.
// `tokens` is [blocks, stride].
template <bool is_looked_up, int width, class Prefetch>
AHSD_INLINE void block4_tile(const Stretch& stretch, int channel, const TokenBlock* tokens,
                             int stride, Prefetch& fetch, Totals* totals) {
  constexpr int kVectors = Int8Dot::kVectors, kWords = kBlock / kStep / 2;
  const Ints table = stretch.table;
  const float digit_value = stretch.digit_value;
  for (int at = 0, count = stretch.count; at < count; ++at, tokens += stride) {
    const Block4& block = stretch.blocks[at];
    fetch.share_of_a_block();
    Int8Dot dots[width][kVectors];
    AHSD_UNROLL
    for (int token = 0; token < width; ++token) {
      AHSD_UNROLL
      for (Int8Dot& dot : dots[token]) dot.open_with(tokens[token].correction);
    }
    AHSD_UNROLL
    for (int turn = 0; turn < 2 * kWords; ++turn) {
      const int word = turn / 2, step = word + turn % 2 * kWords;
      Ints weights[kVectors];
      AHSD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const int first = channel + vector * kLanes;
        weights[vector] =
            is_looked_up ? load<Ints>((*stretch.looked_up)[at][step] + first)
                         : look_up_nibbles(table, load<Words>(block.words[word] + first), turn % 2);
      }
      AHSD_UNROLL
      for (int token = 0; token < width; ++token) {
        const Ints inputs = Ints{} + load<int32_t>(tokens[token].values + step * kStep);
        AHSD_UNROLL
        for (int vector = 0; vector < kVectors; ++vector)
          dots[token][vector].add(weights[vector], inputs);
      }
    }
    AHSD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const int first = channel + vector * kLanes;
      Floats scales = widen(block.scales + first), offsets = widen(block.offsets + first);
      if (digit_value != 1) scales *= digit_value, offsets = Floats{};
      AHSD_UNROLL
      for (int token = 0; token < width; ++token) {
        const Floats sums = __builtin_convertvector(dots[token][vector].close(Ints{}), Floats);
        float* const total = totals[token] + first;
        const Floats shifted = multiply_add(offsets, broadcast(tokens[token].sum), load(total));
        store(total, multiply_add(sums, scales * tokens[token].scale, shifted));
      }
    }
  }
}

template <bool is_looked_up, int width>
__attribute__((noinline)) void lone_block4_tile(const Stretch& stretch, int channel,
                                                const TokenBlock* tokens, int stride, Fetch fetch,
                                                Totals* totals) {
  block4_tile<is_looked_up, width>(stretch, channel, tokens, stride, fetch, totals);
}

// As `run_of_tiles`.
template <int width>
__attribute__((noinline)) int run_of_block4_tiles(const Stretch stretch, const TokenBlock* tokens,
                                                  int stride, int count, Trickle fetch,
                                                  Totals* totals) {
  for (; count > 0; --count, tokens += width, totals += width) {
    for (int channel = 0; channel < kPanel; channel += kTileOutputs) {
      block4_tile<true, width>(stretch, channel, tokens, stride, fetch, totals);
    }
  }
  return fetch.next;
}

template <bool is_looked_up>
AHSD_INLINE void each_block4_tile(const Stretch& stretch, const TokenBlock* tokens, int count,
                                  const Split& tiles, Fetch fetch, Totals* totals) {
  for (int tile = 0; tile < tiles.pieces; ++tile) {
    const int first = tiles.start(tile);
    for (int channel = 0; channel < kPanel; channel += kTileOutputs) {
      with_width<Int8Dot::kTokens>(tiles.length(tile), [&](auto width) {
        lone_block4_tile<is_looked_up, width>(stretch, channel, tokens + first, count, fetch,
                                              totals + first);
      });
      fetch.next += fetch.per_block * stretch.count;
    }
  }
}

// `blocks` are the panel's own. `totals` start at 0.
inline void block4_panel(const Block4Header& header, const Block4* blocks, int block_count,
                         const TokenBlock* tokens, int count, Totals* totals) {
  const LevelTables levels(header.levels);
  const Split tiles(count, Int8Dot::kTokens);
  const int turns = tiles.pieces * (kPanel / kTileOutputs);
  const int per_block = round_up(ceil_div(sizeof(Block4), turns), kCacheLine);
  alignas(kCacheLine) LookedUp looked_up;
  for (int first = 0; first < block_count; first += kStretch) {
    const TokenBlock* const own = tokens + int64_t{first} * count;
    const int length = std::min(kStretch, block_count - first), ahead = kStretch * sizeof(Block4);
    const auto* base = reinterpret_cast<const uint8_t*>(blocks + first);
    const Fetch fetch{base, ahead, ahead + length * int(sizeof(Block4)), per_block};
    for (int digit = 0; digit < levels.digits; ++digit) {
      const Stretch stretch{blocks + first, length, levels.tables[digit], &looked_up,
                            digit ? 16.f : 1.f};
      if (tiles.pieces == 1) {
        each_block4_tile<false>(stretch, own, count, tiles, fetch, totals);
        continue;
      }
      look_up_stretch(stretch, looked_up);
      if (tiles.pieces < kManyTiles) {
        each_block4_tile<true>(stretch, own, count, tiles, fetch, totals);
        continue;
      }
      Trickle trickle{base, ahead, ceil_div(sizeof(Block4), turns)};
      each_run_of_tiles(tiles, [&](auto width, int token, int tile_count) {
        trickle.next = run_of_block4_tiles<width>(stretch, own + token, count, tile_count, trickle,
                                                  totals + token);
      });
    }
  }
  for (int token = 0; token < count; ++token) {
    for (float& total : totals[token]) total *= header.factor;
  }
}

}  // namespace ahsd
