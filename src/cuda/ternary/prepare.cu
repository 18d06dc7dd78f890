// Writes x to scratch for the tiled kernels. A block takes a token.
#include <algorithm>

#include "cuda/ptx/launch.cuh"
#include "cuda/ternary/activations.cuh"

namespace trine::cuda {
namespace {

constexpr int kMaxThreads = 512;

template <Operand kOperand>
__global__ void __launch_bounds__(kMaxThreads, 1)
    prepare(const __grid_constant__ TernaryArguments arguments) {
  ptx::let_next_kernel_start();
  InputRow row(arguments, blockIdx.x, threadIdx.x, blockDim.x);
  ptx::wait_for_previous_kernel();
  float factor = 1;
  if constexpr (kOperand == Operand::kInt8) {
    __shared__ int peaks[kMaxThreads / 32];
    const int peak = row.peak_bits();
    const unsigned lane = threadIdx.x % 32;
    if (lane == 0) peaks[threadIdx.x / 32] = peak;
    __syncthreads();
    factor = InputRow::factor_for(
        __reduce_max_sync(kWholeWarp, lane < blockDim.x / 32 ? peaks[lane] : 0));
    if (threadIdx.x == 0) arguments.units[blockIdx.x] = 1 / factor;
  }
  row.write<kOperand>(factor, arguments.activations + blockIdx.x * arguments.row_stride);
}

}  // namespace

void launch_prepare(const Gpu& gpu, const TernaryArguments& arguments) {
  const int pieces = arguments.chunks * (kChunkColumns / kPieceColumns);
  const Grid grid{.blocks = static_cast<unsigned>(arguments.params.x.count),
                  .threads = round_up(ceil_div(pieces, ceil_div(pieces, kMaxThreads)), 32),
                  .early_start = true};
  visit_operand(arguments.plan.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    launch(gpu, prepare<kOperand>, grid, arguments);
  });
}

}  // namespace trine::cuda
