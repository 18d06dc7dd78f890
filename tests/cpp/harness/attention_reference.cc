// Attention in float64, one row at a time, as it is defined.
#include <algorithm>
#include <cmath>

#include "harness/attention.h"

namespace trine::test {
namespace {

double dot(const double* a, const double* b, int64_t count) {
  // Separate sums do not wait for each other.
  constexpr int kLanes = 8;
  double sums[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  double total = 0;
  for (; i < count; ++i) total += a[i] * b[i];
  for (const double sum : sums) total += sum;
  return total;
}

struct SeenKey {
  int64_t k_place, v_place;  // In the caches' data, for the first KV head.
  int64_t distance;          // From the query's own key.
};

std::vector<SeenKey> keys_seen(const PagedProblem& problem, int64_t seq, int64_t query) {
  const Settings& settings = problem.settings;
  const WindowSize window = settings.window_size.value_or(WindowSize{});
  const int64_t older = problem.length(seq) - problem.queries(seq);
  const auto in_lineage = [&](int64_t other) {
    int64_t node = query;
    while (node > other)
      node = static_cast<int64_t>(settings.tree->at(problem.first_row(seq) + node));
    return node == other;
  };
  std::vector<SeenKey> seen;
  for (int64_t key = problem.first_key(seq); key < problem.length(seq); ++key) {
    const int64_t back = older + query - key;
    if (settings.causal && back < 0) break;
    if (settings.window && back >= *settings.window) continue;
    if ((window.back >= 0 && back > window.back) || (window.ahead >= 0 && -back > window.ahead))
      continue;
    if (settings.tree && key >= older && !in_lineage(key - older)) continue;
    seen.push_back(
        {problem.locate(seq, key, 0), problem.locate(seq, key, 0, &problem.v), std::abs(back)});
  }
  return seen;
}

// Adds one row's attention over some keys to `out`, and returns its LSE.
double attend(const PagedProblem& problem, int64_t row, int64_t head, std::span<const SeenKey> keys,
              double* out) {
  const Settings& settings = problem.settings;
  const double sink = settings.sinks ? settings.sinks->at(head) : -kInf;
  if (keys.empty()) return sink;

  const int64_t dim = problem.q.shape[2];
  const int64_t value_dim = problem.v.shape[3];
  const int64_t kv_head = head / (problem.q.shape[1] / problem.k.shape[2]);
  const double scale = (settings.scale ? *settings.scale : 1 / std::sqrt(dim)) *
                       scale_of_head(settings.k_scale, kv_head);
  const double* q = &problem.q.at(row, head);
  std::vector<double> weights(keys.size());
  double max = sink;
  for (size_t key = 0; key < keys.size(); ++key) {
    const double score = scale * dot(q, &problem.k.data[keys[key].k_place + kv_head * dim], dim);
    weights[key] =
        settings.softcap ? *settings.softcap * std::tanh(score / *settings.softcap) : score;
    if (settings.alibi_slopes) {
      weights[key] -= settings.alibi_slopes->at(head) * static_cast<double>(keys[key].distance);
    }
    max = std::max(max, weights[key]);
  }
  double sum = std::exp(sink - max);
  for (double& weight : weights) sum += weight = std::exp(weight - max);
  const double factor = scale_of_head(settings.v_scale, kv_head) / sum;
  for (size_t key = 0; key < keys.size(); ++key) {
    const double share = weights[key] * factor;
    const double* value = &problem.v.data[keys[key].v_place + kv_head * value_dim];
    for (int64_t channel = 0; channel < value_dim; ++channel)
      out[channel] += share * value[channel];
  }
  return max + std::log(sum);
}

}  // namespace

Attended PagedProblem::reference() const {
  Attended result{Values::filled(out_shape(*this), 0),
                  Values::filled(without_last_axis(q.shape), -kInf)};
  for (int64_t seq = 0; seq < seqs(); ++seq) {
    for (int64_t row = first_row(seq); row < first_row(seq + 1); ++row) {
      const std::vector<SeenKey> keys = keys_seen(*this, seq, row - first_row(seq));
      for (int64_t head = 0; head < q.shape[1]; ++head) {
        result.lse.at(row, head) = attend(*this, row, head, keys, &result.out.at(row, head));
      }
    }
  }
  return result;
}

Attended reference(const UnpagedProblem& batch) {
  Attended result = PagedProblem::of(batch).reference();
  result.out.shape = out_shape(batch);
  result.lse.shape = without_last_axis(batch.q.shape);
  return result;
}

}  // namespace trine::test
