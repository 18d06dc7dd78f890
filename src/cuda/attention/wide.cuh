// Attention over wide heads (plan.h), as in latent attention.
//
// A block takes 16 rows, and its warps divide the channels into slabs of 128. They all take the
// same 16 keys at a time. Each warp loads its slab through its own cp.async pipeline, and finds
// that slab's share of Q K^T. The warps then add up the shares through shared memory, so that each
// has the whole softmax, and each adds P V to its own slab of the output. If V is the first
// channels of K, the slab that gave the scores gives the values too, and the cache is read once.
//
// Shared memory holds the queries, each warp's ring of slabs, and the shares of two steps. At the
// end the result overwrites it, in the form of a partial result.
#pragma once

#include "cuda/attention/warp_attention.cuh"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {

// The names that DecodeTiles has too mean the same.
template <KeyType kType>
struct WideTiles : Staged<kType, kWideDim> {
  struct Slab : Staged<kType, 128> {
    static constexpr bool kReadsOnce = false;
    static constexpr int kQueryStride = Staged<kType, kWideDim>::kQueryBytes;
  };

  static constexpr int kKeys = 16;
  static constexpr int kGrain = 2 * kKeys;
  static constexpr int kWarps = kWideDim / Slab::kDim;
  static constexpr int kThreads = 32 * kWarps;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL  // Other GPUs have shared memory for only one block.
  static constexpr int kResidentBlocks = kType == KeyType::kF32 ? 1 : 2;
#else
  static constexpr int kResidentBlocks = 1;
#endif
  static constexpr int kResults = 1;
  static constexpr int kStepBytes = kKeys * Slab::kKeyBytes;
  static constexpr int kBuffers = (12 << 10) / kStepBytes;  // In each warp's ring.
  using Offsets = int64_t[kWarps][2 * kKeys];
  using Shares = float4[2][kWarps][2][32];

  static constexpr int kRingsAt = kDecodeRows * Slab::kQueryStride;
  static constexpr int kSharesAt = kRingsAt + kWarps * kBuffers * kStepBytes;
  static constexpr int kSharedBytes = kSharesAt + sizeof(Shares);
  static constexpr int kPartFloats = kDecodeRows * partial_floats(kWideDim);
  static_assert(kPartFloats * sizeof(float) <= kSharedBytes);
};

// One warp's pipeline. It yields a slab of K and then one of V for each step, or only the former if
// V lies within K.
template <class Tiles>
class SlabRing {
 public:
  __device__ SlabRing(const AttentionArguments& arguments, Tile& tile, int64_t* offsets,
                      uint32_t buffers, int begin, int end)
      : arguments_(arguments),
        tile_(tile),
        offsets_(offsets),
        buffers_(buffers),
        first_(begin),
        end_(end) {
    locate();
  }

  __device__ __forceinline__ void fill() {
#pragma unroll 1
    for (int i = 0; i < Tiles::kBuffers; ++i) refill();
  }

  // Waits for the oldest slab, and returns its address.
  __device__ __forceinline__ uint32_t await() const {
    ptx::wait_copies<Tiles::kBuffers - 1>();
    __syncwarp();
    return buffers_ + oldest_ * Tiles::kStepBytes;
  }

  // Starts to replace the oldest slab with the next.
  __device__ __forceinline__ void refill() {
    const AttentionParams& params = arguments_.params;
    const int lane = threadIdx.x % 32;
    const int channel = threadIdx.x / 32 * Slab::kDim;
    const int dim = (is_v_ ? params.value_dim : params.dim) - channel;
    __syncwarp();
    if (first_ < end_) {
      if (!is_v_) {  // Half of the lanes note the keys' offsets in K, and half in V.
        place_.check(arguments_, tile_);
        offsets_[lane] = place_.offset(lane < Tiles::kKeys ? params.k : params.v, tile_.kv_head);
      }
      __syncwarp();
      Heads view = is_v_ ? params.v : params.k;
      if constexpr (Slab::kType == KeyType::kF32) {
        view = from_channel(view, channel);
      } else {
        view.data = static_cast<std::byte*>(view.data) + channel * Slab::kElementBytes;
      }
      if (dim > 0) {
        copy_keys<Slab, Tiles::kKeys, 32>(arguments_, view, dim, offsets_ + is_v_ * Tiles::kKeys,
                                          buffers_ + oldest_ * Tiles::kStepBytes);
      }
    }
    ptx::commit_copies();
    oldest_ = oldest_ + 1 == Tiles::kBuffers ? 0 : oldest_ + 1;
    is_v_ = !is_v_ && !arguments_.plan.v_within_k;
    if (is_v_) return;
    first_ += Tiles::kKeys;
    locate();
  }

 private:
  using Slab = typename Tiles::Slab;

  __device__ __forceinline__ void locate() {
    const int key = first_ + threadIdx.x % Tiles::kKeys;
    place_ = locate_key(arguments_, tile_, key, key < end_);
  }

  const AttentionArguments& arguments_;
  Tile& tile_;
  int64_t* offsets_;
  uint32_t buffers_;
  int first_;  // The first key of the next slab to load.
  int end_;
  KeyPlace place_;  // Of this lane's key in that slab.
  int oldest_ = 0;
  bool is_v_ = false;
};

// Replaces each warp's share of the scores with the sum of them all.
template <int kWarps>
__device__ __forceinline__ void add_shares(float (&scores)[8], float4 (&shares)[kWarps][2][32]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float* own = &scores[4 * i];
    shares[threadIdx.x / 32][i][lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kWarps; ++i) {
    const float4 share = shares[i / 2][i % 2][lane];
    const float each[4] = {share.x, share.y, share.z, share.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float& sum = scores[i % 2 * 4 + j];
      sum = i < 2 ? each[j] : sum + each[j];
    }
  }
}

// The main loop over keys [begin, end). The whole block calls it, after a barrier that follows
// table.fill, and another barrier must come before anything reads the result.
template <class Tiles>
__device__ __forceinline__ void attend_wide(const AttentionArguments& arguments, Tile& tile,
                                            RowTable<kDecodeRows>& table,
                                            typename Tiles::Offsets& offsets, std::byte* memory,
                                            int begin, int end) {
  using Slab = typename Tiles::Slab;
  using Warp = WarpAttention<Slab, 1, Tiles::kKeys>;
  const AttentionParams& params = arguments.params;
  const int own = threadIdx.x / 32;
  const int channel = own * Slab::kDim;
  const uint32_t start = ptx::shared_address(memory);
  auto& shares = *reinterpret_cast<typename Tiles::Shares*>(memory + Tiles::kSharesAt);
  SlabRing<Tiles> ring(arguments, tile, offsets[own],
                       start + Tiles::kRingsAt + own * Tiles::kBuffers * Tiles::kStepBytes, begin,
                       end);
  ptx::wait_for_previous_kernel();
  stage_queries<Tiles, Tiles::kThreads>(arguments, tile, table, memory);
  ring.fill();
  ring.await();
  __syncthreads();

  Warp warp;
  for (int first = begin, step = 0; first < end; first += Tiles::kKeys, ++step) {
    typename Warp::Block block;
    uint32_t slab = ring.await();
    if (channel < params.dim) Warp::score(start + own * Slab::kQueryBytes, slab, block);
    if (!arguments.plan.v_within_k) ring.refill();
    add_shares(block.scores[0], shares[step % 2]);
    if (!arguments.plan.v_within_k) slab = ring.await();
    if (channel < params.value_dim) {
      warp.weigh(arguments, tile, table, 0, first, block);
      warp.add_values(slab, params.value_dim - channel, block);
    }
    ring.refill();
  }

  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* to = reinterpret_cast<float*>(memory) + Warp::row_of(0, half) * partial_floats(kWideDim);
    const float2 totals = {warp.softmax(0).max[half], warp.softmax(0).row_sum(half)};
    warp.store_row(0, half, 1, to + channel);
    if (own == 0 && threadIdx.x % 4 == 0) *reinterpret_cast<float2*>(to + kWideDim) = totals;
  }
}

// A block takes one tile of rows, and all of its keys.
template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResidentBlocks)
    wide_prefill(const __grid_constant__ AttentionArguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  __shared__ Tile tile;
  __shared__ RowTable<kDecodeRows> table;
  __shared__ typename Tiles::Offsets offsets;
  if (!enter_prefill_tile(arguments, tile, table)) return;
  attend_wide<Tiles>(arguments, tile, table, offsets, memory, tile.begin, tile.end);
  __syncthreads();

  const int channel = 4 * threadIdx.x;
  if (channel >= arguments.params.value_dim) return;
#pragma unroll 2
  for (int row = 0; row < tile.rows; ++row) {
    const auto* result = reinterpret_cast<const float*>(memory) + row * partial_floats(kWideDim);
    write_result(arguments, tile, row, tile.offset(arguments, arguments.params.out, row), channel,
                 SoftmaxState::at<kWideDim>(result, channel));
  }
}

}  // namespace trine::cuda
