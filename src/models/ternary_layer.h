// A checkpoint's ternary linear layers on the host, before they are joined and tiled. They borrow
// the checkpoint's tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/checkpoint.h"
#include "models/config.h"
#include "quant/trit_matrix.h"

namespace trine {

// One linear layer of the checkpoint.
struct Module {
  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
  bool biased = false;
  std::string weight = name + ".weight";
};

struct TernaryLayer {
  Module module;
  TritMatrix matrix;
  Activations activations = Activations::kFloat;
  std::vector<float> bias{};
  // Present where scales change between columns at places that the matrix's groups cannot follow.
  // They multiply the input, and the largest is near 1.
  std::vector<float> input_scales{};
};

// A layer that quantization_config converts.
TernaryLayer read_bitnet_layer(Checkpoint& checkpoint, Quantization::Storage storage,
                               const Module& module);

// A float layer, if it is exactly ternary.
std::optional<TernaryLayer> find_ternary_layer(Checkpoint& checkpoint, const Module& module);

}  // namespace trine
