#include "models/config.h"

#include <algorithm>
#include <string_view>

#include "io/file_limits.h"
#include "io/json.h"
#include "io/shards.h"
#include "models/rope.h"

namespace trine {
namespace {

enum class Family { kBitNet, kLlama, kQwen3 };

// With the values that transformers takes for keys that a file leaves out.
struct Architecture {
  const char* name;
  const char* model_type;
  const char* activation;
  double norm_epsilon;
  double rope_theta;
  int64_t max_positions;
  int64_t kv_heads;  // 0 for as many as there are heads.
  int64_t dim;       // 0 for hidden / heads.
  Family family;
};

constexpr Architecture kArchitectures[] = {
    {"BitNetForCausalLM", "bitnet", "relu2", 1e-5, 500000, 2048, 5, 0, Family::kBitNet},
    {"LlamaForCausalLM", "llama", "silu", 1e-6, 10000, 2048, 0, 0, Family::kLlama},
    {"Qwen3ForCausalLM", "qwen3", "silu", 1e-6, 10000, 32768, 32, 128, Family::kQwen3},
};

const Architecture& find_architecture(const JsonObject& file) {
  const std::vector<std::string> names = file.texts("architectures");
  const std::string name = names.empty() ? file.text("model_type") : names.front();
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (name == (names.empty() ? architecture.model_type : architecture.name)) return architecture;
    known += concat(known.empty() ? "" : ", ", architecture.name);
  }
  file.fail("the architecture ", name, " is not supported; trine runs ", known);
}

// The decoder has one kind of layer: full causal attention, and then one MLP.
void refuse_other_layers(const JsonObject& file, Family family, const Config& config) {
  if (!file.flag("is_causal", true)) file.fail("attention that is not causal is not supported");
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    if (file.non_negative(key) > 1) file.fail("mixtures of experts (", key, ") are not supported");
  }
  for (const std::string& type : file.texts("layer_types")) {
    if (type != "full_attention") {
      file.fail("the layer type ", type, " is not supported; trine runs full_attention");
    }
  }
  if (file.has("layer_types")) return;
  if (family == Family::kQwen3) {
    const double first_windowed = file.non_negative("max_window_layers", 28);
    if (file.flag("use_sliding_window", false) && !file.is_null("sliding_window") &&
        first_windowed < static_cast<double>(config.layers)) {
      file.fail("sliding-window layers (use_sliding_window) are not supported");
    }
  } else if (const double window = file.non_negative("sliding_window");
             window > 0 && window < static_cast<double>(config.max_positions)) {
    file.fail("sliding-window layers (sliding_window) are not supported");
  }
}

Quantization read_quantization(const JsonObject& file) {
  if (const std::string method = file.text("quant_method"); method != "bitnet") {
    file.fail("the quantisation method ", method, " is not supported; trine runs bitnet");
  }
  Quantization quantization;
  if (const std::string layer = file.text("linear_class", "bitlinear"); layer == "autobitlinear") {
    const std::string mode = file.text("quantization_mode", "offline");
    if (mode != "offline" && mode != "online") {
      file.fail("quantization_mode must be offline or online, got ", mode);
    }
    quantization.storage = mode == "online" ? Quantization::Storage::kMasterWeights
                                            : Quantization::Storage::kMultiplyingScale;
  } else if (layer != "bitlinear") {
    file.fail("linear_class must be bitlinear or autobitlinear, got ", layer);
  }
  if (file.flag("use_rms_norm", false)) {
    quantization.norm_epsilon = static_cast<float>(file.positive("rms_norm_eps", 1e-6));
  }
  quantization.float_modules = file.has("modules_to_not_convert")
                                   ? file.texts("modules_to_not_convert")
                                   : std::vector<std::string>{"lm_head"};
  for (const std::string& pattern : quantization.float_modules) {
    for (size_t i = 0; i < pattern.size(); ++i) {
      if (std::string_view("\\^$|?+()[]{}").find(pattern[i]) != std::string_view::npos ||
          (pattern[i] == '*' && (i == 0 || pattern[i - 1] != '.'))) {
        file.fail("modules_to_not_convert may hold names and the wildcard .* only, got ", pattern);
      }
    }
  }
  return quantization;
}

// Whether the pattern matches the start of the name, up to a dot or the end.
bool matches_leading_modules(std::string_view pattern, std::string_view name) {
  const size_t wildcard = pattern.find(".*");
  const std::string_view head = pattern.substr(0, wildcard);
  if (!name.starts_with(head)) return false;
  name.remove_prefix(head.size());
  if (wildcard == std::string_view::npos) {
    return name.empty() || name[0] == '.' || head.ends_with('.');
  }
  // The middle pieces take their first places; only the last needs to try each one.
  pattern.remove_prefix(wildcard + 2);
  for (size_t next = pattern.find(".*"); next != std::string_view::npos;
       next = pattern.find(".*")) {
    const size_t found = name.find(pattern.substr(0, next));
    if (found == std::string_view::npos) return false;
    name.remove_prefix(found + next);
    pattern.remove_prefix(next + 2);
  }
  for (size_t skipped = 0; skipped <= name.size(); ++skipped) {
    if (matches_leading_modules(pattern, name.substr(skipped))) return true;
  }
  return false;
}

void read_sizes(const JsonObject& file, const Architecture& architecture, Config& config) {
  config.vocab = file.count("vocab_size", kMaxVocab);
  config.hidden = file.count("hidden_size", kMaxLayerWidth);
  config.intermediate = file.count("intermediate_size", kMaxLayerWidth);
  config.layers = file.count("num_hidden_layers", kMaxLayers);
  config.heads = file.count("num_attention_heads", kMaxQueryHeads);
  const bool ungrouped = architecture.kv_heads == 0 || file.is_null("num_key_value_heads");
  config.kv_heads = file.count("num_key_value_heads", config.heads,
                               ungrouped ? config.heads : architecture.kv_heads);
  config.dim = file.count("head_dim", kMaxHeadDim,
                          architecture.dim != 0 ? architecture.dim : config.hidden / config.heads);
  config.max_positions =
      file.count("max_position_embeddings", kMaxPositions, architecture.max_positions);
  if (config.heads % config.kv_heads != 0) {
    file.fail("num_attention_heads must be a multiple of num_key_value_heads, got ", config.heads,
              " and ", config.kv_heads);
  }
  if (config.dim == 0 || config.dim % 2 != 0 || config.dim > kMaxHeadDim) {
    file.fail("the size of a head must be even and from 2 to ", kMaxHeadDim, ", got ", config.dim);
  }
}

}  // namespace

bool Quantization::converts(const std::string& module) const {
  return std::ranges::none_of(float_modules, [&](const std::string& pattern) {
    return module.ends_with(pattern) || matches_leading_modules(pattern, module);
  });
}

Config read_config(const std::filesystem::path& folder) {
  const JsonObject file = JsonObject::read(folder / "config.json");
  const Architecture& architecture = find_architecture(file);
  // transformers would load this file in place of the usual ones.
  if (const std::string weights = file.text("transformers_weights", kWholeFile);
      weights != kWholeFile && weights != kIndexFile) {
    file.fail("transformers_weights must be ", kWholeFile, " or ", kIndexFile, ", got ", weights);
  }
  Config config;
  config.architecture = architecture.name;
  read_sizes(file, architecture, config);
  refuse_other_layers(file, architecture.family, config);
  config.norm_epsilon =
      static_cast<float>(file.positive("rms_norm_eps", architecture.norm_epsilon));
  const std::string activation = file.text("hidden_act", architecture.activation);
  if (activation != "silu" && activation != "swish" && activation != "relu2") {
    file.fail("the activation ", activation, " is not supported; trine runs silu and relu2");
  }
  config.gate = activation == "relu2" ? Gate::kRelu2 : Gate::kSilu;
  config.sub_norms = architecture.family == Family::kBitNet;
  config.head_norms = architecture.family == Family::kQwen3;
  config.attention_bias = file.flag("attention_bias", false);
  config.mlp_bias = architecture.family == Family::kLlama && file.flag("mlp_bias", false);
  config.tied_head = file.flag("tie_word_embeddings", false);
  read_rope(file, architecture.rope_theta, config);
  if (file.has("quantization_config")) {
    config.quantization = read_quantization(file.object("quantization_config"));
  }

  config.stop_tokens = file.integers("eos_token_id");
  if (const auto path = folder / "generation_config.json"; is_listed(path)) {
    for (const int64_t token : JsonObject::read(path).integers("eos_token_id")) {
      config.stop_tokens.push_back(token);
    }
  }
  return config;
}

}  // namespace trine
