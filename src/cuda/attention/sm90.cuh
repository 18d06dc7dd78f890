// Prefill attention on Hopper, in the manner of FlashAttention-3: a persistent, warp-specialised
// kernel on wgmma and TMA, whose blocks claim tiles of rows (plan.h) from an atomic counter.
//
// One producer warpgroup fills shared memory, whose layout is in sm90_stages.cuh. Each consumer
// warpgroup computes 64 rows. The consumers take turns on the tensor cores (ping-pong scheduling),
// so that one's softmax overlaps another's wgmma. In its turn a consumer issues S = Q K^T for one
// block of keys and O += P V for the block before. It does so even when that block belongs to the
// previous tile, so the tensor cores do not drain between tiles.
#pragma once

#include <algorithm>

#include "cuda/attention/sm90_stages.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime/tensor_map.h"

namespace trine::cuda::sm90 {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One consumer warpgroup. Its scores_, weights_ and values_ are FlashAttention's S, P and O.
template <class T, class Tiles>
class WarpgroupAttention {
 public:
  __device__ WarpgroupAttention(const AttentionArguments& arguments, Stages<Tiles>& stages)
      : arguments_(arguments), stages_(stages), group_(uniform(threadIdx.x / 128 - 1)) {}

  __device__ __forceinline__ void run() {
    if (!enter_tile()) return;
    if (group_ == Tiles::kGroups - 1) pass_turn();
    start_scores();
    pass_turn();
    ptx::wait_products<0>();
    weigh();
    pack();

    for (bool fresh = true;;) {
      first_key_ += Tiles::kKeys;
      const bool ends = first_key_ >= end_key_;
      if (ends) {
        ++tile_turn_;
        if (!enter_tile()) {
          start_values(fresh, turn_);
          finish_values(turn_);
          return write_tile(softmax_);
        }
      }
      ++turn_;
      start_scores();
      start_values(fresh, turn_ - 1);
      pass_turn();
      const RunningSoftmax earlier = softmax_;
      if (ends) softmax_ = {};
      ptx::wait_products<1>();
      weigh();
      finish_values(turn_ - 1);
      pack();
      if (ends) {
        write_tile(earlier);
      } else {
#pragma unroll
        for (int part = 0; part < Tiles::kValueDim / kWidth; ++part)
          scale_rows(values_[part], shrink_);
      }
      fresh = ends;
    }
  }

 private:
  // The channels of O that one wgmma produces.
  static constexpr int kWidth = Tiles::kValueDim < 128 ? Tiles::kValueDim : 128;
  static constexpr int kColumnBytes = Tiles::kKeys * 128;

  __device__ int warp_row() const { return 64 * group_ + threadIdx.x / 32 % 4 * 16; }

  // Each consumer waits for its turn at its own named barrier, where the consumer before it
  // arrives.
  __device__ void await_turn() const { ptx::sync_threads(1 + group_, 2 * 128); }
  __device__ void pass_turn() const {
    ptx::signal_threads(1 + (group_ + 1) % Tiles::kGroups, 2 * 128);
  }

  __device__ __forceinline__ bool enter_tile() {
    Tile& tile = stages_.await_tile(tile_turn_);
    if (uniform(tile.rows) == 0) return false;
    first_key_ = uniform(tile.begin);
    end_key_ = uniform(tile.end);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // With no keys at all, end_key_ is 1, and so the rows themselves must stop short of key 0.
      own_keys_[half] =
          tile.keys == 0
              ? -arguments_.reach
              : tile.row_own_key(arguments_, warp_row() + 8 * half + threadIdx.x % 32 / 4);
    }
    if (arguments_.has_variants) {
      const int row = warp_row() + threadIdx.x % 16;
      const RowVariant variant = read_variant(arguments_, tile, row);
      __syncwarp();
      if (threadIdx.x % 32 < 16) stages_.variants[row] = variant;
      __syncwarp();
    }
    stages_.query_barriers.await_full(tile_turn_);
    return true;
  }

  __device__ __forceinline__ void start_scores() {
    const uint64_t q = ptx::describe_swizzled(stages_.queries_at(tile_turn_) + group_ * 64 * 128);
    const uint64_t k = ptx::describe_swizzled(stages_.keys_at(0, turn_));
    stages_.key_barriers[0].await_full(turn_);
    await_turn();
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < Tiles::kDim / 16; ++step) {
      ptx::wgmma<T>(scores_, ptx::moved(q, step / 4 * Tiles::kRows * 128 + step % 4 * 32),
                    ptx::moved(k, step / 4 * kColumnBytes + step % 4 * 32), step > 0);
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ void start_values(bool fresh, unsigned turn) {
    const uint64_t v = ptx::describe_swizzled(stages_.keys_at(1, turn), kColumnBytes);
    stages_.key_barriers[1].await_full(turn);
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < Tiles::kKeys / 16; ++step) {
#pragma unroll
      for (int part = 0; part < Tiles::kValueDim / kWidth; ++part) {
        ptx::wgmma<T, true>(values_[part], weights_[step],
                            ptx::moved(v, part * 2 * kColumnBytes + step * 16 * 128),
                            step > 0 || !fresh);
      }
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ void finish_values(unsigned turn) {
    ptx::wait_products<0>();
#pragma unroll
    for (int i = 0; i < Tiles::kValueDim / 2; ++i)
      ptx::pin(values_[2 * i / kWidth][i % (kWidth / 2)]);
    stages_.key_barriers[1].release(turn);
  }

  // Runs the softmax step. The wgmma that computes the scores must have completed.
  __device__ __forceinline__ void weigh() {
#pragma unroll
    for (int i = 0; i < Tiles::kKeys / 2; ++i) ptx::pin(scores_[i]);
    stages_.key_barriers[0].release(turn_);
    if (first_key_ + Tiles::kKeys >= end_key_) stages_.query_barriers.release(tile_turn_);
    if (arguments_.adjusts_scores) {
      if (arguments_.params.softcap > 0) cap_scores(scores_, arguments_.cap_scale);
      const unsigned thread = ptx::thread_index() - 128;
      if (arguments_.has_variants) {
        vary_scores(arguments_, scores_, first_key_, own_keys_,
                    &stages_.variants[thread / 32 * 16 + thread % 32 / 4]);
      }
    }
    mask_scores(arguments_, scores_, first_key_, own_keys_, end_key_);
    softmax_.weigh(scores_, arguments_.log2_scale, shrink_);
#pragma unroll
    for (int i = 0; i < Tiles::kKeys / 2; ++i) ptx::pin(scores_[i]);
  }

  __device__ __forceinline__ void pack() {
#pragma unroll
    for (int step = 0; step < Tiles::kKeys / 16; ++step)
      pack_weights<T>(&scores_[8 * step], weights_[step]);
  }

  // The epilogue of the tile before the current one. The output passes through shared memory 64
  // channels at a time, so that each row's 128 bytes are written in one coalesced store.
  __device__ __forceinline__ void write_tile(const RunningSoftmax& softmax) {
    const AttentionParams& params = arguments_.params;
    const Tile& tile = stages_.tiles[(tile_turn_ - 1) % Stages<Tiles>::kAnnounced];
    const int lane = ptx::thread_index() % 32;
    const int rows = tile.rows - warp_row();
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + lane / 4;
      factors[half] = finish_row(arguments_, tile, warp_row() + row, softmax.max[half],
                                 softmax.row_sum(half), lane % 4 == 0 && row < rows);
    }
    const int64_t own_offset = tile.offset(arguments_, params.out, warp_row() + lane % 16);
    auto& results = stages_.results[threadIdx.x / 32 - 4];
#pragma unroll
    for (int column = 0; column < Tiles::kValueColumns; ++column) {
      __syncwarp();
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float* from = &values_[64 * column / kWidth][32 * column % (kWidth / 2) + 8 * pair];
        uint32_t packed[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          packed[i] = pack_pair<T>(from[2 * i] * factors[i % 2], from[2 * i + 1] * factors[i % 2]);
        }
        const int piece = (2 * pair + lane / 16) ^ (lane % 8);
        ptx::store_matrices(ptx::shared_address(&results[lane % 16][16 * piece]), packed);
      }
      __syncwarp();
      const int channel = 64 * column + lane % 8 * 8;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 4 * i + lane / 8;
        const uint4 piece = *reinterpret_cast<const uint4*>(&results[row][(lane ^ row) % 8 * 16]);
        T* to =
            static_cast<T*>(params.out.data) + __shfl_sync(kWholeWarp, own_offset, row) + channel;
        if (row < rows && channel < params.value_dim) *reinterpret_cast<uint4*>(to) = piece;
      }
    }
  }

  const AttentionArguments& arguments_;
  Stages<Tiles>& stages_;
  const int group_;
  unsigned tile_turn_ = 0;
  unsigned turn_ = 0;  // The pipeline iteration of the latest scores.
  int first_key_;      // The first key of the latest scores.
  int end_key_;
  int own_keys_[2];
  RunningSoftmax softmax_;
  float shrink_[2];
  float scores_[Tiles::kKeys / 2];
  uint32_t weights_[Tiles::kKeys / 16][4];
  float values_[Tiles::kValueDim / kWidth][kWidth / 2];
};

#endif

template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, 1)
    prefill(const __grid_constant__ PrefillArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte aligned_shared[];
  auto& stages = *reinterpret_cast<Stages<Tiles>*>(aligned_shared);
  ptx::let_next_kernel_start();
  if (threadIdx.x == 0) {
    stages.query_barriers.init(1, 4 * Tiles::kGroups);
    for (auto& barriers : stages.key_barriers) barriers.init(2, 4 * Tiles::kGroups);
    stages.tile_barriers.init(1, 1);
    ptx::publish_shared();
  } else if (threadIdx.x == 32) {
    ptx::prefetch_map(&arguments.q);
    for (const CUtensorMap& map : arguments.kv) ptx::prefetch_map(&map);
  }
  ptx::prefetch_arguments(arguments.attention);
  __syncthreads();
  ptx::wait_for_previous_kernel();
  if (uniform(threadIdx.x / 128) == 0) {
    ptx::RegisterTrade<Tiles::kGroups>::give();
    load_tiles(arguments, stages);
  } else {
    ptx::RegisterTrade<Tiles::kGroups>::claim();
    WarpgroupAttention<T, Tiles>(arguments.attention, stages).run();
  }
#endif
}

// Makes the tensor map of Q, K or V. One TMA copy moves 64 channels of some heads and tokens.
inline CUtensorMap map_heads(const Heads& view, int dim, int64_t outer, MapAxis tokens,
                             MapAxis heads) {
  // An axis of size 1 has a stride of 0 in the view, so give TMA the smallest positive one.
  const auto bytes = [](int64_t stride) { return std::max<int64_t>(2 * stride, 16); };
  heads.stride_bytes = bytes(view.head_stride);
  tokens.stride_bytes = bytes(view.token_stride);
  return make_tensor_map(
      view.data, {{dim / 2, 32}, heads, tokens, {outer, 1, bytes(view.outer_stride)}}, true);
}

}  // namespace trine::cuda::sm90

namespace trine::cuda {

template <KeyType kType>
void launch_sm90_prefill(const Gpu& gpu, const AttentionArguments& attention) {
  using T = std::conditional_t<kType == KeyType::kF16, __half, __nv_bfloat16>;
  const AttentionParams& params = attention.params;
  const PrefillPlan& plan = attention.plan.prefill;
  sm90::PrefillArguments arguments{.attention = attention};
  arguments.q =
      sm90::map_heads(params.q, params.dim, params.q_starts.data != nullptr ? 1 : params.seqs,
                      {params.queries, plan.tile_rows / params.group},
                      {params.kv_heads * params.group, params.group});
  for (int is_v = 0; is_v < 2; ++is_v) {
    arguments.kv[is_v] = sm90::map_heads(
        is_v ? params.v : params.k, is_v ? params.value_dim : params.dim, params.pages,
        {params.page_size, std::max(plan.box_keys, 1)}, {params.kv_heads, 1});
  }
  const auto launch_tiles = [&]<class Tiles>(Tiles) {
    static_assert(sizeof(sm90::Stages<Tiles>) <= kSm90SharedBytes);
    launch(gpu, sm90::prefill<T, Tiles>,
           {static_cast<unsigned>(plan.blocks), Tiles::kThreads, sizeof(sm90::Stages<Tiles>), true},
           arguments);
  };
  if (has_narrow_values(params.dim, params.value_dim)) {
    return launch_tiles(sm90::PrefillTiles<192, 128>());
  }
  visit_dim(params.widest_dim(), [&]<int kDim>(std::integral_constant<int, kDim>) {
    launch_tiles(sm90::PrefillTiles<kDim>());
  });
}

}  // namespace trine::cuda
