// The elementary functions of fused expressions, on vectors of f32. Each is within a few ULP for
// every input, whereas Highway's own are valid only within a range, and do not propagate NaN. The
// polynomials are minimax fits, whose error is below the rounding error.
//
// AVX-512 takes its own instructions where they save much: it can split and scale an exponent in
// one step, and its square root and division are no faster for each lane than AVX2's.
#if defined(TRINE_CPU_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_FUNCTIONS_INL_H
#undef TRINE_CPU_FUNCTIONS_INL_H
#else
#define TRINE_CPU_FUNCTIONS_INL_H
#endif

#include <cmath>
#include <numbers>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
// Adding one of these rounds to an integer, and leaves it in the low bits.
inline constexpr float kRoundsF32 = 0x1.8p23F;
inline constexpr double kRoundsF64 = 0x1.8p52;

inline constexpr hn::ScalableTag<double> kF64;
using Doubles = hn::Vec<hn::ScalableTag<double>>;

// Applies a function of doubles to vectors of f32, and rounds its result.
template <class Function, class... Vectors>
HWY_INLINE Vector in_f64(const Function& function, Vectors... inputs) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  // Here Highway's own demotion saturates, where it should overflow.
  float lanes[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) {
    lanes[i] =
        static_cast<float>(hn::GetLane(function(hn::Set(kF64, hn::ExtractLane(inputs, i))...)));
  }
  return load(lanes);
#else
  const hn::Rebind<float, hn::ScalableTag<double>> half;
  const Doubles lower = function(hn::PromoteTo(kF64, hn::LowerHalf(half, inputs))...);
  const Doubles upper = function(hn::PromoteTo(kF64, hn::UpperHalf(half, inputs))...);
  return hn::Combine(kF32, hn::DemoteTo(half, upper), hn::DemoteTo(half, lower));
#endif
}

template <class... Rest>
HWY_INLINE Doubles polynomial(Doubles x, double first, Rest... rest) {
  Doubles sum = hn::Set(kF64, first);
  ((sum = hn::MulAdd(sum, x, hn::Set(kF64, rest))), ...);
  return sum;
}

HWY_INLINE Vector maximum(Vector a, Vector b) {
  return keep_nan(a, hn::IfThenElse(hn::Gt(a, b), a, b));
}
HWY_INLINE Vector minimum(Vector a, Vector b) {
  return keep_nan(a, hn::IfThenElse(hn::Lt(a, b), a, b));
}

HWY_INLINE Vector sign(Vector x) {
  return hn::IfThenZeroElse(hn::Eq(x, splat(0)), keep_nan(x, hn::CopySign(splat(1), x)));
}

// x = n * ln 2 + rest, for any x at which exp is neither 0 nor infinite in f32.
struct ExpParts {
  explicit HWY_INLINE ExpParts(Vector x) {
    const Vector held = at_most(at_least(x, -105), 90);
    shifted = hn::MulAdd(held, splat(std::numbers::log2e_v<float>), splat(kRoundsF32));
    n = hn::Sub(shifted, splat(kRoundsF32));
    // ln 2 is split so that the first product is exact.
    rest = hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), held));
  }

  // y * 2^n
  HWY_INLINE Vector scale(Vector y) const {
#if HWY_TARGET == HWY_AVX3
    return Vector{_mm512_scalef_ps(y.raw, n.raw)};
#else
    // 2^n may be out of range, but its two halves are not. The shift drops kRoundsF32's bits.
    const auto twice_biased = hn::Add(hn::BitCast(kU32, shifted), hn::Set(kU32, 2 * 127));
    const auto half = hn::ShiftRight<1>(twice_biased);
    return hn::Mul(hn::Mul(y, hn::BitCast(kF32, hn::ShiftLeft<23>(half))),
                   hn::BitCast(kF32, hn::ShiftLeft<23>(hn::Sub(twice_biased, half))));
#endif
  }

  Vector shifted, n, rest;
};

HWY_INLINE Vector exp(Vector x) {
  const ExpParts parts(x);
  return parts.scale(exp_of_reduced(parts.rest));
}

HWY_INLINE Vector expm1(Vector x) {
  const ExpParts parts(at_least(x, -18));  // From there down the result rounds to -1.
  const Vector r = parts.rest;
  const Vector rise = hn::MulAdd(hn::Mul(r, r), exp_tail(r), r);
  const Vector power = parts.scale(splat(1));
  const Vector near = hn::CopySign(hn::MulAdd(power, rise, hn::Sub(power, splat(1))), x);
  // Far up, the 1 is lost in rounding, and 2^n alone may overflow.
  return hn::IfThenElse(hn::Gt(x, splat(18)), parts.scale(hn::Add(rise, splat(1))), near);
}

HWY_INLINE Vector sigmoid(Vector x) { return sigmoid_from(x, exp(hn::Or(x, splat(-0.0F)))); }

// erf |x| = 1 - exp(|x| * p(|x|)), which expm1 keeps accurate near 0. From 4 on it rounds to 1.
HWY_INLINE Vector erf(Vector x) {
  const Vector size = at_most(hn::Abs(x), 4);
  const Vector p = polynomial(size, -3.0674815e-5F, 0.00031660096F, -0.0010957697F, -0.00038478797F,
                              0.019421885F, -0.10283941F, -0.6366144F, -1.1283792F);
  return hn::CopySign(expm1_of_moderate(hn::Mul(size, p)), x);
}

// x = 2^exponent * (1 + fraction), with 1 + fraction between sqrt(1/2) and sqrt(2). The exponent is
// infinite for 0 and infinity, and NaN for a negative x or NaN. The fraction is always finite.
struct LogParts {
  explicit HWY_INLINE LogParts(Vector x) {
    const auto above_least = hn::Sub(hn::BitCast(kU32, x), hn::Set(kU32, 0x00800000));
    if (HWY_LIKELY(hn::AllTrue(kU32, hn::Lt(above_least, hn::Set(kU32, 0x7F000000))))) {
      split_normal(x);
      return;
    }
    const auto is_subnormal = hn::Lt(x, splat(0x1p-126F));
    split_normal(hn::IfThenElse(is_subnormal, hn::Mul(x, splat(0x1p24F)), x));
    exponent = hn::Sub(exponent, hn::IfThenElseZero(is_subnormal, splat(24)));
    exponent = hn::IfThenElse(hn::Eq(x, splat(kInfinity)), x, exponent);
    exponent = hn::IfThenElse(hn::Gt(x, splat(0)), exponent,
                              hn::IfThenElse(hn::Eq(x, splat(0)), splat(-kInfinity), splat(kNan)));
  }

  HWY_INLINE void split_normal(Vector x) {
    const auto bits = hn::BitCast(kU32, x);
    const auto above_root = hn::Sub(bits, hn::BitCast(kU32, splat(0.70710678F)));
    exponent = hn::ConvertTo(kF32, hn::ShiftRight<23>(hn::BitCast(kI32, above_root)));
    const auto scaled = hn::Sub(bits, hn::And(above_root, hn::Set(kU32, 0xFF800000)));
    fraction = hn::Sub(hn::BitCast(kF32, scaled), splat(1));
  }

  Vector exponent, fraction;
};

HWY_INLINE Vector log(Vector x) {
  const auto [exponent, f] = LogParts(x);
  const Vector tail = polynomial(f, 0.087405376F, -0.14309868F, 0.14916763F, -0.1657003F,
                                 0.19962157F, -0.25001785F, 0.33333948F, -0.4999999F);
  return hn::MulAdd(exponent, splat(std::numbers::ln2_v<float>),
                    hn::MulAdd(hn::Mul(f, f), tail, f));
}

// The second term makes up for what 1 + x lost in rounding.
HWY_INLINE Vector log1p(Vector x) {
  const Vector sum = hn::Add(x, splat(1));
  const Vector lost = hn::Div(hn::Sub(x, hn::Sub(sum, splat(1))), sum);
  return hn::CopySign(hn::Add(log(sum), hn::IfThenZeroElse(hn::IsNaN(lost), lost)), x);
}

// 2^(y * log2 |x|), in f64, because the product magnifies the logarithm's error by up to 128. Signs
// and special values are those of C's pow.
HWY_INLINE Vector pow(Vector x, Vector y) {
  const auto [exponent, fraction] = LogParts(hn::Abs(x));
  const auto power = [](Doubles e, Doubles f, Doubles times) HWY_ATTR {
    const Doubles ratio =
        polynomial(f, 0.09972340862593, -0.1706944901427, 0.1716614704956, -0.1785729080795,
                   0.2050565120386, -0.2404907190308, 0.2885763725978, -0.3606735261002,
                   0.4808978802901, -0.7213475202103, 1.442695041824);
    const Doubles product = hn::Mul(times, hn::MulAdd(f, ratio, e));
    const Doubles bound = hn::Set(kF64, 200);
    const Doubles held =
        hn::IfThenElse(hn::Gt(hn::Abs(product), bound), hn::CopySign(bound, product), product);
    const Doubles biased = hn::Set(kF64, kRoundsF64 + 1023);
    const Doubles shifted = hn::Add(held, biased);
    const Doubles rest =
        polynomial(hn::Sub(held, hn::Sub(shifted, biased)), 0.0001535335914442, 0.00133988754414,
                   0.009618437376994, 0.05550332467873, 0.2402264791334, 0.6931472028571, 1.0);
    const hn::ScalableTag<uint64_t> words;
    return hn::Mul(rest, hn::BitCast(kF64, hn::ShiftLeft<52>(hn::BitCast(words, shifted))));
  };
  const auto is_one = hn::Or(hn::Eq(y, splat(0)), hn::Eq(hn::Abs(x), splat(1)));
  const Vector size = hn::IfThenElse(is_one, splat(1), in_f64(power, exponent, fraction, y));
  const auto has_sign = hn::Lt(hn::BitCast(kI32, x), hn::Zero(kI32));
  if (HWY_LIKELY(hn::AllFalse(kI32, has_sign))) return size;

  const auto is_whole = [](Vector v) HWY_ATTR { return hn::Eq(hn::Trunc(v), v); };
  const auto is_odd = hn::AndNot(is_whole(hn::Mul(y, splat(0.5F))), is_whole(y));
  const auto is_negative = hn::And(hn::Lt(x, splat(0)), hn::Gt(x, splat(-kInfinity)));
  return hn::IfThenElse(hn::AndNot(is_whole(y), is_negative), splat(kNan),
                        hn::IfThenElse(is_odd, hn::CopySign(size, x), size));
}

// sin(x + kQuarters * pi / 2). The argument is reduced in f64, by a multiple of pi whose first part
// is exact up to 2^20. Vectors with a larger lane are rare, and take that from the C library.
template <int kQuarters>
HWY_INLINE Vector sine(Vector x) {
  const auto reduce = [](Doubles wide) HWY_ATTR {
    const Doubles phase = hn::Set(kF64, kQuarters / 2.0);
    const Doubles shifted = hn::Add(hn::MulAdd(wide, hn::Set(kF64, std::numbers::inv_pi), phase),
                                    hn::Set(kF64, kRoundsF64));
    const Doubles turns = hn::Sub(hn::Sub(shifted, hn::Set(kF64, kRoundsF64)), phase);
    const Doubles rest = hn::NegMulAdd(turns, hn::Set(kF64, 0x1.0b4611a626331p-33),
                                       hn::NegMulAdd(turns, hn::Set(kF64, 0x1.921fb544p1), wide));
    const hn::ScalableTag<uint64_t> words;
    return hn::Xor(rest, hn::BitCast(kF64, hn::ShiftLeft<63>(hn::BitCast(words, shifted))));
  };
  const Vector r = in_f64(reduce, x);
  const Vector result = hn::Mul(r, polynomial(hn::Mul(r, r), 2.6060538e-6F, -0.00019809768F,
                                              0.008333069F, -0.1666666F, 1.0F));
  const Vector held = at_most(at_least(result, -1), 1);
  const auto is_large = hn::Gt(hn::Abs(x), splat(0x1p20F));
  if (HWY_LIKELY(hn::AllFalse(kF32, is_large))) return held;
  float lanes[kLanes];
  store(x, lanes);
  for (float& lane : lanes) lane = kQuarters == 0 ? std::sin(lane) : std::cos(lane);
  return hn::IfThenElse(is_large, load(lanes), held);
}

#if HWY_TARGET == HWY_AVX3
// Refines an estimate of 14 bits by one step of Halley's method. The estimate is already exact for
// 0, infinity and a negative x, where the step would give NaN.
HWY_INLINE Vector rsqrt(Vector x) {
  const Vector estimate = hn::ApproximateReciprocalSqrt(x);
  const Vector error = hn::NegMulAdd(hn::Mul(x, estimate), estimate, splat(1));
  const Vector step = hn::Mul(error, polynomial(error, 0.375F, 0.5F));
  return hn::IfThenElse(hn::IsNaN(error), estimate, hn::MulAdd(estimate, step, estimate));
}

// One step of Goldschmidt's method, and then a correction by the exact residual.
HWY_INLINE Vector sqrt(Vector x) {
  const Vector estimate = hn::ApproximateReciprocalSqrt(x);
  const Vector rough = hn::Mul(x, estimate);
  const Vector half = hn::Mul(estimate, splat(0.5F));
  const Vector error = hn::NegMulAdd(rough, half, splat(0.5F));
  const Vector root = hn::MulAdd(rough, error, rough);
  const Vector refined =
      hn::MulAdd(hn::NegMulAdd(root, root, x), hn::MulAdd(half, error, half), root);
  // This class is the two zeros and positive infinity, which are their own roots.
  return Vector{_mm512_mask_mov_ps(refined.raw, _mm512_fpclass_ps_mask(x.raw, 0x0E), x.raw)};
}

// With only two vector ports, the number of instructions is the limit, and a rational function
// takes two thirds as many as tanh(). It errs by at most 3.5e-7. At the bound it gives exactly 1,
// and never more below it.
HWY_INLINE Vector quick_tanh(Vector x) {
  constexpr float kBound = 8.071463F;
  const Vector held = at_most(at_least(x, -kBound), kBound);
  const Vector s = hn::Mul(held, held);
  const Vector above =
      polynomial(s, 1.3419638e-8F, 2.0661131e-5F, 0.0034989882F, 0.13383974F, 1.0F);
  const Vector below = polynomial(s, 7.804654e-7F, 0.00032910254F, 0.025890175F, 0.46717295F, 1.0F);
  return hn::Div(hn::Mul(held, above), below);
}
#else
HWY_INLINE Vector quick_tanh(Vector x) { return tanh(x); }

HWY_INLINE Vector sqrt(Vector x) {
#if HWY_TARGET == HWY_SCALAR
  return splat(std::sqrt(hn::GetLane(x)));  // Highway only approximates it here.
#else
  return hn::Sqrt(x);
#endif
}

HWY_INLINE Vector rsqrt(Vector x) { return hn::Div(splat(1), sqrt(x)); }
#endif

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
