// Bad arguments: the message names the op, the argument, what was expected and what came, and
// nothing is written.
#include <deque>

#include "harness/ternary.h"
#include "ops/decoder_ops.h"
#include "trine/attention.h"

namespace trine::test {
namespace {

constexpr auto kType = Error::Kind::kType;

Tensor read_only(const Tensor& view) {
  return {static_cast<const void*>(view.data()), view.dtype(), view.shape(), view.device()};
}

class Errors : public TargetTest {
 protected:
  void TearDown() override {
    for (const TestTensor& tensor : tensors_) {
      const Values values = tensor.read();
      const DType dtype = tensor.view().dtype();
      const double poison = dtype == DType::kU8 ? 255 : dtype == DType::kI32 ? -1 : kNan;
      EXPECT_TRUE(identical(values, Values::filled(values.shape, poison))) << "a failed op wrote";
    }
    TargetTest::TearDown();
  }

  Tensor make(const Dims& shape, DType dtype = DType::kF32) {
    return tensors_.emplace_back(context(), dtype, shape).view();
  }
  Tensor indices(const Dims& shape) { return make(shape, DType::kI32); }
  Scratch scratch(size_t bytes) {
    return {static_cast<std::byte*>(make({static_cast<int64_t>(bytes)}, DType::kU8).data()), bytes};
  }

  // The same view, said to be on another device.
  Tensor elsewhere(const Tensor& view) const {
    return {view.data(), view.dtype(), view.shape(), on_gpu() ? Device::cpu() : Device::cuda()};
  }

 private:
  std::deque<TestTensor> tensors_;
};
TRINE_ON_ALL_TARGETS(Errors);

// Makes a valid call with one thing changed.
template <class Call, class Change>
std::function<void()> with(Call call, Change change) {
  change(call);
  return call;
}

TEST_P(Errors, PagedAttention) {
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
  const size_t needed = attention_scratch(context(), good.q);
  EXPECT_TRUE(throws(with(good, [&](Call& call) { call.scratch = scratch(100); }),
                     {"scratch", concat(needed), "got 100"}));
}

TEST_P(Errors, Attention) {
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
  for (const int64_t dim : {0, 257}) {
    const Dims shape{1, 1, 1, dim};
    EXPECT_TRUE(throws(call(shape, shape, shape), {"dim", "1 to 256", concat("got ", dim)}));
  }
}

TEST_P(Errors, CacheWrite) {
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

TEST_P(Errors, TernaryLinear) {
  const TernaryWeight weight = make_weight(context(), Values::filled({6, 8}, 1));
  const Tensor x = make({2, 8});
  const Tensor out = make({2, 6});
  const size_t needed = ternary_linear_scratch(context(), x, weight);
  const Scratch enough = scratch(needed);
  const auto call = [&](const Tensor& input, const Tensor& output, Scratch memory,
                        const TernaryLinearOptions& options = {}) {
    return [=, this] { ternary_linear(context(), input, weight, output, memory, options); };
  };
  const Device device = context().device();
  EXPECT_TRUE(throws(call(make({2, 9}), out, enough), {"ternary_linear: x", "K = 8", "[2, 9]"}));
  EXPECT_TRUE(throws(call(make({}), out, enough), {"x must be [..., K]", "[]"}));
  EXPECT_TRUE(throws(call(elsewhere(x), out, enough), {"x must be on", "cpu", "cuda:0"}));
  EXPECT_TRUE(throws(call(Tensor(nullptr, DType::kF32, {2, 8}, device), out, enough),
                     {"x", "null pointer"}));
  EXPECT_TRUE(throws(
      call(Tensor(static_cast<std::byte*>(x.data()) + 2, DType::kF32, {2, 8}, device), out, enough),
      {"x must start at a multiple of its element size"}));
  EXPECT_TRUE(throws(call(x, make({6, 2}), enough), {"out", "[2, 6]", "[6, 2]"}));
  EXPECT_TRUE(throws(call(x, indices({2, 6}), enough), {"out must be f32, f16 or bf16"}, kType));
  EXPECT_TRUE(throws(call(x, x.slice(1, 0, 6), enough), {"out must not overlap x"}));
  EXPECT_TRUE(throws(call(x, Tensor(out.data(), DType::kF32, {2, 6}, {5, 1}, device), enough),
                     {"out must not overlap itself", "[5, 1]"}));
  EXPECT_TRUE(throws(call(x, out, enough, {.bias = make({8})}), {"bias", "[6]", "[8]"}));
  EXPECT_TRUE(
      throws(call(x, out, enough, {.bias = out.select(0, 1)}), {"out must not overlap bias"}));
  EXPECT_TRUE(throws(call(x, out, enough.first(needed - 1)),
                     {"scratch", concat(needed, " bytes"), concat("got ", needed - 1)}));
  EXPECT_TRUE(throws(call(x, Tensor(enough.data(), DType::kF32, {2, 6}, device), enough),
                     {"scratch must not overlap out"}));
  if (on_gpu()) {
    const TernaryWeight on_cpu = weight.to(Context());
    EXPECT_TRUE(throws([&] { ternary_linear(context(), x, on_cpu, out, enough); },
                       {"the weight must be on cuda:0", "got cpu"}));
  }
}

TEST_P(Errors, DecoderOps) {
  const Tensor x = make({2, 8});
  const Tensor out = make({2, 8});
  EXPECT_TRUE(
      throws([&] { embedding(context(), x, indices({3}), out); }, {"embedding: out", "[3, 8]"}));
  EXPECT_TRUE(throws([&] { rms_norm(context(), x, make({7}), 0, out); },
                     {"rms_norm: weight", "[8]", "[7]"}));
  EXPECT_TRUE(
      throws([&] { accumulate(context(), make({1, 8}), out); }, {"accumulate: addend", "[1, 8]"}));
  EXPECT_TRUE(throws([&] { gated_activation(context(), Gate::kSilu, x, make({2, 7}), out); },
                     {"gated_activation: up", "[2, 7]"}));
  EXPECT_TRUE(throws([&] { rope_angles(context(), indices({2}), make({8}), out); },
                     {"rope_angles: out", "[2, 16]"}));
  EXPECT_TRUE(
      throws([&] { rope(context(), make({2, 7}), make({2, 1, 7})); }, {"rope", "even", "got 7"}));
  EXPECT_TRUE(throws([&] { dense_linear(context(), x, make({8, 8}).permute({1, 0}), out, {}); },
                     {"dense_linear", "contiguous", "[1, 8]"}));
  EXPECT_TRUE(throws([&] { sample(context(), make({2, 0}), make({2, 4}), indices({2}), {}); },
                     {"sample", "vocabulary"}));
}

}  // namespace
}  // namespace trine::test
