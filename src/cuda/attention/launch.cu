#include <numbers>

#include "cuda/attention/tile.cuh"
#include "cuda/launches.h"

namespace trine::cuda {

void attention(const Gpu& gpu, const AttentionParams& params, std::byte* scratch) {
  for (const AttentionPass& pass : plan_attention(params, gpu.facts)) {
    if (pass.units == 0) continue;
    const AttentionArguments arguments{
        .params = params,
        .pass = pass,
        .log2_scale = static_cast<float>(params.scale * std::numbers::log2e),
        .vector_out = is_vectorizable(params.out, params.dim, 4 * size_of(params.out.dtype)),
        .partials = reinterpret_cast<float*>(scratch),
        .counters = gpu.counters,
        .errors = gpu.errors};
    if (pass.kernel == AttentionKernel::kGeneral) {
      launch_general_attention(gpu, arguments);
    } else if (params.k.dtype == DType::kF16) {
      launch_sm80_attention<__half>(gpu, arguments);
    } else {
      launch_sm80_attention<__nv_bfloat16>(gpu, arguments);
    }
  }
}

}  // namespace trine::cuda
