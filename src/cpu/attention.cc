// Attention for decode and prefill alike; attention_work.h says how the work is split.
// Each block of keys is converted to f32 once for the whole tile, K transposed, and both products
// run on the micro-kernel of matmul-inl.h, six rows at a time.
#include <algorithm>
#include <cmath>
#include <vector>

#include "core/parallel.h"
#include "cpu/attention_work.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention.cc"
#include <hwy/foreach_target.h>

#include "cpu/math-inl.h"
#include "cpu/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR
void transpose_keys(Matrix rows, int dim, float* to) {
  for (int64_t channel = 0; channel < dim; ++channel) to[channel * kBlockKeys] = rows.data[channel];
}
#else
// Four floats from each of the rows 0, 4, 8, ..., one to each 128-bit block.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const float* from, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    const int64_t upper = hn::MaxLanes(half) * stride;
    return hn::Combine(tag, load_blocks(half, from + upper, stride),
                       load_blocks(half, from, stride));
  }
}

// Turns kLanes rows into kLanes columns of [dim, kBlockKeys], with shuffles inside blocks only.
void transpose_keys(Matrix rows, int dim, float* to) {
  for (int64_t channel = 0; channel < dim; channel += 4) {
    const float* from = rows.data + channel;
    const Vector row0 = load_blocks(kF32, from, rows.stride);
    const Vector row1 = load_blocks(kF32, from + rows.stride, rows.stride);
    const Vector row2 = load_blocks(kF32, from + 2 * rows.stride, rows.stride);
    const Vector row3 = load_blocks(kF32, from + 3 * rows.stride, rows.stride);
    const Vector even_low = hn::InterleaveLower(kF32, row0, row2);
    const Vector odd_low = hn::InterleaveLower(kF32, row1, row3);
    const Vector even_high = hn::InterleaveUpper(kF32, row0, row2);
    const Vector odd_high = hn::InterleaveUpper(kF32, row1, row3);
    store(hn::InterleaveLower(kF32, even_low, odd_low), to + channel * kBlockKeys);
    store(hn::InterleaveUpper(kF32, even_low, odd_low), to + (channel + 1) * kBlockKeys);
    store(hn::InterleaveLower(kF32, even_high, odd_high), to + (channel + 2) * kBlockKeys);
    store(hn::InterleaveUpper(kF32, even_high, odd_high), to + (channel + 3) * kBlockKeys);
  }
}
#endif

int64_t padded_dim(const AttentionParams& params) { return round_up(params.dim, kMatmulColumns); }

void read_key(const Heads& view, int64_t offset, int64_t count, int64_t padded, float* to) {
  visit_cached(view.dtype, [&]<class T>(T) HWY_ATTR {
    convert(static_cast<const T*>(view.data) + offset, view.step, count, to, 1);
  });
  std::fill(to + count, to + padded, 0.0F);
}

// Fills work.keys and work.values with keys [first, first + count), and zeros for the missing keys.
void load_block(const AttentionParams& params, const AttentionTile& tile, int first, int count,
                const AttentionWorkspace& work) {
  const int64_t width = padded_dim(params);
  int64_t k_offsets[kBlockKeys];
  int64_t v_offsets[kBlockKeys];
  const int skipped = std::max(tile.window_start(params, 0) - first, 0);
  int entry = (tile.first_key + first + skipped) / params.page_size;
  int slot = (tile.first_key + first + skipped) % params.page_size;
  const int64_t own_page = params.kv_starts.data != nullptr ? 0 : tile.seq;
  for (int key = skipped; key < count; ++key) {
    const int64_t page = params.paged ? params.page_table.at(tile.seq, entry) : own_page;
    k_offsets[key] = params.k.offset(page, slot, tile.kv_head);
    v_offsets[key] = params.v.offset(page, slot, tile.kv_head);
    if (++slot == params.page_size) {
      slot = 0;
      ++entry;
    }
  }
  // The buffer of the values stages the keys on their way to being transposed.
  for (int key = 0; key < kBlockKeys; key += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const bool present = key + lane >= skipped && key + lane < count;
      read_key(params.k, present ? k_offsets[key + lane] : 0, present ? params.dim : 0, width,
               work.values + lane * work.stride);
    }
    transpose_keys({work.values, work.stride}, params.dim, work.keys + key);
  }
  for (int key = 0; key < count; ++key) {
    const bool present = key >= skipped;
    read_key(params.v, present ? v_offsets[key] : 0, present ? params.dim : 0, width,
             work.values + key * work.stride);
  }
}

// Turns one row's scores into weights, and returns the factor that its older weights shrink by.
HWY_INLINE float update_softmax(float* scores, int start, int visible, float& max, float& sum) {
  std::fill(scores, scores + start, -kInfinity);
  std::fill(scores + visible, scores + kBlockKeys, -kInfinity);
  Vector largest = splat(max);
  for (int key = 0; key < kBlockKeys; key += kLanes) largest = hn::Max(load(scores + key), largest);
  const float new_max = max_of(largest);
  const Vector shift = splat(new_max == -kInfinity ? 0 : new_max);
  Vector total = splat(0);
  for (int key = 0; key < kBlockKeys; key += kLanes) {
    const Vector weight = exp_of_negative(hn::Sub(load(scores + key), shift));
    store(weight, scores + key);
    total = hn::Add(total, weight);
  }
  const float shrink = new_max == max ? 1 : hn::GetLane(exp_of_negative(splat(max - new_max)));
  max = new_max;
  sum = sum * shrink + sum_of(total);
  return shrink;
}

// Adds the loaded block, which starts at key `first`, to the state of a few rows.
void attend_rows(const AttentionParams& params, const AttentionTile& tile, int first, int row,
                 const AttentionWorkspace& work) {
  const int rows = std::min(kMatmulRows, tile.rows - row);
  const auto visible = [&](int i) {
    return std::clamp(tile.visible(params, row + i) - first, 0, kBlockKeys);
  };
  const int keys = visible(rows - 1);
  if (keys == 0) return;

  HWY_ALIGN float scores[kMatmulRows][kBlockKeys];
  multiply({work.queries + row * work.stride, work.stride}, {work.keys, kBlockKeys}, rows,
           params.dim, round_up(keys, kMatmulColumns),
           [to = &scores[0][0], scale = params.scale * params.k_scale.at(tile.kv_head)](
               int i, int64_t key, Vector sum)
               HWY_ATTR { store(hn::Mul(sum, splat(scale)), to + int64_t{i} * kBlockKeys + key); });
  const bool whole = visible(0) == kBlockKeys;
  float shrink[kMatmulRows];
  for (int i = 0; i < rows; ++i) {
    if (params.softcap != 0) {
      const Vector cap = splat(params.softcap);
      for (int key = 0; key < keys; key += kLanes) {
        store(hn::Mul(tanh(hn::Div(load(scores[i] + key), cap)), cap), scores[i] + key);
      }
    }
    const int start = std::clamp(tile.window_start(params, row + i) - first, 0, kBlockKeys);
    shrink[i] = update_softmax(scores[i], start, whole ? kBlockKeys : visible(i),
                               work.segment.max[row + i], work.segment.sum[row + i]);
  }
  multiply({&scores[0][0], kBlockKeys}, {work.values, work.stride}, rows, keys, padded_dim(params),
           [values = work.segment.values + row * work.stride, stride = work.stride, &shrink](
               int i, int64_t channel, Vector sum) HWY_ATTR {
             float* to = values + i * stride + channel;
             store(hn::MulAdd(load(to), splat(shrink[i]), sum), to);
           });
}

}  // namespace

void load_queries(const AttentionParams& params, const AttentionTile& tile,
                  const AttentionWorkspace& work) {
  for (int row = 0; row < tile.rows; ++row) {
    read(params.q, tile.offset(params, params.q, row), params.dim,
         work.queries + row * work.stride);
  }
}

// Leaves the state of one segment in work.segment.
void attend_segment(const AttentionParams& params, const AttentionTile& tile, int segment,
                    const AttentionWorkspace& work) {
  std::fill_n(work.segment.max, tile.rows, -kInfinity);
  std::fill_n(work.segment.sum, tile.rows, 0.0F);
  std::fill_n(work.segment.values, tile.rows * work.stride, 0.0F);
  const int end = std::min((segment + 1) * kSegmentKeys, tile.visible(params, tile.rows - 1));
  const int start = tile.window_start(params, 0) / kBlockKeys * kBlockKeys;
  for (int first = std::max(segment * kSegmentKeys, start); first < end; first += kBlockKeys) {
    load_block(params, tile, first, std::min(kBlockKeys, end - first), work);
    for (int row = 0; row < tile.rows; row += kMatmulRows) {
      attend_rows(params, tile, first, row, work);
    }
  }
}

// Merges work.segment into `total`, and after the last segment writes the output.
void merge_segment(const AttentionParams& params, const AttentionTile& tile, int segment,
                   const AttentionWorkspace& work, const SoftmaxState& total) {
  const int64_t width = padded_dim(params);
  const bool last = segment + 1 == tile.segments(params);
  for (int row = 0; row < tile.rows; ++row) {
    const float* from = work.segment.values + row * work.stride;
    float* to = total.values + row * work.stride;
    if (segment == tile.first_segment(params)) {
      total.max[row] = work.segment.max[row];
      total.sum[row] = work.segment.sum[row];
      std::copy_n(from, width, to);
    } else if (work.segment.sum[row] != 0) {
      const float max = std::max(total.max[row], work.segment.max[row]);
      const float old_share = std::exp(total.max[row] - max);
      const float new_share = std::exp(work.segment.max[row] - max);
      total.max[row] = max;
      total.sum[row] = total.sum[row] * old_share + work.segment.sum[row] * new_share;
      for (int64_t i = 0; i < width; i += kLanes) {
        store(hn::MulAdd(load(to + i), splat(old_share), hn::Mul(load(from + i), splat(new_share))),
              to + i);
      }
    }
    if (!last) continue;
    float max = total.max[row];
    float sum = total.sum[row];
    float factor = params.v_scale.at(tile.kv_head);
    float sink = -kInfinity;
    if (params.sinks.data != nullptr && tile.seq < params.seqs) {
      const int head = tile.kv_head * params.group + (tile.first_row + row) % params.group;
      read(params.sinks, head * params.sinks.step, 1, &sink);
    }
    if (sink != -kInfinity) {
      max = std::max(max, sink);
      const float shrink = std::exp(total.max[row] - max);
      sum = sum * shrink + std::exp(sink - max);
      factor *= shrink;
    }
    if (params.lse.data != nullptr) {
      static_cast<float*>(params.lse.data)[tile.offset(params, params.lse, row)] =
          max + std::log(sum);
    }
    for (int64_t i = 0; i < width; i += kLanes) {
      store(sum == 0 ? splat(0) : hn::Mul(hn::Div(load(to + i), splat(sum)), splat(factor)),
            to + i);
    }
    write(to, params.dim, params.out, tile.offset(params, params.out, row));
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {
namespace {

// Within a head the last rows come first: under a causal mask they take the longest.
std::vector<AttentionTile> list_tiles(const AttentionParams& params) {
  std::vector<AttentionTile> tiles;
  const bool ragged = params.q_starts.data != nullptr;
  // The rows past the last offset are one more sequence, with no keys.
  for (int seq = 0; seq < params.seqs + (ragged ? 1 : 0); ++seq) {
    const bool padding = seq == params.seqs;
    AttentionTile tile{.seq = seq, .queries = params.queries};
    if (ragged) {
      tile.first_query = static_cast<int>(params.q_starts.at(seq));
      if (!padding) tile.queries = static_cast<int>(params.q_starts.at(seq + 1));
      tile.queries -= tile.first_query;
    }
    if (!padding && params.kv_starts.data != nullptr) {
      tile.first_key = static_cast<int>(params.kv_starts.at(seq));
      tile.keys = static_cast<int>(params.kv_starts.at(seq + 1)) - tile.first_key;
    } else if (!padding) {
      tile.keys = params.paged ? static_cast<int>(params.seq_lens.at(seq)) : params.max_keys;
    }
    const int rows = tile.queries * params.group;
    for (tile.kv_head = 0; tile.kv_head < params.kv_heads; ++tile.kv_head) {
      for (int index = ceil_div(rows, kTileRows) - 1; index >= 0; --index) {
        tile.first_row = index * kTileRows;
        tile.rows = std::min(kTileRows, rows - tile.first_row);
        tiles.push_back(tile);
      }
    }
  }
  return tiles;
}

}  // namespace

size_t attention_scratch(const Cpu& cpu, int dim) {
  return cpu.threads * AttentionWorkspace(nullptr, dim).floats * sizeof(float);
}

void attention(const Cpu& cpu, const AttentionParams& params, std::byte* scratch) {
  const auto load = TRINE_FOR_TARGET(cpu, load_queries);
  const auto attend = TRINE_FOR_TARGET(cpu, attend_segment);
  const auto merge = TRINE_FOR_TARGET(cpu, merge_segment);
  const int64_t floats = AttentionWorkspace(nullptr, params.dim).floats;
  const auto workspace = [&](int thread) {
    return AttentionWorkspace(reinterpret_cast<float*>(scratch) + thread * floats, params.dim);
  };

  std::vector<AttentionTile> tiles = list_tiles(params);
  const auto cost = [&](const AttentionTile& tile) {
    constexpr int kLoadCostInRows = 6;
    return int64_t{tile.visible(params, tile.rows - 1) - tile.window_start(params, 0)} *
           (tile.rows + kLoadCostInRows);
  };
  int64_t total_cost = 0;
  for (const AttentionTile& tile : tiles) total_cost += cost(tile);
  const int threads = threads_for(cpu.threads, total_cost * params.dim);

  // A tile that is a large part of one thread's share is spread over all of them, by segment.
  const auto shared = std::ranges::stable_partition(tiles, [&](const AttentionTile& tile) {
    return tile.segments(params) == tile.first_segment(params) + 1 ||
           cost(tile) * threads * 4 <= total_cost;
  });
  parallel_for(threads, shared.begin() - tiles.begin(), [&](int64_t index, int thread) {
    const AttentionTile& tile = tiles[index];
    const AttentionWorkspace work = workspace(thread);
    load(params, tile, work);
    for (int segment = tile.first_segment(params); segment < tile.segments(params); ++segment) {
      attend(params, tile, segment, work);
      merge(params, tile, segment, work, work.total);
    }
  });

  std::vector<std::pair<const AttentionTile*, int>> segments;
  for (const AttentionTile& tile : shared) {
    for (int segment = tile.first_segment(params); segment < tile.segments(params); ++segment) {
      segments.emplace_back(&tile, segment);
    }
  }
  parallel_for_ordered(
      threads, std::ssize(segments),
      [&](int64_t index, int thread) {
        const auto [tile, segment] = segments[index];
        load(params, *tile, workspace(thread));
        attend(params, *tile, segment, workspace(thread));
      },
      [&](int64_t index, int thread) {
        const auto [tile, segment] = segments[index];
        merge(params, *tile, segment, workspace(thread), workspace(0).total);
      });
}

}  // namespace trine::cpu
#endif
