// One vector type, as wide as the instruction set that this build is compiled for. The kernels
// are written once over it. With AHSD_REFERENCE, plain C++ stands in for every instruction.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(AHSD_REFERENCE)
#elif defined(__AVX512BW__)
#define AHSD_AVX512
#elif defined(__AVX2__)
#define AHSD_AVX2
#elif defined(__ARM_FEATURE_DOTPROD)
#define AHSD_NEON
#include <arm_neon.h>
#else
#error "Compile for AVX2, AVX-512 or NEON with dot products, or define AHSD_REFERENCE."
#endif

// The extensions count only beside their base, since flags such as -march=native may bring any.
#if (defined(AHSD_AVX512) && defined(__AVX512VNNI__)) || \
    (defined(AHSD_AVX2) && defined(__AVXVNNI__))
#define AHSD_VNNI
#endif
#if defined(AHSD_AVX512) && defined(__AVX512BF16__)
#define AHSD_BF16
#endif

#if defined(AHSD_AVX512) || defined(AHSD_AVX2)
#pragma GCC diagnostic push  // GCC 12 warns of its own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define AHSD_INLINE inline __attribute__((always_inline))
// A tile stays in registers only if the loops over it are unrolled.
#define AHSD_UNROLL _Pragma("GCC unroll 32")

namespace ahsd {

#if defined(AHSD_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(AHSD_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(AHSD_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halfwords = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class Value = Floats>
AHSD_INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
AHSD_INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

AHSD_INLINE Floats broadcast(float value) { return value - Floats{}; }

// For a value that is used twice. On x86 the compiler would load it for each use.
AHSD_INLINE Floats load_once(const float* from) {
  Floats values = load(from);
#if defined(AHSD_AVX512) || defined(AHSD_AVX2)
  asm("" : "+v"(values));
#endif
  return values;
}

// Keeps the compiler from working anything out from the value ahead of time.
AHSD_INLINE void forget_value(Ints& value) {
#if defined(AHSD_AVX512) || defined(AHSD_AVX2)
  asm volatile("" : "+v"(value));
#elif defined(AHSD_NEON)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+m"(value));
#endif
}

enum Level { kL2 = 2, kL1 = 3 };

// Past the end of an array, pointer arithmetic is undefined, where a prefetch is harmless.
template <Level level>
AHSD_INLINE void prefetch(const void* base, intptr_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(base) + bytes), 0,
                     level);
}

// The only fused operation: the build forbids the compiler to make others, which could round one
// token differently in two tiles.
AHSD_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(AHSD_AVX512)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(AHSD_AVX2)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(AHSD_NEON)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// Where either is NaN, these give `b`.
AHSD_INLINE Floats larger(Floats a, Floats b) {
#if defined(AHSD_AVX512)
  return _mm512_max_ps(a, b);
#elif defined(AHSD_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
AHSD_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
AHSD_INLINE Floats absolute(Floats values) { return Floats(Words(values) & 0x7fffffff); }

// Adding this rounds a small float to a whole number, which then stands in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// Lane i of the result is lane `pick(i)` of `a` followed by `b`.
template <int (*pick)(int), int... lane>
AHSD_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pick(lane)...);
#else
  return __builtin_shuffle(a, b, Ints{std::integral_constant<int, pick(lane)>::value...});
#endif
}

// Lanes whose numbers differ by the power of two `distance` are partners.
template <int distance>
struct Partners {
  static constexpr int other(int lane) { return lane ^ distance; }
  static constexpr int lower(int lane) { return lane & distance ? lane - distance + kLanes : lane; }
  static constexpr int upper(int lane) { return lower(lane) + distance; }
  static constexpr int own(int lane) { return lane & distance ? lane + kLanes : lane; }
  static constexpr std::make_integer_sequence<int, kLanes> kEach{};

  static AHSD_INLINE Floats swap(Floats a) { return shuffle<other>(a, a, kEach); }
  // One of each pair: `a`'s in the lower lane, and `b`'s in the upper.
  static AHSD_INLINE Floats lowers(Floats a, Floats b) { return shuffle<lower>(a, b, kEach); }
  static AHSD_INLINE Floats uppers(Floats a, Floats b) { return shuffle<upper>(a, b, kEach); }
  static AHSD_INLINE Floats blend(Floats a, Floats b) { return shuffle<own>(a, b, kEach); }
};

// Adds up the lanes whose numbers are equal modulo `period`.
template <int period, int distance = kLanes / 2>
AHSD_INLINE Floats fold(Floats values) {
  if constexpr (distance < period) return values;
  else return fold<period, distance / 2>(values + Partners<distance>::swap(values));
}

AHSD_INLINE float sum_of_lanes(Floats values) { return fold<1>(values)[0]; }

template <int distance = kLanes / 2>
AHSD_INLINE float largest_lane(Floats values) {
  if constexpr (distance == 0) return values[0];
  else return largest_lane<distance / 2>(larger(values, Partners<distance>::swap(values)));
}

template <int distance = 1>
AHSD_INLINE void transpose(Floats (&rows)[kLanes]) {
  if constexpr (distance < kLanes) {
    AHSD_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if (row & distance) continue;
      const Floats a = rows[row], b = rows[row + distance];
      rows[row] = Partners<distance>::lowers(a, b);
      rows[row + distance] = Partners<distance>::uppers(a, b);
    }
    transpose<2 * distance>(rows);
  }
}

// Calls `run` with `width` as a constant, so that each width of a tile has a kernel of its own.
template <int widest, int narrowest = 1, class Run>
AHSD_INLINE void with_width(int width, Run run) {
  if (width == widest) run(std::integral_constant<int, widest>{});
  else if constexpr (widest > narrowest) with_width<widest - 1, narrowest>(width, run);
}

// Some neighbours in a row of numbers, or of tokens.
struct Slice {
  int first, end;

  int size() const { return end - first; }
};

// Cuts a count into the fewest pieces of nearly equal size, so that no narrow piece is left over.
struct Split {
  int pieces, size, longer;

  Split(int count, int largest) : pieces(ceil_div(count, largest)) {
    size = count / std::max(pieces, 1);
    longer = count - size * pieces;
  }
  int start(int piece) const { return piece * size + std::min(piece, longer); }
  int length(int piece) const { return size + (piece < longer); }
  int piece_of(int index) const {
    return index < start(longer) ? index / (size + 1) : (index - longer) / size;
  }
};

}  // namespace ahsd
