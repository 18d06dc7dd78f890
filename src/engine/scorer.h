// Turns logits into the log-probability of each token that came next, on the device.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/array.h"

namespace trine {

class Scorer {
 public:
  // `most_rows` bounds the logits that one call of take() brings.
  Scorer(const Context& context, std::span<const std::vector<int32_t>> sequences,
         int64_t most_rows);

  // The sequences without their last tokens, which predict nothing.
  const std::vector<std::span<const int32_t>>& inputs() const { return inputs_; }
  // Takes the logits of those tokens, in order, as a Prefill gives them. Only this uses the device.
  void take(int64_t first, const Tensor& logits);
  std::vector<std::vector<float>> results() const;

 private:
  void allocate(int64_t vocab);

  const Context& context_;
  int64_t most_rows_;
  std::vector<std::span<const int32_t>> inputs_;
  std::vector<int32_t> targets_;
  std::vector<float> host_scores_;
  Array scores_, places_, picked_, scratch_;
};

}  // namespace trine
