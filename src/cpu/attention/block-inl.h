// Locates a block of keys and values through the page table, and converts them to rows of f32.
// work.h defines the terms.
#if defined(TRINE_CPU_ATTENTION_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_ATTENTION_BLOCK_INL_H
#undef TRINE_CPU_ATTENTION_BLOCK_INL_H
#else
#define TRINE_CPU_ATTENTION_BLOCK_INL_H
#endif

#include <span>

#include "cpu/attention/work.h"
#include "cpu/simd/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

// The score micro-kernel takes keys and channels in steps of these sizes, so both are padded to
// whole steps.
inline constexpr int kKeyStep = 8;
inline constexpr int kDepthStep = 8;

HWY_INLINE Range whole_steps(Range keys) {
  return {keys.begin / kKeyStep * kKeyStep, round_up(keys.end, kKeyStep)};
}

// The key or value vectors of one KV head, indexed by their position in the block. They may be in
// the KV cache or in a buffer.
template <class T>
struct KeyRows {
  const T* operator[](int key) const { return data + offsets[key]; }

  // A micro-kernel calls this for each cache line that it reads.
  HWY_INLINE void prefetch_past(const T* read) const { __builtin_prefetch(read + ahead, 0, 2); }
  bool prefetches() const { return std::is_same_v<T, float> && ahead != 0; }

  const T* data;
  const int64_t* offsets;
  int64_t ahead = 0;  // From these vectors to some that will be read soon, or 0.
};

inline constexpr int kLineFloats = 16;

HWY_INLINE std::span<const int64_t> part_of(const int64_t* offsets, Range keys) {
  if (keys.empty()) return {};
  return {offsets + keys.begin, offsets + keys.end};
}

struct Block {
  // Computes the offsets of the block that begins at key `start`. Only its keys within `span` may
  // be read.
  void locate(const AttentionParams& params, const AttentionTile& tile, Range span, int start) {
    first = start;
    keys = Range{span.begin - start, span.end - start}.within({0, kBlockKeys});
    if (keys.empty()) return;
    const int position = tile.first_key + start + keys.begin;
    int entry = position / params.page_size;
    int slot = position % params.page_size;
    const int64_t own_page = params.kv_starts.data != nullptr ? 0 : tile.seq;
    for (int key = keys.begin; key < keys.end; ++entry, slot = 0) {
      const int64_t page = params.paged ? params.page_table.at(tile.seq, entry) : own_page;
      const int end = std::min(keys.end, key + params.page_size - slot);
      for (; key < end; ++key, ++slot) {
        k_offsets[key] = params.k.offset(page, slot, tile.first_kv_head);
        v_offsets[key] = params.v.offset(page, slot, tile.first_kv_head);
      }
    }
    // Keys that only pad a step point at a valid key, so that loading them is safe. Their scores
    // are masked later.
    const Range steps = whole_steps(keys);
    std::fill(k_offsets + steps.begin, k_offsets + keys.begin, k_offsets[keys.begin]);
    std::fill(k_offsets + keys.end, k_offsets + steps.end, k_offsets[keys.begin]);
  }

  int first = 0;
  Range keys;  // Counted from `first`.
  int64_t k_offsets[kBlockKeys];
  int64_t v_offsets[kBlockKeys];
};

// fp8 is widened by shifting its bits into an f16. The two exponent biases differ by 8, so the
// result is too small by this factor. cache_scale folds the correction into the cache's scale.
inline constexpr float kF8Shortfall = 256;

HWY_INLINE float cache_scale(const Heads& cache, const HeadScales& scales, int kv_head) {
  return scales.at(kv_head) * (cache.dtype == DType::kF8E4M3 ? kF8Shortfall : 1);
}

template <class T>
HWY_INLINE Vector widen(const T* from) {
  return load(from);
}

template <class T>
HWY_INLINE void widen_pair(const T* from, float* to) {
  store(load(from), to);
  store(load(from + kLanes), to + kLanes);
}

template <class T>
HWY_INLINE float widen_one(T value) {
  return static_cast<float>(value) * (std::is_same_v<T, F8> ? 1 / kF8Shortfall : 1);
}

template <class Shorts>
HWY_INLINE void f8_to_f16(Shorts shorts, const F8* from, F16* to) {
  const auto codes = hn::LoadU(hn::Rebind<int8_t, Shorts>(), reinterpret_cast<const int8_t*>(from));
  const auto shifted = hn::ShiftLeft<7>(hn::PromoteTo(shorts, codes));
  // Sign extension has copied the sign into bit 14, the top bit of the f16 exponent. That bit must
  // be set only for NaN, which is the only code that carries into it when 1 is added.
  const auto carried = hn::Add(shifted, hn::Set(shorts, 0x80));
  const auto bits = hn::Xor(shifted, hn::And(carried, hn::Set(shorts, 0x4000)));
  hn::StoreU(bits, shorts, reinterpret_cast<int16_t*>(to));
}

HWY_INLINE Vector widen(const F8* from) {
  F16 halves[kLanes];
  f8_to_f16(hn::RebindToSigned<decltype(kU16)>(), from, halves);
  return load(halves);
}

HWY_INLINE void widen_pair(const F8* from, float* to) {
  const hn::ScalableTag<int16_t> shorts;
  F16 halves[2 * kLanes];
  for (size_t i = 0; i < 2 * kLanes; i += hn::MaxLanes(shorts))
    f8_to_f16(shorts, from + i, halves + i);
  widen_pair(halves, to);
}

template <class T>
HWY_INLINE void widen_row(const T* from, int64_t step, int dim, float* to) {
  int64_t i = 0;
  if (step == 1) {
    for (; i + 4 * kLanes <= dim; i += 4 * kLanes) {
      widen_pair(from + i, to + i);
      widen_pair(from + i + 2 * kLanes, to + i + 2 * kLanes);
    }
    for (; i + kLanes <= dim; i += kLanes) store(widen(from + i), to + i);
  }
  for (; i < dim; ++i) to[i] = widen_one(from[i * step]);
}

// Like widen_row, for kLanes keys at once from a transposed cache, in which each channel holds them
// contiguously.
template <class T>
HWY_INLINE void widen_columns(const T* from, int64_t step, int dim, float* to, int64_t stride) {
  int64_t channel = 0;
  for (; channel + kQuad <= dim; channel += kQuad) {
    Vector parts[kQuad];
    for (int i = 0; i < kQuad; ++i) parts[i] = widen(from + (channel + i) * step);
    transpose_quads(parts);
    for (int i = 0; i < kQuad; ++i) {
      store_quads(kF32, parts[i], to + i * stride + channel, kQuad * stride);
    }
  }
  for (; channel < dim; ++channel) {
    for (int key = 0; key < kLanes; ++key) {
      to[key * stride + channel] = widen_one(from[channel * step + key]);
    }
  }
}

HWY_INLINE bool side_by_side(const int64_t* offsets) {
  for (int key = 1; key < kLanes; ++key) {
    if (offsets[key] != offsets[0] + key) return false;
  }
  return true;
}

// Converts one KV head's vectors for `keys` to f32, in consecutive rows of `buffer`. Each row is
// padded with zeros to a multiple of the vector width and of kDepthStep.
HWY_NOINLINE inline void widen_rows(const Heads& cache, int head, const int64_t* offsets,
                                    Range keys, int dim, float* buffer, int64_t stride) {
  constexpr int kPadded = std::max<int>(kLanes, kDepthStep);
  if (dim % kPadded != 0) {
    for (int row = 0; row < keys.size(); ++row) {
      std::fill_n(buffer + row * stride + dim / kPadded * kPadded, kPadded, 0.0F);
    }
  }
  visit_cached(cache.dtype, [=, &cache]<class T>(T) HWY_ATTR {
    const KeyRows<T> rows{static_cast<const T*>(cache.data) + head * cache.head_stride, offsets};
    const int64_t step = cache.step;
    const int count = dim;
    for (int key = keys.begin; key < keys.end;) {
      float* to = buffer + (key - keys.begin) * stride;
      if (step != 1 && key + kLanes <= keys.end && side_by_side(offsets + key)) {
        widen_columns(rows[key], step, count, to, stride);
        key += kLanes;
      } else {
        widen_row(rows[key++], step, count, to);
      }
    }
  });
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
