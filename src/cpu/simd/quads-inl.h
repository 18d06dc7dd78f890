// Operations on quads. A quad is a 128-bit block of a vector, which holds four floats. Shuffles
// within such a block are cheap on every target. On the scalar target a quad is the single lane.
#if defined(TRINE_CPU_QUADS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_QUADS_INL_H
#undef TRINE_CPU_QUADS_INL_H
#else
#define TRINE_CPU_QUADS_INL_H
#endif

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

inline constexpr int kQuad = kLanes < 4 ? kLanes : 4;

#if HWY_TARGET == HWY_SCALAR
template <class T>
HWY_INLINE Vector broadcast_quad(const T* from, int quad) {
  return load(from + quad);
}
HWY_INLINE Vector sum_quads(const Vector* parts) { return parts[0]; }
HWY_INLINE Vector max_in_quads(Vector v) { return v; }
HWY_INLINE void transpose_quads(Vector* /*parts*/) {}
#else
// Broadcasts the first or the second group of four elements at `from` to every quad of a vector.
HWY_INLINE Vector broadcast_quad(const float* from, int quad) {
  return hn::LoadDup128(kF32, from + quad * kQuad);
}

HWY_INLINE Vector broadcast_quad(const BF16* from, int quad) {
  const hn::ScalableTag<uint16_t> halves;
  const auto both = hn::LoadDup128(halves, &from->bits);
  return hn::BitCast(kF32, quad == 0 ? hn::InterleaveLower(halves, hn::Zero(halves), both)
                                     : hn::InterleaveUpper(halves, hn::Zero(halves), both));
}

// Four horizontal sums at once: lane i of each quad of the result is the sum of that quad of
// parts[i].
HWY_INLINE Vector sum_quads(const Vector* parts) {
  const hn::ScalableTag<uint64_t> pairs;
  const auto low = hn::BitCast(pairs, hn::Add(hn::InterleaveLower(kF32, parts[0], parts[1]),
                                              hn::InterleaveUpper(kF32, parts[0], parts[1])));
  const auto high = hn::BitCast(pairs, hn::Add(hn::InterleaveLower(kF32, parts[2], parts[3]),
                                               hn::InterleaveUpper(kF32, parts[2], parts[3])));
  return hn::Add(hn::BitCast(kF32, hn::InterleaveLower(pairs, low, high)),
                 hn::BitCast(kF32, hn::InterleaveUpper(pairs, low, high)));
}

HWY_INLINE Vector max_in_quads(Vector v) {
  const Vector pairs = hn::Max(v, hn::Shuffle2301(v));
  return hn::Max(pairs, hn::Shuffle1032(pairs));
}

// A 4 x 4 transpose within each quad: lane j of parts[i] is swapped with lane i of parts[j].
HWY_INLINE void transpose_quads(Vector* parts) {
  const Vector even_low = hn::InterleaveLower(kF32, parts[0], parts[2]);
  const Vector odd_low = hn::InterleaveLower(kF32, parts[1], parts[3]);
  const Vector even_high = hn::InterleaveUpper(kF32, parts[0], parts[2]);
  const Vector odd_high = hn::InterleaveUpper(kF32, parts[1], parts[3]);
  parts[0] = hn::InterleaveLower(kF32, even_low, odd_low);
  parts[1] = hn::InterleaveUpper(kF32, even_low, odd_low);
  parts[2] = hn::InterleaveLower(kF32, even_high, odd_high);
  parts[3] = hn::InterleaveUpper(kF32, even_high, odd_high);
}
#endif

// Stores the quads of a vector `stride` floats apart.
template <class Tag>
HWY_INLINE void store_quads(Tag tag, hn::Vec<Tag> v, float* to, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == kQuad) {
    hn::StoreU(v, tag, to);
  } else {
    const hn::Half<Tag> half;
    store_quads(half, LowerHalf(half, v), to, stride);
    store_quads(half, UpperHalf(half, v), to + int64_t{hn::MaxLanes(half) / kQuad} * stride,
                stride);
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
