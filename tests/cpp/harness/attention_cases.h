// Named attention problems on random data, and the fixture that checks them against the reference.
#pragma once

#include <string>

#include "harness/attention_call.h"

namespace trine::test {

// How the sequences reach the library: through paged_attention, or in either form of attention.
enum class Form { kPaged, kPacked, kBatched };

std::ostream& operator<<(std::ostream& stream, Form form);

AttentionCall call_as(Form form, const Context& context, const PagedProblem& problem,
                      const Types& types = {}, const Layouts& layouts = {});

struct AttentionCase {
  std::string name;
  Geometry geometry;
  Types types{};
  Settings settings{};
  Layouts layouts{};
  Form form = Form::kPaged;
  bool lse = true;
};

// The name, with the form and the types.
std::ostream& operator<<(std::ostream& stream, const AttentionCase& test);

// Decode, short and long chunks, a whole prompt, more queries than keys, no queries and no keys.
Geometry mixed(int64_t heads, int64_t kv_heads, int64_t dim, int64_t page_size = 16);
// One query each, on lengths around a page and past it.
Geometry decode(int64_t heads, int64_t kv_heads, int64_t dim, int64_t page_size = 16);
// Sequences of one size, as Form::kBatched needs.
Geometry uniform(int64_t seqs, int64_t queries, int64_t keys, int64_t heads, int64_t kv_heads,
                 int64_t dim);

// A window, a cap that bites and sinks.
Settings all_options(int64_t heads, int64_t window);
// `settings` with a scale for each KV head, if the cache is fp8.
Settings with_scales(Settings settings, const Types& types, int64_t kv_heads);

class AttentionCaseTest : public CaseTest<AttentionCase> {
 protected:
  testing::AssertionResult matches_reference() const;
};

}  // namespace trine::test
