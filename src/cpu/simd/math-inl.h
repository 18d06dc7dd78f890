// Vectorised f32 math functions that are correct for every input. Highway's own are valid only
// within a range, and do not propagate NaN.
#if defined(TRINE_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_MATH_INL_H
#undef TRINE_CPU_MATH_INL_H
#else
#define TRINE_CPU_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <numbers>

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

inline constexpr bool kIsX86Simd = (HWY_TARGET & (HWY_SSE4 | HWY_AVX2 | HWY_AVX3)) != 0;

HWY_INLINE Vector keep_nan(Vector x, Vector result) {
  return hn::IfThenElse(hn::IsNaN(x), x, result);
}

// These keep a NaN, as x86's own minimum and maximum do if it is their second operand.
HWY_INLINE Vector at_most(Vector x, float bound) {
  if constexpr (kIsX86Simd) return hn::Min(splat(bound), x);
  return hn::IfThenElse(hn::Gt(x, splat(bound)), splat(bound), x);
}
HWY_INLINE Vector at_least(Vector x, float bound) {
  if constexpr (kIsX86Simd) return hn::Max(splat(bound), x);
  return hn::IfThenElse(hn::Lt(x, splat(bound)), splat(bound), x);
}

// Horner's rule. The coefficients run from the highest power to the constant term.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float first, Rest... rest) {
  Vector sum = splat(first);
  ((sum = hn::MulAdd(sum, x, splat(rest))), ...);
  return sum;
}

// The range reduction of exp: x = n * ln 2 + rest. It is valid while 2^n is a normal f32.
struct Reduced {
  Vector power;  // 2^n
  Vector rest;
};

HWY_INLINE Reduced reduce_by_ln2(Vector x) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits. The extra 127 is the
  // exponent bias of f32.
  const Vector magic = splat(0x1.8p23F + 127);
  const Vector shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), magic);
  return {hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, shifted))),
          hn::NegMulAdd(hn::Sub(shifted, magic), splat(std::numbers::ln2_v<float>), x)};
}

// (exp(r) - 1 - r) / r^2 for a reduced r. This is a minimax polynomial, whose error is far below
// the rounding error.
HWY_INLINE Vector exp_tail(Vector r) {
  return polynomial(r, 0.0013814467F, 0.008368781F, 0.041668393F, 0.1666652F, 0.49999994F);
}

HWY_INLINE Vector exp_of_reduced(Vector r) {
  return hn::MulAdd(hn::MulAdd(exp_tail(r), r, splat(1)), r, splat(1));
}

// exp(x) for x <= 0 or NaN, as softmax needs it. Subnormal results are flushed to 0, because they
// would slow down the arithmetic that follows.
HWY_INLINE Vector exp_of_negative(Vector x) {
  const auto [power, r] = reduce_by_ln2(x);
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87.0F)), hn::Mul(exp_of_reduced(r), power));
}

// exp(x) - 1, for an x at which 2^n is a normal f32. To avoid cancellation near 0, it is computed
// as 2^n * (exp(r) - 1) + (2^n - 1).
HWY_INLINE Vector expm1_of_moderate(Vector x) {
  const auto [power, r] = reduce_by_ln2(x);
  return hn::MulAdd(power, hn::MulAdd(hn::Mul(r, r), exp_tail(r), r), hn::Sub(power, splat(1)));
}

// The sigmoid of x, given exp(-|x|).
HWY_INLINE Vector sigmoid_from(Vector x, Vector small) {
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(splat(1), small));
}

// This takes Highway's exp, although ours is faster, because its last bits decide which text a seed
// gives.
HWY_INLINE Vector silu(Vector x) {
  return hn::Mul(x, sigmoid_from(x, hn::Exp(kF32, hn::Max(hn::Neg(hn::Abs(x)), splat(-105)))));
}

// tanh |x| = e / (e + 2), where e = exp(2|x|) - 1. Beyond |x| = 10 the result rounds to 1, so x is
// clamped there and the exponential cannot overflow.
HWY_INLINE Vector tanh(Vector x) {
  const Vector e = expm1_of_moderate(at_most(hn::Abs(hn::Add(x, x)), 20));
  return hn::CopySign(hn::Div(e, hn::Add(e, splat(2))), x);
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
