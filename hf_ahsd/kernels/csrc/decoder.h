// A whole pass of a Llama-family decoder, from token ids to logits.
#pragma once

#include <deque>

#include "attention.h"
#include "linear.h"

namespace ahsd {

class Pass {
 public:
  Pass(int threads, const Decoder& model, const Cache& cache, const Batch& batch)
      : model_(model),
        cache_(cache),
        batch_(batch),
        chunks_(batch.token_count, kChunk),
        hidden_size_(model.embedding.inputs),
        group_(model.heads / model.kv_heads),
        hidden_(chunks_.length(0), hidden_size_),
        update_(chunks_.length(0), hidden_size_),
        attended_(chunks_.length(0), model.heads * model.head_size),
        wide_(chunks_.length(0), widest_row(model)),
        angles_(chunks_.length(0), model.rope_count * model.head_size),
        projector_(threads, chunks_.length(0), widest_row(model)) {
    int span = 0;
    for (int at = 0; at < batch.token_count; ++at) span = std::max(span, batch.tokens[at].cell + 1);
    const int queries = std::min(tokens_per_task(), chunks_.length(0)) * group_;
    for (int thread = 0; thread < threads; ++thread)
      attenders_.emplace_back(queries, model.head_size, span);
  }

  void run(Worker& worker, float* logits) const {
    if (batch_.move_count) {
      worker.share(2 * model_.layer_count, [&](int buffer) { move_accepted(buffer); });
    }
    for (int piece = 0; piece < chunks_.pieces; ++piece) {
      Chunk chunk;
      for (int at = 0; at < chunks_.length(piece); ++at)
        chunk.add(batch_.tokens[chunks_.start(piece) + at], at);
      embed(worker, chunk);
      for (int index = 0; index < model_.layer_count; ++index) {
        hand_over(worker, index, chunks_.start(piece), chunk);
        read_keys(worker, index, chunk);
        if (index == model_.layer_count - 1 && !is_handed_over(index + 1))
          chunk = chunk.wanting_logits();
        attend(worker, index, chunk);
        feed_forward(worker, model_.layers[index], chunk);
      }
      hand_over(worker, model_.layer_count, chunks_.start(piece), chunk);
      chunk = chunk.wanting_logits();
      const int vocabulary = outputs_of(model_.head);
      project_normed(worker, model_.final_norm, model_.head, chunk, logits, vocabulary);
      logits += int64_t{chunk.count} * vocabulary;
    }
  }

 private:
  // Tokens that go through the layers together, and the rows of `hidden_` that hold them.
  struct Chunk {
    Token tokens[kChunk];
    int rows[kChunk], count = 0;

    void add(const Token& token, int row) {
      tokens[count] = token;
      rows[count++] = row;
    }
    // The last layer reads the others only for their keys and values.
    Chunk wanting_logits() const {
      Chunk kept;
      for (int at = 0; at < count; ++at) {
        if (tokens[at].wants_logits) kept.add(tokens[at], rows[at]);
      }
      return kept;
    }
  };

  static int widest_row(const Decoder& model) {
    int widest = model.embedding.inputs;
    for (const Layer* layer = model.layers; layer < model.layers + model.layer_count; ++layer) {
      widest = std::max({widest, outputs_of(layer->qkv), outputs_of(layer->gate_up)});
    }
    return widest;
  }

  int tokens_per_task() const { return std::max(kMostQueries / group_, 1); }

  template <class Number>
  Number* cell(int buffer, int slot, int head, int index) const {
    const int64_t row = (int64_t{slot} * model_.kv_heads + head) * cache_.cells + index;
    return static_cast<Number*>(cache_.buffers[buffer]) + row * model_.head_size;
  }

  void move_accepted(int buffer) const {
    with_type(cache_.type, [&](auto number) {
      using Number = decltype(number);
      for (int head = 0; head < model_.kv_heads; ++head) {
        for (const Move* move = batch_.moves; move < batch_.moves + batch_.move_count; ++move) {
          std::memmove(cell<Number>(buffer, move->slot, head, move->target),
                       cell<Number>(buffer, move->slot, head, move->source),
                       model_.head_size * sizeof(Number));
        }
      }
    });
  }

  void embed(Worker& worker, const Chunk& chunk) const {
    worker.share(chunk.count, [&](int row) {
      const Token& token = chunk.tokens[row];
      read_floats(model_.embedding.weights, model_.embedding.type, int64_t{token.id} * hidden_size_,
                  hidden_size_, hidden_[row]);
      for (int at = 0; at < hidden_size_; ++at) hidden_[row][at] *= model_.embedding_scale;
      for (int rope = 0; rope < model_.rope_count; ++rope) {
        rope_angles(model_.ropes[rope], token.rope_position,
                    angles_[row] + rope * model_.head_size);
      }
    });
  }

  bool is_handed_over(int index) const {
    return std::count(batch_.feature_layers, batch_.feature_layers + batch_.feature_count, index);
  }

  // Copies the residual stream before a layer out, for a draft head that reads it.
  void hand_over(Worker& worker, int index, int64_t first_token, const Chunk& chunk) const {
    for (int feature = 0; feature < batch_.feature_count; ++feature) {
      if (batch_.feature_layers[feature] != index) continue;
      worker.share(chunk.count, [&](int row) {
        const int64_t place = (first_token + row) * batch_.feature_count + feature;
        std::copy_n(hidden_[row], hidden_size_, batch_.features + place * hidden_size_);
      });
    }
  }

  // Leaves the queries in `wide_`, and the keys and values in the cache.
  void read_keys(Worker& worker, int index, const Chunk& chunk) const {
    const Layer& layer = model_.layers[index];
    const int size = model_.head_size, turned = model_.heads + model_.kv_heads;
    project_normed(worker, layer.before_attention, layer.qkv, chunk, wide_[0], wide_.stride());
    worker.share(chunk.count, [&](int row) {
      for (int head = 0; head < turned; ++head) {
        float* channels = wide_[row] + head * size;
        const Norm& norm = head < model_.heads ? layer.query : layer.key;
        if (norm.gain) rms_norm(norm, channels, size, channels);
        if (layer.rope >= 0)
          apply_rope(angles_[row] + layer.rope * size, model_.ropes[layer.rope].pairs, channels);
      }
      const Token& token = chunk.tokens[row];
      with_type(cache_.type, [&](auto number) {
        for (int head = 0; head < 2 * model_.kv_heads; ++head) {
          const int buffer = 2 * index + head / model_.kv_heads;
          convert(wide_[row] + (model_.heads + head) * size, size,
                  cell<decltype(number)>(buffer, token.slot, head % model_.kv_heads, token.cell));
        }
      });
    });
  }

  void attend(Worker& worker, int index, const Chunk& chunk) const {
    const Layer& layer = model_.layers[index];
    int starts[kChunk + 1], runs = 0;  // of neighbouring tokens in one slot
    for (int at = 0; at < chunk.count; ++at) {
      const bool joins = runs && at - starts[runs - 1] < tokens_per_task() &&
                         chunk.tokens[at].slot == chunk.tokens[at - 1].slot;
      if (!joins) starts[runs++] = at;
    }
    starts[runs] = chunk.count;
    worker.share(model_.kv_heads * runs, [&](int task) {
      const int run = task % runs;
      attend_run(attenders_[worker.index], index, task / runs, chunk, starts[run], starts[run + 1]);
    });
    auto fill = [&](int at, float* to) {
      std::copy_n(attended_[at], model_.heads * model_.head_size, to);
    };
    add_projected(worker, layer.out, layer.after_attention, chunk, fill);
  }

  void attend_run(const Attender& attender, int index, int kv_head, const Chunk& chunk, int begin,
                  int end) const {
    const Layer& layer = model_.layers[index];
    const int size = model_.head_size, queries = (end - begin) * group_,
              slot = chunk.tokens[begin].slot;
    auto column = [&](int query) { return (kv_head * group_ + query % group_) * size; };
    for (int query = 0; query < queries; ++query) {
      const float* from = wide_[chunk.rows[begin + query / group_]] + column(query);
      for (int at = 0; at < size; ++at)
        attender.query(query)[at] = from[at] * layer.attention_scale;
    }
    with_type(cache_.type, [&](auto number) {
      using Number = decltype(number);
      attender.attend(chunk.tokens + begin, end - begin, group_, batch_.ancestry, layer.window,
                      cell<Number>(2 * index, slot, kv_head, 0),
                      cell<Number>(2 * index + 1, slot, kv_head, 0));
    });
    for (int query = 0; query < queries; ++query) {
      std::copy_n(attender.result(query), size, attended_[begin + query / group_] + column(query));
    }
  }

  void feed_forward(Worker& worker, const Layer& layer, const Chunk& chunk) const {
    const int inner = layer.down.parts[0].inputs;
    project_normed(worker, layer.before_mlp, layer.gate_up, chunk, wide_[0], wide_.stride());
    auto fill = [&](int at, float* to) {
      activate(wide_[at], wide_[at] + inner, inner, layer.uses_gelu, to);
    };
    add_projected(worker, layer.down, layer.after_mlp, chunk, fill);
  }

  void project_normed(Worker& worker, const Norm& norm, const Projection& projection,
                      const Chunk& chunk, float* outputs, int64_t stride) const {
    auto fill = [&](int at, float* to) {
      rms_norm(norm, hidden_[chunk.rows[at]], hidden_size_, to);
    };
    projector_.project(worker, projection, chunk.count, fill, outputs, stride);
  }

  // Adds a projection to the residual stream.
  template <class Fill>
  void add_projected(Worker& worker, const Projection& projection, const Norm& norm,
                     const Chunk& chunk, Fill fill) const {
    projector_.project(worker, projection, chunk.count, fill, update_[0], update_.stride());
    worker.share(chunk.count, [&](int at) {
      float *update = update_[at], *hidden = hidden_[chunk.rows[at]];
      if (norm.gain) rms_norm(norm, update, hidden_size_, update);
      for (int channel = 0; channel < hidden_size_; ++channel) hidden[channel] += update[channel];
    });
  }

  const Decoder& model_;
  const Cache& cache_;
  const Batch& batch_;
  const Split chunks_;
  const int hidden_size_, group_;  // a group of query heads shares a key head
  Rows<float> hidden_, update_, attended_, wide_, angles_;
  Projector projector_;
  std::deque<Attender> attenders_;
};

}  // namespace ahsd
