#include "cuda/attention_backward/plan.h"

#include <algorithm>

#include "core/fail.h"
#include "cuda/attention/copy_engine.h"

namespace trine::cuda {
namespace {

// Whether the views all have the dtype of q, and can be moved 16 bytes at a time.
bool are_vectors(const AttentionParams& forward, std::initializer_list<Heads> like_keys,
                 std::initializer_list<Heads> like_values) {
  const auto fit = [&](std::initializer_list<Heads> views, int dim) {
    return std::ranges::all_of(views, [&](const Heads& view) {
      return view.dtype == forward.q.dtype && is_vectorizable(view, dim, 16);
    });
  };
  return fit(like_keys, forward.dim) && fit(like_values, forward.value_dim);
}

bool suits_sm90(const AttentionBackwardParams& params) {
  const AttentionParams& forward = params.forward;
  const auto suits_queries = [&](const Heads& view) {
    return suits_copy_engine(view, params.outer(), forward.queries, params.heads());
  };
  const auto suits_keys = [&](const Heads& view) {
    return suits_copy_engine(view, params.outer(), forward.max_keys, forward.kv_heads);
  };
  // Past 128 channels, the sums of dK and dV do not fit in registers.
  return forward.widest_dim() <= 128 &&
         are_vectors(forward, {params.q_gradient, params.k_gradient}, {params.v_gradient}) &&
         suits_queries(forward.q) && suits_queries(params.out_gradient) && suits_keys(forward.k) &&
         suits_keys(forward.v);
}

SidePlan plan_side(const AttentionBackwardParams& params, int heads, int tokens, int tile_rows,
                   int resident) {
  // Each packed sequence may add one partly filled tile, and so may the padding after the last one.
  const int sequences = params.is_packed() ? params.forward.seqs + 1 : 1;
  const int unit_tiles =
      params.is_packed() ? tokens / tile_rows + sequences : ceil_div(tokens, tile_rows);
  const int64_t units = int64_t{params.outer()} * heads;
  if (units == 0 || unit_tiles == 0) return {};
  // The kernels count in 32 bits, and a grid holds the tiles of up to three gradients.
  if (units > kMaxAttentionLength / 2 / unit_tiles) {
    fail("attention_backward: on the GPU a gradient has at most 2^29 tiles, one or more for each ",
         "sequence and head, got ", units, " times ", unit_tiles);
  }
  return {heads, static_cast<int>(units), unit_tiles,
          ceil_div(2 * resident, static_cast<int>(ceil_div(int64_t{unit_tiles}, sequences)))};
}

}  // namespace

BackwardPlan plan_attention_backward(const AttentionBackwardParams& params,
                                     const DeviceFacts& facts) {
  const AttentionParams& forward = params.forward;
  const int dim = forward.widest_dim();
  BackwardPlan plan;
  if (facts.target != Target::kGeneral && forward.q.dtype != DType::kF32 && dim <= kMaxHeadDim &&
      are_vectors(forward, {forward.q, forward.k}, {forward.v, params.out_gradient})) {
    plan.type = forward.q.dtype == DType::kF16 ? KeyType::kF16 : KeyType::kBF16;
  }
  plan.sm90 = facts.target == Target::kSm90 && is_halves(plan.type) && suits_sm90(params);
  plan.tile_rows = plan.sm90
                       ? kSm90BackwardRows
                       : sm80_backward_rows(plan.type, std::min(padded_dim(dim), kMaxHeadDim));
  const int resident = facts.multiprocessors * (plan.sm90 ? 1 : 2);
  plan.queries = plan_side(params, params.heads(), forward.queries, plan.tile_rows, resident);
  plan.keys = plan_side(params, forward.kv_heads, forward.max_keys, plan.tile_rows, resident);
  return plan;
}

}  // namespace trine::cuda
