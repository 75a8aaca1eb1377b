// The keys and values of a row, in blocks of a fixed number of cells.
//
// They are fp32, or int16 with a scale for each key and each value. x86 multiplies int16 at twice
// the rate of fp32, and its sums are exact. Both of attention's products read 32-bit words, which
// hold one float, or two neighbours along the axis that the product sums over.
#pragma once

#include "formats.h"

namespace ahsd {

constexpr int kBlockCells = 128;
constexpr int kPanelCells = 32;  // the keys of this many cells lie side by side
constexpr int kStateBits = 14;   // apart from the sign. The rest of a 32-bit sum is the factors'.

// Rounds the numbers, in place, to whole multiples of the scale that it returns. The scale is a
// power of two, so states that were read out of the cache are written back with the same bits.
inline float round_to_int16(float* numbers, int count) {
  Floats peaks{}, zeros{};
  for (int at = 0; at < count; at += kLanes) {
    const Floats values = widen(numbers + at, count - at);
    peaks = larger(absolute(values), peaks);
    zeros += values * 0;
  }
  if (sum_of_lanes(zeros) != 0) {  // an infinity or a NaN, which the scale hands on
    std::fill_n(numbers, count, 0);
    return NAN;
  }
  const uint32_t exponent = Words(broadcast(std::max(largest_lane(peaks), 0x1p-100f)))[0] >> 23;
  const float scale = Floats(Words{} + ((exponent + 1 - kStateBits) << 23))[0];
  const Floats limit = broadcast((1 << kStateBits) - 1), inverse = broadcast(1 / scale);
  for (int at = 0; at < count; at += kLanes) {
    const Floats whole = (widen(numbers + at, count - at) * inverse + kRounder) - kRounder;
    narrow(larger(smaller(whole, limit), -limit), numbers + at, count - at);
  }
  return scale;
}

// One key head's part of a block: keys as [panels, words, kPanelCells], values as [words, head
// size], and then the scales of both. kernels/cache.py knows its size.
template <class Number>
class HeadBlock {
 public:
  static constexpr int kPerWord = 4 / sizeof(Number);

  static constexpr int key_words(int size) { return ceil_div(size, kPerWord); }
  static constexpr int bytes(int size) {
    return 4 * (key_words(size) * kBlockCells + kBlockCells / kPerWord * size + 2 * kBlockCells);
  }

  HeadBlock(uint8_t* memory, int size) : memory_(reinterpret_cast<Number*>(memory)), size_(size) {}

  HeadBlock(const Cache& cache, int slot, int layer, int head, int block)
      : HeadBlock(cache.tables[slot * cache.table_count + cache.layers[layer].table][block] +
                      cache.layers[layer].offset +
                      int64_t{head} * bytes(cache.layers[layer].head_size),
                  cache.layers[layer].head_size) {}

  Number* key(int cell, int channel = 0) const {
    const int row = cell / kPanelCells * key_words(size_) + channel / kPerWord;
    return memory_ + (row * kPanelCells + cell % kPanelCells) * kPerWord + channel % kPerWord;
  }
  Number* value(int cell, int channel = 0) const {
    return key(kBlockCells) + (cell / kPerWord * size_ + channel) * kPerWord + cell % kPerWord;
  }
  float* key_scales() const { return reinterpret_cast<float*>(value(kBlockCells)); }
  float* value_scales() const { return key_scales() + kBlockCells; }

  // It uses the key and the value up.
  void write(int cell, float* new_key, float* new_value) const {
    constexpr bool kIsInt16 = std::is_same_v<Number, int16_t>;
    key_scales()[cell] = kIsInt16 ? round_to_int16(new_key, size_) : 1;
    value_scales()[cell] = kIsInt16 ? round_to_int16(new_value, size_) : 1;
    Number *keys = key(cell), *values = value(cell);
    for (unsigned channel = 0; channel < unsigned(size_); ++channel) {
      keys[key_offset(channel)] = Number(new_key[channel]);
      values[channel * kPerWord] = Number(new_value[channel]);
    }
  }

  void read(int cell, float* old_key, float* old_value) const {
    const Number *keys = key(cell), *values = value(cell);
    const float key_scale = key_scales()[cell], value_scale = value_scales()[cell];
    for (unsigned channel = 0; channel < unsigned(size_); ++channel) {
      old_key[channel] = keys[key_offset(channel)] * key_scale;
      old_value[channel] = values[channel * kPerWord] * value_scale;
    }
  }

  void copy_cell(const HeadBlock& from, int source, int target) const {
    const Number *old_keys = from.key(source), *old_values = from.value(source);
    Number *keys = key(target), *values = value(target);
    for (int word = 0; word < key_words(size_); ++word) {
      const int at = word * kPanelCells * kPerWord;
      store(keys + at, load<uint32_t>(old_keys + at));
    }
    for (int at = 0; at < size_ * kPerWord; at += kPerWord) values[at] = old_values[at];
    key_scales()[target] = from.key_scales()[source];
    value_scales()[target] = from.value_scales()[source];
  }

  // The first `count` cells, and perhaps a few more.
  void copy_cells(const HeadBlock& from, int count) const {
    std::copy(from.key(0), from.key(round_up(count, kPanelCells)), key(0));
    std::copy(from.value(0), from.value(round_up(count, kPerWord)), value(0));
    std::copy_n(from.key_scales(), count, key_scales());
    std::copy_n(from.value_scales(), count, value_scales());
  }

 private:
  static unsigned key_offset(unsigned channel) {
    return channel / kPerWord * kPanelCells * kPerWord + channel % kPerWord;
  }

  Number* memory_;
  int size_;
};

// Calls `run` with a value of the type that the cache holds.
template <class Run>
AHSD_INLINE void with_cache_type(const Cache& cache, Run run) {
  if (cache.is_int16) run(int16_t{});
  else run(float{});
}

// To the precision of a model's own cache, so that a caller can hold the states without a loss.
inline void round_to_type(Type type, float* numbers, int count) {
  with_type(type, [&](auto number) {
    for (int at = 0; at < count; at += kLanes) {
      decltype(number) narrowed[kLanes];
      narrow(widen(numbers + at, count - at), narrowed);
      narrow(widen(narrowed), numbers + at, count - at);
    }
  });
}

}  // namespace ahsd
