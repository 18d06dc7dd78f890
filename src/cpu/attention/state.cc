// The reduction step of split-KV: merges the softmax states of a tile's segments, and normalises
// the total into out and lse. work.h defines the terms.
#include <algorithm>
#include <cmath>

#include "cpu/attention/work.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/state.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/block-inl.h"
#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

// Merging a state that saw no keys must not change a single bit, because whether a row has such a
// state depends on the tiling.
void merge_states(const AttentionParams& params, const AttentionTile& tile, int head,
                  SoftmaxState next, SoftmaxState total) {
  const int dim = params.value_dim;
  const int first = head * tile.padded_rows();
  for (int row = first; row < first + tile.rows; ++row) {
    if (next.sum(row) == 0) continue;
    const float* from = next.values(row);
    float* to = total.values(row);
    if (total.sum(row) == 0) {
      std::copy_n(from, total.stride, to);
      continue;
    }
    const float max = std::max(total.max(row), next.max(row));
    const Vector old_share = exp_of_negative(splat(total.max(row) - max));
    const Vector new_share = exp_of_negative(splat(next.max(row) - max));
    total.max(row) = max;
    total.sum(row) =
        total.sum(row) * hn::GetLane(old_share) + next.sum(row) * hn::GetLane(new_share);
    for (int64_t i = 0; i < dim; i += kLanes) {
      store(hn::MulAdd(load(to + i), old_share, hn::Mul(load(from + i), new_share)), to + i);
    }
  }
}

void finish_rows(const AttentionParams& params, const AttentionTile& tile, int head,
                 SoftmaxState total) {
  const Heads& out = params.out;
  const int dim = params.value_dim;
  const SoftmaxState state = total.from(head * tile.padded_rows());
  const bool has_sinks = params.sinks.data != nullptr && tile.seq < params.seqs;
  for (int row = 0; row < tile.rows; ++row) {
    prefetch_later_row(params, tile, out, dim, head, row);
    float max = state.max(row);
    float sum = state.sum(row);
    float factor = cache_scale(params.v, params.v_scale, tile.first_kv_head + head);
    float sink = -kInfinity;
    if (has_sinks) {
      read(params.sinks, tile.query_head(params, head, row) * params.sinks.step, 1, &sink);
    }
    if (sink != -kInfinity) {
      max = std::max(max, sink);
      const float shrink = std::exp(state.max(row) - max);
      sum = sum * shrink + std::exp(sink - max);
      factor *= shrink;
    }
    if (params.lse.data != nullptr) {
      static_cast<float*>(params.lse.data)[tile.offset(params, params.lse, head, row)] =
          max + std::log(sum);
    }
    float* values = state.values(row);
    if (state.sum(row) == 0) {
      std::fill_n(values, dim, 0.0F);
    } else {
      // Adding 0 turns -0 into +0. The sign of a zero could otherwise depend on the tiling, through
      // blocks that are fully masked for this row.
      for (int64_t i = 0; i < dim; i += kLanes) {
        const Vector mean = hn::Div(load(values + i), splat(sum));
        store(hn::Add(hn::Mul(mean, splat(factor)), splat(0)), values + i);
      }
    }
    write(values, dim, out, tile.offset(params, out, head, row));
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

StateKernels state_kernels(const Cpu& cpu) {
  return {TRINE_FOR_TARGET(cpu, merge_states), TRINE_FOR_TARGET(cpu, finish_rows)};
}

}  // namespace trine::cpu
#endif
