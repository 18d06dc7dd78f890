#include <bit>

#include "cuda/launches.h"
#include "cuda/linear/arguments.cuh"

namespace trine::cuda {

void packed_linear(const Gpu& gpu, const PackedLinearParams& params, std::byte* scratch) {
  const int64_t row_bytes = prepared_row_bytes(params);
  const auto halves = static_cast<unsigned>(params.weight.group_columns / kScaleGroupMultiple);
  LinearArguments arguments{
      .params = params,
      .plan = plan_packed_linear(params, gpu.facts),
      .chunks = static_cast<int>(params.weight.padded_columns / kChunkColumns),
      .group_shift = std::has_single_bit(halves) ? std::countr_zero(halves) : -1,
      .aligned_x = is_aligned(params.x, 16),
      .aligned_out = is_aligned(params.out, 16),
      .activations = scratch,
      .row_stride = row_bytes,
      .row_bytes = row_bytes,
      .units = reinterpret_cast<float*>(scratch + params.x.count * row_bytes)};
  if (arguments.plan.kernel == LinearKernel::kStream) return launch_stream_linear(gpu, arguments);

  if (arguments.plan.prepares) {
    launch_prepare(gpu, arguments);
  } else {
    arguments.activations = static_cast<std::byte*>(params.x.data);
    arguments.row_stride = params.x.strides[0] * size_of(params.x.dtype);
    arguments.row_bytes = params.x.width * size_of(params.x.dtype);
  }
  if (arguments.plan.kernel == LinearKernel::kSm80) return launch_sm80_linear(gpu, arguments);
  visit_operand(arguments.plan.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    launch_sm90_linear<kOperand>(gpu, arguments);
  });
}

}  // namespace trine::cuda
