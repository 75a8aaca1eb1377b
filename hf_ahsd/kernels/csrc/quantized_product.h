// Int8 tokens times int8 or int4 panels. The sums are exact, so every instruction set gives the
// same bits.
#pragma once

#include "int4_format.h"

namespace ahsd {

#if defined(AHSD_VNNI) || defined(AHSD_NEON) || defined(AHSD_REFERENCE)

// With a dot product instruction, a block's products go straight into the 32-bit sums.
struct Int8Dot {
  static constexpr int kVectors = 2, kTokens = kRegisters == 32 ? 12 : 6;
  static constexpr bool kHasWideSums = true;
  Ints sums;

#if defined(AHSD_NEON)  // which multiplies signed bytes on both sides
  static AHSD_INLINE Ints weights(const uint8_t* from) {
    return Ints(load<Words>(from) ^ 0x80808080);
  }
  static AHSD_INLINE Ints start(const TokenGroup&) { return Ints{}; }
  static int32_t correction(int, int) { return 0; }
#else
  static AHSD_INLINE Ints weights(const uint8_t* from) { return load<Ints>(from); }
  static AHSD_INLINE Ints start(const TokenGroup& token) { return Ints{} + token.offset; }
  static int32_t correction(int first_half, int second_half) { return first_half + second_half; }
#endif
  AHSD_INLINE void open(Ints so_far, const TokenGroup&, int) { sums = so_far; }
  AHSD_INLINE void open_with(int32_t correction) { sums = Ints{} + correction; }
  AHSD_INLINE Ints close(Ints) const { return sums; }

  AHSD_INLINE void add(Ints weights, Ints inputs) {
#if defined(AHSD_AVX512)
    sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
#elif defined(AHSD_AVX2)
    sums = Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
#elif defined(AHSD_NEON)
    sums = Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(inputs)));
#else
    for (int shift = 0; shift < 32; shift += 8) {
      sums += (weights >> shift & 0xff) * (Ints(Words(inputs) << (24 - shift)) >> 24);
    }
#endif
  }
};

#else

// Without one, x86 multiplies into 16-bit lanes. The format sees to it that a whole block's sum
// fits there, so it may wrap around on the way, and is widened only once. That takes 18
// instructions for a block, where widening each step would take 24.
struct Int8Dot {
  using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
  static constexpr int kVectors = 2, kTokens = kRegisters == 32 ? 8 : 5;
  static constexpr bool kHasWideSums = false;
  Pairs sums;

  static AHSD_INLINE Ints weights(const uint8_t* from) { return load<Ints>(from); }
  static AHSD_INLINE Ints start(const TokenGroup&) { return Ints{}; }
  AHSD_INLINE void open(Ints, const TokenGroup& token, int block) {
    open_with(load<int32_t>(token.block_offsets[block]));
  }
  static int32_t correction(int first_half, int second_half) {
    return int32_t(uint16_t(first_half) | uint32_t(second_half) << 16);
  }
  AHSD_INLINE void open_with(int32_t correction) { sums = Pairs(Ints{} + correction); }

  AHSD_INLINE void add(Ints weights, Ints inputs) {
#if defined(AHSD_AVX512)
    sums += Pairs(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
#else
    sums += Pairs(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
#endif
    asm("" : "+v"(sums));  // or the compiler regroups the additions, and runs out of registers
  }

  AHSD_INLINE Ints close(Ints so_far) const {
#if defined(AHSD_AVX512)
    return so_far + Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
#else
    return so_far + Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
#endif
  }
};

#endif

constexpr int kTileOutputs = Int8Dot::kVectors * kLanes;
constexpr int kLookahead = 4096;  // bytes

// The bytes from `next` to `end`, counted from `base`, that a tile has to prefetch.
struct Fetch {
  const uint8_t* base;
  int next, end, per_block;

  AHSD_INLINE void share_of_a_block() {
    for (const int stop = std::min(next + per_block, end); next < stop; next += kCacheLine) {
      prefetch<kL1>(base, next);
    }
  }
};

// From this many tiles on, each has so little to prefetch that a loop for it would cost more.
constexpr int kManyTiles = ceil_div(36, Int8Dot::kTokens);

// A prefetch of a fixed few lines for each block, which moves on by `stride` bytes.
struct Trickle {
  static constexpr int kLines =
      ceil_div(kBlock * kPanel / kCacheLine, kManyTiles* kPanel / kTileOutputs);
  const uint8_t* base;
  int next, stride;

  AHSD_INLINE void share_of_a_block() {
    AHSD_UNROLL
    for (int line = 0; line < kLines; ++line) prefetch<kL1>(base, next + line * kCacheLine);
    next += stride;
  }
};

// The weights of the step at `input` of a block, for a vector of outputs from `channel` on.
template <int bits>
AHSD_INLINE Ints step_weights(const uint8_t* block, int input, int channel) {
  if constexpr (bits == 8) {
    return Int8Dot::weights(block + input * kPanel + channel * kStep);
  } else {
    const int step = input / kStep;
    const Words pairs = load<Words>(block + (step / 2 * kPanel + channel) * kStep);
    return look_up_nibbles(Int8Dot::weights(kLevelBytes.bytes), pairs, step % 2);
  }
}

// Adds one group's products to `totals`, for `width` tokens and the outputs from `channel` on.
template <int bits, int width, class Prefetch>
AHSD_INLINE void quantized_tile(const uint8_t* group, int size, int channel,
                                const TokenGroup* tokens, Prefetch& fetch, Totals* totals) {
  constexpr int kVectors = Int8Dot::kVectors, kBlockBytes = kBlock * kPanel * bits / 8;
  Ints sums[width][kVectors];
  AHSD_UNROLL
  for (int token = 0; token < width; ++token) {
    AHSD_UNROLL
    for (Ints& each : sums[token]) each = Int8Dot::start(tokens[token]);
  }
  for (int block = 0; block < size / kBlock; ++block) {
    const uint8_t* steps = group + block * kBlockBytes;
    fetch.share_of_a_block();
    Int8Dot dots[width][kVectors];
    AHSD_UNROLL
    for (int token = 0; token < width; ++token) {
      AHSD_UNROLL
      for (int at = 0; at < kVectors; ++at)
        dots[token][at].open(sums[token][at], tokens[token], block);
    }
    AHSD_UNROLL
    for (int input = 0; input < kBlock; input += kStep) {
      Ints weights[kVectors];
      AHSD_UNROLL
      for (int at = 0; at < kVectors; ++at) {
        weights[at] = step_weights<bits>(steps, input, channel + at * kLanes);
      }
      AHSD_UNROLL
      for (int token = 0; token < width; ++token) {
        const Ints inputs = Ints{} + load<int32_t>(tokens[token].values + block * kBlock + input);
        AHSD_UNROLL
        for (int at = 0; at < kVectors; ++at) dots[token][at].add(weights[at], inputs);
      }
    }
    AHSD_UNROLL
    for (int token = 0; token < width; ++token) {
      AHSD_UNROLL
      for (int at = 0; at < kVectors; ++at)
        sums[token][at] = dots[token][at].close(sums[token][at]);
    }
  }
  const auto* scales =
      reinterpret_cast<const Bfloat16*>(group + size * kPanel * bits / 8) + channel;
  AHSD_UNROLL
  for (int at = 0; at < kVectors; ++at) {
    const Floats weight_scales = widen(scales + at * kLanes);
    AHSD_UNROLL
    for (int token = 0; token < width; ++token) {
      float* total = totals[token] + channel + at * kLanes;
      const Floats sum = __builtin_convertvector(sums[token][at], Floats);
      store(total, load(total) + sum * (weight_scales * tokens[token].scale));
    }
  }
}

// `tokens` is [groups, stride]. Adds the products of `groups.count` groups, from `group` on.
template <int bits, int width>
__attribute__((noinline)) void quantized_tiles(const uint8_t* group, Groups groups, int channel,
                                               const TokenGroup* tokens, int stride, Fetch fetch,
                                               Totals* totals) {
  for (int left = groups.count; left > 0; --left, tokens += stride) {
    prefetch<kL1>(fetch.base, fetch.end - kCacheLine);
    Fetch own = fetch;
    quantized_tile<bits, width>(group, groups.size, channel, tokens, own, totals);
    group += groups.bytes(bits);
    if (left > 1) fetch.base = group;
  }
}

// Takes every tile of the panel through these groups.
template <int bits>
AHSD_INLINE void each_tile(const uint8_t* weights, Groups groups, const TokenGroup* tokens,
                           int count, const Split& tiles, Fetch fetch, Totals* totals) {
  for (int tile = 0; tile < tiles.pieces; ++tile) {
    const int first = tiles.start(tile);
    for (int channel = 0; channel < kPanel; channel += kTileOutputs) {
      with_width<Int8Dot::kTokens>(tiles.length(tile), [&](auto width) {
        quantized_tiles<bits, width>(weights, groups, channel, tokens + first, count, fetch,
                                     totals + first);
      });
      fetch.next += fetch.per_block * groups.size / kBlock;
    }
  }
}

// Takes `count` tiles of one width through a group, with no call or branch between them.
template <int width>
__attribute__((noinline)) int run_of_tiles(const uint8_t* group, int size, const TokenGroup* tokens,
                                           int count, Trickle fetch, Totals* totals) {
  for (; count > 0; --count, tokens += width, totals += width) {
    for (int channel = 0; channel < kPanel; channel += kTileOutputs) {
      quantized_tile<8, width>(group, size, channel, tokens, fetch, totals);
    }
  }
  return fetch.next;
}

// Calls `run(width, first token, tiles)` for the wider tiles of a tall stack, and then the others.
template <class Run>
AHSD_INLINE void each_run_of_tiles(const Split& tiles, Run run) {
  for (const Slice alike : {Slice{0, tiles.longer}, Slice{tiles.longer, tiles.pieces}}) {
    if (!alike.size()) continue;
    with_width<Int8Dot::kTokens, Int8Dot::kTokens*(kManyTiles - 1) / kManyTiles>(
        tiles.length(alike.first),
        [&](auto width) { run(width, tiles.start(alike.first), alike.size()); });
  }
}

// For a prompt, whose time goes to arithmetic.
template <int bits>
void tall_quantized_panel(const uint8_t* weights, Groups groups, const TokenGroup* tokens,
                          int count, const Split& tiles, Totals* totals) {
  const int turns = tiles.pieces * (kPanel / kTileOutputs), bytes = groups.bytes(bits);
  const int stride = ceil_div(bytes, turns * groups.size / kBlock);
  for (int group = 0; group < groups.count; ++group, weights += bytes, tokens += count) {
    alignas(kCacheLine) uint8_t expanded[kPanel * (kWidestGroup + sizeof(Bfloat16))];
    if (bits == 4) expand_group(weights, groups.size, expanded);
    Trickle fetch{weights, bytes, stride};
    each_run_of_tiles(tiles, [&](auto width, int first, int length) {
      fetch.next = run_of_tiles<width>(bits == 4 ? expanded : weights, groups.size, tokens + first,
                                       length, fetch, totals + first);
    });
  }
}

// A group of weights stays in the L1 cache while all the tiles pass. A lone tile runs straight on.
template <int bits>
void quantized_panel(const uint8_t* panels, Groups groups, int64_t panel, const TokenGroup* tokens,
                     int count, Totals* totals) {
  const Split tiles(count, Int8Dot::kTokens);
  panels += panel * groups.count * groups.bytes(bits);
  if (tiles.pieces >= kManyTiles) {
    return tall_quantized_panel<bits>(panels, groups, tokens, count, tiles, totals);
  }
  // The tiles that read a group each prefetch a share of a later one, so that memory never idles.
  const int turns = tiles.pieces * (kPanel / kTileOutputs), bytes = groups.bytes(bits);
  const int ahead = turns == 1 ? kLookahead : std::max(kLookahead, bytes);
  const int per_block = round_up(ceil_div(kBlock * kPanel * bits / 8, turns), kCacheLine);
  Groups at_once = groups;
  if (turns > 1) at_once.count = 1;
  for (int group = 0; group < groups.count; group += at_once.count, tokens += count) {
    const uint8_t* weights = panels + int64_t{group} * bytes;
    const Fetch fetch{weights, ahead, ahead + bytes, per_block};
    if (bits == 4 && tiles.pieces > 1) {  // once for all the tiles, and not in each
      alignas(kCacheLine) uint8_t expanded[kPanel * (kWidestGroup + sizeof(Bfloat16))];
      expand_group(weights, groups.size, expanded);
      each_tile<8>(expanded, at_once, tokens, count, tiles, fetch, totals);
    } else {
      each_tile<bits>(weights, at_once, tokens, count, tiles, fetch, totals);
    }
  }
}

}  // namespace ahsd
