// The screened head's own kernels, which follow core/screen_rule.h. Rescoring takes two passes over
// a row of logits. In the first a task finds the leaders of a few groups, and in the second it
// finds the candidates in a range of tokens. Their rows of the head are gathered and handed to the
// dense kernel, whose bits depend on nothing but the two rows that it multiplies.
#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <span>

#include "core/check.h"
#include "core/floats.h"
#include "core/screen_rule.h"
#include "cpu/kernels.h"
#include "runtime/parallel.h"

namespace trine::cpu {
namespace {

constexpr int kGathered = 16;  // The rows of the head that a thread multiplies at a time.
constexpr int kTaskTokens = 1024;

// What a row keeps in scratch between the passes.
struct Leaders {
  std::array<float, kScreenGroups> logits;
  float cutoff;
};

Rows first_rows(Rows rows, int64_t count) {
  rows.count = rows.sizes[0] = count;
  return rows;
}

size_t gathered_bytes(const Rows& x) {
  return round_up(kGathered * x.width * sizeof(float), kScratchAlignment);
}

size_t thread_bytes(const Rows& x) {
  return gathered_bytes(x) + round_up(dense_linear_scratch(first_rows(x, 1)), kScratchAlignment);
}

// One task's view of one row.
class RowTask {
 public:
  RowTask(const Cpu& cpu, const RescoreParams& params, int64_t row, std::byte* scratch)
      : alone_(cpu),
        params_(params),
        rule_(params, row),
        x_(first_rows(params.x, 1)),
        logits_(static_cast<float*>(params.logits.data) + params.logits.offset(row)),
        vocab_(static_cast<int>(params.logits.width)),
        scratch_(scratch) {
    alone_.threads = 1;
    x_.data = static_cast<std::byte*>(x_.data) + params.x.offset(row) * size_of(x_.dtype);
  }

  // A group with no leader, or with one whose logit is NaN, gets minus infinity.
  void score_leaders(int first_group, float* leaders) const {
    std::array<int, kGathered> tokens{};
    std::array<float, kGathered> best{};
    best.fill(-INFINITY);
    for (int first = token_in_group(first_group, 0); first < vocab_;
         first += kScreenGroups * kScreenRun) {
      for (int i = 0; i < std::min(kGathered * kScreenRun, vocab_ - first); ++i) {
        const float estimate = rule_.estimate(logits_[first + i], params_.rows[first + i]);
        if (estimate > best[i / kScreenRun]) {
          best[i / kScreenRun] = estimate;
          tokens[i / kScreenRun] = first + i;
        }
      }
    }
    const std::array<float, kGathered> exact = score(tokens);
    for (int i = 0; i < kGathered; ++i) {
      leaders[i] = best[i] > -INFINITY && !std::isnan(exact[i]) ? exact[i] : -INFINITY;
    }
  }

  void score_candidates(int first, float cutoff) const {
    if (rule_.leaves_row_alone()) return;
    std::array<int, kTaskTokens> candidates;
    size_t count = 0;
    for (int token = first; token < std::min(first + kTaskTokens, vocab_); ++token) {
      const ScreenRow row = params_.rows[token];
      const float estimate = rule_.estimate(logits_[token], row);
      logits_[token] = estimate;
      if (rule_.is_candidate(estimate, row, cutoff)) candidates[count++] = token;
    }
    for (size_t done = 0; done < count; done += kGathered) {
      const std::span tokens(&candidates[done], std::min<size_t>(kGathered, count - done));
      const std::array<float, kGathered> exact = score(tokens);
      for (size_t i = 0; i < tokens.size(); ++i) logits_[tokens[i]] = exact[i];
    }
  }

 private:
  std::array<float, kGathered> score(std::span<const int> tokens) const {
    const Rows& weight = params_.weight;
    const size_t row_bytes = weight.width * size_of(weight.dtype);
    for (size_t i = 0; i < tokens.size(); ++i) {
      std::memcpy(scratch_ + i * row_bytes,
                  static_cast<const std::byte*>(weight.data) + tokens[i] * row_bytes, row_bytes);
    }
    std::array<float, kGathered> exact{};
    const Tensor gathered(scratch_, weight.dtype, {std::ssize(tokens), weight.width});
    const Tensor out(exact.data(), DType::kF32, {1, std::ssize(tokens)});
    dense_linear(alone_, {{{x_, rows_of(gathered), rows_of(out)}}}, scratch_ + gathered_bytes(x_));
    return exact;
  }

  Cpu alone_;
  const RescoreParams& params_;
  ScreenRule rule_;
  Rows x_;
  float* logits_;
  int vocab_;
  std::byte* scratch_;
};

// This reorders the leaders.
float cutoff_of(const ScreenRule& rule, std::span<float> leaders) {
  if (rule.among() > kScreenGroups) return -INFINITY;
  if (rule.among() > 0) {
    const auto last = leaders.begin() + (rule.among() - 1);
    std::ranges::nth_element(leaders, last, std::greater());
    return rule.cutoff_at(*last);
  }
  const float best = std::ranges::max(leaders);
  float weights = 0;
  for (const float leader : leaders) weights += rule.weight(leader, best);
  return rule.cutoff_below(best, weights);
}

}  // namespace

void screen_input(const Cpu& cpu, const ScreenInputParams& params) {
  const Rows& x = params.x;
  parallel_for(threads_for(cpu.threads, 16 * x.count * x.width), x.count, [&](int64_t row, int) {
    float* codes = params.codes + row * x.width;
    float peak = 0;
    visit_float(x.dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < x.width; ++i) {
        codes[i] = static_cast<float>(static_cast<const T*>(x.data)[x.offset(row) + i]);
        peak = std::max(peak, ScreenRounder::magnitude(codes[i], params.columns[i]));
      }
    });
    ScreenRounder rounder(peak);
    for (int64_t i = 0; i < x.width; ++i) codes[i] = rounder.round(codes[i], params.columns[i]);
    params.inputs[row] = rounder.input;
  });
}

size_t rescore_scratch(const Cpu& cpu, const Rows& x) {
  return cpu.threads * thread_bytes(x) + x.count * sizeof(Leaders);
}

void rescore(const Cpu& cpu, const RescoreParams& params, std::byte* scratch) {
  const int64_t rows = params.x.count;
  const size_t own_bytes = thread_bytes(params.x);
  auto* leaders = reinterpret_cast<Leaders*>(scratch + cpu.threads * own_bytes);
  // Neighbouring tasks take the same tokens of different rows, which often share candidates.
  const auto for_parts = [&](int64_t parts, const auto& body) {
    parallel_for(cpu.threads, parts * rows, [&](int64_t task, int thread) {
      body(RowTask(cpu, params, task % rows, scratch + thread * own_bytes),
           static_cast<int>(task / rows), leaders[task % rows]);
    });
  };
  for_parts(kScreenGroups / kGathered, [](const RowTask& task, int part, Leaders& own) {
    const int first = part * kGathered;
    task.score_leaders(first, &own.logits[first]);
  });
  for (int64_t row = 0; row < rows; ++row) {
    leaders[row].cutoff = cutoff_of({params, row}, leaders[row].logits);
  }
  for_parts(ceil_div(params.logits.width, kTaskTokens),
            [](const RowTask& task, int part, const Leaders& own) {
              task.score_candidates(part * kTaskTokens, own.cutoff);
            });
}

}  // namespace trine::cpu
