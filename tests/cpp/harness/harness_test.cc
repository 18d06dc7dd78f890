// The harness must notice each kind of fault that the other tests count on it for.
#include <gtest/gtest-spi.h>

#include "harness/attention_call.h"

namespace trine::test {
namespace {

TEST(Harness, ComparisonsCatchEachKindOfDifference) {
  const Values expected = Values::list({100, 1, kNan, kInf});
  EXPECT_TRUE(near(Values::list({100, 1.5, kNan, kInf}), expected, 0.01));
  EXPECT_FALSE(near(Values::list({100, 1.5, kNan, kInf}), expected, 0.01, 1));
  EXPECT_FALSE(near(Values::list({100, 2.5, kNan, kInf}), expected, 0.01));
  EXPECT_FALSE(near(Values::list({100, kNan, kNan, kInf}), expected, 0.01));
  EXPECT_FALSE(near(Values::list({100, 1, 0, kInf}), expected, 0.01));
  EXPECT_FALSE(near(Values::list({100, 1, kNan, -kInf}), expected, 0.01));
  EXPECT_FALSE(near({{2, 2}, expected.data}, expected, 0.01));
  EXPECT_FALSE(identical(Values::list({0.0}), Values::list({-0.0})));
  EXPECT_FALSE(throws([] {}, {}));
  EXPECT_FALSE(throws([] { throw Error(Error::Kind::kValue, "this"); }, {"that"}));
}

TEST(Harness, LseIsComparedOneByOne) {
  const Values expected = Values::list({0, 1000, -kInf});
  EXPECT_TRUE(lse_near(Values::list({1e-6, 1000.001, -kInf}), expected));
  EXPECT_FALSE(lse_near(Values::list({1e-4, 1000, -kInf}), expected));
  EXPECT_FALSE(lse_near(Values::list({0, 1000.1, -kInf}), expected));
  EXPECT_FALSE(lse_near(Values::list({0, 1000, -1e38}), expected));
}

TEST(Harness, GuardsCatchStrayWrites) {
  const Context context;
  for (const int stray : {-1, 1, 5}) {
    const TestTensor tensor(context, DType::kF32, Dims{3}, {.step = 2});
    EXPECT_TRUE(identical(tensor.read(), Values::filled({3}, kNan)));
    static_cast<float*>(tensor.view().data())[stray] = 0;
    EXPECT_NONFATAL_FAILURE(tensor.read(), "a write missed the view");
  }
  for (const int stray : {-1, 10}) {
    const auto write = [&](Scratch scratch) { scratch.data()[stray] = std::byte{0}; };
    EXPECT_NONFATAL_FAILURE(with_scratch(context, 10, write), "scratch");
  }
}

}  // namespace
}  // namespace trine::test
