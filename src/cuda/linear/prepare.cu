// Prepares x for the tiled kernels: quantises or converts it, and writes it to scratch in
// the layout of layout.h. Each block takes one token.
#include <algorithm>

#include "cuda/linear/activations.cuh"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {
namespace {

constexpr int kMaxThreads = 512;

template <Operand kOperand, bool kFused = false>
__global__ void __launch_bounds__(kMaxThreads, kFused ? 2 : 1)
    prepare(const __grid_constant__ LinearArguments arguments) {
  ptx::let_next_kernel_start();
  InputRow<kFused> row(arguments, blockIdx.x, threadIdx.x, blockDim.x);
  ptx::prefetch_arguments(arguments);
  ptx::wait_for_previous_kernel();
  Quantiser quantiser;
  if constexpr (kOperand == Operand::kInt8) {
    __shared__ RowMeasures measures[kMaxThreads / 32];
    const RowMeasures own = row.measure();
    if (threadIdx.x % 32 == 0) measures[threadIdx.x / 32] = own;
    __syncthreads();
    quantiser = row.quantiser(measures, blockDim.x / 32);
    if (threadIdx.x == 0) arguments.units[blockIdx.x] = quantiser.unit;
  }
  row.template write<kOperand>(quantiser.factor,
                               arguments.activations + blockIdx.x * arguments.row_stride);
}

}  // namespace

void launch_prepare(const Gpu& gpu, const LinearArguments& arguments) {
  const int pieces = arguments.chunks * (kChunkColumns / kPieceColumns);
  const Grid grid{.blocks = static_cast<unsigned>(arguments.params.x.count),
                  .threads = round_up(ceil_div(pieces, ceil_div(pieces, kMaxThreads)), 32),
                  .early_start = true};
  if (has_fusion(arguments)) return launch(gpu, prepare<Operand::kInt8, true>, grid, arguments);
  visit_operand(arguments.plan.arithmetic.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    launch(gpu, prepare<kOperand>, grid, arguments);
  });
}

}  // namespace trine::cuda
