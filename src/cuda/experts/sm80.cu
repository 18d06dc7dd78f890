// The general grouped kernel for packed weights: the GEMM of linear/sm80.cuh, with a block for each
// work item that the routing could need. The blocks of empty items leave at once.
#include "cuda/experts/arguments.cuh"
#include "cuda/linear/sm80.cuh"

namespace trine::cuda {
namespace {

template <class Traits>
__global__ void __launch_bounds__(sm80::kLinearThreads, 1)
    grouped_product(const __grid_constant__ GroupedArguments arguments) {
  ptx::wait_for_previous_kernel();
  const TokenTile tile = arguments.tokens_of(blockIdx.x);
  if (tile.is_empty()) return;
  sm80::compute_tile<Traits>(arguments.layer_of(tile),
                             arguments.row_block_of(blockIdx.x) * Traits::kRows, tile.token);
}

}  // namespace

void launch_sm80_grouped(const Gpu& gpu, const GroupedArguments& arguments) {
  const LinearPlan& plan = arguments.linear.plan;
  visit_operand(plan.arithmetic.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    visit_arithmetic<kOperand>(plan.arithmetic, [&]<class Base>(Base) {
      if constexpr (has_kernel(LinearKernel::kSm80, kSm80Tiles[0], Base::kArithmetic)) {
        using Traits = LinearTraits<Base, kGroupedTile.rows, kGroupedTile.tokens, 1, 1>;
        launch(gpu, grouped_product<Traits>,
               {static_cast<unsigned>(plan.blocks), sm80::kLinearThreads,
                sm80::kSharedBytes<Traits>, true},
               arguments);
      }
    });
  });
}

}  // namespace trine::cuda
