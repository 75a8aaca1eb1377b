// Stands in for the instructions that set the VNNI builds apart, on a CPU that lacks them.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

template <class Vector>
Vector add_byte_products(Vector sums, Vector unsigned_bytes, Vector signed_bytes) {
  int32_t lanes[sizeof(Vector) / 4];
  std::memcpy(lanes, &sums, sizeof sums);
  for (unsigned at = 0; at < sizeof(Vector); ++at) {
    lanes[at / 4] += reinterpret_cast<uint8_t*>(&unsigned_bytes)[at] *
                     int8_t(reinterpret_cast<uint8_t*>(&signed_bytes)[at]);
  }
  std::memcpy(&sums, lanes, sizeof sums);
  return sums;
}

#if defined(__AVX512BW__)

#define _mm512_dpwssd_epi32(sums, a, b) _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))

inline __m512 add_bfloat16_products(__m512 sums, __m512bh a, __m512bh b) {
  auto odd = [](__m512bh pairs) { return __m512(__v16su(pairs) & 0xffff0000); };
  auto even = [](__m512bh pairs) { return __m512(__v16su(pairs) << 16); };
  return sums + odd(a) * odd(b) + even(a) * even(b);
}

#define __AVX512VNNI__ 1
#define _mm512_dpbusd_epi32 add_byte_products
#define _mm512_dpbf16_ps add_bfloat16_products

#else

#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 add_byte_products
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))

#endif

#if defined(EMULATE_vnni_bf16)
#define __AVX512BF16__ 1
#endif
