// Chooses the kernel and the tile size of a packed linear layer on the host, from shapes alone.
// Rows and columns are those of the weight matrix, N and K of the GEMM, and tokens are its M.
#pragma once

#include <cstddef>
#include <optional>

#include "core/params.h"
#include "cuda/linear/layout.h"
#include "cuda/runtime/facts.h"

namespace trine::cuda {

// To prepare activations is to convert them to the layout of layout.h, quantising them if asked. A
// thread does that for one piece of this many elements at a time.
inline constexpr int kPieceColumns = 16;
inline constexpr int kMaxRowWarps = 16;

// The warps that prepare one token. It depends on the width alone, so that a fused norm adds its
// squares in the same order in every kernel.
int row_warps(const WeightPanels& weight);

// The type in which the tensor cores multiply. kSplitF32 emulates f32 with three bf16 terms.
enum class Operand { kInt8, kF16, kBF16, kSplitF32 };

TRINE_HOST_DEVICE constexpr int terms_of(Operand operand) {
  return operand == Operand::kSplitF32 ? 3 : 1;
}

TRINE_HOST_DEVICE constexpr int chunk_boxes(Operand operand) {
  return operand == Operand::kInt8 ? 1 : 2 * terms_of(operand);
}

// When the scales of the weights are applied.
enum class Scaling {
  // In the epilogue, which suits one scale for each row.
  kRows,
  // As the weights are unpacked to 16-bit floats, as in Marlin. That is exact for trits, whose
  // scales must be exact in that type, and rounds an integer weight to it.
  kFolded,
  // The kernel promotes its sums: at the end of each group, or more often, it scales
  // the tensor cores' accumulators and adds them to separate f32 totals. That serves all other
  // group scales, int8 sums that could overflow, and f32 inputs, whose accuracy the tensor cores'
  // truncating additions would spoil over a long row.
  kStepwise,
};

// What a kernel is compiled for, apart from its tile.
struct Arithmetic {
  int bits = 2;
  Operand operand = Operand::kInt8;
  Scaling scaling = Scaling::kRows;

  friend bool operator==(const Arithmetic&, const Arithmetic&) = default;
};

// Integer weights are always folded if the operand is a 16-bit float, and never otherwise.
constexpr bool exists(const Arithmetic& kind) {
  const bool can_fold = kind.operand == Operand::kF16 || kind.operand == Operand::kBF16;
  if (kind.bits == kDenseBits) return can_fold && kind.scaling == Scaling::kRows;
  switch (kind.scaling) {
    case Scaling::kRows: return kind.operand == Operand::kInt8 || (can_fold && kind.bits == 2);
    case Scaling::kFolded: return can_fold;
    case Scaling::kStepwise: return !can_fold || kind.bits == 2;
  }
  return false;
}

// Whether the kernels have a prologue and an epilogue for this arithmetic.
constexpr bool has_fused_kernel(const Arithmetic& kind) {
  return kind.operand == Operand::kInt8 ? kind.bits == 2 && kind.scaling == Scaling::kRows
                                        : kind.operand != Operand::kSplitF32;
}

// Whether the sums are integers to the end, so that their order does not matter.
constexpr bool is_exact(const Arithmetic& kind) {
  return kind.operand == Operand::kInt8 && kind.scaling == Scaling::kRows;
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
  // Every tile serves trits with row scales. To save compile time, and because a stepwise kernel
  // needs twice the accumulators, only some serve more.
  enum { kTritRows, kFoldedToo, kEverything } serves = kTritRows;
  int row_groups = 1;
  int depth_groups = 1;
};

inline constexpr LinearTile kSm80Tiles[] = {{64, 16, LinearTile::kEverything},
                                            {128, 32, LinearTile::kEverything},
                                            {256, 64, LinearTile::kFoldedToo}};

inline constexpr LinearTile kSm90Tiles[] = {
    {64, 16, LinearTile::kEverything, 1, 4},   {128, 16, LinearTile::kEverything, 1, 4},
    {64, 32, LinearTile::kFoldedToo, 1, 4},    {64, 64, LinearTile::kEverything, 1, 2},
    {128, 64, LinearTile::kFoldedToo, 1, 2},   {256, 64, LinearTile::kFoldedToo, 2, 1},
    {128, 96, LinearTile::kTritRows, 2, 1},    {256, 96, LinearTile::kTritRows, 2, 1},
    {128, 128, LinearTile::kEverything, 2, 1}, {256, 128, LinearTile::kFoldedToo, 2, 1}};

// Whether a tiled kernel is compiled for this arithmetic. Folding trits pays only with wgmma, which
// tiles of 16 tokens do not use, and promoting integer weights within a chunk is possible only with
// mma.
constexpr bool has_kernel(LinearKernel kernel, const LinearTile& tile, const Arithmetic& kind) {
  const bool hopper = kernel == LinearKernel::kSm90;
  const bool everything = tile.serves == LinearTile::kEverything;
  if (!exists(kind) || kind.bits == kDenseBits) return false;
  switch (kind.scaling) {
    case Scaling::kRows: return kind.bits == 2 || everything;
    case Scaling::kFolded:
      if (!hopper && kind.bits == 8) return everything;  // A larger tile would spill registers.
      return tile.serves != LinearTile::kTritRows &&
             (kind.bits > 2 || (hopper && tile.tokens > 16));
    case Scaling::kStepwise: return everything && (kind.bits == 2 || !hopper);
  }
  return false;
}

// The shared memory of Hopper's kernel that is not part of its pipeline (see sm90_ring.cuh), with
// the slack for aligning that pipeline.
constexpr int sm90_other_bytes(const LinearTile& tile) {
  const int partial_sums = (tile.depth_groups - 1) * tile.rows * tile.tokens * 4;
  return (1 << 10) + 528 + tile.row_groups * (tile.tokens * 4 + 2560) + partial_sums;
}
inline constexpr int kMaxPipelineStages = 32;

// How the GEMV (stream.cuh) divides its work and its shared memory. That memory holds the tokens'
// statistics, then the partial sums, then each warp's cp.async pipeline of weight chunks (its
// ring), then the activations.
struct StreamLayout {
  static constexpr int kWarps = kMaxRowWarps;
  static constexpr int kMaxTokens = 8;
  static constexpr int kMaxPanels = 32;  // The most that one block takes.

  // The chunks in a warp's ring, where shared memory allows. Otherwise it has half as many.
  TRINE_HOST_DEVICE static constexpr int full_ring(int bits) {
    return bits == kDenseBits ? 3 : 20 / bits;
  }

  // With a gate in the epilogue, the matrix has two halves: the gate's rows and then the up rows. A
  // block takes the same panels of both, each with half of its warps, and writes the gated values
  // over the first half of the output. The counts of panels below are those of one half.
  int gated = 0;
  Gate gate = Gate::kSilu;
  int panels = 0;
  int block_panels = 0;  // Panels in each block. The first `longer_blocks` blocks have one more.
  int longer_blocks = 0;
  int warp_chunks = 0;  // The most chunks that one warp takes.
  int tokens = 0;       // The most tokens that one block takes.
  int row_warps = 0;
  int row_shift = 0;  // In the epilogue, each token has 2 to this power of threads.

  static constexpr int kStatisticsBytes = 384;
  int half_slots = 0;    // The slots of partial sums for each half of the matrix.
  int column_bytes = 0;  // The partial sums of one column of mma, in all slots.
  int ring_chunks = 0;
  int slot_bytes = 0;  // One chunk of codes, and then its scale entries.
  int ring_bytes = 0;  // The size of one warp's pipeline.
  int token_bytes = 0;
  int rings_at = 0;
  int activations_at = 0;
  int shared_bytes = 0;
};

struct LinearPlan {
  LinearKernel kernel = LinearKernel::kStream;
  Arithmetic arithmetic{};
  // Whether prepare.cu first writes the activations to scratch. If not, x is read in place.
  bool prepares = false;
  int tile = 0;  // An index into kSm80Tiles or kSm90Tiles.
  int row_blocks = 0;
  int token_blocks = 1;
  int blocks = 0;
  // The scale entries that one panel needs in a pipeline stage. It is 0 if the main loop needs
  // none.
  int stage_groups = 0;
  // Hopper's pipeline.
  int stages = 0;
  int stage_bytes = 0;
  // Split-K across blocks, for layers with too few tiles to fill Hopper. A cluster of `splits`
  // blocks computes one tile, and each block takes so many chunks.
  int splits = 1;
  int split_chunks = 0;
  StreamLayout stream{};
};

LinearPlan plan_packed_linear(const PackedLinearParams& params, const DeviceFacts& facts);

struct StreamOptions {
  std::optional<Gate> gate{};  // For the epilogue.
  // Takes the fewest blocks that finish as early, where otherwise every SM would get some rows.
  bool compact = false;
  int least_rings_at = 0;
};

// Plans the GEMV for any number of tokens, which may then take several blocks for the same rows.
// There is no plan if even one token needs too much shared memory.
std::optional<LinearPlan> plan_stream(const PackedLinearParams& params, const DeviceFacts& facts,
                                      const StreamOptions& options);
// The layer's own plan with a gate in its epilogue, if that plan is the GEMV.
std::optional<LinearPlan> plan_gated_linear(const PackedLinearParams& params,
                                            const DeviceFacts& facts, Gate gate);

// Whether the kernels support the prologue and epilogue in params.fusion. They need an arithmetic
// that has_fused_kernel() accepts, and rows of x that are whole, aligned pieces. A norm's weight,
// and an output that is accumulated into, must be f32. Only the GEMV takes a dense matrix.
bool can_fuse(const PackedLinearParams& params, const DeviceFacts& facts);

// Scratch holds the prepared rows of x, followed by one f32 scale for each token.
int64_t prepared_row_bytes(const PackedLinearParams& params);
size_t packed_linear_scratch(const PackedLinearParams& params);

}  // namespace trine::cuda
