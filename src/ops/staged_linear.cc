// The public linear layer on a dense weight. The kernels behind dense_linear take only plain
// matrices, and on the GPU only operands of one type. Any other operand is first copied to scratch.
// Likewise the product waits there in f32, if a bias is to be added or the kernels cannot write
// `out`. So a result is rounded only once.
#include <algorithm>
#include <optional>

#include "ops/decoder_ops.h"
#include "ops/linear_checks.h"
#include "runtime/backend.h"
#include "trine/expr.h"
#include "trine/linear.h"

namespace trine {
namespace {

constexpr const char* kOp = "linear";
constexpr int kMostInstructions = 8;  // Of the formulas below, and of add.

const Fused& copy_formula() {
  static const Fused kFormula(kOp, 1, {Expr::argument(0)});
  return kFormula;
}

// Gives 0 for any value, NaN included.
const Fused& clear_formula() {
  static const Fused kFormula(kOp, 1, {abs(Expr::argument(0)) < 0.0F});
  return kFormula;
}

// Whether the rows of a tensor [..., width] are contiguous, evenly spaced and in order.
bool is_matrix(const Tensor& tensor) {
  const Rows rows = rows_of(tensor);
  return rows.axes == 1 && rows.step == 1 && (rows.count <= 1 || rows.strides[0] >= rows.width);
}

Tensor as_matrix(const Tensor& tensor) {
  const Rows rows = rows_of(tensor);
  const int64_t stride = rows.count > 1 ? rows.strides[0] : rows.width;
  return {tensor.data(), tensor.dtype(), {rows.count, rows.width}, {stride, 1}, tensor.device()};
}

// Where the staged tensors lie in scratch. The size must not depend on the strides of x or on
// `out`, so those two always have room.
class Staging {
 public:
  Staging(const OpCheck& check, const Context& context, const Tensor& x, const Tensor& weight,
          const LinearOptions& options)
      : context_(context) {
    if (options.activations != Activations::kFloat) {
      check.fail("int8 activations need a TernaryWeight or an IntWeight, got a dense weight");
    }
    check.rank("the weight", weight, 2, "[N, K]");
    check_linear_input(check, x, weight.shape());
    const bool widens = context.device().is_cuda() && x.dtype() != weight.dtype();
    x_ = reserve(widens ? DType::kF32 : x.dtype(), x.shape());
    const DType weight_type = widens ? DType::kF32 : weight.dtype();
    const bool is_ready = weight_type == weight.dtype() && is_matrix(weight);
    weight_ = reserve(weight_type, is_ready ? Dims{0} : weight.shape());
    product_ = reserve(DType::kF32, linear_result_shape(x, weight.shape()));

    const Tensor matrix(nullptr, x_.dtype, {rows_of(x).count, weight.size(1)}, context.device());
    const size_t for_formulas = Backend::of(context).expr().fused_scratch(kMostInstructions, 0);
    kernel_bytes_ =
        std::max(dense_linear_scratch(context, matrix), with_alignment_slack(for_formulas));
  }

  size_t bytes() const { return staged_bytes_ + kernel_bytes_; }

  void run(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
           const Tensor& out, std::byte* scratch) {
    start_ = scratch;
    const Tensor product = placed(product_);
    if (x.elements() == 0) {
      clear_formula()(context_, {product}, {product}, rest());
    } else {
      const bool has_kernel_type =
          !context_.device().is_cuda() || out.dtype() == x_.dtype || out.dtype() == DType::kF32;
      const bool is_direct = !bias && has_kernel_type && is_matrix(out);
      dense_linear(context_, operand(x, x_), {operand(weight, weight_)},
                   as_matrix(is_direct ? out : product), rest());
      if (is_direct) return;
    }
    bias ? add(context_, product, *bias, out, rest())
         : copy_formula()(context_, {product}, {out}, rest());
  }

 private:
  struct Room {
    DType dtype = DType::kF32;
    Dims shape;
    size_t offset = 0;
  };

  Room reserve(DType dtype, const Dims& shape) {
    const Room room{dtype, shape, staged_bytes_};
    const int64_t size = Tensor(nullptr, dtype, shape).elements() * size_of(dtype);
    staged_bytes_ += round_up(size, int64_t{kScratchAlignment});
    return room;
  }

  Tensor placed(const Room& room) const {
    return {start_ == nullptr ? start_ : start_ + room.offset, room.dtype, room.shape,
            context_.device()};
  }

  Scratch rest() const { return {start_ + staged_bytes_, kernel_bytes_}; }

  Tensor operand(const Tensor& given, const Room& room) const {
    if (is_matrix(given) && given.dtype() == room.dtype) return as_matrix(given);
    copy_formula()(context_, {given}, {placed(room)}, rest());
    return as_matrix(placed(room));
  }

  const Context& context_;
  Room x_, weight_, product_;
  size_t staged_bytes_ = 0;
  size_t kernel_bytes_ = 0;
  std::byte* start_ = nullptr;
};

}  // namespace

void linear(const Context& context, const Tensor& x, const Tensor& weight, const Tensor& out,
            Scratch scratch, const LinearOptions& options) {
  OpCheck check(kOp, context.device());
  check.floats("x", x);
  check.floats("the weight", weight);
  Staging staging(check, context, x, weight, options);
  check_linear_output(check, x, weight.shape(), options.bias, out);
  if (out.elements() == 0) return;
  staging.run(x, weight, options.bias, out, check.scratch(scratch, staging.bytes()));
}

size_t linear_scratch(const Context& context, const Tensor& x, const Tensor& weight,
                      const LinearOptions& options) {
  return with_alignment_slack(
      Staging({kOp, context.device()}, context, x, weight, options).bytes());
}

}  // namespace trine
