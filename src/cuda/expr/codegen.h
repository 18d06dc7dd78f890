// Generates the CUDA C++ of one fused kernel. The kernel's only parameter is an array of 64-bit
// words, so that sizes, strides, pointers and scalar arguments can change without recompiling.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/fused_kernel.h"
#include "cuda/expr/plan.h"

namespace trine::cuda {

inline constexpr const char* kFusedEntry = "fused";

struct FusedSource {
  // A word that each call fills in.
  struct Slot {
    enum class Kind { kBuffer, kNumber, kScratch, kCounter };

    Kind kind;
    int index;  // Which buffer or scalar argument it holds.
    int word;
  };

  std::string constants;  // The source that goes before the prelude.
  std::string body;       // The source that goes after it.
  std::vector<int64_t> words;
  std::vector<Slot> slots;
};

FusedSource generate_source(const FusedKernel& kernel, const FusedPlan& plan);

}  // namespace trine::cuda
