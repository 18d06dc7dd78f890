// Which stages of a decode step the CUDA back end fuses, and how it lays out shared memory for
// them. These tests need no GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "cuda/step/plan.h"
#include "harness/values.h"

namespace trine::cuda {
namespace {

constexpr DeviceFacts kHopper{.multiprocessors = 132, .target = Target::kSm90};

struct Model {
  int bits = 2;
  bool int8 = true;
  int hidden = 2560, inner = 6912;
  int kv_heads = 5, group = 4, dim = 128;
  int max_keys = 256;
};

// The plans compare addresses, and never follow them.
void* buffer(int index) {
  alignas(256) static std::array<std::array<std::byte, 256>, 6> memory;
  return memory.at(index).data();
}

PackedLinearParams linear(const Model& model, const Tensor& x, const Tensor& out,
                          FusionParams fusion = {}) {
  const int64_t columns =
      model.bits == kDenseBits ? x.size(1) : round_up(x.size(1), int64_t{kChunkColumns});
  fusion.dtype = DType::kBF16;
  return {.x = rows_of(x),
          .out = rows_of(out),
          .weight = {.rows = out.size(1),
                     .columns = x.size(1),
                     .padded_columns = columns,
                     .group_columns = columns,
                     .bits = model.bits},
          .bias = {},
          .int8 = model.int8,
          .fused = true,
          .fusion = fusion};
}

// Two layers, between stages that are no part of a layer.
std::vector<Stage> step_of(const Model& model, int tokens) {
  const int64_t heads = int64_t{model.kv_heads} * model.group;
  const Tensor hidden(buffer(0), DType::kF32, {tokens, model.hidden});
  const Tensor qkv(buffer(1), DType::kBF16,
                   {tokens, (heads + int64_t{2} * model.kv_heads) * model.dim});
  const Tensor attended(buffer(2), DType::kBF16, {tokens, heads * model.dim});
  const Tensor both(buffer(1), DType::kBF16, {tokens, int64_t{2} * model.inner});
  const Tensor cache(buffer(3), DType::kBF16, {1000, model.kv_heads, 16, model.dim});
  AttentionParams attention;
  attention.q = heads_of(Tensor(qkv.data(), DType::kBF16, {tokens, heads, model.dim}));
  attention.out = heads_of(Tensor(attended.data(), DType::kBF16, {tokens, heads, model.dim}));
  attention.k = attention.v = heads_of(cache.permute({0, 2, 1, 3}));
  attention.seqs = tokens;
  attention.queries = 1;
  attention.kv_heads = model.kv_heads;
  attention.group = model.group;
  attention.dim = attention.value_dim = model.dim;
  attention.pages = 1000;
  attention.page_size = 16;
  attention.max_keys = model.max_keys;
  attention.paged = attention.settled_indices = true;
  RopeParams rope;
  rope.q = attention.q;
  rope.cache.k_cache = rope.cache.v_cache = attention.k;
  rope.cache.tokens = tokens;

  std::vector<Stage> stages{{EmbeddingParams{}}};
  for (int layer = 0; layer < 2; ++layer) {
    stages.insert(stages.end(),
                  {{linear(model, hidden, qkv)},
                   {rope},
                   {attention},
                   {linear(model, attended, hidden, {.norm = {}, .accumulate = true})},
                   {linear(model, hidden, both)},
                   {linear(model, both.slice(1, 0, model.inner), hidden,
                           {.norm = {}, .gated = true, .accumulate = true})}});
  }
  stages.push_back({SampleParams{}});
  return stages;
}

TEST(PersistentPlans, TakeWholeLayersOfUpToEightTokensOnHopper) {
  for (int tokens = 1; tokens <= 8; ++tokens) {
    const PersistentPlan plan =
        plan_persistent(step_of({}, tokens), kHopper).value_or(PersistentPlan{});
    EXPECT_EQ(plan.first_stage, 1U);
    EXPECT_EQ(plan.layers.size(), 2U);
    EXPECT_TRUE(plan.preloads) << tokens;
  }
  EXPECT_FALSE(plan_persistent(step_of({}, 9), kHopper));
  EXPECT_FALSE(plan_persistent(step_of({}, 1), {108, Target::kSm80}));
  EXPECT_FALSE(plan_persistent(step_of({.dim = 96}, 1), kHopper));
  EXPECT_FALSE(plan_persistent(step_of({}, 1), {16, Target::kSm90}))
      << "a block would have too many rows";
}

TEST(PersistentPlans, KeepWhatIsInUseApartInSharedMemory) {
  test::Random random;
  const auto draw = [&](int low, int high) { return static_cast<int>(random.integer(low, high)); };
  int planned = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const int bits = 2 << draw(0, 3);
    const Model model{bits,
                      bits == 2 && draw(0, 3) > 0,
                      64 * draw(1, 100),
                      64 * draw(1, 300),
                      draw(1, 8),
                      draw(2, 8),
                      64 << draw(0, 1),
                      16 << draw(0, 12)};
    const DeviceFacts facts{draw(14, 144), Target::kSm90};
    const int tokens = draw(1, 8);
    const std::optional<PersistentPlan> plan = plan_persistent(step_of(model, tokens), facts);
    if (!plan) continue;
    ++planned;
    ASSERT_LE(plan->shared_bytes + kPersistentStaticBytes, kSm90SharedBytes);
    const auto& linears = plan->layers.front().linears;
    for (size_t index = 0; index < linears.size(); ++index) {
      const StreamLayout& layout = linears[index].plan.stream;
      ASSERT_GE(layout.block_panels * facts.multiprocessors, layout.panels);
      ASSERT_LE(StreamLayout::kStatisticsBytes + round_up(tokens, 2) * layout.column_bytes,
                plan->rings_at);
      const auto rings = [](const StreamLayout& of) {
        return std::pair(of.rings_at, of.rings_at + StreamLayout::kWarps * of.ring_bytes);
      };
      std::vector spans{
          rings(layout),
          std::pair(layout.activations_at, layout.activations_at + tokens * layout.token_bytes)};
      if (plan->preloads) spans.push_back(rings(linears[(index + 1) % linears.size()].plan.stream));
      std::ranges::sort(spans);
      int end = plan->rings_at;
      for (const auto& [first, last] : spans) ASSERT_LE(std::exchange(end, last), first);
      ASSERT_LE(end, plan->shared_bytes);
    }
  }
  EXPECT_GT(planned, 500);
}

TEST(MovedGates, NeedTheGemvAndHalvesOfWholePanels) {
  const auto moves = [](const Model& model, int tokens) {
    const std::vector<Stage> stages = step_of(model, tokens);
    const auto pair = move_gate(std::span(stages).subspan(5), kHopper);
    return pair && (*pair)[0].plan.stream.gated == 1 && !(*pair)[1].params.fusion.gated;
  };
  EXPECT_TRUE(moves({}, 1));
  EXPECT_FALSE(moves({}, 64));
  EXPECT_FALSE(moves({.inner = 6920}, 1));
}

TEST(FixedOrders, GiveFloatLayersOneDivisionOfKAtEveryBatchSize) {
  for (const SumOrder order : {SumOrder::kDecode, SumOrder::kPrefill}) {
    const auto division = [&](int tokens) {
      PackedLinearParams params =
          std::get<PackedLinearParams>(step_of({.bits = 4, .int8 = false}, tokens)[6].params);
      params.order = order;
      const LinearPlan plan = plan_packed_linear(params, kHopper);
      return std::tuple(plan.kernel, plan.tile, plan.splits, plan.stream.block_panels,
                        plan.stream.warp_chunks);
    };
    for (const int tokens : {2, 8, 9, 64, 500, 4096})
      EXPECT_EQ(division(tokens), division(1)) << tokens;
  }
}

}  // namespace
}  // namespace trine::cuda
