// Adjusting logits, and their log-probabilities, with one task for each row.
#include <algorithm>
#include <cmath>
#include <span>

#include "core/logit_params.h"
#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/decoder/logits.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlock = 256;

// A vector that passes the end of the values is filled with minus infinity.
HWY_INLINE Vector load_at(std::span<const float> values, int64_t first) {
  if (first + kLanes <= std::ssize(values)) return load(values.data() + first);
  float lanes[kLanes];
  std::ranges::fill(lanes, -kInfinity);
  std::ranges::copy(values.subspan(first), lanes);
  return load(lanes);
}

// Keeps the largest logits in order. Tokens must be offered in rising order.
class Leaders {
 public:
  explicit Leaders(std::span<TokenLogprob> places) : places_(places) {}

  bool wants(float logit) const {
    return count_ < places_.size() || (count_ > 0 && logit > places_.back().logprob);
  }
  void offer(int64_t token, float logit) {
    if (!wants(logit)) return;
    count_ = std::min(count_ + 1, places_.size());
    size_t place = count_ - 1;
    for (; place > 0 && logit > places_[place - 1].logprob; --place) {
      places_[place] = places_[place - 1];
    }
    places_[place] = {static_cast<int32_t>(token), logit};
  }

 private:
  std::span<TokenLogprob> places_;
  size_t count_ = 0;
};

}  // namespace

void adjust_row(const AdjustParams& params, int64_t row) {
  const int64_t vocab = params.logits.width;
  const float* logits = static_cast<const float*>(params.logits.data) + row * vocab;
  float* out = static_cast<float*>(params.out.data) + row * vocab;
  const RowAdjustment& adjustment = params.rows[row];
  std::copy_n(logits, vocab, out);
  for (const TokenEdit& edit : std::span(params.edits + adjustment.first_edit, adjustment.edits)) {
    out[edit.token] = edit.apply(logits[edit.token], params.draws[row].options);
  }
  if (adjustment.mask == RowAdjustment::kNoMask) return;
  const uint32_t* mask = params.masks + adjustment.mask * mask_words(vocab);
  uint32_t lane_bits[kLanes];
  for (uint32_t lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1U << lane;
  const auto bits = hn::LoadU(kU32, lane_bits);
  int64_t token = 0;
  for (; token + kLanes <= vocab; token += kLanes) {
    const auto allowed = hn::TestBit(hn::Set(kU32, mask[token / 32] >> (token % 32)), bits);
    store(hn::IfThenElse(hn::RebindMask(kF32, allowed), load(out + token), splat(-kInfinity)),
          out + token);
  }
  for (; token < vocab; ++token) {
    if ((mask[token / 32] >> (token % 32) & 1U) == 0) out[token] = -kInfinity;
  }
}

void logprobs_of_row(const LogprobParams& params, int64_t row) {
  const int64_t vocab = params.logits.width;
  const std::span logits(static_cast<const float*>(params.logits.data) + row * vocab, vocab);
  const std::span out(params.out + row * (1 + params.alternatives), 1 + params.alternatives);
  out[0] = {params.tokens[row], logits[params.tokens[row]]};
  Leaders leaders(out.subspan(1));
  float largest = -kInfinity;
  for (int64_t block = 0; block < vocab; block += kBlock) {
    const int64_t end = std::min(block + kBlock, vocab);
    Vector peaks = splat(-kInfinity);
    for (int64_t i = block; i < end; i += kLanes) peaks = hn::Max(peaks, load_at(logits, i));
    const float peak = max_of(peaks);
    largest = std::max(largest, peak);
    if (!leaders.wants(peak)) continue;
    for (int64_t token = block; token < end; ++token) leaders.offer(token, logits[token]);
  }
  double total = 0;
  for (int64_t block = 0; block < vocab; block += kBlock) {
    Vector sum = splat(0);
    for (int64_t i = block; i < std::min(block + kBlock, vocab); i += kLanes) {
      sum = hn::Add(sum, exp_of_negative(hn::Sub(load_at(logits, i), splat(largest))));
    }
    total += sum_of(sum);
  }
  const auto shift = static_cast<float>(std::log(total));
  for (TokenLogprob& entry : out) entry.logprob = entry.logprob - largest - shift;
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

void adjust_logits(const Cpu& cpu, const AdjustParams& params) {
  const auto adjust = TRINE_FOR_TARGET(cpu, adjust_row);
  parallel_for(threads_for(cpu.threads, params.logits.count * params.logits.width),
               params.logits.count, [&](int64_t row, int) { adjust(params, row); });
}

void log_probabilities(const Cpu& cpu, const LogprobParams& params) {
  const auto compute = TRINE_FOR_TARGET(cpu, logprobs_of_row);
  parallel_for(threads_for(cpu.threads, params.logits.count * params.logits.width),
               params.logits.count, [&](int64_t row, int) { compute(params, row); });
}

}  // namespace trine::cpu
#endif
