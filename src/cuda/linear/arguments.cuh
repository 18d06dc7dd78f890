// The arguments of the ternary kernels, and their launch functions. Each launch function has its
// own file, so that they compile in parallel.
#pragma once

#include <iterator>
#include <type_traits>

#include "cuda/linear/plan.h"
#include "cuda/runtime/gpu.h"

namespace trine::cuda {

struct LinearArguments {
  PackedLinearParams params;
  LinearPlan plan;
  int chunks;
  int group_shift;  // log2(group_columns / 64), or -1 if that is not an integer.
  bool aligned_x;
  bool aligned_out;
  // For the tiled kernels: x itself, or its prepared rows.
  std::byte* activations;
  int64_t row_stride;  // In bytes.
  int64_t row_bytes;   // The last chunk is filled with zeros beyond this many bytes.
  float* units;        // Each token's dequantisation scale: the value of an int8 activation of 1.
};

inline bool has_fusion(const LinearArguments& arguments) {
  const FusionParams& fusion = arguments.params.fusion;
  return fusion.gated || fusion.norm.weight.data != nullptr || fusion.accumulate;
}

void launch_prepare(const Gpu& gpu, const LinearArguments& arguments);
void launch_stream_linear(const Gpu& gpu, const LinearArguments& arguments);
void launch_sm80_linear(const Gpu& gpu, const LinearArguments& arguments);
template <Operand kOperand>
void launch_sm90_linear(const Gpu& gpu, const LinearArguments& arguments);

template <Operand kOperand>
using OperandTag = std::integral_constant<Operand, kOperand>;

template <class Body>
void visit_operand(Operand operand, Body&& body) {
  switch (operand) {
    case Operand::kInt8: return body(OperandTag<Operand::kInt8>());
    case Operand::kF16: return body(OperandTag<Operand::kF16>());
    case Operand::kBF16: return body(OperandTag<Operand::kBF16>());
    case Operand::kSplitF32: return body(OperandTag<Operand::kSplitF32>());
  }
}

// The compile-time constants of one tiled kernel.
template <Operand kOperandValue, bool kStepwiseValue, int kRowCount, int kTokenCount,
          int kRowGroupCount, int kDepthGroupCount>
struct LinearTraits {
  static constexpr Operand kOperand = kOperandValue;
  static constexpr bool kStepwise = kStepwiseValue;
  static constexpr int kRows = kRowCount;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kRowGroups = kRowGroupCount;
  static constexpr int kDepthGroups = kDepthGroupCount;
  static constexpr int kPanels = kRows / kRowGroups / 4 / kPanelRows;  // Panels for each warp.
  static constexpr int kBoxes = chunk_boxes(kOperand);
  static constexpr int kWeightBytes = kRows / kPanelRows * kChunkBytes;  // For one chunk.
  static constexpr int kActivationBytes = kBoxes * kTokens * kBoxBytes;
};

// Calls body(LinearTraits) for the plan's entry in a list of tiles.
template <Operand kOperand, const auto& kTiles, size_t kIndex = 0, class Body>
void visit_tile(const LinearPlan& plan, Body&& body) {
  if constexpr (kIndex < std::size(kTiles)) {
    if (plan.tile != static_cast<int>(kIndex))
      return visit_tile<kOperand, kTiles, kIndex + 1>(plan, body);
    constexpr LinearTile kTile = kTiles[kIndex];
    if constexpr (kTile.stepwise_too) {
      if (plan.stepwise)
        return body(LinearTraits<kOperand, true, kTile.rows, kTile.tokens, kTile.row_groups,
                                 kTile.depth_groups>());
    }
    if constexpr (kOperand != Operand::kSplitF32)
      body(LinearTraits<kOperand, false, kTile.rows, kTile.tokens, kTile.row_groups,
                        kTile.depth_groups>());
  }
}

}  // namespace trine::cuda
