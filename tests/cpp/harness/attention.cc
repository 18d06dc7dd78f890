#include "harness/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"

namespace trine::test {
namespace {

constexpr double kHugeIndex = 2'000'000'000;

Values offsets_of(const std::vector<double>& counts) {
  Values offsets = Values::filled({std::ssize(counts) + 1}, 0);
  std::partial_sum(counts.begin(), counts.end(), offsets.data.begin() + 1);
  return offsets;
}

// What a cache stores for normal keys or values of shape [tokens, kv_heads, dim].
Values draw_tokens(Random& random, const Dims& shape, DType dtype, const ScaleValues& scale) {
  Values tokens = random.normal(shape, DType::kF32);
  for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
    const float divisor = scale_of_head(scale, row % shape[1]);
    for (double& value : std::span(tokens.data).subspan(row * shape[2], shape[2])) value /= divisor;
  }
  return tokens.rounded(dtype);
}

Values gather(const PagedProblem& problem, const Values& cache, int64_t spare_rows) {
  const auto rows = static_cast<int64_t>(offsets_of(problem.seq_lens.data).data.back());
  Values tokens = Values::filled({1, rows + spare_rows, cache.shape[2], cache.shape[3]}, kNan);
  int64_t start = 0;
  for (int64_t seq = 0; seq < problem.seqs(); start += problem.length(seq++)) {
    for (int64_t token = problem.first_key(seq); token < problem.length(seq); ++token) {
      std::copy_n(&cache.data[problem.locate(seq, token, 0, &cache)], cache.offset({0, 1}),
                  &tokens.at(0, start + token));
    }
  }
  return tokens;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Types& types) {
  stream << types.q;
  if (types.cache == kFp8) {
    stream << "_over_fp8";
  } else if (types.cache != types.q) {
    stream << "_over_" << types.cache;
  }
  return types.out == types.q ? stream : stream << "_to_" << types.out;
}

float scale_of_head(const ScaleValues& scale, int64_t kv_head) {
  const auto* values = std::get_if<Values>(&scale);
  if (values == nullptr) return std::get<float>(scale);
  return static_cast<float>(values->at(kv_head));
}

Values head_scales(int64_t kv_heads, double least) {
  Values scales = Values::filled({kv_heads}, least);
  for (int head = 0; head < kv_heads; ++head) scales.at(head) *= 1 + (head * 3 % 7) / 2.0;
  return scales.rounded(DType::kF32);
}

Values head_sinks(int64_t heads) {
  Values sinks = Values::filled({heads}, 0);
  for (int head = 0; head < heads; ++head) sinks.at(head) = 5 - (head * 11 % 29) / 4.0;
  return sinks;
}

Values head_slopes(int64_t heads) {
  Values slopes = Values::filled({heads}, 0);
  for (int head = 0; head < heads; ++head) slopes.at(head) = std::exp2(-1 - head * 3 % 8);
  return slopes;
}

Values random_tree(Random& random, const Geometry& geometry) {
  std::vector<double> parents(geometry.queries.empty() ? geometry.lengths.size() : 0, -1);
  for (const int64_t queries : geometry.queries) {
    for (int64_t query = 0; query < queries; ++query) {
      const bool chains = random.integer(0, 1) == 0;
      parents.push_back(static_cast<double>(chains ? query - 1 : random.integer(-1, query - 1)));
    }
  }
  parents.resize(parents.size() + geometry.padding, kHugeIndex);
  return Values::list(parents);
}

Dims without_last_axis(const Dims& shape) {
  return Dims(std::span(shape.begin(), shape.end() - 1));
}

PagedProblem PagedProblem::random(const Geometry& geometry, const Types& types,
                                  const Settings& settings) {
  Random random;
  PagedProblem problem;
  problem.settings = settings;
  problem.seq_lens = Values::list({geometry.lengths.begin(), geometry.lengths.end()});
  if (!geometry.queries.empty()) {
    problem.q_starts = offsets_of({geometry.queries.begin(), geometry.queries.end()});
  }
  const int64_t rows = problem.first_row(problem.seqs());
  problem.q = random.normal({rows + geometry.padding, geometry.heads, geometry.dim}, types.q);
  std::fill(problem.q.data.begin() + problem.q.offset({rows}), problem.q.data.end(), kNan);

  const int64_t page_size = geometry.page_size;
  int64_t pages = 2;
  int64_t entries = 0;
  for (int64_t seq = 0; seq < problem.seqs(); ++seq) {
    pages += ceil_div(problem.length(seq), page_size) - problem.first_key(seq) / page_size;
    entries = std::max(entries, ceil_div(problem.length(seq), page_size));
  }
  const int64_t value_dim = geometry.value_dim.value_or(geometry.dim);
  problem.k = Values::filled({pages, page_size, geometry.kv_heads, geometry.dim}, kNan);
  problem.v = Values::filled({pages, page_size, geometry.kv_heads, value_dim}, kNan);
  problem.page_table =
      Values::filled({problem.seqs(), entries + geometry.spare_entries}, kHugeIndex);

  std::vector<double> free_pages = random.permutation(pages);
  for (int64_t seq = 0; seq < problem.seqs(); ++seq) {
    for (int64_t token = problem.first_key(seq); token < problem.length(seq);) {
      problem.page_table.at(seq, token / page_size) = free_pages.back();
      free_pages.pop_back();
      const int64_t count = std::min(page_size - token % page_size, problem.length(seq) - token);
      const auto fill = [&](Values& cache, const ScaleValues& scale) {
        const Dims shape{count, geometry.kv_heads, cache.shape[3]};
        std::ranges::copy(draw_tokens(random, shape, types.cache, scale).data,
                          &cache.data[problem.locate(seq, token, 0, &cache)]);
      };
      fill(problem.k, settings.k_scale);
      fill(problem.v, settings.v_scale);
      token += count;
    }
  }
  return problem;
}

PagedProblem PagedProblem::probe(const Geometry& geometry,
                                 const std::function<double(int64_t, int64_t)>& value,
                                 const Settings& settings) {
  PagedProblem problem = random(geometry, {}, settings);
  std::ranges::fill(problem.q.data, 0);
  for (int64_t seq = 0; seq < problem.seqs(); ++seq) {
    for (int64_t token = problem.first_key(seq); token < problem.length(seq); ++token) {
      for (int64_t head = 0; head < geometry.kv_heads; ++head) {
        std::fill_n(&problem.v.data[problem.locate(seq, token, head)], geometry.dim,
                    value(token, head));
      }
    }
  }
  return problem;
}

PagedProblem PagedProblem::of(const UnpagedProblem& batch) {
  const Dims& shape = batch.q.shape;
  Values page_table = Values::filled({shape[0], 1}, 0);
  std::iota(page_table.data.begin(), page_table.data.end(), 0);
  return {.q = {{shape[0] * shape[1], shape[2], shape[3]}, batch.q.data},
          .k = batch.k,
          .v = batch.v,
          .page_table = page_table,
          .seq_lens = Values::filled({shape[0]}, static_cast<double>(batch.k.shape[1])),
          .q_starts = offsets_of(std::vector(shape[0], static_cast<double>(shape[1]))),
          .settings = batch.settings};
}

int64_t PagedProblem::first_row(int64_t seq) const {
  return q_starts ? static_cast<int64_t>(q_starts->at(seq)) : seq;
}

int64_t PagedProblem::first_key(int64_t seq) const {
  const int64_t back =
      settings.window ? *settings.window - 1 : settings.window_size.value_or(WindowSize{}).back;
  if (back < 0) return 0;
  const int64_t first_query =
      std::max<int64_t>(length(seq) - std::max<int64_t>(queries(seq), 1), 0);
  return std::max<int64_t>(first_query - back, 0);
}

int64_t PagedProblem::locate(int64_t seq, int64_t token, int64_t kv_head,
                             const Values* cache) const {
  const int64_t page_size = k.shape[1];
  const auto page = static_cast<int64_t>(page_table.at(seq, token / page_size));
  return (cache != nullptr ? *cache : k).offset({page, token % page_size, kv_head});
}

UnpagedProblem PagedProblem::packed() const {
  constexpr int64_t kSpareRows = 5;
  return {.q = q,
          .k = gather(*this, k, kSpareRows),
          .v = gather(*this, v, kSpareRows),
          .settings = settings,
          .q_starts = q_starts.value_or(offsets_of(std::vector(seqs(), 1.0))),
          .kv_starts = offsets_of(seq_lens.data)};
}

UnpagedProblem PagedProblem::batched() const {
  const auto rows = [&](const Values& cache) {
    return Values{{seqs(), length(0), cache.shape[2], cache.shape[3]},
                  gather(*this, cache, 0).data};
  };
  return {.q = {{seqs(), queries(0), q.shape[1], q.shape[2]}, q.data},
          .k = rows(k),
          .v = rows(v),
          .settings = settings};
}

}  // namespace trine::test
