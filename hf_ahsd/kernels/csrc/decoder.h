// A whole pass of a Llama-family decoder, from token ids to logits.
#pragma once

#include "attention_step.h"
#include "linear.h"

namespace ahsd {

// `Number` is what the cache holds.
template <class Number>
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
        projector_(threads, chunks_.length(0), widest_row(model)),
        attention_(threads, model, cache, batch, chunks_.length(0)) {}

  void run(Worker& worker, float* logits) const {
    for (int piece = 0; piece < chunks_.pieces; ++piece) {
      Chunk chunk;
      for (int at = 0; at < chunks_.length(piece); ++at)
        chunk.add(batch_.tokens[chunks_.start(piece) + at], at);
      embed(worker, chunk);
      for (int index = 0; index < model_.layer_count; ++index) {
        hand_over(worker, index, chunks_.start(piece), chunk);
        project_and_store(worker, index, chunk);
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
  void project_and_store(Worker& worker, int index, const Chunk& chunk) const {
    const Layer& layer = model_.layers[index];
    project_normed(worker, layer.before_attention, layer.qkv, chunk, wide_[0], wide_.stride());
    // Neighbouring cells of a head share cache lines, so one task writes them.
    const Split pieces(chunk.count, kPanelCells);
    worker.share(model_.kv_heads * pieces.pieces, [&](int task) {
      const int piece = task % pieces.pieces, first = pieces.start(piece);
      for (int row = first; row < first + pieces.length(piece); ++row) {
        turn_and_store(index, task / pieces.pieces, chunk.tokens[row], row);
      }
    });
  }

  void turn_and_store(int index, int kv_head, const Token& token, int row) const {
    const Layer& layer = model_.layers[index];
    const int size = model_.head_size;
    auto turn = [&](const Norm& norm, float* channels) {
      if (norm.gain) rms_norm(norm, channels, size, channels);
      if (layer.rope < 0) return;
      apply_rope(angles_[row] + layer.rope * size, model_.ropes[layer.rope].pairs, channels);
    };
    for (int head = kv_head * group_; head < (kv_head + 1) * group_; ++head) {
      turn(layer.query, wide_[row] + head * size);
    }
    float* key = wide_[row] + (model_.heads + kv_head) * size;
    float* value = key + model_.kv_heads * size;
    turn(layer.key, key);
    for (float* states : {key, value}) round_to_type(cache_.type, states, size);
    const HeadBlock<Number> block(cache_, token.slot, index, kv_head, token.cell / kBlockCells);
    block.write(token.cell % kBlockCells, key, value);
  }

  void attend(Worker& worker, int index, const Chunk& chunk) const {
    const Layer& layer = model_.layers[index];
    auto queries = [&](int at) { return wide_[chunk.rows[at]]; };
    attention_.attend(worker, index, chunk.tokens, chunk.count, queries, attended_);
    auto fill = [&](int at, float* to) {
      std::copy_n(attended_[at], model_.heads * model_.head_size, to);
    };
    add_projected(worker, layer.out, layer.after_attention, chunk, fill);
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
  AttentionStep<Number> attention_;
};

}  // namespace ahsd
