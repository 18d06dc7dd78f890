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

HWY_INLINE Vector exp(Vector x) {
  // Clamping changes no result, since exp is already 0 or infinite in f32 at these bounds.
  const Vector held = at_most(at_least(x, -105), 90);
  const Vector magic = splat(0x1.8p23F);
  const Vector shifted = hn::MulAdd(held, splat(std::numbers::log2e_v<float>), magic);
  const Vector n = hn::Sub(shifted, magic);
  // ln 2 is split so that the first product is exact.
  const Vector r =
      hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), held));
  // 2^n may be out of range, but its two halves are not. The shift drops the magic number's bits.
  const auto twice_biased = hn::Add(hn::BitCast(kU32, shifted), hn::Set(kU32, 2 * 127));
  const auto half = hn::ShiftRight<1>(twice_biased);
  const auto power = [](auto biased)
                         HWY_ATTR { return hn::BitCast(kF32, hn::ShiftLeft<23>(biased)); };
  return hn::Mul(hn::Mul(exp_of_reduced(r), power(half)), power(hn::Sub(twice_biased, half)));
}

HWY_INLINE Vector log(Vector x) {
  const Vector outside = hn::IfThenElse(hn::Eq(x, splat(0)), splat(-kInfinity),
                                        splat(std::numeric_limits<float>::quiet_NaN()));
  const Vector inside = hn::IfThenElse(hn::Eq(x, splat(kInfinity)), x, hn::Log(kF32, x));
  return hn::IfThenElse(hn::Gt(x, splat(0)), inside, outside);
}

HWY_INLINE Vector sqrt(Vector x) {
#if HWY_TARGET == HWY_SCALAR
  return splat(std::sqrt(hn::GetLane(x)));  // Highway only approximates it here.
#else
  return hn::Sqrt(x);
#endif
}

// The sigmoid of x, given exp(-|x|).
HWY_INLINE Vector sigmoid_from(Vector x, Vector small) {
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(splat(1), small));
}

HWY_INLINE Vector sigmoid(Vector x) { return sigmoid_from(x, exp(hn::Neg(hn::Abs(x)))); }

// This takes Highway's exp, although ours is faster, because its last bits decide which text a seed
// gives.
HWY_INLINE Vector silu(Vector x) {
  return hn::Mul(x, sigmoid_from(x, hn::Exp(kF32, hn::Max(hn::Neg(hn::Abs(x)), splat(-105)))));
}

// tanh |x| = e / (e + 2), where e = exp(2|x|) - 1. To avoid cancellation near 0, e is computed as
// 2^n * (exp(r) - 1) + (2^n - 1). Beyond |x| = 10 the result rounds to 1, so x is clamped there and
// the exponential cannot overflow.
HWY_INLINE Vector tanh(Vector x) {
  const auto [power, r] = reduce_by_ln2(at_most(hn::Abs(hn::Add(x, x)), 20));
  const Vector e =
      hn::MulAdd(power, hn::MulAdd(hn::Mul(r, r), exp_tail(r), r), hn::Sub(power, splat(1)));
  return hn::CopySign(hn::Div(e, hn::Add(e, splat(2))), x);
}

// For |x| < 1 this uses the Taylor series, which keeps the relative error small near 0. Elsewhere
// it uses formula 7.1.26 of Abramowitz and Stegun.
HWY_INLINE Vector erf(Vector x) {
  const Vector size = hn::Abs(x);
  const Vector square = hn::Mul(x, x);
  const Vector series =
      polynomial(square, 1 / 76204800.0F, -1.0F / 6894720, 1.0F / 685440, -1.0F / 75600,
                 1.0F / 9360, -1.0F / 1320, 1.0F / 216, -1.0F / 42, 1.0F / 10, -1.0F / 3, 1.0F);
  const Vector near = hn::Mul(hn::Mul(size, splat(2 * std::numbers::inv_sqrtpi_v<float>)), series);
  const Vector t = hn::Div(splat(1), hn::MulAdd(size, splat(0.3275911F), splat(1)));
  const Vector tail =
      polynomial(t, 1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0.0F);
  const Vector far = hn::NegMulAdd(tail, exp_of_negative(hn::Neg(square)), splat(1));
  return hn::CopySign(hn::IfThenElse(hn::Lt(size, splat(1)), near, far), x);
}

HWY_INLINE Vector maximum(Vector a, Vector b) {
  return keep_nan(a, hn::IfThenElse(hn::Gt(a, b), a, b));
}
HWY_INLINE Vector minimum(Vector a, Vector b) {
  return keep_nan(a, hn::IfThenElse(hn::Lt(a, b), a, b));
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
