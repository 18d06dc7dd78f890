// The choice of a kernel and a grid for attention's backward pass, which needs no GPU.
#include <gtest/gtest.h>

#include "cuda/attention_backward/plan.h"
#include "harness/values.h"

namespace trine::cuda {
namespace {

constexpr DeviceFacts kHopper{132, Target::kSm90};

// Two sequences of 300 tokens, with 8 heads and 2 KV heads.
AttentionBackwardParams problem(DType dtype, int dim) {
  const auto view = [&](int64_t heads) {
    return Heads{nullptr, dtype, 300 * heads * dim, heads * dim, dim};
  };
  AttentionBackwardParams params;
  AttentionParams& forward = params.forward;
  forward.q = forward.out = params.out_gradient = params.q_gradient = view(8);
  forward.k = forward.v = params.k_gradient = params.v_gradient = view(2);
  forward.seqs = forward.kv_heads = 2;
  forward.queries = forward.max_keys = 300;
  forward.group = 4;
  forward.dim = forward.value_dim = dim;
  return params;
}

TEST(BackwardPlan, HopperTakesAlignedHalvesOfUpTo128Channels) {
  const BackwardPlan plan = plan_attention_backward(problem(DType::kBF16, 128), kHopper);
  EXPECT_TRUE(plan.sm90);
  EXPECT_EQ(plan.queries.tiles(), 2 * 8 * 3);
  EXPECT_EQ(plan.keys.tiles(), 2 * 2 * 3);
  EXPECT_FALSE(plan_attention_backward(problem(DType::kBF16, 136), kHopper).sm90);
  EXPECT_FALSE(plan_attention_backward(problem(DType::kBF16, 128), {108, Target::kSm80}).sm90);
  EXPECT_EQ(plan_attention_backward(problem(DType::kF16, 60), kHopper).type, KeyType::kF32);

  AttentionBackwardParams widened = problem(DType::kF16, 64);
  widened.k_gradient.dtype = DType::kF32;
  EXPECT_FALSE(plan_attention_backward(widened, kHopper).sm90);
  EXPECT_EQ(plan_attention_backward(widened, kHopper).type, KeyType::kF16);
}

TEST(BackwardPlan, RefusesMoreTilesThanAGridHolds) {
  AttentionBackwardParams params = problem(DType::kF32, 1);
  params.forward.seqs = 1 << 27;
  params.forward.queries = 1;
  EXPECT_TRUE(test::throws([&] { plan_attention_backward(params, kHopper); }, {"at most 2^29"}));
}

}  // namespace
}  // namespace trine::cuda
