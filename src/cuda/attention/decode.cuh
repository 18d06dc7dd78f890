// Split-KV attention (flash-decoding) for sequences with few queries, which is bound by memory
// bandwidth.
//
// A block works through its team's range of the keys (decode_shares.cuh) for one KV head and 16
// rows. Its warps take the keys round-robin, 16 or 32 at a time. Each warp has its own cp.async
// pipeline and its own online softmax, so the main loop has no block barrier. When a sequence is
// split among blocks, they write partial results to scratch, which are merged in a fixed order
// (decode_merge.cuh).
//
// Shared memory holds the queries and then each warp's pipeline stages of K and V, in the layout of
// staging.cuh. At the end of a split the warps' results overwrite it. Wide heads have another main
// loop, in wide.cuh.
#pragma once

#include "cuda/attention/decode_merge.cuh"
#include "cuda/attention/wide.cuh"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {

template <KeyType kType, int kDim>
struct DecodeTiles : Staged<kType, kDim> {
  using Base = Staged<kType, kDim>;
  static constexpr bool kReadsOnce = true;
  // A step is one pipeline stage of one warp. It has kKeys keys, and kStepBytes each of K and V.
  static constexpr int kKeys = Base::kKeyBytes < 256 ? 32 : 16;
  static constexpr int kStepBytes = kKeys * Base::kKeyBytes;
  static constexpr int kRingBytes = 64 << 10;  // The pipelines of all the warps together.
  static constexpr int kWarps = kStepBytes > 8192 ? 2 : 4;
  static constexpr int kStages = kRingBytes / 2 / kWarps / kStepBytes;
  static constexpr int kThreads = 32 * kWarps;
  // A grain is the keys that the block takes in one iteration, and the unit in which work is
  // divided.
  static constexpr int kGrain = kWarps * kKeys;
  static constexpr int kResidentBlocks = 1;  // The fewest for which registers must suffice.
  static constexpr int kResults = kWarps;    // The partial results that the main loop leaves.
  using Offsets = int64_t[kWarps][kStages][2 * kKeys];  // See note_key.

  // Offsets and sizes in shared memory.
  static constexpr int kStagesAt = kDecodeRows * Base::kQueryBytes;
  static constexpr int kSharedBytes = kStagesAt + kRingBytes;
  static constexpr int kPartFloats = kDecodeRows * partial_floats(kDim);
  static_assert(kWarps * kPartFloats * sizeof(float) <= kSharedBytes);
};

template <class Tiles>
class DecodeBlock {
 public:
  struct Shared {
    Tile tile;
    Parts parts;
    RowTable<kDecodeRows> table;
    int64_t out_offsets[kDecodeRows];
    typename Tiles::Offsets offsets;
  };

  __device__ DecodeBlock(const AttentionArguments& arguments, Shared& shared, std::byte* memory)
      : arguments_(arguments), shared_(shared), memory_(memory) {}

  // Processes this team's splits of one sequence. `member` selects the KV head and the row tile.
  __device__ __forceinline__ void take(const Stretch<Tiles::kGrain>& stretch, const Share& share,
                                       int team, int member) {
    const AttentionParams& params = arguments_.params;
    const DecodePlan& plan = arguments_.plan.decode;
    const int kv_head = member / arguments_.row_tiles;
    Tile tile{stretch.sequence, kv_head, (member - kv_head * plan.row_tiles) * kDecodeRows};
    tile.rows = min(kDecodeRows, tile.queries * params.group - tile.first_row);
    if (tile.rows <= 0 || first_grain(stretch, share, team) == stretch.grains) return;
    __syncthreads();
    if (threadIdx.x < kDecodeRows) {
      shared_.table.fill(arguments_, tile, threadIdx.x);
      shared_.out_offsets[threadIdx.x] = tile.offset(arguments_, params.out, threadIdx.x);
    }
    if (threadIdx.x == 32) {
      tile.check_scales(arguments_);
      shared_.tile = tile;
      shared_.parts = cut(arguments_, stretch, share, team);
    }
    __syncthreads();

    const Parts& parts = shared_.parts;
    const auto slot = [&](int part) { return partial_at<Tiles::kDim>(arguments_, parts, part); };
    for (int part = parts.first; part <= parts.last; ++part) {
      const int begin = parts.first_key + (part - parts.first) * parts.keys;
      if (part > parts.first) __syncthreads();
      const int end = begin + min(parts.keys, shared_.tile.keys - begin);
      if constexpr (Tiles::kDim == kWideDim) {
        attend_wide<Tiles>(arguments_, shared_.tile, shared_.table, shared_.offsets, memory_, begin,
                           end);
      } else {
        attend(begin, end);
      }
      __syncthreads();
      for_each_four([&](int row, int channel) {
        SoftmaxState state = join_warps(row, channel);
        if (part > 0 && part < parts.folded) {
          SoftmaxState earlier = read_partial<Tiles::kDim>(slot(part - 1), row, channel);
          earlier.merge(state);
          state = earlier;
        }
        if (part + 1 == parts.count && parts.teams == 1) return write_output(row, channel, state);
        float* to = slot(part) + row * partial_floats(Tiles::kDim);
        *reinterpret_cast<float4*>(to + channel) = state.values;
        if (channel == 0) *reinterpret_cast<float2*>(to + Tiles::kDim) = {state.max, state.sum};
      });
    }
    ptx::wait_for_previous_kernel();  // attend() has waited already, unless this team had no split.
    if (parts.teams == 1) return;
    if constexpr (Tiles::kDim == kWideDim) {
      if (threadIdx.x == 0 && parts.first_block == blockIdx.x) {
        PendingMerge::of_block(arguments_) = {shared_.tile, parts};
      }
    } else if (is_last_block(arguments_.counters + parts.first_block, parts.teams)) {
      for_each_four([&](int row, int channel) {
        write_output(row, channel, merge_parts<Tiles::kDim>(arguments_, parts, row, channel));
      });
    }
  }

 private:
  static constexpr int kKeys = Tiles::kKeys;

  // The main loop over keys [begin, end), which leaves each warp's result in shared memory. K and V
  // are committed as separate cp.async groups, so that each buffer is refilled as soon as it has
  // been read.
  __device__ __forceinline__ void attend(int begin, int end) {
    constexpr int kStages = Tiles::kStages;
    using Warp = WarpAttention<Tiles, 1, kKeys>;
    const AttentionParams& params = arguments_.params;
    const int lane = threadIdx.x % 32;
    const int own = threadIdx.x / 32;
    const uint32_t queries = ptx::shared_address(memory_);
    const auto buffer = [&](int stage, int is_v) {
      return queries + Tiles::kStagesAt + ((own * kStages + stage) * 2 + is_v) * Tiles::kStepBytes;
    };
    const auto locate = [&](int key, bool takes_part) {
      return locate_key(arguments_, shared_.tile, key, takes_part && key < end);
    };
    const auto note = [&](KeyPlace place, int stage, int key) {
      note_key<kKeys>(arguments_, shared_.tile, place, &shared_.offsets[own][stage][key]);
    };
    const auto fetch = [&](int stage, int is_v, int first) {
      __syncwarp();
      if (first < end) {
        copy_keys<Tiles, kKeys, 32>(
            arguments_, is_v ? params.v : params.k, is_v ? params.value_dim : params.dim,
            shared_.offsets[own][stage] + is_v * kKeys, buffer(stage, is_v));
      }
      ptx::commit_copies();
    };
    const auto await = [] {
      ptx::wait_copies<2 * kStages - 1>();
      __syncwarp();
    };

    begin += own * kKeys;
    constexpr int kRounds = ceil_div(kStages * kKeys, 32);
    KeyPlace opening[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int stage = (32 * i + lane) / kKeys;
      opening[i] = locate(begin + stage * Tiles::kGrain + lane % kKeys, stage < kStages);
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int stage = (32 * i + lane) / kKeys;
      if (stage >= kStages) continue;
      note(opening[i], stage, lane % kKeys);
      if (params.settled_indices) prefetch_key(&shared_.offsets[own][stage][lane % kKeys]);
    }
    ptx::wait_for_previous_kernel();
    stage_queries<Tiles, Tiles::kThreads>(arguments_, shared_.tile, shared_.table, memory_);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      fetch(stage, 0, begin + stage * Tiles::kGrain);
      fetch(stage, 1, begin + stage * Tiles::kGrain);
    }
    await();
    __syncthreads();

    Warp warp;
    for (int first = begin, stage = 0; first < end;
         first += Tiles::kGrain, stage = (stage + 1) % kStages) {
      const int next = first + kStages * Tiles::kGrain;
      const KeyPlace place = locate(next + lane, lane < kKeys);
      typename Warp::Block block;
      await();
      Warp::score(queries, buffer(stage, 0), block);
      if (lane < kKeys) note(place, stage, lane);
      fetch(stage, 0, next);
      warp.weigh(arguments_, shared_.tile, shared_.table, 0, first, block);
      await();
      warp.add_values(buffer(stage, 1), params.value_dim, block);
      fetch(stage, 1, next);
    }

    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Warp::row_of(0, half);
      const float sum = warp.softmax(0).row_sum(half);
      if (row >= shared_.tile.rows) continue;
      float* to = warp_result(own) + row * partial_floats(Tiles::kDim);
      warp.store_row(0, half, 1, to);
      if (lane % 4 == 0)
        *reinterpret_cast<float2*>(to + Tiles::kDim) = {warp.softmax(0).max[half], sum};
    }
  }

  __device__ __forceinline__ void prefetch_key(const int64_t* entry) const {
    constexpr int kElementBytes = Tiles::kElementBytes;
    const AttentionParams& params = arguments_.params;
    if (!arguments_.plan.vector_keys || entry[0] == KeyPlace::kAbsent) return;
    for (int at = 0; at < min(params.dim, params.value_dim) * kElementBytes; at += 128) {
      ptx::prefetch_far(static_cast<const std::byte*>(params.k.data) + entry[0] * kElementBytes +
                        at);
      ptx::prefetch_far(static_cast<const std::byte*>(params.v.data) +
                        entry[kKeys] * kElementBytes + at);
    }
  }

  __device__ float* warp_result(int warp) const {
    return reinterpret_cast<float*>(memory_) + warp * Tiles::kPartFloats;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_four(Body body) const {
    const int channel = threadIdx.x * 4 % Tiles::kDim;
    if (channel >= arguments_.params.value_dim) return;
#pragma unroll 1
    for (int row = threadIdx.x * 4 / Tiles::kDim; row < shared_.tile.rows;
         row += Tiles::kThreads * 4 / Tiles::kDim) {
      body(row, channel);
    }
  }

  __device__ __forceinline__ SoftmaxState join_warps(int row, int channel) const {
    const auto state_of = [&](int warp) {
      return SoftmaxState::at<Tiles::kDim>(warp_result(warp) + row * partial_floats(Tiles::kDim),
                                           channel);
    };
    SoftmaxState state = state_of(0);
#pragma unroll
    for (int warp = 1; warp < Tiles::kResults; ++warp) state.merge(state_of(warp));
    if (shared_.tile.poisoned) state.sum = NAN;
    return state;
  }

  __device__ __forceinline__ void write_output(int row, int channel,
                                               const SoftmaxState& state) const {
    write_result(arguments_, shared_.tile, row, shared_.out_offsets[row], channel, state);
  }

  const AttentionArguments& arguments_;
  Shared& shared_;
  std::byte* memory_;
};

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResidentBlocks)
    decode(const __grid_constant__ AttentionArguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  __shared__ typename DecodeBlock<Tiles>::Shared shared;
  __shared__ KnownLengths lengths;
  const DecodePlan& plan = arguments.plan.decode;
  const int team = blockIdx.x / plan.team_blocks;
  ptx::let_next_kernel_start();
  ptx::prefetch_arguments(arguments);
  // Indices are settled if no kernel that may still be running writes them. The block then puts off
  // its PDL wait until it needs queries and keys. Some block must wait, and block 0 always does.
  const bool known = KnownLengths::can_hold(arguments.params);
  // A wide head has no registers to spare for finding the share early.
  const bool early = known && Tiles::kDim != kWideDim;
  const bool settled = early && arguments.params.settled_indices;
  Share share;
  if (early) {
    lengths.read<Tiles::kThreads>(arguments, settled);
    share = find_share<Tiles::kGrain, Tiles::kThreads>(arguments, lengths, team);
  }
  if (!settled) {
    ptx::wait_for_previous_kernel();
    if (Tiles::kDim == kWideDim && threadIdx.x == 0)
      PendingMerge::of_block(arguments).tile.rows = 0;
    const bool changed = known && lengths.read<Tiles::kThreads>(arguments, true);
    if (!early || changed) {
      share = find_share<Tiles::kGrain, Tiles::kThreads>(arguments, lengths, team);
    }
    if (arguments.params.q_starts.data != nullptr && spoil_bad_batch(arguments)) return;
  }

  DecodeBlock<Tiles> block(arguments, shared, memory);
  // A block handles several (KV head, row tile) pairs only when there is a single team. The loop
  // advances its state before it calls take(), so that fewer registers are live during that call.
  for (int member = blockIdx.x % plan.team_blocks; share.start < share.end;) {
    const Stretch<Tiles::kGrain> stretch(arguments, lengths, share.seq);
    const Share place = share;
    const int taken = member;
    member += plan.team_blocks;
    if (member >= arguments.params.kv_heads * plan.row_tiles) {
      member %= plan.team_blocks;
      share.start += stretch.length;
      ++share.seq;
    }
    if (stretch.grains > 0) block.take(stretch, place, team, taken);
  }
}

template <KeyType kType>
void launch_decode(const Gpu& gpu, const AttentionArguments& arguments) {
  const DecodePlan& plan = arguments.plan.decode;
  const auto launch_tiles = [&]<class Tiles>(Tiles) {
    static_assert(Tiles::kSharedBytes + sizeof(typename DecodeBlock<Tiles>::Shared) +
                      sizeof(KnownLengths) + kStaticSharedBytes <=
                  kSm80SharedBytes);
    launch(gpu, decode<Tiles>,
           {static_cast<unsigned>(plan.teams * plan.team_blocks), Tiles::kThreads,
            Tiles::kSharedBytes, true},
           arguments);
  };
  const int dim = arguments.params.widest_dim();
  if (dim > kMaxHeadDim) {
    launch_tiles(WideTiles<kType>());
    if (plan.teams == 1) return;
    const dim3 blocks(plan.teams * plan.team_blocks, kDecodeRows);
    return launch(gpu, merge_pending<kWideDim>, {blocks, kWideMergeThreads, 0, true}, arguments);
  }
  visit_dim(dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    launch_tiles(DecodeTiles<kType, kDim>());
  });
}

}  // namespace trine::cuda
