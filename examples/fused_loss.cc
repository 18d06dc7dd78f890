// Computes the Huber loss and its gradient in one fused expression, and checks the loss against a
// plain loop.
#include <trine/expr.h>

#include <cmath>
#include <cstdio>
#include <vector>

int main() {
  using trine::DType, trine::Expr, trine::Tensor;
  constexpr int kCount = 1000;
  constexpr float kDelta = 0.5F;

  const Expr error = Expr::argument(0) - Expr::argument(1);
  const Expr delta = Expr::argument(2);
  const Expr slope = minimum(maximum(error, -delta), delta);
  const trine::Fused huber("huber", 3, {(slope * (error - slope / 2)).sum(), slope});

  std::vector<float> x(kCount), target(kCount, 0.25F), gradient(kCount);
  for (int i = 0; i < kCount; ++i) x[i] = std::sin(static_cast<float>(i));
  const auto view = [](std::vector<float>& v) { return Tensor(v.data(), DType::kF32, {kCount}); };
  float loss = 0;

  const trine::Context context;
  const std::vector<trine::FusedArgument> arguments{view(x), view(target), kDelta};
  std::vector<std::byte> scratch(huber.scratch(context, arguments));
  huber(context, arguments, {Tensor(&loss, DType::kF32, {}), view(gradient)}, scratch);

  double expected = 0;
  for (int i = 0; i < kCount; ++i) {
    const double distance = std::abs(x[i] - target[i]);
    expected += distance < kDelta ? distance * distance / 2 : kDelta * (distance - kDelta / 2);
  }
  std::printf("loss %g, expected %g; gradient[0] %g\n", loss, expected, gradient[0]);
  return std::abs(loss - expected) < 1e-5 * expected ? 0 : 1;
}
