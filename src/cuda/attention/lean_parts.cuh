// The arguments of the lean decode kernel (lean.cuh), how it cuts a sequence into parts, and how
// their results are joined.
#pragma once

#include "cuda/attention/lean_plan.h"
#include "cuda/device/divisor.cuh"
#include "cuda/device/floats.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/math.cuh"

namespace trine::cuda {

struct LeanArguments {
  LeanArguments() = default;
  LeanArguments(const AttentionParams& params, const LeanPlan& plan, const RopeParams& rope = {})
      : seq_lens(params.seq_lens),
        page_table(params.page_table),
        slots(rope.cache.slots),
        k_cache(static_cast<uint4*>(params.k.data)),
        v_cache(static_cast<uint4*>(params.v.data)),
        page_pieces(static_cast<int>(params.k.outer_stride / 8)),
        head_pieces(static_cast<int>(params.k.head_stride / 8)),
        token_pieces(static_cast<int>(params.k.token_stride / 8)),
        angles(static_cast<const float*>(rope.angles.data)),
        angles_stride(rope.angles.strides[0]),
        norms{static_cast<const float*>(rope.q_norm.weight.data),
              static_cast<const float*>(rope.k_norm.weight.data)},
        epsilons{rope.q_norm.epsilon, rope.k_norm.epsilon},
        seqs(params.seqs),
        kv_heads(params.kv_heads),
        group(params.group),
        page_size(params.page_size),
        window(params.window),
        most_parts(plan.most_parts),
        least_rounds(plan.least_rounds),
        max_keys(params.max_keys),
        pages(static_cast<int>(params.pages)),
        by_page_size(params.page_size),
        by_least_keys(plan.least_rounds * LeanPlan::kRoundKeys),
        log2_scale(static_cast<float>(params.scale * M_LOG2E)) {}

  Indices seq_lens, page_table, slots;
  uint4* k_cache;
  uint4* v_cache;
  int page_pieces, head_pieces, token_pieces;  // Strides of the caches, in pieces of 16 bytes.
  const float* angles;
  int64_t angles_stride;
  const float* norms[2];  // For q and for k.
  float epsilons[2];
  int seqs, kv_heads, group, page_size, window, most_parts, least_rounds, max_keys, pages;
  Divisor by_page_size, by_least_keys;
  float log2_scale;
  float* partials = nullptr;  // [seqs, kv_heads, most_parts, group, partial_floats]
};

// The keys [begin, end) of one sequence and KV head.
struct LeanPart {
  __device__ __forceinline__ LeanPart(const LeanArguments& arguments, int sequence, int head,
                                      int number, int own_length)
      : seq(sequence), kv_head(head), index(number), length(own_length) {
    const int keys = min(length, arguments.window);
    const int rounds = ceil_div(keys, LeanPlan::kRoundKeys * LeanPlan::kMaxParts);
    const int each = max(rounds, arguments.least_rounds) * LeanPlan::kRoundKeys;
    // The usual case is spared a division.
    count = rounds <= arguments.least_rounds ? max(keys - 1, 0) / arguments.by_least_keys + 1
                                             : ceil_div(keys, each);
    begin = length - keys + index * each;
    end = min(begin + each, length);
  }

  __device__ bool exists() const { return index < count; }

  int seq, kv_head, index, length;
  int count;  // Of the sequence's parts.
  int begin, end;
};

// Reads an index that the previous kernel may be writing.
__device__ __forceinline__ int64_t fresh_index(const Indices& indices, int row, int column = 0) {
  const int64_t offset = row * indices.row_stride + column * indices.column_stride;
  return indices.wide ? ptx::load_fresh(static_cast<const int64_t*>(indices.data) + offset)
                      : ptx::load_fresh(static_cast<const int32_t*>(indices.data) + offset);
}

// Four channels of a row's unnormalised output over some keys, and the softmax's maximum and sum.
struct LeanState {
  // `read(i)` gives one of kCount states.
  template <int kCount, class Read>
  static __device__ __forceinline__ LeanState join(Read read) {
    LeanState states[kCount];
    LeanState joint{{}, -INFINITY, 0};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      states[i] = read(i);
      joint.max = fmaxf(joint.max, states[i].max);
    }
    const float shift = joint.max == -INFINITY ? 0 : joint.max;
#pragma unroll
    for (const LeanState& state : states) {
      const float weight = ptx::exp2(__fsub_rn(state.max, shift));
      joint.values = {fmaf(state.values.x, weight, joint.values.x),
                      fmaf(state.values.y, weight, joint.values.y),
                      fmaf(state.values.z, weight, joint.values.z),
                      fmaf(state.values.w, weight, joint.values.w)};
      joint.sum = fmaf(state.sum, weight, joint.sum);
    }
    return joint;
  }

  template <class T>
  __device__ __forceinline__ uint2 normalised() const {
    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    return {pack_pair<T>(values.x * factor, values.y * factor),
            pack_pair<T>(values.z * factor, values.w * factor)};
  }

  float4 values;
  float max;
  float sum;
};

// The largest of some 32-bit words, which is all that a reader needs to know that they have
// arrived.
__device__ __forceinline__ uint32_t largest_word(uint32_t word) { return word; }
__device__ __forceinline__ uint32_t largest_word(uint2 words) { return max(words.x, words.y); }
__device__ __forceinline__ uint32_t largest_word(uint4 words) {
  return max(max(words.x, words.y), max(words.z, words.w));
}

}  // namespace trine::cuda
