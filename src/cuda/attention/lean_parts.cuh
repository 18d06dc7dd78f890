// The arguments of the lean decode kernel (lean.cuh), and how it cuts a sequence into parts.
#pragma once

#include "cuda/attention/lean_plan.h"
#include "cuda/attention/state.cuh"
#include "cuda/device/divisor.cuh"
#include "cuda/device/floats.cuh"
#include "cuda/device/indices.cuh"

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

// The largest of some 32-bit words, which is all that a reader needs to know that they have
// arrived.
__device__ __forceinline__ uint32_t largest_word(uint32_t word) { return word; }
__device__ __forceinline__ uint32_t largest_word(uint2 words) { return max(words.x, words.y); }
__device__ __forceinline__ uint32_t largest_word(uint4 words) {
  return max(max(words.x, words.y), max(words.z, words.w));
}

}  // namespace trine::cuda
