// Adds weighted values to the state of a band. A weight is broadcast against vectors of channels.
// A block's sum is one chain of multiply-adds from 0, in the order of the keys, and only then joins
// the state: one chain through a whole segment would have four times the error.
#if defined(TRINE_CPU_ATTENTION_VALUES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_ATTENTION_VALUES_INL_H
#undef TRINE_CPU_ATTENTION_VALUES_INL_H
#else
#define TRINE_CPU_ATTENTION_VALUES_INL_H
#endif

#include "cpu/attention/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

inline constexpr int kValueRows = 6;
// The channels that all of a band's rows take before any goes on, so that they stay in L1.
inline constexpr int kStripChannels = 4 * kLanes;

// Whether a chain is the whole of a block's, or a piece of it that goes on from band.pieces.
enum class Chain { kWhole, kPiece };

template <int kRows, int kVectors, class T>
HWY_INLINE void add_panel(const Band& band, int first_row, int channel, KeyRows<T> values,
                          Range keys, Chain chain) {
  const int64_t stride = band.state.stride;
  const float* weights = band.weights + first_row * kBlockKeys;
  const float* shrinks = band.shrinks + first_row * kQuad;
  float* totals =
      (chain == Chain::kWhole ? band.state.data : band.pieces) + first_row * stride + channel;
  const auto total = [&](int i) { return totals + i / kVectors * stride + i % kVectors * kLanes; };
  values.data += channel;

  Vector sums[kRows][kVectors];
  if (chain == Chain::kWhole) {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);
  } else {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = load(total(i));
  }
#pragma GCC unroll 2
  for (int64_t key = keys.begin, end = keys.end; key < end; ++key) {
    const T* from = values.data + values.offsets[key];
    Vector right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = load(from + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vector left = splat(weights[row * kBlockKeys + key]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[row][v] = hn::MulAdd(left, right[v], sums[row][v]);
    }
  }
  if (chain == Chain::kWhole) {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vector& sum = sums[i / kVectors][i % kVectors];
      sum = hn::MulAdd(load(total(i)), splat(shrinks[i / kVectors * kQuad]), sum);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) store(sums[i / kVectors][i % kVectors], total(i));
}

// Takes the channels kVectors at a time, and what is left in narrower panels.
template <int kRows, int kVectors, class T>
HWY_INLINE void add_panels(const Band& band, int row, KeyRows<T> values, Range keys, Range channels,
                           Chain chain, Lookahead& ahead) {
  constexpr int kChannels = kVectors * kLanes;
  for (; channels.size() >= kChannels; channels.begin += kChannels) {
    ahead.advance(kRows * kChannels * keys.size());
    add_panel<kRows, kVectors>(band, row, channels.begin, values, keys, chain);
  }
  if constexpr (kVectors > 1) {
    add_panels<kRows, kVectors / 2>(band, row, values, keys, channels, chain, ahead);
  }
}

// Every one of `rows` must see all of `keys`.
template <class T>
HWY_NOINLINE void add_rows(const Band& band, Range rows, KeyRows<T> values, Range keys,
                           Range channels, Chain chain, Lookahead& ahead) {
  if (keys.empty()) return;
  while (!rows.empty()) {
    // Seven or eight rows are halved: one or two alone would load more than they multiply.
    const int left = rows.size();
    const int count = left <= kValueRows ? left : left <= 8 ? 4 : kValueRows;
    with_constant<kValueRows>(count, [&](auto size) HWY_ATTR {
      constexpr int kVectors = kHas32Registers || size() <= 2 ? 4 : 2;
      add_panels<size(), kVectors>(band, rows.begin, values, keys, channels, chain, ahead);
    });
    rows.begin += count;
  }
}

template <class T>
void add_strips(const Band& band, KeyRows<T> values, Range keys, int width, Chain chain,
                Lookahead& ahead) {
  const int strip = band.rows <= kValueRows ? width : kStripChannels;
  for (int first = 0; first < width; first += strip) {
    add_rows(band, {0, band.rows}, values, keys, {first, std::min(first + strip, width)}, chain,
             ahead);
  }
}

HWY_INLINE void clear_pieces(const Band& band) {
  std::fill_n(band.pieces, band.rows * band.state.stride, 0.0F);
}

// A row skips the keys that it does not see. Their weight of 0 would not hide an infinite value,
// and the row would then depend on its neighbours in the band.
template <class T>
void add_piece(const Band& band, const Block& block, KeyRows<T> values, Range keys, int width,
               Lookahead& ahead) {
  if (band.seen_by_all(block, keys).size() == keys.size()) {
    return add_strips(band, values, keys, width, Chain::kPiece, ahead);
  }
  const auto seen_by = [&](int row) {
    return keys.within(
        {band.visible(row).begin - block.first, band.visible(row).end - block.first});
  };
  for (int first = 0; first < band.rows; first += kValueRows) {
    const Range rows{first, std::min(first + kValueRows, band.rows)};
    const int begin = seen_by(rows.end - 1).begin;
    const Range shared{begin, std::max(begin, seen_by(first).end)};
    const auto add_singly = [&](Range part) HWY_ATTR {
      for (int row = rows.begin; row < rows.end; ++row) {
        add_rows(band, {row, row + 1}, values, seen_by(row).within(part), {0, width}, Chain::kPiece,
                 ahead);
      }
    };
    add_singly({0, shared.begin});
    add_rows(band, rows, values, shared, {0, width}, Chain::kPiece, ahead);
    add_singly({shared.end, kBlockKeys});
  }
}

HWY_INLINE void join_pieces(const Band& band, int width) {
  for (int row = 0; row < band.rows; ++row) {
    const Vector shrink = splat(band.shrinks[row * kQuad]);
    const float* piece = band.pieces + row * band.state.stride;
    float* total = band.state.values(row);
    for (int64_t i = 0; i < width; i += kLanes) {
      store(hn::MulAdd(load(total + i), shrink, load(piece + i)), total + i);
    }
  }
}

// `keys` are all that the band sees of the block.
HWY_INLINE void add_block(const Band& band, const Block& block, KeyRows<float> values, Range keys,
                          int width, Lookahead& ahead) {
  if (band.seen_by_all(block, keys).size() == keys.size()) {
    return add_strips(band, values, keys, width, Chain::kWhole, ahead);
  }
  clear_pieces(band);
  add_piece(band, block, values, keys, width, ahead);
  join_pieces(band, width);
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
