// The grouped kernel for packed weights on Hopper. It has the pipeline, the products and the
// epilogue of linear/sm90.cuh, but its persistent blocks walk the list of schedule.cu. So nothing
// can be loaded before that kernel has ended, and no cluster divides K.
//
// The tensor maps span all the experts and all the tokens. A tile that passes the end of its expert
// or of its group multiplies its neighbour's, and those results are not stored.
#include "cuda/experts/arguments.cuh"
#include "cuda/linear/sm90.cuh"

namespace trine::cuda {
namespace {

struct GroupedMaps {
  CUtensorMap weights;
  CUtensorMap scales;
  CUtensorMap activations;
  GroupedArguments arguments;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Calls body(tile, first row) for each of the block's work items. It reads the list one item ahead.
template <class Ring, class Body>
__device__ __forceinline__ void for_each_item(const GroupedArguments& arguments, Body body) {
  TokenTile next = arguments.tokens_of(blockIdx.x);
#pragma unroll 1
  for (int item = blockIdx.x; !next.is_empty(); item += gridDim.x) {
    const TokenTile tile = next;
    next = arguments.tokens_of(item + gridDim.x);
    body(tile, arguments.row_block_of(item) * Ring::kRows);
  }
}

template <class Ring>
__device__ __forceinline__ void load_items(const GroupedMaps& maps, uint32_t stages,
                                           typename Ring::Extras& extras) {
  const LinearArguments& linear = maps.arguments.linear;
  const LinearPlan& plan = linear.plan;
  const int entry_bytes = Ring::kRows / kPanelRows * plan.stage_groups * linear.entry_bytes;
  const auto expert_rows = static_cast<int>(linear.params.weight.padded_rows);
  sm90::Turn turn;
  for_each_item<Ring>(maps.arguments, [&](const TokenTile& tile, int row) {
    const int panel = (tile.expert * expert_rows + row) / kPanelRows;
    for (int chunk = 0; chunk < linear.chunks; chunk += Ring::kChunks) {
      const uint32_t to = stages + turn.stage * plan.stage_bytes;
      const uint32_t full = ptx::shared_address(&extras.full[turn.stage]);
      ptx::wait_barrier(ptx::shared_address(&extras.empty[turn.stage]), turn.parity ^ 1);
      ptx::arrive_expecting(full, Ring::kScalesAt + entry_bytes);
      ptx::copy_box(to + Ring::kWeightsAt, &maps.weights, 0, panel,
                    chunk * chunk_planes(Ring::kBits), full);
      ptx::copy_box(to, &maps.activations, 0, tile.token, chunk * Ring::kBoxes, full);
      if (Ring::kFolded && entry_bytes > 0) {
        ptx::copy_box(to + Ring::kScalesAt, &maps.scales, 0,
                      group_of<Ring>(linear, chunk * kChunkSlices), panel, full);
      }
      turn.advance(1, plan.stages);
    }
  });
}

// Multiplies all the chunks of one item, and hands their pipeline stages back.
template <class Ring>
__device__ __forceinline__ void multiply_item(const LinearArguments& linear,
                                              const std::byte* stages,
                                              typename Ring::Extras& extras, int depth, int warp,
                                              sm90::Turn& turn, WarpSums<Ring>& sums) {
  constexpr bool kNarrow = Ring::kTokens == 16;
  int held = -1;
  const auto release = [&] {
    __syncwarp();
    if (held >= 0 && threadIdx.x % 32 == 0) ptx::arrive(ptx::shared_address(&extras.empty[held]));
  };
  with_group_mask(linear, sums, [&](auto) {
    [[maybe_unused]] uint32_t fragments[2][Ring::kPanels][4];
#pragma unroll 1
    for (int chunk = 0; chunk < linear.chunks; chunk += Ring::kChunks) {
      const std::byte* stage = stages + turn.stage * linear.plan.stage_bytes;
      ptx::wait_barrier(ptx::shared_address(&extras.full[turn.stage]), turn.parity);
      if constexpr (kNarrow) {
        sm90::multiply_narrow_chunk(linear, stage, chunk, depth, warp, sums);
      } else {
        sm90::multiply_chunk(linear, stage, chunk, depth, warp, sums, fragments, release);
      }
      held = turn.stage;
      if constexpr (kNarrow) release();
      turn.advance(1, linear.plan.stages);
    }
    if constexpr (!kNarrow) {
      sm90::finish_products(sums);
      release();
    }
  });
}

template <class Ring>
__device__ __forceinline__ void compute_items(const GroupedArguments& arguments,
                                              const std::byte* stages,
                                              typename Ring::Extras& extras) {
  const int group = uniform(threadIdx.x / 128);
  const int team = group % Ring::kRowGroups;  // The warpgroups that share their rows.
  const int depth = group / Ring::kRowGroups;
  const int warp = team * 4 + threadIdx.x / 32 % 4;
  const int own_token = threadIdx.x % 128;
  const bool loads_units =
      Ring::kOperand == Operand::kInt8 && depth == 0 && own_token < Ring::kTokens;
  float* units = extras.units[team];
  sm90::Turn turn;
  for_each_item<Ring>(arguments, [&](const TokenTile& tile, int row) {
    const PackedLinearParams params = arguments.layer_of(tile).params;
    const WarpOutput<Ring> output(params, row + warp * Ring::kPanels * kPanelRows, tile.token);
    const int token = tile.token + own_token;
    const float unit = loads_units && token < tile.end ? arguments.linear.units[token] : 0;
    WarpSums<Ring> sums(arguments.linear);
    multiply_item(arguments.linear, stages, extras, depth, warp, turn, sums);

    // The team has read the previous item's token scales and partial sums.
    ptx::sync_threads(1 + team, 128 * Ring::kDepthGroups);
    if (loads_units) units[own_token] = unit;
    if constexpr (Ring::kDepthGroups > 1) {
      sm90::join_depths(depth, extras.partial, sums);
      if (depth > 0) return;
    } else {
      ptx::sync_threads(1 + team, 128);
    }
    if (arguments.linear.aligned_out && params.out.dtype == DType::kBF16 &&
        output.first_row + Ring::kPanels * kPanelRows <= params.weight.rows) {
      sm90::store_turned<Ring, __nv_bfloat16>(params, output, sums, units, extras.turning[warp]);
    } else {
      output.store(
          params, sums, [&](int i) { return (tile.token + i) * params.out.strides[0]; },
          [&](int i) { return units[i]; });
    }
  });
}

#endif

template <class Ring>
__global__ void __launch_bounds__(Ring::kThreads, 1)
    grouped_product(const __grid_constant__ GroupedMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) std::byte shared[];
  const LinearPlan& plan = maps.arguments.linear.plan;
  std::byte* stages = shared + (0 - ptx::shared_address(shared)) % ptx::kSwizzleBytes;
  auto& extras = *reinterpret_cast<typename Ring::Extras*>(stages + plan.stages * plan.stage_bytes);
  ptx::let_next_kernel_start();
  if (threadIdx.x < plan.stages) {
    ptx::init_barrier(ptx::shared_address(&extras.empty[threadIdx.x]), Ring::kConsumers / 32);
    ptx::init_barrier(ptx::shared_address(&extras.full[threadIdx.x]), 1);
    ptx::publish_shared();
  }
  if (threadIdx.x == Ring::kConsumers) {
    ptx::prefetch_map(&maps.weights);
    ptx::prefetch_map(&maps.activations);
  }
  ptx::prefetch_arguments(maps.arguments);
  __syncthreads();
  ptx::wait_for_previous_kernel();
  using Trade = ptx::RegisterTrade<2>;
  if (threadIdx.x < Ring::kConsumers) {
    if constexpr (Ring::kLarge) Trade::claim();
    compute_items<Ring>(maps.arguments, stages, extras);
  } else {
    if constexpr (Ring::kLarge) Trade::give();
    if (threadIdx.x == Ring::kConsumers)
      load_items<Ring>(maps, ptx::shared_address(stages), extras);
  }
#endif
}

GroupedMaps maps_for(const GroupedArguments& arguments) {
  const LinearArguments& linear = arguments.linear;
  const WeightPanels& weight = linear.params.weight;
  const LinearTile& tile = kSm90Tiles[linear.plan.tile];
  const auto panels = [&](int64_t stride) {
    return MapAxis{arguments.params.experts * weight.padded_rows / kPanelRows,
                   tile.rows / kPanelRows, stride};
  };
  const auto words = [](int bytes) { return MapAxis{bytes / 4, bytes / 4}; };
  const int planes = chunk_planes(weight.bits);
  const int boxes = chunk_boxes(linear.plan.arithmetic.operand);
  GroupedMaps maps{.arguments = arguments};
  maps.weights =
      make_tensor_map(weight.data,
                      {words(kPlaneBytes),
                       panels(weight.panel_bytes()),
                       {linear.chunks * planes, tile.depth_groups * planes, kPlaneBytes}},
                      false);
  maps.activations =
      make_tensor_map(linear.activations,
                      {words(kBoxBytes),
                       {linear.params.x.count, tile.tokens, linear.row_stride},
                       {linear.row_bytes / kBoxBytes, tile.depth_groups * boxes, kBoxBytes}},
                      true);
  if (linear.plan.stage_groups > 0) {
    maps.scales = make_tensor_map(weight.scales,
                                  {words(linear.entry_bytes),
                                   {weight.groups, linear.plan.stage_groups, linear.entry_bytes},
                                   panels(weight.groups * linear.entry_bytes)},
                                  false);
  }
  return maps;
}

template <Operand kOperand>
void launch_with(const Gpu& gpu, const GroupedArguments& arguments) {
  const LinearPlan& plan = arguments.linear.plan;
  visit_tile<kOperand, LinearKernel::kSm90, kSm90Tiles>(plan, [&]<class Traits>(Traits) {
    if constexpr (has_grouped_kernel(Traits::kRows, Traits::kTokens, Traits::kArithmetic)) {
      using Ring = sm90::Ring<Traits>;
      static_assert(!Ring::kLarge || Ring::kConsumers == 2 * 128);
      launch(gpu, grouped_product<Ring>,
             {static_cast<unsigned>(plan.blocks), Ring::kThreads,
              plan.stages * plan.stage_bytes + Ring::kOtherBytes, true},
             maps_for(arguments));
    }
  });
}

}  // namespace

void launch_sm90_grouped(const Gpu& gpu, const GroupedArguments& arguments) {
  const bool is_int8 = arguments.linear.plan.arithmetic.operand == Operand::kInt8;
  (is_int8 ? launch_with<Operand::kInt8> : launch_with<Operand::kBF16>)(gpu, arguments);
}

}  // namespace trine::cuda
