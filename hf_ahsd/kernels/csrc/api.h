// The core's C interface. kernels/structs.py mirrors these structs, and Python checks every shape
// and index, so nothing is checked again here.
#pragma once

#include <cstdint>

#if defined(_WIN32)
#define AHSD_API extern "C" __declspec(dllexport)
#else
#define AHSD_API extern "C" __attribute__((visibility("default")))
#endif

namespace ahsd {

// Rises with any change to this file or to a layout of weights. An exported folder checks it.
constexpr int kVersion = 6;

enum class Type : int32_t {
  kFloat32,
  kBfloat16,
  kFloat16,
  kInt8,
  kInt4,
  kBlock4,
  kReorderedBlock4
};

struct Threads {
  int32_t count;
  // GOMP_parallel of torch's own OpenMP runtime. If it is null, the core uses a pool of its own.
  void (*launch)(void (*work)(void*), void* argument, unsigned count, unsigned flags);
};

// LoRA. It adds `scale` * up * down * input to a matrix's outputs.
struct Adapter {
  const void *down, *up;  // floats, as [rank, inputs] and [outputs, rank]
  Type type;
  int32_t rank;
  float scale;
  int32_t number = 0;     // above 0, by which a token can pick it
  int32_t is_active = 1;  // whether it serves the tokens that pick none
};

struct Matrix {
  const void* weights;  // floats as [outputs, inputs], or quantized panels
  Type type;
  int32_t outputs, inputs;
  const float* bias;  // or null
  // For an int8 head: its weights as floats, with which the best outputs are scored again.
  const void* exact_rows;
  Type exact_type;
  int32_t is_transposed;  // an expert's floats may lie as [inputs, outputs]
  int32_t adapter_count;
  const Adapter* adapters;
};

constexpr int kMostParts = 4;

// Matrices that read the same input. Their outputs lie side by side.
struct Projection {
  int32_t count;
  Matrix parts[kMostParts];
};

struct Norm {
  const float* gain;  // null where the model has no such norm
  float epsilon;
};

constexpr int kRopeAxes = 3;  // an image's patches have a time, a row and a column

struct Rope {
  const float* frequencies;
  const int32_t* axes;  // which of a token's positions turns each pair
  int32_t pairs;        // of channels that turn, in each head
  float scale;
};

// What a token's projection holds after its queries.
enum class KeySource : int32_t { kKeysAndValues, kKeysAsValues, kEarlierLayer };

struct Attention {
  int32_t heads, kv_heads, head_size;
  KeySource key_source;
  Norm query, key, value;
  int32_t norms_span_heads;  // or else each head is normed on its own
  int32_t is_gated;          // each query is then followed by a gate for its result
  int32_t rope;              // an index into the decoder's, or -1 for none
  int32_t window;            // 0 for none
  float scale;
  // The scale grows by this share of log(1 + position / period), with a whole quotient.
  float scale_growth;
  int32_t growth_period;
  const float* sinks;  // for each head, the score of a key with no value; or null
};

// Of each channel on its own, over the latest tokens.
struct Convolution {
  const float* weights;  // [kernel size, channels], for the oldest token first
  const float* bias;     // or null
};

// The gated delta rule, or Mamba-2, which is that rule without its recall.
struct DeltaRule {
  const float *decay_rates, *step_biases;  // for each value head
  Norm output;
  const float* skips;    // Mamba-2 adds this much of each value head's input to its result
  const int32_t* order;  // for each place of the projection, the output that belongs there; or null
};

enum class MixerKind : int32_t { kAttention, kGatedDelta, kShortConvolution, kMamba2, kNone };

// The part of a layer in which tokens see each other.
struct Mixer {
  MixerKind kind;
  int32_t cache_layer;  // among the cache's layers of keys and values, or its recurrent ones
  Norm before, after;
  Projection in, out;
  Attention attention;
  Convolution convolution;
  DeltaRule delta_rule;
};

// kClampedSwiglu is gpt-oss's, in which gates and ups alternate. kSquaredRelu has no gates. The
// others have the gates first.
enum class ActivationKind : int32_t { kSilu, kGeluTanh, kClampedSwiglu, kSquaredRelu };

struct Activation {
  ActivationKind kind;
  float alpha, limit;
};

struct Mlp {
  // If `gate_up` has an output after its gates and ups, that one's sigmoid weighs the result.
  Projection gate_up, down;
  Activation activation;
  Norm before, after;
};

struct Experts {
  int32_t count, active;
  int32_t renormalizes;  // whether the weights of a token's experts add up to 1
  Projection router;
  Matrix gate_up, down;  // the first expert's, which the others follow
  Activation activation;
  Norm before_router, before, after;
  const float* scales;  // for each expert's weight, or null
  // With these, weights are sigmoids and not a softmax. They are added only to choose the experts.
  const float* choice_biases;
};

enum class FeedForwardKind : int32_t { kMlp, kExperts, kMlpAndExperts, kNone };

struct FeedForward {
  FeedForwardKind kind;
  Mlp mlp;
  Experts experts;
  Norm after;
};

struct Layer {
  Mixer mixer;
  FeedForward feed_forward;
  Mlp injection;  // of the layer's own input, which stands in for the ups
  float output_scale;
};

// Gemma 4 gives each layer an input of its own: a token's row of a table, plus a projection.
struct LayerInputs {
  int32_t size;  // 0 for none
  Matrix table;
  float table_scale;
  Projection projection;
  Norm norm;
};

struct Decoder {
  Matrix embedding;
  float embedding_scale, residual_scale, logit_scale;
  float logit_cap;  // 0 for none
  int32_t layer_count, rope_count;
  const Layer* layers;
  const Rope* ropes;
  LayerInputs layer_inputs;
  Norm final_norm;
  Projection head;
  // They size the scratch memory: the most numbers that a projection other than the head reads or
  // writes for a token, and the most ranks that one's adapters have together.
  int32_t widest_row, most_ranks;
};

// Where a layer keeps its keys and values.
struct LayerCache {
  int32_t heads, head_size;
  int32_t table;   // which of a slot's block tables
  int64_t offset;  // in bytes, within each block of that table
};

// Where a recurrent layer keeps its state, and its trace of each guess. A layer that only
// convolves has no heads.
struct RecurrentLayer {
  int32_t channels, kernel_size;
  int32_t key_heads, value_heads, key_size, value_size;
  int64_t state_offset, trace_offset;  // in floats
};

struct Cache {
  Type type;         // of the model's keys and values
  int32_t is_int16;  // whether they are kept as 16-bit whole numbers, or else as fp32
  int32_t layer_count, table_count;
  const LayerCache* layers;
  uint8_t* const* const* tables;  // [slots, table_count]: the addresses of the blocks, in order
  int32_t recurrent_count;
  const RecurrentLayer* recurrent_layers;
  float* const* states;  // for each slot, after its committed tokens
  float* const* traces;  // for each slot, as [guesses, trace_size]
  int64_t trace_size;
};

// It sees the cells before `trunk_end`, and those from there to its own that its ancestry flags.
struct Token {
  int32_t id, position, slot, cell, trunk_end;
  int32_t rope_positions[kRopeAxes];  // an image or the caller may have shifted them
  int32_t wants_logits;
  int32_t ancestry;     // where its flags start in the batch's
  int32_t checkpoint;   // which of the batch's gets the recurrent state after it, or -1
  int32_t embedding;    // which of the batch's stands in for its row of the table, or -1
  int32_t adapter = 0;  // the number of its only adapter, or 0 for the active ones
};

// An accepted guess goes to the cell of its position.
struct Move {
  int32_t source, target;
};

struct Batch {
  int32_t token_count;
  const Token* tokens;  // each after those that it sees
  const uint8_t* ancestry;
  float* const* checkpoints = nullptr;
  const float* const* embeddings = nullptr;
  // The inputs of these layers are written to `features`, as [tokens, feature_count, hidden].
  // The index after the last layer stands for that layer's output.
  int32_t feature_count = 0;
  const int32_t* feature_layers = nullptr;
  float* features = nullptr;
};

// Top-p: the least likely tokens get the score `filler`, up to a probability of `spare` in all.
struct Nucleus {
  double spare;
  float filler;
};

}  // namespace ahsd

AHSD_API int ahsd_version();
// Whether this CPU runs the named build. Ask the reference build, which runs anywhere.
AHSD_API int ahsd_supports(const char* instruction_set);

// These return 0, or 1 if memory ran out.
AHSD_API int ahsd_quantize(const ahsd::Threads*, const ahsd::Matrix* floats, uint8_t* panels);
AHSD_API int ahsd_linear(const ahsd::Threads*, const ahsd::Projection*, const void* inputs,
                         ahsd::Type, int32_t tokens, float* outputs);
AHSD_API int ahsd_decode(const ahsd::Threads*, const ahsd::Decoder*, const ahsd::Cache*,
                         const ahsd::Batch*, float* logits);
// These four work on the cache's first slot. States are [2, heads, count, head size], keys first.
AHSD_API int ahsd_commit_guesses(const ahsd::Threads*, const ahsd::Cache*, const int32_t* guesses,
                                 int32_t count);
AHSD_API int ahsd_move_cells(const ahsd::Threads*, const ahsd::Cache*, const ahsd::Move*,
                             int32_t count);
AHSD_API int ahsd_read_cells(const ahsd::Threads*, const ahsd::Cache*, int32_t layer, int32_t first,
                             int32_t count, void* states);
AHSD_API int ahsd_write_cells(const ahsd::Threads*, const ahsd::Cache*, int32_t layer,
                              int32_t first, int32_t count, const void* states);
// For each row of scores: its `count` best tokens, and their softmax probabilities.
AHSD_API int ahsd_best_few(const ahsd::Threads*, const float* scores, int32_t rows, int32_t size,
                           int32_t count, int64_t* tokens, float* probabilities);
AHSD_API int ahsd_keep_nucleus(const ahsd::Threads*, const float* scores, int32_t rows,
                               int32_t size, const ahsd::Nucleus*, float* kept);
// Each thread does so many million int8 products, and leaves one number in `sums`.
AHSD_API int ahsd_multiply_in_registers(const ahsd::Threads*, int32_t millions, int32_t* sums);
