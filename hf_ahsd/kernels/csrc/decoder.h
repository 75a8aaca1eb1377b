// A whole pass of a decoder, from token ids to logits.
#pragma once

#include "attention_step.h"
#include "experts_step.h"
#include "recurrent_step.h"

namespace ahsd {

// A small model's products have only a few panels. More workers than those would find no task, and
// make each step's barrier slower. Among a few workers, a barrier costs next to nothing.
inline int useful_workers(int threads, const Decoder& model, int tokens) {
  constexpr int kFew = 8;
  const int stacks = ceil_div(std::min(tokens, kLongestChunk), kStack);
  return std::min(threads, std::max(ceil_div(model.embedding.inputs, kPanel) * stacks, kFew));
}

// `Number` is what the cache holds.
template <class Number>
class Pass {
 public:
  Pass(int threads, const Decoder& model, const Cache& cache, const Batch& batch)
      : model_(model),
        batch_(batch),
        chunks_(batch.token_count, chunk_size(threads, model)),
        longest_(chunks_.length(0)),
        last_for_all_(last_layer_for_all_tokens()),
        rows_(model, longest_),
        projector_(threads, longest_, model.widest_row, model.most_ranks, rows_.adapters[0]),
        recurrent_(threads, cache, batch, rows_, longest_) {
    for (const Layer* layer = model.layers; layer < model.layers + model.layer_count; ++layer) {
      const Attention& attention = layer->mixer.attention;
      if (layer->mixer.kind == MixerKind::kAttention && !step_for(attention, attention_)) {
        attention_.emplace_back(threads, model, attention, cache, batch, rows_, longest_);
      }
      const Experts& experts = layer->feed_forward.experts;
      if (experts.count && !step_for(experts, experts_)) {
        experts_.emplace_back(threads, experts, rows_, longest_);
      }
    }
    std::copy_if(batch.tokens, batch.tokens + batch.token_count, std::back_inserter(wanted_),
                 wants_logits);
  }

  void run(Worker& worker, float* logits) const {
    for (int piece = 0, done = 0; piece < chunks_.pieces; ++piece) {
      Chunk chunk{batch_.tokens + chunks_.start(piece), chunks_.length(piece)};
      const int count = int(std::count_if(chunk.tokens, chunk.tokens + chunk.count, wants_logits));
      const Chunk wanted{wanted_.data() + done, count};
      embed(worker, chunk);
      for (int index = 0; index < model_.layer_count; ++index) {
        hand_over(worker, index, chunk);
        chunk =
            mix(worker, model_.layers[index].mixer, chunk, index == last_for_all_ ? wanted : chunk);
        feed_forward(worker, model_.layers[index].feed_forward, chunk.count);
        inject(worker, index, chunk.count);
      }
      hand_over(worker, model_.layer_count, chunk);
      narrow_down(worker, chunk, wanted);
      score(worker, count, logits + int64_t{done} * outputs_of(model_.head));
      done += count;
    }
  }

 private:
  static constexpr int kLogitsPerTask = 4096;

  static bool wants_logits(const Token& token) { return token.wants_logits; }

  // With experts a chunk is longer, so that each of them gets tokens enough for its weights.
  static int chunk_size(int threads, const Decoder& model) {
    int64_t size = chunk_for(threads);
    for (const Layer* layer = model.layers; layer < model.layers + model.layer_count; ++layer) {
      const Experts& experts = layer->feed_forward.experts;
      if (experts.count) size = std::max(size, int64_t{kStack} * experts.count / experts.active);
    }
    return int(std::min<int64_t>(size, kLongestChunk));
  }

  // Past the last layer that writes to the cache, only the tokens that want logits go on.
  int last_layer_for_all_tokens() const {
    int last = model_.layer_count - 1;
    auto writes = [](const Mixer& mixer) {
      return mixer.kind != MixerKind::kNone &&
             mixer.attention.key_source != KeySource::kEarlierLayer;
    };
    while (last > 0 && !writes(model_.layers[last].mixer)) --last;
    for (int at = 0; at < batch_.feature_count; ++at)
      last = std::max(last, batch_.feature_layers[at]);
    return last;
  }

  template <class Shape, class Step>
  static const Step* step_for(const Shape& shape, const std::deque<Step>& steps) {
    for (const Step& step : steps) {
      if (step.suits(shape)) return &step;
    }
    return nullptr;
  }

  auto normed(const Norm& norm) const {
    return [this, norm](int row, Slice slice, float* to) {
      rms_norm(norm, rows_.hidden[row], rows_.hidden_size, slice, to);
    };
  }

  void embed(Worker& worker, Chunk chunk) const {
    auto look_up = [](const Matrix& table, float scale, int64_t id, float* to) {
      if (table.type == Type::kInt8) read_int8_row(table, id, to);
      else read_floats(table.weights, table.type, id * table.inputs, table.inputs, to);
      for (int at = 0; at < table.inputs; ++at) to[at] *= scale;
    };
    worker.share(chunk.count, [&](int row) {
      const Token& token = chunk.tokens[row];
      float* const hidden = rows_.hidden[row];
      rows_.adapters[0][row] = token.adapter;
      if (token.embedding < 0) look_up(model_.embedding, model_.embedding_scale, token.id, hidden);
      else std::copy_n(batch_.embeddings[token.embedding], rows_.hidden_size, hidden);
      for (int rope = 0; rope < model_.rope_count; ++rope) {
        float* const angles = rows_.angles[row] + rope * rows_.angles_per_rope;
        rope_angles(model_.ropes[rope], token.rope_positions, angles);
      }
    });

    const LayerInputs& inputs = model_.layer_inputs;
    if (!inputs.size) return;
    project_normed(worker, Norm{}, inputs.projection, chunk.count);
    worker.share(chunk.count, [&](int row) {
      float *const projected = rows_.projected[row], *const own = rows_.layer_inputs[row];
      look_up(inputs.table, inputs.table_scale, chunk.tokens[row].id, own);
      for (int at = 0; at < inputs.table.inputs; at += inputs.size) {
        rms_norm(inputs.norm, projected + at, inputs.size, projected + at);
      }
      for (int at = 0; at < inputs.table.inputs; ++at) own[at] += projected[at];
    });
  }

  // Copies the residual stream before a layer out, for a draft head that reads it.
  void hand_over(Worker& worker, int index, Chunk chunk) const {
    const int size = rows_.hidden_size;
    for (int feature = 0; feature < batch_.feature_count; ++feature) {
      if (batch_.feature_layers[feature] != index) continue;
      worker.share(chunk.count, [&](int row) {
        const int64_t place = (chunk.tokens + row - batch_.tokens) * batch_.feature_count + feature;
        std::copy_n(rows_.hidden[row], size, batch_.features + place * size);
      });
    }
  }

  // Gives the first rows to the `wanted` tokens, unless the chunk has no others.
  void narrow_down(Worker& worker, Chunk chunk, Chunk wanted) const {
    worker.share(wanted.count < chunk.count, [&](int) {
      for (int row = 0, kept = 0; row < chunk.count; ++row) {
        if (chunk.tokens[row].wants_logits && kept++ < row) rows_.move_row(row, kept - 1);
      }
    });
  }

  // All of the chunk goes into the cache, and the `remaining` tokens go on. It returns those.
  Chunk mix(Worker& worker, const Mixer& mixer, Chunk chunk, Chunk remaining) const {
    if (mixer.kind == MixerKind::kNone) {
      narrow_down(worker, chunk, remaining);
      return remaining;
    }
    project_normed(worker, mixer.before, mixer.in, chunk.count);
    if (mixer.kind == MixerKind::kAttention) {
      const AttentionStep<Number>& step = *step_for(mixer.attention, attention_);
      if (remaining.count == chunk.count) {
        step.store_and_attend(worker, mixer, chunk);
      } else {
        step.store(worker, mixer, chunk);
        narrow_down(worker, chunk, remaining);
        step.attend(worker, mixer, remaining);
      }
    } else {
      if (mixer.kind == MixerKind::kShortConvolution)
        recurrent_.short_convolution(worker, mixer, chunk);
      else recurrent_.delta_rule(worker, mixer, chunk);
      narrow_down(worker, chunk, remaining);
    }
    auto fill = [&](int row, Slice slice, float* to) {
      std::copy_n(rows_.mixed[row] + slice.first, slice.size(), to + slice.first);
    };
    add_projection(worker, mixer.out, mixer.after, remaining.count, fill);
    return remaining;
  }

  void feed_forward(Worker& worker, const FeedForward& part, int count) const {
    if (part.kind == FeedForwardKind::kNone) return;
    const Mlp& mlp = part.mlp;
    const bool has_mlp = part.kind != FeedForwardKind::kExperts;
    const bool has_experts = part.kind != FeedForwardKind::kMlp;
    const ExpertsStep* experts = has_experts ? step_for(part.experts, experts_) : nullptr;
    const int inner = mlp.down.parts[0].inputs, size = rows_.hidden_size;
    const bool is_weighted = outputs_of(mlp.gate_up) > 2 * inner;
    if (has_mlp) {
      project_normed(worker, mlp.before, mlp.gate_up, count);
      auto fill = [&](int row, Slice slice, float* to) {
        activate(mlp.activation, rows_.projected[row], inner, slice, to);
      };
      if (!experts && !mlp.after.gain && !is_weighted) {
        return add_projection(worker, mlp.down, part.after, count, fill);
      }
      project_update(worker, mlp.down, count, fill);
    }
    if (experts) experts->run(worker, projector_, part.experts, count);
    worker.share(count, [&](int row) {
      float* const update = rows_.update[row];
      if (has_mlp) rms_norm(mlp.after, update, size, update);
      if (is_weighted) {
        const float weight = 1 / (1 + std::exp(-rows_.projected[row][2 * inner]));
        for (int at = 0; at < size; ++at) update[at] *= weight;
      }
      if (experts) {
        float* const routed = has_mlp ? rows_.mixed[row] : update;
        experts->combine(row, routed);
        rms_norm(part.experts.after, routed, size, routed);
        for (int at = 0; has_mlp && at < size; ++at) update[at] += routed[at];
      }
      add_update(part.after, row);
    });
  }

  // The end of a Gemma 4 layer: its own input, and then its scale.
  void inject(Worker& worker, int index, int count) const {
    const Layer& layer = model_.layers[index];
    const int size = model_.layer_inputs.size;
    if (size) {
      project_normed(worker, Norm{}, layer.injection.gate_up, count);
      auto fill = [&](int row, Slice slice, float* to) {
        const float* own = rows_.layer_inputs[row] + index * size;
        activate(layer.injection.activation.kind, rows_.projected[row], own, slice, to);
      };
      project_update(worker, layer.injection.down, count, fill);
    }
    worker.share(size || layer.output_scale != 1 ? count : 0, [&](int row) {
      if (size) add_update(layer.injection.after, row);
      for (int at = 0; at < rows_.hidden_size; ++at) rows_.hidden[row][at] *= layer.output_scale;
    });
  }

  void score(Worker& worker, int count, float* logits) const {
    const int vocabulary = outputs_of(model_.head), pieces = ceil_div(vocabulary, kLogitsPerTask);
    projector_.project(worker, model_.head, count, normed(model_.final_norm), logits, vocabulary);
    worker.share(model_.logit_scale != 1 || model_.logit_cap ? count * pieces : 0, [&](int task) {
      const int first = task % pieces * kLogitsPerTask;
      finish_logits(logits + int64_t{task / pieces} * vocabulary + first,
                    std::min(kLogitsPerTask, vocabulary - first), model_.logit_scale,
                    model_.logit_cap);
    });
  }

  void project_normed(Worker& worker, const Norm& norm, const Projection& projection,
                      int count) const {
    const Rows<float>& to = rows_.projected;
    projector_.project(worker, projection, count, normed(norm), to[0], to.stride());
  }

  template <class Fill>
  void project_update(Worker& worker, const Projection& projection, int count, Fill fill) const {
    projector_.project(worker, projection, count, fill, rows_.update[0], rows_.update.stride());
  }

  // Adds a projection to the residual stream. With no norm in between, each panel adds its own
  // outputs, which saves a step.
  template <class Fill>
  void add_projection(Worker& worker, const Projection& projection, const Norm& norm, int count,
                      Fill fill) const {
    auto then = [&](int row, Slice slice) {
      if (!norm.gain) add_update(row, slice);
    };
    const Rows<float>& to = rows_.update;
    projector_.project(worker, projection, count, fill, to[0], to.stride(), then);
    worker.share(norm.gain ? count : 0, [&](int row) { add_update(norm, row); });
  }

  void add_update(const Norm& norm, int row) const {
    rms_norm(norm, rows_.update[row], rows_.hidden_size, rows_.update[row]);
    add_update(row, {0, rows_.hidden_size});
  }

  void add_update(int row, Slice slice) const {
    const float *const update = rows_.update[row], scale = model_.residual_scale;
    float* const hidden = rows_.hidden[row];
    for (int at = slice.first; at < slice.end; ++at) hidden[at] += update[at] * scale;
  }

  const Decoder& model_;
  const Batch& batch_;
  const Split chunks_;
  const int longest_, last_for_all_;
  const Activations rows_;
  const Projector projector_;
  const RecurrentStep recurrent_;
  // One for each shape that the layers have.
  std::deque<AttentionStep<Number>> attention_;
  std::deque<ExpertsStep> experts_;
  std::vector<Token> wanted_;
};

}  // namespace ahsd
