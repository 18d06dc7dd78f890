// Decode attention that is built for latency. A block finds its keys from its own sequence's
// length, with no search for a share, and a short sequence needs no merge through memory. For the
// engine it also applies RoPE and writes the KV cache, and loads the older keys before the query
// exists.
//
// A block takes one part of the keys for one KV head. Its warps take them round-robin, 16 at a
// time, each with its own cp.async pipeline and online softmax. The products are transposed, S^T =
// K Q^T and O^T = V^T P^T, so the heads of a GQA group are the eight columns of mma, which halves
// the accumulators. The new key reaches the pipeline through shared memory, and not through the
// cache.
//
// Every rounding is explicit, so that lean.cu and the persistent kernel give the same bits.
#pragma once

#include "cuda/attention/lean_parts.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/device/swizzle.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace trine::cuda {

inline constexpr int kLeanThreads = 32 * LeanPlan::kWarps;

// The work of the first kLeanThreads threads of a block. Without kFused it serves the public op,
// whose queries are ready, whose pages it checks, and whose port may have an `lse` to write.
//
// A Port is where values come from and go to. input(seq, column) is the address of an element of a
// token's q, k and v, and output(seq, column, four) stores four elements of its result.
// until_ready(load) calls load(), which returns its largest_word(), until the data has arrived.
template <class T, int kDim, int kStages, bool kFused = true>
class LeanBlock {
 public:
  static constexpr int kRowBytes = 2 * kDim;
  static constexpr int kTileBytes = 16 * kRowBytes;
  static constexpr int kWarpBytes = 2 * kStages * kTileBytes;
  static constexpr int kSharedBytes = LeanPlan::kWarps * kWarpBytes;

  // The rotated queries, and then the new key and value. The padding avoids bank conflicts.
  struct alignas(16) NewRows {
    T rows[LeanPlan::kMaxGroup + 2][kDim + 8];
  };

  __device__ __forceinline__ LeanBlock(const LeanArguments& arguments, const LeanPart& part,
                                       std::byte* shared)
      : arguments_(arguments), part_(part), shared_(shared), group_(arguments.group) {}

  // Fills the pipelines with keys and values of earlier steps.
  __device__ __forceinline__ void start() {
    int places[kStages];
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage)
      places[stage] = locate(first_key() + stage * kRound);
#pragma unroll
    for (int i = 0; i < 2 * kStages; ++i)
      fetch(i / 2, i % 2, first_key() + i / 2 * kRound, places[i / 2]);
  }

  // Asks L2 for one round of the part.
  __device__ __forceinline__ void prefetch(int round) {
    const int place = locate(first_key() + round * kRound);
    if (place < 0) return;
    const uint4* cache = thread_ % 32 < 16 ? arguments_.k_cache : arguments_.v_cache;
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += 8) ptx::prefetch_far(cache + place + piece);
  }

  // A bad index makes the result NaN. The thread that meets a page outside the cache calls this
  // itself.
  __device__ void poison() { is_poisoned_ = true; }
  __device__ bool is_poisoned() const { return is_poisoned_; }

  template <class Port>
  __device__ __forceinline__ void copy_queries(const Port& port, NewRows& fresh) const {
    const int row = thread_ / kPieces;
    if (row >= group_) return;
    const void* from =
        port.input(part_.seq, (part_.kv_head * group_ + row) * kDim + thread_ % kPieces * 8);
    reinterpret_cast<uint4*>(fresh.rows[row])[thread_ % kPieces] = *static_cast<const uint4*>(from);
  }

  // Sixteen lanes take one head, and each holds the same channels of both its halves. Only the last
  // part needs the new key and value.
  template <class Port>
  __device__ __forceinline__ void rotate(const Port& port, NewRows& fresh) const {
    constexpr int kRun = kDim / 32;
    using Words = std::conditional_t<kRun == 4, uint2, uint32_t>;
    using Floats = Vector<float, kRun>;
    const int heads = group_ + (part_.end == part_.length ? 2 : 0);
    if (warp_ * 2 >= heads) return;
    const int own = min(thread_ / 16, heads - 1);
    const int kind = max(own - group_ + 1, 0);  // 0 for q, 1 for k and 2 for v.
    const int head = kind == 0 ? part_.kv_head * group_ + own
                               : (group_ + kind - 1) * arguments_.kv_heads + part_.kv_head;
    const int first = thread_ % 16 * kRun;
    const float* norm = kind < 2 ? arguments_.norms[kind] : nullptr;
    const float epsilon = arguments_.epsilons[kind % 2];
    const int slot = static_cast<int>(arguments_.slots.at(part_.seq));
    Floats turn[2];  // Cosines and sines.
    Floats weights[2] = {};
    const Words* from[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int at = first + side * kDim / 2;
      turn[side] = *reinterpret_cast<const Floats*>(arguments_.angles +
                                                    part_.seq * arguments_.angles_stride + at);
      if (norm != nullptr) weights[side] = *reinterpret_cast<const Floats*>(norm + at);
      from[side] = static_cast<const Words*>(port.input(part_.seq, head * kDim + at));
    }
    const int page = max(slot, 0) / arguments_.by_page_size;
    int place = kind > 0 && slot >= 0 ? place_of(page, slot - page * arguments_.page_size) : -1;
    uint32_t row = ptx::shared_address(fresh.rows[kind == 0 ? own : kNewKey + kind - 1]);
    Words words[2];
    port.until_ready([&] {
      words[0] = ptx::load_fresh(from[0]);
      words[1] = ptx::load_fresh(from[1]);
      return max(largest_word(words[0]), largest_word(words[1]));
    });

    float values[2][kRun];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      const float value = bits_as<Vector<T, kRun>>(words[i / kRun]).lanes[i % kRun];
      values[i / kRun][i % kRun] = value;
      squares = fmaf(value, value, squares);
    }
    if (__any_sync(kWholeWarp, norm != nullptr)) {
      const float gain = rsqrtf(fmaf(warp_reduce<16>(squares, Sum()), 1.0F / kDim, epsilon));
#pragma unroll
      for (int i = 0; i < 2 * kRun && norm != nullptr; ++i)
        values[i / kRun][i % kRun] *= gain * weights[i / kRun].lanes[i % kRun];
    }
    if (thread_ / 16 >= heads) return;
    T* cached = reinterpret_cast<T*>((kind == 2 ? arguments_.v_cache : arguments_.k_cache) + place);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Vector<T, kRun> turned;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float other = __fmul_rn(side == 0 ? -values[1][i] : values[0][i], turn[1].lanes[i]);
        turned.lanes[i] = T(fmaf(values[side][i], turn[0].lanes[i], other));
      }
      const Words result = kind < 2 ? bits_as<Words>(turned) : words[side];
      const int at = first + side * kDim / 2;
      *ptx::shared_pointer<Words>(row + at * sizeof(T)) = result;
      if (place >= 0) *reinterpret_cast<Words*>(cached + at) = result;
    }
  }

  // Follows one of those two. It writes the result if the sequence has a single part, and otherwise
  // the partial result.
  template <class Port>
  __device__ __forceinline__ void attend(const Port& port, NewRows& fresh) {
    sync();
    take_keys(fresh);
    sync();
    const int row = thread_ / (kDim / 4);
    if (row >= group_) return;
    const SoftmaxState state = join_warps(row);
    if (part_.count == 1) return write(port, row, state);
    float* to = partial(part_.index, row);
    ptx::store_fresh(to + channel(), bits_as<uint4>(state.values));
    if (channel() == 0) ptx::store_fresh(to + kDim, bits_as<uint2>(float2{state.max, state.sum}));
  }

  // Merges the partial results of all the parts, and writes the result.
  template <class Port>
  __device__ __forceinline__ void merge(const Port& port) const {
    constexpr int kBatch = 8;
    const int row = thread_ / (kDim / 4);
    if (row >= group_) return;
    const int step = group_ * partial_floats(kDim);
    const float* from = partial(0, row);
    SoftmaxState joint{{}, -INFINITY, 0};
#pragma unroll 1
    for (int left = part_.count; left > 0; left -= kBatch, from += kBatch * step) {
      uint4 values[kBatch] = {};
      uint2 totals[kBatch];
      port.until_ready([&] {
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          totals[i] = {__float_as_uint(-INFINITY), 0};
          if (i >= left) continue;
          values[i] = ptx::load_fresh(reinterpret_cast<const uint4*>(from + i * step + channel()));
          totals[i] = ptx::load_fresh(reinterpret_cast<const uint2*>(from + i * step + kDim));
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          largest = max(largest, max(largest_word(values[i]), largest_word(totals[i])));
        return largest;
      });
      joint = SoftmaxState::join<kBatch + 1>([&](int i) {
        return i == kBatch ? joint
                           : SoftmaxState{bits_as<float4>(values[i]), __uint_as_float(totals[i].x),
                                          __uint_as_float(totals[i].y)};
      });
    }
    write(port, row, joint);
  }

  static __device__ __forceinline__ void sync() { ptx::sync_threads(1, kLeanThreads); }

 private:
  static constexpr int kRound = LeanPlan::kRoundKeys;
  static constexpr int kPieces = kRowBytes / 16;
  static constexpr int kNewKey = LeanPlan::kMaxGroup;  // Its row in NewRows.

  __device__ int channel() const { return thread_ * 4 % kDim; }
  __device__ int first_key() const { return part_.begin + warp_ * 16; }
  __device__ std::byte* tile(int stage, int is_v) const {
    return shared_ + warp_ * kWarpBytes + (2 * stage + is_v) * kTileBytes;
  }
  // It overwrites the warp's pipeline.
  __device__ float* warp_result(int warp, int row) const {
    return reinterpret_cast<float*>(shared_ + warp * kWarpBytes) + row * partial_floats(kDim);
  }
  __device__ float* partial(int index, int row) const {
    const int unit = part_.seq * arguments_.kv_heads + part_.kv_head;
    return arguments_.partials +
           ((int64_t{unit} * arguments_.most_parts + index) * group_ + row) * partial_floats(kDim);
  }
  __device__ int place_of(int page, int token) const {
    return page * arguments_.page_pieces + part_.kv_head * arguments_.head_pieces +
           token * (kFused ? kPieces : arguments_.token_pieces);
  }

  // The place in the cache of this lane's key among 16, or -1 if it is the new key or past the
  // part.
  __device__ __forceinline__ int locate(int first) {
    const int key = first + thread_ % 16;
    if (key >= min(part_.end, part_.length - (kFused ? 1 : 0))) return -1;
    const int entry = key / arguments_.by_page_size;
    const int64_t page = kFused ? arguments_.page_table.at(part_.seq, entry)
                                : fresh_index(arguments_.page_table, part_.seq, entry);
    if (!kFused && static_cast<uint64_t>(page) >= arguments_.pages) {
      poison();
      return -1;
    }
    return place_of(static_cast<int>(page), key - entry * arguments_.page_size);
  }

  __device__ __forceinline__ void fetch(int stage, int is_v, int first, int place) const {
    __syncwarp();
    if (first < part_.end) {
      const unsigned piece = thread_ % kPieces;
      const uint4* cache = (is_v ? arguments_.v_cache : arguments_.k_cache) + piece;
      constexpr int kAtOnce = 32 / kPieces;
      const auto row_of = [&](int i) { return i * kAtOnce + thread_ % 32 / kPieces; };
      // ptxas moves no shuffle past a cp.async, so they come in batches.
      constexpr int kBatch = 4;
#pragma unroll
      for (int batch = 0; batch < 16 / kAtOnce; batch += kBatch) {
        int places[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          places[i] = __shfl_sync(kWholeWarp, place, row_of(batch + i));
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          ptx::stream_async(ptx::shared_address(tile(stage, is_v)) +
                                swizzled<kRowBytes>(row_of(batch + i), piece),
                            cache + max(places[i], 0), places[i] >= 0);
        }
      }
    }
    ptx::commit_copies();
  }

  // The main loop, which leaves each warp's result in shared memory. Element i of an accumulator
  // belongs to head lane % 4 * 2 + i % 2, and to key or channel lane / 4 + i / 2 * 8.
  __device__ __forceinline__ void take_keys(const NewRows& fresh) {
    const unsigned lane = thread_ % 32;
    const float log2_scale = arguments_.log2_scale;
    const int new_key = part_.length - 1;
    const uint32_t queries =
        ptx::shared_address(&fresh.rows[min(lane % 8, group_ - 1)][lane / 8 * 8]);
    float values[kDim / 16][4] = {};
    float maxima[2] = {-INFINITY, -INFINITY};
    float sums[2] = {};
#pragma unroll 1
    for (int first = first_key(), stage = 0; first < part_.end;
         first += kRound, stage = (stage + 1) % kStages) {
      const auto await = [&](int is_v) {
        ptx::wait_copies<2 * kStages - 1>();
        __syncwarp();
        if (const int row = new_key - first; kFused && row < 16) {
          if (lane < kPieces) {
            *reinterpret_cast<uint4*>(tile(stage, is_v) + swizzled<kRowBytes>(row, lane)) =
                reinterpret_cast<const uint4*>(fresh.rows[kNewKey + is_v])[lane];
          }
          __syncwarp();
        }
        return ptx::shared_address(tile(stage, is_v));
      };
      const int next = first + kStages * kRound;
      const int place = next < part_.end ? locate(next) : -1;

      const uint32_t keys = await(0) + swizzled<kRowBytes>(lane % 16, lane / 16);
      float halves[2][4] = {};
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) {
        uint32_t a[2][4];
        uint32_t b[4];
        ptx::load_matrices(b, queries + 64 * i);
        ptx::load_matrices(a[0], advance(keys, 2 * i));
        ptx::load_matrices(a[1], advance(keys, 2 * i + 1));
        ptx::mma<T>(halves[0], a[0], b[0], b[1]);
        ptx::mma<T>(halves[1], a[1], b[2], b[3]);
      }
      fetch(stage, 0, next, place);

      float weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool is_key = first + lane / 4 + i / 2 * 8 < part_.end;
        weights[i] = is_key ? __fmul_rn(halves[0][i] + halves[1][i], log2_scale) : -INFINITY;
      }
      float peaks[2] = {fmaxf(weights[0], weights[2]), fmaxf(weights[1], weights[3])};
      over_keys(peaks, Max());
#pragma unroll
      for (int head = 0; head < 2; ++head) {
        const float largest = fmaxf(maxima[head], peaks[head]);
        const float shift = largest == -INFINITY ? 0 : largest;
        const float shrink = ptx::exp2(maxima[head] - shift);
        maxima[head] = largest;
        weights[head] = ptx::exp2(weights[head] - shift);
        weights[head + 2] = ptx::exp2(weights[head + 2] - shift);
        sums[head] = fmaf(sums[head], shrink, weights[head] + weights[head + 2]);
#pragma unroll
        for (int i = 0; i < kDim / 8; ++i) values[i / 2][i % 2 * 2 + head] *= shrink;
      }
      const uint32_t low = ptx::transpose(pack_pair<T>(weights[0], weights[1]));
      const uint32_t high = ptx::transpose(pack_pair<T>(weights[2], weights[3]));

      const uint32_t rows = await(1) + swizzled<kRowBytes>(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        uint32_t a[4];
        ptx::load_matrices_transposed(a, advance(rows, i));
        ptx::mma<T>(values[i], a, low, high);
      }
      fetch(stage, 1, next, place);
    }

    if (!kFused && __any_sync(kWholeWarp, is_poisoned_)) sums[0] = sums[1] = NAN;
    over_keys(sums, Sum());
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      if (lane % 4 * 2 + head >= group_) continue;
      float* to = warp_result(warp_, lane % 4 * 2 + head);
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) to[8 * i + lane / 4] = values[i / 2][i % 2 * 2 + head];
      if (lane < 4) *reinterpret_cast<float2*>(to + kDim) = {maxima[head], sums[head]};
    }
  }

  // Reduces over the eight lanes that have the same heads.
  template <class Combine>
  static __device__ __forceinline__ void over_keys(float (&values)[2], Combine combine) {
#pragma unroll
    for (int i = 0; i < 6; ++i)
      values[i % 2] =
          combine(values[i % 2], __shfl_xor_sync(kWholeWarp, values[i % 2], 4 << i / 2));
  }

  __device__ __forceinline__ SoftmaxState join_warps(int row) const {
    return SoftmaxState::join<LeanPlan::kWarps>([&](int warp) {
      const float* from = warp_result(warp, row);
      const float2 totals = *reinterpret_cast<const float2*>(from + kDim);
      return SoftmaxState{*reinterpret_cast<const float4*>(from + channel()), totals.x, totals.y};
    });
  }

  template <class Port>
  __device__ __forceinline__ void write(const Port& port, int row,
                                        const SoftmaxState& state) const {
    const int head = part_.kv_head * group_ + row;
    port.output(part_.seq, head * kDim + channel(), state.normalised<T>());
    if constexpr (!kFused) {
      if (port.lse.data == nullptr || channel() != 0) return;
      static_cast<float*>(port.lse.data)[port.lse.offset(part_.seq, 0, head)] =
          (state.max + log2f(state.sum)) * static_cast<float>(M_LN2);
    }
  }

  const LeanArguments& arguments_;
  LeanPart part_;
  std::byte* shared_;
  int group_;
  bool is_poisoned_ = false;
  unsigned thread_ = ptx::thread_index();
  int warp_ = uniform(thread_ / 32);
};

}  // namespace trine::cuda
