#include <algorithm>

#include "harness/errors.h"
#include "harness/ternary.h"
#include "ops/decoder_ops.h"
#include "ops/packing.h"

namespace trine::test {
namespace {

struct LookupCase {
  Dims table;
  Dims scale;
  int64_t count;
  const char* layout_name = "dense";
  Layout layout{};
};

std::ostream& operator<<(std::ostream& stream, const LookupCase& test) {
  return stream << test.count << "_of_" << test.table[0] << "x" << test.table[1] << "_scale_rank_"
                << test.scale.size() << "_" << test.layout_name;
}

std::vector<LookupCase> lookup_cases() {
  return {{{1, 1}, {}, 1},
          {{70, 1091}, {70}, 150},
          {{37, 384}, {37, 3}, 80, "scattered", kScattered},
          {{19, 576}, {19, 3}, 40, "reversed", kReversed},
          {{130, 704}, {130, 11}, 1030, "padded", kPadded}};
}

class TernaryEmbedding : public CaseTest<LookupCase> {};
TRINE_CASES_ON_ALL_TARGETS(TernaryEmbedding, lookup_cases());

TEST_P(TernaryEmbedding, GivesTheRowsExactly) {
  const LookupCase& test = test_case();
  Random random;
  const Values trits = random.integers(test.table, -1, 1);
  const Values scale = random.normal(test.scale, DType::kF32);
  const Values dense = dense_of(trits, scale);
  const Values ids = random.integers({test.count}, 0, test.table[0] - 1);
  Values expected = Values::filled({test.count, test.table[1]}, 0);
  for (int64_t row = 0; row < test.count; ++row) {
    std::copy_n(&dense.at(static_cast<int64_t>(ids.at(row))), test.table[1], &expected.at(row));
  }
  const PackedWeight table = PackedWeight::of(make_weight(context(), trits, scale));
  for (const DType dtype : kFloatTypes) {
    const DType index = dtype == DType::kF32 ? DType::kI32 : DType::kI64;
    const TestTensor out(context(), dtype, expected.shape, test.layout);
    embedding(context(), table, TestTensor(context(), index, ids, test.layout), out);
    EXPECT_TRUE(near(out.read(), expected.rounded(dtype), 0)) << dtype;
  }
}

class TernaryEmbeddingErrors : public ErrorTest {
 protected:
  PackedWeight table() const {
    return PackedWeight::of(make_weight(context(), constant_rows({3, 40}, {1, 0, -1})));
  }
};
TRINE_ON_ALL_TARGETS(TernaryEmbeddingErrors);

TEST_P(TernaryEmbeddingErrors, IdOutsideTheTable) {
  const PackedWeight weight = table();
  // Row 3 lies in the table's padding.
  for (const double bad : {-1.0, 3.0, 0x1p32}) {
    const TestTensor ids(context(), DType::kI64, Values::list({2, bad, 0}));
    const TestTensor out(context(), DType::kF32, Dims{3, 40});
    EXPECT_TRUE(reports([&] { embedding(context(), weight, ids, out); }, {"embedding", "ids"}));
    EXPECT_TRUE(identical(out.read(), on_gpu() ? constant_rows({3, 40}, {-1, kNan, 1})
                                               : Values::filled({3, 40}, kNan)));
  }
}

TEST_P(TernaryEmbeddingErrors, BadArguments) {
  EXPECT_TRUE(throws([&] { embedding(context(), table(), indices({2}), make({2, 41})); },
                     {"embedding", "out"}));
  EXPECT_TRUE(throws([&] { embedding(context(), table(), make({2}), make({2, 40})); },
                     {"embedding", "ids"}, kType));
  if (!on_gpu()) return;
  EXPECT_TRUE(throws(
      [&] { embedding(context(), move_weight(Context(), table()), indices({2}), make({2, 40})); },
      {"embedding", "the table must be on"}));
}

}  // namespace
}  // namespace trine::test
