// Turns the head's logits into tokens and log-probabilities, on the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/batch.h"
#include "runtime/array.h"
#include "runtime/step_plan.h"

namespace trine {

// The adjustments of a batch's draws, laid out for one copy to the device.
class PackedAdjustments {
 public:
  void assign(std::span<const Adjustment> adjustments);

 private:
  friend class Sampler;

  // The RowAdjustments, the edits and then the masks. It is empty if no draw has any.
  std::vector<std::byte> bytes_;
  size_t edits_at_ = 0;
  size_t masks_at_ = 0;
};

class Sampler {
 public:
  // Some draws of a batch. All of it lies on the device.
  struct Draws {
    Draws slice(int64_t first, int64_t last) const;

    std::span<const SampleRow> samples;
    Tensor tokens, failures;  // The outputs.
  };

  // A call may have the logits of at most `max_rows` rows.
  Sampler(const Context& context, int64_t max_rows, int64_t vocab);

  void draw(const Launcher& to, const Tensor& logits, const Draws& draws) const;
  // This leaves `logits` as they are.
  void draw(const Tensor& logits, const PackedAdjustments& adjustments, const Draws& draws);

  // Returns 1 + alternatives TokenLogprobs for each row, which are valid until the next call.
  Tensor log_probabilities(const Tensor& logits, const Tensor& tokens, int64_t alternatives) const;

 private:
  const Context& context_;
  Array scratch_;
  Array adjusted_;
  Array adjustments_;  // It grows with the need.
  Array logprobs_;
};

// Reads the host's copy of one row of log_probabilities, which may have more alternatives.
Logprobs logprobs_from(const TokenLogprob* row, int64_t alternatives);

}  // namespace trine
