// The weights that a ModelSpec names, on their device.
#pragma once

#include <optional>
#include <vector>

#include "models/spec.h"
#include "ops/linear_weight.h"
#include "ops/screen.h"
#include "ops/stacked_weight.h"
#include "trine/model.h"

namespace trine {

struct Norm {
  Array weight;
  float epsilon = 0;
};

struct Projection {
  std::optional<Norm> norm;
  LinearWeight weight;
};

struct Experts {
  Norm norm;
  LinearWeight router;
  StackedWeight gate_up, down;
};

struct Layer {
  Projection qkv, attention_out, gate_up, down;
  std::optional<Norm> q_norm, k_norm;
  std::optional<Experts> experts;  // These replace gate_up and down, which are then empty.
};

struct Weights {
  LinearWeight embedding;
  std::vector<Layer> layers;
  Projection head;
  std::optional<Screen> screen;  // It borrows the head.
  Array rope_frequencies;
  WeightSize size;
  std::string warnings;  // As in ModelInfo.
};

inline DType cache_dtype(const ModelOptions& options) {
  return options.dtype.value_or(DType::kBF16);
}

// `dtype` is the type of the activations. The pages of the file leave the resident set as soon as
// their weights are packed or uploaded.
Weights load_weights(const Context& context, const ModelSpec& spec, TensorSource& source,
                     DType dtype, const ModelOptions& options);

}  // namespace trine
