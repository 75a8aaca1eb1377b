// Which builds of the core this CPU can run.
#pragma once

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(_WIN32)
extern "C" __declspec(dllimport) int IsProcessorFeaturePresent(unsigned long feature);
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ahsd {

#if defined(__x86_64__)

// The CPU is asked itself, since the compilers' helpers need a library that Windows lacks.
struct CpuId {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit CpuId(unsigned leaf, unsigned part = 0) {
    __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx);
  }
};

constexpr bool has_all(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

inline bool can_run(std::string_view build) {
  constexpr unsigned kXgetbv = 1 << 27, kYmmState = 0x06, kZmmState = 0xe6;
  constexpr unsigned kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;
  const CpuId vendor(0), basic(1), extended(7), newer(7, 1);
  unsigned saved = 0;  // the registers that the system keeps for each thread
  if (basic.ecx & kXgetbv) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");

  const bool avx2 = has_all(saved, kYmmState) && has_all(basic.ecx, bit_FMA | bit_F16C) &&
                    has_all(extended.ebx, bit_AVX2);
  const bool avx512 =
      avx2 && has_all(saved, kZmmState) &&
      has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool vnni = avx512 && has_all(extended.ecx, bit_AVX512VNNI);
  if (build == "avx2") return avx2;
  if (build == "avx_vnni") return avx2 && has_all(newer.eax, kAvxVnni);
  if (build == "avx512") return avx512;
  if (build == "vnni") return vnni;
  // Intel's cores have this instruction too, but their kernels are untimed.
  const bool is_amd = vendor.ebx == signature_AMD_ebx;
  return build == "vnni_bf16" && vnni && has_all(newer.eax, kAvx512Bf16) && is_amd;
}

#else

inline bool has_dot_products() {
#if defined(__APPLE__)
  int has_dot = 0;
  size_t size = sizeof has_dot;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dot, &size, nullptr, 0);
  return has_dot;
#elif defined(_WIN32)
  constexpr unsigned long kArmDotProducts = 43;
  return IsProcessorFeaturePresent(kArmDotProducts);
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

inline bool can_run(std::string_view build) { return build == "neon" && has_dot_products(); }

#endif

}  // namespace ahsd
