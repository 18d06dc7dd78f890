// What the ternary kernels take, and their launches, each in a file that compiles on its own.
#pragma once

#include "cuda/runtime/gpu.h"
#include "cuda/ternary/plan.h"

namespace trine::cuda {

struct TernaryArguments {
  TernaryLinearParams params;
  TernaryPlan plan;
  uint4* activations;
  float* units;  // [tokens]: what an activation of 1 stands for.
};

void launch_prepare(const Gpu& gpu, const TernaryArguments& arguments);
void launch_sm80_ternary(const Gpu& gpu, const TernaryArguments& arguments);

}  // namespace trine::cuda
