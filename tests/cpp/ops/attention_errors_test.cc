// Bad arguments to the attention ops, which say what is wrong and write nothing.
#include <cmath>

#include "harness/errors.h"
#include "trine/attention.h"

namespace trine::test {
namespace {

constexpr DType kFp8 = DType::kF8E4M3;

class AttentionErrors : public ErrorTest {
 protected:
  // `call` takes the options of an op whose q is [2, 4, 8].
  template <class Options, class Call>
  void expect_options_checked(const Tensor& out, const Call& call) {
    const auto given = [&](const Options& options) { return [=] { call(options); }; };
    for (const int64_t window : {0, -3}) {
      EXPECT_TRUE(throws(given({.causal = true, .window = window}),
                         {"window", "at least 1", concat("got ", window)}));
    }
    EXPECT_TRUE(throws(given({.causal = false, .window = 4}), {"window", "causal must be true"}));
    EXPECT_TRUE(throws(given({.window_size = WindowSize{3, -2}}), {"window", "-1", "(3, -2)"}));
    EXPECT_TRUE(
        throws(given({.causal = true, .window = 4, .window_size = WindowSize{}}), {"not both"}));
    EXPECT_TRUE(throws(given({.alibi_slopes = make({2})}), {"alibi_slopes", "[4]", "[2]"}));
    EXPECT_TRUE(throws(given({.alibi_slopes = make({4}, DType::kF16)}),
                       {"alibi_slopes must be f32"}, kType));
    for (const float softcap : {0.0F, -1.0F, INFINITY, NAN}) {
      EXPECT_TRUE(throws(given({.softcap = softcap}), {"softcap must be positive and finite"}));
    }
    EXPECT_TRUE(throws(given({.sinks = make({2})}), {"sinks", "[heads] = [4]", "[2]"}));
    EXPECT_TRUE(throws(given({.sinks = indices({4})}), {"sinks must be f32", "int32"}, kType));
    EXPECT_TRUE(throws(given({.sinks = elsewhere(make({4}))}), {"sinks must be on"}));
    EXPECT_TRUE(
        throws(given({.sinks = out.select(0, 0).select(1, 0)}), {"out must not overlap sinks"}));
    EXPECT_TRUE(throws(given({.lse = make({4, 2})}), {"lse", "[2, 4]", "[4, 2]"}));
    EXPECT_TRUE(
        throws(given({.lse = make({2, 4}, DType::kF16)}), {"lse must be f32", "f16"}, kType));
    EXPECT_TRUE(throws(given({.lse = read_only(make({2, 4}))}), {"lse must be writable"}));
    EXPECT_TRUE(throws(given({.lse = out.select(2, 0)}), {"lse must not overlap out"}));
  }

  // `call` takes the type of a cache with two KV heads, and its two scales.
  void expect_scales_checked(const std::function<void(DType, CacheScale, CacheScale)>& call) {
    for (const bool keys : {true, false}) {
      const char* name = keys ? "k_scale" : "v_scale";
      const auto given = [&](DType dtype, const CacheScale& scale) {
        return [=] { call(dtype, keys ? scale : 1.0F, keys ? 1.0F : scale); };
      };
      for (const float scale : {0.0F, -1.0F, INFINITY, NAN}) {
        EXPECT_TRUE(throws(given(kFp8, scale), {name, "must be positive and finite"}));
      }
      EXPECT_TRUE(throws(given(kFp8, make({4})), {name, "[] or [kv_heads] = [2]", "[4]"}));
      EXPECT_TRUE(throws(given(kFp8, make({2}, DType::kF16)), {name, "f32", "f16"}, kType));
      EXPECT_TRUE(throws(given(kFp8, elsewhere(make({}))), {name, "must be on"}));
      EXPECT_TRUE(throws(given(DType::kBF16, 2.0F), {name, "only for an fp8 cache", "bf16"}));
    }
  }
};
TRINE_ON_ALL_TARGETS(AttentionErrors);

// Makes a valid call with one thing changed.
template <class Call, class Change>
std::function<void()> with(Call call, const Change& change) {
  change(call);
  return call;
}

TEST_P(AttentionErrors, PagedAttention) {
  struct Call {
    void operator()() const {
      paged_attention(context, q, k, v, table, lengths, out, scratch, options);
    }
    const Context& context;
    Tensor q, k, v, table, lengths, out;
    Scratch scratch{};
    PagedAttentionOptions options{};
  };
  const Call good{context(),       make({2, 4, 8}), make({3, 16, 2, 8}), make({3, 16, 2, 8}),
                  indices({2, 1}), indices({2}),    make({2, 4, 8})};
  const auto changed = [&](Tensor Call::* argument, const Tensor& value) {
    return with(good, [&](Call& call) { call.*argument = value; });
  };
  EXPECT_TRUE(throws(changed(&Call::q, make({2, 32})),
                     {"paged_attention: q", "[tokens, heads, dim]", "[2, 32]"}));
  EXPECT_TRUE(throws(changed(&Call::q, make({3, 4, 8})), {"q_starts", "2 sequences", "got 3"}));
  EXPECT_TRUE(throws(changed(&Call::q, indices({2, 4, 8})), {"q must be f32, f16 or bf16", "int32"},
                     kType));
  EXPECT_TRUE(throws(changed(&Call::k, make({3, 16, 2, 4})),
                     {"k_cache", "[3, 16, 2, 8]", "[3, 16, 2, 4]"}));
  EXPECT_TRUE(throws(changed(&Call::v, make({2, 16, 2, 8})),
                     {"v_cache", "[3, 16, 2, 8]", "[2, 16, 2, 8]"}));
  EXPECT_TRUE(throws(changed(&Call::v, make({3, 16, 2, 8}, DType::kF16)),
                     {"v_cache must be f32", "f16"}, kType));
  EXPECT_TRUE(
      throws(changed(&Call::table, make({2, 1})), {"page_table", "int32 or int64", "f32"}, kType));
  EXPECT_TRUE(throws(changed(&Call::lengths, indices({3})), {"seq_lens", "[2]", "[3]"}));
  EXPECT_TRUE(throws(changed(&Call::lengths, elsewhere(good.lengths)),
                     {"seq_lens must be on", "cpu", "cuda:0"}));
  EXPECT_TRUE(throws(changed(&Call::out, make({2, 4, 9})), {"out", "[2, 4, 8]", "[2, 4, 9]"}));
  EXPECT_TRUE(throws(changed(&Call::out, good.q), {"out must not overlap q"}));
  EXPECT_TRUE(throws(changed(&Call::out, read_only(good.out)), {"out must be writable"}));
  EXPECT_TRUE(throws(with(good, [&](Call& call) { call.options.q_starts = indices({2}); }),
                     {"q_starts", "[3]", "[2]"}));
  EXPECT_TRUE(
      throws(with(good, [](Call& call) { call.options.scale = kInf; }), {"scale must be finite"}));
  const auto with_options = [&](const PagedAttentionOptions& options) {
    return with(good, [&](Call& call) { call.options = options; });
  };
  const Tensor tree = indices({2});
  EXPECT_TRUE(throws(with_options({.tree = indices({3})}), {"tree", "[tokens] = [2]", "[3]"}));
  EXPECT_TRUE(throws(with_options({.tree = make({2})}), {"tree", "int32 or int64"}, kType));
  EXPECT_TRUE(throws(with_options({.causal = false, .tree = tree}), {"tree", "causal must be"}));
  EXPECT_TRUE(throws(with_options({.window = 4, .tree = tree}), {"tree", "with window"}));
  EXPECT_TRUE(throws(with_options({.window_size = WindowSize{4, 0}, .tree = tree}),
                     {"tree", "with window"}));
  EXPECT_TRUE(throws(with_options({.alibi_slopes = make({4}), .tree = tree}),
                     {"tree", "with alibi_slopes"}));
  const size_t needed = paged_attention_scratch(context(), good.q);
  EXPECT_TRUE(throws(with(good, [&](Call& call) { call.scratch = scratch(100); }),
                     {"scratch", concat(needed), "got 100"}));
}

TEST_P(AttentionErrors, Attention) {
  const auto call = [&](const Dims& q, const Dims& k, const Dims& v) {
    return [=, this] { attention(context(), make(q), make(k), make(v), make(q), {}); };
  };
  const Dims keys{2, 5, 1, 8};
  EXPECT_TRUE(
      throws(call({3, 2, 8}, keys, keys), {"attention: q", "[batch, queries, heads, dim]"}));
  EXPECT_TRUE(
      throws(call({1, 3, 2, 8}, keys, keys), {"k must be", "[1, 5, 1, 8]", "[2, 5, 1, 8]"}));
  EXPECT_TRUE(throws(call({2, 3, 2, 8}, keys, {2, 6, 1, 8}), {"v must be", "[2, 6, 1, 8]"}));
  EXPECT_TRUE(throws(call({2, 3, 2, 8}, {2, 5, 0, 8}, {2, 5, 0, 8}), {"KV heads", "2 and 0"}));
  for (const int64_t dim : {0, 577}) {
    const Dims shape{1, 1, 1, dim};
    EXPECT_TRUE(
        throws(call(shape, shape, shape), {"dim", "of q", "1 to 576", concat("got ", dim)}));
  }
  for (const int64_t dim : {0, 513}) {
    EXPECT_TRUE(throws(call({2, 3, 2, 8}, keys, {2, 5, 1, dim}),
                       {"dim", "of v", "1 to 512", concat("got ", dim)}));
  }
  EXPECT_TRUE(throws(call({2, 3, 2, 8}, keys, {2, 5, 1, 4}), {"out must be", "[2, 3, 2, 4]"}));
}

TEST_P(AttentionErrors, CacheWrite) {
  const Tensor rows = make({4, 2, 8});
  const Tensor cache = make({3, 4, 2, 8});
  const auto call = [&](const Tensor& k, const Tensor& v_cache) {
    return [=, this] { cache_write(context(), k, rows, cache, v_cache, indices({4})); };
  };
  const Tensor other = make(cache.shape());
  EXPECT_TRUE(throws(call(make({4, 1, 8}), other), {"cache_write: k", "[4, 2, 8]", "[4, 1, 8]"}));
  EXPECT_TRUE(throws(call(rows, make(cache.shape(), DType::kBF16)), {"v_cache must be f32", "bf16"},
                     kType));
  EXPECT_TRUE(throws(call(rows, cache), {"v_cache must not overlap k_cache"}));
  EXPECT_TRUE(throws(call(cache.select(0, 2), other), {"k_cache must not overlap k"}));
  EXPECT_TRUE(throws(call(rows, read_only(other)), {"v_cache must be writable"}));
}

TEST_P(AttentionErrors, Options) {
  const Tensor q = make({2, 4, 8});
  const Tensor out = make(q.shape());
  const Tensor cache = make({3, 16, 2, 8});
  expect_options_checked<PagedAttentionOptions>(out, [&](const PagedAttentionOptions& options) {
    paged_attention(context(), q, cache, cache, indices({2, 1}), indices({2}), out, {}, options);
  });
  expect_options_checked<AttentionOptions>(out, [&](AttentionOptions options) {
    options.q_starts = options.kv_starts = indices({2});
    attention(context(), q, cache.select(0, 0), cache.select(0, 1), out, {}, options);
  });
}

TEST_P(AttentionErrors, Scales) {
  const Dims pages{3, 16, 2, 8};
  const Dims rows{1, 2, 8};
  expect_scales_checked([&](DType dtype, const CacheScale& k_scale, const CacheScale& v_scale) {
    cache_write(context(), make(rows), make(rows), make(pages, dtype), make(pages, dtype),
                indices({1}), {k_scale, v_scale});
  });
  expect_scales_checked([&](DType dtype, const CacheScale& k_scale, const CacheScale& v_scale) {
    paged_attention(context(), make(rows), make(pages, dtype), make(pages, dtype), indices({1, 1}),
                    indices({1}), make(rows), {}, {.k_scale = k_scale, .v_scale = v_scale});
  });
}

TEST_P(AttentionErrors, OnlyACacheMayBeFp8) {
  const Dims rows{1, 2, 8};
  const Tensor cache = make({1, 16, 2, 8}, kFp8);
  const auto paged = [&](DType q, const Tensor& k, const Tensor& v, DType out) {
    return [=, this] {
      paged_attention(context(), make(rows, q), k, v, indices({1, 1}), indices({1}),
                      make(rows, out), {});
    };
  };
  constexpr DType kF16 = DType::kF16;
  const Tensor bytes = make(cache.shape(), DType::kU8);
  EXPECT_TRUE(throws(paged(kFp8, cache, cache, kF16), {"q must be f32", "got fp8"}, kType));
  EXPECT_TRUE(throws(paged(kF16, cache, cache, kFp8), {"out must be f32", "got fp8"}, kType));
  EXPECT_TRUE(throws(paged(kF16, cache, bytes, kF16), {"v_cache must be fp8", "uint8"}, kType));
  EXPECT_TRUE(throws(paged(kF16, bytes, bytes, kF16), {"k_cache", "or fp8", "uint8"}, kType));
  EXPECT_TRUE(throws(
      [&] { attention(context(), make({1, 1, 2, 8}), cache, cache, make({1, 1, 2, 8}), {}); },
      {"attention: k must be f32", "got fp8"}, kType));
  const Tensor source = make(rows, kFp8);
  EXPECT_TRUE(throws(
      [&] {
        cache_write(context(), source, source, cache, make(cache.shape(), kFp8), indices({1}));
      },
      {"cache_write: k must be f32", "got fp8"}, kType));
}

TEST_P(AttentionErrors, PackedBatch) {
  using Offsets = std::optional<Tensor>;
  const auto call = [&](const Dims& q, const Dims& k, const Offsets& q_starts,
                        const Offsets& kv_starts) {
    return [=, this] {
      attention(context(), make(q), make(k), make(k), make(q), {},
                {.q_starts = q_starts, .kv_starts = kv_starts});
    };
  };
  const Dims q{5, 2, 8};
  const Dims k{7, 1, 8};
  const Tensor starts = indices({3});
  EXPECT_TRUE(throws(call(q, k, starts, {}), {"attention", "both", "only q_starts"}));
  EXPECT_TRUE(throws(call(q, k, {}, starts), {"both", "only kv_starts"}));
  EXPECT_TRUE(throws(call(q, k, starts, indices({4})), {"kv_starts", "[3]", "[4]"}));
  EXPECT_TRUE(throws(call(q, k, indices({0}), indices({0})), {"q_starts", "[seqs + 1]", "[0]"}));
  EXPECT_TRUE(throws(call(q, k, starts, make({3})), {"kv_starts", "int32 or int64"}, kType));
  EXPECT_TRUE(throws(call({1, 5, 2, 8}, k, starts, starts), {"q must be packed", "[1, 5, 2, 8]"}));
  EXPECT_TRUE(throws(call(q, {1, 7, 1, 8}, starts, starts), {"k must be packed", "[1, 7, 1, 8]"}));
  EXPECT_TRUE(throws(call(q, {7, 1, 4}, starts, starts), {"k must be", "[7, 1, 8]", "[7, 1, 4]"}));
}

TEST_P(AttentionErrors, Merge) {
  struct Call {
    void operator()() const { merge_attention(context, outs, lses, out, lse); }
    const Context& context;
    std::vector<Tensor> outs, lses;
    Tensor out, lse;
  };
  const Call good{
      context(), {make({3, 8}), make({3, 8})}, {make({3}), make({3})}, make({3, 8}), make({3})};
  for (const size_t parts : {0, 33}) {
    const Call call{context(), std::vector(parts, good.outs[0]), std::vector(parts, good.lses[0]),
                    good.out, good.lse};
    EXPECT_TRUE(throws(call, {"merge_attention: outs", "1 to 32", concat("got ", parts)}));
  }
  const auto changed = [&](const std::function<void(Call&)>& change) { return with(good, change); };
  EXPECT_TRUE(
      throws(changed([](Call& call) { call.lses.pop_back(); }), {"lses", "2 outs", "got 1"}));
  for (const Dims& shape : {Dims{}, Dims{1, 1, 1, 3, 8}}) {
    EXPECT_TRUE(throws(changed([&](Call& call) { call.outs[0] = make(shape); }),
                       {"outs[0]", "at most four axes"}));
  }
  EXPECT_TRUE(throws(changed([&](Call& call) { call.outs[1] = make({3, 4}); }),
                     {"outs[1]", "[3, 8]", "[3, 4]"}));
  EXPECT_TRUE(
      throws(changed([&](Call& call) { call.lses[1] = make({8}); }), {"lses[1]", "[3]", "[8]"}));
  EXPECT_TRUE(throws(changed([&](Call& call) { call.lses[1] = make({3}, DType::kF16); }),
                     {"lses[1] must be f32", "f16"}, kType));
  EXPECT_TRUE(throws(changed([&](Call& call) { call.out = make({8, 3}); }),
                     {"out must be", "[3, 8]", "[8, 3]"}));
  EXPECT_TRUE(throws(changed([&](Call& call) { call.lse = make({3, 1}); }),
                     {"lse must be", "[3]", "[3, 1]"}));
  EXPECT_TRUE(throws(changed([](Call& call) { call.out = call.outs[1]; }),
                     {"out must not overlap outs[1]"}));
  EXPECT_TRUE(throws(changed([](Call& call) { call.lse = call.lses[0]; }),
                     {"lse must not overlap lses[0]"}));
}

}  // namespace
}  // namespace trine::test
