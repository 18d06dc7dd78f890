#include "cuda/experts/arguments.cuh"
#include "cuda/experts/launches.h"

namespace trine::cuda {
namespace {

// Scratch holds the list of tiles, and then what a plain layer keeps there. No tile is narrower
// than 16 tokens.
size_t list_bytes(const GroupedLinearParams& params) {
  return round_up(most_token_tiles(params, 16) * int64_t{sizeof(TokenTile)}, int64_t{kBoxBytes});
}

}  // namespace

size_t grouped_linear_scratch(const GroupedLinearParams& params) {
  return list_bytes(params) + packed_linear_scratch(params.layer);
}

void grouped_linear(const Gpu& gpu, const GroupedLinearParams& params, std::byte* scratch) {
  const GroupedPlan plan = plan_grouped_linear(params, gpu.facts);
  GroupedArguments arguments{
      .params = params,
      .linear = linear_arguments(params.layer, plan.linear, scratch + list_bytes(params)),
      .tiles = reinterpret_cast<TokenTile*>(scratch),
      .tile_tokens = plan.tile_tokens,
      .by_tile_tokens = Divisor(plan.tile_tokens),
      .by_row_blocks = Divisor(plan.linear.row_blocks),
      .errors = gpu.errors};
  if (!plan.linear.prepares) {
    const Rows& x = params.layer.x;
    arguments.linear.activations = static_cast<std::byte*>(x.data);
    arguments.linear.row_stride = x.strides[0] * size_of(x.dtype);
    arguments.linear.row_bytes = x.width * size_of(x.dtype);
  }
  launch_schedule(gpu, arguments);
  if (params.is_dense()) return launch_dense_grouped(gpu, arguments);
  if (plan.linear.kernel == LinearKernel::kSm90) return launch_sm90_grouped(gpu, arguments);
  launch_sm80_grouped(gpu, arguments);
}

}  // namespace trine::cuda
