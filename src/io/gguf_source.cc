// Gives the tensors of a GGUF model their names in transformers.
#include "io/gguf_source.h"

#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/floats.h"
#include "io/file_limits.h"
#include "io/gguf_config.h"

namespace trine {
namespace {

// The start of a name in GGUF, and then in transformers.
using Prefixes = std::array<std::string_view, 2>;
enum Naming : uint8_t { kGguf, kTransformers };

constexpr Prefixes kLayers{"blk.", "model.layers."};
constexpr Prefixes kOutsideLayers[] = {{"token_embd.", "model.embed_tokens."},
                                       {"output_norm.", "model.norm."},
                                       {"output.", "lm_head."},
                                       {"rope_freqs.weight", kRopeDivisors}};
constexpr Prefixes kInsideLayers[] = {{"attn_norm.", "input_layernorm."},
                                      {"attn_q.", "self_attn.q_proj."},
                                      {"attn_k.", "self_attn.k_proj."},
                                      {"attn_v.", "self_attn.v_proj."},
                                      {"attn_q_norm.", "self_attn.q_norm."},
                                      {"attn_k_norm.", "self_attn.k_norm."},
                                      {"attn_sub_norm.", "self_attn.attn_sub_norm."},
                                      {"attn_output.", "self_attn.o_proj."},
                                      {"ffn_norm.", "post_attention_layernorm."},
                                      {"ffn_gate.", "mlp.gate_proj."},
                                      {"ffn_up.", "mlp.up_proj."},
                                      {"ffn_sub_norm.", "mlp.ffn_sub_norm."},
                                      {"ffn_down.", "mlp.down_proj."},
                                      {"ffn_gate_inp.", "mlp.gate."},
                                      {"ffn_gate_exps.", "mlp.experts.gate_proj."},
                                      {"ffn_up_exps.", "mlp.experts.up_proj."},
                                      {"ffn_down_exps.", "mlp.experts.down_proj."}};

// GGUF stacks a layer's experts in one tensor. transformers has a tensor for each, with its number
// at this position in the name.
std::optional<size_t> expert_position(std::string_view name) {
  constexpr std::string_view kExperts = ".mlp.experts.";
  const size_t found = name.find(kExperts);
  if (found == std::string_view::npos) return std::nullopt;
  return found + kExperts.size();
}

// The name in the other naming, if it has one there.
std::optional<std::string> translate(std::string_view name, Naming from) {
  const Naming to = from == kGguf ? kTransformers : kGguf;
  std::string layer;
  std::span<const Prefixes> table = kOutsideLayers;
  if (name.starts_with(kLayers[from])) {
    name.remove_prefix(kLayers[from].size());
    const std::string_view number = name.substr(0, name.find('.') + 1);
    name.remove_prefix(number.size());
    layer = concat(kLayers[to], number);
    table = kInsideLayers;
  }
  for (const Prefixes& prefixes : table) {
    if (!name.starts_with(prefixes[from])) continue;
    return concat(layer, prefixes[to], name.substr(prefixes[from].size()));
  }
  return std::nullopt;
}

GgufTensor matrix_of(const GgufTensor& stack, int64_t expert) {
  const Tensor& all = stack.array.view;
  const int64_t bytes = all.elements() / stack.shape[0];
  const Tensor own = stack.blocks == nullptr ? all.select(0, expert)
                                             : all.slice(0, expert * bytes, (expert + 1) * bytes);
  return {{stack.shape[1], stack.shape[2]}, stack.blocks, {own, stack.array.owner}};
}

class GgufSource final : public TensorSource {
 public:
  explicit GgufSource(const std::filesystem::path& first)
      : file_(first),
        architecture_(gguf_architecture(file_)),
        tensors_(read_gguf_tensors(file_)),
        config_(gguf_config(file_, tensors_)) {}

  std::string name() const override { return file_.name(); }
  std::string config_name() const override { return "its metadata"; }
  std::string stored_name(const std::string& tensor) const override {
    std::string name = tensor;
    if (const auto at = expert_position(name)) name.erase(*at, name.find('.', *at) + 1 - *at);
    return translate(name, kTransformers).value_or(tensor);
  }
  JsonObject config() const override { return config_; }
  std::optional<JsonObject> generation_config() const override { return std::nullopt; }

  std::map<std::string, StoredTensor> map_tensors() override {
    std::map<std::string, StoredTensor> stored;
    for (const auto& [name, tensor] : tensors_.by_name) {
      if (is_factor(name)) continue;
      const std::optional<std::string> known = translate(name, kGguf);
      const std::optional<size_t> at = known ? expert_position(*known) : std::nullopt;
      if (!known || (at && !architecture_.has_experts)) {
        file_.fail("the tensor ", name, " has no place in a ", architecture_.name, " model");
      }
      if (!at) {
        stored[*known] = describe(name, tensor);
        continue;
      }
      check_stack(name, tensor, stored.size());
      for (int64_t expert = 0; expert < tensor.shape[0]; ++expert) {
        stored[std::string(*known).insert(*at, concat(expert, "."))] =
            describe(name, matrix_of(tensor, expert));
      }
    }
    // Reading the vocabulary and the factors has brought their pages in.
    for (const MappedFile& file : tensors_.files)
      file.release(std::as_bytes(std::span(file.bytes())));
    return stored;
  }

  void release(std::span<const std::byte> part) const override {
    for (const MappedFile& file : tensors_.files) file.release(part);
  }

 private:
  void check_stack(std::string_view name, const GgufTensor& stack, size_t earlier_tensors) const {
    const int64_t experts = config_.count("num_experts", INT64_MAX);
    if (stack.shape.size() != 3 || stack.shape[0] != experts) {
      file_.fail("the tensor ", name, " must hold a matrix for each of ", experts, " experts, got ",
                 stack.shape);
    }
    if (stack.blocks != nullptr && stack.blocks->blocks_cross_rows) {
      file_.fail("the tensor ", name, " has the type ", stack.blocks->name,
                 ", which is not supported for experts");
    }
    if (earlier_tensors + experts > kMaxTensors) {
      file_.fail("more tensors than the limit of ", kMaxTensors, ", counting each expert's");
    }
  }

  const GgufTensor* sibling(std::string_view name, std::string_view ending) const {
    const auto found = tensors_.by_name.find(concat(name.substr(0, name.rfind('.')), ending));
    return found == tensors_.by_name.end() ? nullptr : &found->second;
  }

  bool is_projection(std::string_view name) const {
    const GgufTensor* weight = sibling(name, ".weight");
    return name.starts_with(kLayers[kGguf]) && weight != nullptr && weight->shape.size() == 2 &&
           name.find(".ffn_gate_inp.") == std::string_view::npos;
  }

  bool is_factor(std::string_view name) const {
    return name.ends_with(".scale") && is_projection(name);
  }

  float read_factor(std::string_view weight) const {
    const GgufTensor* tensor = sibling(weight, ".scale");
    if (tensor == nullptr) return 1;
    const Tensor& view = tensor->array.view;
    if (tensor->blocks == nullptr && view.elements() == 1) {
      const float factor = visit_float(view.dtype(), [&]<class T>(T value) {
        std::memcpy(&value, view.data(), sizeof(T));
        return static_cast<float>(value);
      });
      if (std::isfinite(factor)) return factor;
    }
    file_.fail("the scale of ", weight, " must be one finite float");
  }

  StoredTensor describe(std::string_view name, const GgufTensor& tensor) const {
    StoredTensor stored{tensor.array, tensor.shape};
    if (const BlockType* type = tensor.blocks) {
      const auto read = [type, tensor](const std::string& what) {
        const auto* data = static_cast<const uint8_t*>(tensor.array.view.data());
        return type->read(what, {data, tensor.shape[0], tensor.shape[1]});
      };
      stored.codes = {type->name, type->least_bits, read};
    }
    if (!name.ends_with(".weight") || !is_projection(name)) return stored;
    stored.factor = read_factor(name);
    // The file does not say how the model was trained, but only BitNet's tools write I2_S.
    if (architecture_.has_int8_activations ||
        (tensor.blocks != nullptr && tensor.blocks->id == kI2sId)) {
      stored.activations = Activations::kInt8;
    }
    if (architecture_.pairs_rows &&
        (name.ends_with(".attn_q.weight") || name.ends_with(".attn_k.weight"))) {
      // transformers has the first row of every pair in the first half of a head.
      stored.stored_row = [dim = config_.count("head_dim", kMaxLayerWidth)](int64_t row) {
        const int64_t channel = row % dim;
        return row - channel + 2 * (channel % (dim / 2)) + channel / (dim / 2);
      };
    }
    return stored;
  }

  GgufFile file_;
  const GgufArchitecture& architecture_;
  GgufTensors tensors_;
  JsonObject config_;
};

}  // namespace

std::unique_ptr<TensorSource> open_gguf(const std::filesystem::path& first) {
  return std::make_unique<GgufSource>(first);
}

}  // namespace trine
