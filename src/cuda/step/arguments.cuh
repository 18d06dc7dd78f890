// The arguments of the persistent kernel.
#pragma once

#include "cuda/linear/arguments.cuh"
#include "cuda/step/mailbox.cuh"
#include "cuda/step/plan.h"

namespace trine::cuda {

// One projection. The last writes its tensor, and its `out` has only the stride of that.
struct alignas(128) LinearTask {
  Mailbox in, out;
  LinearArguments arguments;
  // See relay.cuh. Block `first_preparer - t` prepares token t. Without a relay, that is no block.
  Mailbox relay{};
  int first_preparer = -1;
  Divisor by_token_vectors{};
};
inline constexpr int kRelayUnitBytes = 128;

struct alignas(128) AttentionTask {
  Mailbox in, out;
  Divisor by_units, by_kv_heads;  // A unit is one KV head of one sequence.
  LeanArguments arguments;
};

// The parts of attention that a block takes, which are counted from the last block because the
// projections leave those idle. All first parts come first, since short sequences have no others.
template <class Body>
__device__ __forceinline__ void for_own_parts(const AttentionTask& task, Body body) {
  const LeanArguments& arguments = task.arguments;
  const int units = arguments.seqs * arguments.kv_heads;
#pragma unroll 1
  for (int item = gridDim.x - 1 - blockIdx.x; item < units * arguments.most_parts;
       item += gridDim.x) {
    const int index = item / task.by_units;
    const int unit = item - index * units;
    const int seq = unit / task.by_kv_heads;
    const LeanPart part(arguments, seq, unit - seq * arguments.kv_heads, index,
                        static_cast<int>(arguments.seq_lens.at(seq)));
    if (part.exists()) body(part);
  }
}

struct StepArguments {
  // These lie on the device. Attention follows the first of a layer's projections.
  const LinearTask* linears;
  const AttentionTask* attentions;
  int layers;
  int tokens;
  int rings_at;
  bool preloads, prefetches;
  uint64_t patience;  // The nanoseconds after which a block gives up waiting.
  int* gave_up;
  bool stalls;  // For tests: one block sleeps until the others have given up.
};

using StepKernel = void (*)(StepArguments);
inline constexpr int kStepThreads = 32 * (StreamLayout::kWarps + 2);

// Each has a file of its own, so that they compile in parallel.
template <Operand kOperand>
StepKernel step_kernel(int dim);

}  // namespace trine::cuda
