// The f32 vector type of the CPU kernels, with loads and stores that convert from and to the other
// float types. Like every -inl.h file, this is compiled once for each Highway target, which is why
// its include guard toggles.
#if defined(TRINE_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_SIMD_INL_H
#undef TRINE_CPU_SIMD_INL_H
#else
#define TRINE_CPU_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/floats.h"
#include "core/views.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Scalable targets are not built, so the number of lanes is a constant and vectors fit in arrays.
inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
inline constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kU16;
inline constexpr hn::Rebind<uint8_t, hn::ScalableTag<float>> kU8;
using Vector = hn::Vec<hn::ScalableTag<float>>;
inline constexpr int64_t kLanes = hn::MaxLanes(hn::ScalableTag<float>());
inline constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;
inline constexpr bool kConvertsF16 = kHas32Registers || HWY_TARGET == HWY_AVX2;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE float sum_of(Vector v) { return hn::GetLane(hn::SumOfLanes(kF32, v)); }
// The horizontal maximum. It may ignore a NaN.
HWY_INLINE float max_of(Vector v) {
#if HWY_TARGET == HWY_EMU128
  // Here Highway starts from the lowest finite number, and so never gives minus infinity.
  if (hn::AllTrue(kF32, hn::Eq(v, splat(-kInfinity)))) return -kInfinity;
#endif
  return hn::GetLane(hn::MaxOfLanes(kF32, v));
}

HWY_INLINE Vector load(const float* from) { return hn::LoadU(kF32, from); }

HWY_INLINE Vector load(const BF16* from) {
  return hn::BitCast(kF32, hn::ShiftLeft<16>(hn::PromoteTo(kU32, hn::LoadU(kU16, &from->bits))));
}

HWY_INLINE Vector load(const F16* from) {
  if constexpr (kConvertsF16) {
    const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
    return hn::PromoteTo(kF32, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
  } else {
    // This converts by hand, because Highway's emulation gets infinity and NaN wrong.
    const auto bits = hn::PromoteTo(kI32, hn::LoadU(kU16, &from->bits));
    const auto magnitude = hn::And(bits, hn::Set(kI32, 0x7FFF));
    const auto rebias = hn::IfThenElse(hn::Gt(magnitude, hn::Set(kI32, 0x7BFF)),
                                       hn::Set(kI32, 0x70000000), hn::Set(kI32, 0x38000000));
    const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), rebias);
    const auto tiny = hn::BitCast(kI32, hn::Mul(hn::ConvertTo(kF32, magnitude), splat(0x1p-24F)));
    const auto value = hn::IfThenElse(hn::Lt(magnitude, hn::Set(kI32, 0x400)), tiny, normal);
    return hn::BitCast(kF32, hn::Or(value, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
  }
}

HWY_INLINE void store(Vector v, float* to) { hn::StoreU(v, kF32, to); }

// Highway's own demotion truncates; this rounds to nearest, ties to even.
HWY_INLINE void store(Vector v, BF16* to) {
  const auto bits = hn::BitCast(kU32, v);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(bits, hn::Add(odd, hn::Set(kU32, 0x7FFF))));
  const auto result =
      hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(v)), hn::Set(kU32, 0x7FC0), rounded);
  hn::StoreU(hn::DemoteTo(kU16, hn::BitCast(kI32, result)), kU16, &to->bits);
}

HWY_INLINE void store(Vector v, F16* to) {
  if constexpr (kConvertsF16) {
    const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
    hn::StoreU(hn::DemoteTo(halves, v), halves, reinterpret_cast<hwy::float16_t*>(to));
  } else {
    float lanes[kLanes];
    store(v, lanes);
    for (int64_t lane = 0; lane < kLanes; ++lane) to[lane] = F16(lanes[lane]);
  }
}

// This rounds and saturates exactly as F8's constructor does.
HWY_INLINE void store(Vector v, F8* to) {
  const auto magnitude = hn::BitCast(kI32, hn::Abs(v));
  const auto held = hn::Min(magnitude, hn::BitCast(kI32, splat(448.0F)));
  const auto odd = hn::And(hn::ShiftRight<20>(held), hn::Set(kI32, 1));
  const auto normal =
      hn::ShiftRight<20>(hn::Add(hn::Add(held, odd), hn::Set(kI32, 0x7FFFF - 0x3C000000)));
  const auto tiny = hn::Sub(hn::BitCast(kI32, hn::Add(hn::Abs(v), splat(0x1p14F))),
                            hn::BitCast(kI32, splat(0x1p14F)));
  const auto finite =
      hn::IfThenElse(hn::Lt(magnitude, hn::BitCast(kI32, splat(0x1p-6F))), tiny, normal);
  const auto result =
      hn::IfThenElse(hn::RebindMask(kI32, hn::IsNaN(v)), hn::Set(kI32, 0x7F), finite);
  const auto sign = hn::And(hn::ShiftRight<24>(hn::BitCast(kI32, v)), hn::Set(kI32, 0x80));
  hn::StoreU(hn::DemoteTo(kU8, hn::Or(result, sign)), kU8, &to->bits);
}

// Converts `count` strided elements. It never reads or writes past them, so they need no padding.
template <class From, class To>
HWY_INLINE void convert(const From* from, int64_t from_step, int64_t count, To* to,
                        int64_t to_step) {
  int64_t i = 0;
  if (from_step == 1 && to_step == 1) {
    for (; i + kLanes <= count; i += kLanes) store(load(from + i), to + i);
  }
  for (; i < count; ++i) to[i * to_step] = To(static_cast<float>(from[i * from_step]));
}

// Reads `count` elements as f32, starting `offset` elements into a view.
template <class View>
void read(const View& view, int64_t offset, int64_t count, float* to) {
  visit_float(view.dtype, [&]<class T>(T) HWY_ATTR {
    convert(static_cast<const T*>(view.data) + offset, view.step, count, to, 1);
  });
}

// Like read, and then fills `to` with zeros up to `padded` elements.
template <class View>
void read_padded(const View& view, int64_t offset, int64_t count, int64_t padded, float* to) {
  read(view, offset, count, to);
  std::fill(to + count, to + padded, 0.0F);
}

template <class View>
void write(const float* from, int64_t count, const View& view, int64_t offset) {
  visit_float(view.dtype, [&]<class T>(T) HWY_ATTR {
    convert(from, 1, count, static_cast<T*>(view.data) + offset, view.step);
  });
}

// Turns a run-time count from 1 to kMost into a compile-time one, by calling
// body(std::integral_constant<int, count>).
template <int kMost, class Body>
HWY_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
