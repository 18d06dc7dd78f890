// The first half of an attention step: the scores Q K^T of a band of rows against a block of keys,
// and their online softmax. work.h defines the terms.
//
// Each quad (128 bits) of a vector belongs to one row. Four channels of a key are broadcast and
// multiplied by the same channels of several rows. Keys therefore need no transposing, and two or
// four rows are enough to fill a vector, so decode and prefill share one micro-kernel. Each score
// has four accumulators, the lanes of its quad, which are added at the end.
//
// Queries are packed in groups of up to kQueryPanelRows rows, the height of the register tile.
// These query panels, which are unrelated to a ternary weight's, are laid out as
// [depth / kQuad, rows of the panel, kQuad], where depth is the padded head size. The scores of
// each kVectorRows rows are laid out as [kBlockKeys / kQuad, kVectorRows, kQuad], so the softmax
// needs almost no shuffles.
#if defined(TRINE_CPU_ATTENTION_SCORES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_ATTENTION_SCORES_INL_H
#undef TRINE_CPU_ATTENTION_SCORES_INL_H
#else
#define TRINE_CPU_ATTENTION_SCORES_INL_H
#endif

#include <bit>
#include <cstring>

#include "cpu/attention/block-inl.h"
#include "cpu/attention/prefetch.h"
#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

// The number of rows that share one vector.
inline constexpr int kVectorRows = kLanes / kQuad;
// The register tile is this many vectors of queries by four keys, which fills the registers.
inline constexpr int kPanelVectors = kHas32Registers ? 6 : 3;
inline constexpr int kQueryPanelRows = kPanelVectors * kVectorRows;
static_assert(kBandRows % kQueryPanelRows == 0 && kRowMultiple % kVectorRows == 0);

// The buffers of one band. Arrays of shape [rows, kQuad] have a quad for each row, and are padded
// to whole vectors.
struct Band {
  Range visible(int row) const { return {begins[row * kQuad], ends[row * kQuad]}; }
  // These return the part of a block's `keys` that at least one row attends to, and the part that
  // every row attends to.
  Range seen_by_any(const Block& block, Range keys) const {
    return keys.within({visible(0).begin - block.first, visible(rows - 1).end - block.first});
  }
  Range seen_by_all(const Block& block, Range keys) const {
    return keys.within({visible(rows - 1).begin - block.first, shared_end(block, 0)});
  }
  // The end of the block's keys that `row` and all later rows attend to.
  int shared_end(const Block& block, int row) const {
    const int end = visible(row).end;
    return (hidden == nullptr ? end : std::min(end, first_own_key)) - block.first;
  }
  // A bit for each key of the block that a tree hides from the row.
  uint64_t hidden_in(const Block& block, int row) const {
    static_assert(kBlockKeys == 64 && kMaxTreeQueries == 64);
    const int shift = first_own_key - block.first;
    if (hidden == nullptr || std::abs(shift) >= kBlockKeys) return 0;
    return shift < 0 ? hidden[row] >> -shift : hidden[row] << shift;
  }

  int rows;
  float scale;
  const float* queries;
  const int32_t* begins;  // [rows, kQuad]: each row's range of unmasked keys, repeated in its quad.
  const int32_t* ends;
  // With a tree, bit i of a row's word says that query i comes earlier but is not its ancestor.
  const uint64_t* hidden;
  int first_own_key;        // The key of query 0.
  const float* slopes;      // [rows, kQuad], or null without ALiBi.
  const int32_t* own_keys;  // [rows, kQuad], for ALiBi.
  float* maxima;            // [rows, kQuad]: the running maximum, repeated in the row's quad.
  float* sums;              // [rows, kQuad]: the running sum. Each lane adds every fourth weight.
  float* shrinks;           // [rows, kQuad]: the rescaling factor, exp(old maximum - new maximum).
  float* scores;
  float* weights;  // [rows, kBlockKeys]: exp(score - maximum).
  float* pieces;   // The partial P V of the current block, laid out like the state's values.
  SoftmaxState state;
};

// Packs the query of `row`, one of a KV head's `rows`, into its query panel.
HWY_INLINE void pack_query(const float* query, int row, int rows, int depth, float* queries) {
  const int first = row / kQueryPanelRows * kQueryPanelRows;
  const int panel_rows = std::min(kQueryPanelRows, round_up(rows - first, kVectorRows));
  float* to = queries + first * depth + (row - first) * kQuad;
  for (int i = 0; i < depth; i += kQuad) {
    std::memcpy(to + i * panel_rows, query + i, kQuad * sizeof(float));
  }
}

template <int kVectors, int kKeys, class T>
HWY_INLINE void score_panel(const float* queries, KeyRows<T> rows, int first, int64_t depth,
                            float scale, float* scores) {
  const T* keys[kKeys];
  Vector sums[kVectors][kKeys];
#pragma GCC unroll 8
  for (int key = 0; key < kKeys; ++key) keys[key] = rows[first + key];
#pragma GCC unroll 24
  for (int i = 0; i < kVectors * kKeys; ++i) sums[i / kKeys][i % kKeys] = splat(0);
  // An iteration takes only the quads that one load holds. With more, GCC would interleave them and
  // spill registers.
  constexpr int kQuads = std::is_same_v<T, BF16> ? 2 : 1;
#pragma GCC unroll 2
  for (int64_t channel = 0; channel < depth; channel += kQuads * kQuad) {
    if (rows.prefetches() && channel % kLineFloats == 0) {
#pragma GCC unroll 8
      for (int key = 0; key < kKeys; ++key) rows.prefetch_past(keys[key] + channel);
    }
#pragma GCC unroll 2
    for (int quad = 0; quad < kQuads; ++quad, queries += kVectors * kLanes) {
      Vector left[kVectors];
#pragma GCC unroll 6
      for (int v = 0; v < kVectors; ++v) left[v] = load(queries + v * kLanes);
#pragma GCC unroll 8
      for (int key = 0; key < kKeys; ++key) {
        const Vector right = broadcast_quad(keys[key] + channel, quad);
#pragma GCC unroll 6
        for (int v = 0; v < kVectors; ++v) sums[v][key] = hn::MulAdd(left[v], right, sums[v][key]);
      }
    }
  }
#pragma GCC unroll 6
  for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 8
    for (int key = 0; key < kKeys; key += kQuad) {
      store(hn::Mul(sum_quads(&sums[v][key]), splat(scale)),
            scores + (v * kBlockKeys + first + key) * kVectorRows);
    }
  }
}

// Computes the band's scores for `keys`, whose ends must be multiples of kKeyStep.
template <class T>
HWY_NOINLINE void score(const Band& band, KeyRows<T> rows, Range keys, int depth,
                        Lookahead& ahead) {
  for (int first = keys.begin; first < keys.end; first += kKeyStep) {
    for (int row = 0; row < band.rows; row += kQueryPanelRows) {
      const int count = std::min(kQueryPanelRows, band.rows - row);
      with_constant<kPanelVectors>(ceil_div(count, kVectorRows), [&](auto vectors) HWY_ATTR {
        // It takes eight independent accumulators to hide the latency of an FMA.
        constexpr int kKeys = vectors() == 1 ? 8 : 4;
        for (int key = first; key < first + kKeyStep; key += kKeys) {
          ahead.advance(count * kKeys * depth);
          score_panel<vectors(), kKeys>(band.queries + row * depth, rows, key, depth, band.scale,
                                        band.scores + row * kBlockKeys);
        }
      });
    }
  }
}

// The next five functions work on the scores of the kVectorRows rows that share a vector.
HWY_INLINE void cap_scores(float* scores, Range keys, float softcap) {
  const Vector cap = splat(softcap);
  for (int key = keys.begin; key < keys.end; key += kQuad) {
    float* at = scores + key * kVectorRows;
    store(hn::Mul(tanh(hn::Div(load(at), cap)), cap), at);
  }
}

HWY_INLINE void add_alibi(float* scores, Range keys, int first, const float* slopes,
                          const int32_t* own_keys) {
  const auto lane = hn::And(hn::Iota(kI32, 0), hn::Set(kI32, kQuad - 1));
  const auto from_own = hn::Sub(lane, hn::LoadU(kI32, own_keys));
  for (int key = keys.begin; key < keys.end; key += kQuad) {
    const auto distance = hn::Abs(hn::Add(from_own, hn::Set(kI32, first + key)));
    float* at = scores + key * kVectorRows;
    store(hn::NegMulAdd(hn::ConvertTo(kF32, distance), load(slopes), load(at)), at);
  }
}

// `row` counts within the vector.
HWY_INLINE void hide_scores(float* scores, int row, uint64_t hidden) {
  for (; hidden != 0; hidden &= hidden - 1) {
    const int key = std::countr_zero(hidden);
    scores[(key / kQuad * kVectorRows + row) * kQuad + key % kQuad] = -kInfinity;
  }
}

HWY_INLINE void mask_scores(float* scores, Range keys, int first, const int32_t* begins,
                            const int32_t* ends) {
  const auto lane = hn::And(hn::Iota(kI32, 0), hn::Set(kI32, kQuad - 1));
  for (int key = keys.begin; key < keys.end; key += kQuad) {
    const auto position = hn::Add(lane, hn::Set(kI32, first + key));
    const auto seen = hn::AndNot(hn::Lt(position, hn::LoadU(kI32, begins)),
                                 hn::Lt(position, hn::LoadU(kI32, ends)));
    float* at = scores + key * kVectorRows;
    store(hn::IfThenElse(hn::RebindMask(kF32, seen), load(at), splat(-kInfinity)), at);
  }
}

// The maximum may ignore a NaN score, but the NaN still propagates through that score's weight.
HWY_INLINE Vector largest_score(const float* scores, Range keys, Vector so_far) {
  Vector even = so_far;
  Vector odd = so_far;
  for (int key = keys.begin; key < keys.end; key += 2 * kQuad) {
    even = hn::Max(load(scores + key * kVectorRows), even);
    odd = hn::Max(load(scores + key * kVectorRows + kLanes), odd);
  }
  return max_in_quads(hn::Max(even, odd));
}

// One step of the online softmax: caps, biases and masks the band's scores, turns them into
// weights, and updates its maxima, sums and rescaling factors.
HWY_NOINLINE inline void weigh(const Band& band, const Block& block, float softcap) {
  const Range keys = whole_steps(band.seen_by_any(block, block.keys));
  const bool masked = band.seen_by_all(block, keys).size() != keys.size();
  const int rows = band.rows;
  HWY_ALIGN float shifts[kBandRows * kQuad];
  for (int row = 0; row < rows; row += kVectorRows) {
    float* scores = band.scores + row * kBlockKeys;
    const int at = row * kQuad;
    if (softcap != 0) cap_scores(scores, keys, softcap);
    if (band.slopes != nullptr) {
      add_alibi(scores, keys, block.first, band.slopes + at, band.own_keys + at);
    }
    if (masked) {
      mask_scores(scores, keys, block.first, band.begins + at, band.ends + at);
      for (int i = 0; i < kVectorRows; ++i) hide_scores(scores, i, band.hidden_in(block, row + i));
    }
    const Vector old_max = load(band.maxima + at);
    const Vector max = largest_score(scores, keys, old_max);
    store(max, band.maxima + at);
    store(hn::IfThenZeroElse(hn::Eq(max, splat(-kInfinity)), max), shifts + at);
    // A row that has seen no key has nothing to rescale, and -inf - -inf would give NaN.
    const auto fresh = hn::Eq(old_max, splat(-kInfinity));
    store(exp_of_negative(hn::IfThenZeroElse(fresh, hn::Sub(old_max, max))), band.shrinks + at);
  }
  for (int row = 0; row < rows; row += kVectorRows) {
    const float* scores = band.scores + row * kBlockKeys;
    float* weights = band.weights + row * kBlockKeys;
    const int at = row * kQuad;
    const Vector shift = load(shifts + at);
    Vector sum = splat(0);
#pragma GCC unroll 2
    for (int64_t key = keys.begin; key < keys.end; key += kQuad) {
      const Vector weight = exp_of_negative(hn::Sub(load(scores + key * kVectorRows), shift));
      store_quads(kF32, weight, weights + key, kBlockKeys);
      sum = hn::Add(sum, weight);
    }
    store(hn::MulAdd(load(band.sums + at), load(band.shrinks + at), sum), band.sums + at);
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
