#include "cuda/linear/plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace trine::cuda {
namespace {

constexpr int kMaxSplits = 4;

bool is_too_long(const WeightPanels& weight) {
  return weight.padded_columns > weight.most_exact_columns();
}

// Integer weights that cannot be folded take the exact path of f32, whatever the type of x. Scales
// in f32 may be out of the range of f16.
Operand operand_of(const PackedLinearParams& params) {
  const WeightPanels& weight = params.weight;
  const bool is_f16 = params.x.dtype == DType::kF16;
  const bool can_fold =
      !is_too_long(weight) && (!is_f16 || weight.half_scales || weight.has_row_scales());
  if (params.int8) return Operand::kInt8;
  if (params.x.dtype == DType::kF32 || (weight.bits > 2 && !can_fold)) return Operand::kSplitF32;
  return is_f16 ? Operand::kF16 : Operand::kBF16;
}

Arithmetic arithmetic_of(const PackedLinearParams& params) {
  const WeightPanels& weight = params.weight;
  const Operand operand = operand_of(params);
  const Arithmetic folded{weight.bits, operand, Scaling::kFolded};
  if (weight.bits > 2 && exists(folded)) return folded;
  const bool by_row =
      weight.has_row_scales() && operand != Operand::kSplitF32 && !is_too_long(weight);
  return {weight.bits, operand, by_row ? Scaling::kRows : Scaling::kStepwise};
}

// Whether stepwise trits could be folded instead, with no rounding.
bool can_fold_trits(const WeightPanels& weight, const Arithmetic& kind) {
  return kind.bits == 2 && kind.scaling == Scaling::kStepwise && !is_too_long(weight) &&
         (kind.operand == Operand::kF16 ? weight.half_scales : weight.exact_in_bf16);
}

// The most scale groups that so many chunks can touch, if they start at a multiple of that many.
int groups_in(const WeightPanels& weight, const Arithmetic& kind, int chunks) {
  if (weight.has_row_scales() && kind.scaling != Scaling::kStepwise) return 0;
  if (weight.groups == 1) return 1;
  const int64_t columns = chunks * kChunkColumns;
  const int64_t group = weight.group_columns;
  const int64_t latest_start = group - std::gcd(group, columns);
  return static_cast<int>(ceil_div(latest_start + columns, group));
}

int64_t chunks_of(const PackedLinearParams& params) {
  return params.weight.padded_columns / kChunkColumns;
}

// Plans the GEMV kernel. Returns false if there are too many tokens for it, or if it would need too
// much shared memory.
bool plan_stream(const PackedLinearParams& params, const DeviceFacts& facts, LinearPlan& plan) {
  const int64_t tokens = params.x.count;
  const int64_t columns = tokens * terms_of(plan.arithmetic.operand);
  constexpr int kMmaColumns = 8;
  const int limit = facts.shared_limit() - kStaticSharedBytes;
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
  StreamLayout layout{.block_panels = static_cast<int>(panels / blocks),
                      .longer_blocks = static_cast<int>(panels % blocks)};
  layout.warp_chunks =
      static_cast<int>(ceil_div(block_panels * chunks_of(params), StreamLayout::kWarps));
  const int stage_groups = groups_in(params.weight, plan.arithmetic, 1);
  layout.slot_bytes = chunk_bytes(params.weight.bits) + stage_groups * params.weight.entry_bytes();
  // The padding puts the tokens in different banks of shared memory.
  layout.token_bytes = static_cast<int>(prepared_row_bytes(params)) + 16;
  const auto fits_with = [&](int ring_chunks) {
    layout.ring_chunks = ring_chunks;
    layout.ring_bytes = std::min(layout.warp_chunks, ring_chunks) * layout.slot_bytes;
    layout.activations_at = StreamLayout::kWarps * layout.ring_bytes;
    layout.sums_at = layout.activations_at + static_cast<int>(tokens) * layout.token_bytes;
    layout.shared_bytes = layout.sums_at + (block_panels + StreamLayout::kWarps) * kPanelRows *
                                               static_cast<int>(round_up(columns, 2)) * 4;
    return layout.shared_bytes <= limit;
  };
  const int full_ring = StreamLayout::full_ring(params.weight.bits);
  if (!fits_with(full_ring) && !fits_with(ceil_div(full_ring, 2))) return false;
  // With PDL a layer's blocks start on whichever SMs have room, and two blocks of one layer on the
  // same SM double its time. In a model, every second layer accumulates into the residual. That
  // layer asks for more than half of shared memory, so it gets one block on each SM and leaves room
  // there for one block of the next layer.
  if (params.fusion.accumulate && facts.target == Target::kSm90) {
    layout.shared_bytes = std::max(layout.shared_bytes, round_up(kSm90SharedBytes / 2, 1 << 10));
  }
  plan.stream = layout;
  plan.stage_groups = stage_groups;
  plan.blocks = plan.row_blocks = blocks;
  return true;
}

// Estimates the layer's time with this tile, in cycles. Each chunk takes as long as the slower of
// the tensor cores and the loads from L2. Tiles of fewer tokens reach less of the tensor cores'
// peak rate.
double estimate(const LinearTile& tile, const LinearPlan& plan, const DeviceFacts& facts) {
  const Arithmetic& kind = plan.arithmetic;
  const int boxes = chunk_boxes(kind.operand);
  const bool is_narrow = tile.tokens == 16;
  double step = is_narrow ? 20 : std::max(tile.tokens / 2.0 + 6, 35.0);
  if (kind.scaling == Scaling::kFolded) step += is_narrow || kind.bits == 2 ? 10 : 15;
  if (kind.scaling == Scaling::kStepwise && !is_narrow) step += 6;
  const double multiplying = (tile.rows / 16.0 * step + 16) * boxes;
  const double copying = (tile.rows * 16.0 * kind.bits + tile.tokens * boxes * kBoxBytes) / 48;
  const double ending = 1200 + tile.rows * tile.tokens / 16.0;
  const double joining =
      plan.splits > 1 ? 1300 + 700 * plan.splits + tile.rows * tile.tokens / 8.0 : 0;
  const double stalling =
      plan.stages == 2 && !is_narrow ? 1.4 : 1;  // Two stages hide too little latency.
  // A large product of folded weights runs at the power limit, where loads cost time even if
  // hidden.
  const bool is_hot =
      kind.scaling == Scaling::kFolded && int64_t{plan.token_blocks} * tile.tokens >= 1024;
  const double chunk = std::max(multiplying, copying) * stalling + (is_hot ? 0.35 * copying : 0);
  const int64_t waves =
      ceil_div(int64_t{plan.row_blocks} * plan.token_blocks, facts.multiprocessors);
  return static_cast<double>(waves) * (plan.split_chunks * chunk + joining + ending);
}

// Whether every block of the split has work, and all the clusters run at once. A cluster must lie
// within one GPC, so large ones cannot use every SM.
bool can_split(const LinearPlan& plan, int64_t chunks, const DeviceFacts& facts) {
  const int spare = plan.splits > 2 ? facts.multiprocessors / 4 : 0;
  return plan.kernel == LinearKernel::kSm90 &&
         (plan.splits - 1) * int64_t{plan.split_chunks} < chunks &&
         int64_t{plan.row_blocks} * plan.token_blocks * plan.splits <=
             facts.multiprocessors - spare;
}

// Sizes Hopper's pipeline. A stage holds the activations of its chunks, then their codes, and then
// their scales.
void plan_pipeline(const WeightPanels& weight, const LinearTile& tile, LinearPlan& plan) {
  const int panels = tile.rows / kPanelRows;
  const int chunk = chunk_boxes(plan.arithmetic.operand) * tile.tokens * kBoxBytes +
                    panels * chunk_bytes(weight.bits);
  plan.stage_groups = groups_in(weight, plan.arithmetic, tile.depth_groups);
  plan.stage_bytes = round_up(
      tile.depth_groups * chunk + panels * plan.stage_groups * weight.entry_bytes(), 1 << 10);
  const int room = kSm90SharedBytes - kStaticSharedBytes - sm90_other_bytes(tile);
  plan.stages = std::min(room / plan.stage_bytes, kMaxPipelineStages);
}

void plan_tiles(const PackedLinearParams& params, const DeviceFacts& facts, LinearPlan& plan) {
  const Arithmetic usual = plan.arithmetic;
  const bool hopper = facts.target == Target::kSm90 && params.out.axes == 1 &&
                      has_kernel(LinearKernel::kSm90, kSm90Tiles[0], usual);
  LinearPlan trial{.kernel = hopper ? LinearKernel::kSm90 : LinearKernel::kSm80};
  const auto tiles = hopper ? std::span<const LinearTile>(kSm90Tiles) : kSm80Tiles;
  const Arithmetic folded{usual.bits, usual.operand, Scaling::kFolded};
  double least = INFINITY;
  for (const LinearTile& tile : tiles) {
    const bool folds =
        can_fold_trits(params.weight, usual) && has_kernel(trial.kernel, tile, folded);
    trial.arithmetic = folds ? folded : usual;
    trial.tile = static_cast<int>(&tile - tiles.data());
    if (hopper) plan_pipeline(params.weight, tile, trial);
    if (!has_kernel(trial.kernel, tile, trial.arithmetic) || (hopper && trial.stages < 2)) continue;
    trial.row_blocks = static_cast<int>(ceil_div(params.weight.rows, tile.rows));
    trial.token_blocks = static_cast<int>(ceil_div(params.x.count, tile.tokens));
    for (trial.splits = 1; trial.splits <= kMaxSplits; ++trial.splits) {
      trial.split_chunks =
          static_cast<int>(round_up(ceil_div(chunks_of(params), trial.splits), tile.depth_groups));
      if (trial.splits > 1 && !can_split(trial, chunks_of(params), facts)) continue;
      const double cycles = estimate(tile, trial, facts);
      if (cycles >= least) continue;
      least = cycles;
      plan = trial;
    }
  }
  plan.blocks = plan.row_blocks * plan.token_blocks * plan.splits;
  // The Hopper kernel is persistent, with at most one block for each SM.
  if (hopper) plan.blocks = std::min(plan.blocks, facts.multiprocessors);

  const Rows& x = params.x;
  const bool ready = (usual.operand == Operand::kF16 || usual.operand == Operand::kBF16) &&
                     is_aligned(x, 16) && x.axes == 1 && x.width > 0 && x.width % 64 == 0 &&
                     x.strides[0] >= x.width && x.strides[0] < kMapStrideLimit / 2;
  plan.prepares = !ready || facts.target == Target::kGeneral;
}

}  // namespace

LinearPlan plan_packed_linear(const PackedLinearParams& params, const DeviceFacts& facts) {
  LinearPlan plan{.arithmetic = arithmetic_of(params)};
  if (!plan_stream(params, facts, plan)) plan_tiles(params, facts, plan);
  return plan;
}

bool can_fuse(const PackedLinearParams& params) {
  const Floats& norm = params.fusion.norm.weight;
  return arithmetic_of(params) == Arithmetic{2, Operand::kInt8, Scaling::kRows} &&
         is_aligned(params.x, 16) && params.x.width % kPieceColumns == 0 &&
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
