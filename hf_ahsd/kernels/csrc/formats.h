// The float types in which weights and caches are stored. All arithmetic is in fp32.
#pragma once

#include <cmath>

#include "api.h"
#include "simd.h"

namespace ahsd {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Calls `run` with a value of the type, from which a generic lambda takes the type.
template <class Run>
AHSD_INLINE void with_type(Type type, Run run) {
  if (type == Type::kBfloat16) run(Bfloat16{});
  else if (type == Type::kFloat16) run(Float16{});
  else run(float{});
}

constexpr int bytes_of(Type floats) { return floats == Type::kFloat32 ? 4 : 2; }

AHSD_INLINE Words load_halfwords(const void* from) {
#if defined(AHSD_AVX512)
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(from)));
#elif defined(AHSD_AVX2)
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return __builtin_convertvector(load<Halfwords>(from), Words);
#endif
}

AHSD_INLINE void store_low_halves(void* to, Words words) {
#if defined(AHSD_AVX2)  // for which compilers find a longer way
  const __m256i low = _mm256_set1_epi64x(0x0d0c090805040100);
  const __m256i packed = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(words), low), 8);
  store(to, _mm256_castsi256_si128(packed));
#else
  store(to, __builtin_convertvector(words, Halfwords));
#endif
}

AHSD_INLINE Floats widen(const float* from) { return load(from); }
AHSD_INLINE Floats widen(const Bfloat16* from) { return Floats(load_halfwords(from) << 16); }
AHSD_INLINE Floats widen(const Float16* from) {
#if defined(AHSD_AVX512)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(AHSD_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(AHSD_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const Words bits = load_halfwords(from), moved = (bits & 0x7fff) << 13;
  const Words finite = Words(Floats(moved) * 0x1p112f);  // the exponents' biases differ by 112
  return Floats(((bits & 0x7c00) == 0x7c00 ? moved | 0x7f800000 : finite) | (bits >> 15) << 31);
#endif
}

// These round to nearest, and ties to even, as torch does.
AHSD_INLINE void narrow(Floats values, float* to) { store(to, values); }
AHSD_INLINE void narrow(Floats values, Bfloat16* to) {
  const Words bits = Words(values), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_low_halves(to, values == values ? rounded : Words{} + 0x7fc0);
}
AHSD_INLINE void narrow(Floats values, Float16* to) {
#if defined(AHSD_AVX512)
  store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(AHSD_AVX2)
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(AHSD_NEON)
  store(to, vcvt_f16_f32(values));
#else
  for (int lane = 0; lane < kLanes; ++lane) {
    const float value = values[lane], size = std::fabs(value);
    int bits = std::isnan(value) ? 0x7e00 : 0x7c00;
    if (size < 65520) {
      const int exponent = std::max(std::ilogb(size), -14);
      bits = ((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent)));
    }
    to[lane] = Float16(bits | std::signbit(value) << 15);
  }
#endif
}

// Reads no more than `count` numbers. Zeros fill the other lanes.
template <class Number>
AHSD_INLINE Floats widen(const Number* from, int count) {
  if (count >= kLanes) return widen(from);
  Number padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return widen(padded);
}

template <class Number>
AHSD_INLINE void narrow(Floats values, Number* to, int count) {
  if (count >= kLanes) return narrow(values, to);
  Number padded[kLanes];
  narrow(values, padded);
  std::copy_n(padded, count, to);
}

template <class From, class To>
AHSD_INLINE void convert(const From* from, int count, To* to) {
  for (int at = 0; at < count; at += kLanes) {
    narrow(widen(from + at, count - at), to + at, count - at);
  }
}

inline void read_floats(const void* from, Type type, int64_t first, int count, float* to) {
  with_type(type, [&](auto number) {
    convert(static_cast<const decltype(number)*>(from) + first, count, to);
  });
}

inline void write_floats(const float* from, int count, void* to, Type type, int64_t first) {
  with_type(type,
            [&](auto number) { convert(from, count, static_cast<decltype(number)*>(to) + first); });
}

}  // namespace ahsd
