#include <algorithm>
#include <numeric>
#include <string>

#include "harness/attention_call.h"
#include "harness/property.h"
#include "trine/attention.h"

namespace trine::test {
namespace {

enum class Order {
  kScattered,
  kWholePages,  // Tokens fill shuffled pages in order.
  kRuns,        // As kWholePages, in runs that begin and end anywhere in a page.
  kNearMisses,  // As kWholePages, but for a skipped token or a swapped pair here and there.
};

struct WriteCase {
  std::string name;
  Dims cache;
  DType source_type;
  DType cache_type;
  Layouts layouts{};  // k and v lie as q and out would.
  Order order = Order::kScattered;
};

std::ostream& operator<<(std::ostream& stream, const WriteCase& test) {
  return stream << test.name;
}

void add_orders(std::vector<WriteCase>& cases, const Types& types) {
  const std::pair<const char*, Order> orders[] = {{"whole_pages", Order::kWholePages},
                                                  {"runs", Order::kRuns},
                                                  {"near_misses", Order::kNearMisses}};
  for (const auto& [prefix, order] : orders) {
    for (const auto& [name, layouts] : all_layouts()) {
      cases.push_back({concat(prefix, "_", name, "_", types),
                       {9, 16, 2, 32},
                       types.q,
                       types.cache,
                       layouts,
                       order});
    }
    for (const Dims& cache : {Dims{8, 16, 5, 128}, Dims{7, 24, 1, 46}, Dims{3, 256, 1, 72},
                              Dims{30, 3, 2, 8}, Dims{12, 8, 1, 256}}) {
      const std::string name = concat(prefix, "_page", cache[1], "_dim", cache[3], "_", types);
      cases.push_back({name, cache, types.q, types.cache, {}, order});
      cases.push_back({name + "_tokens_innermost",
                       cache,
                       types.q,
                       types.cache,
                       {.k = kTokensInnermost},
                       order});
    }
  }
}

std::vector<WriteCase> write_cases() {
  std::vector<WriteCase> cases;
  for (const Types& types : {Types{DType::kF32}, Types{DType::kBF16},
                             Types{DType::kF32, DType::kF16}, Types{DType::kBF16, kFp8}}) {
    add_orders(cases, types);
  }
  for (const DType dtype : kFloatTypes) {
    for (const auto& [name, layouts] : all_layouts()) {
      cases.push_back({concat(name, "_", dtype), {5, 16, 3, 64}, dtype, dtype, layouts});
      cases.push_back({concat(name, "_", dtype, "_to_fp8"), {3, 16, 3, 48}, dtype, kFp8, layouts});
    }
    for (const int64_t dim : {1, 8, 46, 100, 256}) {
      cases.push_back({concat("dim", dim, "_", dtype), {3, 16, 2, dim}, dtype, dtype});
      cases.push_back({concat("dim", dim, "_", dtype, "_to_fp8"), {3, 16, 2, dim}, dtype, kFp8});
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

Values draw_slots(Random& random, Order order, int64_t pages, int64_t page_size) {
  if (order == Order::kScattered) {
    Values slots = Values::list(random.permutation(pages * page_size));
    for (int64_t token = 2; token < slots.size(); token += 5) {
      slots.at(token) = -static_cast<double>(token);
    }
    return slots.rows(0, slots.size() * 3 / 4);
  }
  std::vector<double> slots;
  const std::vector<double> shuffled = random.permutation(pages);
  for (int64_t entry = 0; entry + 1 < pages; ++entry) {
    const bool runs = order == Order::kRuns;
    const int64_t begin = runs && entry % 3 == 0 ? random.integer(1, page_size - 1) : 0;
    const int64_t end = runs && entry % 3 == 2 ? random.integer(1, page_size - 1) : page_size;
    for (int64_t offset = begin; offset < end; ++offset) {
      slots.push_back(shuffled[entry] * static_cast<double>(page_size) +
                      static_cast<double>(offset));
    }
    if (order == Order::kNearMisses) {
      const auto inner = slots.end() - random.integer(2, page_size - 1);
      if (entry % 3 == 0) std::iter_swap(inner, inner - 1);
      if (entry % 3 == 1) *inner = -1;
    }
  }
  return Values::list(slots);
}

Values stored_as(DType dtype, Values rows, const ScaleValues& scale) {
  for (int64_t i = 0; i < rows.size(); ++i) {
    rows.data[i] =
        static_cast<float>(rows.data[i]) / scale_of_head(scale, i / rows.shape[2] % rows.shape[1]);
  }
  return rows.rounded(dtype);
}

Values scattered(Values cache, const Values& rows, const Values& slots) {
  const int64_t width = rows.offset({1});
  for (int64_t token = 0; token < slots.size(); ++token) {
    const auto slot = static_cast<int64_t>(slots.at(token));
    if (slot >= 0)
      std::copy_n(rows.data.begin() + token * width, width, cache.data.begin() + slot * width);
  }
  return cache;
}

using CacheWriteCases = CaseTest<WriteCase>;
TRINE_CASES_ON_ALL_TARGETS(CacheWriteCases, write_cases());

TEST_P(CacheWriteCases, StoreExactlyTheNamedSlots) {
  const WriteCase& test = test_case();
  Random random;
  const Values slots = draw_slots(random, test.order, test.cache[0], test.cache[1]);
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
  const bool scaled = test.cache_type == kFp8;
  const ScaleValues k_scale = scaled ? ScaleValues(head_scales(shape[1], 0.005)) : 1.0F;
  const ScaleValues v_scale = scaled ? 0.7F : 1.0F;
  SmallInputs inputs(context(), test.layouts);
  cache_write(context(), keys, values, cache.k, cache.v, inputs.indices(slots),
              {inputs.scale(k_scale), inputs.scale(v_scale)});
  EXPECT_TRUE(
      identical(cache.k.read(), scattered(before, stored_as(test.cache_type, k, k_scale), slots)));
  EXPECT_TRUE(
      identical(cache.v.read(), scattered(before, stored_as(test.cache_type, v, v_scale), slots)));
}

testing::AssertionResult drawn_write(Draw& draw) {
  const Types types{draw.float_type(), draw.one_of({draw.float_type(), draw.float_type(), kFp8})};
  const int64_t page_size = draw.one_of({1, 3, 8, 16, 16, 16, 24, 100});
  const int64_t dim = draw.one_in(3) ? draw.size(300) : draw.one_of({16, 64, 72, 128, 256});
  const Dims shape{2 + draw.size(200 / page_size), page_size, 1 + draw.size(5), dim};
  const Order order = page_size < 3 ? Order::kScattered : static_cast<Order>(draw.integer(0, 3));
  const Values slots = draw_slots(draw, order, shape[0], page_size);
  draw.note(types, ", cache ", shape, ", ", slots.size(), " slots in order ",
            static_cast<int>(order));

  Layouts layouts{.k = draw.layout("k_cache", 4), .index_type = draw.index_type()};
  layouts.v = draw.one_in(2) ? layouts.k : draw.layout("v_cache", 4);
  if (draw.one_in(6)) layouts.interleave = draw.integer(0, 4);
  layouts.indices = draw.layout("slots and scales", 0);
  const Values before = Values::filled(shape, 9);
  const KeysAndValues cache = place_cache(draw.context, before, before, types.cache, layouts);

  const auto scale = [&]() -> ScaleValues {
    if (types.cache != kFp8) return 1.0F;
    return draw.one_of<ScaleValues>({0.7F, Values::filled({}, 3), head_scales(shape[2], 0.005)});
  };
  const ScaleValues k_scale = scale(), v_scale = scale();
  const Dims rows{slots.size(), shape[2], dim};
  const Input k = draw.input("k", draw.normal(rows, types.q, draw.one_of({1e-6, 1.0, 4e4})));
  const Input v = draw.input("v", draw.normal(rows, types.q));
  SmallInputs inputs(draw.context, layouts);
  cache_write(draw.context, draw.place(k, types.q), draw.place(v, types.q), cache.k, cache.v,
              inputs.indices(slots), {inputs.scale(k_scale), inputs.scale(v_scale)});
  const testing::AssertionResult keys = identical(
      cache.k.read(), scattered(before, stored_as(types.cache, k.values, k_scale), slots));
  if (!keys) return keys;
  return identical(cache.v.read(),
                   scattered(before, stored_as(types.cache, v.values, v_scale), slots));
}
const bool kDrawn = add_property({"cache_write", 15, drawn_write});

class CacheWrite : public TargetTest {
 protected:
  KeysAndValues two_pages() const {
    return place_cache(context(), nines_, nines_, DType::kF16, {});
  }

  void write(const KeysAndValues& cache, const Values& rows, const std::vector<double>& slots,
             const CacheWriteOptions& options = {}) const {
    const TestTensor source(context(), DType::kF16, rows);
    const TestTensor places(context(), DType::kI64, Values::list(slots));
    cache_write(context(), source, source, cache.k, cache.v, places, options);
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

TEST_P(CacheWrite, PaddedRowsNeedNone) {
  const KeysAndValues cache = two_pages();
  write(cache, rows_, {}, {.padded = true});
  write(cache, rows_, {7, 20}, {.padded = true});
  EXPECT_TRUE(throws([&] { write(cache, rows_, {0, 1, 2, 3, 4}, {.padded = true}); },
                     {"slots", "[4]", "[5]"}));
  EXPECT_TRUE(holds(cache, scattered(nines_, rows_, Values::list({7, 20}))));
}

TEST_P(CacheWrite, VHasItsOwnHeadSize) {
  const Values slots = Values::list({7, 20, -1, 0});
  for (const auto& [dim, value_dim] : {std::pair<int64_t, int64_t>{512, 64}, {24, 40}, {8, 3}}) {
    Random random;
    const Values k = random.normal({4, 2, dim}, DType::kF16);
    const Values v = random.normal({4, 2, value_dim}, DType::kF16);
    const Values old_k = Values::filled({2, 16, 2, dim}, 9);
    const Values old_v = Values::filled({2, 16, 2, value_dim}, 9);
    const auto place = [&](const Values& values) {
      return TestTensor(context(), DType::kF16, values);
    };
    const TestTensor k_cache = place(old_k);
    const TestTensor v_cache = place(old_v);
    const TestTensor keys = place(k);
    const TestTensor values = place(v);
    const TestTensor places(context(), DType::kI32, slots);
    cache_write(context(), keys, values, k_cache, v_cache, places);
    EXPECT_TRUE(identical(k_cache.read(), scattered(old_k, k, slots)));
    EXPECT_TRUE(identical(v_cache.read(), scattered(old_v, v, slots)));
  }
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

TEST_P(CacheWrite, RunPastTheEndIsCaught) {
  const Values rows = Random().normal({48, 1, 64}, DType::kF16);
  std::vector<double> slots(48);
  std::iota(slots.begin(), slots.end(), 0);
  for (const Layout& layout : {Layout{}, kTokensInnermost}) {
    const KeysAndValues cache = place_cache(context(), nines_, nines_, DType::kF16, {.k = layout});
    EXPECT_TRUE(reports([&] { write(cache, rows, slots); }, {"cache_write", "slots"}));
    EXPECT_TRUE(holds(cache, on_gpu() ? Values{nines_.shape, rows.rows(0, 32).data} : nines_));
  }
}

}  // namespace
}  // namespace trine::test
