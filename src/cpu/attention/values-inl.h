// The second half of an attention step: adds P V, the weighted sum of a block's values, to the
// state of a band. The micro-kernel broadcasts each weight against vectors of channels, in a
// register tile (here called a panel) of up to kValueRows rows by up to four vectors.
//
// A block's sum starts from 0, runs in key order, and is only then added to the state. Accumulating
// a whole segment directly would have four times the rounding error.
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
// Cache blocking: all of a band's rows finish a strip of this many channels before the next begins,
// so that the strip's values stay in L1.
inline constexpr int kStripChannels = 4 * kLanes;

// How a block is accumulated. kWhole sums all its keys in one call, and adds the result to the
// state. kPiece continues a partial sum in band.pieces, which join_pieces adds to the state later.
// Both give the same bits.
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
    if (values.prefetches()) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors * kLanes; i += kLineFloats) values.prefetch_past(from + i);
    }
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

// Covers the channels with tiles that are kVectors wide, and the remainder with narrower ones.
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

// This applies no mask, so every one of `rows` must attend to all of `keys`.
template <class T>
HWY_NOINLINE void add_rows(const Band& band, Range rows, KeyRows<T> values, Range keys,
                           Range channels, Chain chain, Lookahead& ahead) {
  if (keys.empty()) return;
  while (!rows.empty()) {
    // Seven or eight rows are split in half, because a remainder of one or two rows would be bound
    // by its loads.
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

// Adds `keys` to band.pieces. A row skips its masked keys instead of giving them a weight of 0,
// because 0 times an infinite value is NaN, and the row would then depend on the other rows of its
// band.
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
    const Range shared{begin, std::max(begin, std::min(keys.end, band.shared_end(block, first)))};
    // A tree's hidden keys divide a row's range into runs.
    const auto add_singly = [&](Range part) HWY_ATTR {
      for (int row = rows.begin; row < rows.end; ++row) {
        const uint64_t hidden = band.hidden_in(block, row);
        for (Range rest = seen_by(row).within(part); !rest.empty();) {
          const Range run = rest.within({0, rest.begin + std::countr_zero(hidden >> rest.begin)});
          add_rows(band, {row, row + 1}, values, run, {0, width}, Chain::kPiece, ahead);
          rest.begin = run.end + 1;
        }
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

// Adds a whole block to the state. `keys` are all those of the block that the band attends to.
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
