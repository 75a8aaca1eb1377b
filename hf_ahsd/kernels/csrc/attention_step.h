// The attention of layers with one shape of heads, as steps of a parallel region.
#pragma once

#include <deque>

#include "attention.h"
#include "chunk.h"
#include "rowwise.h"

namespace ahsd {

template <class Number>
class AttentionStep {
 public:
  AttentionStep(int threads, const Decoder& model, const Attention& shape, const Cache& cache,
                const Batch& batch, const Activations& rows, int most_tokens)
      : ropes_(model.ropes),
        cache_(cache),
        ancestry_(batch.ancestry),
        rows_(rows),
        size_(shape.head_size),
        group_(shape.heads / shape.kv_heads),
        run_tokens_(std::clamp(kMostQueries / group_, 1, most_tokens)),
        run_queries_(run_tokens_ * group_),
        spans_(spans_of(batch)),
        enough_tasks_(threads > 1 && spans_ > 1 ? kTasksPerThread * threads : 0),
        own_mixtures_(2 * threads * run_queries_, Mixture::floats(size_)),
        span_mixtures_(enough_tasks_ * spans_ * run_queries_, Mixture::floats(size_)) {
    for (int thread = 0; thread < threads; ++thread) attenders_.emplace_back(run_queries_, size_);
  }

  bool suits(const Attention& layer) const {
    return layer.head_size == size_ && layer.heads == group_ * layer.kv_heads;
  }

  // Norms and turns the projected queries in place, and puts the keys and values into the cache.
  void store(Worker& worker, const Mixer& mixer, Chunk chunk) const {
    norm_across_heads(worker, mixer.attention, chunk);
    // Neighbouring cells of a head share cache lines, so one task writes them.
    const Split pieces(chunk.count, kPanelCells);
    worker.share(mixer.attention.kv_heads * pieces.pieces, [&](int task) {
      const int piece = task % pieces.pieces;
      store_head(mixer, task / pieces.pieces, chunk,
                 {pieces.start(piece), pieces.start(piece + 1)});
    });
  }

  // Leaves each token's results in `mixed`.
  void attend(Worker& worker, const Mixer& mixer, Chunk chunk) const {
    attend(worker, mixer, chunk, [](int) {});
  }

  // Where one task has all of a head's attention, it stores that head too, which saves a step.
  void store_and_attend(Worker& worker, const Mixer& mixer, Chunk chunk) const {
    if (Runs(chunk, run_tokens_).count > 1 || mixer.attention.kv_heads < enough_tasks_) {
      store(worker, mixer, chunk);
      return attend(worker, mixer, chunk);
    }
    norm_across_heads(worker, mixer.attention, chunk);
    attend(worker, mixer, chunk,
           [&](int head) { store_head(mixer, head, chunk, {0, chunk.count}); });
  }

 private:
  // With fewer, some threads would wait, so each span becomes a task of its own.
  static constexpr int kTasksPerThread = 4;

  template <class BeforeHead>
  void attend(Worker& worker, const Mixer& mixer, Chunk chunk, BeforeHead before_head) const {
    const Attention& layer = mixer.attention;
    const Runs runs(chunk, run_tokens_);
    const int tasks = layer.kv_heads * runs.count;
    const bool splits = tasks < enough_tasks_;
    const Attender<Number>& attender = attenders_[worker.index];
    const int64_t stride = own_mixtures_.stride();

    auto run_of = [&](int task) {
      const int first = runs.start(task % runs.count), length = runs.end(task % runs.count) - first;
      const int head = task / runs.count, index = mixer.cache_layer;
      return Run{cache_, chunk.tokens + first, ancestry_, length, group_, index,
                 head,   layer.window};
    };
    auto row_of = [&](const Run& run, int at) {
      return int(run.tokens - chunk.tokens) + at / group_;
    };
    auto head_of = [&](const Run& run, int at) { return run.head * group_ + at % group_; };
    auto set_queries = [&](const Run& run) {
      for (int at = 0; at < run.queries(); ++at) {
        const float scale = scale_at(layer, run.tokens[at / group_]);
        attender.set_query(at, query(layer, row_of(run, at), head_of(run, at)), scale);
      }
    };

    worker.share(splits ? tasks * spans_ : 0, [&](int part) {
      const Run run = run_of(part / spans_);
      const auto [first, end] = seen_spans(run);
      if (const int span = part % spans_; first <= span && span < end) {
        set_queries(run);
        attender.attend_span(run, span, span_mixtures_[part * run_queries_], stride);
      }
    });
    worker.share(tasks, [&](int task) {
      const Run run = run_of(task);
      before_head(run.head);
      float* const merged = own_mixtures_[2 * worker.index * run_queries_];
      auto mixture = [&](float* rows, int at) { return Mixture(rows + at * stride, size_); };
      for (int at = 0; at < run.queries(); ++at) mixture(merged, at).clear();
      if (!splits) set_queries(run);
      for (auto [span, end] = seen_spans(run); span < end; ++span) {
        float* rows = merged + run_queries_ * stride;
        if (splits) rows = span_mixtures_[(task * spans_ + span) * run_queries_];
        else attender.attend_span(run, span, rows, stride);
        for (int at = 0; at < run.queries(); ++at) mixture(merged, at).merge(mixture(rows, at));
      }
      for (int at = 0; at < run.queries(); ++at) {
        finish(layer, mixture(merged, at), row_of(run, at), head_of(run, at));
      }
    });
  }

  void norm_across_heads(Worker& worker, const Attention& layer, Chunk chunk) const {
    worker.share(layer.norms_span_heads ? chunk.count : 0, [&](int row) {
      float *queries = query(layer, row, 0), *keys = query(layer, row, layer.heads);
      rms_norm(layer.query, queries, layer.heads * size_, queries);
      rms_norm(layer.key, keys, layer.kv_heads * size_, keys);
    });
  }

  void store_head(const Mixer& mixer, int kv_head, Chunk chunk, Slice rows) const {
    for (int row = rows.first; row < rows.end; ++row) {
      turn_and_store(mixer, kv_head, chunk.tokens[row], row);
    }
  }

  // The keys follow the last query, and the values follow the keys.
  float* query(const Attention& layer, int row, int head) const {
    return rows_.projected[row] + head * size_ * (layer.is_gated ? 2 : 1);
  }

  void turn_and_store(const Mixer& mixer, int kv_head, const Token& token, int row) const {
    const Attention& layer = mixer.attention;
    auto turn = [&](const Norm& norm, float* channels) {
      if (!layer.norms_span_heads) rms_norm(norm, channels, size_, channels);
      if (layer.rope < 0) return;
      const float* angles = rows_.angles[row] + layer.rope * rows_.angles_per_rope;
      apply_rope(angles, ropes_[layer.rope].pairs, channels);
    };
    for (int head = kv_head * group_; head < (kv_head + 1) * group_; ++head) {
      turn(layer.query, query(layer, row, head));
    }
    if (layer.key_source == KeySource::kEarlierLayer) return;
    float* const key = query(layer, row, layer.heads) + kv_head * size_;
    float* const value = key + layer.kv_heads * size_;
    rms_norm(layer.value, layer.key_source == KeySource::kKeysAsValues ? key : value, size_, value);
    turn(layer.key, key);
    for (float* states : {key, value}) round_to_type(cache_.type, states, size_);
    const int index = token.cell / kBlockCells;
    const HeadBlock<Number> block(cache_, token.slot, mixer.cache_layer, kv_head, index);
    block.write(token.cell % kBlockCells, key, value);
  }

  static float scale_at(const Attention& layer, const Token& token) {
    if (!layer.scale_growth) return layer.scale;
    const float periods = float(token.rope_positions[0] / layer.growth_period);
    return layer.scale * (1 + layer.scale_growth * std::log1p(periods));
  }

  void finish(const Attention& layer, const Mixture& mixture, int row, int head) const {
    float* const result = rows_.mixed[row] + head * size_;
    if (layer.sinks) mixture.add_sink(layer.sinks[head] * kLog2E);
    mixture.write_result(size_, result);
    if (layer.is_gated)
      apply_gates(result, query(layer, row, head) + size_, size_,
                  [](Floats gates) { return sigmoid(gates); });
  }

  static int spans_of(const Batch& batch) {
    int end = 0;
    for (int at = 0; at < batch.token_count; ++at)
      end = std::max(end, batch.tokens[at].position + 1);
    return ceil_div(end, kSpanCells);
  }

  static std::pair<int, int> seen_spans(const Run& run) {
    const auto [first, end] = run.positions();
    return {first / kSpanCells, ceil_div(end, kSpanCells)};
  }

  const Rope* ropes_;
  const Cache& cache_;
  const uint8_t* ancestry_;
  const Activations& rows_;
  const int size_, group_, run_tokens_, run_queries_, spans_, enough_tasks_;
  Rows<float> own_mixtures_, span_mixtures_;
  std::deque<Attender<Number>> attenders_;
};

}  // namespace ahsd
