#include "cuda/linear/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

#include "cuda/linear/grouped_plan.h"
#include "cuda/linear/rounded.h"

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
  const DType dtype = params.fused ? params.fusion.dtype : params.x.dtype;
  const bool is_f16 = dtype == DType::kF16;
  const bool can_fold =
      !is_too_long(weight) && (!is_f16 || weight.half_scales || weight.has_row_scales());
  if (params.int8) return Operand::kInt8;
  if (dtype == DType::kF32 || (weight.bits > 2 && !can_fold)) return Operand::kSplitF32;
  return is_f16 ? Operand::kF16 : Operand::kBF16;
}

Arithmetic arithmetic_of(const PackedLinearParams& params) {
  const WeightPanels& weight = params.weight;
  const Operand operand = operand_of(params);
  const Arithmetic folded{weight.bits, operand, Scaling::kFolded};
  if (weight.bits == kDenseBits) return {kDenseBits, operand, Scaling::kRows};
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
  return params.weight.padded_columns / chunk_columns(params.weight.bits);
}

// Lays out the GEMV's shared memory, and returns whether it fits.
bool fit_stream(int columns, int least_rings_at, int limit, int bits, StreamLayout& layout) {
  const int sums_bytes = round_up(columns, 2) * layout.column_bytes;
  layout.rings_at =
      std::max(round_up(StreamLayout::kStatisticsBytes + sums_bytes, kBoxBytes), least_rings_at);
  const int full_ring = StreamLayout::full_ring(bits);
  for (const int ring_chunks : {full_ring, ceil_div(full_ring, 2)}) {
    layout.ring_chunks = ring_chunks;
    layout.ring_bytes = std::min(layout.warp_chunks, ring_chunks) * layout.slot_bytes;
    layout.activations_at = layout.rings_at + StreamLayout::kWarps * layout.ring_bytes;
    layout.shared_bytes = layout.activations_at + layout.tokens * layout.token_bytes;
    if (layout.shared_bytes <= limit) return true;
  }
  return false;
}

// The GEMV is the faster kernel for up to so many tokens. Each of its blocks prepares all of them,
// which for int8 soon costs more than a kernel of its own. A dense matrix has no other fused
// kernel, so a small one is worth reading from L2 in several passes.
int64_t most_stream_tokens(const PackedLinearParams& params) {
  const WeightPanels& weight = params.weight;
  if (!params.fused) return 4;
  if (params.int8) return 3;
  constexpr int64_t kMostReadWeights = 16 << 20;
  const int64_t passes = weight.bits == kDenseBits
                             ? kMostReadWeights / std::max<int64_t>(weight.rows * weight.columns, 1)
                             : 1;
  return std::clamp<int64_t>(passes, 1, 3) * StreamLayout::kMaxTokens;
}

// Whether the bits of a token would depend on which kernel runs, and must not.
bool fixes_order(const PackedLinearParams& params) {
  return params.order != SumOrder::kFree && !is_exact(arithmetic_of(params));
}

// The GEMV's plan, if that kernel is the one to use. With a fixed order, it takes either every
// batch or none.
std::optional<LinearPlan> choose_stream(const PackedLinearParams& params, const DeviceFacts& facts,
                                        std::optional<Gate> gate) {
  if (fixes_order(params)) {
    if (params.order == SumOrder::kPrefill) return std::nullopt;
    return plan_stream(params, facts, {.gate = gate, .compact = true});
  }
  if (params.x.count > most_stream_tokens(params)) return std::nullopt;
  const std::optional<LinearPlan> plan = plan_stream(params, facts, {.gate = gate});
  return plan && plan->token_blocks == ceil_div(params.x.count, StreamLayout::kMaxTokens)
             ? plan
             : std::nullopt;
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
  // Two stages hide too little latency.
  const double stalling = plan.stages == 2 && !is_narrow ? 1.4 : 1;
  // A large folded product runs at the power limit, where even hidden loads cost time.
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

// Whether the tiled kernels can read x as it is, without preparing it.
bool can_read_in_place(const Rows& x, Operand operand, const DeviceFacts& facts) {
  return (operand == Operand::kF16 || operand == Operand::kBF16) && is_aligned(x, 16) &&
         x.axes == 1 && x.width > 0 && x.width % 64 == 0 && x.strides[0] >= x.width &&
         x.strides[0] < kMapStrideLimit / 2 && facts.target != Target::kGeneral;
}

void plan_tiles(const PackedLinearParams& params, const DeviceFacts& facts, LinearPlan& plan) {
  const Arithmetic usual = plan.arithmetic;
  const bool hopper = facts.target == Target::kSm90 && params.out.axes == 1 &&
                      has_kernel(LinearKernel::kSm90, kSm90Tiles[0], usual);
  LinearPlan trial{.kernel = hopper ? LinearKernel::kSm90 : LinearKernel::kSm80};
  const auto tiles = hopper ? std::span<const LinearTile>(kSm90Tiles) : kSm80Tiles;
  const Arithmetic folded{usual.bits, usual.operand, Scaling::kFolded};
  // A fixed order takes the tile of a typical batch at every size. A head, which alone has plain
  // f32 results, gets only the rows that are drawn from.
  const bool is_head = params.out.dtype == DType::kF32 && params.fusion.dtype != DType::kF32 &&
                       !params.fusion.accumulate;
  const int64_t typical_tokens = is_head ? 32 : 2048;
  const int64_t tokens = fixes_order(params) ? typical_tokens : params.x.count;
  double least = INFINITY;
  for (const LinearTile& tile : tiles) {
    const bool folds =
        can_fold_trits(params.weight, usual) && has_kernel(trial.kernel, tile, folded);
    trial.arithmetic = folds ? folded : usual;
    trial.tile = static_cast<int>(&tile - tiles.data());
    if (hopper) plan_pipeline(params.weight, tile, trial);
    if (!has_kernel(trial.kernel, tile, trial.arithmetic) || (hopper && trial.stages < 2)) continue;
    trial.row_blocks = static_cast<int>(ceil_div(params.weight.rows, tile.rows));
    trial.token_blocks = static_cast<int>(ceil_div(tokens, tile.tokens));
    for (trial.splits = 1; trial.splits <= kMaxSplits; ++trial.splits) {
      trial.split_chunks =
          static_cast<int>(round_up(ceil_div(chunks_of(params), trial.splits), tile.depth_groups));
      if (trial.splits > 1 && (fixes_order(params) || !can_split(trial, chunks_of(params), facts)))
        continue;
      const double cycles = estimate(tile, trial, facts);
      if (cycles >= least) continue;
      least = cycles;
      plan = trial;
    }
  }
  plan.token_blocks = static_cast<int>(ceil_div(params.x.count, tiles[plan.tile].tokens));
  plan.blocks = plan.row_blocks * plan.token_blocks * plan.splits;
  // The Hopper kernel is persistent, with at most one block for each SM.
  if (hopper) plan.blocks = std::min(plan.blocks, facts.multiprocessors);

  const FusionParams& fusion = params.fusion;
  const bool has_prologue = params.fused && (fusion.gated || fusion.norm.weight.data != nullptr ||
                                             fusion.dtype != params.x.dtype);
  plan.prepares = has_prologue || !can_read_in_place(params.x, usual.operand, facts);
}

// The experts that get any rows, if each row goes to one at random.
double expected_groups(const GroupedLinearParams& params) {
  const auto rows = static_cast<double>(params.layer.x.count);
  return std::ceil(params.experts * (1 - std::pow(1 - 1.0 / params.experts, rows)));
}

// Returns Hopper's best tile for a grouped layer, or null if that kernel has none.
const LinearTile* plan_grouped_tiles(const GroupedLinearParams& params, const DeviceFacts& facts,
                                     LinearPlan& plan) {
  const PackedLinearParams& layer = params.layer;
  const double groups = expected_groups(params);
  LinearPlan trial{.kernel = LinearKernel::kSm90, .arithmetic = plan.arithmetic};
  const LinearTile* best = nullptr;
  double least = INFINITY;
  for (const LinearTile& tile : kSm90Tiles) {
    if (!has_grouped_kernel(tile.rows, tile.tokens, trial.arithmetic)) continue;
    trial.tile = static_cast<int>(&tile - kSm90Tiles);
    plan_pipeline(layer.weight, tile, trial);
    trial.row_blocks = static_cast<int>(ceil_div(layer.weight.rows, tile.rows));
    // On average, the last tile of a group is half empty.
    trial.token_blocks = static_cast<int>(
        std::max(groups, static_cast<double>(layer.x.count) / tile.tokens + groups / 2));
    trial.split_chunks = static_cast<int>(round_up(chunks_of(layer), tile.depth_groups));
    const double cycles = estimate(tile, trial, facts);
    if (trial.stages < 2 || cycles >= least) continue;
    least = cycles;
    plan = trial;
    best = &tile;
  }
  return best;
}

// The same for a dense weight, whose rows and those of x are read in place.
const LinearTile* plan_dense_tiles(const GroupedLinearParams& params, LinearPlan& plan) {
  const Rows& x = params.layer.x;
  if (x.dtype != params.dense_type || !is_aligned(x, 16) || x.width % 8 != 0 ||
      reinterpret_cast<uintptr_t>(params.layer.weight.data) % 16 != 0) {
    plan.arithmetic.operand = Operand::kSplitF32;
  }
  if (plan.arithmetic.operand == Operand::kSplitF32) return nullptr;
  const double narrow_tokens = expected_groups(params) * kDenseGroupedTiles[0].tokens;
  plan.tile = static_cast<double>(x.count) > narrow_tokens ? 1 : 0;
  return &kDenseGroupedTiles[plan.tile];
}

}  // namespace

int row_warps(const WeightPanels& weight) {
  const int64_t warps = ceil_div(weight.padded_columns, 32 * kPieceColumns);
  return static_cast<int>(ceil_div(warps, ceil_div(warps, kMaxRowWarps)));
}

std::optional<LinearPlan> plan_stream(const PackedLinearParams& params, const DeviceFacts& facts,
                                      const StreamOptions& options) {
  const WeightPanels& weight = params.weight;
  const int limit = facts.shared_limit() - kStaticSharedBytes;
  if (facts.target == Target::kGeneral || prepared_row_bytes(params) > limit) return std::nullopt;
  LinearPlan plan{.arithmetic = arithmetic_of(params)};
  StreamLayout& layout = plan.stream;
  layout.gated = options.gate ? 1 : 0;
  layout.gate = options.gate.value_or(Gate::kSilu);
  layout.panels = static_cast<int>(ceil_div(weight.rows, kPanelRows)) >> layout.gated;
  // Launch whole waves, because with programmatic dependent launch (PDL) an SM left empty would
  // take two blocks of the next kernel.
  const int waves =
      ceil_div(layout.panels, facts.multiprocessors * (StreamLayout::kMaxPanels >> layout.gated));
  plan.row_blocks = std::min(layout.panels, waves * facts.multiprocessors);
  if (plan.row_blocks > kMaxGridRows) return std::nullopt;
  const int most_panels = ceil_div(layout.panels, plan.row_blocks);
  layout.block_panels = options.compact ? most_panels : layout.panels / plan.row_blocks;
  layout.longer_blocks = options.compact ? 0 : layout.panels % plan.row_blocks;
  layout.warp_chunks = static_cast<int>(
      ceil_div(most_panels * chunks_of(params), StreamLayout::kWarps >> layout.gated));
  layout.half_slots = most_panels + (StreamLayout::kWarps >> layout.gated);
  // The padding puts the columns in different banks of shared memory.
  layout.column_bytes = (layout.half_slots << layout.gated) * kPanelRows * 4 + 16;
  layout.row_warps = row_warps(weight);
  const auto rows = static_cast<unsigned>(std::max(most_panels * kPanelRows << layout.gated, 32));
  layout.row_shift = static_cast<int>(std::bit_width(rows - 1));

  plan.stage_groups = groups_in(weight, plan.arithmetic, 1);
  layout.slot_bytes = chunk_bytes(weight.bits) + plan.stage_groups * weight.entry_bytes();
  // The tokens are padded for the same reason.
  layout.token_bytes = static_cast<int>(prepared_row_bytes(params)) + kBoxBytes / 2;
  const int terms = terms_of(plan.arithmetic.operand);
  layout.tokens =
      static_cast<int>(std::min<int64_t>(params.x.count, StreamLayout::kMaxTokens / terms));
  while (!fit_stream(layout.tokens * terms, options.least_rings_at, limit, weight.bits, layout)) {
    if (layout.tokens == 1) return std::nullopt;
    layout.tokens = ceil_div(layout.tokens, 2);
  }
  plan.token_blocks = static_cast<int>(ceil_div(params.x.count, layout.tokens));
  plan.blocks = plan.row_blocks * plan.token_blocks;
  return plan;
}

LinearPlan plan_tiled_linear(const PackedLinearParams& params, const DeviceFacts& facts) {
  LinearPlan plan{.arithmetic = arithmetic_of(params)};
  plan_tiles(params, facts, plan);
  return plan;
}

LinearPlan plan_packed_linear(const PackedLinearParams& params, const DeviceFacts& facts) {
  if (const auto stream = choose_stream(params, facts, std::nullopt)) return *stream;
  return plan_tiled_linear(params, facts);
}

std::optional<LinearPlan> plan_gated_linear(const PackedLinearParams& params,
                                            const DeviceFacts& facts, Gate gate) {
  // A squared gate can overflow f16.
  if (!params.fused || params.fusion.accumulate || params.out.dtype == DType::kF16 ||
      params.weight.rows % (int64_t{2} * kPanelRows) != 0) {
    return std::nullopt;
  }
  return choose_stream(params, facts, gate);
}

int64_t most_token_tiles(const GroupedLinearParams& params, int tokens) {
  const int64_t rows = params.layer.x.count;
  const int64_t groups = std::min<int64_t>(params.experts, rows);
  return groups + (rows - groups) / tokens;
}

GroupedPlan plan_grouped_linear(const GroupedLinearParams& params, const DeviceFacts& facts) {
  const PackedLinearParams& layer = params.layer;
  LinearPlan plan{.kernel = LinearKernel::kSm80, .arithmetic = arithmetic_of(layer)};
  const LinearTile* tile = nullptr;
  if (params.is_dense()) {
    tile = plan_dense_tiles(params, plan);
  } else {
    if (facts.target == Target::kSm90 && !fixes_order(layer)) {
      tile = plan_grouped_tiles(params, facts, plan);
    }
    plan.prepares = !can_read_in_place(layer.x, plan.arithmetic.operand, facts);
  }
  if (tile == nullptr) tile = &kGroupedTile;
  plan.row_blocks = static_cast<int>(ceil_div(layer.weight.rows, tile->rows));
  plan.token_blocks = static_cast<int>(most_token_tiles(params, tile->tokens));
  const int64_t most_blocks =
      plan.kernel == LinearKernel::kSm90 ? facts.multiprocessors : kMaxBlocks;
  plan.blocks =
      static_cast<int>(std::min(int64_t{plan.row_blocks} * plan.token_blocks, most_blocks));
  return {plan, tile->tokens};
}

bool can_fuse(const PackedLinearParams& params, const DeviceFacts& facts) {
  const Floats& norm = params.fusion.norm.weight;
  const WeightPanels& weight = params.weight;
  return has_fused_kernel(arithmetic_of(params)) && is_aligned(params.x, 16) &&
         params.x.width % kPieceColumns == 0 &&
         (norm.data == nullptr || (norm.dtype == DType::kF32 && is_aligned(norm, 16))) &&
         (!params.fusion.accumulate || params.out.dtype == DType::kF32) &&
         (weight.bits != kDenseBits || (weight.columns % chunk_columns(kDenseBits) == 0 &&
                                        reinterpret_cast<uintptr_t>(weight.data) % 16 == 0 &&
                                        choose_stream(params, facts, std::nullopt)));
}

int64_t prepared_row_bytes(const PackedLinearParams& params) {
  return params.weight.padded_columns * chunk_boxes(operand_of(params)) * kBoxBytes / kChunkColumns;
}

size_t packed_linear_scratch(const PackedLinearParams& params) {
  if (params.weight.bits == kDenseBits) return 0;
  return params.x.count * (prepared_row_bytes(params) + sizeof(float));
}

}  // namespace trine::cuda
