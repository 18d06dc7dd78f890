// The GEMV of stream.cuh as a kernel of its own. With programmatic dependent launch (PDL), it loads
// weights while the previous kernel is still running.
#pragma once

#include "cuda/linear/stream_output.cuh"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {

// With two blocks on an SM, one layer loads its weights while the one before it is running. Only
// stepwise integer weights need too many registers for that.
template <class Traits, bool kFused>
__global__ void __launch_bounds__(kStreamThreads, Traits::kStepwise&& Traits::kBits > 2 ? 1 : 2)
    stream_product(const __grid_constant__ LinearArguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  const uint32_t shared = ptx::shared_address(memory);
  const PackedLinearParams& params = arguments.params;
  const StreamLayout& layout = arguments.plan.stream;
  // A fused layer normally triggers PDL once it has read x, whose loads would otherwise queue
  // behind those of the next layer's weights. After a short layer, though, the next kernel needs
  // all the time that it can get.
  if (!kFused || (layout.warp_chunks <= 4 && !params.fusion.accumulate))
    ptx::let_next_kernel_start();

  // Blocks with the same rows are neighbours, so that they share the weights in L2.
  const int first_token = blockIdx.x * layout.tokens;
  const int tokens = min(layout.tokens, static_cast<int>(params.x.count) - first_token);
  const BlockPanels panels(layout, blockIdx.y);
  WarpStream<Traits> weights(arguments, panels, shared);
  // A user's bias may come from the previous kernel, whereas a model's is as old as its weights.
  StreamOutput<Traits> output(arguments, panels, tokens);
  if constexpr (kFused) output.load_bias(params);
  prepare_tokens<Traits::kOperand>(
      arguments, TensorPieces<kFused>(arguments, first_token), SharedTokens(layout, shared), tokens,
      shared,
      [&] {
        ptx::prefetch_arguments(arguments);
        ptx::wait_for_previous_kernel();
      },
      [] {
        if constexpr (kFused) ptx::let_next_kernel_start();
      });
  if constexpr (!kFused) output.load_bias(params);
  weights.multiply(shared, tokens);
  output.finish(arguments, shared, tokens, [&](int token, float result, bool is_valid) {
    if (!is_valid) return;
    const int64_t offset = params.out.offset(first_token + token) + output.row() * params.out.step;
    if (kFused && params.fusion.accumulate) {
      add_result(static_cast<float*>(params.out.data) + offset, result);
    } else {
      store_float(params.out, offset, result);
    }
  });
}

// Promoting trits once a chunk costs less than folding them.
template <class Traits>
inline constexpr bool kHasStream = Traits::kBits > 2 || !Traits::kFolded;

template <bool kFused>
void launch_stream_linear(const Gpu& gpu, const LinearArguments& arguments) {
  const LinearPlan& plan = arguments.plan;
  Grid grid{dim3(plan.token_blocks, plan.row_blocks), kStreamThreads, plan.stream.shared_bytes,
            true};
  // With PDL a layer's blocks start on whichever SMs have room, and two blocks of one layer on the
  // same SM double its time. In a model, every second layer accumulates into the residual. That
  // layer asks for more than half of shared memory, so it gets one block on each SM and leaves room
  // there for one block of the next layer.
  if (arguments.params.fusion.accumulate && gpu.facts.target == Target::kSm90 &&
      plan.token_blocks == 1) {
    grid.shared_bytes = std::max(grid.shared_bytes, round_up(kSm90SharedBytes / 2, 1 << 10));
  }
  visit_operand(plan.arithmetic.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    visit_arithmetic<kOperand>(plan.arithmetic, [&]<class Base>(Base) {
      if constexpr (kHasStream<Base> && (kFused ? Base::kFuses : Base::kBits != kDenseBits)) {
        launch(gpu, stream_product<StreamTraits<Base>, kFused>, grid, arguments);
      }
    });
  });
}

}  // namespace trine::cuda
