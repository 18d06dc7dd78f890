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

struct GroupedMaps : sm90::RingMaps {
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
  const sm90::Loads<Ring> loads{maps, linear, stages, extras};
  const auto expert_rows = static_cast<int>(linear.params.weight.padded_rows);
  sm90::Turn turn;
  for_each_item<Ring>(maps.arguments, [&](const TokenTile& tile, int row) {
    for (int chunk = 0; chunk < linear.chunks; chunk += Ring::kChunks) {
      loads.await_empty(turn);
      loads.copy_weights(turn.stage, tile.expert * expert_rows + row, chunk);
      loads.copy_activations(turn.stage, tile.token, chunk);
      turn.advance(1, linear.plan.stages);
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
    sm90::multiply_chunks(arguments.linear, stages, extras, 0, arguments.linear.chunks, depth, warp,
                          turn, sums);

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
             GroupedMaps{sm90::map_ring(arguments.linear, arguments.params.experts), arguments});
    }
  });
}

}  // namespace

void launch_sm90_grouped(const Gpu& gpu, const GroupedArguments& arguments) {
  const bool is_int8 = arguments.linear.plan.arithmetic.operand == Operand::kInt8;
  (is_int8 ? launch_with<Operand::kInt8> : launch_with<Operand::kBF16>)(gpu, arguments);
}

}  // namespace trine::cuda
