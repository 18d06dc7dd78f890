// The GPU's forward pass of a ternary layer in training. rounded.cu explains it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/rounded_linear_params.h"

namespace trine::cuda {

struct DeviceFacts;
struct Gpu;
struct LinearPlan;

// Plans a GEMM for any number of tokens, and never the GEMV.
LinearPlan plan_tiled_linear(const PackedLinearParams& params, const DeviceFacts& facts);

void quantize_rows(const Gpu& gpu, const QuantizeRowsParams& params);
size_t rounded_linear_scratch(int64_t rows, int64_t columns);
void rounded_linear(const Gpu& gpu, const RoundedLinearParams& params, std::byte* scratch);

}  // namespace trine::cuda
