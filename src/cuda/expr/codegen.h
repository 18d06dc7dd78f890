// CUDA C++ for one fused kernel. Its one parameter is a list of 64-bit words, so sizes, strides,
// pointers and numbers all change without a new compile.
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
    int index;  // Of the buffer or the argument.
    int word;
  };

  std::string constants;  // Go before the prelude.
  std::string body;       // Goes after it.
  std::vector<int64_t> words;
  std::vector<Slot> slots;
};

FusedSource generate_source(const FusedKernel& kernel, const FusedPlan& plan);

}  // namespace trine::cuda
