// What a recurrent layer keeps of a row, and the arithmetic that moves it on by one token.
//
// Only the state after the committed tokens is kept. A guess leaves a small trace, from which its
// descendants, and later its commit, repeat its step with the same bits.
#pragma once

#include "formats.h"
#include "team.h"

namespace ahsd {

// The delta rule treats each column of a head's matrix on its own, so the matrix is stored in bands
// of this many columns, of which one stays in the L1 cache.
constexpr int kBand = 32, kBandVectors = kBand / kLanes;
constexpr int kLongestKernel = 8;

using Band = Floats[kBandVectors];

// One guess's step in one layer. kernels/recurrent.py knows its size.
struct Trace {
  float* inputs;  // of the convolution
  float* deltas;  // [value heads, bands, kBand]
  float* keys;
  float* decays;
};

// The convolution's latest inputs, oldest first, and then [value heads, bands, key size, kBand].
class RecurrentState {
 public:
  RecurrentState(const Cache& cache, int layer, int slot)
      : shape(cache.recurrent_layers[layer]),
        padded_(round_up(shape.channels, kBand)),
        state_(cache.states[slot] + shape.state_offset),
        traces_(cache.traces[slot] + shape.trace_offset),
        trace_size_(cache.trace_size) {}

  const RecurrentLayer& shape;

  static int bands_per_head(const RecurrentLayer& shape) {
    return ceil_div(shape.value_size, kBand);
  }
  static int bands(const RecurrentLayer& shape) {
    return shape.value_heads * bands_per_head(shape);
  }

  int head_of(int band) const { return band / bands_per_head(shape); }
  int key_head_of(int band) const { return head_of(band) / (shape.value_heads / shape.key_heads); }

  float* input(int tap) const { return state_ + tap * padded_; }
  float* matrix(int band) const {
    return input(shape.kernel_size) + int64_t{band} * shape.key_size * kBand;
  }

  Trace trace(int guess) const {
    float *inputs = traces_ + guess * trace_size_, *deltas = inputs + padded_;
    float* keys = deltas + bands(shape) * kBand;
    return {inputs, deltas, keys, keys + shape.key_heads * shape.key_size};
  }

  // Copies a part of the state to its place in a checkpoint.
  void save(const float* part, int count, float* checkpoint) const {
    std::copy_n(part, count, checkpoint + shape.state_offset + (part - state_));
  }

  // For `count` channels from `first` on.
  void push_inputs(const float* values, int first, int count) const {
    for (int tap = 1; tap < shape.kernel_size; ++tap) {
      std::copy_n(input(tap) + first, count, input(tap - 1) + first);
    }
    std::copy_n(values, count, input(shape.kernel_size - 1) + first);
  }

  // The matrix decays, and gains the outer product of the key and the deltas. `to` may be `from`.
  void step(const float* from, const float* key, const float* deltas, float decay,
            float* to) const {
    Band columns;
    std::memcpy(columns, deltas, sizeof columns);
    const int rows = shape.key_size;
#pragma GCC unroll 2
    for (int row = 0; row < rows; ++row, from += kBand, to += kBand) {
      const Floats weight = broadcast(key[row]);
      AHSD_UNROLL
      for (int at = 0; at < kBandVectors; ++at) {
        store(to + at * kLanes,
              multiply_add(weight, columns[at], load(from + at * kLanes) * decay));
      }
    }
  }

  void repeat_step(int guess, int band, const float* from, float* to) const {
    const Trace own = trace(guess);
    step(from, own.keys + key_head_of(band) * shape.key_size, own.deltas + band * kBand,
         own.decays[head_of(band)], to);
  }

 private:
  int64_t padded_;
  float *state_, *traces_;
  int64_t trace_size_;
};

// Moves the first slot's states on by a path of its guesses.
inline void commit_guesses(Worker& worker, const Cache& cache, const int32_t* guesses, int count) {
  for (int layer = 0; layer < cache.recurrent_count; ++layer) {
    const RecurrentState state(cache, layer, 0);
    const int bands = RecurrentState::bands(state.shape);
    worker.share(bands + 1, [&](int band) {
      for (const int32_t* guess = guesses; guess < guesses + count; ++guess) {
        if (band == bands) state.push_inputs(state.trace(*guess).inputs, 0, state.shape.channels);
        else state.repeat_step(*guess, band, state.matrix(band), state.matrix(band));
      }
    });
  }
}

}  // namespace ahsd
