// One layer's attention for a chunk of tokens, as steps of a parallel region.
#pragma once

#include <deque>

#include "attention.h"
#include "linear.h"

namespace ahsd {

template <class Number>
class AttentionStep {
 public:
  AttentionStep(int threads, const Decoder& model, const Cache& cache, const Batch& batch,
                int most_tokens)
      : model_(model),
        cache_(cache),
        ancestry_(batch.ancestry),
        size_(model.head_size),
        group_(model.heads / model.kv_heads),
        run_tokens_(std::clamp(kMostQueries / group_, 1, most_tokens)),
        run_queries_(run_tokens_ * group_),
        spans_(spans_of(batch)),
        enough_tasks_(threads > 1 && spans_ > 1 ? kTasksPerThread * threads : 0),
        own_mixtures_(2 * threads * run_queries_, Mixture::floats(size_)),
        span_mixtures_(enough_tasks_ * spans_ * run_queries_, Mixture::floats(size_)) {
    for (int thread = 0; thread < threads; ++thread) attenders_.emplace_back(run_queries_, size_);
  }

  // `queries(token)` gives all of a token's heads, and `results` gets them in the same order.
  template <class Queries>
  void attend(Worker& worker, int layer, const Token* tokens, int count, Queries queries,
              const Rows<float>& results) const {
    int starts[kChunk + 1], runs = 0;
    for (int at = 0; at < count; ++at) {
      const bool joins =
          runs && at - starts[runs - 1] < run_tokens_ && tokens[at].slot == tokens[at - 1].slot;
      if (!joins) starts[runs++] = at;
    }
    starts[runs] = count;
    const int tasks = model_.kv_heads * runs;
    const bool splits = tasks < enough_tasks_;
    const Attender<Number>& attender = attenders_[worker.index];
    const int64_t stride = own_mixtures_.stride();

    auto run_of = [&](int task) {
      const int first = starts[task % runs], length = starts[task % runs + 1] - first;
      const int window = model_.layers[layer].window;
      return Run{cache_, tokens + first, ancestry_, length, group_, layer, task / runs, window};
    };
    auto token_of = [&](const Run& run, int query) { return run.tokens - tokens + query / group_; };
    auto column_of = [&](const Run& run, int query) {
      return (run.head * group_ + query % group_) * size_;
    };
    auto set_queries = [&](const Run& run) {
      for (int query = 0; query < run.queries(); ++query) {
        attender.set_query(query, queries(token_of(run, query)) + column_of(run, query),
                           model_.layers[layer].attention_scale);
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
      float* const merged = own_mixtures_[2 * worker.index * run_queries_];
      auto mixture = [&](float* rows, int query) { return Mixture(rows + query * stride, size_); };
      for (int query = 0; query < run.queries(); ++query) mixture(merged, query).clear();
      if (!splits) set_queries(run);
      for (auto [span, end] = seen_spans(run); span < end; ++span) {
        float* rows = merged + run_queries_ * stride;
        if (splits) rows = span_mixtures_[(task * spans_ + span) * run_queries_];
        else attender.attend_span(run, span, rows, stride);
        for (int query = 0; query < run.queries(); ++query) {
          mixture(merged, query).merge(mixture(rows, query));
        }
      }
      for (int query = 0; query < run.queries(); ++query) {
        float* result = results[token_of(run, query)] + column_of(run, query);
        mixture(merged, query).write_result(size_, result);
      }
    });
  }

 private:
  // With fewer, some threads would wait, so each span becomes a task of its own.
  static constexpr int kTasksPerThread = 4;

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

  const Decoder& model_;
  const Cache& cache_;
  const uint8_t* ancestry_;
  const int size_, group_, run_tokens_, run_queries_, spans_, enough_tasks_;
  Rows<float> own_mixtures_, span_mixtures_;
  std::deque<Attender<Number>> attenders_;
};

}  // namespace ahsd
