#include <bit>

#include "cuda/launches.h"
#include "cuda/linear/arguments.cuh"

namespace trine::cuda {

void ternary_linear(const Gpu& gpu, const TernaryLinearParams& params, std::byte* scratch) {
  const int64_t row_bytes = prepared_row_bytes(params);
  const auto halves = static_cast<unsigned>(params.weight.group_columns / kScaleGroupMultiple);
  TernaryArguments arguments{
      .params = params,
      .plan = plan_ternary_linear(params, gpu.facts),
      .chunks = static_cast<int>(params.weight.padded_columns / kChunkColumns),
      .group_shift = std::has_single_bit(halves) ? std::countr_zero(halves) : -1,
      .aligned_x = is_aligned(params.x, 16),
      .aligned_out = is_aligned(params.out, 16),
      .activations = scratch,
      .row_stride = row_bytes,
      .row_bytes = row_bytes,
      .units = reinterpret_cast<float*>(scratch + params.x.count * row_bytes)};
  if (arguments.plan.kernel == TernaryKernel::kStream) return launch_stream_ternary(gpu, arguments);

  if (arguments.plan.prepares) {
    launch_prepare(gpu, arguments);
  } else {
    arguments.activations = static_cast<std::byte*>(params.x.data);
    arguments.row_stride = params.x.strides[0] * size_of(params.x.dtype);
    arguments.row_bytes = params.x.width * size_of(params.x.dtype);
  }
  if (arguments.plan.kernel == TernaryKernel::kSm80) return launch_sm80_ternary(gpu, arguments);
  visit_operand(arguments.plan.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    launch_sm90_ternary<kOperand>(gpu, arguments);
  });
}

}  // namespace trine::cuda
