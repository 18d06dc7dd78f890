// Turns the fields of packed words (layout.h) into f32 codes, one weight row to a lane. Fields are
// numbered from the low bits of a word, which is not the order of their columns.
#if defined(TRINE_CPU_FIELDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_FIELDS_INL_H
#undef TRINE_CPU_FIELDS_INL_H
#else
#define TRINE_CPU_FIELDS_INL_H
#endif

#include <bit>

#include "cpu/linear/layout.h"
#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

using Words = hn::Vec<hn::ScalableTag<uint32_t>>;

HWY_INLINE Words load_words(const uint8_t* from) {
  return hn::Load(kU32, reinterpret_cast<const uint32_t*>(from));
}

// Reorders activations in place, so that each has the index of the field that it multiplies.
template <int kBits>
void sort_by_field(float* x, int64_t columns) {
  constexpr int kLine = line_columns(kBits);
  constexpr int kInByte = 8 / kBits;
  for (int64_t first = 0; kInByte > 1 && first < columns; first += kLine) {
    float line[kLine];
#pragma GCC unroll 16
    for (int i = 0; i < kLine; ++i) line[i] = x[first + i % kInByte * 4 + i / kInByte];
    std::copy_n(line, kLine, x + first);
  }
}

// code_in shifts the words once for each run of so many fields.
template <int kBits>
inline constexpr int kFieldsPerShift = kBits == 8 ? 2 : 4;

// The signed codes in one field of the words. `field` must be a constant after unrolling, so that
// the masks fold and neighbouring fields share their shift.
//
// A field is left where it lies in the mantissa, under the exponent that gives its lowest bit the
// value 1. The bits above the run are set first, so one AND both isolates the field and writes
// that exponent. Subtracting the implicit leading bit and the zero point then gives the code
// exactly.
template <int kBits>
HWY_INLINE Vector code_in(Words words, int field) {
#if HWY_TARGET == HWY_AVX3
  // vpermps is quicker still: it looks up the low four bits of each lane in a table.
  if constexpr (kBits < 8) {
    const auto entries = hn::ShiftRightSame(hn::Iota(kI32, 0), field * kBits % 4);
    const auto codes = hn::Sub(hn::And(entries, hn::Set(kI32, (1 << kBits) - 1)),
                               hn::Set(kI32, zero_point(kBits)));
    const Words indices = hn::ShiftRightSame(words, field * kBits / 4 * 4);
    return hn::TableLookupLanes(hn::ConvertTo(kF32, codes), hn::Indices512<float>{indices.raw});
  }
#endif
  constexpr int kMantissaBits = 23;
  const int position = field % kFieldsPerShift<kBits> * kBits;
  const Words run =
      hn::Or(hn::ShiftRightSame(words, field * kBits - position), hn::Set(kU32, 0xFFFF0000U));
  const auto leading = static_cast<float>(1 << (kMantissaBits - position));
  const uint32_t mask = std::bit_cast<uint32_t>(leading) | ((1U << kBits) - 1) << position;
  return hn::Sub(hn::BitCast(kF32, hn::And(run, hn::Set(kU32, mask))),
                 splat(leading + zero_point(kBits)));
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
