// Kernel fusion: build a formula of elementwise ops and reductions from Expr values, and run it as
// a Fused. A few ready-made formulas follow at the end.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "trine/context.h"
#include "trine/export.h"
#include "trine/tensor.h"

namespace trine {

namespace detail {
struct ExprNode;
class FusedFunction;
}  // namespace detail

struct ReduceOptions {
  // The axes to reduce. Negative ones count from the end, and an empty list means all axes.
  std::vector<int> axes{};
  // Keeps each reduced axis with size 1, as in NumPy.
  bool keepdims = false;
};

// A symbolic value in a formula. It has no shape or dtype until the formula is called, and then
// follows NumPy's rules for broadcasting and NaN.
//
// Intermediate values are computed in f32. The dtype of a sum or a mean is f32. Any other result
// has the promoted dtype of its tensor inputs; scalars do not take part in promotion.
//
// Integer tensors, and booleans as kU8, are converted to f32 as they are read, which is exact up to
// 2^24. They take no part in promotion either, and a result that is made only of them is f32.
class TRINE_API Expr {
 public:
  Expr(float constant);
  // The formula's argument at this index. A call may pass a tensor or a scalar for it.
  static Expr argument(int index);

  // Rounds the value to f32, f16 or bf16.
  Expr astype(DType dtype) const;
  Expr sum(const ReduceOptions& options = {}) const;
  Expr mean(const ReduceOptions& options = {}) const;
  Expr max(const ReduceOptions& options = {}) const;
  Expr min(const ReduceOptions& options = {}) const;
  // The index of the first largest element, or of the first NaN, as int32. Several axes count as
  // one, in row-major order. They may have at most 2^24 elements.
  Expr argmax(const ReduceOptions& options = {}) const;

 private:
  friend struct detail::ExprNode;
  explicit Expr(std::shared_ptr<const detail::ExprNode> node);

  std::shared_ptr<const detail::ExprNode> node_;
};

TRINE_API Expr operator-(const Expr& x);
TRINE_API Expr operator+(const Expr& a, const Expr& b);
TRINE_API Expr operator-(const Expr& a, const Expr& b);
TRINE_API Expr operator*(const Expr& a, const Expr& b);
TRINE_API Expr operator/(const Expr& a, const Expr& b);
// Comparisons give 1 or 0. A scalar is first rounded to the dtype of what it is compared with.
TRINE_API Expr operator<(const Expr& a, const Expr& b);
TRINE_API Expr operator<=(const Expr& a, const Expr& b);
TRINE_API Expr operator>(const Expr& a, const Expr& b);
TRINE_API Expr operator>=(const Expr& a, const Expr& b);
TRINE_API Expr operator==(const Expr& a, const Expr& b);
TRINE_API Expr operator!=(const Expr& a, const Expr& b);
// These are logical: any value but 0 is true, and they give 1 or 0. They refuse signed integers.
TRINE_API Expr operator~(const Expr& x);
TRINE_API Expr operator&(const Expr& a, const Expr& b);
TRINE_API Expr operator|(const Expr& a, const Expr& b);

TRINE_API Expr abs(const Expr& x);
TRINE_API Expr sign(const Expr& x);
TRINE_API Expr round(const Expr& x);  // Ties go to the even neighbour.
TRINE_API Expr floor(const Expr& x);
TRINE_API Expr ceil(const Expr& x);
TRINE_API Expr exp(const Expr& x);
TRINE_API Expr log(const Expr& x);
TRINE_API Expr expm1(const Expr& x);
TRINE_API Expr log1p(const Expr& x);
TRINE_API Expr sin(const Expr& x);
TRINE_API Expr cos(const Expr& x);
TRINE_API Expr sqrt(const Expr& x);
TRINE_API Expr rsqrt(const Expr& x);
TRINE_API Expr tanh(const Expr& x);
TRINE_API Expr sigmoid(const Expr& x);
TRINE_API Expr erf(const Expr& x);
TRINE_API Expr pow(const Expr& base, const Expr& exponent);
TRINE_API Expr maximum(const Expr& a, const Expr& b);
TRINE_API Expr minimum(const Expr& a, const Expr& b);
// minimum(maximum(x, low), high). Pass an infinity to leave one side open.
TRINE_API Expr clamp(const Expr& x, const Expr& low, const Expr& high);
// The value of x, through which no gradient flows.
TRINE_API Expr stop_gradient(const Expr& x);
// Selects a where the condition is not 0, and b elsewhere.
TRINE_API Expr where(const Expr& condition, const Expr& a, const Expr& b);

using FusedArgument = std::variant<Tensor, float>;

// A formula that runs as fused kernels, as few as its reductions allow. Threads may share one, and
// its copies share the compiled kernels. It may have at most 4,096 distinct nodes, 64 arguments and
// 32 results.
class TRINE_API Fused {
 public:
  // `arguments` is the number of arguments, and `name` is the prefix of error messages.
  Fused(const std::string& name, int arguments, const std::vector<Expr>& results);

  // Infers the dtype and shape of each result, and returns them as contiguous tensors with no data.
  std::vector<Tensor> results(const std::vector<FusedArgument>& arguments) const;
  // The bytes of scratch that a call needs with these arguments, or with any of smaller sizes.
  // Their data is not read.
  size_t scratch(const Context& context, const std::vector<FusedArgument>& arguments) const;
  // Runs the formula. An output may have any float dtype, but that of argmax is int32. An
  // elementwise formula may run in place, if the output is exactly the same view as an argument. On
  // the GPU, the first call with a new combination of dtypes or a new kind of memory layout
  // compiles a kernel.
  void operator()(const Context& context, const std::vector<FusedArgument>& arguments,
                  const std::vector<Tensor>& outputs, Scratch scratch) const;
  // A human-readable list of the kernels that a call with contiguous outputs would run, with their
  // source.
  std::string explain(const Context& context, const std::vector<FusedArgument>& arguments) const;

 private:
  friend class detail::FusedFunction;
  std::shared_ptr<const detail::FusedFunction> function_;
};

// out = a + b
TRINE_API void add(const Context& context, const Tensor& a, const Tensor& b, const Tensor& out,
                   Scratch scratch);
TRINE_API size_t add_scratch(const Context& context, const Tensor& a, const Tensor& b);

// An L1 loss after tanh: y = tanh(x), diff = y - target, and the scalar loss = sum(abs(diff)).
struct TanhL1Outputs {
  Tensor y, diff, loss;
};

TRINE_API void tanh_l1(const Context& context, const Tensor& x, const Tensor& target,
                       const TanhL1Outputs& out, Scratch scratch);
TRINE_API size_t tanh_l1_scratch(const Context& context, const Tensor& x, const Tensor& target);

// The terms of a least-squares GAN loss. For each input x of a and b, with n elements:
//   sq_x = (x - label)^2 and grad_x = g * (x - label) / n.
struct LsganOutputs {
  Tensor sq_a, sq_b, grad_a, grad_b;
};

struct LsganOptions {
  float label = 1;
};

TRINE_API void lsgan(const Context& context, const Tensor& a, const Tensor& b, const Tensor& g,
                     const LsganOutputs& out, Scratch scratch, const LsganOptions& options = {});
TRINE_API size_t lsgan_scratch(const Context& context, const Tensor& a, const Tensor& b,
                               const Tensor& g);

}  // namespace trine
