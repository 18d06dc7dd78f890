// The host functions that launch the kernels of a mixture of experts. The caller has made the GPU
// current.
#pragma once

#include <cstddef>

#include "core/expert_params.h"
#include "cuda/runtime/gpu.h"

namespace trine::cuda {

size_t grouped_linear_scratch(const GroupedLinearParams& params);
void grouped_linear(const Gpu& gpu, const GroupedLinearParams& params, std::byte* scratch);
void route(const Gpu& gpu, const RouteParams& params);
void mix(const Gpu& gpu, const MixParams& params);

}  // namespace trine::cuda
