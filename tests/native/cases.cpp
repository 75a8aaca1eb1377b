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

// Between -size and size. With 8 bits and a `size` of 2^n, every float type holds them exactly.
void* numbers(Type type, int count, float size, float middle = 0) {
  std::vector<float> values(count);
  for (float& value : values) {
    seed = seed * 1664525 + 1013904223;
    value = middle + (int(seed >> 24) - 128) / 128.f * size;
  }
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

Matrix matrix(Type type, int outputs, int inputs) {
  const Type source = type == Type::kInt8 ? Type::kBfloat16 : type;
  const void* weights = numbers(source, outputs * inputs, 0.25f);
  Matrix made{weights, source, outputs, inputs, floats(outputs, 0.25f), nullptr, source};
  if (type != Type::kInt8) return made;
  const Groups groups(inputs);
  auto* panels = allocate<uint8_t>(ceil_div(outputs, kPanel) * groups.count * groups.bytes());
  ahsd_quantize(&kThreads, &made, panels);
  made.weights = panels;
  made.type = type;
  return made;
}

void print(const char* kind, Type type, const float* values, int count) {
  const char* names[] = {"float32", "bfloat16", "float16", "int8"};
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

// Two rows read a prompt. One then reads a tree, keeps its second branch, and reads on.
void passes(Type type, Type cache_type, int size, int heads, int kv_heads, int prompt) {
  const int hidden = 37, inner = 51, vocabulary = 67, cells = prompt + 3, queries = heads * size;
  auto norm = [](int count) { return Norm{floats(count, 0.25f, 1), 1e-5f}; };
  auto one = [&](int outputs, int inputs) {
    return Projection{1, {matrix(type, outputs, inputs)}};
  };
  auto key = [&] { return matrix(type, kv_heads * size, hidden); };
  Layer layers[2];
  for (int at = 0; at < 2; ++at) {
    auto optional = [&](int count) { return at ? norm(count) : Norm{}; };
    layers[at] = {{3, {matrix(type, queries, hidden), key(), key()}},
                  one(hidden, queries),
                  one(2 * inner, hidden),
                  one(hidden, inner),
                  norm(hidden),
                  optional(size),
                  optional(size),
                  optional(hidden),
                  norm(hidden),
                  optional(hidden),
                  at - 1,
                  5 * at,
                  0.125f,
                  at};
  }
  const Rope rope{floats(size / 2, 0.5f, 0.5f), size / 2, 1};
  Decoder model{matrix(cache_type, vocabulary, hidden),
                4,
                heads,
                kv_heads,
                size,
                2,
                1,
                layers,
                &rope,
                norm(hidden),
                one(vocabulary, hidden)};
  if (type == Type::kInt8) {
    model.head.parts[0].exact_rows = model.embedding.weights;
    model.head.parts[0].exact_type = cache_type;
  }
  const bool is_int16 = type != Type::kFloat32;
  const int bytes = is_int16 ? HeadBlock<int16_t>::bytes(size) : HeadBlock<float>::bytes(size);
  const LayerCache places[] = {{kv_heads, size, 0, 0}, {kv_heads, size, 1, 0}};
  uint8_t** tables[4];
  for (uint8_t**& table : tables) {
    const int blocks = ceil_div(cells, kBlockCells);
    table = allocate<uint8_t*>(blocks);
    for (int at = 0; at < blocks; ++at) table[at] = allocate<uint8_t>(kv_heads * bytes);
  }
  const Cache cache{cache_type, is_int16, 2, 2, places, tables};

  auto committed = [&](int slot, int at) {
    return Token{(7 * at + slot) % vocabulary, at, slot, at, at + 1, at, 0, at == prompt - 1};
  };
  std::vector<Token> tokens;
  for (int at = 0; at < 2 * prompt; ++at) tokens.push_back(committed(at / prompt, at % prompt));
  const uint8_t ancestry[] = {1, 0, 1, 0, 1, 1};
  tokens.push_back({3, prompt, 1, prompt, prompt, prompt, 0, 1});
  tokens.push_back({4, prompt, 1, prompt + 1, prompt, prompt, 1, 1});
  tokens.push_back({5, prompt + 1, 1, prompt + 2, prompt, prompt + 1, 3, 1});
  float* logits = allocate<float>(6 * vocabulary);
  const int32_t handed_over[] = {1, type == Type::kInt8 ? 2 : 0};
  float* features = allocate<float>(2 * hidden * tokens.size());
  Batch batch{int(tokens.size()), tokens.data(), ancestry, 2, handed_over, features};
  ahsd_decode(&kThreads, &model, &cache, &batch, logits);
  print("pass", type, features, 2 * hidden * tokens.size());

  Token last = committed(1, prompt + 2);
  last.wants_logits = 1;
  Cache second = cache;
  second.tables += cache.table_count;
  const Move moves[] = {{prompt + 1, prompt}, {prompt + 2, prompt + 1}};
  ahsd_move_cells(&kThreads, &second, moves, 2);
  void* states = numbers(cache_type, 2 * kv_heads * prompt * size, 0);
  ahsd_read_cells(&kThreads, &second, 0, 1, prompt, states);
  ahsd_write_cells(&kThreads, &second, 0, 0, prompt, states);
  batch = {1, &last, nullptr};
  ahsd_decode(&kThreads, &model, &cache, &batch, logits + 5 * vocabulary);
  print("pass", type, logits, 6 * vocabulary);
}

void ranking(int size, int count) {
  int64_t* best = allocate<int64_t>(2 * count);
  float* chances = allocate<float>(2 * count);
  ahsd_best_few(&kThreads, floats(2 * size, 8), 2, size, count, best, chances);
  print("chances", Type::kFloat32, chances, 2 * count);
  print("ranks", Type::kFloat32, std::vector<float>(best, best + 2 * count).data(), 2 * count);
}

}  // namespace

int main() {
  for (Type type : {Type::kFloat32, Type::kBfloat16, Type::kFloat16, Type::kInt8}) {
    for (int tokens = 1; tokens <= 13; ++tokens)
      product(type, tokens, 5 * tokens - 4, 29 * tokens - 28);
    product(type, 75, 33, 47);
    product(type, 7, 3, 2301);
    const Type cache_type = type == Type::kInt8 ? Type::kBfloat16 : type;
    passes(type, cache_type, 6, 3, 1, 71);
    passes(type, cache_type, 70, 2, 2, 58);
  }
  // The tree lies across two spans.
  for (Type type : {Type::kFloat32, Type::kFloat16}) passes(type, type, 7, 2, 1, kSpanCells - 1);
  for (int size : {1, 5, 131, 1000}) ranking(size, std::min(size, 4));
}
