// The choice of a ternary kernel, from shapes alone.
#pragma once

#include <cstddef>

#include "core/params.h"
#include "cuda/runtime/facts.h"
#include "cuda/ternary/layout.h"

namespace trine::cuda {

// What the tensor cores multiply. An f32 is the sum of three bf16 terms.
enum class Operand { kInt8, kF16, kBF16, kSplitF32 };

Operand operand_of(const TernaryLinearParams& params);

// 16-byte vectors for each lane and chunk.
TRINE_HOST_DEVICE constexpr int chunk_vectors(Operand operand) {
  return operand == Operand::kInt8 ? 2 : operand == Operand::kSplitF32 ? 12 : 4;
}

enum class TernaryKernel {
  kFewTokens,   // Weights stream straight to registers; a block's warps divide K.
  kSomeTokens,  // The same, with larger tiles.
  kTiled,       // Operands pass through shared memory; a block's warps divide N.
};

// A block's share of the output.
struct TernaryTile {
  int rows;
  int tokens;
};

// Stepwise sums leave the tensor cores every 64 columns, which takes twice the registers.
TRINE_HOST_DEVICE constexpr TernaryTile ternary_tile(TernaryKernel kernel, bool stepwise) {
  if (kernel == TernaryKernel::kFewTokens) return {16, 8};
  if (kernel == TernaryKernel::kSomeTokens) return {32, 32};
  return stepwise ? TernaryTile{128, 32} : TernaryTile{256, 64};
}

inline constexpr int kMaxStreamWarps = 8;

struct TernaryPlan {
  TernaryKernel kernel;
  Operand operand;
  // For group scales, for int8 sums that could overflow, and for f32, whose accuracy the
  // truncating adders of the tensor cores would spoil over a long row.
  bool stepwise;
  int row_blocks;
  int token_blocks;
  int warps;
};

TernaryPlan plan_ternary_linear(const TernaryLinearParams& params, const DeviceFacts& facts);

// Scratch holds the activations, and after them one f32 for each token.
size_t activation_bytes(const TernaryLinearParams& params);
size_t ternary_linear_scratch(const TernaryLinearParams& params);

}  // namespace trine::cuda
