// The attention of lean.cuh as a kernel of its own. The last block of a sequence and KV head to
// finish merges the parts.
//
// If one row reads the new key of another, the fused kernel runs twice. The first launch only
// writes the cache, and the second waits for it before it loads any key.
#include <algorithm>

#include "cuda/attention/lean.cuh"
#include "cuda/launches.h"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {
namespace {

struct TensorPort {
  __device__ const void* input(int seq, int column) const {
    return qkv + seq * qkv_stride + column;
  }
  __device__ void output(int seq, int column, uint2 four) const {
    *reinterpret_cast<uint2*>(out + seq * out_stride + column) = four;
  }
  template <class Load>
  __device__ __forceinline__ void until_ready(Load load) const {
    load();
  }

  const uint16_t* qkv;
  int64_t qkv_stride;
  uint16_t* out;
  int64_t out_stride;
  Heads lse;
};

enum class Pass { kOnly, kFirst, kSecond };

struct Arguments {
  LeanArguments lean;
  TensorPort port;
  int first_seq;
  unsigned* counters;
  unsigned* errors;
  bool is_one_wave;
  Pass pass;
};

// Pipelines of 64 KB let three blocks share an SM, or one block share it with a linear layer's.
template <class T, int kDim, bool kFused>
using Block = LeanBlock<T, kDim, 128 / kDim, kFused>;

template <class T, int kDim, bool kFused>
__global__ void __launch_bounds__(kLeanThreads, LeanPlan::kResidentBlocks)
    lean_decode(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  using Own = Block<T, kDim, kFused>;
  __shared__ typename Own::NewRows fresh;
  const LeanArguments& lean = arguments.lean;
  const int seq = arguments.first_seq + blockIdx.y;
  bool is_bad = false;
  const auto find_part = [&] {
    const int64_t length = kFused ? lean.seq_lens.at(seq) : fresh_index(lean.seq_lens, seq);
    is_bad = !kFused && (length < 0 || length > lean.max_keys);
    return LeanPart(lean, seq, blockIdx.x, blockIdx.z, is_bad ? 0 : static_cast<int>(length));
  };
  ptx::let_next_kernel_start();
  if constexpr (!kFused) {
    // The previous kernel may write the indices and the cache, but seldom does. So they are good
    // enough to warm L2.
    if (arguments.is_one_wave) Own(lean, find_part(), shared).prefetch(0);
    ptx::prefetch_arguments(arguments);
    ptx::wait_for_previous_kernel();
  }
  const LeanPart part = find_part();
  if (!part.exists()) return;
  Own block(lean, part, shared);
  if constexpr (kFused) {
    if (arguments.pass == Pass::kSecond) ptx::wait_for_previous_kernel();
    if (arguments.pass != Pass::kFirst) block.start();
    block.prefetch(arguments.pass == Pass::kFirst ? 0 : 128 / kDim);
    ptx::prefetch_arguments(arguments);
    ptx::wait_for_previous_kernel();
    block.rotate(arguments.port, fresh);
    if (arguments.pass == Pass::kFirst) return;
  } else {
    block.start();
    block.copy_queries(arguments.port, fresh);
    if (is_bad) block.poison();
  }
  block.attend(arguments.port, fresh);
  if (!kFused && block.is_poisoned()) atomicOr(arguments.errors, is_bad ? kBadLength : kBadPage);
  if (part.count > 1 &&
      is_last_block(arguments.counters + blockIdx.y * gridDim.x + blockIdx.x, part.count))
    block.merge(arguments.port);
}

template <bool kFused>
bool try_lean(const Gpu& gpu, const AttentionParams& params, const std::optional<LeanPlan>& plan,
              const RopeParams& rope, std::byte* scratch) {
  const int held = plan ? std::min(lean_sequences(params, *plan, gpu.facts), kMaxGridRows) : 0;
  if (held == 0) return false;
  Arguments arguments{
      {params, *plan, rope},
      {static_cast<const uint16_t*>(params.q.data), params.q.outer_stride,
       static_cast<uint16_t*>(params.out.data), params.out.outer_stride, params.lse},
      0,
      gpu.counters,
      gpu.errors,
      int64_t{params.seqs} * params.kv_heads * plan->most_parts <=
          LeanPlan::kResidentBlocks * gpu.facts.multiprocessors,
      Pass::kOnly};
  const bool is_f16 = params.k.dtype == DType::kF16;
  const auto kernel =
      params.dim == 64
          ? (is_f16 ? lean_decode<__half, 64, kFused> : lean_decode<__nv_bfloat16, 64, kFused>)
          : (is_f16 ? lean_decode<__half, 128, kFused> : lean_decode<__nv_bfloat16, 128, kFused>);
  const auto launch_pass = [&](Pass pass) {
    arguments.pass = pass;
    for (arguments.first_seq = 0; arguments.first_seq < params.seqs; arguments.first_seq += held) {
      // Each launch uses scratch from its start.
      arguments.lean.partials =
          reinterpret_cast<float*>(scratch) - arguments.first_seq * plan->sequence_floats;
      const dim3 blocks(params.kv_heads, std::min(held, params.seqs - arguments.first_seq),
                        plan->most_parts);
      launch(gpu, kernel, {blocks, kLeanThreads, Block<__half, 64, kFused>::kSharedBytes, true},
             arguments);
    }
  };
  if (rope.rows_read_each_other) launch_pass(Pass::kFirst);
  launch_pass(rope.rows_read_each_other ? Pass::kSecond : Pass::kOnly);
  return true;
}

}  // namespace

bool try_lean_attention(const Gpu& gpu, const AttentionParams& params, std::byte* scratch) {
  return try_lean<false>(gpu, params, plan_lean(params, gpu.facts), {}, scratch);
}

bool try_lean_attention(const Gpu& gpu, const RopeParams& rope, const AttentionParams& params,
                        std::byte* scratch) {
  return try_lean<true>(gpu, params, plan_lean(rope, params, gpu.facts), rope, scratch);
}

}  // namespace trine::cuda
