// The persistent kernel: all the layers of a decode step for up to eight tokens, in one launch.
//
// At this size a kernel spends longer starting, and waiting for the one before it, than reading its
// weights. Here one block stays on each SM and walks through the layers. It runs its rows of each
// projection with the GEMV of linear/stream.cuh, and its parts of attention with
// attention/lean.cuh, as the ordinary kernels do. Results pass through mailboxes (mailbox.cuh),
// except that a block keeps its own rows of the residual stream in shared memory. Two more warps
// load weights ahead of time (loaders.cuh).
//
// A block waits only for earlier stages, and all blocks are resident, so there is no deadlock.
#pragma once

#include "cuda/attention/lean.cuh"
#include "cuda/linear/stream_output.cuh"
#include "cuda/step/loaders.cuh"
#include "cuda/step/relay.cuh"

namespace trine::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct StepState {
  Deadline deadline;
  Progress progress;
  float residuals[kStreamThreads];  // Each thread's element of the residual stream.
};

static __shared__ StepState state;
extern __shared__ __align__(128) std::byte step_memory[];

// Runs the block's rows of projection number `index`.
template <class Traits>
__device__ __forceinline__ void project(const StepArguments& step, BlockPanels panels,
                                        uint32_t shared, int index) {
  const LinearTask& task = step.linears[index];
  const int tokens = step.tokens;
  const LinearArguments& arguments = task.arguments;
  const PackedLinearParams& params = arguments.params;
  const bool is_preloaded = Traits::kOperand == Operand::kInt8 && step.preloads;
  WarpStream<Traits> weights(arguments, panels, shared, is_preloaded);
  StreamOutput<Traits> output(arguments, panels, tokens);
  // Every second projection adds to the residual stream, with one token for each thread.
  const bool accumulates = index % 2 == 1;
  std::byte* to = nullptr;
  const int token_bytes = task.out.token_bytes;
  if (output.has_row()) {
    output.load_bias(params);
    to = accumulates ? task.out.at<4>(0, output.row()) : task.out.at<2>(0, output.row());
    if (index == PersistentLayer::kAttentionOut || task.out.data == nullptr) {
      float* element = static_cast<float*>(params.out.data) + output.row();
      if (index == PersistentLayer::kAttentionOut) {
        state.residuals[threadIdx.x] =
            element[output.first_token(arguments.plan.stream) * params.out.strides[0]];
      } else {
        to = reinterpret_cast<std::byte*>(element);
      }
    }
  }
  if (is_preloaded) state.progress.take_weights(index);
  if (const TokenRelay<Traits::kOperand> relay(task); relay.is_used()) {
    relay.gather(tokens, shared, state.deadline);
  } else {
    prepare_tokens<Traits::kOperand>(
        arguments, MailedPieces(task.in, params.x, 0, state.deadline),
        SharedTokens(arguments.plan.stream, shared), tokens, shared, [] {}, [] {});
  }
  state.progress.pass(index, is_preloaded);
  weights.multiply(shared, tokens);
  output.finish(arguments, shared, tokens, [&](int token, float result, bool is_valid) {
    uint32_t word;
    if (accumulates) {
      float& residual = state.residuals[threadIdx.x];
      residual = __fadd_rn(residual, result);
      word = __float_as_uint(residual);
    } else {
      word = pack_pair<__nv_bfloat16>(result, __shfl_down_sync(kWholeWarp, result, 1));
      is_valid = is_valid && threadIdx.x % 2 == 0;
    }
    if (is_valid) ptx::store_fresh(to + token * token_bytes, word);
  });
}

template <int kDim>
using StepAttention = LeanBlock<__nv_bfloat16, kDim, kPersistentKeyStages>;

// A block posts all its parts, and only then merges the sequences whose first part it has.
template <int kDim>
__device__ __forceinline__ void attend(const AttentionTask& task, int rings_at) {
  __shared__ typename StepAttention<kDim>::NewRows fresh;
  static_assert(sizeof(state) + sizeof(fresh) <= kPersistentStaticBytes);
  const MailPort port{task.in, task.out, state.deadline};
  bool merges = false;
  for_own_parts(task, [&](const LeanPart& part) {
    if (own_warp() < LeanPlan::kWarps) {
      StepAttention<kDim> block(task.arguments, part, step_memory + rings_at);
      block.start();
      block.rotate(port, fresh);
      block.attend(port, fresh);
    }
    sync_stream();
    merges |= part.index == 0 && part.count > 1;
  });
  if (!merges || own_warp() >= LeanPlan::kWarps) return;
  for_own_parts(task, [&](const LeanPart& part) {
    if (part.index > 0 || part.count == 1) return;
    StepAttention<kDim>(task.arguments, part, nullptr).merge(port);
  });
}

// A model may mix formats, as GGUF's do.
template <Operand kOperand, class Body>
__device__ __forceinline__ void visit_format(const Arithmetic& kind, Body body) {
  if constexpr (kOperand != Operand::kInt8) {
    if (kind.bits == kDenseBits)
      return body(ArithmeticTraits<kDenseBits, kOperand, Scaling::kRows>());
    if (kind.bits == 8) return body(ArithmeticTraits<8, kOperand, Scaling::kFolded>());
    if (kind.bits == 4) return body(ArithmeticTraits<4, kOperand, Scaling::kFolded>());
    if (kind.scaling == Scaling::kStepwise)
      return body(ArithmeticTraits<2, kOperand, Scaling::kStepwise>());
  }
  body(ArithmeticTraits<2, kOperand, Scaling::kRows>());
}

#endif

template <Operand kOperand, int kDim>
__global__ void __launch_bounds__(kStepThreads, 1)
    persistent_step(const __grid_constant__ StepArguments step) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (threadIdx.x == 0) {
    const uint64_t start = ptx::nanoseconds();
    while (step.stalls && blockIdx.x == 1 && ptx::nanoseconds() < start + step.patience * 5 / 4)
      __nanosleep(1000);
    state.deadline = {start + step.patience, step.gave_up};
    state.progress.start();
  }
  __syncthreads();
  // Passing the address through a shuffle keeps ptxas from working it out again at every use.
  const auto shared =
      static_cast<uint32_t>(uniform(static_cast<int>(ptx::shared_address(step_memory))));
  if (own_warp() == StreamLayout::kWarps) return Prefetcher<kDim>(step, state.progress).run();
  if (own_warp() > StreamLayout::kWarps) return preload(step, state.progress, shared);

#pragma unroll 1
  for (int index = 0; index < step.layers * PersistentLayer::kProjections; ++index) {
    const LinearTask& task = step.linears[index];
    const BlockPanels panels(task.arguments.plan.stream, blockIdx.x);
    TokenRelay<kOperand>(task).prepare(step.tokens, shared, state.deadline);
    if (panels.count > 0) {
      visit_format<kOperand>(task.arguments.plan.arithmetic, [&]<class Base>(Base) {
        project<StreamTraits<Base>>(step, panels, shared, index);
      });
    } else {
      if (step.preloads) state.progress.take_weights(index);
      state.progress.pass(index, step.preloads);
    }
    if (index % PersistentLayer::kProjections == PersistentLayer::kQkv) {
      attend<kDim>(step.attentions[index / PersistentLayer::kProjections], step.rings_at);
    }
  }
#endif
}

template <Operand kOperand>
StepKernel step_kernel(int dim) {
  return dim == 64 ? persistent_step<kOperand, 64> : persistent_step<kOperand, 128>;
}

}  // namespace trine::cuda
