// Attention problems, their float64 reference, and their placement on a device.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "harness/targets.h"

namespace trine::test {

struct Geometry {
  std::vector<int64_t> lengths{};
  // For each sequence. Empty leaves out q_starts.
  std::vector<int64_t> queries{};
  int64_t padding = 0;  // Rows of q past the last sequence.
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t dim = 64;
  int64_t page_size = 16;
};

struct Types {
  DType q = DType::kF16;
  DType cache = q;
  DType out = q;
};

struct Layouts {
  Layout q{};
  Layout k{};
  Layout v = k;
  Layout out = q;
  // Puts K and V in one buffer, in turns along a new axis before this one.
  std::optional<int> interleave{};
  DType index_type = DType::kI32;
  Layout indices{};
};

inline const Layout kHeadMajor{.order = {0, 2, 1, 3}};
// [pages, kv_heads, dim, page_size], as in the reference kernels.
inline const Layout kTokensInnermost{.order = {0, 2, 3, 1}};

struct NamedLayouts {
  const char* name;
  Layouts layouts;
};

// For a q of any rank.
std::vector<NamedLayouts> all_layouts();

struct KeysAndValues {
  TestTensor k, v;
};

KeysAndValues place_cache(const Context& context, const Values& k, const Values& v, DType dtype,
                          const Layouts& layouts);

struct PagedProblem {
  // Normal q, k and v on shuffled pages. Unused slots and padding rows are NaN, and unused table
  // entries are huge.
  static PagedProblem random(const Geometry& geometry, const Types& types = {});
  // q is 0, so that a row gives the mean of V over exactly the keys it saw.
  static PagedProblem probe(const Geometry& geometry,
                            const std::function<double(int64_t token, int64_t kv_head)>& value);

  // The index in the caches' data of the first channel of a key.
  int64_t locate(int64_t seq, int64_t token, int64_t kv_head) const;
  Values reference() const;

  Values q, k, v, page_table, seq_lens;
  std::optional<Values> q_starts{};
  bool causal = true;
  std::optional<float> scale{};
};

class PagedCall {
 public:
  PagedCall(const Context& context, const PagedProblem& problem, const Types& types = {},
            const Layouts& layouts = {});

  // Returns the output.
  Values run() const;
  const KeysAndValues& cache() const { return cache_; }
  const TestTensor& out() const { return out_; }

 private:
  const Context& context_;
  TestTensor q_;
  KeysAndValues cache_;
  TestTensor page_table_, seq_lens_, out_;
  std::optional<TestTensor> q_starts_;
  bool causal_;
  std::optional<float> scale_;
};

// q is [batch, queries, heads, dim]; k and v are [batch, keys, kv_heads, dim].
struct BatchProblem {
  Values reference() const;
  Values run(const Context& context, const Types& types = {}, const Layouts& layouts = {}) const;

  Values q, k, v;
  bool causal = false;
  std::optional<float> scale{};
};

// Compares query by query, because long rows give far smaller values than short ones.
testing::AssertionResult attention_near(const Values& actual, const Values& expected,
                                        const Target& target, const Types& types);

}  // namespace trine::test
