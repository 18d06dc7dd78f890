#include "cpu/isa/target.h"

#include <hwy/targets.h>

#include <string>

#include "core/fail.h"

#if HWY_ARCH_X86_64
#include <cpuid.h>
#elif HWY_ARCH_ARM_A64 && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace trine::cpu {
namespace {

// Whether there is an int8 dot product for vectors of AVX2 or of NEON.
bool has_dot_product() {
#if HWY_ARCH_X86_64
  // Clang 14's __builtin_cpu_supports does not know AVX-VNNI. A processor without this subleaf
  // answers with zeros.
  constexpr unsigned kAvxVnni = 1U << 4;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & kAvxVnni) != 0;
#elif HWY_ARCH_ARM_A64 && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

}  // namespace

std::vector<Target> supported_targets() {
  const int64_t highway = hwy::SupportedTargets() & HWY_TARGETS;
  std::vector<Target> targets;
#if HWY_ARCH_X86
  if ((highway & HWY_AVX3) != 0) {
    if (__builtin_cpu_supports("avx512vnni")) {
      targets.push_back({"avx512_vnni", Simd::kAvx512, Int8Isa::kAvx512Vnni});
    }
    targets.push_back({"avx512", Simd::kAvx512, Int8Isa::kAvx2});
  }
  if ((highway & HWY_AVX2) != 0) {
    if (has_dot_product()) targets.push_back({"avx2_vnni", Simd::kAvx2, Int8Isa::kAvx2Vnni});
    targets.push_back({"avx2", Simd::kAvx2, Int8Isa::kAvx2});
  }
  if ((highway & HWY_SSE4) != 0) targets.push_back({"sse4", Simd::kSse4, Int8Isa::kPortable});
#else
  if ((highway & HWY_NEON) != 0) {
    if (has_dot_product()) targets.push_back({"neon_dot", Simd::kNeon, Int8Isa::kNeonDot});
    targets.push_back({"neon", Simd::kNeon, Int8Isa::kPortable});
  }
#endif
  targets.push_back({"portable", Simd::kPortable, Int8Isa::kPortable});
  return targets;
}

Target choose_target(const std::vector<Target>& supported, std::string_view forced) {
  if (forced.empty()) return supported.front();
  std::string names;
  for (const Target& target : supported) {
    if (target.name == forced) return target;
    names += concat(names.empty() ? "" : ", ", target.name);
  }
  fail("TRINE_CPU_TARGET must be one that this processor runs (", names, "), got '", forced, "'");
}

}  // namespace trine::cpu
