// The tokens that go through the layers together, and their rows of numbers.
#pragma once

#include "product.h"

namespace ahsd {

struct Chunk {
  const Token* tokens;
  int count;
};

// A chunk, cut into runs of neighbouring tokens of one row.
class Runs {
 public:
  explicit Runs(Chunk chunk, int longest = kLongestChunk) {
    for (int at = 0; at < chunk.count; ++at) {
      const bool joins = count && at - starts_[count - 1] < longest &&
                         chunk.tokens[at].slot == chunk.tokens[at - 1].slot;
      if (!joins) starts_[count++] = at;
    }
    starts_[count] = chunk.count;
  }

  int count = 0;

  int start(int run) const { return starts_[run]; }
  int end(int run) const { return starts_[run + 1]; }

 private:
  int starts_[kLongestChunk + 1];
};

// Each has a row for every token of a chunk.
struct Activations {
  Activations(const Decoder& model, int tokens)
      : hidden_size(model.embedding.inputs),
        angles_per_rope(2 * most_pairs(model)),
        hidden(tokens, hidden_size),
        update(tokens, hidden_size),
        projected(tokens, model.widest_row),
        mixed(tokens, model.widest_row),
        angles(tokens, model.rope_count * angles_per_rope),
        layer_inputs(tokens, model.layer_count * model.layer_inputs.size),
        adapters(1, tokens) {}

  const int hidden_size, angles_per_rope;
  const Rows<float> hidden;     // the residual stream
  const Rows<float> update;     // what a part of a layer adds to it
  const Rows<float> projected;  // by that part's first projection
  const Rows<float> mixed;      // what a mixer's second projection reads
  const Rows<float> angles, layer_inputs;
  const Rows<int32_t> adapters;  // one row, with each token's pick

  void move_row(int from, int to) const {
    adapters[0][to] = adapters[0][from];
    for (const Rows<float>* rows : {&hidden, &projected, &mixed, &angles, &layer_inputs}) {
      std::copy_n((*rows)[from], rows->stride(), (*rows)[to]);
    }
  }

 private:
  static int most_pairs(const Decoder& model) {
    int pairs = 0;
    for (int at = 0; at < model.rope_count; ++at) pairs = std::max(pairs, model.ropes[at].pairs);
    return pairs;
  }
};

}  // namespace ahsd
