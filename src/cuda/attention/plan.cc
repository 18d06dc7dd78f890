#include "cuda/attention/plan.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"
#include "cuda/attention/copy_engine.h"
#include "cuda/attention/lean_plan.h"

namespace trine::cuda {
namespace {

int decode_blocks(const DeviceFacts& facts) {
  return std::min(2 * facts.multiprocessors, kCounters);
}

bool have_same_strides(const Heads& a, const Heads& b) {
  return a.outer_stride == b.outer_stride && a.token_stride == b.token_stride &&
         a.head_stride == b.head_stride && a.step == b.step;
}

void choose_key_type(const AttentionParams& params, const DeviceFacts& facts, AttentionPlan& plan) {
  const bool vectors = facts.target != Target::kGeneral &&
                       is_vectorizable(params.k, params.dim, 16) &&
                       is_vectorizable(params.v, params.value_dim, 16);
  const DType cache = params.k.dtype;
  if (vectors && params.q.dtype != DType::kF32) {
    if (cache == DType::kF8E4M3) plan.key_type = KeyType::kFp8;
    // The 16-bit kernels find the largest score before they apply the scale, so it must be
    // positive.
    if (cache == params.q.dtype && params.scale > 0 && is_vectorizable(params.q, params.dim, 16)) {
      plan.key_type = cache == DType::kF16 ? KeyType::kF16 : KeyType::kBF16;
    }
  }
  plan.vector_keys = vectors && (plan.key_type != KeyType::kF32 || cache == DType::kF32);
}

// Returns the most queries that a sequence may have and still go to the decode kernel. That kernel
// reads the keys again for every tile of rows, so more than one tile is worthwhile only when a
// prefill kernel would leave most of the GPU idle.
int most_short_queries(const AttentionParams& params, const DeviceFacts& facts) {
  constexpr int kMaxRows = 8 * kDecodeRows;
  if (params.only_prefill) return 0;
  const int one_tile = std::max(kDecodeRows / params.group, 1);
  if (params.batch_invariant || params.seqs == 0) return one_tile;
  const bool ragged = params.q_starts.data != nullptr;
  const int usual = ragged ? ceil_div(params.queries, params.seqs) : params.queries;
  const bool few =
      usual <= kMaxRows / params.group && params.seqs * params.kv_heads < facts.multiprocessors / 2;
  return few ? std::max(usual, one_tile) : one_tile;
}

DecodePlan plan_decode(const AttentionParams& params, const DeviceFacts& facts, int max_short) {
  DecodePlan plan;
  plan.row_tiles = ceil_div(std::min(max_short, params.queries) * params.group, kDecodeRows);
  plan.team_blocks = std::min(params.kv_heads * plan.row_tiles, decode_blocks(facts));
  // A small call should launch few blocks, so use no more teams than could have work.
  constexpr int kLeastShare = 64;  // In keys.
  const int64_t keys = std::min(params.max_keys, params.window);
  // A batch with no sequences is all padding, but a block must still check its one offset.
  const int seqs = std::max(params.seqs, 1);
  const int64_t useful = seqs * (keys / kLeastShare + 1);
  plan.teams = static_cast<int>(std::min<int64_t>(decode_blocks(facts) / plan.team_blocks, useful));
  // A team whose keys straddle two sequences stalls between them, and slightly fewer teams still
  // saturate memory. So give up less than an eighth of the teams if their number then divides the
  // batch size, or is a multiple of it.
  for (int teams = plan.teams; 8 * teams > 7 * plan.teams; --teams) {
    if (teams % seqs != 0 && seqs % teams != 0) continue;
    plan.teams = teams;
    plan.sequence_teams = std::max(teams / seqs, 1);
    break;
  }
  return plan;
}

bool suits_sm90(const AttentionParams& params, const DeviceFacts& facts, KeyType type) {
  const int64_t batch = params.q_starts.data != nullptr ? 1 : params.seqs;
  return facts.target == Target::kSm90 && is_halves(type) && params.widest_dim() <= kMaxHeadDim &&
         params.group <= sm90_tile_rows(params.widest_dim()) &&
         params.out.dtype == params.q.dtype && is_vectorizable(params.out, params.value_dim, 16) &&
         suits_copy_engine(params.q, batch, params.queries, params.kv_heads * params.group) &&
         suits_copy_engine(params.k, params.pages, params.page_size, params.kv_heads) &&
         suits_copy_engine(params.v, params.pages, params.page_size, params.kv_heads);
}

PrefillPlan plan_prefill(const AttentionParams& params, const DeviceFacts& facts, KeyType type) {
  PrefillPlan plan;
  plan.sm90 = suits_sm90(params, facts, type);
  // TMA loads all the heads of a query together, so on Hopper a tile holds whole GQA groups.
  plan.tile_rows = plan.sm90 ? sm90_tile_rows(params.widest_dim()) / params.group * params.group
                             : sm80_tile_rows(type, params.widest_dim());
  const int rows = params.queries * params.group;
  const bool ragged = params.q_starts.data != nullptr;
  plan.units = ragged ? params.kv_heads : params.seqs * params.kv_heads;
  // Each sequence may add one partly filled tile, and so may the padding after the last one.
  plan.unit_tiles =
      ragged ? rows / plan.tile_rows + params.seqs + 1 : ceil_div(rows, plan.tile_rows);
  // The kernels count in 32 bits. Within this limit no sum of two tile or sequence indices
  // overflows.
  if (const int64_t tiles = int64_t{plan.units} * plan.unit_tiles; tiles > kMaxAttentionLength) {
    fail(params.paged ? "paged_attention" : "attention", ": on the GPU a call has at most 2^30 ",
         "tiles, one or more for each sequence and KV head, got ", tiles);
  }
  const int resident = facts.multiprocessors * (plan.sm90 ? 1 : 2);
  const int64_t sequence_tiles = ceil_div(int64_t{plan.unit_tiles}, ragged ? params.seqs + 1 : 1);
  // A section has about two waves of tiles, which is enough for tiles with few keys to balance
  // those with many.
  plan.section_units =
      std::min(static_cast<int>(ceil_div(2 * resident, sequence_tiles)), plan.units);
  plan.blocks = plan.units * plan.unit_tiles;
  if (plan.sm90) {
    plan.blocks = std::min(plan.blocks, resident);
    const int part = sm90_block_keys(params.dim, params.value_dim) / 2;
    const int box = params.paged ? std::gcd(params.page_size, part) : part;
    plan.box_keys = box >= 8 ? box : 0;  // The swizzle repeats every eight rows.
  }
  return plan;
}

// The lean kernel finds a key of both caches through one 32-bit count of 16-byte pieces, and takes
// the heads of a token as one row.
bool has_lean_layout(const AttentionParams& params) {
  const Heads& k = params.k;
  if (params.pages > INT32_MAX || std::min({k.outer_stride, k.token_stride, k.head_stride}) < 0)
    return false;
  const auto is_row = [&](const Heads& view) {
    return view.head_stride == params.dim || params.kv_heads * params.group == 1;
  };
  return k.offset(params.pages, params.page_size, params.kv_heads) < int64_t{8} * INT32_MAX &&
         have_same_strides(k, params.v) && is_row(params.q) && is_row(params.out) &&
         params.out.dtype == k.dtype && is_vectorizable(params.out, params.dim, 8);
}

std::optional<LeanPlan> plan_parts(const AttentionParams& params, const DeviceFacts& facts,
                                   int least_rounds) {
  AttentionPlan general;
  choose_key_type(params, facts, general);
  const bool is_plain = params.is_plain() && params.paged && !params.only_prefill &&
                        params.q_starts.data == nullptr && params.sinks.data == nullptr &&
                        params.softcap == 0 && !has_unchecked_scales(params, params.k.dtype);
  if (!is_plain || !is_halves(general.key_type) || (params.dim != 64 && params.dim != 128) ||
      params.group > LeanPlan::kMaxGroup || !has_lean_layout(params)) {
    return std::nullopt;
  }
  const int parts =
      ceil_div(std::min(params.max_keys, params.window), least_rounds * LeanPlan::kRoundKeys);
  LeanPlan plan{.least_rounds = least_rounds,
                .most_parts = std::clamp(parts, 1, LeanPlan::kMaxParts)};
  if (plan.most_parts > 1) {
    plan.sequence_floats =
        int64_t{params.kv_heads} * plan.most_parts * params.group * partial_floats(params.dim);
  }
  return plan;
}

}  // namespace

AttentionPlan plan_attention(const AttentionParams& params, const DeviceFacts& facts) {
  AttentionPlan plan;
  choose_key_type(params, facts, plan);
  plan.v_within_k = params.v.data == params.k.data && have_same_strides(params.k, params.v) &&
                    params.value_dim <= params.dim;
  plan.max_short = most_short_queries(params, facts);
  const bool ragged = params.q_starts.data != nullptr;
  const bool all_short = !ragged && params.queries <= plan.max_short;
  if ((ragged && !params.only_prefill) || all_short)
    plan.decode = plan_decode(params, facts, plan.max_short);
  if (!all_short) plan.prefill = plan_prefill(params, facts, plan.key_type);
  return plan;
}

std::optional<LeanPlan> plan_lean(const AttentionParams& params, const DeviceFacts& facts) {
  if (facts.target != Target::kSm90 || params.batch_invariant || params.seqs == 0)
    return std::nullopt;
  // The parts are as many as one wave of blocks holds. Unlike the general kernel's shares they do
  // not follow the actual lengths, so they must be short, or of middling length and fill whole
  // waves.
  constexpr int kShortRounds = 4;
  constexpr int kMostRounds = 12;
  const int64_t wave = int64_t{LeanPlan::kResidentBlocks} * facts.multiprocessors;
  const int64_t units = int64_t{params.seqs} * params.kv_heads;
  const int64_t parts = std::clamp<int64_t>(wave / units, 1, LeanPlan::kMaxParts);
  const int64_t rounds =
      ceil_div(std::min(params.max_keys, params.window), parts * LeanPlan::kRoundKeys);
  if (rounds > kMostRounds) return std::nullopt;
  const std::optional<LeanPlan> plan =
      plan_parts(params, facts, std::max(static_cast<int>(rounds), 1));
  if (!plan || rounds <= kShortRounds) return plan;
  const int64_t blocks = units * plan->most_parts;
  return (10 * blocks >= 9 * wave && blocks <= wave) || blocks >= 3 * wave ? plan : std::nullopt;
}

std::optional<LeanPlan> plan_lean(const RopeParams& rope, const AttentionParams& params,
                                  const DeviceFacts& facts) {
  const auto is_f32 = [](const Floats& weight) {
    return weight.data == nullptr || (weight.dtype == DType::kF32 && is_aligned(weight, 16));
  };
  const bool follows_rope =
      rope.q.data == params.q.data && rope.cache.k_cache.data == params.k.data &&
      rope.cache.v_cache.data == params.v.data && rope.cache.tokens == params.seqs;
  if (!follows_rope || !params.settled_indices || params.lse.data != nullptr ||
      params.k.token_stride != params.dim || rope.q.head_stride != params.dim ||
      !is_aligned(rope.angles, 16) || !is_f32(rope.q_norm.weight) || !is_f32(rope.k_norm.weight)) {
    return std::nullopt;
  }
  // Two rounds take less time than a merge.
  return plan_parts(params, facts, 2);
}

int lean_sequences(const AttentionParams& params, const LeanPlan& plan, const DeviceFacts& facts) {
  if (plan.most_parts == 1) return params.seqs;
  const size_t floats =
      attention_scratch(params.dim, params.batch_invariant, facts) / sizeof(float);
  const auto held = static_cast<int>(std::min<int64_t>(
      static_cast<int64_t>(floats) / plan.sequence_floats, kCounters / params.kv_heads));
  return params.batch_invariant || held >= params.seqs ? held : 0;
}

size_t partials_bytes(int dim, bool batch_invariant, const DeviceFacts& facts) {
  return sizeof(float) * decode_blocks(facts) * partial_slots(batch_invariant) * kDecodeRows *
         partial_floats(dim);
}

size_t attention_scratch(int dim, bool batch_invariant, const DeviceFacts& facts) {
  const size_t pending = dim > kMaxHeadDim ? kPendingMergeBytes : 0;
  return partials_bytes(dim, batch_invariant, facts) + pending * decode_blocks(facts);
}

}  // namespace trine::cuda
