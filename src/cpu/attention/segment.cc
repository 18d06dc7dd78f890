// Computes a tile's softmax state over one segment of keys. work.h defines the terms. There are two
// loop orders, which do the same arithmetic and so give the same bits.
//
// - Buffered, for prefill. A tile of many rows is compute-bound, so each block of keys and values
//   is converted once into an f32 buffer, which all its bands then read.
// - Streamed, for decode. A tile of one band is memory-bound, so it reads a run of a few tokens
//   at a time for all its KV heads, which are contiguous in most cache layouts. It reads them in
//   place where their dtype and strides allow.
//
// Both prefetch the next keys or values while they compute, because the hardware prefetcher cannot
// follow a page table. In the usual f32 cache, the streamed order leaves that to the micro-kernels,
// whose one prefetch for each line that they read keeps memory the most evenly busy.
#include <unistd.h>

#include <algorithm>

#include "cpu/attention/prefetch.h"
#include "cpu/attention/work.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/segment.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/values-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStreamedKeys = 16;

// Whether each key's vectors lie at one distance from those of the next head, and of the next run.
bool has_regular_runs(const AttentionParams& params, const AttentionTile& tile) {
  return params.k.dtype == DType::kF32 && params.dim % kLineFloats == 0 &&
         params.value_dim % kLineFloats == 0 && has_adjacent_heads(params.k, tile.kv_heads) &&
         has_adjacent_heads(params.v, tile.kv_heads) &&
         (!params.paged || params.page_size % kStreamedKeys == 0);
}

// The keys of a regular run often lie 4 KiB apart, and so compete for the ways of one L1 set.
int keys_of_regular_run() {
  static const int kKeys = sysconf(_SC_LEVEL1_DCACHE_ASSOC) > 8 ? kStreamedKeys : kStreamedKeys / 2;
  return kKeys;
}

class Segment {
 public:
  Segment(const AttentionParams& params, const AttentionTile& tile, const AttentionWorkspace& work,
          SoftmaxState state)
      : params_(params),
        tile_(tile),
        work_(work),
        state_(state),
        streamed_(tile.rows <= kBandRows),
        regular_(has_regular_runs(params, tile)),
        run_keys_(regular_ ? keys_of_regular_run() : kStreamedKeys),
        depth_(round_up(params.dim, kDepthStep)),
        width_(round_up(params.value_dim, int{kLanes})),
        ahead_(params.k.dtype, tile.kv_heads),
        values_ahead_(params.k.dtype, tile.kv_heads) {
    for (int row = 0; row < tile.padded_rows(); ++row) {
      const Range visible = tile.visible(params, std::min(row, tile.rows - 1));
      std::fill_n(begins_ + row * kQuad, kQuad, visible.begin);
      std::fill_n(ends_ + row * kQuad, kQuad, visible.end);
    }
    if (params.tree.data != nullptr && tile.seq < params.seqs) read_tree();
    if (params.alibi_slopes.data != nullptr) read_slopes();
    // The streamed order reuses the first few rows of the buffers, so that they stay in L1.
    for (int key = 0; key < kBlockKeys; ++key) {
      buffer_offsets_[key] = (streamed_ ? key % kStreamedKeys : key) * state.stride;
    }
    for (int head = 0; streamed_ && head < tile.kv_heads; ++head) {
      streamed_bands_[head] = band_at(head, 0);
    }
    std::fill_n(maxima_, tile.state_rows() * kQuad, -kInfinity);
    std::fill_n(sums_, tile.state_rows() * kQuad, 0.0F);
    std::fill_n(state.data, tile.state_rows() * state.stride, 0.0F);
  }

  void run(int segment) {
    const Range span = tile_.span(params_);
    const Range keys = span.within({segment * kSegmentKeys, (segment + 1) * kSegmentKeys});
    Block blocks[2];
    Block* block = &blocks[0];
    Block* next = &blocks[1];
    block->locate(params_, tile_, span, keys.begin / kBlockKeys * kBlockKeys);
    if (streamed_)
      prefetch_during({}, params_.k, block->k_offsets, run_at(*block, block->keys.begin));
    for (; block->first < keys.end; std::swap(block, next)) {
      next->locate(params_, tile_, span, block->first + kBlockKeys);
      if (streamed_) {
        stream_keys(*block);
        stream_values(*block, *next);
      } else {
        attend_buffered(*block, *next);
      }
    }
    for (int row = 0; row < tile_.state_rows(); ++row) {
      state_.max(row) = maxima_[row * kQuad];
      for (int lane = 0; lane < kQuad; ++lane) state_.sum(row) += sums_[row * kQuad + lane];
    }
  }

 private:
  void read_tree() {
    uint64_t lineages[kMaxTreeQueries];  // A bit for a query, and one for each of its ancestors.
    // Without q_starts, each sequence has one row.
    const int first = params_.q_starts.data != nullptr ? tile_.first_query : tile_.seq;
    for (int query = 0; query < tile_.queries; ++query) {
      const int64_t parent = params_.tree.at(first + query);
      lineages[query] = uint64_t{1} << query | (parent < 0 ? 0 : lineages[parent]);
    }
    for (int row = 0; row < tile_.padded_rows(); ++row) {
      const int query = tile_.query(params_, std::min(row, tile_.rows - 1));
      hidden_[row] = ~lineages[query] & ((uint64_t{1} << query) - 1);
    }
    has_tree_ = true;
  }

  void read_slopes() {
    for (int row = 0; row < tile_.padded_rows(); ++row) {
      const int real = std::min(row, tile_.rows - 1);
      std::fill_n(own_keys_ + row * kQuad, kQuad,
                  tile_.first_own_key() + tile_.query(params_, real));
      for (int head = 0; head < tile_.kv_heads; ++head) {
        std::fill_n(slopes_ + (head * tile_.padded_rows() + row) * kQuad, kQuad,
                    params_.alibi_slopes.at(tile_.query_head(params_, head, real)));
      }
    }
  }

  int dim_of(const Heads& cache) const {
    return &cache == &params_.k ? params_.dim : params_.value_dim;
  }

  Band band_at(int head, int row) {
    const int state_row = head * tile_.padded_rows() + row;
    const int block_row = streamed_ ? state_row : 0;
    const float k_scale = cache_scale(params_.k, params_.k_scale, tile_.first_kv_head + head);
    return {.rows = std::min(kBandRows, tile_.rows - row),
            .scale = params_.scale * k_scale,
            .queries = work_.queries + state_row * depth_,
            .begins = begins_ + row * kQuad,
            .ends = ends_ + row * kQuad,
            .hidden = has_tree_ ? hidden_ + row : nullptr,
            .first_own_key = tile_.first_own_key(),
            .slopes = params_.alibi_slopes.data != nullptr ? slopes_ + state_row * kQuad : nullptr,
            .own_keys = own_keys_ + row * kQuad,
            .maxima = maxima_ + state_row * kQuad,
            .sums = sums_ + state_row * kQuad,
            .shrinks = shrinks_ + block_row * kQuad,
            .scores = work_.scores + block_row * kBlockKeys,
            .weights = work_.weights + block_row * kBlockKeys,
            .pieces = work_.pieces + block_row * state_.stride,
            .state = state_.from(state_row)};
  }

  template <class T>
  KeyRows<T> in_place(const Heads& cache, int head, const int64_t* offsets) const {
    KeyRows<T> rows{static_cast<const T*>(cache.data) + head * cache.head_stride, offsets};
    if (!regular_) return rows;
    constexpr int kLeadFloats = 512;
    const int lead = std::min(ceil_div(kLeadFloats, params_.dim), tile_.kv_heads);
    rows.ahead = head + lead < tile_.kv_heads
                     ? lead * cache.head_stride
                     : next_start_ - run_start_ + (lead - tile_.kv_heads) * cache.head_stride;
    return rows;
  }

  KeyRows<float> buffered(const Heads& cache, int head, const int64_t* offsets, Range keys,
                          float* buffer) const {
    widen_rows(cache, head, offsets, keys, dim_of(cache), buffer + buffer_offsets_[keys.begin],
               state_.stride);
    return {buffer, buffer_offsets_};
  }

  void attend_buffered(const Block& block, const Block& next) {
    const int pairs = tile_.rows * block.keys.size();
    ahead_.aim(params_.k, params_.dim, part_of(next.k_offsets, next.keys), pairs * depth_);
    values_ahead_.aim(params_.v, params_.value_dim, part_of(next.v_offsets, next.keys),
                      pairs * width_);
    const auto keys = buffered(params_.k, 0, block.k_offsets, whole_steps(block.keys), work_.keys);
    const auto values = buffered(params_.v, 0, block.v_offsets, block.keys, work_.values);
    for (int row = 0; row < tile_.rows; row += kBandRows) {
      const Band band = band_at(0, row);
      const Range seen = band.seen_by_any(block, block.keys);
      if (seen.empty()) continue;
      score(band, keys, whole_steps(seen), depth_, ahead_);
      weigh(band, block, params_.softcap);
      add_block(band, block, values, seen, width_, values_ahead_);
    }
  }

  // Returns the run of keys that are streamed together, from `key` up to the next multiple of
  // run_keys_.
  Range run_at(const Block& block, int key) const {
    return block.keys.within({key, (key | (run_keys_ - 1)) + 1});
  }

  void prefetch_during(Range run, const Heads& cache, const int64_t* offsets, Range keys) {
    if (regular_) {
      run_start_ = next_start_;
      if (!keys.empty()) next_start_ = static_cast<const float*>(cache.data) + offsets[keys.begin];
    } else {
      ahead_.aim(cache, dim_of(cache), part_of(offsets, keys),
                 tile_.kv_heads * tile_.rows * run.size() * depth_);
    }
  }

  void score_run(const Band& band, int head, const Block& block, Range steps) {
    const Heads& k = params_.k;
    const bool direct = k.step == 1 && params_.dim == depth_;
    if (direct && k.dtype == DType::kF32) {
      return score(band, in_place<float>(k, head, block.k_offsets), steps, depth_, ahead_);
    }
    // Reading bf16 in place converts one quad at a time, again for each query panel. With wide
    // vectors or several panels it is faster to convert into the buffer first.
    if constexpr (kVectorRows <= 2) {
      if (direct && k.dtype == DType::kBF16 && band.rows <= kQueryPanelRows) {
        return score(band, in_place<BF16>(k, head, block.k_offsets), steps, depth_, ahead_);
      }
    }
    score(band, buffered(k, head, block.k_offsets, steps, work_.keys), steps, depth_, ahead_);
  }

  void stream_keys(const Block& block) {
    const Heads& k = params_.k;
    for (Range run = run_at(block, block.keys.begin); !run.empty(); run = run_at(block, run.end)) {
      if (run.end < block.keys.end) {
        prefetch_during(run, k, block.k_offsets, run_at(block, run.end));
      } else {
        prefetch_during(run, params_.v, block.v_offsets, run_at(block, block.keys.begin));
      }
      const Range steps = whole_steps(run);
      for (int head = 0; head < tile_.kv_heads; ++head) {
        score_run(streamed_bands_[head], head, block, steps);
      }
    }
    for (int head = 0; head < tile_.kv_heads; ++head) {
      weigh(streamed_bands_[head], block, params_.softcap);
    }
  }

  void stream_values(const Block& block, const Block& next) {
    const Heads& v = params_.v;
    const bool direct = is_float(v.dtype) && v.step == 1 && width_ == params_.value_dim;
    for (int head = 0; head < tile_.kv_heads; ++head) clear_pieces(streamed_bands_[head]);
    for (Range run = run_at(block, block.keys.begin); !run.empty(); run = run_at(block, run.end)) {
      if (run.end < block.keys.end) {
        prefetch_during(run, v, block.v_offsets, run_at(block, run.end));
      } else {
        prefetch_during(run, params_.k, next.k_offsets, run_at(next, 0));
      }
      for (int head = 0; head < tile_.kv_heads; ++head) {
        const auto add = [&](auto values) HWY_ATTR {
          add_piece(streamed_bands_[head], block, values, run, width_, ahead_);
        };
        if (direct) {
          visit_float(v.dtype,
                      [&]<class T>(T) HWY_ATTR { add(in_place<T>(v, head, block.v_offsets)); });
        } else {
          add(buffered(v, head, block.v_offsets, run, work_.keys));
        }
      }
    }
    for (int head = 0; head < tile_.kv_heads; ++head) join_pieces(streamed_bands_[head], width_);
  }

  const AttentionParams& params_;
  const AttentionTile& tile_;
  const AttentionWorkspace& work_;
  SoftmaxState state_;
  bool streamed_;
  bool regular_;
  bool has_tree_ = false;
  int run_keys_;  // A power of two.
  // With regular runs: the first key or value of the run being read, and that of the next.
  const float* run_start_ = nullptr;
  const float* next_start_ = nullptr;
  int depth_;  // dim, rounded up to a multiple of kDepthStep.
  int width_;  // value_dim, rounded up to whole vectors.
  Lookahead ahead_;
  // The buffered order needs a second prefetcher, because its bands alternate between keys and
  // values.
  Lookahead values_ahead_;
  int64_t buffer_offsets_[kBlockKeys];
  HWY_ALIGN int32_t begins_[kTileRows * kQuad];
  HWY_ALIGN int32_t ends_[kTileRows * kQuad];
  Band streamed_bands_[kStreamedHeads];  // That order has one band for each KV head.
  uint64_t hidden_[kTileRows];
  HWY_ALIGN int32_t own_keys_[kTileRows * kQuad];
  HWY_ALIGN float slopes_[kTileRows * kQuad];
  HWY_ALIGN float maxima_[kTileRows * kQuad];
  HWY_ALIGN float sums_[kTileRows * kQuad];
  HWY_ALIGN float shrinks_[kStreamedRows * kQuad];
};

}  // namespace

void load_queries(const AttentionParams& params, const AttentionTile& tile, float* memory) {
  const AttentionWorkspace work(memory, params.widest_dim());
  const Heads& q = params.q;
  const int depth = round_up(params.dim, kDepthStep);
  HWY_ALIGN float query[kMaxKeyDim];
  for (int head = 0; head < tile.kv_heads; ++head) {
    for (int row = 0; row < round_up(tile.rows, kVectorRows); ++row) {
      prefetch_later_row(params, tile, q, params.dim, head, row);
      const int64_t offset = tile.offset(params, q, head, std::min(row, tile.rows - 1));
      read_padded(q, offset, params.dim, depth, query);
      pack_query(query, row, tile.rows, depth, work.queries + head * tile.padded_rows() * depth);
    }
  }
}

void attend_segment(const Cpu& /*cpu*/, const AttentionParams& params, const AttentionTile& tile,
                    int segment, float* memory, SoftmaxState state) {
  const AttentionWorkspace work(memory, params.widest_dim());
  Segment(params, tile, work, state).run(segment);
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

SegmentKernels segment_kernels(const Cpu& cpu) {
  return {TRINE_FOR_TARGET(cpu, load_queries), TRINE_FOR_TARGET(cpu, attend_segment)};
}

}  // namespace trine::cpu
#endif
