// Tests of the CUDA back end's host code: its choice of kernels and its weight layout. They need no
// GPU.
#include <gtest/gtest.h>
#include <set>

#include "cuda/attention/plan.h"
#include "cuda/expr/plan.h"
#include "cuda/linear/layout.h"
#include "cuda/linear/plan.h"
#include "harness/values.h"
#include "runtime/kernels.h"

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
  params.dim = params.value_dim = dim;
  params.pages = 1000;
  params.page_size = 16;
  params.max_keys = max_keys;
  params.paged = true;
  return params;
}

// Makes a variable-length batch. A plan never reads q_starts, so any pointer will do.
AttentionParams ragged(AttentionParams params, int queries) {
  static constexpr int32_t kOffset = 0;
  params.q_starts.data = &kOffset;
  params.queries = queries;
  return params;
}

AttentionParams prefill_params(int group = 4, int dim = 128) {
  return ragged(decode_params(8, 4096, group, dim), 8);
}

using Change = std::function<void(AttentionParams&)>;

TEST(AttentionPlan, OneQueryIsDecodedWhateverItsGroup) {
  for (const int group : {1, 16, 17, 130}) {
    const AttentionPlan plan = plan_attention(decode_params(8, 1024, group), kFacts);
    EXPECT_GT(plan.decode.teams, 0);
    EXPECT_EQ(plan.decode.row_tiles, ceil_div(group, kDecodeRows));
    EXPECT_EQ(plan.prefill.blocks, 0);
  }
}

TEST(AttentionPlan, SeveralQueriesAreSplitOnlyInASmallBatch) {
  const auto is_split = [](int seqs, int queries, bool invariant) {
    AttentionParams params = decode_params(seqs, 32768);
    params.queries = queries;
    params.batch_invariant = invariant;
    return plan_attention(params, kFacts).decode.teams > 0;
  };
  EXPECT_TRUE(is_split(512, 4, true));
  EXPECT_TRUE(is_split(1, 8, false));
  EXPECT_FALSE(is_split(1, 8, true));
  EXPECT_FALSE(is_split(512, 8, false));
  EXPECT_FALSE(is_split(1, 512, false));
}

TEST(AttentionPlan, F32TakesWhatNarrowerKeysCannot) {
  const Change changes[] = {
      [](AttentionParams& params) { params.q.dtype = DType::kF32; },
      [](AttentionParams& params) { params.dim = 100; },
      [](AttentionParams& params) { params.scale = -1; },
      [](AttentionParams& params) { params.k.step = 16; },
      [](AttentionParams& params) { params.v.token_stride += 1; },
      [](AttentionParams& params) { params.q.data = reinterpret_cast<void*>(2); },
  };
  for (const Change& change : changes) {
    AttentionParams params = decode_params(8, 1024);
    change(params);
    const AttentionPlan plan = plan_attention(params, kFacts);
    EXPECT_EQ(plan.key_type, KeyType::kF32) << "change " << &change - changes;
    EXPECT_FALSE(plan.vector_keys) << "change " << &change - changes;
  }
  AttentionParams params = decode_params(8, 1024);
  EXPECT_EQ(plan_attention(params, kFacts).key_type, KeyType::kBF16);
  EXPECT_EQ(plan_attention(params, {132, Target::kGeneral}).key_type, KeyType::kF32);
  params.k.dtype = params.v.dtype = DType::kF8E4M3;
  EXPECT_EQ(plan_attention(params, kFacts).key_type, KeyType::kFp8);
}

TEST(AttentionPlan, HopperPrefillNeedsViewsThatItsCopiesFollow) {
  constexpr DeviceFacts kHopper{.multiprocessors = 132, .target = Target::kSm90};
  EXPECT_TRUE(plan_attention(prefill_params(), kHopper).prefill.sm90);
  EXPECT_FALSE(plan_attention(prefill_params(), kFacts).prefill.sm90);
  const Change changes[] = {
      [](AttentionParams& params) { params.out.dtype = DType::kF32; },
      [](AttentionParams& params) { params.k.token_stride *= -1; },
      [](AttentionParams& params) { params.v.head_stride = 0; },
      [](AttentionParams& params) { params.k.outer_stride = int64_t{1} << 40; },
      [](AttentionParams& params) { params.pages = 0; },
      [](AttentionParams& params) { params.group = 130; },
  };
  for (const Change& change : changes) {
    AttentionParams params = prefill_params();
    change(params);
    EXPECT_FALSE(plan_attention(params, kHopper).prefill.sm90) << "change " << &change - changes;
  }
  for (const auto& [page_size, box] : {std::pair{4, 0}, {16, 16}, {24, 8}, {256, 64}}) {
    AttentionParams params = prefill_params();
    params.page_size = page_size;
    EXPECT_EQ(plan_attention(params, kHopper).prefill.box_keys, box);
  }
}

TEST(AttentionPlan, EveryPlanCoversItsRowsAndFitsItsScratch) {
  test::Random random;
  const auto pick = [&](int high) { return static_cast<int>(random.integer(1, high)); };
  for (int trial = 0; trial < 20000; ++trial) {
    AttentionParams params =
        decode_params(pick(1 << pick(9)), pick(1 << 17), pick(1 << pick(7)), 4 * pick(128));
    params.queries = pick(1 << pick(8));
    params.kv_heads = pick(1 << pick(9));
    params.batch_invariant = trial % 3 == 0;
    if (trial % 2 == 0) params = ragged(params, params.queries);
    const DeviceFacts facts{pick(3000), trial % 5 < 2 ? Target::kSm80 : Target::kSm90};
    const auto& [key_type, vector_keys, v_within_k, max_short, decode, prefill] =
        plan_attention(params, facts);
    if (params.queries > max_short || trial % 2 == 0) {
      ASSERT_GT(prefill.blocks, 0);
      ASSERT_GT(prefill.section_units, 0);
      ASSERT_GE(prefill.unit_tiles * prefill.tile_rows, params.queries * params.group);
    }
    if (params.queries <= max_short || trial % 2 == 0) {
      ASSERT_GT(decode.teams, 0);
      ASSERT_GE(decode.row_tiles * kDecodeRows, std::min(max_short, params.queries) * params.group);
      ASSERT_TRUE(decode.teams == 1 || decode.team_blocks == params.kv_heads * decode.row_tiles);
      const int blocks = decode.teams * decode.team_blocks;
      ASSERT_LE(blocks, kCounters);
      ASSERT_LE(sizeof(float) * blocks * partial_slots(params.batch_invariant) * kDecodeRows *
                    partial_floats(params.dim),
                attention_scratch(params.dim, params.batch_invariant, facts));
    }
  }
}

TEST(AttentionPlan, TilesAreCountedInThirtyBits) {
  const auto plan = [](int seqs, int kv_heads) {
    AttentionParams params = ragged(decode_params(seqs, 16, 1), 1);
    params.kv_heads = kv_heads;
    return plan_attention(params, kFacts).prefill;
  };
  const PrefillPlan largest = plan((1 << 30) - 1, 1);
  EXPECT_EQ(largest.blocks, 1 << 30);
  EXPECT_EQ(largest.section_units, 1);
  EXPECT_TRUE(test::throws([&] { plan(1 << 30, 1); }, {"2^30 tiles", "got 1073741825"}));
  EXPECT_TRUE(test::throws([&] { plan(1, 1 << 30); }, {"2^30 tiles", "got 2147483648"}));
}

// A broadcast input can have this many rows without needing the memory to hold them.
TEST(FusedPlan, NoGridIsLargerThanCudaLaunches) {
  const auto row_sums = [](int64_t rows) {
    FusedKernel kernel;
    kernel.kept = {rows};
    kernel.reduced = {4096};
    kernel.code = {{.op = Op::kLoad}, {.op = Op::kSum, .per_row = true, .phase = 1}};
    kernel.operands = {{.aligned = true, .kept_strides = {0}, .reduced_strides = {1}}};
    return plan_fused(kernel, kFacts).grid;
  };
  const FusedGrid largest = row_sums(INT32_MAX);
  EXPECT_EQ(largest.row_blocks * largest.splits, INT32_MAX);
  EXPECT_TRUE(test::throws([&] { row_sums((int64_t{1} << 32) + 1); },
                           {"at most 2147483647 rows", "got 4294967297"}));
}

PackedLinearParams linear_params(int64_t tokens, int64_t rows, int64_t columns,
                                 DType dtype = DType::kBF16) {
  PackedLinearParams params;
  params.x = rows_of(Tensor(nullptr, dtype, {tokens, columns}));
  params.weight = {.rows = rows,
                   .columns = columns,
                   .padded_rows = round_up(rows, kPackedRowMultiple),
                   .padded_columns = round_up(columns, kPackedColumnMultiple),
                   .group_columns = round_up(columns, kPackedColumnMultiple)};
  return params;
}

TEST(LinearPlan, TheKernelFollowsTheBatchAndTheTarget) {
  const auto kernel = [](int64_t tokens, int64_t columns, Target target) {
    return plan_packed_linear(linear_params(tokens, 6912, columns), {132, target}).kernel;
  };
  EXPECT_EQ(kernel(1, 2560, Target::kSm90), LinearKernel::kStream);
  EXPECT_EQ(kernel(1, 2560, Target::kSm80), LinearKernel::kStream);
  EXPECT_EQ(kernel(1, 2560, Target::kGeneral), LinearKernel::kSm80);
  EXPECT_EQ(kernel(2, 28672, Target::kSm90), LinearKernel::kStream);
  EXPECT_EQ(kernel(1, 100000, Target::kSm90), LinearKernel::kSm90) << "x outgrows shared memory";
  EXPECT_EQ(kernel(32, 2560, Target::kSm90), LinearKernel::kSm90);
  EXPECT_EQ(kernel(32, 2560, Target::kSm80), LinearKernel::kSm80);
}

TEST(LinearPlan, OnlyAlignedHalvesAreReadInPlace) {
  PackedLinearParams params = linear_params(64, 64, 128, DType::kF16);
  EXPECT_FALSE(plan_packed_linear(params, kFacts).prepares);
  EXPECT_TRUE(plan_packed_linear(linear_params(64, 64, 100), kFacts).prepares);
  EXPECT_TRUE(plan_packed_linear(linear_params(64, 64, 128, DType::kF32), kFacts).prepares);
  params.int8 = true;
  EXPECT_TRUE(plan_packed_linear(params, kFacts).prepares);
}

TEST(LinearPlan, SumsAreStepwiseOnlyWhereTheyMustBe) {
  const auto stepwise = [](const PackedLinearParams& params) {
    return plan_packed_linear(params, kFacts).arithmetic.scaling == Scaling::kStepwise;
  };
  PackedLinearParams params = linear_params(1, 64, WeightPanels().most_exact_columns());
  EXPECT_FALSE(stepwise(params));
  params.weight.groups = 2;
  EXPECT_TRUE(stepwise(params));
  EXPECT_TRUE(stepwise(linear_params(1, 64, WeightPanels().most_exact_columns() + 1)));
  EXPECT_TRUE(stepwise(linear_params(1, 64, 128, DType::kF32)));
}

TEST(LinearPlan, TheStreamKernelFitsTheSmallestSharedMemoryOfItsTarget) {
  test::Random random;
  for (int trial = 0; trial < 20000; ++trial) {
    PackedLinearParams params =
        linear_params(random.integer(1, 4), random.integer(1, 200000),
                      random.integer(1, 1 << random.integer(7, 16)), test::kFloatTypes[trial % 3]);
    params.int8 = random.integer(0, 1) == 0;
    params.fusion.accumulate = random.integer(0, 1) == 0;
    params.weight.groups = random.integer(1, 2);
    params.weight.bits = 2 << random.integer(0, 2);
    const auto multiprocessors = static_cast<int>(random.integer(1, 200));
    for (const auto& [target, limit] : {std::pair{Target::kSm80, 99}, {Target::kSm90, 227}}) {
      ASSERT_LT(plan_packed_linear(params, {multiprocessors, target}).stream.shared_bytes,
                limit << 10);
    }
  }
}

TEST(LinearPlan, BlocksJustCoverTheOutputAndEveryTileIsUsed) {
  test::Random random;
  std::set<std::pair<LinearKernel, int>> used;
  for (int trial = 0; trial < 20000; ++trial) {
    const int64_t tokens = random.integer(1, 1 << random.integer(1, 12));
    const int64_t rows = random.integer(1, 20000);
    const LinearPlan plan =
        plan_packed_linear(linear_params(tokens, rows, 2560, test::kFloatTypes[trial % 3]),
                           {132, trial % 2 == 0 ? Target::kSm80 : Target::kSm90});
    if (plan.kernel == LinearKernel::kStream) {
      ASSERT_EQ(plan.blocks * plan.stream.block_panels + plan.stream.longer_blocks,
                ceil_div(rows, kPanelRows));
      continue;
    }
    const LinearTile tile =
        (plan.kernel == LinearKernel::kSm80 ? kSm80Tiles : kSm90Tiles)[plan.tile];
    ASSERT_TRUE(has_kernel(plan.kernel, tile, plan.arithmetic));
    ASSERT_EQ(plan.row_blocks, ceil_div(rows, tile.rows));
    ASSERT_EQ(plan.token_blocks, ceil_div(tokens, tile.tokens));
    used.emplace(plan.kernel, plan.tile);
  }
  EXPECT_EQ(used.size(), std::size(kSm80Tiles) + std::size(kSm90Tiles));
}

TEST(LinearPlan, OneTokenKeepsItsKernelOnLargeLayersOfSmallerCards) {
  const auto stream = [](int64_t columns, int shared_kilobytes) {
    const LinearPlan plan = plan_packed_linear(linear_params(1, 8192, columns),
                                               {108, Target::kSm80, shared_kilobytes << 10});
    EXPECT_EQ(plan.kernel, LinearKernel::kStream);
    EXPECT_LT(plan.stream.shared_bytes, shared_kilobytes << 10);
    return plan.stream.ring_chunks;
  };
  EXPECT_EQ(stream(28672, 163), 10) << "an A100";
  EXPECT_EQ(stream(14336, 99), 5) << "an RTX 4090";
}

TEST(LinearPlan, EveryFormatGetsAKernelThatExistsAndFits) {
  test::Random random;
  const auto coin = [&] { return random.integer(0, 1) == 0; };
  for (int trial = 0; trial < 20000; ++trial) {
    const int64_t group = 16 << random.integer(0, 5);
    const int64_t groups = coin() ? 1 : random.integer(2, 1 << random.integer(1, 9));
    PackedLinearParams params =
        linear_params(random.integer(1, 1 << random.integer(1, 10)), random.integer(1, 20000),
                      group * groups, test::kFloatTypes[trial % 3]);
    WeightPanels& weight = params.weight;
    params.int8 = coin();
    weight.bits = 2 << random.integer(group < kScaleGroupMultiple ? 1 : 0, 2);
    weight.groups = groups;
    if (groups > 1) weight.group_columns = group;
    weight.has_offsets = weight.bits > 2 && coin();
    weight.half_scales = groups > 1 && coin();
    weight.exact_in_bf16 = coin();
    const LinearPlan plan =
        plan_packed_linear(params, {132, coin() ? Target::kSm80 : Target::kSm90});
    ASSERT_TRUE(exists(plan.arithmetic));
    if (plan.kernel == LinearKernel::kStream) {
      ASSERT_TRUE(weight.bits > 2 || plan.arithmetic.scaling != Scaling::kFolded);
      ASSERT_LE(plan.stage_groups * weight.entry_bytes(), (weight.bits > 2 ? 2 : 1) * kPlaneBytes);
      continue;
    }
    const bool hopper = plan.kernel == LinearKernel::kSm90;
    const LinearTile tile = (hopper ? kSm90Tiles : kSm80Tiles)[plan.tile];
    ASSERT_TRUE(has_kernel(plan.kernel, tile, plan.arithmetic));
    if (!hopper) continue;
    ASSERT_GE(plan.stages, 2);
    ASSERT_GE(plan.splits * plan.split_chunks * kChunkColumns, weight.padded_columns);
    if (plan.splits > 1) {
      ASSERT_EQ(plan.blocks, plan.row_blocks * plan.token_blocks * plan.splits);
      ASSERT_LT((plan.splits - 1) * plan.split_chunks * kChunkColumns, weight.padded_columns);
      ASSERT_GE(plan.stages * plan.stage_bytes, tile.rows * tile.tokens * 4) << "for partial sums";
    }
    ASSERT_LT(plan.stages * plan.stage_bytes + sm90_other_bytes(tile), kSm90SharedBytes);
  }
}

TEST(PanelLayout, PutsEachCodeWhereItsHeaderSaysAndReadsItBack) {
  constexpr int kColumns = 3 * kChunkColumns;
  test::Random random;
  for (const int bits : {2, 4, 8}) {
    std::vector<int8_t> codes(kPanelRows * kColumns);
    const int half = 1 << (bits - 1);
    for (int8_t& code : codes) code = static_cast<int8_t>(random.integer(-half, half - 1));
    std::vector<uint32_t> words(codes.size() * bits / 32, ~0U);
    panel_codec(bits).pack(codes.data(), kColumns, reinterpret_cast<uint8_t*>(words.data()));

    for (int row = 0; row < kPanelRows; ++row) {
      for (int column = 0; column < kColumns; ++column) {
        const CodePlace place = place_of(bits, row, column % kChunkColumns);
        const uint32_t word = words[column / kChunkColumns * chunk_bytes(bits) / 4 + place.word];
        ASSERT_EQ(code_in(word, bits, place), codes[row * kColumns + column])
            << bits << ": " << row << ", " << column;
      }
    }
    std::vector<int8_t> unpacked(codes.size(), 7);
    panel_codec(bits).unpack(reinterpret_cast<const uint8_t*>(words.data()), kColumns,
                             unpacked.data());
    EXPECT_EQ(unpacked, codes);
  }
}

}  // namespace
}  // namespace trine::cuda
