// Loads queries, keys and values into shared memory, for the kernels that use mma.
//
// Each row is swizzled. Absent rows, and the channels that pad a head, are filled with zeros.
#pragma once

#include "cuda/attention/variants.cuh"
#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/device/swizzle.cuh"
#include "cuda/ptx/copy.cuh"

namespace trine::cuda {

template <KeyType kKeyType, int kHeadDim>
struct Staged {
  static constexpr KeyType kType = kKeyType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kElementBytes = is_halves(kType) ? 2 : kType == KeyType::kFp8 ? 1 : 4;
  static constexpr int kKeyBytes = kDim * kElementBytes;
  // With fp8 keys, the queries are converted to f16.
  static constexpr int kQueryBytes = kDim * (kType == KeyType::kF32 ? 4 : 2);
  static constexpr int kQueryStride = kQueryBytes;
};

// The view of the channels from `channel` on.
__device__ inline Heads from_channel(Heads view, int channel) {
  visit_cached(view.dtype,
               [&]<class T>(T) { view.data = static_cast<T*>(view.data) + channel * view.step; });
  return view;
}

// Checks a key's page and enters the key in a table of offsets, which has kKeys entries for K and
// then as many for V.
template <int kKeys>
__device__ inline void note_key(const AttentionArguments& arguments, Tile& tile, KeyPlace place,
                                int64_t* entry) {
  const int kv_head = tile.kv_head;
  place.check(arguments, tile);
  entry[0] = place.offset(arguments.params.k, kv_head);
  entry[kKeys] = place.offset(arguments.params.v, kv_head);
}

// The fallback load, which converts elements of any float type and stride to f32. Consecutive
// threads read consecutive keys if kAlongKeys is set, and otherwise consecutive channels.
template <class T, int kDim, int kKeys, int kThreads, bool kAlongKeys>
__device__ __forceinline__ void convert_keys(const Heads& view, int dim, const int64_t* offsets,
                                             uint32_t to) {
  constexpr int kKeyStep = kAlongKeys ? kKeys : kThreads / 32;
  constexpr int kChannelStep = kAlongKeys ? kThreads / kKeys : 32;
  constexpr int kRun = kAlongKeys ? 32 / kChannelStep : kDim / 32;  // Loads in flight.
  const unsigned thread = threadIdx.x % kThreads;
  const unsigned own = kAlongKeys ? thread / kKeys % kChannelStep : thread % 32;
#pragma unroll 1
  for (unsigned key = kAlongKeys ? thread % kKeys : thread / 32; key < kKeys; key += kKeyStep) {
    const bool present = offsets[key] != KeyPlace::kAbsent;
    const T* from =
        static_cast<const T*>(view.data) + (present ? offsets[key] : 0) + own * view.step;
    int left = present ? dim - static_cast<int>(own) : 0;
    const uint32_t start = to + swizzled<4 * kDim>(key, own / 4) + own % 4 * 4;
#pragma unroll 1
    for (uint32_t run = start; run < start + 4 * kDim; run += 4 * kRun * kChannelStep) {
#pragma unroll
      for (int i = 0; i < kRun; ++i, from += kChannelStep * view.step, left -= kChannelStep) {
        const uint32_t place = (run ^ (4 * i * kChannelStep % 128)) + i * kChannelStep / 32 * 128;
        if constexpr (std::is_same_v<T, float>) {
          ptx::copy_word_async(place, from, left > 0);
        } else {
          *static_cast<float*>(__cvta_shared_to_generic(place)) =
              left > 0 ? static_cast<float>(*from) : 0;
        }
      }
    }
  }
}

// If this were inlined, the addresses of all its variants would use up the caller's registers.
template <int kDim, int kKeys, int kThreads>
__device__ __noinline__ void convert_any_keys(Heads view, int dim, const int64_t* offsets,
                                              uint32_t to) {
  visit_cached(view.dtype, [&]<class T>(T) {
    if (view.tokens_innermost()) {
      convert_keys<T, kDim, kKeys, kThreads, true>(view, dim, offsets, to);
    } else {
      convert_keys<T, kDim, kKeys, kThreads, false>(view, dim, offsets, to);
    }
  });
}

// Issues the cp.async copies of kKeys rows of K or V. kThreads consecutive threads call it
// together.
template <class Staged, int kKeys, int kThreads>
__device__ __forceinline__ void copy_keys(const AttentionArguments& arguments, const Heads& view,
                                          int dim, const int64_t* offsets, uint32_t to) {
  constexpr int kElementBytes = Staged::kElementBytes;
  if constexpr (Staged::kType == KeyType::kF32) {
    if (!arguments.plan.vector_keys) {
      return convert_any_keys<Staged::kDim, kKeys, kThreads>(view, dim, offsets, to);
    }
  }
  constexpr int kPieces = Staged::kKeyBytes / 16;
  constexpr int kLanes = kPieces < kThreads ? kPieces : kThreads;  // Lanes for each row.
  const unsigned thread = threadIdx.x % kThreads;
  constexpr int kRowStep = kThreads / kLanes;
  constexpr int kBatch = kKeys / kRowStep < 8 ? kKeys / kRowStep : 8;
#pragma unroll 1
  for (unsigned first = 0; first < kKeys; first += kBatch * kRowStep) {
    // ptxas does not move a load past a cp.async, so read all the offsets before the first copy.
    int64_t batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = offsets[first + i * kRowStep + thread / kLanes];
#pragma unroll
    for (int i = 0; i < kBatch * kPieces / kLanes; ++i) {
      const unsigned row = i % kBatch * kRowStep + thread / kLanes;
      const unsigned piece = i / kBatch * kLanes + thread % kLanes;
      const uint64_t from = reinterpret_cast<uint64_t>(view.data) + 16 * piece +
                            static_cast<uint64_t>(batch[i % kBatch]) * kElementBytes;
      constexpr auto kCopy = Staged::kReadsOnce ? ptx::stream_async : ptx::copy_async;
      kCopy(to + swizzled<Staged::kKeyBytes>(row % 8, piece) +
                (first + row / 8 * 8) * Staged::kKeyBytes,
            reinterpret_cast<const void*>(from),
            16 * static_cast<int>(piece) < dim * kElementBytes &&
                batch[i % kBatch] >> 32 != KeyPlace::kAbsent >> 32);
    }
  }
}

// What each row of a tile needs, computed once. It is kept in shared memory because the
// accumulators need every register.
template <int kRows>
struct RowTable {
  // kRows threads call this, one for each row.
  __device__ void fill(const AttentionArguments& arguments, const Tile& tile, int row) {
    own_keys[row] = tile.row_own_key(arguments, row);
    offsets[row] = tile.offset(arguments, arguments.params.q, row);
  }

  int own_keys[kRows];
  float factors[kRows];    // For fp8 and f32 keys: the factor that turns q.k into a scaled score.
  int64_t offsets[kRows];  // In q.
  RowVariant variants[kRows];
};

// Finds the block's prefill tile and fills in its table, or returns false if the tile is empty.
template <int kRows>
__device__ __forceinline__ bool enter_prefill_tile(const AttentionArguments& arguments, Tile& tile,
                                                   RowTable<kRows>& table) {
  Tile found;
  if (!find_prefill_tile(arguments, blockIdx.x, found)) return false;
  if (threadIdx.x < kRows) table.fill(arguments, found, threadIdx.x);
  if (threadIdx.x == 0) tile = found;
  __syncthreads();
  return true;
}

// Loads a tile's queries and variants. A block barrier must come between table.fill and this call.
// They are ready once the next cp.async group has completed and the block has passed another
// barrier.
template <class Staged, int kThreads, int kRows>
__device__ __forceinline__ void stage_queries(const AttentionArguments& arguments, Tile& tile,
                                              RowTable<kRows>& table, std::byte* to) {
  constexpr int kRowBytes = Staged::kQueryBytes;
  const AttentionParams& params = arguments.params;
  if (arguments.has_variants && threadIdx.x < round_up(kRows, 32)) {
    const RowVariant variant = read_variant(arguments, tile, threadIdx.x);
    if (threadIdx.x < kRows) table.variants[threadIdx.x] = variant;
  }
  if constexpr (is_halves(Staged::kType)) {
    constexpr int kPieces = kRowBytes / 16;
    constexpr int kRounds = kRows * kPieces / kThreads;
    const int piece = threadIdx.x % kPieces;
    const auto row_of = [](int round) { return (round * kThreads + threadIdx.x) / kPieces; };
    const auto* from = static_cast<const uint16_t*>(params.q.data) + 8 * piece;
    const int rows = 8 * piece < params.dim ? tile.rows : 0;
    int64_t offsets[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) offsets[i] = table.offsets[row_of(i)];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      ptx::copy_async(ptx::shared_address(to) + swizzled<kRowBytes>(row_of(i), piece),
                      from + offsets[i], row_of(i) < rows);
    }
  } else {
    const int lane = threadIdx.x % 32;
    const float scale = params.scale * params.k_scale.at(tile.kv_head);
#pragma unroll 2
    for (int row = threadIdx.x / 32; row < kRows; row += kThreads / 32) {
      float values[Staged::kDim / 32] = {};
      visit_float(params.q.dtype, [&]<class T>(T) {
        const T* from = static_cast<const T*>(params.q.data) + table.offsets[row];
#pragma unroll
        for (int i = 0; i < Staged::kDim / 32; ++i) {
          const int channel = 32 * i + lane;
          if (row < tile.rows && channel < params.dim) values[i] = from[channel * params.q.step];
        }
      });
      if constexpr (Staged::kType == KeyType::kF32) {
#pragma unroll
        for (int i = 0; i < Staged::kDim / 32; ++i) {
          reinterpret_cast<float*>(to + swizzled<kRowBytes>(row, 8 * i + lane / 4))[lane % 4] =
              values[i];
        }
        if (lane == 0) table.factors[row] = scale;
      } else {
        // f16 has less range than bf16, so scale the row by a power of two that brings its largest
        // element near the top of that range. Only negligible elements then underflow. The channels
        // are permuted to match the order in which WarpAttention unpacks fp8 keys.
        float largest = 0;
#pragma unroll
        for (const float value : values) largest = fmaxf(largest, fabsf(value));
        const int exponent = max(__reduce_max_sync(kWholeWarp, __float_as_int(largest)) >> 23, 64);
        const float gain = __int_as_float((2 * 127 + 14 - exponent) << 23);
#pragma unroll
        for (int i = 0; i < Staged::kDim / 32; ++i) {
          auto* piece = to + swizzled<kRowBytes>(row, 4 * i + lane / 16 * 2 + lane / 2 % 2);
          reinterpret_cast<__half*>(piece)[lane % 16 / 4 * 2 + lane % 2] = __half(values[i] * gain);
        }
        if (lane == 0) table.factors[row] = scale * __int_as_float((exponent - 14) << 23);
      }
    }
  }
}

}  // namespace trine::cuda
