#include "harness/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "trine/attention.h"

namespace trine::test {
namespace {

constexpr double kHugeIndex = 2'000'000'000;

// Adds one query's attention over the keys at `places` in k and v to `out`.
void attend(const double* q, const PagedProblem& problem, std::span<const int64_t> places,
            double* out) {
  const int64_t dim = problem.q.shape[2];
  const double scale = problem.scale ? *problem.scale : 1 / std::sqrt(dim);
  std::vector<double> weights;
  double max = -kInf;
  for (const int64_t place : places) {
    weights.push_back(scale * std::inner_product(q, q + dim, &problem.k.data[place], 0.0));
    max = std::max(max, weights.back());
  }
  double sum = 0;
  for (double& weight : weights) sum += weight = std::exp(weight - max);
  for (size_t key = 0; key < places.size(); ++key) {
    const double share = weights[key] / sum;
    const double* value = &problem.v.data[places[key]];
    for (int64_t channel = 0; channel < dim; ++channel) out[channel] += share * value[channel];
  }
}

}  // namespace

std::vector<NamedLayouts> all_layouts() {
  // With whole rows of channels, these strides still allow vector loads.
  const Layout reversed_rows{.reversed = 0b0011};
  return {
      {"token_major", {}},
      {"head_major", {.k = kHeadMajor, .index_type = DType::kI64}},
      {"tokens_innermost", {.k = kTokensInnermost}},
      {"k_unlike_v", {.q = kPadded, .k = kHeadMajor, .v = kPadded, .out = {}}},
      {"v_tokens_innermost", {.v = kTokensInnermost}},
      {"interleaved_pages", {.interleave = 1}},
      {"interleaved_heads", {.interleave = 3}},
      {"interleaved_channels", {.interleave = 4}},
      {"misaligned_q", {.q = kMisaligned, .out = {}}},
      {"misaligned_cache", {.k = kMisaligned}},
      {"misaligned_out", {.out = kMisaligned}},
      {"scattered", {.q = kScattered, .k = kScattered, .indices = kScattered}},
      {"reversed_rows", {.q = reversed_rows, .k = {.reversed = 0b0111}}},
      {"reversed",
       {.q = kReversed, .k = kReversed, .index_type = DType::kI64, .indices = kReversed}},
  };
}

KeysAndValues place_cache(const Context& context, const Values& k, const Values& v, DType dtype,
                          const Layouts& layouts) {
  if (!layouts.interleave) {
    return {TestTensor(context, dtype, k, layouts.k), TestTensor(context, dtype, v, layouts.v)};
  }
  Dims shape;
  for (int axis = 0; axis <= 4; ++axis) {
    if (axis == *layouts.interleave) shape.push_back(2);
    if (axis < 4) shape.push_back(k.shape[axis]);
  }
  const TestTensor both(context, dtype, shape);
  KeysAndValues cache{both.select(*layouts.interleave, 0), both.select(*layouts.interleave, 1)};
  cache.k.write(k);
  cache.v.write(v);
  return cache;
}

PagedProblem PagedProblem::random(const Geometry& geometry, const Types& types) {
  Random random;
  const int64_t seqs = std::ssize(geometry.lengths);
  int64_t pages = 2;
  int64_t max_pages = 1;
  for (const int64_t length : geometry.lengths) {
    pages += ceil_div(length, geometry.page_size);
    max_pages = std::max(max_pages, ceil_div(length, geometry.page_size) + 1);
  }
  const Values empty_cache =
      Values::filled({pages, geometry.page_size, geometry.kv_heads, geometry.dim}, kNan);
  PagedProblem problem{
      .q = {},
      .k = empty_cache,
      .v = empty_cache,
      .page_table = Values::filled({seqs, max_pages}, kHugeIndex),
      .seq_lens = Values::list({geometry.lengths.begin(), geometry.lengths.end()})};

  std::vector<double> free_pages = random.permutation(pages);
  for (int64_t seq = 0; seq < seqs; ++seq) {
    for (int64_t token = 0; token < geometry.lengths[seq]; ++token) {
      if (token % geometry.page_size == 0) {
        problem.page_table.at(seq, token / geometry.page_size) = free_pages.back();
        free_pages.pop_back();
      }
      for (Values* cache : {&problem.k, &problem.v}) {
        std::ranges::copy(random.normal({geometry.kv_heads, geometry.dim}, types.cache).data,
                          &cache->data[problem.locate(seq, token, 0)]);
      }
    }
  }

  int64_t rows = seqs;
  if (!geometry.queries.empty()) {
    std::vector<double> starts{0};
    rows = 0;
    for (const int64_t count : geometry.queries)
      starts.push_back(static_cast<double>(rows += count));
    problem.q_starts = Values::list(starts);
  }
  problem.q = random.normal({rows + geometry.padding, geometry.heads, geometry.dim}, types.q);
  std::fill(problem.q.data.begin() + problem.q.offset({rows}), problem.q.data.end(), kNan);
  return problem;
}

PagedProblem PagedProblem::probe(const Geometry& geometry,
                                 const std::function<double(int64_t, int64_t)>& value) {
  PagedProblem problem = random(geometry);
  std::ranges::fill(problem.q.data, 0);
  for (int64_t seq = 0; seq < std::ssize(geometry.lengths); ++seq) {
    for (int64_t token = 0; token < geometry.lengths[seq]; ++token) {
      for (int64_t head = 0; head < geometry.kv_heads; ++head) {
        std::fill_n(&problem.v.data[problem.locate(seq, token, head)], geometry.dim,
                    value(token, head));
      }
    }
  }
  return problem;
}

int64_t PagedProblem::locate(int64_t seq, int64_t token, int64_t kv_head) const {
  const int64_t page_size = k.shape[1];
  const auto page = static_cast<int64_t>(page_table.at(seq, token / page_size));
  return k.offset({page, token % page_size, kv_head});
}

Values PagedProblem::reference() const {
  Values out = Values::filled(q.shape, 0);
  const int64_t group = q.shape[1] / k.shape[2];
  const auto start = [&](int64_t seq) {
    return q_starts ? static_cast<int64_t>(q_starts->at(seq)) : seq;
  };
  for (int64_t seq = 0; seq < seq_lens.size(); ++seq) {
    const auto length = static_cast<int64_t>(seq_lens.at(seq));
    for (int64_t head = 0; head < q.shape[1]; ++head) {
      std::vector<int64_t> places(length);
      for (int64_t key = 0; key < length; ++key) places[key] = locate(seq, key, head / group);
      for (int64_t row = start(seq); row < start(seq + 1); ++row) {
        const int64_t hidden = causal ? std::min(start(seq + 1) - 1 - row, length) : 0;
        attend(&q.at(row, head), *this, std::span(places).first(length - hidden),
               &out.at(row, head));
      }
    }
  }
  return out;
}

PagedCall::PagedCall(const Context& context, const PagedProblem& problem, const Types& types,
                     const Layouts& layouts)
    : context_(context),
      q_(context, types.q, problem.q, layouts.q),
      cache_(place_cache(context, problem.k, problem.v, types.cache, layouts)),
      page_table_(context, layouts.index_type, problem.page_table, layouts.indices),
      seq_lens_(context, layouts.index_type, problem.seq_lens, layouts.indices),
      out_(context, types.out, problem.q.shape, layouts.out),
      causal_(problem.causal),
      scale_(problem.scale) {
  if (problem.q_starts) {
    q_starts_.emplace(context, layouts.index_type, *problem.q_starts, layouts.indices);
  }
}

Values PagedCall::run() const {
  PagedAttentionOptions options{.causal = causal_, .scale = scale_};
  if (q_starts_) options.q_starts = q_starts_->view();
  with_scratch(context_, attention_scratch(context_, q_), [&](Scratch scratch) {
    paged_attention(context_, q_, cache_.k, cache_.v, page_table_, seq_lens_, out_, scratch,
                    options);
  });
  return out_.read();
}

// Each sequence is one page.
Values BatchProblem::reference() const {
  const int64_t batch = q.shape[0];
  PagedProblem paged{.q = {{batch * q.shape[1], q.shape[2], q.shape[3]}, q.data},
                     .k = k,
                     .v = v,
                     .page_table = Values::filled({batch, 1}, 0),
                     .seq_lens = Values::filled({batch}, static_cast<double>(k.shape[1])),
                     .q_starts = Values::filled({batch + 1}, 0),
                     .causal = causal,
                     .scale = scale};
  for (int64_t seq = 0; seq < batch; ++seq) {
    paged.page_table.at(seq) = static_cast<double>(seq);
    paged.q_starts->at(seq + 1) = static_cast<double>((seq + 1) * q.shape[1]);
  }
  return {q.shape, paged.reference().data};
}

Values BatchProblem::run(const Context& context, const Types& types, const Layouts& layouts) const {
  const TestTensor queries(context, types.q, q, layouts.q);
  const KeysAndValues cache = place_cache(context, k, v, types.cache, layouts);
  const TestTensor out(context, types.out, q.shape, layouts.out);
  with_scratch(context, attention_scratch(context, queries), [&](Scratch scratch) {
    attention(context, queries, cache.k, cache.v, out, scratch, {.causal = causal, .scale = scale});
  });
  return out.read();
}

testing::AssertionResult attention_near(const Values& actual, const Values& expected,
                                        const Target& target, const Types& types) {
  // Tensor cores take the softmax weights in the type of q: one more rounding.
  const bool tensor_cores =
      target.device.is_cuda() && target.forced != "general" && types.q == types.cache;
  const double bound = tolerance(types.out) + (tensor_cores ? roundoff(types.q) : 0);
  const int rank = expected.shape.size();
  const int64_t query = expected.shape[rank - 2] * expected.shape[rank - 1];
  // The few values of a small query may all cancel to nearly 0.
  return near(actual, expected, bound, query >= 64 ? query : expected.size());
}

}  // namespace trine::test
