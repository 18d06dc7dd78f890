// A decoder's weights on its device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "models/checkpoint.h"
#include "models/config.h"
#include "runtime/array.h"
#include "trine/model.h"
#include "trine/ternary.h"

namespace trine {

struct Norm {
  Array weight;
  float epsilon = 0;
};

using Matrix = std::variant<Array, TernaryWeight>;

struct Linear {
  int64_t rows = 0;
  std::optional<Norm> norm;  // Applied to the input first.
  Matrix weight;
  std::optional<Array> bias;
  Activations activations = Activations::kInt8;  // For a ternary weight.
};

// Layers that read the same input and write neighbouring columns: q, k and v, or gate and up.
// Ternary ones are joined into one wherever that changes nothing.
using Projection = std::vector<Linear>;

struct Layer {
  Norm attention_norm;
  Projection qkv;
  std::optional<Norm> q_norm, k_norm;  // Of each head, before RoPE.
  std::optional<Norm> attention_sub_norm;
  Projection attention_out;
  Norm mlp_norm;
  Projection gate_up;
  std::optional<Norm> mlp_sub_norm;
  Projection down;
};

struct Weights {
  Matrix embedding;  // A tied head shares its memory.
  std::vector<Layer> layers;
  Norm final_norm;
  Projection head;
  Array rope_frequencies;

  int64_t parameters = 0;
  int64_t ternary_parameters = 0;
  size_t bytes = 0;
};

// On the CPU dense weights stay in the mapped file; on the GPU they are converted to `dtype`. The
// file's pages are released once they are tiled or uploaded. Weights that cannot fit are refused
// before any is read in full.
Weights load_weights(const Context& context, const Config& config, Checkpoint& checkpoint,
                     DType dtype, const Progress& progress);

}  // namespace trine
