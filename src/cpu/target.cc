#include "cpu/target.h"

#include <hwy/targets.h>

#include <string>

#include "core/fail.h"

namespace trine::cpu {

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
  if ((highway & HWY_AVX2) != 0) targets.push_back({"avx2", Simd::kAvx2, Int8Isa::kAvx2});
  if ((highway & HWY_SSE4) != 0) targets.push_back({"sse4", Simd::kSse4, Int8Isa::kPortable});
#else
  if ((highway & HWY_NEON) != 0) targets.push_back({"neon", Simd::kNeon, Int8Isa::kPortable});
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
