// Dense float64 arrays on the host: what tests feed in, expect and get back.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <random>
#include <string_view>
#include <vector>

#include "trine/error.h"
#include "trine/tensor.h"

namespace trine::test {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr DType kFloatTypes[] = {DType::kF32, DType::kF16, DType::kBF16};

struct Values {
  static Values filled(const Dims& shape, double value);
  static Values list(std::vector<double> data);

  // With fewer indices than axes, the first element of that part.
  template <class... Index>
  double& at(Index... index) {
    return data[offset({index...})];
  }
  template <class... Index>
  const double& at(Index... index) const {
    return data[offset({index...})];
  }
  int64_t offset(std::initializer_list<int64_t> index) const {
    int64_t result = 0;
    for (int axis = 0; axis < shape.size(); ++axis) {
      result = result * shape[axis] + (axis < std::ssize(index) ? index.begin()[axis] : 0);
    }
    return result;
  }
  int64_t size() const { return std::ssize(data); }

  // Indices [begin, end) of the first axis.
  Values rows(int64_t begin, int64_t end) const;
  Values rounded(DType dtype) const;

  Dims shape{};
  std::vector<double> data{};
};

// Row r of the result, along the first axis, is all levels[r].
Values constant_rows(const Dims& shape, const std::vector<double>& levels);

// Reads or writes a view of host memory.
Values values_of(const Tensor& view);
void store(const Values& values, const Tensor& view);

class Random {
 public:
  explicit Random(uint32_t seed = 1) : engine_(seed) {}

  // From `low` to `high`, both included.
  int64_t integer(int64_t low, int64_t high);
  Values integers(const Dims& shape, int64_t low, int64_t high);
  // Exact in `dtype`, so that a reference sees what the kernel sees.
  Values normal(const Dims& shape, DType dtype, double deviation = 1);
  std::vector<double> permutation(int64_t count);

 private:
  std::mt19937 engine_;
};

// The largest relative error of one rounding to a 16-bit type; 0 for f32.
double roundoff(DType dtype);
// The relative error allowed of f32 arithmetic whose result is stored as `dtype`.
inline double tolerance(DType dtype) { return 1e-5 + roundoff(dtype); }

// Whether max|error| <= bound * max|expected|, with NaN and infinities in the same places.
testing::AssertionResult near(const Values& actual, const Values& expected, double bound);
// The same for each run of `run` elements, so that large rows cannot hide errors in small ones.
testing::AssertionResult near(const Values& actual, const Values& expected, double bound,
                              int64_t run);
// The same bits, except that all NaNs are alike.
testing::AssertionResult identical(const Values& actual, const Values& expected);

// Whether `call` throws an Error of this kind whose text holds all the parts.
testing::AssertionResult throws(const std::function<void()>& call,
                                std::initializer_list<std::string_view> parts,
                                Error::Kind kind = Error::Kind::kValue);

}  // namespace trine::test
