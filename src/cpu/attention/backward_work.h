// How the CPU divides attention's backward pass into tasks, and where a task keeps its sums.
//
// A task lies within one KV head of one sequence. It takes one block of keys at a time, and passes
// the queries that see them through five matrix products. The sums of dK and dV stay in the
// thread's buffers, and those of dQ in an f32 array that has a row for each query and head.
//
// If there are too few heads and sequences to occupy the threads, they are split: some tasks find
// dK and dV for a block of keys, and others dQ for a run of queries. That takes seven products, but
// adds the same numbers in the same order, so the bits never depend on the number of threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/attention_backward_params.h"
#include "cpu/isa/bf16_kernel.h"

namespace trine::cpu::backward {

inline constexpr int kBlockKeys = 128;
inline constexpr int kBlockQueries = 96;
// The GEMM micro-kernel takes columns in multiples of up to this many.
inline constexpr int kMostColumns = 64;
// Rows whose distance is a large power of two would share a few sets of the cache.
inline constexpr int kRowPadding = 16;
inline constexpr int kKeyStride = kBlockKeys + kRowPadding;
inline constexpr int kChannelStride = kMaxKeyDim + kRowPadding;

struct Span {
  int size() const { return end - begin; }
  Span within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }

  int begin;
  int end;
};

struct Task {
  int64_t rows_of_sums(const AttentionParams& params) const {
    return finds_queries ? int64_t{own_queries.size()} * params.group : 0;
  }

  int outer;
  int kv_head;
  Span queries, keys;  // The sequence's rows in the tensors.
  // The task's part of the sequence, counted from its start.
  Span own_queries, own_keys;
  bool finds_queries = true;  // Whether it writes dQ,
  bool finds_keys = true;     // and dK and dV.
  int64_t first_sum = 0;      // The rows of sums of the tasks before it.
};

std::vector<Task> plan_tasks(const AttentionBackwardParams& params, int threads);

// One thread's memory. Matrices with a column for each key have the stride kKeyStride, and the
// others a stride that suits the head size.
struct alignas(64) Buffers {
  float keys[kBlockKeys * kChannelStride];
  float queries[kBlockQueries * kChannelStride];
  float out_gradients[kBlockQueries * kChannelStride];
  float keys_by_channel[kMaxKeyDim * kKeyStride];  // This and the next three are transposed.
  float values_by_channel[kMaxValueDim * kKeyStride];
  float key_sums[kMaxKeyDim * kKeyStride];
  float value_sums[kMaxValueDim * kKeyStride];
  float weights[kBlockQueries * kKeyStride];  // Q K^T, and then P.
  float slopes[kBlockQueries * kKeyStride];   // dO V^T, and then dS.
  // For a matrix unit: a product's left operand, and a few columns of its right one and its result.
  float left[kMaxKeyDim * (kBlockKeys + kBf16StepColumns) / 2];
  float right[kMaxKeyDim * kProductColumns / 2];
  float sums[kMaxKeyDim * kProductColumns];
};

// What all the tasks share.
struct Shared {
  int64_t row_of(int outer, int head, int query) const {
    return (int64_t{outer} * params.heads() + head) * params.forward.queries + query;
  }

  const AttentionBackwardParams& params;
  float* deltas;           // [outer, heads, queries]
  const Bf16Kernel* unit;  // The matrix unit, or null to multiply in f32.
};

}  // namespace trine::cpu::backward
