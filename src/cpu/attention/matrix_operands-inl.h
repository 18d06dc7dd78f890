// Brings attention's operands into the layouts of a matrix unit (isa/bf16_kernel.h), and its
// products back. matrix_segment.cc explains parts and steps.
//
// The unit multiplies pairs of bf16, each in one 32-bit word. In Q K^T a pair is two adjacent
// channels, so packing keys is a transpose of words. In P V it is two keys. Those are half a step
// apart, so that two vectors become one of pairs with no shuffle.
#if defined(TRINE_CPU_ATTENTION_MATRIX_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_ATTENTION_MATRIX_OPERANDS_INL_H
#undef TRINE_CPU_ATTENTION_MATRIX_OPERANDS_INL_H
#else
#define TRINE_CPU_ATTENTION_MATRIX_OPERANDS_INL_H
#endif

#include <array>
#include <cmath>
#include <cstring>

#include "cpu/attention/block-inl.h"
#include "cpu/attention/prefetch.h"
#include "cpu/isa/bf16_kernel.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

inline constexpr int kStepKeys = kBf16StepColumns;
inline constexpr int kStepPairs = kStepKeys / 2;
static_assert(kStepKeys == kProductColumns && kBlockKeys % kStepKeys == 0);

// The keys or the values of one step and one KV head.
using StepRows = std::array<const BF16*, kStepKeys>;

template <class Tag>
HWY_INLINE hn::Vec<Tag> load_pairs(Tag tag, const BF16* from) {
  hn::TFromD<Tag> words[hn::MaxLanes(Tag())];
  std::memcpy(words, from, sizeof(words));
  return hn::LoadU(tag, words);
}

// Splits `count` numbers into parts, whose rows are `stride` apart.
inline void split(const float* from, int count, int parts, BF16* to, int64_t stride) {
  for (int i = 0; i < count; i += kLanes) {
    Vector rest = load(from + i);
    for (int part = 0; part < parts; ++part) {
      store(rest, to + part * stride + i);
      rest = hn::Sub(rest, load(to + part * stride + i));
    }
  }
}

// The same for two vectors of weights, which become pairs. It may lose a NaN.
template <int kParts>
HWY_INLINE void split_pairs(Vector low, Vector high, BF16* to, int64_t stride) {
  const auto round = [](Vector v) HWY_ATTR {
    return hn::And(hn::Add(hn::BitCast(kU32, v), hn::Set(kU32, 0x8000)), hn::Set(kU32, 0xFFFF0000));
  };
#pragma GCC unroll 3
  for (int part = 0; part < kParts; ++part, to += stride) {
    const auto low_part = round(low);
    const auto high_part = round(high);
    hn::Store(hn::Or(hn::ShiftRight<16>(low_part), high_part), kU32,
              reinterpret_cast<uint32_t*>(to));
    low = hn::Sub(low, hn::BitCast(kF32, low_part));
    high = hn::Sub(high, hn::BitCast(kF32, high_part));
  }
}

// Each of `rows` in `to` becomes `factor` times the sum of `parts` consecutive rows of `from`.
inline void add_parts(const float* from, int64_t from_stride, int parts, int rows, int width,
                      float factor, float* to, int64_t to_stride) {
  with_constant<kMostParts>(parts, [=](auto count) HWY_ATTR {
    for (int64_t row = 0; row < rows; ++row) {
      const float* first = from + row * count() * from_stride;
      for (int i = 0; i < width; i += kLanes) {
        Vector sum = load(first + (count() - 1) * from_stride + i);
        for (int part = count() - 2; part >= 0; --part) {
          sum = hn::Add(sum, load(first + part * from_stride + i));
        }
        store(hn::Mul(sum, splat(factor)), to + row * to_stride + i);
      }
    }
  });
}

// Loads a quad of pairs from every kQuad-th row.
template <class Tag>
HWY_INLINE hn::Vec<Tag> gather_quads(Tag tag, const BF16* const* rows, int64_t channel) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (hn::MaxLanes(Tag()) > kQuad) {
    const hn::Half<Tag> half;
    return hn::Combine(tag, gather_quads(half, rows + hn::MaxLanes(half), channel),
                       gather_quads(half, rows, channel));
  }
#endif
  return load_pairs(tag, *rows + channel);
}

// Writes the tiles [kStepKeys / kMatrixTileSize, depth / kBf16StepColumns].
inline void pack_keys(const StepRows& keys, int depth, BF16* to, Lookahead& ahead) {
  for (int64_t key = 0; key < kStepKeys; key += kLanes) {
    const int64_t column = key % kMatrixTileSize;
    float* words = reinterpret_cast<float*>(to + (key - column) * depth) + column;
    for (int64_t first = 0; first < depth; first += kBf16StepColumns) {
      ahead.advance(kLanes * kBf16StepColumns);
#pragma GCC unroll 4
      for (int64_t channel = first; channel < first + kBf16StepColumns;
           channel += int64_t{2} * kQuad) {
        Vector quads[kQuad];
#pragma GCC unroll 4
        for (int i = 0; i < kQuad; ++i) quads[i] = gather_quads(kF32, &keys[key + i], channel);
        transpose_quads(quads);
#pragma GCC unroll 4
        for (int i = 0; i < kQuad; ++i)
          store(quads[i], words + (channel / 2 + i) * kMatrixTileSize);
      }
    }
  }
}

// Writes the tiles [depth / kMatrixTileSize]. Of each two, the first has the even channels and the
// second the odd ones. Returns whether all the values are finite. Any other is packed as 0, and
// left to add_non_finite.
inline bool pack_values(const StepRows& values, int depth, BF16* to, Lookahead& ahead) {
  const auto upper = hn::Set(kU32, 0xFFFF0000);
  // An exponent of all ones is the only one that carries into the sign.
  const auto carry = [](auto words) HWY_ATTR {
    return hn::Add(hn::And(words, hn::Set(kU32, 0x7F807F80)), hn::Set(kU32, 0x00800080));
  };
  auto carries = hn::Zero(kU32);
  for (int64_t pair = 0; pair < kStepPairs; ++pair) {
    if (pair % 2 == 0) ahead.advance(4 * depth);
    const BF16* low_row = values[pair];
    const BF16* high_row = values[pair + kStepPairs];
    auto* line = reinterpret_cast<uint32_t*>(to) + pair * kMatrixTileSize;
    for (int first = 0; first < depth; first += 2 * kMatrixTileSize, line += kMatrixTileElements) {
      for (int64_t i = 0; i < kMatrixTileSize; i += kLanes) {
        const auto low = load_pairs(kU32, low_row + first + 2 * i);
        const auto high = load_pairs(kU32, high_row + first + 2 * i);
        carries = hn::Or(carries, hn::Or(carry(low), carry(high)));
        hn::Store(hn::Or(hn::AndNot(upper, low), hn::ShiftLeft<16>(high)), kU32, line + i);
        hn::Store(hn::Or(hn::ShiftRight<16>(low), hn::And(upper, high)), kU32,
                  line + kMatrixTileElements / 2 + i);
      }
    }
  }
  if (hn::AllTrue(kU32, hn::Eq(hn::And(carries, hn::Set(kU32, 0x80008000)), hn::Zero(kU32))))
    return true;
  std::replace_if(
      to, to + int64_t{kStepKeys} * depth, [](BF16 value) { return !std::isfinite(float(value)); },
      BF16());
  return false;
}

// Puts a product with packed values back into the order of its channels.
inline void unsort_channels(const float* from, int depth, float* to) {
  for (int first = 0; first < depth; first += 2 * kMatrixTileSize) {
    for (int64_t i = 0; i < kMatrixTileSize; i += kLanes) {
      hn::StoreInterleaved2(load(from + first + i), load(from + first + kMatrixTileSize + i), kF32,
                            to + first + 2 * i);
    }
  }
}

inline void add_non_finite(const BF16* values, int dim, Vector weight, float* totals) {
  for (int i = 0; i < dim; ++i) {
    const auto value = static_cast<float>(values[i]);
    if (!std::isfinite(value)) totals[i] += hn::GetLane(weight) * value;
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
