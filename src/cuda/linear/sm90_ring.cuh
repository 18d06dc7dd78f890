// The shared memory of Hopper's GEMM of packed weights, and the producer thread that fills it.
//
// The producer feeds a multi-stage pipeline with TMA, and each pipeline stage has a full and an
// empty mbarrier. The weights do not depend on the previous kernel, so with programmatic dependent
// launch their loads begin before that kernel has completed.
#pragma once

#include <algorithm>

#include "cuda/linear/weights.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime/tensor_map.h"

namespace trine::cuda::sm90 {

struct RingMaps {
  CUtensorMap weights;
  CUtensorMap scales;
  CUtensorMap activations;
};

// `matrices` weights of the same shape lie one after another, as a layer's experts do.
inline RingMaps map_ring(const LinearArguments& arguments, int64_t matrices) {
  const WeightPanels& weight = arguments.params.weight;
  const LinearTile& tile = kSm90Tiles[arguments.plan.tile];
  RingMaps maps{};
  const int64_t panels = matrices * weight.padded_rows / kPanelRows;
  const int chunks = tile.depth_groups;
  const int planes = chunk_planes(weight.bits);
  maps.weights = make_tensor_map(weight.data,
                                 {{kPlaneBytes / 4, kPlaneBytes / 4},
                                  {panels, tile.rows / kPanelRows, weight.panel_bytes()},
                                  {arguments.chunks * planes, chunks * planes, kPlaneBytes}},
                                 false);
  maps.activations =
      make_tensor_map(arguments.activations,
                      {{kBoxBytes / 4, kBoxBytes / 4},
                       {arguments.params.x.count, tile.tokens, arguments.row_stride},
                       {arguments.row_bytes / kBoxBytes,
                        chunks * chunk_boxes(arguments.plan.arithmetic.operand), kBoxBytes}},
                      true);
  if (arguments.plan.stage_groups > 0) {
    const int entry = weight.entry_bytes();
    maps.scales = make_tensor_map(weight.scales,
                                  {{entry / 4, entry / 4},
                                   {weight.groups, arguments.plan.stage_groups, entry},
                                   {panels, tile.rows / kPanelRows, weight.groups * entry}},
                                  false);
  }
  return maps;
}

struct LinearMaps : RingMaps {
  LinearArguments arguments;
};

// Adds the sizes of the pipeline, which is a ring buffer in shared memory, to a kernel's traits.
template <class Traits>
struct Ring : Traits {
  using Base = Traits;
  static constexpr int kConsumers = 128 * Base::kRowGroups * Base::kDepthGroups;
  static constexpr int kSums = Base::kPanels * Base::kTokens / 2;  // Accumulators in a thread.
  // Large tiles need extra registers, and setmaxnreg works on whole warpgroups. So their producer
  // is a warpgroup, mostly idle, instead of one warp.
  static constexpr bool kLarge = kSums * (Base::kStepwise || Base::kBits == 8 ? 2 : 1) >= 96;
  static constexpr int kThreads = kConsumers + (kLarge ? 128 : 32);
  static constexpr int kChunks = Base::kDepthGroups;

  // A pipeline stage holds the activations of its chunks, aligned for the swizzle, then their
  // weights, and then their scales.
  static constexpr int kWeightsAt = kChunks * Base::kActivationBytes;
  static constexpr int kScalesAt = kWeightsAt + kChunks * Base::kWeightBytes;

  struct Extras {
    uint64_t full[kMaxPipelineStages];
    uint64_t empty[kMaxPipelineStages];
    float units[Base::kRowGroups][Base::kTokens];
    uint4 turning[4 * Base::kRowGroups][8][5];  // Each warp's buffer for the epilogue's transpose.
    uint32_t partial[(Base::kDepthGroups - 1) * kSums * 128 + 1];
  };

  static constexpr int kOtherBytes =
      sm90_other_bytes({Base::kRows, Base::kTokens, {}, Base::kRowGroups, Base::kDepthGroups});
  static_assert(ptx::kSwizzleBytes + sizeof(Extras) <= kOtherBytes);
  static_assert(Base::kRowGroups == 1 || Base::kDepthGroups == 1);
};

struct Corner {
  int row;
  int token;
};

// Returns a tile's first row and token. The rasterisation order takes eight token tiles at a time
// through all the weight rows, so that their activations stay in L2.
template <class Ring>
__device__ Corner corner_of(const LinearPlan& plan, int tile) {
  constexpr int kBand = 8;
  const int band = tile / plan.row_blocks / kBand * kBand;
  const int width = min(kBand, plan.token_blocks - band);
  const int within = tile - band * plan.row_blocks;
  return {within / width * Ring::kRows, (band + within % width) * Ring::kTokens};
}

// A block's part of the work: its first tile, and its chunks of that tile and of any later ones.
struct Share {
  __device__ explicit Share(const LinearArguments& arguments)
      : tile(blockIdx.x), end(arguments.chunks) {
    const LinearPlan& plan = arguments.plan;
    if (plan.splits == 1) return;
    tile = blockIdx.x / plan.splits;
    rank = blockIdx.x % plan.splits;
    begin = rank * plan.split_chunks;
    end = min(end, begin + plan.split_chunks);
  }

  int tile;
  int rank = 0;  // In its cluster.
  int begin = 0;
  int end;
};

// A position in the pipeline, like CUTLASS's PipelineState: a pipeline stage and its phase bit.
struct Turn {
  __device__ void advance(int by, int stages) {
    stage += by;
    if (stage < stages) return;
    stage -= stages;
    parity ^= 1;
  }

  int stage = 0;
  int parity = 0;
};

// The producer's TMA copies into one pipeline stage. Those of the weights come first.
template <class Ring>
struct Loads {
  __device__ void await_empty(Turn turn) const {
    ptx::wait_barrier(ptx::shared_address(&extras.empty[turn.stage]), turn.parity ^ 1);
  }

  __device__ void copy_weights(int stage, int row, int chunk) const {
    const LinearPlan& plan = arguments.plan;
    const uint32_t to = stages + stage * plan.stage_bytes;
    ptx::arrive_expecting(
        full(stage),
        Ring::kScalesAt + Ring::kRows / kPanelRows * plan.stage_groups * arguments.entry_bytes);
    ptx::copy_box(to + Ring::kWeightsAt, &maps.weights, 0, row / kPanelRows,
                  chunk * chunk_planes(Ring::kBits), full(stage));
    if ((Ring::kStepwise || Ring::kFolded) && plan.stage_groups > 0) {
      ptx::copy_box(to + Ring::kScalesAt, &maps.scales, 0,
                    group_of<Ring>(arguments, chunk * kChunkSlices), row / kPanelRows, full(stage));
    }
  }

  __device__ void copy_activations(int stage, int token, int chunk) const {
    ptx::copy_box(stages + stage * arguments.plan.stage_bytes, &maps.activations, 0, token,
                  chunk * Ring::kBoxes, full(stage));
  }

  __device__ uint32_t full(int stage) const { return ptx::shared_address(&extras.full[stage]); }

  const RingMaps& maps;
  const LinearArguments& arguments;
  uint32_t stages;
  typename Ring::Extras& extras;
};

template <class Ring>
__device__ void produce(const LinearMaps& maps, uint32_t stages, typename Ring::Extras& extras) {
  const LinearArguments& arguments = maps.arguments;
  const LinearPlan& plan = arguments.plan;
  const Loads<Ring> loads{maps, arguments, stages, extras};
  const Share share(arguments);
  const Corner first = corner_of<Ring>(arguments.plan, share.tile);
  const int early = min(plan.stages, ceil_div(share.end - share.begin, Ring::kChunks));
  ptx::prefetch_map(&maps.activations);
  // While the prepare kernel runs there is time to fill the whole pipeline with weights. Without
  // that kernel, more than a few pipeline stages of them would delay the first activations.
  const int ahead = arguments.plan.prepares ? early : min(early, 4);
  for (int stage = 0; stage < ahead; ++stage)
    loads.copy_weights(stage, first.row, share.begin + stage * Ring::kChunks);
  ptx::wait_for_previous_kernel();
  for (int stage = 0; stage < ahead; ++stage)
    loads.copy_activations(stage, first.token, share.begin + stage * Ring::kChunks);

  Turn turn;
  turn.advance(ahead, plan.stages);
  int chunk = share.begin + ahead * Ring::kChunks;
  const int tiles = arguments.plan.row_blocks * arguments.plan.token_blocks;
  for (int tile = share.tile; tile < tiles; tile += gridDim.x, chunk = 0) {
    const Corner corner = corner_of<Ring>(arguments.plan, tile);
    for (; chunk < share.end; chunk += Ring::kChunks, turn.advance(1, plan.stages)) {
      loads.await_empty(turn);
      loads.copy_weights(turn.stage, corner.row, chunk);
      loads.copy_activations(turn.stage, corner.token, chunk);
    }
  }
}

}  // namespace trine::cuda::sm90
