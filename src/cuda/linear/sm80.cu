// The GEMM of sm80.cuh for a plain linear layer.
#include "cuda/linear/sm80.cuh"

namespace trine::cuda {
namespace {

template <class Traits>
__global__ void __launch_bounds__(sm80::kLinearThreads, 1)
    tiled_product(const __grid_constant__ LinearArguments arguments) {
  // Token tiles vary fastest, so that consecutive blocks reuse the same weights from L2.
  sm80::compute_tile<Traits>(arguments, blockIdx.x / arguments.plan.token_blocks * Traits::kRows,
                             blockIdx.x % arguments.plan.token_blocks * Traits::kTokens);
}

}  // namespace

void launch_sm80_linear(const Gpu& gpu, const LinearArguments& arguments) {
  visit_operand(arguments.plan.arithmetic.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    visit_tile<kOperand, LinearKernel::kSm80, kSm80Tiles>(
        arguments.plan, [&]<class Traits>(Traits) {
          launch(gpu, tiled_product<Traits>,
                 {static_cast<unsigned>(arguments.plan.blocks), sm80::kLinearThreads,
                  sm80::kSharedBytes<Traits>, true},
                 arguments);
        });
  });
}

}  // namespace trine::cuda
