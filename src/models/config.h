// What config.json and generation_config.json say about a model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/params.h"

namespace trine {

// transformers' quantization_config for BitNet layers.
struct Quantization {
  enum class Storage {
    kDividingScale,     // bitlinear
    kMultiplyingScale,  // autobitlinear, offline
    kMasterWeights,     // autobitlinear, online
  };

  // Whether a linear layer, named as in "model.layers.0.mlp.up_proj", is ternary.
  bool converts(const std::string& module) const;

  Storage storage = Storage::kDividingScale;
  std::optional<float> norm_epsilon{};  // Set when each projection has a norm of its own.
  std::vector<std::string> float_modules{};
};

struct Config {
  std::string architecture;
  int64_t vocab = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t dim = 0;
  int64_t max_positions = 0;
  float norm_epsilon = 0;
  Gate gate = Gate::kSilu;
  bool sub_norms = false;   // BitNet's, before o_proj and down_proj.
  bool head_norms = false;  // Qwen3's, on each head of q and k.
  bool attention_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;
  std::vector<float> rope_frequencies;  // [dim / 2]
  float rope_magnitude = 1;             // Multiplies the cosines and sines.
  std::vector<int64_t> stop_tokens;
  std::optional<Quantization> quantization;
};

// Refuses, by name, whatever the decoder cannot run.
Config read_config(const std::filesystem::path& folder);

}  // namespace trine
