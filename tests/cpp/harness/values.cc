#include "harness/values.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/floats.h"

namespace trine::test {
namespace {

template <class Body>
void visit_type(DType dtype, Body body) {
  if (is_float(dtype) || dtype == DType::kF8E4M3) return visit_cached(dtype, body);
  if (dtype == DType::kI8) return body(int8_t{});
  if (dtype == DType::kU8) return body(uint8_t{});
  if (dtype == DType::kI32) return body(int32_t{});
  body(int64_t{});
}

// Calls body(element) in row-major order.
template <class T, class Body>
void for_each_element(const Tensor& view, int axis, T* data, const Body& body) {
  if (view.rank() == 0) return body(*data);
  const int64_t size = view.size(axis);
  const int64_t stride = view.stride(axis);
  if (axis + 1 < view.rank()) {
    for (int64_t i = 0; i < size; ++i) for_each_element(view, axis + 1, data + i * stride, body);
  } else {
    for (int64_t i = 0; i < size; ++i) body(data[i * stride]);
  }
}

// What a T passes through on its way to and from a double.
template <class T>
using Via = std::conditional_t<std::is_integral_v<T>, T, float>;

testing::AssertionResult mismatch(const Values& actual, const Values& expected, int64_t element) {
  Dims index = expected.shape;
  int64_t rest = element;
  for (int axis = index.size() - 1; axis >= 0; --axis) {
    index[axis] = rest % expected.shape[axis];
    rest /= expected.shape[axis];
  }
  return testing::AssertionFailure() << "element " << index << " of " << expected.shape << " is "
                                     << actual.data[element] << ", not " << expected.data[element];
}

testing::AssertionResult same_shape(const Values& actual, const Values& expected) {
  if (actual.shape == expected.shape && actual.size() == expected.size()) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the shape is " << actual.shape << ", not "
                                     << expected.shape << " of " << expected.size() << " values";
}

bool same_number(double a, double b) {
  return std::isnan(b) ? std::isnan(a) : a == b && std::signbit(a) == std::signbit(b);
}

}  // namespace

Values Values::filled(const Dims& shape, double value) {
  return {shape, std::vector<double>(Tensor(nullptr, DType::kF32, shape).elements(), value)};
}

Values Values::list(std::vector<double> data) {
  const Dims shape{std::ssize(data)};
  return {shape, std::move(data)};
}

Values Values::rows(int64_t begin, int64_t end) const {
  Values part{shape, {data.begin() + offset({begin}), data.begin() + offset({end})}};
  part.shape[0] = end - begin;
  return part;
}

Values Values::rounded(DType dtype) const {
  Values result = *this;
  visit_cached(dtype, [&]<class T>(T) {
    for (double& value : result.data) value = static_cast<float>(T(static_cast<float>(value)));
  });
  return result;
}

Values constant_rows(const Dims& shape, const std::vector<double>& levels) {
  Values result = Values::filled(shape, 0);
  for (int64_t i = 0; i < result.size(); ++i) result.data[i] = levels.at(i / result.offset({1}));
  return result;
}

Values values_of(const Tensor& view) {
  Values values = Values::filled(view.shape(), 0);
  double* to = values.data.data();
  visit_type(view.dtype(), [&]<class T>(T) {
    for_each_element(view, 0, static_cast<const T*>(view.data()),
                     [&](T element) { *to++ = static_cast<double>(static_cast<Via<T>>(element)); });
  });
  return values;
}

void store(const Values& values, const Tensor& view) {
  ASSERT_EQ(values.size(), view.elements());
  const double* from = values.data.data();
  visit_type(view.dtype(), [&]<class T>(T) {
    for_each_element(view, 0, static_cast<T*>(view.data()),
                     [&](T& element) { element = T(static_cast<Via<T>>(*from++)); });
  });
}

int64_t Random::integer(int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(engine_);
}

Values Random::integers(const Dims& shape, int64_t low, int64_t high) {
  Values values = Values::filled(shape, 0);
  for (double& value : values.data) value = static_cast<double>(integer(low, high));
  return values;
}

Values Random::normal(const Dims& shape, DType dtype, double deviation) {
  Values values = Values::filled(shape, 0);
  std::normal_distribution<float> distribution;
  for (double& value : values.data) value = distribution(engine_) * deviation;
  return values.rounded(dtype);
}

std::vector<double> Random::permutation(int64_t count) {
  std::vector<double> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, engine_);
  return order;
}

double roundoff(DType dtype) {
  return dtype == DType::kF16 ? 0x1p-11 : dtype == DType::kBF16 ? 0x1p-8 : 0;
}

testing::AssertionResult near(const Values& actual, const Values& expected, double bound) {
  return near(actual, expected, bound, expected.size());
}

testing::AssertionResult near(const Values& actual, const Values& expected, double bound,
                              int64_t run) {
  if (auto result = same_shape(actual, expected); !result) return result;
  for (int64_t first = 0; first < expected.size(); first += run) {
    double largest = 0;
    double error = 0;
    int64_t worst = first;
    for (int64_t i = first; i < first + run; ++i) {
      if (!std::isfinite(actual.data[i]) || !std::isfinite(expected.data[i])) {
        if (!same_number(actual.data[i], expected.data[i])) return mismatch(actual, expected, i);
        continue;
      }
      largest = std::max(largest, std::abs(expected.data[i]));
      if (const double distance = std::abs(actual.data[i] - expected.data[i]); distance > error) {
        error = distance;
        worst = i;
      }
    }
    if (error > bound * largest) {
      return mismatch(actual, expected, worst)
             << ": a relative error of " << error / largest << ", over " << bound;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult identical(const Values& actual, const Values& expected) {
  if (auto result = same_shape(actual, expected); !result) return result;
  for (int64_t i = 0; i < expected.size(); ++i) {
    if (!same_number(actual.data[i], expected.data[i])) return mismatch(actual, expected, i);
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult throws(const std::function<void()>& call,
                                std::initializer_list<std::string_view> parts, Error::Kind kind) {
  try {
    call();
  } catch (const Error& error) {
    const std::string_view text = error.what();
    if (error.kind() != kind) {
      return testing::AssertionFailure()
             << '"' << text << "\" is of kind " << static_cast<int>(error.kind()) << ", not "
             << static_cast<int>(kind);
    }
    for (const std::string_view part : parts) {
      if (text.find(part) == std::string_view::npos) {
        return testing::AssertionFailure() << '"' << text << "\" lacks \"" << part << '"';
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace trine::test
