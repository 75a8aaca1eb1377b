// The core's C interface. kernels/structs.py mirrors these structs, and Python checks every shape
// and index, so nothing is checked again here.
#pragma once

#include <cstdint>

#define AHSD_API extern "C" __attribute__((visibility("default")))

namespace ahsd {

// Rises with any change to this file or to the int8 layout. An exported folder checks it.
constexpr int kVersion = 2;

enum class Type : int32_t { kFloat32, kBfloat16, kFloat16, kInt8 };

struct Threads {
  int32_t count;
  // GOMP_parallel of torch's own OpenMP runtime. If it is null, each call starts its own threads.
  void (*launch)(void (*work)(void*), void* argument, unsigned count, unsigned flags);
};

struct Matrix {
  const void* weights;  // floats as [outputs, inputs], or int8 panels
  Type type;
  int32_t outputs, inputs;
  const float* bias;  // or null
  // For an int8 head: its weights as floats, with which the best outputs are scored again.
  const void* exact_rows;
  Type exact_type;
};

// Matrices of one type that read the same input. Their outputs lie side by side.
struct Projection {
  int32_t count;
  Matrix parts[3];
};

struct Norm {
  const float* gain;  // null where the model has no such norm
  float epsilon;
};

struct Rope {
  const float* frequencies;
  int32_t pairs;  // of channels that turn, in each head
  float scale;
};

struct Layer {
  Projection qkv, out, gate_up, down;
  Norm before_attention, query, key, after_attention, before_mlp, after_mlp;
  int32_t rope;    // an index into the decoder's, or -1 for none
  int32_t window;  // 0 for none
  float attention_scale;
  int32_t uses_gelu;  // the tanh form, in place of SiLU
};

struct Decoder {
  Matrix embedding;
  float embedding_scale;
  int32_t heads, kv_heads, head_size;
  int32_t layer_count, rope_count;
  const Layer* layers;
  const Rope* ropes;
  Norm final_norm;
  Projection head;
};

// Where a layer keeps its keys and values.
struct LayerCache {
  int32_t heads, head_size;
  int32_t table;   // which of a slot's block tables
  int64_t offset;  // in bytes, within each block of that table
};

struct Cache {
  Type type;         // of the model's keys and values
  int32_t is_int16;  // whether they are kept as 16-bit whole numbers, or else as fp32
  int32_t layer_count, table_count;
  const LayerCache* layers;
  uint8_t* const* const* tables;  // [slots, table_count]: the addresses of the blocks, in order
};

// It sees the cells before `trunk_end`, and those from there to its own that its ancestry flags.
struct Token {
  int32_t id, position, slot, cell, trunk_end;
  int32_t rope_position;  // the caller may have shifted it
  int32_t ancestry;       // where its flags start in the batch's
  int32_t wants_logits;
};

// An accepted guess goes to the cell of its position.
struct Move {
  int32_t source, target;
};

struct Batch {
  int32_t token_count;
  const Token* tokens;  // each after those that it sees
  const uint8_t* ancestry;
  // The inputs of these layers are written to `features`, as [tokens, feature_count, hidden].
  // The index after the last layer stands for that layer's output.
  int32_t feature_count = 0;
  const int32_t* feature_layers = nullptr;
  float* features = nullptr;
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
// These three work on the cache's first slot. States are [2, heads, count, head size], keys first.
AHSD_API int ahsd_move_cells(const ahsd::Threads*, const ahsd::Cache*, const ahsd::Move*,
                             int32_t count);
AHSD_API int ahsd_read_cells(const ahsd::Threads*, const ahsd::Cache*, int32_t layer, int32_t first,
                             int32_t count, void* states);
AHSD_API int ahsd_write_cells(const ahsd::Threads*, const ahsd::Cache*, int32_t layer,
                              int32_t first, int32_t count, const void* states);
// For each row of scores: its `count` best tokens, and their softmax probabilities.
AHSD_API int ahsd_best_few(const ahsd::Threads*, const float* scores, int32_t rows, int32_t size,
                           int32_t count, int64_t* tokens, float* probabilities);
