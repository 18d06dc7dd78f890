// Greedy, min-p, top-k and top-p sampling, with one task for each row of logits. A row's
// unnormalised probabilities, the weights exp((logit - max) / temperature), go to scratch. Nothing
// is sorted. Positive floats order as their bit patterns do, so top-k and top-p each find their
// threshold (the cut) by a binary search over those bits. Its passes skip the blocks whose weights
// are all too small.
#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "core/floats.h"
#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/decoder/sample.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlock = 128;

struct Weights {
  float* data;
  int64_t count;
  int64_t whole;               // Elements in whole vectors.
  std::vector<float> peaks{};  // The largest of those in each block.
};

// NaN counts as infinity.
float largest_of(const float* values, int64_t count) {
  Vector largest = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector value = load(values + i);
    largest = hn::Max(largest, hn::IfThenElse(hn::IsNaN(value), splat(kInfinity), value));
  }
  return max_of(largest);
}

// Counts the weights that are at least `cut`, or sums them if not `counting`.
float measure(const Weights& weights, float cut, bool counting) {
  constexpr int64_t kRun = 1024;  // Short sums stay accurate.
  double total = 0;
  for (int64_t first = 0; first < weights.whole; first += kRun) {
    Vector sum = splat(0);
    for (int64_t block = first; block < std::min(first + kRun, weights.whole); block += kBlock) {
      if (weights.peaks[block / kBlock] < cut) continue;
      for (int64_t i = block; i < std::min(block + kBlock, weights.whole); i += kLanes) {
        const Vector weight = load(weights.data + i);
        sum = hn::Add(sum,
                      hn::IfThenElseZero(hn::Ge(weight, splat(cut)), counting ? splat(1) : weight));
      }
    }
    total += sum_of(sum);
  }
  for (int64_t i = weights.whole; i < weights.count; ++i) {
    if (weights.data[i] >= cut) total += counting ? 1 : weights.data[i];
  }
  return static_cast<float>(total);
}

// The largest cut, up to 1, whose measure is still at least `goal`.
float find_cut(const Weights& weights, float goal, bool counting) {
  uint32_t cut = 0;
  for (uint32_t bit = 1U << 29U; bit != 0; bit >>= 1U) {
    const auto trial = std::bit_cast<float>(cut | bit);
    if (trial <= 1 && measure(weights, trial, counting) >= goal) cut |= bit;
  }
  return std::bit_cast<float>(cut);
}

// Returns the cut that keeps the fewest tokens whose measure reaches `goal`. The weights that equal
// the cut and are not needed for that become 0.
float keep_fewest(Weights& weights, float goal, bool counting) {
  const float cut = find_cut(weights, goal, counting);
  if (cut == 0) return 0;
  double missing = goal - measure(weights, std::nextafter(cut, 2.0F), counting);
  for (int64_t block = 0; block < weights.count; block += kBlock) {
    if (block + kBlock <= weights.whole && weights.peaks[block / kBlock] < cut) continue;
    for (int64_t i = block; i < std::min(block + kBlock, weights.count); ++i) {
      if (weights.data[i] != cut) continue;
      if (missing <= 0) weights.data[i] = 0;
      missing -= counting ? 1 : cut;
    }
  }
  return cut;
}

float largest_logit(const Weights& logits) {
  float max = largest_of(logits.data, logits.whole);
  for (int64_t i = logits.whole; i < logits.count; ++i) {
    max = std::isnan(logits.data[i]) ? kInfinity : std::max(max, logits.data[i]);
  }
  return max;
}

}  // namespace

int64_t sample_row(const SampleParams& params, int64_t row, float* scratch) {
  const int64_t vocab = params.logits.width;
  Weights weights{scratch, vocab, vocab / kLanes * kLanes};
  const GenerateOptions& options = params.rows[row].options;
  read(params.logits, params.logits.offset(row), vocab, weights.data);
  const float max = largest_logit(weights);
  if (params.failures != nullptr) params.failures[row] = failure_with(max);
  if (std::isinf(max)) return params.failures != nullptr ? 0 : -1;
  const int64_t best = std::find(weights.data, weights.data + vocab, max) - weights.data;
  if (is_greedy(options)) return best;

  const auto weigh = [max, &options](Vector logit) HWY_ATTR {
    return exp_of_negative(hn::Div(hn::Sub(logit, splat(max)), splat(options.temperature)));
  };
  for (int64_t block = 0; block < weights.whole; block += kBlock) {
    float* values = weights.data + block;
    const int64_t count = std::min(kBlock, weights.whole - block);
    for (int64_t i = 0; i < count; i += kLanes) store(weigh(load(values + i)), values + i);
    weights.peaks.push_back(largest_of(values, count));
  }
  for (int64_t i = weights.whole; i < vocab; ++i) {
    weights.data[i] = hn::GetLane(weigh(splat(weights.data[i])));
  }

  float cut = options.min_p;
  if (options.top_k > 0) {
    cut = std::max(cut, keep_fewest(weights, static_cast<float>(options.top_k), true));
  }
  if (options.top_p < 1) {
    cut = std::max(cut, keep_fewest(weights, options.top_p * measure(weights, cut, false), false));
  }
  double left = params.rows[row].uniform * measure(weights, cut, false);
  for (int64_t token = 0; token < vocab; ++token) {
    if (weights.data[token] >= cut) left -= weights.data[token];
    if (left < 0) return token;
  }
  return best;
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

void fill_sample_rows(const SampleRowsParams& params) {
  for (int64_t row = 0; row < params.count; ++row) {
    params.fill(row, [row](const Floats& array) {
      return visit_float(array.dtype, [&]<class T>(T) {
        return static_cast<float>(static_cast<const T*>(array.data)[row * array.step]);
      });
    });
  }
}

void sample(const Cpu& cpu, const SampleParams& params, float* scratch) {
  const auto draw = TRINE_FOR_TARGET(cpu, sample_row);
  const int64_t vocab = params.logits.width;
  parallel_for(threads_for(cpu.threads, params.logits.count * vocab), params.logits.count,
               [&](int64_t row, int) {
                 params.tokens[row * params.token_stride] =
                     static_cast<int32_t>(draw(params, row, scratch + row * vocab));
               });
}

}  // namespace trine::cpu
#endif
