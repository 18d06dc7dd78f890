// The host side of the CUDA back end, which needs no GPU.
#include <gtest/gtest.h>
#include <set>

#include "cuda/attention/plan.h"
#include "cuda/ternary/layout.h"
#include "cuda/ternary/plan.h"
#include "harness/values.h"

namespace trine::cuda {
namespace {

constexpr DeviceFacts kFacts{.multiprocessors = 132, .target = Target::kSm80};

AttentionParams decode_params(int seqs, int max_keys, int group = 4, int dim = 128) {
  AttentionParams params;
  params.q = params.out = heads_of(Tensor(nullptr, DType::kBF16, {seqs, 2 * group, dim}));
  params.k = params.v = heads_of(Tensor(nullptr, DType::kBF16, {1000, 16, 2, dim}));
  params.seqs = seqs;
  params.queries = 1;
  params.kv_heads = 2;
  params.group = group;
  params.dim = dim;
  params.page_size = 16;
  params.max_keys = max_keys;
  params.paged = true;
  return params;
}

// A plan only asks whether there are offsets.
AttentionParams ragged(AttentionParams params, int queries) {
  static constexpr int32_t kOffset = 0;
  params.q_starts.data = &kOffset;
  params.queries = queries;
  return params;
}

AttentionKernel first_kernel(const AttentionParams& params, const DeviceFacts& facts = kFacts) {
  return plan_attention(params, facts)[0].kernel;
}

TEST(AttentionPlan, FewRowsTakeTheNarrowKernel) {
  EXPECT_EQ(first_kernel(decode_params(8, 1024, 16)), AttentionKernel::kNarrow);
  EXPECT_EQ(first_kernel(decode_params(8, 1024, 17)), AttentionKernel::kWide);
  EXPECT_EQ(plan_attention(decode_params(8, 1024), kFacts)[1].units, 0);
}

TEST(AttentionPlan, TheGeneralKernelTakesWhatTensorCoresCannot) {
  const std::function<void(AttentionParams&)> changes[] = {
      [](AttentionParams& params) { params.q.dtype = DType::kF32; },
      [](AttentionParams& params) {
        params.q.dtype = params.k.dtype = params.v.dtype = DType::kF32;
      },
      [](AttentionParams& params) { params.dim = 100; },
      [](AttentionParams& params) { params.scale = -1; },
      [](AttentionParams& params) { params.k.step = 16; },
      [](AttentionParams& params) { params.v.token_stride += 1; },
      [](AttentionParams& params) { params.q.data = reinterpret_cast<void*>(2); },
  };
  for (const auto& change : changes) {
    AttentionParams params = decode_params(8, 1024);
    change(params);
    EXPECT_EQ(first_kernel(params), AttentionKernel::kGeneral) << "change " << &change - changes;
  }
  EXPECT_EQ(first_kernel(decode_params(8, 1024), {132, Target::kGeneral}),
            AttentionKernel::kGeneral);
}

TEST(AttentionPlan, KeysAreSplitOnlyWhenLongAndFew) {
  EXPECT_GT(plan_attention(decode_params(1, 32768), kFacts)[0].splits, 16);
  EXPECT_EQ(plan_attention(decode_params(1, kMinSplitKeys), kFacts)[0].splits, 1);
  EXPECT_EQ(plan_attention(decode_params(1024, 32768), kFacts)[0].splits, 1);
}

TEST(AttentionPlan, OffsetsAddALongPass) {
  const auto [first, second] = plan_attention(ragged(decode_params(8, 4096), 500), kFacts);
  EXPECT_EQ(first.kernel, AttentionKernel::kNarrow);
  EXPECT_FALSE(first.is_long);
  EXPECT_EQ(second.kernel, AttentionKernel::kWide);
  EXPECT_TRUE(second.is_long);
  EXPECT_EQ(second.max_short, first.max_short);
  EXPECT_GE(second.tiles * tile_rows(second.kernel, 128), 500 * 4);
}

TEST(AttentionPlan, EveryPlanCoversItsRowsAndFitsItsScratch) {
  test::Random random;
  const auto pick = [&](int high) { return static_cast<int>(random.integer(1, high)); };
  for (int trial = 0; trial < 20000; ++trial) {
    AttentionParams params =
        decode_params(pick(1 << pick(9)), pick(1 << 17), pick(1 << pick(7)), 4 * pick(64));
    params.queries = pick(1 << pick(8));
    if (trial % 2 == 0) params = ragged(params, params.queries);
    for (const AttentionPass& pass : plan_attention(params, {pick(1000), Target::kSm80})) {
      if (pass.units == 0) continue;
      const int rows = tile_rows(pass.kernel, params.dim);
      ASSERT_GE(pass.tiles * rows, (pass.is_long ? params.queries : pass.max_short) * params.group);
      ASSERT_GE(pass.splits, 1);
      if (pass.splits == 1) continue;
      ASSERT_LE(pass.units * pass.tiles, kCounters);
      ASSERT_LE(
          sizeof(float) * pass.units * pass.tiles * pass.splits * rows * partial_floats(params.dim),
          attention_scratch(params.dim));
    }
  }
}

TernaryLinearParams linear_params(int64_t tokens, int64_t rows, int64_t columns,
                                  DType dtype = DType::kBF16) {
  TernaryLinearParams params;
  params.x = rows_of(Tensor(nullptr, dtype, {tokens, columns}));
  params.weight = {.rows = rows,
                   .columns = columns,
                   .padded_rows = round_up(rows, kTritRowMultiple),
                   .padded_columns = round_up(columns, kTritColumnMultiple)};
  return params;
}

TEST(TernaryPlan, TheKernelFollowsTheBatchAndTheTarget) {
  const auto kernel = [](int64_t tokens, int64_t columns, Target target) {
    return plan_ternary_linear(linear_params(tokens, 6912, columns), {132, target}).kernel;
  };
  EXPECT_EQ(kernel(1, 2560, Target::kSm90), TernaryKernel::kStream);
  EXPECT_EQ(kernel(1, 2560, Target::kSm80), TernaryKernel::kStream);
  EXPECT_EQ(kernel(1, 2560, Target::kGeneral), TernaryKernel::kSm80);
  EXPECT_EQ(kernel(1, 100000, Target::kSm90), TernaryKernel::kSm90) << "x outgrows shared memory";
  EXPECT_EQ(kernel(32, 2560, Target::kSm90), TernaryKernel::kSm90);
  EXPECT_EQ(kernel(32, 2560, Target::kSm80), TernaryKernel::kSm80);
}

TEST(TernaryPlan, OnlyAlignedHalvesAreReadInPlace) {
  TernaryLinearParams params = linear_params(64, 64, 128, DType::kF16);
  EXPECT_FALSE(plan_ternary_linear(params, kFacts).prepares);
  EXPECT_TRUE(plan_ternary_linear(linear_params(64, 64, 100), kFacts).prepares);
  EXPECT_TRUE(plan_ternary_linear(linear_params(64, 64, 128, DType::kF32), kFacts).prepares);
  params.int8 = true;
  EXPECT_TRUE(plan_ternary_linear(params, kFacts).prepares);
}

TEST(TernaryPlan, SumsAreStepwiseOnlyWhereTheyMustBe) {
  const auto stepwise = [](const TernaryLinearParams& params) {
    return plan_ternary_linear(params, kFacts).stepwise;
  };
  TernaryLinearParams params = linear_params(1, 64, kMaxExactColumns);
  EXPECT_FALSE(stepwise(params));
  params.weight.groups = 2;
  EXPECT_TRUE(stepwise(params));
  EXPECT_TRUE(stepwise(linear_params(1, 64, kMaxExactColumns + 1)));
  EXPECT_TRUE(stepwise(linear_params(1, 64, 128, DType::kF32)));
}

TEST(TernaryPlan, BlocksJustCoverTheOutputAndEveryTileIsUsed) {
  test::Random random;
  std::set<std::pair<TernaryKernel, int>> used;
  for (int trial = 0; trial < 20000; ++trial) {
    const int64_t tokens = random.integer(1, 1 << random.integer(1, 12));
    const int64_t rows = random.integer(1, 20000);
    const TernaryPlan plan =
        plan_ternary_linear(linear_params(tokens, rows, 2560, test::kFloatTypes[trial % 3]),
                            {132, trial % 2 == 0 ? Target::kSm80 : Target::kSm90});
    if (plan.kernel == TernaryKernel::kStream) {
      ASSERT_EQ(plan.blocks * plan.stream.block_panels + plan.stream.longer_blocks,
                ceil_div(rows, kPanelRows));
      continue;
    }
    const TernaryTile tile =
        (plan.kernel == TernaryKernel::kSm80 ? kSm80Tiles : kSm90Tiles)[plan.tile];
    ASSERT_TRUE(tile.stepwise_too || !plan.stepwise);
    ASSERT_EQ(plan.row_blocks, ceil_div(rows, tile.rows));
    ASSERT_EQ(plan.token_blocks, ceil_div(tokens, tile.tokens));
    used.emplace(plan.kernel, plan.tile);
  }
  EXPECT_EQ(used.size(), std::size(kSm80Tiles) + std::size(kSm90Tiles));
}

TEST(PanelLayout, PutsEachTritWhereItsHeaderSaysAndReadsItBack) {
  constexpr int64_t kColumns = 3 * kChunkColumns;
  test::Random random;
  std::vector<int8_t> trits(kPanelRows * kColumns);
  for (int8_t& trit : trits) trit = static_cast<int8_t>(random.integer(-1, 1));
  std::vector<uint32_t> words(trits.size() / 16, ~0U);
  pack_panel(trits.data(), kColumns, reinterpret_cast<uint8_t*>(words.data()));

  for (int64_t row = 0; row < kPanelRows; ++row) {
    for (int64_t column = 0; column < kColumns; ++column) {
      const int64_t lane = 4 * (row % 8) + column / 2 % 4;
      const uint32_t word = words[(column / kChunkColumns * 32 + lane) * 4 + column / 32 % 4];
      const int64_t bit =
          16 * (column % 2) + 8 * (column / 8 % 2) + 4 * (column / 16 % 2) + 2 * (row / 8);
      ASSERT_EQ(word >> bit & 3U, trits[row * kColumns + column] & 3U) << row << ", " << column;
    }
  }
  std::vector<int8_t> unpacked(trits.size(), 7);
  unpack_panel(reinterpret_cast<const uint8_t*>(words.data()), kColumns, unpacked.data());
  EXPECT_EQ(unpacked, trits);
}

}  // namespace
}  // namespace trine::cuda
