// Views, and whether they share memory.
#include <array>
#include <bitset>
#include <numeric>

#include "core/fail.h"
#include "core/overlap.h"
#include "core/views.h"
#include "harness/values.h"

namespace trine::test {
namespace {

class View : public testing::Test {
 protected:
  View() { std::iota(data_.begin(), data_.end(), 0.0F); }

  std::array<float, 24> data_{};
  const Tensor whole_{data_.data(), DType::kF32, {2, 3, 4}};
};

TEST_F(View, IsDenseByDefault) {
  EXPECT_EQ(whole_.strides(), Dims({12, 4, 1}));
  EXPECT_EQ(whole_.elements(), 24);
  EXPECT_EQ(Tensor().elements(), 0);
  EXPECT_EQ(Tensor(data_.data(), DType::kF32, {}).elements(), 1);
}

TEST_F(View, SlicesSelectsAndPermutes) {
  EXPECT_TRUE(identical(values_of(whole_.slice(2, 1, 3).select(1, 2)), {{2, 2}, {9, 10, 21, 22}}));
  EXPECT_TRUE(identical(values_of(whole_.permute({2, 0, 1}).select(0, 1)),
                        {{2, 3}, {1, 5, 9, 13, 17, 21}}));
  EXPECT_EQ(whole_.slice(1, 3, 3).shape(), Dims({2, 0, 4}));
}

TEST_F(View, TakesNegativeAndZeroStrides) {
  const Tensor view(&data_[5], DType::kF32, {2, 3}, {0, -2}, Device::cpu());
  EXPECT_TRUE(identical(values_of(view.slice(1, 1, 3)), {{2, 2}, {3, 1, 3, 1}}));
  EXPECT_EQ(byte_range(view).begin, -16);
  EXPECT_EQ(byte_range(view).end, 4);
}

TEST_F(View, RemembersAConstPointer) {
  const Tensor view(static_cast<const float*>(data_.data()), DType::kF32, {4, 6});
  EXPECT_TRUE(view.permute({1, 0}).slice(0, 1, 3).select(1, 2).read_only());
  EXPECT_FALSE(whole_.read_only());
}

TEST_F(View, RefusesBadArguments) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  EXPECT_TRUE(throws([&] { whole_.slice(3, 0, 1); }, {"slice", "no axis 3"}));
  EXPECT_TRUE(throws([&] { whole_.slice(1, 2, 4); }, {"slice", "[2, 4)"}));
  EXPECT_TRUE(throws([&] { whole_.select(0, -1); }, {"outside axis 0"}));
  EXPECT_TRUE(throws([&] { whole_.permute({0, 0, 1}); }, {"permute", "[0, 0, 1]"}));
  EXPECT_TRUE(throws([&] { whole_.permute({0, 1}); }, {"permute", "[0, 1]"}));
  EXPECT_TRUE(throws([] { Tensor(nullptr, DType::kF32, {2, -1}); }, {"negative", "[2, -1]"}));
  EXPECT_TRUE(throws([] { Tensor(nullptr, DType::kF32, {kHuge, kHuge}); }, {"2^56"}));
  EXPECT_TRUE(throws([] { Tensor(nullptr, DType::kF32, {kHuge}, {kHuge}, {}); }, {"too large"}));
  EXPECT_TRUE(throws([] { Tensor(nullptr, DType::kF32, {2, 2}, {1}, {}); }, {"does not match"}));
  EXPECT_TRUE(throws([] { Dims({1, 1, 1, 1, 1, 1, 1, 1, 1}); }, {"at most 8"}));
}

TEST_F(View, Prints) {
  EXPECT_EQ(concat(DType::kBF16, " ", whole_.shape(), " ", Device::cuda(1), " ", Device::cpu()),
            "bf16 [2, 3, 4] cuda:1 cpu");
}

// The offset of each element, in row-major order.
std::vector<int64_t> offsets_of(const Tensor& view) {
  std::vector<int64_t> offsets{0};
  for (int axis = 0; axis < view.rank(); ++axis) {
    std::vector<int64_t> longer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < view.size(axis); ++i)
        longer.push_back(offset + i * view.stride(axis));
    }
    offsets = longer;
  }
  return offsets;
}

class RandomViews : public testing::Test {
 protected:
  static constexpr int64_t kBytes = 4096;
  static constexpr int kTrials = 20000;

  Tensor next() {
    const DType dtype = std::array{DType::kU8, DType::kF16, DType::kF32}[random_.integer(0, 2)];
    Dims shape;
    Dims strides;
    for (int64_t axes = random_.integer(0, 4); axes > 0; --axes) {
      shape.push_back(random_.integer(0, 20) == 0 ? 0 : random_.integer(1, 4));
      strides.push_back(random_.integer(-14, 14));
    }
    return {&memory_[kBytes / 2 + random_.integer(-10, 10) * size_of(dtype)],
            dtype,
            shape,
            strides,
            {}};
  }

  std::bitset<kBytes> bytes_of(const Tensor& view) const {
    const int64_t start = static_cast<const std::byte*>(view.data()) - memory_.data();
    const int64_t item = size_of(view.dtype());
    std::bitset<kBytes> bytes;
    for (const int64_t offset : offsets_of(view)) {
      for (int64_t byte = 0; byte < item; ++byte) bytes.set(start + offset * item + byte);
    }
    return bytes;
  }

  static std::string describe(const Tensor& view) {
    return concat(view.dtype(), " ", view.shape(), " with strides ", view.strides(), " at ",
                  view.data());
  }

 private:
  Random random_;
  alignas(8) std::array<std::byte, kBytes> memory_{};
};

TEST_F(RandomViews, OverlapAgreesWithBruteForce) {
  int shared = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Tensor a = next();
    const Tensor b = next();
    const bool expected = (bytes_of(a) & bytes_of(b)).any();
    ASSERT_EQ(overlap(a, b), expected) << describe(a) << " and " << describe(b);
    shared += expected ? 1 : 0;
  }
  EXPECT_GT(shared, kTrials / 10);
  EXPECT_LT(shared, kTrials * 9 / 10);
}

TEST_F(RandomViews, SelfOverlapAgreesWithBruteForce) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const Tensor view = next();
    const auto distinct = static_cast<int64_t>(bytes_of(view).count()) / size_of(view.dtype());
    ASSERT_EQ(overlaps_itself(view), distinct < view.elements()) << describe(view);
  }
}

TEST_F(RandomViews, RowsNameTheSameElements) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const Tensor view = next();
    if (view.rank() == 0) continue;
    const Rows rows = rows_of(view);
    std::vector<int64_t> offsets;
    for (int64_t i = 0; i < rows.count * rows.width; ++i) {
      offsets.push_back(rows.offset(i / rows.width) + i % rows.width * rows.step);
    }
    ASSERT_EQ(offsets, offsets_of(view)) << describe(view);
  }
}

// Only addresses are compared, so no memory stands behind this view.
TEST(Overlap, HalvesOfAHugeCacheAreApart) {
  const Tensor cache(reinterpret_cast<void*>(4096), DType::kF16, {1 << 20, 2, 16, 8, 128});
  for (int axis = 0; axis < cache.rank(); ++axis) {
    const int64_t half = cache.size(axis) / 2;
    const Tensor upper = cache.slice(axis, half, 2 * half);
    EXPECT_FALSE(overlap(cache.slice(axis, 0, half), upper)) << axis;
    EXPECT_TRUE(overlap(cache.slice(axis, 0, half + 1), upper)) << axis;
  }
}

}  // namespace
}  // namespace trine::test
