// The arguments of the packed linear kernels, and their launch functions. Each launch function has
// its own file, so that they compile in parallel.
#pragma once

#include <iterator>
#include <type_traits>

#include "cuda/device/divisor.cuh"
#include "cuda/linear/plan.h"
#include "cuda/runtime/gpu.h"

namespace trine::cuda {

struct LinearArguments {
  PackedLinearParams params;
  LinearPlan plan;
  int chunks;
  Divisor by_chunks, by_warp_chunks, by_row_warps;
  float inverse_width;
  // The bytes of scale entries that each chunk has to itself, or 0 if some group spans chunks.
  int chunk_entry_bytes;
  Divisor group_slices;  // The slices in a scale group.
  int group_shift;       // Their log2, for integer weights, whose groups are powers of two.
  int group_mask;  // Within a chunk, a group can start only at a slice that has none of these bits.
  int entry_bytes;
  bool has_groups;  // Whether a row has offsets or several scales.
  bool aligned_x;
  bool aligned_out;
  // For the tiled kernels: x itself, or its prepared rows.
  std::byte* activations;
  int64_t row_stride;  // In bytes.
  int64_t row_bytes;   // The last chunk is filled with zeros beyond this many bytes.
  float* units;        // Each token's dequantisation scale: the value of an int8 activation of 1.
};

LinearArguments linear_arguments(const PackedLinearParams& params, const LinearPlan& plan,
                                 std::byte* scratch);

void launch_prepare(const Gpu& gpu, const LinearArguments& arguments);
template <bool kFused>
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

// The compile-time constants of one kernel.
template <int kBitCount, Operand kOperandValue, Scaling kScalingValue>
struct ArithmeticTraits {
  static constexpr Arithmetic kArithmetic{kBitCount, kOperandValue, kScalingValue};
  static constexpr int kBits = kBitCount;
  static constexpr Operand kOperand = kOperandValue;
  static constexpr bool kFuses = has_fused_kernel(kArithmetic);
  static constexpr bool kFolded = kScalingValue == Scaling::kFolded;
  static constexpr bool kStepwise = kScalingValue == Scaling::kStepwise;
};

template <class Base, int kRowCount, int kTokenCount, int kRowGroupCount, int kDepthGroupCount>
struct LinearTraits : Base {
  static constexpr int kRows = kRowCount;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kRowGroups = kRowGroupCount;
  static constexpr int kDepthGroups = kDepthGroupCount;
  static constexpr int kPanels = kRows / kRowGroups / 4 / kPanelRows;  // Panels for each warp.
  static constexpr int kTerms = terms_of(Base::kOperand);
  static constexpr int kBoxes = chunk_boxes(Base::kOperand);
  // In shared memory, a chunk is the first plane of every panel, then the second, and so on.
  static constexpr int kPlaneStride = kRows / kPanelRows * kPlaneBytes;
  static constexpr int kWeightBytes = chunk_planes(Base::kBits) * kPlaneStride;
  static constexpr int kActivationBytes = kBoxes * kTokens * kBoxBytes;
};

// Calls body(ArithmeticTraits) for an arithmetic that has this operand.
template <Operand kOperand, int kIndex = 0, class Body>
void visit_arithmetic(const Arithmetic& kind, Body&& body) {
  if constexpr (kIndex < 12) {
    using Traits = ArithmeticTraits<2 << kIndex / 3, kOperand, static_cast<Scaling>(kIndex % 3)>;
    if constexpr (exists(Traits::kArithmetic)) {
      if (kind == Traits::kArithmetic) return body(Traits());
    }
    visit_arithmetic<kOperand, kIndex + 1>(kind, body);
  }
}

template <LinearKernel kKernel, const auto& kTiles, class Base, size_t kIndex = 0, class Body>
void visit_tile_of(int tile, Body&& body) {
  if constexpr (kIndex < std::size(kTiles)) {
    constexpr LinearTile kTile = kTiles[kIndex];
    if constexpr (has_kernel(kKernel, kTile, Base::kArithmetic)) {
      using Traits =
          LinearTraits<Base, kTile.rows, kTile.tokens, kTile.row_groups, kTile.depth_groups>;
      if (tile == static_cast<int>(kIndex)) return body(Traits());
    }
    visit_tile_of<kKernel, kTiles, Base, kIndex + 1>(tile, body);
  }
}

// Calls body(LinearTraits) for the plan's arithmetic and its entry in a list of tiles.
template <Operand kOperand, LinearKernel kKernel, const auto& kTiles, class Body>
void visit_tile(const LinearPlan& plan, Body&& body) {
  visit_arithmetic<kOperand>(plan.arithmetic, [&]<class Base>(Base) {
    visit_tile_of<kKernel, kTiles, Base>(plan.tile, body);
  });
}

}  // namespace trine::cuda
