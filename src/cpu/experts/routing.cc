// Routing, before the grouped products of a mixture of experts, and mixing, after them. A task of
// either is one token. One thread sorts the choices, with a counting sort.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "cpu/experts/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/experts/routing.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

void mix_token(const MixParams& params, int64_t token) {
  constexpr int64_t kPiece = 256;
  HWY_ALIGN float sum[kPiece] = {};
  HWY_ALIGN float result[kPiece] = {};
  for (int64_t column = 0; column < params.sum.width; column += kPiece) {
    const int64_t count = std::min(kPiece, params.sum.width - column);
    const int64_t offset = params.sum.offset(token) + column;
    read(params.sum, offset, count, sum);
    for (int64_t i = token * params.chosen; i < (token + 1) * params.chosen; ++i) {
      read(params.results, params.results.offset(params.rows[i]) + column, count, result);
      for (int64_t k = 0; k < count; k += kLanes) {
        store(hn::MulAdd(load(result + k), splat(params.shares[i]), load(sum + k)), sum + k);
      }
    }
    write(sum, count, params.sum, offset);
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {
namespace {

// Leaves the chosen experts in params.rows.
void choose(const RouteParams& params, int64_t token) {
  uint64_t ranks[kMaxRoutedExperts];
  for (int expert = 0; expert < params.experts; ++expert) {
    ranks[expert] = params.rank_of(token, expert);
  }
  std::partial_sort(ranks, ranks + params.chosen, ranks + params.experts, std::greater());
  const auto logit = [&](int place) {
    return params.logits[token * params.experts + RouteParams::expert_of(ranks[place])];
  };
  float total = 0;
  for (int place = 0; place < (params.normalised ? params.chosen : params.experts); ++place) {
    total += std::exp(logit(place) - logit(0));
  }
  for (int place = 0; place < params.chosen; ++place) {
    params.rows[token * params.chosen + place] = RouteParams::expert_of(ranks[place]);
    params.shares[token * params.chosen + place] = std::exp(logit(place) - logit(0)) / total;
  }
}

}  // namespace

void route(const Cpu& cpu, const RouteParams& params) {
  parallel_for(threads_for(cpu.threads, int64_t{params.tokens} * params.experts * 16),
               params.tokens, [&](int64_t token, int) { choose(params, token); });
  const int choices = params.tokens * params.chosen;
  int32_t* starts = params.starts;
  std::fill_n(starts, params.experts + 1, 0);
  for (int i = 0; i < choices; ++i) ++starts[params.rows[i] + 1];
  std::partial_sum(starts, starts + params.experts + 1, starts);
  std::vector<int32_t> next(starts, starts + params.experts);
  for (int i = 0; i < choices; ++i) {
    params.rows[i] = next[params.rows[i]]++;
    params.row_tokens[params.rows[i]] = i / params.chosen;
  }
}

void mix(const Cpu& cpu, const MixParams& params) {
  const auto kernel = TRINE_FOR_TARGET(cpu, mix_token);
  parallel_for(threads_for(cpu.threads, params.results.count * params.results.width),
               params.sum.count, [&](int64_t token, int) { kernel(params, token); });
}

}  // namespace trine::cpu
#endif
