// Plans the lean decode kernel (lean.cuh). It cuts a sequence into parts by its length alone, and
// gives each part a block.
#pragma once

#include <optional>

#include "core/decoder_params.h"
#include "cuda/attention/plan.h"

namespace trine::cuda {

struct LeanPlan {
  static constexpr int kWarps = 8;
  static constexpr int kRoundKeys = 16 * kWarps;
  static constexpr int kResidentBlocks = 3;  // On an SM of Hopper.
  static constexpr int kMaxGroup = 8;
  static constexpr int kMaxParts = 32;

  int least_rounds = 2;  // In a part. It has more only where kMaxParts would not do.
  int most_parts = 0;
  // The floats of the partial results for one sequence, which are none if it has a single part.
  int64_t sequence_floats = 0;
};

// There is no plan unless each sequence has one query, with 16-bit floats, a head size of 64 or
// 128, and no options but a window and the LSE. The public op takes it only on Hopper, and where it
// beats the general kernel.
std::optional<LeanPlan> plan_lean(const AttentionParams& params, const DeviceFacts& facts);
// For the engine, `params` must attend from the queries that `rope` rotates.
std::optional<LeanPlan> plan_lean(const RopeParams& rope, const AttentionParams& params,
                                  const DeviceFacts& facts);
// How many sequences one launch of that kernel has scratch and counters for, or 0 where the general
// kernel should run. That one balances long sequences better, but its cuts depend on the batch.
int lean_sequences(const AttentionParams& params, const LeanPlan& plan, const DeviceFacts& facts);

}  // namespace trine::cuda
