// Attention problems on the host, and their float64 reference.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>
#include <variant>
#include <vector>

#include "harness/values.h"
#include "trine/attention.h"

namespace trine::test {

inline constexpr DType kFp8 = DType::kF8E4M3;

struct Geometry {
  std::vector<int64_t> lengths{};
  // For each sequence. Empty leaves out q_starts.
  std::vector<int64_t> queries{};
  int64_t padding = 0;  // Rows of q past the last sequence.
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t dim = 64;
  int64_t page_size = 16;
  int64_t spare_entries = 1;  // Columns of the table that no sequence uses.
  std::optional<int64_t> value_dim{};
};

struct Types {
  DType q = DType::kF16;
  DType cache = q;
  DType out = q;
  DType sinks = DType::kF32;
};

// As part of a test's name.
std::ostream& operator<<(std::ostream& stream, const Types& types);

// A number, or a tensor of shape [] or [kv_heads].
using ScaleValues = std::variant<float, Values>;

float scale_of_head(const ScaleValues& scale, int64_t kv_head);
// One for each KV head, from `least` to four times as much.
Values head_scales(int64_t kv_heads, double least);
// Exact in every float type, and large enough to matter beside hundreds of keys.
Values head_sinks(int64_t heads);
// From 1/2 down to 1/256, as in the ALiBi paper.
Values head_slopes(int64_t heads);
// Parents for every row of q. Those of padding are out of range.
Values random_tree(Random& random, const Geometry& geometry);

struct Settings {
  bool causal = true;
  std::optional<float> scale{};
  std::optional<int64_t> window{};
  std::optional<float> softcap{};
  std::optional<Values> sinks{};
  bool batch_invariant = false;
  ScaleValues k_scale = 1.0F;
  ScaleValues v_scale = 1.0F;
  std::optional<WindowSize> window_size{};
  std::optional<Values> alibi_slopes{};
  std::optional<Values> tree{};
};

struct Attended {
  Attended rows(int64_t begin, int64_t end) const {
    return {out.rows(begin, end), lse.rows(begin, end)};
  }

  Values out, lse;
};

Dims without_last_axis(const Dims& shape);

template <class Problem>
Dims out_shape(const Problem& problem) {
  Dims shape = without_last_axis(problem.q.shape);
  shape.push_back(problem.v.shape[3]);
  return shape;
}

// q is [batch, queries, heads, dim]; k and v are [batch, keys, kv_heads, dim]. A packed problem has
// offsets, no batch axis in q, and a batch of one in k and v.
struct UnpagedProblem {
  Values q, k, v;
  Settings settings{};
  std::optional<Values> q_starts{};
  std::optional<Values> kv_starts{};
};

struct PagedProblem {
  // Normal q, k and v on shuffled pages. Padding rows, unused slots and those before the window are
  // NaN, and the table entries that name no other slots are huge.
  static PagedProblem random(const Geometry& geometry, const Types& types = {},
                             const Settings& settings = {});
  // q is 0, so that a row gives the mean of V over exactly the keys it saw.
  static PagedProblem probe(const Geometry& geometry,
                            const std::function<double(int64_t token, int64_t kv_head)>& value,
                            const Settings& settings = {});
  // Each sequence of a batch that is not packed becomes one page.
  static PagedProblem of(const UnpagedProblem& batch);

  int64_t seqs() const { return seq_lens.size(); }
  int64_t length(int64_t seq) const { return static_cast<int64_t>(seq_lens.at(seq)); }
  int64_t first_row(int64_t seq) const;
  int64_t queries(int64_t seq) const { return first_row(seq + 1) - first_row(seq); }
  // The earliest key in the window of any query.
  int64_t first_key(int64_t seq) const;
  // The index in a cache's data of the first channel of a key. By default the cache is k.
  int64_t locate(int64_t seq, int64_t token, int64_t kv_head, const Values* cache = nullptr) const;

  // The same keys end to end, and then rows of NaN.
  UnpagedProblem packed() const;
  // For sequences that are all of one size.
  UnpagedProblem batched() const;

  Attended reference() const;

  Values q, k, v, page_table, seq_lens;
  std::optional<Values> q_starts{};
  Settings settings{};
};

Attended reference(const UnpagedProblem& batch);

}  // namespace trine::test
