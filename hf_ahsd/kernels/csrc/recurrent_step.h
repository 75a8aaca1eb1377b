// The recurrent mixers, as steps of a parallel region: LFM2's short convolution, Qwen3.5's gated
// delta rule, and Mamba-2. A prompt, a guess and a lone token all take the same arithmetic.
#pragma once

#include "cache.h"
#include "chunk.h"
#include "linear.h"
#include "recurrent_state.h"

namespace ahsd {

class RecurrentStep {
 public:
  RecurrentStep(int threads, const Cache& cache, const Batch& batch, const Activations& rows,
                int most_tokens)
      : cache_(cache),
        batch_(batch),
        rows_(rows),
        matrices_(threads, largest(&RecurrentLayer::key_size) * kBand),
        overlaps_(most_tokens, largest(&RecurrentLayer::key_heads)) {}

  // A token's projection is an input gate, an output gate and the values.
  void short_convolution(Worker& worker, const Mixer& mixer, Chunk chunk) const {
    const int channels = cache_.recurrent_layers[mixer.cache_layer].channels;
    each_piece(worker, mixer, chunk, [&](int row, int first, int count) {
      const float* projected = rows_.projected[row] + first;
      float* const values = rows_.mixed[row] + first;
      for (int at = 0; at < count; ++at) values[at] = projected[at] * projected[2 * channels + at];
      convolve(mixer, chunk.tokens[row], first, count, values);
      for (int at = 0; at < count; ++at) values[at] *= projected[channels + at];
    });
  }

  void delta_rule(Worker& worker, const Mixer& mixer, Chunk chunk) const {
    const RecurrentLayer& shape = cache_.recurrent_layers[mixer.cache_layer];
    worker.share(mixer.delta_rule.order ? chunk.count : 0, [&](int row) { reorder(mixer, row); });
    each_piece(worker, mixer, chunk, [&](int row, int first, int count) {
      float* const values = DeltaInputs(mixer, shape, rows_.projected[row]).convolved + first;
      convolve(mixer, chunk.tokens[row], first, count, values);
      for (int at = 0; at < count; at += kLanes) {
        narrow(silu(widen(values + at, count - at)), values + at, count - at);
      }
    });
    worker.share(chunk.count, [&](int row) { prepare_delta(mixer, chunk.tokens[row], row); });
    const Runs runs(chunk);
    const int bands = RecurrentState::bands(shape);
    worker.share(runs.count * bands, [&](int task) {
      const int run = task / bands;
      walk(mixer, chunk, runs.start(run), runs.end(run), task % bands, matrices_[worker.index]);
    });
    worker.share(chunk.count, [&](int row) { gate_and_norm(mixer, shape, row); });
  }

 private:
  static constexpr int kPieceChannels = 512;
  static constexpr float kNormEpsilon = 1e-6f;  // transformers' own, for queries and keys
  // Below this a decay becomes 0, since some CPUs are slow on the tiny products that would follow.
  static constexpr float kLowestLogDecay = -40;

  // A token's projection. The convolution covers the queries, the keys and the values.
  struct DeltaInputs {
    float *convolved, *queries, *keys, *values, *gates, *decays;
    // Mamba-2 has no outputs for them. They are its steps, and follow its projection.
    float* strengths;

    DeltaInputs(const Mixer& mixer, const RecurrentLayer& shape, float* row) {
      auto take = [&row](int count) { return std::exchange(row, row + count); };
      const int all_keys = shape.key_heads * shape.key_size, heads = shape.value_heads;
      const int all_values = heads * shape.value_size;
      if (mixer.kind == MixerKind::kMamba2) {
        gates = take(all_values), convolved = values = take(all_values);
        keys = take(all_keys), queries = take(all_keys), decays = take(heads), strengths = row;
      } else {
        convolved = queries = take(all_keys), keys = take(all_keys), values = take(all_values);
        gates = take(all_values), strengths = take(heads), decays = row;
      }
    }
  };

  void reorder(const Mixer& mixer, int row) const {
    float *const projected = rows_.projected[row], *const copy = rows_.mixed[row];
    const int size = outputs_of(mixer.in);
    std::copy_n(projected, size, copy);
    for (int at = 0; at < size; ++at) projected[at] = copy[mixer.delta_rule.order[at]];
  }

  // The delta rule norms each head and then gates it. Mamba-2 gates first, and norms the heads that
  // share their keys together.
  void gate_and_norm(const Mixer& mixer, const RecurrentLayer& shape, int row) const {
    const bool is_mamba = mixer.kind == MixerKind::kMamba2;
    const int all = shape.value_heads * shape.value_size;
    const int size = is_mamba ? all / shape.key_heads : shape.value_size;
    float* const results = rows_.mixed[row];
    const float* gates = DeltaInputs(mixer, shape, rows_.projected[row]).gates;
    auto gate = [&] { apply_gates(results, gates, all, [](Floats each) { return silu(each); }); };
    if (is_mamba) gate();
    const auto [gain, epsilon] = mixer.delta_rule.output;
    for (int first = 0; first < all; first += size) {
      rms_norm({is_mamba ? gain + first : gain, epsilon}, results + first, size, results + first);
    }
    if (!is_mamba) gate();
  }

  // Its number among its row's guesses, or -1 if it is committed.
  static int guess_of(const Token& token) { return token.cell - token.trunk_end; }

  int largest(int32_t RecurrentLayer::* size) const {
    int most = 0;
    for (int at = 0; at < cache_.recurrent_count; ++at) {
      most = std::max(most, cache_.recurrent_layers[at].*size);
    }
    return most;
  }

  // Calls `visit(row, first, count)` for pieces of the channels, with a row's tokens in order.
  template <class Visit>
  void each_piece(Worker& worker, const Mixer& mixer, Chunk chunk, Visit visit) const {
    const Runs runs(chunk);
    const int channels = cache_.recurrent_layers[mixer.cache_layer].channels;
    const int pieces = ceil_div(channels, kPieceChannels);
    worker.share(runs.count * pieces, [&](int task) {
      const int run = task / pieces, first = task % pieces * kPieceChannels;
      for (int row = runs.start(run); row < runs.end(run); ++row) {
        visit(row, first, std::min(kPieceChannels, channels - first));
      }
    });
  }

  // Replaces a token's `values`, which are `count` channels from `first` on.
  void convolve(const Mixer& mixer, const Token& token, int first, int count, float* values) const {
    const RecurrentState state(cache_, mixer.cache_layer, token.slot);
    const int size = state.shape.kernel_size, own = guess_of(token);
    round_to_type(cache_.type, values, count);
    if (own < 0) state.push_inputs(values, first, count);
    else std::copy_n(values, count, state.trace(own).inputs + first);
    for (int tap = 0; token.checkpoint >= 0 && tap < size; ++tap) {
      state.save(state.input(tap) + first, count, batch_.checkpoints[token.checkpoint]);
    }

    const float* taps[kLongestKernel];
    int missing = size;
    for (int guess = own; guess >= 0 && missing > 0; --guess) {
      if (batch_.ancestry[token.ancestry + guess]) taps[--missing] = state.trace(guess).inputs;
    }
    for (int tap = 0; tap < missing; ++tap) taps[tap] = state.input(size - missing + tap);

    const auto [weights, bias] = mixer.convolution;
    for (int at = first, end = first + count; at < end; at += kLanes) {
      Floats sums = bias ? widen(bias + at, end - at) : Floats{};
      for (int tap = 0; tap < size; ++tap) {
        const Floats weight = widen(weights + tap * state.shape.channels + at, end - at);
        sums = multiply_add(weight, load(taps[tap] + at), sums);
      }
      narrow(sums, values + at - first, end - at);
    }
  }

  // Norms the delta rule's queries and keys, and works out each head's strength and decay, all in
  // place.
  void prepare_delta(const Mixer& mixer, const Token& token, int row) const {
    const RecurrentState state(cache_, mixer.cache_layer, token.slot);
    const RecurrentLayer& shape = state.shape;
    const DeltaInputs inputs(mixer, shape, rows_.projected[row]);
    const bool is_mamba = mixer.kind == MixerKind::kMamba2;
    const int size = shape.key_size;
    auto set_length = [size](float* vector, float length) {
      const float scale = length / std::sqrt(dot(vector, vector, size) + kNormEpsilon);
      for (int at = 0; at < size; ++at) vector[at] *= scale;
    };
    for (int head = 0; head < shape.key_heads; ++head) {
      float *query = inputs.queries + head * size, *key = inputs.keys + head * size;
      if (!is_mamba) set_length(query, 1 / std::sqrt(float(size))), set_length(key, 1);
      overlaps_[row][head] = dot(query, key, size);
    }
    for (int head = 0; head < shape.value_heads; ++head) {
      const float step = inputs.decays[head] + mixer.delta_rule.step_biases[head];
      const float softplus = std::max(step, 0.f) + std::log1p(std::exp(-std::fabs(step)));
      inputs.strengths[head] = is_mamba ? softplus : 1 / (1 + std::exp(-inputs.strengths[head]));
      const float log_decay = -mixer.delta_rule.decay_rates[head] * softplus;
      inputs.decays[head] = log_decay < kLowestLogDecay ? 0 : std::exp(log_decay);
    }
    if (guess_of(token) < 0) return;
    const Trace trace = state.trace(guess_of(token));
    std::copy_n(inputs.keys, shape.key_heads * size, trace.keys);
    std::copy_n(inputs.decays, shape.value_heads, trace.decays);
  }

  // Takes one band of a row's matrix through its tokens, in the rows from `first` to `end`.
  void walk(const Mixer& mixer, Chunk chunk, int first, int end, int band, float* scratch) const {
    const RecurrentState state(cache_, mixer.cache_layer, chunk.tokens[first].slot);
    const RecurrentLayer& shape = state.shape;
    const int head = state.head_of(band), key_head = state.key_head_of(band);
    const int start = band % RecurrentState::bands_per_head(shape) * kBand;
    const int width = std::min(kBand, shape.value_size - start);
    const int column = head * shape.value_size + start;
    const float* const skips = mixer.delta_rule.skips;
    float* const committed = state.matrix(band);
    int held = -1;  // the guess after which `scratch` holds the matrix

    auto matrix_before = [&](const Token& token) {
      const uint8_t* is_ancestor = batch_.ancestry + token.ancestry;
      const bool goes_on = 0 <= held && held < guess_of(token) && is_ancestor[held];
      const float* matrix = goes_on ? scratch : committed;
      for (int guess = goes_on ? held + 1 : 0; guess < guess_of(token); ++guess) {
        if (!is_ancestor[guess]) continue;
        state.repeat_step(held = guess, band, matrix, scratch);
        matrix = scratch;
      }
      return matrix;
    };

    for (int row = first; row < end; ++row) {
      const Token& token = chunk.tokens[row];
      const DeltaInputs inputs(mixer, shape, rows_.projected[row]);
      const float *key = inputs.keys + key_head * shape.key_size, decay = inputs.decays[head];
      Band recalled, answered, deltas = {};
      const float *matrix = matrix_before(token),
                  *query = inputs.queries + key_head * shape.key_size;
      if (skips) read<false>(matrix, shape.key_size, key, query, recalled, answered);
      else read<true>(matrix, shape.key_size, key, query, recalled, answered);
      for (int at = 0; at < width; at += kLanes) {
        const Floats values = widen(inputs.values + column + at, width - at);
        Floats& delta = deltas[at / kLanes];
        delta = (values - decay * recalled[at / kLanes]) * inputs.strengths[head];
        // This is what the query would read from the matrix after the token's step.
        Floats result = decay * answered[at / kLanes] + overlaps_[row][key_head] * delta;
        if (skips) result += skips[head] * values;
        narrow(result, rows_.mixed[row] + column + at, width - at);
      }
      if (guess_of(token) >= 0) {
        std::memcpy(state.trace(guess_of(token)).deltas + band * kBand, deltas, sizeof deltas);
        continue;
      }
      state.step(committed, key, reinterpret_cast<const float*>(deltas), decay, committed);
      if (token.checkpoint >= 0) {
        state.save(committed, shape.key_size * kBand, batch_.checkpoints[token.checkpoint]);
      }
    }
  }

  // The products of a key and of a query with one band of a matrix. Mamba-2 recalls nothing.
  template <bool recalls>
  static AHSD_INLINE void read(const float* matrix, int rows, const float* key, const float* query,
                               Band& recalled, Band& answered) {
    Band by_key = {}, by_query = {};
#pragma GCC unroll 2
    for (int row = 0; row < rows; ++row, matrix += kBand) {
      AHSD_UNROLL
      for (int at = 0; at < kBandVectors; ++at) {
        const Floats numbers = load_once(matrix + at * kLanes);
        if (recalls) by_key[at] = multiply_add(broadcast(key[row]), numbers, by_key[at]);
        by_query[at] = multiply_add(broadcast(query[row]), numbers, by_query[at]);
      }
    }
    AHSD_UNROLL
    for (int at = 0; at < kBandVectors; ++at)
      recalled[at] = by_key[at], answered[at] = by_query[at];
  }

  const Cache& cache_;
  const Batch& batch_;
  const Activations& rows_;
  Rows<float> matrices_;
  Rows<float> overlaps_;  // of each token's queries with its own keys
};

}  // namespace ahsd
