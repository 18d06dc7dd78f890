// Turns the fields of packed words (layout.h) into f32 codes, one weight row to a lane. Fields are
// numbered from the low bits of a word, which is not the order of their columns.
#if defined(TRINE_CPU_FIELDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_FIELDS_INL_H
#undef TRINE_CPU_FIELDS_INL_H
#else
#define TRINE_CPU_FIELDS_INL_H
#endif

#include <array>
#include <bit>

#include "cpu/isa/int8_kernel.h"
#include "cpu/linear/layout.h"
#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

using Words = hn::Vec<hn::ScalableTag<uint32_t>>;

HWY_INLINE Words load_words(const uint8_t* from) {
  return hn::Load(kU32, reinterpret_cast<const uint32_t*>(from));
}

// The column that a field holds, where both are counted along a row.
constexpr int64_t column_of_field(int bits, int64_t field) {
  const int64_t in_line = field % line_columns(bits);
  return field - in_line + in_line % (8 / bits) * 4 + in_line / (8 / bits);
}

// Reorders activations in place, so that each has the index of the field that it multiplies.
template <int kBits>
void sort_by_field(float* x, int64_t columns) {
  constexpr int kLine = line_columns(kBits);
  for (int64_t first = 0; kBits < 8 && first < columns; first += kLine) {
    float line[kLine];
#pragma GCC unroll 16
    for (int i = 0; i < kLine; ++i) line[i] = x[first + column_of_field(kBits, i)];
    std::copy_n(line, kLine, x + first);
  }
}

// AVX-512 looks codes up in a table of 16 with vpermps, which reads the low four bits of a lane.
template <int kBits>
inline constexpr bool kLooksUp = HWY_TARGET == HWY_AVX3 && kBits < 8;

// Words are shifted once for each run of so many fields.
template <int kBits>
inline constexpr int kFieldsPerShift = kLooksUp<kBits> ? 4 / kBits
                                       : kBits == 8    ? 2
                                                       : 4;

// Moves the run that starts at field `first` to the low bits, for code_in.
template <int kBits>
HWY_INLINE Words start_run(Words words, int first) {
  Words run = hn::ShiftRightSame(words, first * kBits);
  if constexpr (kLooksUp<kBits>) return run;
  run = hn::Or(run, hn::Set(kU32, 0xFFFF0000U));
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  // The compiler would otherwise repeat the OR after each of code_in's masks.
  TRINE_PIN_VECTOR(run.raw);
#endif
  return run;
}

// The signed codes in field `index` of a run. It must be a constant after unrolling, so that the
// masks and tables fold.
//
// With no table, a field stays where it lies in the mantissa, under the exponent that gives its
// lowest bit the value 1. The run's upper bits are all set, so one AND both isolates the field and
// writes that exponent. Subtracting the implicit leading bit and the zero point then gives the code
// exactly.
template <int kBits>
HWY_INLINE Vector code_in(Words run, int index) {
  constexpr int kMask = (1 << kBits) - 1;
  const int position = index * kBits;
#if HWY_TARGET == HWY_AVX3
  if constexpr (kLooksUp<kBits>) {
    HWY_ALIGN static constexpr auto kTables = [] {
      std::array<float, 2 * kLanes> codes{};
      for (int i = 0; i < 2 * kLanes; ++i) {
        codes[i] = static_cast<float>((i >> i / kLanes * kBits & kMask) - zero_point(kBits));
      }
      return codes;
    }();
    return hn::TableLookupLanes(load(&kTables[index * kLanes]), hn::Indices512<float>{run.raw});
  }
#endif
  constexpr int kMantissaBits = 23;
  const auto leading = static_cast<float>(1 << (kMantissaBits - position));
  const uint32_t mask = std::bit_cast<uint32_t>(leading) | kMask << position;
  return hn::Sub(hn::BitCast(kF32, hn::And(run, hn::Set(kU32, mask))),
                 splat(leading + zero_point(kBits)));
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
