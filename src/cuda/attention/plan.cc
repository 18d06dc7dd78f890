#include "cuda/attention/plan.h"

#include <algorithm>

namespace trine::cuda {
namespace {

constexpr int kNarrowRows = tile_rows(AttentionKernel::kNarrow, 0);
static_assert(kMaxPartialRows / kNarrowRows <= kCounters);

bool fits_tensor_cores(const AttentionParams& params, const DeviceFacts& facts) {
  // Those kernels scale the scores after finding the largest, which takes a positive scale.
  return facts.target != Target::kGeneral && params.k.dtype != DType::kF32 &&
         params.q.dtype == params.k.dtype && params.scale > 0 &&
         is_vectorizable(params.q, params.dim, 16) && is_vectorizable(params.k, params.dim, 16) &&
         is_vectorizable(params.v, params.dim, 16);
}

// As many splits as keep every block resident at once.
int count_splits(const AttentionPass& pass, const AttentionParams& params,
                 const DeviceFacts& facts) {
  constexpr int kMaxSplits = 64;
  const int resident = facts.multiprocessors * (pass.kernel == AttentionKernel::kNarrow ? 3 : 2);
  const int room = std::min(resident, kMaxPartialRows / tile_rows(pass.kernel, params.dim));
  const int splits = room / std::max(pass.units * pass.tiles, 1);
  return std::clamp(std::min(splits, params.max_keys / kMinSplitKeys), 1, kMaxSplits);
}

}  // namespace

std::array<AttentionPass, 2> plan_attention(const AttentionParams& params,
                                            const DeviceFacts& facts) {
  const bool tensor_cores = fits_tensor_cores(params, facts);
  const bool ragged = params.q_starts.data != nullptr;
  const AttentionKernel wide = tensor_cores ? AttentionKernel::kWide : AttentionKernel::kGeneral;

  AttentionPass first;
  first.max_short = ragged ? std::max(kNarrowRows / params.group, 1) : params.queries;
  const int rows = first.max_short * params.group;
  first.kernel = tensor_cores && rows <= kNarrowRows ? AttentionKernel::kNarrow : wide;
  first.units = params.seqs * params.kv_heads;
  first.tiles = ceil_div(rows, tile_rows(first.kernel, params.dim));
  first.splits = count_splits(first, params, facts);
  if (!ragged) return {first, AttentionPass()};

  // Each sequence, and the padding, may end in one partly filled tile.
  const int tiles = params.queries * params.group / tile_rows(wide, params.dim) + params.seqs + 1;
  return {first, AttentionPass{wide, true, first.max_short, params.kv_heads, tiles}};
}

size_t attention_scratch(int dim) { return sizeof(float) * kMaxPartialRows * partial_floats(dim); }

}  // namespace trine::cuda
