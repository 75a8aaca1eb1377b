// Runs every entry point of the core on seeded inputs of odd sizes, and prints a line of results
// for each case. Buffers have their exact sizes, so that a sanitizer sees any step past an end.

#include <cstdio>
#include <list>

#include "core.cpp"

namespace {

const Threads kThreads{3, nullptr};
constexpr Type kFloatTypes[] = {Type::kFloat32, Type::kBfloat16, Type::kFloat16};

std::list<std::vector<uint8_t>> memory;
uint32_t seed = 1;

template <class Value>
Value* allocate(size_t count) {
  return reinterpret_cast<Value*>(memory.emplace_back(count * sizeof(Value)).data());
}

uint8_t next_byte() {
  seed = seed * 1664525 + 1013904223;
  return seed >> 24;
}

// Between -size and size. With 8 bits and a `size` of 2^n, every float type holds them exactly.
void* numbers(Type type, int count, float size, float middle = 0) {
  std::vector<float> values(count);
  for (float& value : values) value = middle + (next_byte() - 128) / 128.f * size;
  void* stored = nullptr;
  with_type(type, [&](auto number) {
    stored = allocate<decltype(number)>(count);
    convert(values.data(), count, static_cast<decltype(number)*>(stored));
  });
  return stored;
}

float* floats(int count, float size, float middle = 0) {
  return static_cast<float*>(numbers(Type::kFloat32, count, size, middle));
}

// From bf16. With `count`, a stack of experts.
Matrix quantized(Matrix floats, int count = 1) {
  const int64_t bytes = QuantizedFormat<8>::bytes(floats);
  auto* panels = allocate<uint8_t>(count * bytes);
  for (int expert = 0; expert < count; ++expert) {
    Matrix own = floats;
    own.weights = static_cast<const Bfloat16*>(own.weights) + expert * own.outputs * own.inputs;
    ahsd_quantize(&kThreads, &own, panels + expert * bytes);
  }
  floats.weights = panels;
  floats.type = Type::kInt8;
  return floats;
}

// Any bytes are nibbles, so this only has to write gains and scales that make sense.
Matrix random_int4(Matrix made, int count) {
  const Groups groups(made.inputs);
  const int padded = groups.size * groups.count, nibble_bytes = groups.size * kPanel / 2;
  uint8_t* to = allocate<uint8_t>(count * QuantizedFormat<4>::bytes(made));
  made.weights = to;
  made.type = Type::kInt4;
  auto append = [&](const void* from, int bytes) {
    to = std::copy_n(static_cast<const uint8_t*>(from), bytes, to);
  };
  for (int expert = 0; expert < count; ++expert) {
    append(numbers(Type::kBfloat16, padded, 2), gain_bytes(made));
    for (int group = 0; group < ceil_div(made.outputs, kPanel) * groups.count; ++group) {
      for (int at = 0; at < nibble_bytes; ++at) *to++ = next_byte();
      append(numbers(Type::kBfloat16, kPanel, 1 / 16.f), kPanel * sizeof(Bfloat16));
    }
  }
  return made;
}

// The reordered one has levels that are too wide for 16-bit sums, and an order that strays.
Matrix random_block4(Matrix made, Type type, int count) {
  made.type = type;
  const bool reorders = type == Type::kReorderedBlock4;
  const int blocks = ceil_div(made.inputs, kBlock);
  uint8_t* to = allocate<uint8_t>(count * format_of(made).bytes(made));
  made.weights = to;
  auto append = [&](const void* from, int bytes) {
    to = std::copy_n(static_cast<const uint8_t*>(from), bytes, to);
  };
  for (int expert = 0; expert < count; ++expert) {
    Block4Header header{{}, reorders ? 1 / 128.f : 1 / 16.f, {}};
    for (int8_t& level : header.levels)
      level = reorders ? next_byte() - 128 : next_byte() % 33 - 16;
    append(&header, sizeof header);
    for (int place = 0; reorders && place < blocks * kBlock; ++place) {
      const int32_t input = place * 7 % (made.inputs + 2) - 1;
      append(&input, sizeof input);
    }
    for (int block = 0; block < ceil_div(made.outputs, kPanel) * blocks; ++block) {
      for (unsigned at = 0; at < sizeof(Block4::words); ++at) *to++ = next_byte();
      append(numbers(Type::kFloat16, 2 * kPanel, 0.25f), 2 * kPanel * sizeof(Float16));
    }
  }
  return made;
}

bool is_quantized(Type type) { return type >= Type::kInt8; }

Matrix matrix(Type type, int outputs, int inputs, int count = 1) {
  Matrix made{};
  made.type = made.exact_type = is_quantized(type) ? Type::kBfloat16 : type;
  made.weights = numbers(made.type, count * outputs * inputs, 0.25f);
  made.outputs = outputs;
  made.inputs = inputs;
  made.bias = floats(count * outputs, 0.25f);
  if (type == Type::kInt4) return random_int4(made, count);
  if (type >= Type::kBlock4) return random_block4(made, type, count);
  return type == Type::kInt8 ? quantized(made, count) : made;
}

void print(const char* kind, Type type, const float* values, int count) {
  const char* names[] = {"float32", "bfloat16", "float16", "int8", "int4", "block4", "reordered"};
  std::printf("%s-%s", kind, names[int(type)]);
  for (int at = 0; at < count; ++at) std::printf(" %.9g", values[at]);
  std::puts("");
}

void product(Type type, int tokens, int outputs, int inputs) {
  const Projection projection{1, {matrix(type, outputs, inputs)}};
  const Type token_type = kFloatTypes[tokens % 3];
  float* sums = allocate<float>(tokens * outputs);
  ahsd_linear(&kThreads, &projection, numbers(token_type, tokens * inputs, 2), token_type, tokens,
              sums);
  print("product", type, sums, tokens * outputs);
}

constexpr int kHidden = 37, kInner = 51, kVocabulary = 67, kLayerInput = 5;

struct Shape {
  Type type, cache_type;
  int size, heads, kv_heads;

  static Norm norm(int count = kHidden) { return {floats(count, 0.25f, 1), 1e-5f}; }
  Projection one(int outputs, int inputs) const { return {1, {matrix(type, outputs, inputs)}}; }
  Matrix keys() const { return matrix(type, kv_heads * size, kHidden); }

  Mlp mlp(ActivationKind kind, int projected = 2 * kInner, int inner = kInner) const {
    return {one(projected, kHidden), one(kHidden, inner), {kind, 0, 0}, norm(), {}};
  }

  Layer llama() const {
    Layer layer{};
    layer.mixer.before = norm();
    layer.mixer.in = {3, {matrix(type, heads * size, kHidden), keys(), keys()}};
    layer.mixer.out = one(kHidden, heads * size);
    layer.mixer.attention.heads = heads;
    layer.mixer.attention.kv_heads = kv_heads;
    layer.mixer.attention.head_size = size;
    layer.mixer.attention.rope = -1;
    layer.mixer.attention.scale = 0.125f;
    layer.feed_forward.mlp = mlp(ActivationKind::kSilu);
    layer.output_scale = 1;
    return layer;
  }

  // It has the second table of blocks.
  Layer gemma() const {
    Layer layer = llama();
    layer.mixer.cache_layer = 1;
    layer.mixer.attention.query = layer.mixer.attention.key = norm(size);
    layer.mixer.attention.rope = 0;
    layer.mixer.attention.window = 5;
    layer.mixer.after = layer.feed_forward.after = norm();
    layer.feed_forward.mlp.activation.kind = ActivationKind::kGeluTanh;
    return layer;
  }

  // With all the options of attention, an adapter, and a part in floats.
  Layer gated() const {
    Layer layer = llama();
    Attention& attention = layer.mixer.attention;
    layer.mixer.in = {2, {matrix(type, 2 * heads * size, kHidden), keys()}};
    layer.mixer.in.parts[1] = matrix(cache_type, kv_heads * size, kHidden);
    attention.key_source = KeySource::kKeysAsValues;
    attention.is_gated = 1;
    attention.value = norm(size);
    attention.sinks = floats(heads, 1);
    attention.scale_growth = 0.1f;
    attention.growth_period = 9;
    Matrix& queries = layer.mixer.in.parts[0];
    auto* adapters = allocate<Adapter>(queries.adapter_count = 2);
    for (int at = 0, rank = 3; at < 2; ++at, rank = 18) {
      adapters[at] = {numbers(cache_type, rank * kHidden, 0.25f),
                      numbers(cache_type, queries.outputs * rank, 0.25f),
                      cache_type,
                      rank,
                      0.5f,
                      at + 1};
    }
    queries.adapters = adapters;
    return layer;
  }

  Layer sharing_keys() const {
    Layer layer = gemma();
    layer.mixer.in.count = 1;
    layer.mixer.attention.key_source = KeySource::kEarlierLayer;
    return layer;
  }

  // It has experts, and for the delta rule a shared one too.
  Layer recurrent(const RecurrentLayer& keeps, int index) const {
    Layer layer = llama();
    const int heads = keeps.value_heads, mixed = heads ? heads * keeps.value_size : keeps.channels;
    layer.mixer = Mixer{};
    layer.mixer.kind = heads ? MixerKind::kGatedDelta : MixerKind::kShortConvolution;
    layer.mixer.cache_layer = index;
    layer.mixer.before = norm();
    layer.mixer.in = one(heads ? keeps.channels + mixed + 2 * heads : 3 * mixed, kHidden);
    layer.mixer.out = one(kHidden, mixed);
    layer.mixer.convolution = {floats(keeps.kernel_size * keeps.channels, 0.5f),
                               floats(keeps.channels, 0.25f)};
    layer.mixer.delta_rule = {floats(heads, 0.5f, 0.5f), floats(heads, 1), norm(keeps.value_size),
                              nullptr, nullptr};
    if (heads && cache_type != Type::kFloat32) {
      layer.mixer.kind = MixerKind::kMamba2;
      layer.mixer.in = one(keeps.channels + mixed + heads, kHidden);
      layer.mixer.delta_rule.output = norm(mixed);
      layer.mixer.delta_rule.skips = floats(heads, 1);
    }

    FeedForward& part = layer.feed_forward;
    part.kind = heads ? FeedForwardKind::kMlpAndExperts : FeedForwardKind::kExperts;
    part.mlp = heads ? mlp(ActivationKind::kSilu, 2 * kInner + 1) : Mlp{};
    part.experts = experts(heads ? ActivationKind::kSilu : ActivationKind::kClampedSwiglu);
    return layer;
  }

  Experts experts(ActivationKind kind) const {
    Experts made{};
    made.count = 3;
    // Rounding could tip a choice. So in rounded types all are taken, and only their order varies.
    made.active = type == Type::kFloat32 ? 2 : 3;
    made.renormalizes = kind == ActivationKind::kSilu;
    made.router = {1, {matrix(Type::kFloat32, made.count, kHidden)}};
    made.gate_up = matrix(type, 2 * 11, kHidden, made.count);
    made.down = matrix(type, kHidden, 11, made.count);
    made.gate_up.is_transposed = made.down.is_transposed =
        !made.renormalizes && !is_quantized(type);
    made.activation = {kind, 1.7f, 1};
    made.before_router = made.before = norm();
    made.scales = floats(made.count, 0.25f, 1);
    return made;
  }
};

// Two rows read a prompt. One then reads a tree, keeps its second branch, and reads on.
void passes(Shape shape, int prompt, bool is_hybrid = false) {
  const auto [type, cache_type, size, heads, kv_heads] = shape;
  constexpr int64_t kDeltaState = 4 * 96 + 2 * 2 * 5 * kBand, kStateSize = kDeltaState + 3 * 64;
  constexpr int64_t kDeltaTrace = 96 + 2 * 2 * kBand + 32, kTraceSize = kDeltaTrace + 64;
  const RecurrentLayer recurrent[] = {{2 * 5 + 2 * 35, 4, 1, 2, 5, 35, 0, 0},
                                      {kHidden, 3, 0, 0, 0, 0, kDeltaState, kDeltaTrace}};
  std::vector<Layer> layers{shape.llama(), shape.gemma()};
  if (is_hybrid) {
    layers = {shape.recurrent(recurrent[0], 0), shape.gated(), shape.gemma(),
              shape.recurrent(recurrent[1], 1), shape.sharing_keys()};
  }
  const int layer_count = int(layers.size());
  auto* axes = allocate<int32_t>(size / 2);
  axes[0] = kRopeAxes - 1;
  const Rope rope{floats(size / 2, 0.5f, 0.5f), axes, size / 2, 1};
  Decoder model{};
  model.embedding = matrix(cache_type, kVocabulary, kHidden);
  model.embedding_scale = 4;
  model.residual_scale = model.logit_scale = is_hybrid ? 0.5f : 1;
  model.layer_count = layer_count;
  model.layers = layers.data();
  model.rope_count = 1;
  model.ropes = &rope;
  model.final_norm = shape.norm();
  model.head = shape.one(kVocabulary, kHidden);
  model.widest_row = std::max(2 * kInner, (heads + 2 * kv_heads) * size);
  if (type == Type::kInt8) {
    model.head.parts[0] = quantized(model.embedding);
    model.head.parts[0].exact_rows = model.embedding.weights;
  }
  if (type == Type::kInt4) model.head.parts[0] = model.embedding = quantized(model.embedding);
  if (is_hybrid) {
    const int all = layer_count * kLayerInput;
    model.layer_inputs = {kLayerInput, matrix(cache_type, kVocabulary, all), 2,
                          shape.one(all, kHidden), shape.norm(kLayerInput)};
    for (Layer& layer : layers) {
      layer.injection = shape.mlp(ActivationKind::kGeluTanh, kLayerInput, kLayerInput);
      layer.output_scale = 0.75f;
    }
    model.logit_cap = 3;
    model.widest_row = outputs_of(layers[0].mixer.in) + recurrent[0].value_heads;
    model.most_ranks = 21;
  }

  const bool is_int16 = type != Type::kFloat32;
  const int bytes = is_int16 ? HeadBlock<int16_t>::bytes(size) : HeadBlock<float>::bytes(size);
  const LayerCache places[] = {{kv_heads, size, 0, 0}, {kv_heads, size, 1, 0}};
  uint8_t** tables[4];
  for (uint8_t**& table : tables) {
    const int blocks = ceil_div(prompt + 3, kBlockCells);
    table = allocate<uint8_t*>(blocks);
    for (int at = 0; at < blocks; ++at) table[at] = allocate<uint8_t>(kv_heads * bytes);
  }
  float* const states[] = {allocate<float>(kStateSize), allocate<float>(kStateSize)};
  float* const traces[] = {allocate<float>(kTraceSize), allocate<float>(3 * kTraceSize)};
  float* const checkpoint = allocate<float>(kStateSize);
  const Cache cache{cache_type,    is_int16,  2,      2,      places,    tables,
                    2 * is_hybrid, recurrent, states, traces, kTraceSize};

  auto committed = [&](int slot, int at) {
    const int id = (7 * at + slot) % kVocabulary;
    return Token{id, at, slot, at, at + 1, {at, at, 2 * at}, at == prompt - 1, 0, -1, -1, at % 4};
  };
  auto guess = [&](int id, int at, int cell, int ancestry) {
    return Token{id, at, 1, cell, prompt, {at, at, at}, 1, ancestry, -1, -1};
  };
  std::vector<Token> tokens;
  for (int at = 0; at < 2 * prompt; ++at) tokens.push_back(committed(at / prompt, at % prompt));
  tokens[9].checkpoint = tokens[3].embedding = 0;
  const float* const embedding = floats(kHidden, 1);
  const uint8_t ancestry[] = {1, 0, 1, 0, 1, 1};
  tokens.push_back(guess(3, prompt, prompt, 0));
  tokens.push_back(guess(4, prompt, prompt + 1, 1));
  tokens.push_back(guess(5, prompt + 1, prompt + 2, 3));
  float* logits = allocate<float>(6 * kVocabulary);
  const int32_t handed_over[] = {1, type == Type::kInt8 ? layer_count : 0};
  float* features = allocate<float>(2 * kHidden * tokens.size());
  Batch batch{int(tokens.size()), tokens.data(), ancestry, &checkpoint, &embedding, 2,
              handed_over,        features};
  ahsd_decode(&kThreads, &model, &cache, &batch, logits);
  print("pass", type, features, 2 * kHidden * tokens.size());
  if (is_hybrid) print("pass", type, checkpoint, kStateSize);

  Token last = committed(1, prompt + 2);
  last.wants_logits = 1;
  Cache second = cache;
  second.tables += cache.table_count;
  ++second.states, ++second.traces;
  const int32_t kept[] = {1, 2};
  ahsd_commit_guesses(&kThreads, &second, kept, 2);
  const Move moves[] = {{prompt + 1, prompt}, {prompt + 2, prompt + 1}};
  ahsd_move_cells(&kThreads, &second, moves, 2);
  void* cells = numbers(cache_type, 2 * kv_heads * prompt * size, 0);
  ahsd_read_cells(&kThreads, &second, 0, 1, prompt, cells);
  ahsd_write_cells(&kThreads, &second, 0, 0, prompt, cells);
  batch = {1, &last, nullptr};
  ahsd_decode(&kThreads, &model, &cache, &batch, logits + 5 * kVocabulary);
  print("pass", type, logits, 6 * kVocabulary);
}

void ranking(int size, int count) {
  int64_t* best = allocate<int64_t>(2 * count);
  float* chances = allocate<float>(2 * count);
  ahsd_best_few(&kThreads, floats(2 * size, 8), 2, size, count, best, chances);
  print("chances", Type::kFloat32, chances, 2 * count);
  print("ranks", Type::kFloat32, std::vector<float>(best, best + 2 * count).data(), 2 * count);
  const Nucleus nucleus{0.2, -99};
  float* kept = allocate<float>(2 * size);
  ahsd_keep_nucleus(&kThreads, floats(2 * size, 8), 2, size, &nucleus, kept);
  print("nucleus", Type::kFloat32, kept, 2 * size);
}

}  // namespace

int main() {
  for (Type type : {Type::kFloat32, Type::kBfloat16, Type::kFloat16, Type::kInt8, Type::kInt4,
                    Type::kBlock4, Type::kReorderedBlock4}) {
    for (int tokens = 1; tokens <= 13; ++tokens)
      product(type, tokens, 5 * tokens - 4, 29 * tokens - 28);
    product(type, 75, 33, 47);
    product(type, 7, 3, 2301);
    const Type cache_type = is_quantized(type) ? Type::kBfloat16 : type;
    if (type < Type::kBlock4) passes({type, cache_type, 6, 3, 1}, 71);
    if (type < Type::kBlock4) passes({type, cache_type, 70, 2, 2}, 58);
    passes({type, cache_type, 10, 4, 2}, 59, true);
  }
  // The tree lies across two spans.
  for (Type type : {Type::kFloat32, Type::kFloat16}) passes({type, type, 7, 2, 1}, kSpanCells - 1);
  for (int size : {1, 5, 131, 1000}) ranking(size, std::min(size, 4));
}
