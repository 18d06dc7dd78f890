#include <bit>
#include <numeric>

#include "cuda/launches.h"
#include "cuda/linear/arguments.cuh"

namespace trine::cuda {

LinearArguments linear_arguments(const PackedLinearParams& params, const LinearPlan& plan,
                                 std::byte* scratch) {
  const WeightPanels& weight = params.weight;
  const int64_t row_bytes = prepared_row_bytes(params);
  const auto chunks = static_cast<int>(weight.padded_columns / chunk_columns(weight.bits));
  const bool has_own_entries = weight.groups == int64_t{chunks} * plan.stage_groups &&
                               kChunkColumns % weight.group_columns == 0;
  // A single group is as good as the widest one that there could be.
  const auto slices = static_cast<unsigned>(
      params.weight.groups > 1 ? params.weight.group_columns / kSliceColumns : 1 << 30);
  return {.params = params,
          .plan = plan,
          .chunks = chunks,
          .by_chunks = Divisor(chunks),
          .by_warp_chunks = Divisor(plan.stream.warp_chunks),
          .by_row_warps = Divisor(plan.stream.row_warps),
          .inverse_width = 1 / static_cast<float>(params.x.width),
          .chunk_entry_bytes = has_own_entries ? plan.stage_groups * weight.entry_bytes() : 0,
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
}

void planned_linear(const Gpu& gpu, const PackedLinearParams& params, const LinearPlan& plan,
                    std::byte* scratch) {
  LinearArguments arguments = linear_arguments(params, plan, scratch);
  if (plan.kernel == LinearKernel::kStream) {
    return params.fused ? launch_stream_linear<true>(gpu, arguments)
                        : launch_stream_linear<false>(gpu, arguments);
  }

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

void packed_linear(const Gpu& gpu, const PackedLinearParams& params, std::byte* scratch) {
  planned_linear(gpu, params, plan_packed_linear(params, gpu.facts), scratch);
}

}  // namespace trine::cuda
