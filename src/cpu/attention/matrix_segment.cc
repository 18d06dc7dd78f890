// Computes a tile's softmax state over one segment of keys on a matrix unit, for bf16 keys and
// values. work.h defines the terms.
//
// The unit multiplies only bf16. So a query or a softmax weight is split into as many bf16 parts
// as its accuracy needs, which add up to it. Each part is a row of its own in the product, and the
// rows are added afterwards. A row's softmax covers the whole segment, so nothing is rescaled.
//
// Keys and values are packed for the unit in steps of kStepKeys. A tile of many rows packs the
// whole segment, and then multiplies one band after another. A streamed tile multiplies each block
// as soon as it is packed, for all its KV heads. Steps begin at fixed positions, and one that a row
// does not see adds only zeros, so both orders give the same bits.
//
// A part may be 0, and so is the weight of a masked key, but 0 times infinity is NaN. So the few
// products that meet something other than a finite number are computed without the unit.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/attention/prefetch.h"
#include "cpu/attention/work.h"
#include "cpu/isa/bf16_kernel.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/matrix_segment.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/matrix_operands-inl.h"
#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

int query_parts(const AttentionParams& params) {
  return params.q.dtype == DType::kF32 ? kMostParts : params.q.dtype == DType::kF16 ? 2 : 1;
}

// Two parts leave an error far below the rounding of a 16-bit output.
int weight_parts(const AttentionParams& params) {
  return params.out.dtype == DType::kF32 ? kMostParts : 2;
}

Range in_steps(Range keys) {
  if (keys.empty()) return {};
  return {keys.begin / kStepKeys * kStepKeys, round_up(keys.end, kStepKeys)};
}

// Keys are counted from the start of the segment.
class MatrixSegment {
 public:
  MatrixSegment(const Bf16Kernel& unit, const AttentionParams& params, const AttentionTile& tile,
                int segment, float* memory, SoftmaxState state)
      : unit_(unit),
        params_(params),
        tile_(tile),
        work_(memory, params.dim),
        state_(state),
        first_key_(segment * kSegmentKeys),
        keys_(seen_by({0, tile.rows})),
        steps_(in_steps(keys_)),
        streamed_(tile.rows <= kBandRows),
        ahead_(DType::kBF16, tile.kv_heads) {
    for (int block = 0; block < std::ssize(blocks_); ++block) {
      blocks_[block].locate(params, tile, tile.span(params), first_key_ + block * kBlockKeys);
    }
  }

  void run() {
    const Range all_rows{0, tile_.rows};
    unit_.enter();
    prefetch(Side::kKeys, steps_.begin);
    pack_blocks(Side::kKeys, [&](int head, Range keys) {
      for (int key = keys.begin; key < keys.end; key += kStepKeys) {
        pack_keys(locate(Side::kKeys, head, key), work_.depth, packed(work_.keys, key), ahead_);
      }
      if (streamed_) score(head, all_rows, keys);
    });
    for (int head = 0; streamed_ && head < tile_.kv_heads; ++head) find_maxima(head, all_rows);
    pack_blocks(Side::kValues, [&](int head, Range keys) {
      if (streamed_) weigh(head, all_rows, keys);
      for (int key = keys.begin; key < keys.end; key += kStepKeys) {
        values_are_finite_ &= pack_values(locate(Side::kValues, head, key), work_.depth,
                                          packed(work_.values, key), ahead_);
      }
      if (streamed_) add_values(head, all_rows, keys, /*continues=*/keys.begin > steps_.begin);
    });
    for (int head = 0; streamed_ && head < tile_.kv_heads; ++head) finish(head, all_rows);
    for (int row = 0; !streamed_ && row < tile_.rows; row += kMatrixBandRows) {
      const Range band{row, std::min(row + kMatrixBandRows, tile_.rows)};
      const Range keys = in_steps(seen_by(band));
      score(0, band, keys);
      find_maxima(0, band);
      weigh(0, band, keys);
      add_values(0, band, keys, /*continues=*/false);
      finish(0, band);
    }
    unit_.leave();
  }

 private:
  enum class Side { kKeys, kValues };

  Range seen_by(Range rows) const {
    return Range{tile_.visible(params_, rows.begin).begin - first_key_,
                 tile_.visible(params_, rows.end - 1).end - first_key_}
        .within({0, kSegmentKeys});
  }

  // The tile's steps from `key` to the end of its block.
  Range block_from(int key) const {
    return steps_.within({key, (key / kBlockKeys + 1) * kBlockKeys});
  }

  const Heads& cache(Side side) const { return side == Side::kKeys ? params_.k : params_.v; }

  const int64_t* offsets(Side side, int key) const {
    const Block& block = blocks_[key / kBlockKeys];
    return side == Side::kKeys ? block.k_offsets : block.v_offsets;
  }

  const BF16* vector(Side side, int head, int key) const {
    return static_cast<const BF16*>(cache(side).data) + offsets(side, key)[key % kBlockKeys] +
           head * cache(side).head_stride;
  }

  // Prefetches the block that has `key`, while the one before it is packed and multiplied.
  // Each of those two counts one unit of work for each element.
  void prefetch(Side side, int key) {
    const int work = tile_.kv_heads * kBlockKeys * work_.depth * (streamed_ ? 2 : 1);
    ahead_.aim(cache(side), params_.dim,
               part_of(offsets(side, key), blocks_[key / kBlockKeys].keys), work);
  }

  // Calls pack(head, keys) for each block and each KV head.
  template <class Pack>
  void pack_blocks(Side side, const Pack& pack) {
    for (Range keys = block_from(steps_.begin); !keys.empty(); keys = block_from(keys.end)) {
      if (keys.end < steps_.end) {
        prefetch(side, keys.end);
      } else if (side == Side::kKeys) {
        prefetch(Side::kValues, steps_.begin);
      } else {
        prefetch(Side::kKeys, kSegmentKeys);
      }
      for (int head = 0; head < tile_.kv_heads; ++head) pack(head, keys);
    }
  }

  // The unit reads whole steps of keys and of channels, so both are padded with zeros.
  StepRows locate(Side side, int head, int first) {
    static constexpr BF16 kZeros[kMaxHeadDim] = {};
    StepRows rows;
    for (int i = 0; i < kStepKeys; ++i) {
      const int key = first + i;
      rows[i] = keys_.begin <= key && key < keys_.end ? vector(side, head, key) : kZeros;
      if (params_.dim == work_.depth) continue;
      std::fill(std::copy_n(rows[i], params_.dim, padded_[i]), padded_[i] + work_.depth, BF16());
      rows[i] = padded_[i];
    }
    return rows;
  }

  // A streamed tile reuses one block's room, so that it stays in L1.
  BF16* packed(BF16* buffer, int key) const {
    return buffer + int64_t{streamed_ ? key % kBlockKeys : key} * work_.depth;
  }

  // These give the buffers of a band. `row` counts from its first.
  float* scores(int head, int row) const {
    return work_.scores + (head * tile_.rows + row) * MatrixWorkspace::kScoreStride;
  }
  // Each lane adds up its own keys' weights.
  float* sums(int head, int row) { return sums_[head * tile_.rows + row]; }
  float* totals(int head, int row) const {
    const int head_rows = round_up(tile_.rows * weight_parts_, kMatrixTileSize);
    return work_.totals + (head * head_rows + row * weight_parts_) * state_.stride;
  }

  void score(int head, Range band, Range keys) {
    HWY_ALIGN float products[round_up(kBandRows * kMostParts, kMatrixTileSize)][kStepKeys];
    const int64_t first_part = (head * tile_.rows + band.begin) * int64_t{query_parts_};
    for (int first = keys.begin; first < keys.end; first += kStepKeys) {
      ahead_.advance(kStepKeys * work_.depth / 2);
      unit_.multiply({.left = work_.queries + first_part * work_.query_stride,
                      .left_stride = work_.query_stride,
                      .rows = band.size() * query_parts_,
                      .steps = work_.depth / kBf16StepColumns,
                      .right = packed(work_.keys, first),
                      .step_stride = kMatrixTileElements,
                      .column_stride = int64_t{kMatrixTileSize} * work_.depth,
                      .sums = products[0],
                      .sums_stride = kStepKeys});
      ahead_.advance(kStepKeys * work_.depth / 2);
      add_parts(products[0], kStepKeys, query_parts_, band.size(), kStepKeys, params_.scale,
                scores(head, 0) + first, MatrixWorkspace::kScoreStride);
    }
  }

  void cap(float* scores, Range keys) const {
    const Vector limit = splat(params_.softcap);
    for (int key = keys.begin; params_.softcap != 0 && key < keys.end; key += kLanes) {
      store(hn::Mul(tanh(hn::Div(load(scores + key), limit)), limit), scores + key);
    }
  }

  // Computes a row's scores again, with whole queries.
  void score_in_f32(int head, int row, Range keys, float* scores) const {
    HWY_ALIGN float query[kMaxHeadDim];
    HWY_ALIGN float key_row[kMaxHeadDim] = {};
    read_padded(params_.q, tile_.offset(params_, params_.q, head, row), params_.dim, work_.depth,
                query);
    for (int key = keys.begin; key < keys.end; ++key) {
      convert(vector(Side::kKeys, head, key), 1, params_.dim, key_row, 1);
      Vector sum = splat(0);
      for (int i = 0; i < work_.depth; i += kLanes) {
        sum = hn::MulAdd(load(query + i), load(key_row + i), sum);
      }
      scores[key] = sum_of(sum) * params_.scale;
    }
  }

  // Caps and masks a row's scores, and returns the largest, or NaN if one of them is.
  float largest_score(float* scores, Range seen) const {
    const Range steps = in_steps(seen);
    cap(scores, steps);
    std::fill(scores + steps.begin, scores + seen.begin, -kInfinity);
    std::fill(scores + seen.end, scores + steps.end, -kInfinity);
    Vector max = splat(-kInfinity);
    auto has_nan = hn::IsNaN(max);
    for (int key = steps.begin; key < steps.end; key += 2 * kLanes) {
      const Vector even = load(scores + key);
      const Vector odd = load(scores + key + kLanes);
      max = hn::Max(hn::Max(even, odd), max);
      has_nan = hn::Or(has_nan, hn::IsNaN(hn::Add(even, odd)));
    }
    return hn::AllFalse(kF32, has_nan) ? max_of(max) : NAN;
  }

  void find_maxima(int head, Range band) {
    const Range steps = in_steps(seen_by(band));
    for (int row = band.begin; row < band.end; ++row) {
      float* own = scores(head, row - band.begin);
      Range seen = seen_by({row, row + 1});
      if (seen.empty()) seen = {};
      float max = largest_score(own, seen);
      if (std::isnan(max)) {
        score_in_f32(head, row, seen, own);
        max = largest_score(own, seen);
      }
      state_.max(head * tile_.padded_rows() + row) = max;
      const Range kept = seen.empty() ? Range{steps.end, steps.end} : in_steps(seen);
      std::fill(own + steps.begin, own + kept.begin, -kInfinity);
      std::fill(own + kept.end, own + steps.end, -kInfinity);
      store(splat(0), sums(head, row - band.begin));
    }
  }

  // Turns the scores of some keys into weights, and splits those into parts.
  void weigh(int head, Range band, Range keys) {
    constexpr int64_t kStride = MatrixWorkspace::kWeightStride;
    with_constant<kMostParts>(weight_parts_, [&](auto parts) HWY_ATTR {
      for (int row = 0; row < band.size(); ++row) {
        const float max = state_.max(head * tile_.padded_rows() + band.begin + row);
        const Vector shift = splat(max == -kInfinity ? 0 : max);
        const float* from = scores(head, row) + keys.begin;
        BF16* to = work_.weights + row * kStride * parts();
        Vector sum = load(sums(head, row));
        for (int first = 0, count = keys.size(); first < count; first += kStepKeys) {
          for (int64_t i = 0; i < kStepPairs; i += kLanes) {
            const Vector low = exp_of_negative(hn::Sub(load(from + first + i), shift));
            const Vector high =
                exp_of_negative(hn::Sub(load(from + first + kStepPairs + i), shift));
            sum = hn::Add(sum, hn::Add(low, high));
            split_pairs<parts()>(low, high, to + first + 2 * i, kStride);
          }
        }
        store(sum, sums(head, row));
      }
    });
  }

  void add_values(int head, Range band, Range keys, bool continues) {
    constexpr int kChannels = kProductColumns;
    for (int64_t channel = 0; channel < work_.depth; channel += kChannels) {
      ahead_.advance(keys.size() * kChannels);
      unit_.multiply({.left = work_.weights,
                      .left_stride = MatrixWorkspace::kWeightStride,
                      .rows = band.size() * weight_parts_,
                      .steps = keys.size() / kStepKeys,
                      .right = packed(work_.values, keys.begin) + channel * kStepKeys,
                      .step_stride = int64_t{kStepKeys} * work_.depth,
                      .column_stride = kMatrixTileElements,
                      .sums = totals(head, 0) + channel,
                      .sums_stride = state_.stride,
                      .accumulates = continues});
    }
  }

  void finish(int head, Range band) {
    if (seen_by(band).empty()) add_values(head, band, {}, /*continues=*/false);
    const SoftmaxState state = state_.from(head * tile_.padded_rows() + band.begin);
    for (int row = 0; row < band.size(); ++row) {
      HWY_ALIGN float sorted[kMaxHeadDim];
      add_parts(totals(head, row), state.stride, weight_parts_, 1, work_.depth, 1, sorted, 0);
      unsort_channels(sorted, work_.depth, state.values(row));
      state.sum(row) = sum_of(load(sums(head, row)));
      const Range seen =
          values_are_finite_ ? Range{} : seen_by({band.begin + row, band.begin + row + 1});
      for (int key = seen.begin; key < seen.end; ++key) {
        const Vector weight = exp_of_negative(splat(scores(head, row)[key] - state.max(row)));
        add_non_finite(vector(Side::kValues, head, key), params_.dim, weight, state.values(row));
      }
    }
  }

  const Bf16Kernel& unit_;
  const AttentionParams& params_;
  const AttentionTile& tile_;
  MatrixWorkspace work_;
  SoftmaxState state_;
  int first_key_;
  Range keys_;  // Those that the tile sees.
  Range steps_;
  bool streamed_;
  int query_parts_ = query_parts(params_);
  int weight_parts_ = weight_parts(params_);
  bool values_are_finite_ = true;
  Lookahead ahead_;
  Block blocks_[kSegmentKeys / kBlockKeys + 1];  // The last is only prefetched.
  float sums_[kStreamedRows][kLanes];
  BF16 padded_[kStepKeys][kMaxHeadDim];
};

}  // namespace

void split_queries(const AttentionParams& params, const AttentionTile& tile, float* memory) {
  const MatrixWorkspace work(memory, params.dim);
  const int parts = query_parts(params);
  HWY_ALIGN float query[kMaxHeadDim];
  BF16* to = work.queries;
  for (int head = 0; head < tile.kv_heads; ++head) {
    for (int row = 0; row < tile.rows; ++row, to += parts * work.query_stride) {
      prefetch_later_row(params, tile, params.q, params.dim, head, row);
      read_padded(params.q, tile.offset(params, params.q, head, row), params.dim, work.depth,
                  query);
      split(query, work.depth, parts, to, work.query_stride);
    }
  }
}

void attend_on_matrix_unit(const Cpu& cpu, const AttentionParams& params, const AttentionTile& tile,
                           int segment, float* memory, SoftmaxState state) {
  MatrixSegment(*cpu.target.bf16, params, tile, segment, memory, state).run();
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

SegmentKernels matrix_segment_kernels(const Cpu& cpu) {
  return {TRINE_FOR_TARGET(cpu, split_queries), TRINE_FOR_TARGET(cpu, attend_on_matrix_unit)};
}

}  // namespace trine::cpu
#endif
