#include "io/gguf_config.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "core/expert_params.h"
#include "core/params.h"
#include "io/file_limits.h"

namespace trine {
namespace {

using nlohmann::json;

constexpr std::array<GgufArchitecture, 7> kArchitectures{{
    {.name = "llama", .model_type = "llama", .pairs_rows = true},
    {.name = "qwen2", .model_type = "qwen2"},
    {.name = "qwen3", .model_type = "qwen3"},
    {.name = "qwen3moe", .model_type = "qwen3_moe", .has_experts = true},
    {.name = "bitnet", .model_type = "bitnet", .has_int8_activations = true},
    {.name = "bitnet-b1.58",
     .model_type = "bitnet",
     .activation = "relu2",
     .has_int8_activations = true},
    {.name = "bitnet-25",
     .model_type = "bitnet",
     .activation = "relu2",
     .has_int8_activations = true},
}};

std::string model_key(const GgufFile& file, const char* key) {
  return concat(file.text("general.architecture"), ".", key);
}

int64_t read_vocab(const GgufFile& file, const GgufTensors& tensors) {
  const auto found = tensors.by_name.find("token_embd.weight");
  if (found == tensors.by_name.end()) file.fail("the tensor token_embd.weight is missing");
  const Dims& shape = found->second.shape;
  if (shape.size() != 2 || shape[0] > kMaxVocab) {
    file.fail("the tensor token_embd.weight must be a matrix of at most ", kMaxVocab, " rows, got ",
              shape);
  }
  return shape[0];
}

void add_sizes(const GgufFile& file, json& config) {
  const auto count = [&](const char* key, int64_t most, std::optional<int64_t> fallback = {}) {
    return file.integer(model_key(file, key), 1, most, fallback);
  };
  const int64_t hidden = count("embedding_length", kMaxLayerWidth);
  const int64_t heads = count("attention.head_count", kMaxQueryHeads);
  const int64_t dim = count("attention.key_length", kMaxHeadDim, hidden / heads);
  for (const char* key : {"attention.value_length", "rope.dimension_count"}) {
    if (const int64_t size = count(key, kMaxLayerWidth, dim); size != dim) {
      file.fail(model_key(file, key), " must be the size of a head, ", dim, ", got ", size);
    }
  }
  config["hidden_size"] = hidden;
  config["num_attention_heads"] = heads;
  config["head_dim"] = dim;
  config["num_key_value_heads"] = count("attention.head_count_kv", heads, heads);
  config["num_hidden_layers"] = count("block_count", kMaxLayers);
  config["intermediate_size"] = count("feed_forward_length", kMaxLayerWidth);
  config["max_position_embeddings"] = count("context_length", kMaxPositions);
}

// No key says that the chosen experts' weights add up to 1, which llama.cpp takes for granted.
void add_experts(const GgufFile& file, json& config) {
  const int64_t count = file.integer(model_key(file, "expert_count"), 1, kMaxRoutedExperts);
  const int64_t chosen = file.integer(model_key(file, "expert_used_count"), 1, count);
  config["num_experts"] = count;
  config["num_experts_per_tok"] = chosen;
  config["moe_intermediate_size"] =
      file.integer(model_key(file, "expert_feed_forward_length"), 1, kMaxLayerWidth,
                   config["intermediate_size"].get<int64_t>() / chosen);
  config["norm_topk_prob"] = true;
}

json read_rope(const GgufFile& file) {
  json rope;
  rope["rope_theta"] = file.positive(model_key(file, "rope.freq_base"), 10000);
  const std::string type_key = model_key(file, "rope.scaling.type");
  const std::string_view type = file.text(type_key, "linear");
  if (type == "none") return rope;
  if (type != "linear" && type != "yarn") {
    file.fail(type_key, " must be none, linear or yarn, got ", type);
  }
  rope["rope_type"] = type;
  // Old files have the second key, and no type.
  rope["factor"] = file.positive(model_key(file, "rope.scaling.factor"),
                                 file.positive(model_key(file, "rope.scale_linear"), 1));
  if (const std::string key = model_key(file, "rope.scaling.original_context_length");
      file.has(key)) {
    rope["original_max_position_embeddings"] = file.integer(key, 1, kMaxPositions);
  }
  for (const auto& [key, name] : {std::pair{"rope.scaling.yarn_beta_fast", "beta_fast"},
                                  std::pair{"rope.scaling.yarn_beta_slow", "beta_slow"}}) {
    if (file.has(model_key(file, key))) rope[name] = file.positive(model_key(file, key));
  }
  return rope;
}

// Mistral calls itself llama, and has a window in every layer. Other files do not say which of
// their layers have one.
void add_window(const GgufFile& file, json& config) {
  const std::string key = model_key(file, "attention.sliding_window");
  const int64_t keys = file.integer(key, 0, INT64_MAX, 0);
  if (keys == 0 || keys >= config["max_position_embeddings"].get<int64_t>()) return;
  if (gguf_architecture(file).name != "llama" || file.has(key + "_pattern")) {
    file.fail("a sliding window in only some layers (", key, ") is not supported");
  }
  config["model_type"] = "mistral";
  config["sliding_window"] = keys;
}

// GGUF has no list of them, and often names only the token that ends a document. The tokens that
// end a turn are known by their text.
std::set<int64_t> read_stop_tokens(const GgufFile& file) {
  std::set<int64_t> ids;
  for (const char* role : {"eos", "eot", "eom"}) {
    const std::string key = concat("tokenizer.ggml.", role, "_token_id");
    if (file.has(key)) ids.insert(file.integer(key, INT64_MIN, INT64_MAX));
  }
  const auto tokens = file.keys().find("tokenizer.ggml.tokens");
  if (tokens == file.keys().end()) return ids;
  std::set<std::string_view> unseen{"<|eot_id|>",    "<|eom_id|>",      "<|im_end|>",   "<|end|>",
                                    "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>"};
  int64_t id = 0;
  tokens->second.for_each([&](const GgufItem& item) {
    const auto* text = std::get_if<std::string_view>(&item);
    if (text != nullptr && unseen.erase(*text) > 0) ids.insert(id);
    ++id;
  });
  return ids;
}

}  // namespace

const GgufArchitecture& gguf_architecture(const GgufFile& file) {
  const std::string_view name = file.text("general.architecture");
  const auto* found = std::ranges::find(kArchitectures, name, &GgufArchitecture::name);
  if (found == kArchitectures.end()) {
    std::string known;
    for (const GgufArchitecture& other : kArchitectures) {
      known += concat(known.empty() ? "" : ", ", other.name);
    }
    file.fail("the architecture ", name, " is not supported; from GGUF, trine runs ", known);
  }
  if (const std::string key = model_key(file, "expert_count");
      !found->has_experts && file.integer(key, 0, INT64_MAX, 0) > 1) {
    file.fail("mixtures of experts (", key, ") are supported only in qwen3moe");
  }
  constexpr std::string_view kRotated = "prism.hadamard.";
  if (const auto next = file.keys().lower_bound(kRotated);
      next != file.keys().end() && next->first.starts_with(kRotated)) {
    file.fail("weights in a rotated basis (", next->first, ") are not supported");
  }
  return *found;
}

JsonObject gguf_config(const GgufFile& file, const GgufTensors& tensors) {
  const GgufArchitecture& architecture = gguf_architecture(file);
  const int64_t vocab = read_vocab(file, tensors);
  // bitnet.cpp's converter gives 1bitLLM's models, whose gate is SiLU, the architecture of 2B-4T.
  constexpr int64_t kVocabOfSiluBitnets = 32002;
  json config;
  config["model_type"] = architecture.model_type;
  config["hidden_act"] = vocab == kVocabOfSiluBitnets ? "silu" : architecture.activation;
  config["vocab_size"] = vocab;
  add_sizes(file, config);
  if (architecture.has_experts) add_experts(file, config);
  add_window(file, config);
  config["rms_norm_eps"] = file.positive(model_key(file, "attention.layer_norm_rms_epsilon"));
  config["rope_parameters"] = read_rope(file);
  config["tie_word_embeddings"] = !tensors.by_name.contains("output.weight");
  config["attention_bias"] = tensors.by_name.contains("blk.0.attn_q.bias");
  config["mlp_bias"] = tensors.by_name.contains("blk.0.ffn_up.bias");
  config["eos_token_id"] = read_stop_tokens(file);
  return JsonObject::parse(config.dump(), file.name());
}

}  // namespace trine
