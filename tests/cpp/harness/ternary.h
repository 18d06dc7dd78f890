// Ternary linear problems, their float64 reference, and their placement on a device.
#pragma once

#include <optional>

#include "harness/targets.h"
#include "trine/ternary.h"

namespace trine::test {

// `scale` has shape [], [N] or [N, groups].
TernaryWeight make_weight(const Context& context, const Values& trits,
                          const Values& scale = Values::filled({}, 1));
Values trits_of(const TernaryWeight& weight);
Values scale_of(const TernaryWeight& weight);
// trits * scale, [N, K].
Values dense_of(const Values& trits, const Values& scale);

// x [..., K] @ weight [N, K].T
Values matmul(const Values& x, const Values& weight);
// So many rows, which are those of the matrix over and over.
Values cycled(const Values& matrix, int64_t rows);

struct LinearSetup {
  DType x_type = DType::kF32;
  Activations activations = Activations::kFloat;
  DType out_type = x_type;
  DType bias_type = x_type;
  Layout x{};
  Layout out{};
  Layout bias{};
};

// One for each kind of operand that the kernels multiply.
inline const LinearSetup kOperands[] = {
    {DType::kF32}, {DType::kF16}, {DType::kBF16}, {DType::kF32, Activations::kInt8}};

std::ostream& operator<<(std::ostream& stream, const LinearSetup& setup);

Values run_linear(const Context& context, const Values& x, const TernaryWeight& weight,
                  const LinearSetup& setup = {}, const std::optional<Values>& bias = {});

struct LinearProblem {
  Values reference(Activations activations) const;
  Values run(const Context& context, const LinearSetup& setup) const {
    return run_linear(context, x, make_weight(context, trits, scale), setup, bias);
  }

  Values x, trits;
  Values scale = Values::filled({}, 1);
  std::optional<Values> bias{};
};

}  // namespace trine::test
