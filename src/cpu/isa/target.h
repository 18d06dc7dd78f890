// The instruction sets that kernels are compiled for, and the choice among them.
#pragma once

#include <string_view>
#include <vector>

namespace trine::cpu {

struct Bf16Kernel;
struct Int8Kernel;

// The Highway target, and so the vector width, that all kernels but the int8 one use.
// TRINE_FOR_TARGET relies on this order.
enum class Simd { kPortable, kSse4, kAvx2, kAvx512, kNeon };

// One row of the table of instruction sets in target.cc.
struct Target {
  std::string_view name;
  Simd simd = Simd::kPortable;
  bool (*is_supported)() = nullptr;  // Tests whether this processor can run the target.
  const Int8Kernel* int8 = nullptr;  // The micro-kernel for int8 activations.
  const Bf16Kernel* bf16 = nullptr;  // Those for bf16, if there is a matrix unit.
};

// Returns the targets that this processor can run, fastest first.
std::vector<Target> supported_targets();

// Returns the target that `forced` names, or the fastest if `forced` is empty. Throws if the name
// is not among `supported`.
Target choose_target(const std::vector<Target>& supported, std::string_view forced);

}  // namespace trine::cpu
