// The first launch of a grouped linear layer. One warp of the first block checks `starts` and cuts
// the groups into tiles. The other blocks take a row each: they prepare it as linear/prepare.cu
// does, if the plan asks for that, and clear its output if it is in no group.
//
// A call with few rows takes as long as its chain of loads. So further blocks prefetch the chosen
// experts into L2, which overlaps that wait for memory with the start of the second launch.
#include "cuda/experts/arguments.cuh"
#include "cuda/experts/launches.h"
#include "cuda/experts/scan.cuh"
#include "cuda/linear/activations.cuh"
#include "cuda/ptx/bulk.cuh"

namespace trine::cuda {
namespace {

__device__ void fill_row(const Rows& out, int64_t row, int threads, float value) {
#pragma unroll 1
  for (int64_t column = threadIdx.x; column < out.width; column += threads) {
    store_float(out, row * out.strides[0] + column * out.step, value);
  }
}

// The codes of one packed expert.
TRINE_HOST_DEVICE int64_t expert_bytes(const GroupedLinearParams& params) {
  return params.layer.weight.padded_rows / kPanelRows * params.layer.weight.panel_bytes();
}

// The rows before the padding. With a bad last start there is none.
__device__ __forceinline__ int64_t routed_rows(const GroupedLinearParams& params) {
  const int64_t end = params.starts.at(params.experts);
  return end < 0 || end > params.layer.x.count ? params.layer.x.count : end;
}

// Calls body(expert, begin, end) for each of a lane's experts, and for up to three empty groups
// after them. The loads of four groups are in flight together.
template <class Body>
__device__ __forceinline__ void for_each_group(const Indices& starts, LaneRange experts,
                                               Body body) {
#pragma unroll 1
  for (int first = experts.begin; first < experts.end; first += 4) {
    int64_t bounds[5];
#pragma unroll
    for (int i = 0; i < 5; ++i) bounds[i] = starts.at(min(first + i, experts.end));
#pragma unroll
    for (int i = 0; i < 4; ++i) body(first + i, bounds[i], bounds[i + 1]);
  }
}

__device__ __forceinline__ void list_tiles(const GroupedArguments& arguments) {
  const Indices& starts = arguments.params.starts;
  const Rows& out = arguments.params.layer.out;
  const int width = arguments.tile_tokens;
  const LaneRange experts(arguments.params.experts);
  bool is_bad = starts.at(0) != 0;
  int count = 0;
  for_each_group(starts, experts, [&](int, int64_t begin, int64_t end) {
    is_bad |= begin < 0 || end < begin || end > out.count;
    count += is_bad ? 0 : (static_cast<int>(end - begin) + width - 1) / arguments.by_tile_tokens;
  });

  int index = 0;
  if (__any_sync(kWholeWarp, is_bad)) {
    atomicOr(arguments.errors, kBadGroups);
    for (int64_t row = 0; row < routed_rows(arguments.params); ++row) fill_row(out, row, 32, NAN);
  } else {
    index = sum_before(count);
    for_each_group(starts, experts, [&](int expert, int begin, int end) {
#pragma unroll 1
      for (int token = begin; token < end; token += width) {
        arguments.tiles[index++] = {expert, token, end};
      }
    });
  }
  index = __shfl_sync(kWholeWarp, index, 31) + threadIdx.x;
  for (; index < arguments.linear.plan.token_blocks; index += 32) arguments.tiles[index] = {};
}

// Prefetches one of so many equal parts of each expert that has rows.
__device__ __forceinline__ void prefetch_experts(const GroupedLinearParams& params, int part,
                                                 int parts) {
#if __CUDA_ARCH__ >= 900
  const auto bytes = static_cast<unsigned>(expert_bytes(params));
  const unsigned share = round_up(ceil_div(bytes, parts), kBoxBytes);
  const unsigned first = part * share;
  if (first >= bytes) return;
  for (int expert = threadIdx.x; expert < params.experts; expert += blockDim.x) {
    if (params.starts.at(expert) == params.starts.at(expert + 1)) continue;
    const uint8_t* from = params.weight_from(expert).data + first;
    ptx::prefetch_range(from, static_cast<int>(min(share, bytes - first)));
  }
#endif
}

template <Operand kOperand>
__global__ void __launch_bounds__(32 * kMaxRowWarps, 2)
    schedule(const __grid_constant__ GroupedArguments arguments) {
  const LinearArguments& linear = arguments.linear;
  const Rows& out = linear.params.out;
  ptx::let_next_kernel_start();
  if (gridDim.x <= 256) ptx::prefetch_arguments(arguments);
  ptx::wait_for_previous_kernel();
  if (blockIdx.x == 0) {
    if (threadIdx.x < 32) list_tiles(arguments);
    return;
  }

  const int token = blockIdx.x - 1;
  if (const auto rows = static_cast<int>(out.count); token >= rows) {
    return prefetch_experts(arguments.params, token - rows, gridDim.x - 1 - rows);
  }
  const int64_t routed = routed_rows(arguments.params);
  if (linear.plan.prepares) {
    InputRow<kOperand, TensorPieces<false>> row(linear, {linear, token}, threadIdx.x, blockDim.x);
    row.select(0);
    Quantiser quantiser;
    if constexpr (kOperand == Operand::kInt8) {
      __shared__ RowMeasures warps[kMaxRowWarps];
      const RowMeasures own = row.measure();
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = own;
      __syncthreads();
      quantiser = row.quantiser(warps, blockDim.x / 32);
      if (threadIdx.x == 0) linear.units[token] = quantiser.unit;
    }
    auto* to = reinterpret_cast<uint4*>(linear.activations + token * linear.row_stride);
    row.write(quantiser.factor, [&](int index, uint4 vector) { to[index] = vector; });
  }
  for (int64_t row = routed + token; row < out.count; row += gridDim.x - 1) {
    fill_row(out, row, blockDim.x, 0);
  }
}

}  // namespace

void launch_schedule(const Gpu& gpu, const GroupedArguments& arguments) {
  const LinearArguments& linear = arguments.linear;
  const int64_t rows = linear.params.x.count;
  // Blocks that only clear rows loop over them, so one wave is enough.
  int64_t blocks =
      linear.plan.prepares ? rows : std::min<int64_t>(rows, gpu.facts.multiprocessors - 1);
  // More than this is bound by bandwidth, and a prefetch only gets in the way.
  constexpr int64_t kMostPrefetchedBytes = 6 << 20;
  if (linear.plan.kernel == LinearKernel::kSm90 && rows < gpu.facts.multiprocessors / 2 &&
      rows * expert_bytes(arguments.params) <= kMostPrefetchedBytes) {
    blocks = gpu.facts.multiprocessors - 1;
  }
  const Grid grid{.blocks = static_cast<unsigned>(1 + std::max<int64_t>(blocks, 1)),
                  .threads = linear.plan.prepares ? 32 * row_warps(linear.params.weight) : 256,
                  .early_start = true};
  visit_operand(linear.plan.arithmetic.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    launch(gpu, schedule<kOperand>, grid, arguments);
  });
}

}  // namespace trine::cuda
