#include "cuda/ternary/plan.h"

namespace trine::cuda {

Operand operand_of(const TernaryLinearParams& params) {
  if (params.int8) return Operand::kInt8;
  if (params.x.dtype == DType::kF32) return Operand::kSplitF32;
  return params.x.dtype == DType::kF16 ? Operand::kF16 : Operand::kBF16;
}

TernaryPlan plan_ternary_linear(const TernaryLinearParams& params, const DeviceFacts& facts) {
  const Operand operand = operand_of(params);
  const bool stepwise = params.weight.groups > 1 || operand == Operand::kSplitF32 ||
                        params.weight.padded_columns > kMaxExactColumns;
  const auto plan_for = [&](TernaryKernel kernel) {
    const TernaryTile tile = ternary_tile(kernel, stepwise);
    return TernaryPlan{kernel,
                       operand,
                       stepwise,
                       static_cast<int>(ceil_div(params.weight.rows, tile.rows)),
                       static_cast<int>(ceil_div(params.x.count, tile.tokens)),
                       4};
  };
  const auto blocks = [](const TernaryPlan& plan) {
    return int64_t{plan.row_blocks} * plan.token_blocks;
  };

  const TernaryPlan tiled = plan_for(TernaryKernel::kTiled);
  if (params.x.count > 32 && blocks(tiled) * 2 >= facts.multiprocessors) return tiled;
  TernaryPlan plan =
      plan_for(params.x.count <= 16 ? TernaryKernel::kFewTokens : TernaryKernel::kSomeTokens);
  if (blocks(plan) < int64_t{4} * facts.multiprocessors) plan.warps = kMaxStreamWarps;
  return plan;
}

size_t activation_bytes(const TernaryLinearParams& params) {
  return ceil_div(params.x.count, kTileTokens) * (params.weight.padded_columns / kChunkColumns) *
         chunk_vectors(operand_of(params)) * 32 * 16;
}

size_t ternary_linear_scratch(const TernaryLinearParams& params) {
  return activation_bytes(params) + params.x.count * sizeof(float);
}

}  // namespace trine::cuda
