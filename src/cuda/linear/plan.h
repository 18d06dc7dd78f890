// Chooses the kernel and the tile size of a ternary linear layer on the host, from shapes alone.
// Rows and columns are those of the weight matrix, N and K of the GEMM, and tokens are its M.
#pragma once

#include <cstddef>

#include "core/params.h"
#include "cuda/linear/layout.h"
#include "cuda/runtime/facts.h"

namespace trine::cuda {

// To prepare activations is to convert them to the layout of layout.h, quantising them if asked. A
// thread does that for one piece of this many elements at a time.
inline constexpr int kPieceColumns = 16;

// The type in which the tensor cores multiply. kSplitF32 emulates f32 with three bf16 terms.
enum class Operand { kInt8, kF16, kBF16, kSplitF32 };

TRINE_HOST_DEVICE constexpr int terms_of(Operand operand) {
  return operand == Operand::kSplitF32 ? 3 : 1;
}

TRINE_HOST_DEVICE constexpr int chunk_boxes(Operand operand) {
  return operand == Operand::kInt8 ? 1 : 2 * terms_of(operand);
}

enum class LinearKernel {
  kStream,  // The GEMV kernel for a few tokens. It prepares them itself, so it is one launch.
  kSm80,    // A tiled GEMM on mma and cp.async.
  kSm90,    // A tiled GEMM on wgmma and TMA.
};

// The tile of the output that one block computes. On Hopper, either `row_groups` consumer
// warpgroups divide its rows, or `depth_groups` of them divide K, each taking one chunk of every
// pipeline stage (split-K within the block). A TMA copy takes about 140 cycles to issue, which is
// why small tiles put several chunks in a pipeline stage.
struct LinearTile {
  int rows = 0;
  int tokens = 0;
  // Whether it also has a stepwise variant (see LinearPlan), which needs twice the accumulators.
  bool stepwise_too = false;
  int row_groups = 1;
  int depth_groups = 1;
};

inline constexpr LinearTile kSm80Tiles[] = {{64, 16, true}, {128, 32, true}, {256, 64}};

inline constexpr LinearTile kSm90Tiles[] = {
    {64, 16, true, 1, 4},   {128, 16, true, 1, 4},  {64, 32, false, 1, 4},  {64, 64, true, 1, 2},
    {128, 64, false, 1, 2}, {256, 64, false, 2, 1}, {128, 96, false, 2, 1}, {256, 96, false, 2, 1},
    {128, 128, true, 2, 1}, {256, 128, false, 2, 1}};

// How the GEMV kernel (stream.cu) divides its work and its shared memory. That memory holds each
// warp's cp.async pipeline of weight chunks (its ring), then the activations, then partial sums.
struct StreamLayout {
  static constexpr int kWarps = 16;
  static constexpr int kMaxTokens = 4;
  static constexpr int kRingChunks = 10;
  static constexpr int kMaxPanels = 32;  // The most that one block takes.

  // The size of one pipeline stage. In a stepwise kernel it also holds the scales of the chunk's
  // two halves.
  TRINE_HOST_DEVICE static constexpr int slot_bytes(bool stepwise) {
    return kChunkBytes + (stepwise ? 2 * kPanelRows * 4 : 0);
  }

  int block_panels = 0;  // Panels in each block. The first `longer_blocks` blocks have one more.
  int longer_blocks = 0;
  int warp_chunks = 0;  // The most chunks that one warp takes.
  int ring_bytes = 0;   // The size of one warp's pipeline.
  int token_bytes = 0;
  int activations_at = 0;
  int sums_at = 0;
  int shared_bytes = 0;
};

struct LinearPlan {
  LinearKernel kernel = LinearKernel::kStream;
  Operand operand = Operand::kInt8;
  // A stepwise kernel promotes its sums: as often as every 64 columns, it scales the tensor cores'
  // accumulators and adds them to separate f32 totals. That is needed for group scales, for int8
  // sums that could overflow, and for f32 inputs, whose accuracy the tensor cores' truncating
  // additions would spoil over a long row.
  bool stepwise = false;
  // Whether prepare.cu first writes the activations to scratch. If not, x is read in place.
  bool prepares = false;
  int tile = 0;  // An index into kSm80Tiles or kSm90Tiles.
  int row_blocks = 0;
  int token_blocks = 1;
  int blocks = 0;
  StreamLayout stream{};
};

LinearPlan plan_packed_linear(const PackedLinearParams& params, const DeviceFacts& facts);

// Whether the kernels support the prologue and epilogue in params.fusion. They need int8
// activations, one scale for each weight row, and rows of x that are whole, aligned pieces. A
// norm's weight, and an output that is accumulated into, must be f32.
bool can_fuse(const PackedLinearParams& params);

// Scratch holds the prepared rows of x, followed by one f32 scale for each token.
int64_t prepared_row_bytes(const PackedLinearParams& params);
size_t packed_linear_scratch(const PackedLinearParams& params);

}  // namespace trine::cuda
