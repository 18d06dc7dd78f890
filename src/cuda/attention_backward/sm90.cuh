// Attention's backward pass on Hopper, for 16-bit floats and up to 128 channels. One grid holds the
// tiles of both sides (plan.h), with the keys first, so that the queries fill their last wave.
//
// One producer warp fills shared memory with TMA, in slabs of 64 rows that are laid out as in
// sm90_stages.cuh. Each of two consumer warpgroups owns 64 rows. They take turns on the tensor
// cores, so that one's exponentials overlap the other's wgmma. In its turn a consumer adds the
// previous block to its gradients, and then issues S and dO V^T for the next block.
#pragma once

#include "cuda/attention/sm90.cuh"
#include "cuda/attention_backward/tile.cuh"

namespace trine::cuda::backward {

inline constexpr int kSlabRows = 64;
inline constexpr int kColumnBytes = kSlabRows * 128;
inline constexpr int kConsumers = kSm90BackwardRows / kSlabRows;
inline constexpr int kSm90Threads = 128 * (kConsumers + 1);

struct MappedArguments {
  CUtensorMap maps[2][2];  // Q and dO, then K and V.
  Arguments plain;
};

// Of each pair of slabs, the first holds Q or K, and the second dO or V.
template <int kDim>
struct Slabs {
  static constexpr int kStages = 4;
  static constexpr int kColumns = kDim / 64;
  static constexpr int kSlabBytes = kColumns * kColumnBytes;

  __device__ uint32_t streamed_at(unsigned turn, int which) const {
    return ptx::shared_address(streamed[turn % kStages][which]);
  }

  std::byte own[kConsumers][2][kSlabBytes];
  std::byte streamed[kStages][2][kSlabBytes];
  RowStatistics statistics[kStages][kSlabRows];  // Of streamed queries.
  float head_slopes[kStages];
  sm90::Barriers<1> own_barriers;
  sm90::Barriers<kStages> barriers;
  OwnedTile tile;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The producer warp.
template <bool kAlibi, int kDim>
__device__ __forceinline__ void load_slabs(const MappedArguments& arguments, bool owns_keys,
                                           Slabs<kDim>& slabs) {
  using Layout = Slabs<kDim>;
  const AttentionBackwardParams& params = arguments.plain.params;
  const OwnedTile& tile = slabs.tile;
  const int lane = threadIdx.x;
  const int steps = tile.steps(kSlabRows);
  if (steps == 0) return;
  // Each of the first few lanes copies one column of a pair of slabs.
  const auto copy_pair = [&](bool of_keys, int head, int token, uint32_t to, uint32_t barrier) {
    if (lane >= 2 * Layout::kColumns) return;
    ptx::copy_box(to + lane * kColumnBytes, &arguments.maps[of_keys][lane / Layout::kColumns],
                  {lane % Layout::kColumns * 32, head, token, tile.outer}, barrier);
  };
  // A tile's last slab may run into the next sequence. That spoils only rows that are not stored.
  const uint32_t own_full = slabs.own_barriers.full(0);
  if (lane == 0) ptx::arrive_expecting(own_full, sizeof(slabs.own));
  __syncwarp();
#pragma unroll
  for (int group = 0; group < kConsumers; ++group) {
    copy_pair(owns_keys, tile.head, tile.own.start + group * kSlabRows,
              ptx::shared_address(slabs.own[group]), own_full);
  }

  Cursor<kSlabRows> cursor(tile);
#pragma unroll 1
  for (int turn = 0; turn < steps; ++turn, cursor.advance(tile)) {
    const int token = tile.streamed.start + cursor.first;
    const int rows = tile.streamed.count - cursor.first;
    RowStatistics statistics[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (owns_keys && 32 * i + lane < rows) {
        statistics[i] =
            arguments.plain.statistics_of(tile.outer, cursor.head)[token + 32 * i + lane];
      }
    }
    const float slope = !kAlibi ? 0 : alibi_slope(arguments.plain, owns_keys, tile, cursor.head);
    slabs.barriers.await_empty(turn);
    if (kAlibi && lane == 0) slabs.head_slopes[turn % Layout::kStages] = slope;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      slabs.statistics[turn % Layout::kStages][32 * i + lane] = statistics[i];
    }
    __syncwarp();
    const uint32_t full = slabs.barriers.full(turn);
    const uint32_t to = slabs.streamed_at(turn, 0);
    // TMA writes zeros past the end of a tensor. But what follows a packed sequence may be
    // anything, even NaN, so its last rows are copied with cp.async.
    if (rows >= kSlabRows || !params.is_packed()) {
      if (lane == 0) ptx::arrive_expecting(full, 2 * Layout::kSlabBytes);
      __syncwarp();
      copy_pair(!owns_keys, cursor.head, token, to, full);
      continue;
    }
#pragma unroll 1
    for (int part = 0; part < 2 * Layout::kColumns; ++part) {
      const AttentionParams& forward = params.forward;
      const Heads& view = part < Layout::kColumns ? (owns_keys ? forward.q : forward.k)
                                                  : (owns_keys ? params.out_gradient : forward.v);
      const int channel = part % Layout::kColumns * 64;
      copy_rows<128, kSlabRows, 32>(
          static_cast<const std::byte*>(view.data) +
              2 * (view.offset(0, token, cursor.head) + channel),
          2 * view.token_stride, rows,
          2 * ((part < Layout::kColumns ? forward.dim : forward.value_dim) - channel),
          to + part * kColumnBytes);
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();
    ptx::publish_shared();
    __syncwarp();
    if (lane == 0) ptx::arrive(full);
  }
}

// One consumer warpgroup.
template <class T, int kDim, bool kAlibi, bool kOwnsKeys>
class WarpgroupGradients {
 public:
  __device__ WarpgroupGradients(const Arguments& arguments, Slabs<kDim>& slabs)
      : arguments_(arguments), slabs_(slabs), group_(uniform(threadIdx.x / 128 - 1)) {}

  __device__ __forceinline__ void run() {
    const AttentionBackwardParams& params = arguments_.params;
    const int steps = uniform(slabs_.tile.steps(kSlabRows));
    if (steps > 0) add_blocks(steps);
    write(sums_[0], params.forward.scale, kOwnsKeys ? params.k_gradient : params.q_gradient,
          params.forward.dim);
    if constexpr (kOwnsKeys) write(sums_[1], 1, params.v_gradient, params.forward.value_dim);
  }

 private:
  static constexpr int kSums = kOwnsKeys ? 2 : 1;
  static constexpr int kScores = kSlabRows / 2;
  // wgmma of this shape uses all of shared memory's bandwidth if both operands are there. So the
  // owned rows stay in registers, unless the sums leave no room.
  static constexpr bool kHoldsRows = !kOwnsKeys || kDim == 64;

  __device__ int warp_row() const { return kSlabRows * group_ + threadIdx.x / 32 % 4 * 16; }
  __device__ uint32_t own_at(int which) const {
    return ptx::shared_address(slabs_.own[group_][which]);
  }
  __device__ void await_turn() const { ptx::sync_threads(1 + group_, 2 * 128); }
  __device__ void pass_turn() const { ptx::signal_threads(2 - group_, 2 * 128); }

  __device__ __forceinline__ void add_blocks(int steps) {
    load_own_rows();
    if (group_ == 1) pass_turn();
    Cursor<kSlabRows> cursor(slabs_.tile);
    take_turn<false>(0, cursor.first);
#pragma unroll 1
    for (int turn = 1; turn < steps; ++turn) {
      cursor.advance(slabs_.tile);
      take_turn<true>(turn, cursor.first);
    }
    await_turn();
    start_sums(steps - 1);
    if (group_ == 0) pass_turn();
    ptx::wait_products<0>();
#pragma unroll
    for (int i = 0; i < kSums * kDim / 2; ++i) ptx::pin(sums_[i / (kDim / 2)][i % (kDim / 2)]);
  }

  __device__ __forceinline__ void load_own_rows() {
    const OwnedTile& tile = slabs_.tile;
    const int lane = threadIdx.x % 32;
    if constexpr (!kOwnsKeys) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = min(warp_row() + 8 * half + lane / 4, tile.own.count - 1);
        statistics_[half] = arguments_.statistics_of(tile.outer, tile.head)[tile.own.start + row];
      }
    }
    slabs_.own_barriers.await_full(0);
    if constexpr (kHoldsRows) {
      const uint32_t start = swizzled<128>(warp_row() % kSlabRows + lane % 16, lane / 16);
#pragma unroll
      for (int i = 0; i < 2 * kDim / 16; ++i) {
        const int step = i / 2;
        ptx::load_matrices(rows_[i % 2][step],
                           own_at(i % 2) + advance(start, step % 4) + step / 4 * kColumnBytes);
      }
    }
  }

  template <bool kFollows>
  __device__ __forceinline__ void take_turn(unsigned turn, int first) {
    float scores[kScores];
    float slopes[kScores];
    slabs_.barriers.await_full(turn);
    await_turn();
    if constexpr (kFollows) start_sums(turn - 1);
    start_scores(scores, 0, turn);
    // Once the sums are done, the registers of their operands are free for the slopes.
    if constexpr (kFollows) ptx::wait_products<1>();
    start_scores(slopes, 1, turn);
    pass_turn();
    if constexpr (kFollows) slabs_.barriers.release(turn - 1);
    ptx::wait_products<0>();
#pragma unroll
    for (int i = 0; i < kScores; ++i) ptx::pin(scores[i]), ptx::pin(slopes[i]);
    differentiate<kOwnsKeys, kAlibi>(
        arguments_, slabs_.tile, warp_row(), first,
        [&] { return slabs_.head_slopes[turn % Slabs<kDim>::kStages]; },
        kOwnsKeys ? slabs_.statistics[turn % Slabs<kDim>::kStages] : statistics_, scores, slopes);
#pragma unroll
    for (int step = 0; step < kSlabRows / 16; ++step) {
      pack_weights<T>(&slopes[8 * step], weights_[0][step]);
      if constexpr (kOwnsKeys) pack_weights<T>(&scores[8 * step], weights_[1][step]);
    }
    // Otherwise the compiler would put this work off until the next turn has begun.
#pragma unroll
    for (int i = 0; i < kSums * 16; ++i) ptx::pin(weights_[i / 16][i / 4 % 4][i % 4]);
  }

  // Multiplies one of the owned slabs by the transpose of its streamed counterpart.
  __device__ __forceinline__ void start_scores(float (&to)[kScores], int which, unsigned turn) {
    uint32_t address = own_at(which);
    // ALiBi leaves no registers for descriptors that are hoisted out of the loop.
    if constexpr (kAlibi) ptx::pin(address);
    const uint64_t own = ptx::describe_swizzled(address);
    const uint64_t streamed = ptx::describe_swizzled(slabs_.streamed_at(turn, which));
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const int bytes = step / 4 * kColumnBytes + step % 4 * 32;
      if constexpr (kHoldsRows) {
        ptx::wgmma<T>(to, rows_[which][step], ptx::moved(streamed, bytes), step > 0);
      } else {
        ptx::wgmma<T>(to, ptx::moved(own, bytes), ptx::moved(streamed, bytes), step > 0);
      }
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ void start_sums(unsigned turn) {
    ptx::begin_products();
#pragma unroll
    for (int which = 0; which < kSums; ++which) {
      const uint64_t streamed =
          ptx::describe_swizzled(slabs_.streamed_at(turn, which), kColumnBytes);
#pragma unroll
      for (int step = 0; step < kSlabRows / 16; ++step) {
        ptx::wgmma<T, true>(sums_[which], weights_[which][step],
                            ptx::moved(streamed, step * 16 * 128), true);
      }
    }
    ptx::commit_products();
  }

  // The sums pass through the warp's own rows of a slab, so that their stores coalesce.
  __device__ __forceinline__ void write(const float (&sums)[kDim / 2], float factor,
                                        const Heads& view, int dim) {
    const OwnedTile& tile = slabs_.tile;
    const int lane = threadIdx.x % 32;
    const uint32_t buffer = own_at(0) + warp_row() % kSlabRows * 128;
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        packed[i] =
            pack_pair<T>(sums[8 * step + 2 * i] * factor, sums[8 * step + 2 * i + 1] * factor);
      }
      ptx::store_matrices(
          buffer + swizzled<128>(lane % 16, step % 4 * 2 + lane / 16) + step / 4 * kColumnBytes,
          packed);
    }
    __syncwarp();
    constexpr int kPieces = kDim / 8;
    const int piece = lane % kPieces;
    if (8 * piece >= dim) return;
    const int rows = tile.own.count - warp_row();
    T* to = static_cast<T*>(view.data) + 8 * piece +
            view.offset(tile.outer, tile.own.start + warp_row(), tile.head);
#pragma unroll
    for (int i = 0; i < kPieces / 2; ++i) {
      const int row = i * (32 / kPieces) + lane / kPieces;
      const uint4 values = *ptx::shared_pointer<const uint4>(
          buffer + swizzled<128>(row, piece % 8) + piece / 8 * kColumnBytes);
      if (row < rows) *reinterpret_cast<uint4*>(to + row * view.token_stride) = values;
    }
  }

  const Arguments& arguments_;
  Slabs<kDim>& slabs_;
  const int group_;
  RowStatistics statistics_[2];       // Of the lane's two queries, if it owns queries.
  uint32_t rows_[2][kDim / 16][4];    // The owned slabs as A fragments, with kHoldsRows.
  uint32_t weights_[kSums][4][4];     // dS and P of the previous block, as A fragments.
  float sums_[kSums][kDim / 2] = {};  // dQ, or dK and dV.
};

#endif

// ALiBi has kernels of its own, because its branch takes registers that the others need.
template <class T, int kDim, bool kAlibi>
__global__ void __launch_bounds__(kSm90Threads, 1)
    hopper_gradients(const __grid_constant__ MappedArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte aligned_shared[];
  auto& slabs = *reinterpret_cast<Slabs<kDim>*>(aligned_shared);
  const int key_tiles = arguments.plain.plan.keys.tiles();
  const bool owns_keys = static_cast<int>(blockIdx.x) < key_tiles;
  if (threadIdx.x == 0) {
    slabs.tile = find_tile(arguments.plain, owns_keys, blockIdx.x - (owns_keys ? 0 : key_tiles));
  } else if (threadIdx.x == 32) {
    slabs.own_barriers.init(1, 1);
    slabs.barriers.init(1, 4 * kConsumers);
    ptx::publish_shared();
  } else if (threadIdx.x / 4 == 16) {
    ptx::prefetch_map(&arguments.maps[threadIdx.x / 2 % 2][threadIdx.x % 2]);
  }
  __syncthreads();
  if (uniform(threadIdx.x / 128) == 0) {
    ptx::RegisterTrade<kConsumers>::give();
    if (threadIdx.x < 32) load_slabs<kAlibi>(arguments, owns_keys, slabs);
  } else {
    ptx::RegisterTrade<kConsumers>::claim();
    if (owns_keys) {
      WarpgroupGradients<T, kDim, kAlibi, true>(arguments.plain, slabs).run();
    } else {
      WarpgroupGradients<T, kDim, kAlibi, false>(arguments.plain, slabs).run();
    }
  }
#endif
}

template <KeyType kType>
void launch_sm90(const Gpu& gpu, const Arguments& arguments) {
  using T = std::conditional_t<kType == KeyType::kF16, __half, __nv_bfloat16>;
  const AttentionBackwardParams& params = arguments.params;
  const AttentionParams& forward = params.forward;
  const auto map = [&](const Heads& view, int dim, int tokens, int heads) {
    return sm90::map_heads(view, dim, params.outer(), {tokens, kSlabRows}, {heads, 1});
  };
  const MappedArguments mapped{
      {{map(forward.q, forward.dim, forward.queries, params.heads()),
        map(params.out_gradient, forward.value_dim, forward.queries, params.heads())},
       {map(forward.k, forward.dim, forward.max_keys, forward.kv_heads),
        map(forward.v, forward.value_dim, forward.max_keys, forward.kv_heads)}},
      arguments};
  const unsigned blocks = arguments.plan.keys.tiles() + arguments.plan.queries.tiles();
  static_assert(sizeof(Slabs<128>) <= kSm90SharedBytes);
  const bool alibi = forward.alibi_slopes.data != nullptr;
  if (forward.widest_dim() <= 64) {
    launch(gpu, alibi ? hopper_gradients<T, 64, true> : hopper_gradients<T, 64, false>,
           {blocks, kSm90Threads, sizeof(Slabs<64>)}, mapped);
  } else {
    launch(gpu, alibi ? hopper_gradients<T, 128, true> : hopper_gradients<T, 128, false>,
           {blocks, kSm90Threads, sizeof(Slabs<128>)}, mapped);
  }
}

}  // namespace trine::cuda::backward
