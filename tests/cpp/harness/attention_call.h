// Attention problems placed on a device, and the comparison of their results.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "harness/attention.h"
#include "harness/targets.h"
#include "trine/attention.h"

namespace trine::test {

struct Layouts {
  Layout q{};
  Layout k{};
  Layout v = k;
  Layout out = q;
  // Puts K and V in one buffer, in turns along a new axis before this one.
  std::optional<int> interleave{};
  DType index_type = DType::kI32;
  Layout indices{};  // Sinks and scales too.
  Layout lse{};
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

// Keeps the small inputs of a call alive.
class SmallInputs {
 public:
  SmallInputs(const Context& context, const Layouts& layouts)
      : context_(context), index_type_(layouts.index_type), layout_(layouts.indices) {}

  Tensor place(const Values& values, DType dtype);
  Tensor indices(const Values& values) { return place(values, index_type_); }
  CacheScale scale(const ScaleValues& values);

 private:
  const Context& context_;
  DType index_type_;
  Layout layout_;
  std::deque<TestTensor> tensors_;
};

class AttentionCall {
 public:
  AttentionCall(const Context& context, const PagedProblem& problem, const Types& types = {},
                const Layouts& layouts = {});
  AttentionCall(const Context& context, const UnpagedProblem& problem, const Types& types = {},
                const Layouts& layouts = {});

  // Asks for no LSE, and returns the output.
  Values run() const;
  Attended run_with_lse() const;

  const KeysAndValues& cache() const { return cache_; }
  const TestTensor& out() const { return out_; }
  const TestTensor& lse() const { return lse_; }

 private:
  template <class Options, class Problem>
  AttentionCall(const Context& context, const Problem& problem, const Types& types,
                const Layouts& layouts, Options options);

  void launch(PagedAttentionOptions options, const std::optional<Tensor>& lse) const;
  void launch(AttentionOptions options, const std::optional<Tensor>& lse) const;

  const Context& context_;
  TestTensor q_;
  KeysAndValues cache_;
  TestTensor out_, lse_;
  SmallInputs inputs_;
  Tensor page_table_, seq_lens_;
  std::variant<PagedAttentionOptions, AttentionOptions> options_;
};

// Compares query by query, because long rows give far smaller values than short ones.
testing::AssertionResult attention_near(const Values& actual, const Values& expected,
                                        const Target& target, const Types& types);
testing::AssertionResult attention_near(const Attended& actual, const Attended& expected,
                                        const Target& target, const Types& types);
// Each has the accuracy of f32 whatever the inputs' type. Near 0 that is absolute, as for any log.
testing::AssertionResult lse_near(const Values& actual, const Values& expected);
testing::AssertionResult identical(const Attended& actual, const Attended& expected);

}  // namespace trine::test
