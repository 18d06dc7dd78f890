// Prepares x for the tiled kernels: quantises or converts it, and writes it to scratch in
// the layout of layout.h. Each block takes one token.
#include "cuda/linear/activations.cuh"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {
namespace {

template <Operand kOperand, bool kFused>
__global__ void __launch_bounds__(32 * kMaxRowWarps, kFused ? 2 : 1)
    prepare(const __grid_constant__ LinearArguments arguments) {
  ptx::let_next_kernel_start();
  InputRow<kOperand, TensorPieces<kFused>> row(arguments, {arguments, static_cast<int>(blockIdx.x)},
                                               threadIdx.x, blockDim.x);
  row.select(0);
  // Among many blocks, some start only once the previous kernel has ended, and have no time to
  // spare.
  if (gridDim.x <= 128) ptx::prefetch_arguments(arguments);
  ptx::wait_for_previous_kernel();
  Quantiser quantiser;
  if (row.is_scaled()) {
    __shared__ RowMeasures measures[kMaxRowWarps];
    const RowMeasures own = row.measure();
    if (threadIdx.x % 32 == 0) measures[threadIdx.x / 32] = own;
    __syncthreads();
    quantiser = row.quantiser(measures, blockDim.x / 32);
    if (threadIdx.x == 0) arguments.units[blockIdx.x] = quantiser.unit;
  }
  auto* to = reinterpret_cast<uint4*>(arguments.activations + blockIdx.x * arguments.row_stride);
  row.write(quantiser.factor, [&](int index, uint4 vector) { to[index] = vector; });
}

}  // namespace

void launch_prepare(const Gpu& gpu, const LinearArguments& arguments) {
  const Grid grid{.blocks = static_cast<unsigned>(arguments.params.x.count),
                  .threads = 32 * row_warps(arguments.params.weight),
                  .early_start = true};
  visit_operand(arguments.plan.arithmetic.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    constexpr bool kCanFuse = kOperand != Operand::kSplitF32;
    launch(gpu, arguments.params.fused ? prepare<kOperand, kCanFuse> : prepare<kOperand, false>,
           grid, arguments);
  });
}

}  // namespace trine::cuda
