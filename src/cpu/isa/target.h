// The instruction sets that kernels are compiled for, and the choice among them.
#pragma once

#include <string_view>
#include <vector>

namespace trine::cpu {

// Highway's vectors.
enum class Simd { kPortable, kSse4, kAvx2, kAvx512, kNeon };

// The micro-kernel for int8 activations.
enum class Int8Isa { kPortable, kAvx2, kAvx2Vnni, kAvx512Vnni, kNeonDot };

struct Target {
  std::string_view name;
  Simd simd;
  Int8Isa int8;
};

// The targets that this processor runs, best first.
std::vector<Target> supported_targets();

// The target that `forced` names, or the best when it is empty.
Target choose_target(const std::vector<Target>& supported, std::string_view forced);

}  // namespace trine::cpu
