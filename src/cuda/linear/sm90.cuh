// The tiled GEMM of packed weights on Hopper. The weights are unpacked in registers, and wgmma
// takes only its A operand from there. So the kernel computes the transposed output, with the
// weights as A and the activations, in shared memory, as B.
//
// The kernel is persistent and warp-specialised. One producer thread feeds a multi-stage TMA
// pipeline, whose layout is in sm90_ring.cuh. The consumer warpgroups divide a tile's rows or, for
// a small tile, divide K (see LinearTile). Each unpacks its next A fragments while its last few
// wgmma instructions are still running. Where there are few tiles, the blocks of a cluster also
// divide K, and each cluster computes just one tile.
#pragma once

#include "cuda/device/reduce.cuh"
#include "cuda/linear/sm90_ring.cuh"
#include "cuda/linear/warp_product.cuh"

namespace trine::cuda::sm90 {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Ring>
__device__ __forceinline__ void finish_products(WarpSums<Ring>& sums) {
  ptx::wait_products<0>();
#pragma unroll
  for (int i = 0; i < Ring::kSums; ++i) ptx::pin(sums.sums[i % Ring::kPanels][i / Ring::kPanels]);
}

// Returns the entry_of() that WarpSums needs, for chunk `depth` of a pipeline stage. The stage
// holds the entries of each panel in turn.
template <class Ring>
__device__ __forceinline__ auto entries_of(const LinearArguments& arguments, const std::byte* stage,
                                           int first_chunk, int depth, int warp) {
  return [&arguments, stage, first_chunk, depth, warp](int panel, int slice) {
    const int group = groups_from<Ring>(arguments, first_chunk, depth * kChunkSlices + slice);
    return stage + Ring::kScalesAt +
           ((warp * Ring::kPanels + panel) * arguments.plan.stage_groups + group) *
               arguments.entry_bytes;
  };
}

// Multiplies chunk `depth` of a pipeline stage, for tiles of 16 tokens. These use mma, because a
// wgmma takes 32 cycles however few tokens it has.
template <class Ring>
__device__ __forceinline__ void multiply_narrow_chunk(const LinearArguments& arguments,
                                                      const std::byte* stage, int first_chunk,
                                                      int depth, int warp, WarpSums<Ring>& sums) {
  const std::byte* weights =
      stage + Ring::kWeightsAt + depth * Ring::kWeightBytes + warp * Ring::kPanels * kPlaneBytes;
  constexpr int kUnrolled = Ring::kOperand == Operand::kSplitF32 ? 1 : 2;  // As registers allow.
#pragma unroll kUnrolled
  for (int half = 0; half < 2; ++half) {
    multiply_tile_half(arguments, weights, stage + depth * Ring::kActivationBytes, half,
                       entries_of<Ring>(arguments, stage, first_chunk, depth, warp), sums);
  }
}

// Issues the wgmma instructions for chunk `depth` of a pipeline stage, and calls earlier_done()
// once those of the previous chunk have completed. `warp` is the index among the warps that divide
// the rows.
template <class Ring, int kInFlight, class EarlierDone>
__device__ __forceinline__ void multiply_chunk(const LinearArguments& arguments,
                                               const std::byte* stage, int first_chunk, int depth,
                                               int warp, WarpSums<Ring>& sums,
                                               uint32_t (&a)[kInFlight][Ring::kPanels][4],
                                               EarlierDone earlier_done) {
  constexpr Operand kOperand = Ring::kOperand;
  constexpr int kTerms = terms_of(kOperand);
  constexpr int kHalf = kHalfSteps<kOperand>;
  const uint64_t tokens =
      ptx::describe_swizzled(uniform(ptx::shared_address(stage) + depth * Ring::kActivationBytes));
  const std::byte* weights =
      stage + Ring::kWeightsAt + depth * Ring::kWeightBytes + warp * Ring::kPanels * kPlaneBytes;
  HalfChunk<Ring::kBits> codes[2][Ring::kPanels];
#pragma unroll
  for (int p = 0; p < Ring::kPanels; ++p) {
    HalfChunk<Ring::kBits>::load_both(weights + p * kPlaneBytes, Ring::kPlaneStride, codes[0][p],
                                      codes[1][p]);
  }
  const auto entry_of = entries_of<Ring>(arguments, stage, first_chunk, depth, warp);
  const bool halves_apart = has_halves_apart(sums);

#pragma unroll
  for (int step = 0; step < 2 * kHalf; ++step) {
    sums.unpack(arguments, codes[step / kHalf], step / kHalf, step % kHalf, entry_of,
                a[step % kInFlight]);
#pragma unroll
    for (int p = 0; p < Ring::kPanels; ++p) {
#pragma unroll
      for (uint32_t& word : a[step % kInFlight][p]) ptx::pin(word);
    }
    ptx::begin_products();
#pragma unroll
    for (int i = 0; i < kTerms * Ring::kPanels; ++i) {
      const int term = i / Ring::kPanels;
      const bool fresh =
          Ring::kStepwise && term == 0 && (step == 0 || (step == kHalf && halves_apart));
      ptx::wgmma<ElementOf<kOperand>>(
          sums.sums[i % Ring::kPanels], a[step % kInFlight][i % Ring::kPanels],
          ptx::moved(tokens,
                     (step / 4 * kTerms + term) * Ring::kTokens * kBoxBytes + step % 4 * 32),
          !fresh);
    }
    ptx::commit_products();
    if (Ring::kStepwise && step == 0) earlier_done();
    if (Ring::kStepwise && (step + 1 == 2 * kHalf || (step + 1 == kHalf && halves_apart))) {
      finish_products(sums);
      sums.promote(arguments.params.weight, step / kHalf * 4, entry_of);
    } else {
      ptx::wait_products<kInFlight - 1>();
    }
    if (!Ring::kStepwise && step == kInFlight - 2) earlier_done();
  }
}

// The main loop over the chunks [begin, end) of one tile. It hands their pipeline stages back.
template <class Ring>
__device__ __forceinline__ void multiply_chunks(const LinearArguments& arguments,
                                                const std::byte* stages,
                                                typename Ring::Extras& extras, int begin, int end,
                                                int depth, int warp, Turn& turn,
                                                WarpSums<Ring>& sums) {
  constexpr bool kNarrow = Ring::kTokens == 16;
  int held = -1;  // The pipeline stage that wgmma in flight may still be reading.
  const auto release = [&] {
    __syncwarp();
    if (held >= 0 && threadIdx.x % 32 == 0) ptx::arrive(ptx::shared_address(&extras.empty[held]));
  };
  with_group_mask(arguments, sums, [&](auto is_constant) {
    // How many steps may have wgmma in flight at once. Each needs its own A fragments. With more
    // than two, the branches that load an integer weight's scales make ptxas serialise them all.
    // Four warpgroups with 8-bit codes have registers for only two.
    constexpr bool kBranches = Ring::kFolded && Ring::kBits > 2 && !decltype(is_constant)::value;
    [[maybe_unused]] uint32_t
        a[kBranches || (Ring::kBits == 8 && Ring::kDepthGroups == 4) ? 2 : 4 / Ring::kPanels]
         [Ring::kPanels][4];
    // A pipeline stage may reach past the last chunk. TMA fills the excess with zeros.
#pragma unroll 1
    for (int chunk = begin; chunk < end;
         chunk += Ring::kChunks, turn.advance(1, arguments.plan.stages)) {
      ptx::wait_barrier(ptx::shared_address(&extras.full[turn.stage]), turn.parity);
      const std::byte* stage = stages + turn.stage * arguments.plan.stage_bytes;
      if constexpr (kNarrow) {
        multiply_narrow_chunk(arguments, stage, chunk, depth, warp, sums);
      } else {
        multiply_chunk(arguments, stage, chunk, depth, warp, sums, a, release);
      }
      held = turn.stage;
      if constexpr (kNarrow) release();
    }
    if constexpr (!kNarrow) {
      finish_products(sums);
      release();
    }
  });
}

// The split-K reduction: sums the accumulators of the warpgroups that divide K, through shared
// memory, into the first of them.
template <class Ring>
__device__ __forceinline__ void join_depths(int depth, uint32_t* partial, WarpSums<Ring>& sums) {
  using Result = typename WarpSums<Ring>::Result;
  Result* mine = reinterpret_cast<Result*>(partial) + threadIdx.x % 128;
#pragma unroll
  for (int i = 0; i < Ring::kSums; ++i) {
    if (depth > 0)
      mine[((depth - 1) * Ring::kSums + i) * 128] =
          sums.result(i % Ring::kPanels, i / Ring::kPanels);
  }
  ptx::sync_threads(1, Ring::kConsumers);
  if (depth > 0) return;
#pragma unroll
  for (int i = 0; i < (Ring::kDepthGroups - 1) * Ring::kSums; ++i) {
    sums.result(i % Ring::kPanels, i % Ring::kSums / Ring::kPanels) += mine[i * 128];
  }
}

// The split-K reduction across a cluster, through the memory of the pipeline, which is now idle.
// The blocks share out the warps' rows. Returns whether this warp has got the whole sums of its
// own.
template <class Ring>
__device__ __forceinline__ bool join_splits(int splits, int rank, int warp, std::byte* stages,
                                            WarpSums<Ring>& sums) {
  struct Four {
    typename WarpSums<Ring>::Result values[4];
  };
  const auto sum = [&](int four, int i) -> auto& {
    return sums.result(four % Ring::kPanels, four / Ring::kPanels * 4 + i);
  };
  const bool is_owner = warp % splits == rank;
  uint4* mine = reinterpret_cast<uint4*>(stages) + warp * Ring::kSums * 8 + threadIdx.x % 32;
  if constexpr (Ring::kRowGroups > 1) ptx::sync_threads(1 + Ring::kRowGroups, Ring::kConsumers);
  if (!is_owner) {
#pragma unroll
    for (int four = 0; four < Ring::kSums / 4; ++four) {
      mine[32 * four] =
          bits_as<uint4>(Four{sum(four, 0), sum(four, 1), sum(four, 2), sum(four, 3)});
    }
  }
  ptx::arrive_in_cluster();
  ptx::wait_in_cluster();
#pragma unroll 1
  for (int other = 0; is_owner && other < splits; ++other) {
    if (other == rank) continue;
#pragma unroll
    for (int four = 0; four < Ring::kSums / 4; ++four) {
      const auto part =
          bits_as<Four>(ptx::load_from_block(other, ptx::shared_address(mine) + 512 * four));
#pragma unroll
      for (int i = 0; i < 4; ++i) sum(four, i) += part.values[i];
    }
  }
#pragma unroll
  for (int i = 0; i < Ring::kSums; ++i) ptx::pin(sum(i / 4, i % 4));
  ptx::arrive_in_cluster_relaxed();
  return is_owner;
}

// The fast epilogue, for 16-bit outputs and whole panels. It transposes eight tokens at a time
// through shared memory with stmatrix, so that each lane can store 16 contiguous bytes.
template <class Ring, class T>
__device__ __forceinline__ void store_turned(const PackedLinearParams& params,
                                             const WarpOutput<Ring>& output, WarpSums<Ring>& sums,
                                             const float* units, uint4 (&turning)[8][5]) {
  constexpr int kHalves = 2 * Ring::kPanels;
  const int lane = threadIdx.x % 32;
  const int tokens =
      lane % 4 < kHalves ? static_cast<int>(params.x.count) - output.first_token - lane / 4 : 0;
  T* to = static_cast<T*>(params.out.data) +
          (output.first_token + lane / 4) * params.out.strides[0] + output.first_row + lane % 4 * 8;
#pragma unroll
  for (int j = 0; j < Ring::kTokens / 8; ++j, to += 8 * params.out.strides[0]) {
    const float2 unit = Ring::kOperand == Operand::kInt8
                            ? reinterpret_cast<const float2*>(units)[4 * j + lane % 4]
                            : float2{};
    uint32_t pairs[4] = {};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      pairs[half] = pack_pair<T>(output.value(sums, half, 2 * j, unit.x),
                                 output.value(sums, half, 2 * j + 1, unit.y));
    }
    __syncwarp();
    ptx::store_matrices_transposed(ptx::shared_address(&turning[lane % 8][lane / 8]), pairs);
    __syncwarp();
    if (8 * j < tokens) *reinterpret_cast<uint4*>(to) = turning[lane / 4][lane % 4];
  }
}

template <class Ring>
__device__ __forceinline__ void consume(const LinearArguments& arguments, std::byte* stages,
                                        typename Ring::Extras& extras) {
  const PackedLinearParams& params = arguments.params;
  const int group = uniform(threadIdx.x / 128);
  const int row_group = group % Ring::kRowGroups;
  const int depth = group / Ring::kRowGroups;
  const int warp = row_group * 4 + threadIdx.x / 32 % 4;
  const int tiles = arguments.plan.row_blocks * arguments.plan.token_blocks;
  float* units = extras.units[row_group];
  const Share share(arguments);
  ptx::prefetch_arguments(arguments);
  Turn turn;
  for (int tile = share.tile; tile < tiles; tile += gridDim.x) {
    const Corner corner = corner_of<Ring>(arguments.plan, tile);
    ptx::wait_for_previous_kernel();
    // Only the epilogue needs the scales and biases, but loading them now hides their latency.
    const WarpOutput<Ring> output(params, corner.row + warp * Ring::kPanels * kPanelRows,
                                  corner.token);
    const int token = threadIdx.x % 128;
    const bool has_unit = Ring::kOperand == Operand::kInt8 && depth == 0 && token < Ring::kTokens;
    const float unit = has_unit && corner.token + token < params.x.count
                           ? arguments.units[corner.token + token]
                           : 0;

    WarpSums<Ring> sums(arguments);
    multiply_chunks(arguments, stages, extras, share.begin, share.end, depth, warp, turn, sums);

    // The first barrier ensures that the previous tile's token scales and partial sums have been
    // read before they are overwritten.
    constexpr int kTeam = 128 * Ring::kDepthGroups;
    if (tile != share.tile) ptx::sync_threads(1 + row_group, kTeam);
    if (has_unit) units[token] = unit;
    if constexpr (Ring::kDepthGroups > 1) {
      join_depths(depth, extras.partial, sums);
    } else {
      ptx::sync_threads(1 + row_group, kTeam);
    }
    if (depth > 0) continue;
    if (arguments.plan.splits > 1 &&
        !join_splits(arguments.plan.splits, share.rank, warp, stages, sums))
      break;
    const bool whole = arguments.aligned_out &&
                       output.first_row + Ring::kPanels * kPanelRows <= params.weight.rows;
    if (whole && params.out.dtype == DType::kBF16) {
      store_turned<Ring, __nv_bfloat16>(params, output, sums, units, extras.turning[warp]);
    } else if (whole && params.out.dtype == DType::kF16) {
      store_turned<Ring, __half>(params, output, sums, units, extras.turning[warp]);
    } else {
      output.store(
          params, sums, [&](int i) { return (corner.token + i) * params.out.strides[0]; },
          [&](int i) { return units[i]; });
    }
  }
  // A block's shared memory must outlive the reads of the others, for which join_splits arrived.
  if (arguments.plan.splits > 1 && depth == 0) ptx::wait_in_cluster();
}

#endif

template <class Ring>
__global__ void __launch_bounds__(Ring::kThreads, 1)
    tiled_product(const __grid_constant__ LinearMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) std::byte shared[];
  ptx::let_next_kernel_start();
  const LinearPlan& plan = maps.arguments.plan;
  std::byte* stages = shared + (0 - ptx::shared_address(shared)) % ptx::kSwizzleBytes;
  auto& extras = *reinterpret_cast<typename Ring::Extras*>(stages + plan.stages * plan.stage_bytes);
  if (threadIdx.x < plan.stages) {
    ptx::init_barrier(ptx::shared_address(&extras.full[threadIdx.x]), 1);
    ptx::init_barrier(ptx::shared_address(&extras.empty[threadIdx.x]), Ring::kConsumers / 32);
    ptx::publish_shared();
  }
  __syncthreads();
  if (threadIdx.x >= Ring::kConsumers) {
    if constexpr (Ring::kLarge) ptx::RegisterTrade<Ring::kConsumers / 128>::give();
    if (threadIdx.x == Ring::kConsumers) produce<Ring>(maps, ptx::shared_address(stages), extras);
  } else {
    if constexpr (Ring::kLarge) ptx::RegisterTrade<Ring::kConsumers / 128>::claim();
    consume<Ring>(maps.arguments, stages, extras);
  }
#endif
}

}  // namespace trine::cuda::sm90

namespace trine::cuda {

template <Operand kOperand>
void launch_sm90_linear(const Gpu& gpu, const LinearArguments& arguments) {
  const sm90::LinearMaps maps{sm90::map_ring(arguments, 1), arguments};
  visit_tile<kOperand, LinearKernel::kSm90, kSm90Tiles>(arguments.plan, [&]<class Traits>(Traits) {
    using Ring = sm90::Ring<Traits>;
    launch(gpu, sm90::tiled_product<Ring>,
           {static_cast<unsigned>(arguments.plan.blocks), Ring::kThreads,
            arguments.plan.stages * arguments.plan.stage_bytes + Ring::kOtherBytes, true,
            static_cast<unsigned>(arguments.plan.splits)},
           maps);
  });
}

}  // namespace trine::cuda
