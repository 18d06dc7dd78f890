#include "harness/ternary.h"

#include <algorithm>
#include <cmath>

namespace trine::test {
namespace {

// BitNet's rule. The factor and the products are f32, because their rounding decides the integers.
Values quantised(Values x) {
  const int64_t width = x.shape[x.shape.size() - 1];
  for (int64_t first = 0; first < x.size(); first += width) {
    const std::span row(&x.data[first], width);
    float peak = 1e-5F;
    for (const double value : row) peak = std::max(peak, std::abs(static_cast<float>(value)));
    const float factor = 127 / peak;
    for (double& value : row) {
      value = double{std::nearbyint(static_cast<float>(value) * factor)} / factor;
    }
  }
  return x;
}

}  // namespace

TernaryWeight make_weight(const Context& context, const Values& trits, const Values& scale) {
  const Context host;
  return TernaryWeight::from_trits(context, TestTensor(host, DType::kI8, trits),
                                   TestTensor(host, DType::kF32, scale).view());
}

Values trits_of(const TernaryWeight& weight) {
  const Context host;
  const TestTensor out(host, DType::kI8, Values::filled(weight.shape(), 7), kScattered);
  weight.trits(out);
  return out.read();
}

Values scale_of(const TernaryWeight& weight) {
  const Context host;
  const TestTensor out(host, DType::kF32, weight.scale_shape(), kScattered);
  weight.scale(out);
  return out.read();
}

Values dense_of(const Values& trits, const Values& scale) {
  Values dense = trits;
  const int64_t run = trits.size() / std::max<int64_t>(scale.size(), 1);
  for (int64_t i = 0; i < dense.size(); ++i) dense.data[i] *= scale.data[i / run];
  return dense;
}

Values matmul(const Values& x, const Values& weight) {
  const int64_t rows = weight.shape[0];
  const int64_t width = weight.shape[1];
  Dims shape = x.shape;
  shape[shape.size() - 1] = rows;
  Values out = Values::filled(shape, 0);
  for (int64_t i = 0; i < out.size(); ++i) {
    const double* left = x.data.data() + i / rows * width;
    const double* right = weight.data.data() + i % rows * width;
    double sum = 0;
    for (int64_t k = 0; k < width; ++k) sum += left[k] * right[k];
    out.data[i] = sum;
  }
  return out;
}

Values cycled(const Values& matrix, int64_t rows) {
  Values result = Values::filled({rows, matrix.shape[1]}, 0);
  for (int64_t first = 0; first < result.size(); first += matrix.size()) {
    std::copy_n(matrix.data.begin(), std::min(matrix.size(), result.size() - first),
                &result.data[first]);
  }
  return result;
}

std::ostream& operator<<(std::ostream& stream, const LinearSetup& setup) {
  stream << setup.x_type << (setup.activations == Activations::kInt8 ? "_int8" : "");
  return setup.out_type == setup.x_type ? stream : stream << "_to_" << setup.out_type;
}

Values run_linear(const Context& context, const Values& x, const TernaryWeight& weight,
                  const LinearSetup& setup, const std::optional<Values>& bias) {
  Dims shape = x.shape;
  shape[shape.size() - 1] = weight.shape()[0];
  const TestTensor input(context, setup.x_type, x, setup.x);
  const TestTensor out(context, setup.out_type, shape, setup.out);
  std::optional<TestTensor> offsets;
  TernaryLinearOptions options{.activations = setup.activations};
  if (bias) options.bias = offsets.emplace(context, setup.bias_type, *bias, setup.bias).view();
  with_scratch(
      context, ternary_linear_scratch(context, input, weight, options),
      [&](Scratch scratch) { ternary_linear(context, input, weight, out, scratch, options); });
  return out.read();
}

Values LinearProblem::reference(Activations activations) const {
  Values out = matmul(activations == Activations::kInt8 ? quantised(x) : x, dense_of(trits, scale));
  for (int64_t i = 0; bias && i < out.size(); ++i) out.data[i] += bias->data[i % bias->size()];
  return out;
}

}  // namespace trine::test
