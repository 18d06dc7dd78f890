#include "engine/weights.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>

#include "core/fail.h"
#include "core/floats.h"
#include "ops/trit_matrix.h"

namespace trine {
namespace {

using Storage = Quantization::Storage;

constexpr const char* kEmbedding = "model.embed_tokens.weight";

// One linear layer of the checkpoint.
struct Module {
  std::string name;
  int64_t rows = 0;
};

// A ternary layer on the host, before it is joined with its neighbours.
struct TernaryPart {
  TritMatrix matrix;
  std::vector<float> bias;
};

std::vector<float> to_floats(const Tensor& dense) {
  const Array converted = upload_as(Context(), dense, DType::kF32);
  const auto* values = static_cast<const float*>(converted.view.data());
  return {values, values + dense.elements()};
}

class Loader {
 public:
  Loader(const Context& context, const Config& config, Checkpoint& checkpoint, DType dtype)
      : context_(context), config_(config), checkpoint_(checkpoint), dtype_(dtype) {}

  Weights load(const std::function<void(size_t, size_t)>& progress) {
    const auto report = [&] {
      if (progress) progress(checkpoint_.used_bytes(), checkpoint_.total_bytes());
    };
    report();
    weights_.embedding = floats(kEmbedding, {config_.vocab, config_.hidden}, dtype_);
    for (int64_t index = 0; index < config_.layers; ++index) {
      weights_.layers.push_back(layer(concat("model.layers.", index, ".")));
      report();
    }
    weights_.final_norm = norm("model.norm", config_.hidden, config_.norm_epsilon);
    weights_.head = projection({{"lm_head", config_.vocab}}, config_.hidden, false);
    weights_.rope_frequencies = upload_floats(config_.rope_frequencies);
    checkpoint_.expect_all_used();
    report();
    return std::move(weights_);
  }

 private:
  Layer layer(const std::string& prefix) {
    const std::string attention = prefix + "self_attn.";
    const std::string mlp = prefix + "mlp.";
    const int64_t hidden = config_.hidden;
    const int64_t inner = config_.intermediate;
    const int64_t q_width = config_.heads * config_.dim;
    const int64_t kv_width = config_.kv_heads * config_.dim;
    Layer result;
    result.attention_norm = norm(prefix + "input_layernorm", hidden, config_.norm_epsilon);
    result.qkv = projection({{attention + "q_proj", q_width},
                             {attention + "k_proj", kv_width},
                             {attention + "v_proj", kv_width}},
                            hidden, config_.attention_bias);
    result.attention_out =
        projection({{attention + "o_proj", hidden}}, q_width, config_.attention_bias);
    result.mlp_norm = norm(prefix + "post_attention_layernorm", hidden, config_.norm_epsilon);
    result.gate_up = projection({{mlp + "gate_proj", inner}, {mlp + "up_proj", inner}}, hidden,
                                config_.mlp_bias);
    result.down = projection({{mlp + "down_proj", hidden}}, inner, config_.mlp_bias);
    if (config_.sub_norms) {
      result.attention_sub_norm = norm(attention + "attn_sub_norm", q_width, config_.norm_epsilon);
      result.mlp_sub_norm = norm(mlp + "ffn_sub_norm", inner, config_.norm_epsilon);
    }
    return result;
  }

  // `on_gpu` is the type that the tensor has there. A tensor that is asked for twice is shared.
  Array floats(const std::string& name, const Dims& shape, DType on_gpu) {
    if (const auto found = loaded_.find(name); found != loaded_.end()) return found->second;
    Array array = checkpoint_.take_floats(name, shape);
    if (context_.device().is_cuda()) array = upload_as(context_, array.view, on_gpu);
    weights_.parameters += array.view.elements();
    weights_.bytes += array.bytes().size();
    return loaded_[name] = array;
  }

  Array upload_floats(const std::vector<float>& values) {
    return upload_as(context_, Tensor(values.data(), DType::kF32, {std::ssize(values)}),
                     DType::kF32);
  }

  Norm norm(const std::string& module, int64_t width, float epsilon) {
    return {floats(module + ".weight", {width}, DType::kF32), epsilon};
  }

  std::string weight_name(const Module& module) const {
    const std::string name = module.name + ".weight";
    return module.name == "lm_head" && config_.tied_head && !checkpoint_.has(name) ? kEmbedding
                                                                                   : name;
  }

  Projection projection(const std::vector<Module>& modules, int64_t columns, bool biased) {
    const Quantization* quantization = config_.quantization ? &*config_.quantization : nullptr;
    const auto is_ternary = [&](const Module& module) {
      return quantization != nullptr && quantization->converts(module.name);
    };
    const bool join = std::ranges::all_of(modules, is_ternary) && !quantization->norm_epsilon;
    if (join) return {ternary(*quantization, modules, columns, biased)};
    Projection result;
    for (const Module& module : modules) {
      result.push_back(is_ternary(module) ? ternary(*quantization, {module}, columns, biased)
                                          : dense(module, columns, biased));
    }
    return result;
  }

  Linear dense(const Module& module, int64_t columns, bool biased) {
    Linear linear{module.rows, {}, floats(weight_name(module), {module.rows, columns}, dtype_), {}};
    if (biased) linear.bias = floats(module.name + ".bias", {module.rows}, DType::kF32);
    return linear;
  }

  Linear ternary(const Quantization& quantization, const std::vector<Module>& modules,
                 int64_t columns, bool biased) {
    std::vector<TritMatrix> matrices;
    std::vector<float> bias;
    for (const Module& module : modules) {
      TernaryPart part = ternary_part(quantization.storage, module, columns, biased);
      matrices.push_back(std::move(part.matrix));
      bias.insert(bias.end(), part.bias.begin(), part.bias.end());
    }
    const TernaryWeight weight = pack_weight(context_, stack_rows(std::move(matrices)));
    Linear linear{weight.shape()[0], {}, weight, {}};
    weights_.ternary_parameters += linear.rows * columns;
    weights_.parameters += linear.rows * columns + std::ssize(bias);
    weights_.bytes += weight.nbytes() + bias.size() * sizeof(float);
    if (biased) linear.bias = upload_floats(bias);
    if (quantization.norm_epsilon) {
      linear.norm = norm(modules.front().name + ".rms_norm", columns, *quantization.norm_epsilon);
    }
    return linear;
  }

  TritMatrix stored_trits(Storage storage, const Module& module, int64_t columns) {
    const std::string name = weight_name(module);
    const std::string label = checkpoint_.label(name);
    if (storage == Storage::kMasterWeights) {
      return trits_by_abs_mean(label, checkpoint_.take_floats(name, {module.rows, columns}).view);
    }
    const Tensor stored = checkpoint_.take(name).view;
    if (stored.dtype() == DType::kU8) {
      if (module.rows % 4 != 0)
        fail(label, " is packed, but its ", module.rows, " rows are not fours");
      checkpoint_.expect_shape(name, stored, {module.rows / 4, columns});
      return trits_of_packed(label, stored, PackedFormat::kHf);
    }
    if (storage == Storage::kDividingScale) {
      fail(label, " must be packed uint8 by config.json, got ", stored.dtype());
    }
    TritMatrix matrix =
        trits_of_dense(label, checkpoint_.take_floats(name, {module.rows, columns}).view);
    if (matrix.scales.groups() > 1) fail(label, " is not ternary: a row has several magnitudes");
    return matrix;
  }

  TernaryPart ternary_part(Storage storage, const Module& module, int64_t columns, bool biased) {
    TernaryPart part{stored_trits(storage, module, columns), {}};
    if (biased)
      part.bias = to_floats(checkpoint_.take_floats(module.name + ".bias", {module.rows}).view);
    if (storage == Storage::kMasterWeights) return part;

    const std::string name = module.name + ".weight_scale";
    const Dims shape = checkpoint_.take(name).view.rank() == 0 ? Dims() : Dims{1};
    const float stored = to_floats(checkpoint_.take_floats(name, shape).view).front();
    const float scale = storage == Storage::kDividingScale ? 1 / stored : stored;
    if (!std::isfinite(scale)) fail(checkpoint_.label(name), " is ", stored, ", which is no scale");
    for (float& value : part.matrix.scales.values) value *= scale;
    if (storage == Storage::kMultiplyingScale) {
      // This class scales after adding its bias.
      for (float& value : part.bias) value *= scale;
    }
    return part;
  }

  const Context& context_;
  const Config& config_;
  Checkpoint& checkpoint_;
  DType dtype_;
  Weights weights_;
  std::map<std::string, Array> loaded_;
};

}  // namespace

Weights load_weights(const Context& context, const Config& config, Checkpoint& checkpoint,
                     DType dtype, const std::function<void(size_t, size_t)>& progress) {
  return Loader(context, config, checkpoint, dtype).load(progress);
}

}  // namespace trine
