#include "cuda/linear/plan.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace trine::cuda {
namespace {

Operand operand_of(const PackedLinearParams& params) {
  if (params.int8) return Operand::kInt8;
  if (params.x.dtype == DType::kF32) return Operand::kSplitF32;
  return params.x.dtype == DType::kF16 ? Operand::kF16 : Operand::kBF16;
}

bool is_stepwise(const PackedLinearParams& params) {
  return params.weight.groups > 1 || operand_of(params) == Operand::kSplitF32 ||
         params.weight.padded_columns > params.weight.most_exact_columns();
}

int64_t chunks_of(const PackedLinearParams& params) {
  return params.weight.padded_columns / kChunkColumns;
}

// Plans the GEMV kernel. Returns false if there are too many tokens for it, or if it would need too
// much shared memory.
bool plan_stream(const PackedLinearParams& params, const DeviceFacts& facts, LinearPlan& plan) {
  const int64_t tokens = params.x.count;
  const int64_t columns = tokens * terms_of(plan.operand);
  constexpr int kMmaColumns = 8;
  const int limit = facts.target == Target::kSm90 ? kSm90SharedBytes : kSm80SharedBytes;
  if (facts.target == Target::kGeneral || tokens > StreamLayout::kMaxTokens ||
      columns > kMmaColumns || tokens * prepared_row_bytes(params) > limit) {
    return false;
  }
  const int64_t panels = ceil_div(params.weight.rows, kPanelRows);
  const int64_t waves = ceil_div(panels, facts.multiprocessors * StreamLayout::kMaxPanels);
  // Launch whole waves, because with programmatic dependent launch (PDL) an SM left empty would
  // take two blocks of the next kernel.
  const auto blocks = static_cast<int>(std::min(panels, waves * facts.multiprocessors));
  const auto block_panels = static_cast<int>(ceil_div(panels, blocks));
  StreamLayout layout{static_cast<int>(panels / blocks), static_cast<int>(panels % blocks)};
  layout.warp_chunks =
      static_cast<int>(ceil_div(block_panels * chunks_of(params), StreamLayout::kWarps));
  layout.ring_bytes = std::min(layout.warp_chunks, StreamLayout::kRingChunks) *
                      StreamLayout::slot_bytes(plan.stepwise);
  // The padding puts the tokens in different banks of shared memory.
  layout.token_bytes = static_cast<int>(prepared_row_bytes(params)) + 16;
  layout.activations_at = StreamLayout::kWarps * layout.ring_bytes;
  layout.sums_at = layout.activations_at + static_cast<int>(tokens) * layout.token_bytes;
  layout.shared_bytes = layout.sums_at + (block_panels + StreamLayout::kWarps) * kPanelRows *
                                             static_cast<int>(round_up(columns, 2)) * 4;
  if (layout.shared_bytes > limit - kStaticSharedBytes) return false;
  // With PDL a layer's blocks start on whichever SMs have room, and two blocks of one layer on the
  // same SM double its time. In a model, every second layer accumulates into the residual. That
  // layer asks for more than half of shared memory, so it gets one block on each SM and leaves room
  // there for one block of the next layer.
  if (params.fusion.accumulate && facts.target == Target::kSm90) {
    layout.shared_bytes = std::max(layout.shared_bytes, round_up(kSm90SharedBytes / 2, 1 << 10));
  }
  plan.stream = layout;
  plan.blocks = plan.row_blocks = blocks;
  return true;
}

// Estimates the layer's time with this tile, in cycles. Each chunk takes as long as the slower of
// the tensor cores and the loads from L2. Tiles of fewer tokens reach less of the tensor cores'
// peak rate.
double estimate(const LinearTile& tile, const PackedLinearParams& params, Operand operand,
                const DeviceFacts& facts) {
  const int boxes = chunk_boxes(operand);
  const double step = tile.tokens == 16 ? 20 : std::max(tile.tokens / 2.0 + 6, 35.0);
  const double multiplying = (tile.rows / 16.0 * step + 16) * boxes;
  const double copying = (tile.rows * 32.0 + tile.tokens * boxes * kBoxBytes) / 48;
  const double ending = 1200 + tile.rows * tile.tokens / 16.0;
  const int64_t tiles =
      ceil_div(params.weight.rows, tile.rows) * ceil_div(params.x.count, tile.tokens);
  return static_cast<double>(ceil_div(tiles, facts.multiprocessors)) *
         (static_cast<double>(chunks_of(params)) * std::max(multiplying, copying) + ending);
}

void plan_tiles(const PackedLinearParams& params, const DeviceFacts& facts, LinearPlan& plan) {
  const bool hopper = facts.target == Target::kSm90 && params.out.axes == 1;
  plan.kernel = hopper ? LinearKernel::kSm90 : LinearKernel::kSm80;
  const auto tiles = hopper ? std::span<const LinearTile>(kSm90Tiles) : kSm80Tiles;
  const auto best = std::ranges::min_element(tiles, {}, [&](const LinearTile& tile) {
    return plan.stepwise && !tile.stepwise_too ? INFINITY
                                               : estimate(tile, params, plan.operand, facts);
  });
  plan.tile = static_cast<int>(best - tiles.begin());
  plan.row_blocks = static_cast<int>(ceil_div(params.weight.rows, best->rows));
  plan.token_blocks = static_cast<int>(ceil_div(params.x.count, best->tokens));
  plan.blocks = plan.row_blocks * plan.token_blocks;
  // The Hopper kernel is persistent, with at most one block for each SM.
  if (hopper) plan.blocks = std::min(plan.blocks, facts.multiprocessors);

  const Rows& x = params.x;
  const bool ready = (plan.operand == Operand::kF16 || plan.operand == Operand::kBF16) &&
                     is_aligned(x, 16) && x.axes == 1 && x.width > 0 && x.width % 64 == 0 &&
                     x.strides[0] >= x.width && x.strides[0] < kMapStrideLimit / 2;
  plan.prepares = !ready || facts.target == Target::kGeneral;
}

}  // namespace

LinearPlan plan_packed_linear(const PackedLinearParams& params, const DeviceFacts& facts) {
  LinearPlan plan{.operand = operand_of(params)};
  plan.stepwise = is_stepwise(params);
  if (!plan_stream(params, facts, plan)) plan_tiles(params, facts, plan);
  return plan;
}

bool can_fuse(const PackedLinearParams& params) {
  const Floats& norm = params.fusion.norm.weight;
  return params.int8 && !is_stepwise(params) && is_aligned(params.x, 16) &&
         params.x.width % kPieceColumns == 0 &&
         (norm.data == nullptr || (norm.dtype == DType::kF32 && norm.step == 1 &&
                                   reinterpret_cast<uintptr_t>(norm.data) % 16 == 0)) &&
         (!params.fusion.accumulate || params.out.dtype == DType::kF32);
}

int64_t prepared_row_bytes(const PackedLinearParams& params) {
  return chunks_of(params) * chunk_boxes(operand_of(params)) * kBoxBytes;
}

size_t packed_linear_scratch(const PackedLinearParams& params) {
  return params.x.count * (prepared_row_bytes(params) + sizeof(float));
}

}  // namespace trine::cuda
