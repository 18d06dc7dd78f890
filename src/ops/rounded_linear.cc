#include "ops/rounded_linear.h"

#include "core/check.h"
#include "ops/packed_weight.h"
#include "runtime/backend.h"
#include "runtime/training_kernels.h"

namespace trine {
namespace {

constexpr const char* kOp = "BitLinear";

RoundedLinearKernels& kernels_of(const OpCheck& check, const Context& context) {
  RoundedLinearKernels* kernels = Backend::of(context).rounded_linear();
  if (kernels == nullptr) check.fail("this kernel needs a GPU, got ", context.device());
  return *kernels;
}

void check_quantized(const OpCheck& check, const QuantizedRows& x, int64_t rows, int64_t columns) {
  const int64_t padded = round_up(columns, kPackedColumnMultiple);
  check.shape("codes", x.codes, {rows, padded}, "[M, K rounded up to 128]");
  check.shape("units", x.units, {rows}, "[M]");
  if (rows > int64_t{1} << 30) check.fail("x must have at most 2^30 rows, got ", rows);
  const bool dense = rows <= 1 || (x.codes.stride(0) == padded && x.units.stride(0) == 1);
  if (rows > 0 && !(dense && is_aligned(rows_of(x.codes), 16))) {
    check.fail("the codes and units of x must be contiguous, and aligned to 16 bytes");
  }
}

void check_weight(const OpCheck& check, const Tensor& weight) {
  check.rank("weight", weight, 2, "[N, K]");
  if (weight.elements() == 0) check.fail("weight must not be empty, got shape ", weight.shape());
  check_weight_size(2, weight.size(0), weight.size(1));
}

}  // namespace

void quantize_rows(const Context& context, const Tensor& x, const QuantizedRows& out) {
  OpCheck check(kOp, context.device());
  check.floats("x", x);
  check.rank("x", x, 2, "[M, K]");
  check_quantized(check, out, x.size(0), x.size(1));
  check.typed_output("codes", out.codes, DType::kI8);
  check.typed_output("units", out.units, DType::kF32);
  if (x.size(0) == 0) return;
  kernels_of(check, context)
      .quantize_rows({rows_of(x), static_cast<int8_t*>(out.codes.data()),
                      static_cast<float*>(out.units.data())});
}

void rounded_linear(const Context& context, const QuantizedRows& x, const Tensor& weight,
                    const std::optional<Tensor>& bias, const Tensor& out, const Tensor& scale,
                    Scratch scratch) {
  OpCheck check(kOp, context.device());
  check.typed("codes", x.codes, DType::kI8);
  check.typed("units", x.units, DType::kF32);
  check.floats("weight", weight);
  check_weight(check, weight);
  if (bias) {
    check.floats("bias", *bias);
    check.shape("bias", *bias, {weight.size(0)}, "[N]");
  }
  check_quantized(check, x, x.units.elements(), weight.size(1));
  check.shape("out", out, {x.units.size(0), weight.size(0)}, "[M, N]");
  check.float_output("out", out);
  check.shape("scale", scale, {}, "[]");
  check.typed_output("scale", scale, DType::kF32);
  RoundedLinearKernels& kernels = kernels_of(check, context);
  const size_t needed = kernels.rounded_linear_scratch(weight.size(0), weight.size(1));
  kernels.rounded_linear({.weight = rows_of(weight),
                          .out = rows_of(out),
                          .codes = static_cast<const int8_t*>(x.codes.data()),
                          .units = static_cast<const float*>(x.units.data()),
                          .bias = bias ? floats_of(*bias) : Floats(),
                          .scale = static_cast<float*>(scale.data())},
                         check.scratch(scratch, needed));
}

size_t rounded_linear_scratch(const Context& context, const Tensor& weight) {
  const OpCheck check(kOp, context.device());
  check_weight(check, weight);
  return with_alignment_slack(
      kernels_of(check, context).rounded_linear_scratch(weight.size(0), weight.size(1)));
}

}  // namespace trine
