// The choice of a ternary kernel, from shapes alone.
#pragma once

#include <cstddef>

#include "core/params.h"
#include "cuda/linear/layout.h"
#include "cuda/runtime/facts.h"

namespace trine::cuda {

// Activations are prepared so many at a time.
inline constexpr int kPieceColumns = 16;

// What the tensor cores multiply.
enum class Operand { kInt8, kF16, kBF16, kSplitF32 };

TRINE_HOST_DEVICE constexpr int terms_of(Operand operand) {
  return operand == Operand::kSplitF32 ? 3 : 1;
}

TRINE_HOST_DEVICE constexpr int chunk_boxes(Operand operand) {
  return operand == Operand::kInt8 ? 1 : 2 * terms_of(operand);
}

enum class TernaryKernel {
  kStream,  // A few tokens, in one launch: each block prepares them itself.
  kSm80,    // Tiles, with mma.
  kSm90,    // Tiles, with wgmma and the copy engine.
};

// A block's share of the output. On Hopper, row_groups x depth_groups warpgroups divide its rows
// and the chunks of each stage. A copy takes about 140 cycles to issue, so small tiles have long
// stages.
struct TernaryTile {
  int rows = 0;
  int tokens = 0;
  bool stepwise_too = false;  // Stepwise sums take twice the registers.
  int row_groups = 1;
  int depth_groups = 1;
};

inline constexpr TernaryTile kSm80Tiles[] = {{64, 16, true}, {128, 32, true}, {256, 64}};

inline constexpr TernaryTile kSm90Tiles[] = {
    {64, 16, true, 1, 4},   {128, 16, true, 1, 4},  {64, 32, false, 1, 4},  {64, 64, true, 1, 2},
    {128, 64, false, 1, 2}, {256, 64, false, 2, 1}, {128, 96, false, 2, 1}, {256, 96, false, 2, 1},
    {128, 128, true, 2, 1}, {256, 128, false, 2, 1}};

// The stream kernel's shared memory: each warp's ring of chunks, the activations, and sums.
struct StreamLayout {
  static constexpr int kWarps = 16;
  static constexpr int kMaxTokens = 4;
  static constexpr int kRingChunks = 10;
  static constexpr int kMaxPanels = 32;  // Of one block.

  // With stepwise sums, a chunk comes with the scales of its two halves.
  TRINE_HOST_DEVICE static constexpr int slot_bytes(bool stepwise) {
    return kChunkBytes + (stepwise ? 2 * kPanelRows * 4 : 0);
  }

  int block_panels = 0;  // Of most blocks; the first `longer_blocks` have one more.
  int longer_blocks = 0;
  int warp_chunks = 0;  // The most that one warp takes.
  int ring_bytes = 0;   // Of one warp.
  int token_bytes = 0;
  int activations_at = 0;
  int sums_at = 0;
  int shared_bytes = 0;
};

struct TernaryPlan {
  TernaryKernel kernel = TernaryKernel::kStream;
  Operand operand = Operand::kInt8;
  // Sums leave the tensor cores every 64 columns: for group scales, for int8 sums that could
  // overflow, and for f32, whose accuracy their truncating adders would spoil over a long row.
  bool stepwise = false;
  // A first kernel writes the activations to scratch; else x is read as it is.
  bool prepares = false;
  int tile = 0;  // An index into the list of tiles of a tiled kernel.
  int row_blocks = 0;
  int token_blocks = 1;
  int blocks = 0;
  StreamLayout stream{};
};

TernaryPlan plan_ternary_linear(const TernaryLinearParams& params, const DeviceFacts& facts);

// Whether the kernels can do params.fusion: for int8 activations and one scale a row, on whole
// aligned pieces, with a norm's weight and an accumulated output in f32.
bool can_fuse(const TernaryLinearParams& params);

// Scratch holds the prepared rows, and after them one f32 for each.
int64_t prepared_row_bytes(const TernaryLinearParams& params);
size_t ternary_linear_scratch(const TernaryLinearParams& params);

}  // namespace trine::cuda
