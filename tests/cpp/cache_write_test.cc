#include <algorithm>
#include <string>

#include "harness/attention.h"
#include "trine/attention.h"

namespace trine::test {
namespace {

struct WriteCase {
  std::string name;
  Dims cache;
  DType source_type;
  DType cache_type;
  Layouts layouts{};  // k and v lie as q and out would.
};

std::ostream& operator<<(std::ostream& stream, const WriteCase& test) {
  return stream << test.name;
}

std::vector<WriteCase> write_cases() {
  std::vector<WriteCase> cases;
  for (const DType dtype : kFloatTypes) {
    for (const auto& [name, layouts] : all_layouts()) {
      cases.push_back({concat(name, "_", dtype), {5, 16, 3, 64}, dtype, dtype, layouts});
    }
    for (const int64_t dim : {1, 8, 46, 100, 256}) {
      cases.push_back({concat("dim", dim, "_", dtype), {3, 16, 2, dim}, dtype, dtype});
    }
    for (const int64_t page_size : {1, 3, 256}) {
      cases.push_back({concat("page", page_size, "_", dtype), {7, page_size, 2, 64}, dtype, dtype});
    }
    for (const DType other : kFloatTypes) {
      if (other == dtype) continue;
      const std::string name = concat(dtype, "_to_", other);
      cases.push_back({name, {5, 16, 2, 46}, dtype, other});
      cases.push_back(
          {name + "_strided", {5, 16, 2, 64}, dtype, other, {kScattered, kTokensInnermost}});
    }
  }
  return cases;
}

Values scattered(Values cache, const Values& rows, const Values& slots) {
  const int64_t width = rows.offset({1});
  for (int64_t token = 0; token < slots.size(); ++token) {
    const auto slot = static_cast<int64_t>(slots.at(token));
    if (slot >= 0) std::copy_n(&rows.at(token), width, &cache.data[slot * width]);
  }
  return cache;
}

using CacheWriteCases = CaseTest<WriteCase>;
TRINE_CASES_ON_ALL_TARGETS(CacheWriteCases, write_cases());

TEST_P(CacheWriteCases, StoreExactlyTheNamedSlots) {
  const WriteCase& test = test_case();
  Random random;
  const int64_t capacity = test.cache[0] * test.cache[1];
  Values slots = Values::list(random.permutation(capacity)).rows(0, capacity * 3 / 4);
  for (int64_t token = 2; token < slots.size(); token += 5)
    slots.at(token) = -static_cast<double>(token);
  const Dims shape{slots.size(), test.cache[2], test.cache[3]};
  Values k = random.normal(shape, DType::kF32);
  // Values that overflow, vanish, tie or are subnormal in a narrower type.
  std::ranges::copy(
      std::vector{kNan, kInf, -kInf, -0.0, 65520.0, 1e-6, 1e-30, 1 + 0x1p-8, 1 + 0x3p-11},
      k.data.begin());
  k = k.rounded(test.source_type);
  const Values v = random.normal(shape, test.source_type);
  const Values before = random.normal(test.cache, test.cache_type);

  const KeysAndValues cache = place_cache(context(), before, before, test.cache_type, test.layouts);
  const TestTensor keys(context(), test.source_type, k, test.layouts.q);
  const TestTensor values(context(), test.source_type, v, test.layouts.out);
  const TestTensor places(context(), test.layouts.index_type, slots, test.layouts.indices);
  cache_write(context(), keys, values, cache.k, cache.v, places);
  EXPECT_TRUE(identical(cache.k.read(), scattered(before, k.rounded(test.cache_type), slots)));
  EXPECT_TRUE(identical(cache.v.read(), scattered(before, v.rounded(test.cache_type), slots)));
}

class CacheWrite : public TargetTest {
 protected:
  KeysAndValues two_pages() const {
    return place_cache(context(), nines_, nines_, DType::kF16, {});
  }

  void write(const KeysAndValues& cache, const Values& rows,
             const std::vector<double>& slots) const {
    const TestTensor source(context(), DType::kF16, rows);
    const TestTensor places(context(), DType::kI64, Values::list(slots));
    cache_write(context(), source, source, cache.k, cache.v, places);
  }

  static testing::AssertionResult holds(const KeysAndValues& cache, const Values& expected) {
    const testing::AssertionResult keys = identical(cache.k.read(), expected);
    return keys ? identical(cache.v.read(), expected) : keys;
  }

  const Values nines_ = Values::filled({2, 16, 1, 64}, 9);
  const Values rows_ = constant_rows({4, 1, 64}, {1, 2, 3, 4});
};
TRINE_ON_ALL_TARGETS(CacheWrite);

TEST_P(CacheWrite, NegativeSlotsAreSkipped) {
  const KeysAndValues cache = two_pages();
  write(cache, rows_, {0, -1, 17, -1});
  Values expected = nines_;
  std::fill_n(&expected.at(0, 0), 64, 1);
  std::fill_n(&expected.at(1, 1), 64, 3);
  EXPECT_TRUE(holds(cache, expected));
}

TEST_P(CacheWrite, EachRowNeedsASlot) {
  const KeysAndValues cache = two_pages();
  EXPECT_TRUE(throws([&] { write(cache, rows_, {0, 1}); }, {"cache_write", "slots", "[4]", "[2]"}));
  EXPECT_TRUE(holds(cache, nines_));
}

TEST_P(CacheWrite, NoTokensWriteNothing) {
  const KeysAndValues cache = two_pages();
  write(cache, rows_.rows(0, 0), {});
  EXPECT_TRUE(holds(cache, nines_));
}

TEST_P(CacheWrite, SlotPastTheEndIsCaught) {
  for (const double slot : {32.0, 0x1p32}) {
    const KeysAndValues cache = two_pages();
    EXPECT_TRUE(reports([&] { write(cache, rows_, {5, slot, 31, -1}); }, {"cache_write", "slots"}));
    EXPECT_TRUE(
        holds(cache, on_gpu() ? scattered(nines_, rows_, Values::list({5, -1, 31})) : nines_));
  }
}

}  // namespace
}  // namespace trine::test
