// Merges attention results over disjoint sets of keys, called parts. Each output row is the sum of
// its parts, in order, weighted by the softmax of their log-sum-exps (LSEs). A task takes a run of
// consecutive rows.
#include <algorithm>
#include <cmath>

#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/merge.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

void merge_row(const MergeParams& params, int64_t row) {
  const int64_t head = row % params.heads;
  const int64_t token = row / params.heads % params.tokens;
  const int64_t outer = row / params.heads / params.tokens;
  const auto offset = [&](const Heads& view) { return view.offset(outer, token, head); };

  // A part that saw no key is skipped, because its output may hold anything, even NaN. Its LSE is
  // -inf, or +inf if it comes from FlashAttention.
  const Heads* outs[kMaxMergedParts];
  float weights[kMaxMergedParts];
  int parts = 0;
  float max = -kInfinity;
  for (int part = 0; part < params.parts; ++part) {
    const float lse = static_cast<const float*>(params.lses[part].data)[offset(params.lses[part])];
    if (std::isinf(lse)) continue;
    max = std::max(max, lse);
    outs[parts] = &params.outs[part];
    weights[parts++] = lse;
  }
  float sum = 0;
  for (int part = 0; part < parts; ++part) {
    weights[part] = std::exp(weights[part] - max);
    sum += weights[part];
  }
  static_cast<float*>(params.lse.data)[offset(params.lse)] = max + std::log(sum);

  constexpr int64_t kChunk = 256;
  HWY_ALIGN float values[kChunk];
  HWY_ALIGN float total[kChunk];
  for (int64_t first = 0; first < params.dim; first += kChunk) {
    const int64_t count = std::min(kChunk, params.dim - first);
    const int64_t padded = round_up(count, kLanes);
    std::fill_n(total, padded, 0.0F);
    for (int part = 0; part < parts; ++part) {
      const Heads& view = *outs[part];
      read_padded(view, offset(view) + first * view.step, count, padded, values);
      const Vector share = splat(weights[part] / sum);
      for (int64_t i = 0; i < padded; i += kLanes) {
        store(hn::MulAdd(load(values + i), share, load(total + i)), total + i);
      }
    }
    write(total, count, params.out, offset(params.out) + first * params.out.step);
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

void merge_attention(const Cpu& cpu, const MergeParams& params) {
  constexpr int64_t kTaskRows = 32;
  const auto merge = TRINE_FOR_TARGET(cpu, merge_row);
  const int threads = threads_for(cpu.threads, params.rows * params.parts * (params.dim + 1));
  parallel_for(threads, ceil_div(params.rows, kTaskRows), [&](int64_t task, int) {
    const int64_t end = std::min((task + 1) * kTaskRows, params.rows);
    for (int64_t row = task * kTaskRows; row < end; ++row) merge(params, row);
  });
}

}  // namespace trine::cpu
#endif
