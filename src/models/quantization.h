// The quantization_config with which transformers describes BitNet layers.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.h"

namespace trine {

struct Quantization {
  enum class Storage {
    kDividingScale,     // bitlinear: packed trits, and a weight_scale that divides.
    kMultiplyingScale,  // autobitlinear, offline: trits, and a weight_scale that multiplies.
    kMasterWeights,     // autobitlinear, online: floats, which are rounded as they load.
  };

  static Quantization read(const JsonObject& file);

  // Whether a linear layer, named as in "model.layers.0.mlp.up_proj", is ternary.
  bool converts(const std::string& module) const;

  Storage storage = Storage::kDividingScale;
  std::optional<float> norm_epsilon{};  // Set when each ternary layer has a norm of its own.
  // The modules that stay float, as names in which * stands for any text.
  std::vector<std::string> float_modules{};
  // Set if regular expressions name further ones. It tells whether one of them matches exactly the
  // first `length` characters of a module's name.
  std::function<bool(std::string_view module, size_t length)> float_expressions{};
};

}  // namespace trine
