#include <bit>
#include <numeric>

#include "cuda/launches.h"
#include "cuda/linear/arguments.cuh"

namespace trine::cuda {

void packed_linear(const Gpu& gpu, const PackedLinearParams& params, std::byte* scratch) {
  const int64_t row_bytes = prepared_row_bytes(params);
  // A single group is as good as the widest one that there could be.
  const auto slices = static_cast<unsigned>(
      params.weight.groups > 1 ? params.weight.group_columns / kSliceColumns : 1 << 30);
  LinearArguments arguments{
      .params = params,
      .plan = plan_packed_linear(params, gpu.facts),
      .chunks = static_cast<int>(params.weight.padded_columns / kChunkColumns),
      .group_slices = Divisor(static_cast<int>(slices)),
      .group_shift = std::countr_zero(slices),
      .group_mask = std::gcd(static_cast<int>(slices), kChunkSlices) - 1,
      .entry_bytes = params.weight.entry_bytes(),
      .has_groups = !params.weight.has_row_scales(),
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
  visit_operand(arguments.plan.arithmetic.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    launch_sm90_linear<kOperand>(gpu, arguments);
  });
}

}  // namespace trine::cuda
