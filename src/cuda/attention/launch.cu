#include <numbers>

#include "cuda/attention/arguments.cuh"
#include "cuda/launches.h"

namespace trine::cuda {
namespace {

template <KeyType kType>
void launch_for(const Gpu& gpu, AttentionArguments arguments) {
  const double scale = is_halves(kType) ? arguments.params.scale : 1;
  const double softcap = arguments.params.softcap;
  arguments.cap_scale = softcap > 0 ? static_cast<float>(scale / softcap) : 0;
  arguments.log2_scale = static_cast<float>((softcap > 0 ? softcap : scale) * std::numbers::log2e);
  arguments.slope_scale = static_cast<float>(1 / (softcap > 0 ? softcap : scale));

  if (arguments.plan.decode.teams > 0) launch_decode<kType>(gpu, arguments);
  if (arguments.plan.prefill.blocks == 0) return;
  if constexpr (is_halves(kType)) {
    if (arguments.plan.prefill.sm90) return launch_sm90_prefill<kType>(gpu, arguments);
  }
  launch_sm80_prefill<kType>(gpu, arguments);
}

}  // namespace

void attention(const Gpu& gpu, const AttentionParams& params, std::byte* scratch) {
  if (try_lean_attention(gpu, params, scratch)) return;
  const AttentionPlan plan = plan_attention(params, gpu.facts);
  const bool has_variants = params.tree.data != nullptr || params.alibi_slopes.data != nullptr;
  const AttentionArguments arguments{
      .params = params,
      .plan = plan,
      .group = Divisor(params.group),
      .page_size = Divisor(params.page_size),
      .kv_heads = Divisor(params.kv_heads),
      .tile_rows = Divisor(plan.prefill.tile_rows),
      .section_tiles = Divisor(plan.prefill.unit_tiles * plan.prefill.section_units),
      .row_tiles = Divisor(plan.decode.row_tiles),
      .sequence_teams = Divisor(plan.decode.sequence_teams),
      .reach = params.causal ? params.ahead + 1 : static_cast<int>(kMaxAttentionLength),
      .has_variants = has_variants,
      .adjusts_scores = has_variants || params.softcap > 0,
      .checks_scales = has_unchecked_scales(params, params.k.dtype),
      .vector_out = is_vectorizable(params.out, params.value_dim, 4 * size_of(params.out.dtype)),
      .partials = reinterpret_cast<float*>(scratch),
      .pending_merges =
          scratch + partials_bytes(params.widest_dim(), params.batch_invariant, gpu.facts),
      .counters = gpu.counters,
      .errors = gpu.errors};
  switch (arguments.plan.key_type) {
    case KeyType::kF16: return launch_for<KeyType::kF16>(gpu, arguments);
    case KeyType::kBF16: return launch_for<KeyType::kBF16>(gpu, arguments);
    case KeyType::kFp8: return launch_for<KeyType::kFp8>(gpu, arguments);
    case KeyType::kF32: return launch_for<KeyType::kF32>(gpu, arguments);
  }
}

}  // namespace trine::cuda
