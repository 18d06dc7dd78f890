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

// Adds one row's attention over the keys at `places` in k and v to `out`, and returns its LSE.
double attend(const PagedProblem& problem, int64_t row, int64_t head,
              std::span<const int64_t> places, double* out) {
  const Settings& settings = problem.settings;
  const double sink = settings.sinks ? settings.sinks->at(head) : -kInf;
  if (places.empty()) return sink;

  const int64_t dim = problem.q.shape[2];
  const int64_t kv_head = head / (problem.q.shape[1] / problem.k.shape[2]);
  const double scale = (settings.scale ? *settings.scale : 1 / std::sqrt(dim)) *
                       scale_of_head(settings.k_scale, kv_head);
  const double* q = &problem.q.at(row, head);
  std::vector<double> weights(places.size());
  double max = sink;
  for (size_t key = 0; key < places.size(); ++key) {
    const double score = scale * dot(q, &problem.k.data[places[key]], dim);
    weights[key] =
        settings.softcap ? *settings.softcap * std::tanh(score / *settings.softcap) : score;
    max = std::max(max, weights[key]);
  }
  double sum = std::exp(sink - max);
  for (double& weight : weights) sum += weight = std::exp(weight - max);
  const double factor = scale_of_head(settings.v_scale, kv_head) / sum;
  for (size_t key = 0; key < places.size(); ++key) {
    const double share = weights[key] * factor;
    const double* value = &problem.v.data[places[key]];
    for (int64_t channel = 0; channel < dim; ++channel) out[channel] += share * value[channel];
  }
  return max + std::log(sum);
}

}  // namespace

Attended PagedProblem::reference() const {
  Attended result{Values::filled(q.shape, 0), Values::filled(without_last_axis(q.shape), -kInf)};
  const int64_t group = q.shape[1] / k.shape[2];
  for (int64_t seq = 0; seq < seqs(); ++seq) {
    std::vector<int64_t> places(length(seq));
    for (int64_t head = 0; head < q.shape[1]; ++head) {
      for (int64_t key = first_key(seq); head % group == 0 && key < length(seq); ++key) {
        places[key] = locate(seq, key, head / group);
      }
      for (int64_t row = first_row(seq); row < first_row(seq + 1); ++row) {
        const int64_t later = settings.causal ? first_row(seq + 1) - 1 - row : 0;
        const int64_t end = std::max<int64_t>(length(seq) - later, 0);
        const int64_t count = std::min(end, settings.window.value_or(end));
        result.lse.at(row, head) = attend(
            *this, row, head, std::span(places).first(end).last(count), &result.out.at(row, head));
      }
    }
  }
  return result;
}

Attended reference(const UnpagedProblem& batch) {
  Attended result = PagedProblem::of(batch).reference();
  result.out.shape = batch.q.shape;
  result.lse.shape = without_last_axis(batch.q.shape);
  return result;
}

}  // namespace trine::test
