// The MLP of a layer with a mixture of experts. The routing never leaves the device, so a step with
// such layers is replayed like any other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "models/weights.h"

namespace trine {

// It holds the buffers that all such layers share.
class Mixture {
 public:
  // For batches of up to so many tokens, whose activations have this type.
  Mixture(const Context& context, const ModelSpec& spec, const Weights& weights, DType dtype,
          int64_t tokens);

  size_t scratch_bytes() const { return scratch_bytes_; }
  // Adds the results of each token's experts to its row of `hidden`.
  void add(const Launcher& to, const ExpertsSpec& spec, Gate gate, const Experts& experts,
           const Tensor& hidden, Scratch scratch) const;

 private:
  Array normed_, logits_;
  Array shares_, rows_, row_tokens_, starts_;
  // These have a row for each token and choice. The first holds the inputs and later the results.
  Array wide_, gate_up_, gated_;
  size_t scratch_bytes_ = 0;
};

}  // namespace trine
