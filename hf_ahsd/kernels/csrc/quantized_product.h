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
template <int bits, int width>
AHSD_INLINE void quantized_tile(const uint8_t* group, int size, int channel,
                                const TokenGroup* tokens, Fetch fetch, Totals* totals) {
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
    quantized_tile<bits, width>(group, groups.size, channel, tokens, fetch, totals);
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

// A group of weights stays in the L1 cache while all the tiles pass. A lone tile runs straight on.
template <int bits>
void quantized_panel(const uint8_t* panels, Groups groups, int64_t panel, const TokenGroup* tokens,
                     int count, Totals* totals) {
  const Split tiles(count, Int8Dot::kTokens);
  // The tiles that read a group each prefetch a share of a later one, so that memory never idles.
  const int turns = tiles.pieces * (kPanel / kTileOutputs), bytes = groups.bytes(bits);
  const int ahead = turns == 1 ? kLookahead : std::max(kLookahead, bytes);
  const int per_block = round_up(ceil_div(kBlock * kPanel * bits / 8, turns), kCacheLine);
  Groups at_once = groups;
  if (turns > 1) at_once.count = 1;
  for (int group = 0; group < groups.count; group += at_once.count, tokens += count) {
    const uint8_t* weights = panels + (panel * groups.count + group) * bytes;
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
