#include "models/weights.h"

#include <iomanip>
#include <new>
#include <string>
#include <utility>

#include "core/fail.h"
#include "models/footprint.h"
#include "models/ternary_layer.h"
#include "quant/ternary_floats.h"

namespace trine {
namespace {

class Loader {
 public:
  Loader(const Context& context, const Config& config, Checkpoint& checkpoint, DType dtype)
      : context_(context), config_(config), checkpoint_(checkpoint), dtype_(dtype) {}

  Weights load(const Progress& progress) {
    const auto report = [&] {
      if (progress) progress(checkpoint_.used_bytes(), checkpoint_.total_bytes());
    };
    report();
    weights_.embedding = embedding();
    for (int64_t index = 0; index < config_.layers; ++index) {
      weights_.layers.push_back(layer(concat("model.layers.", index, ".")));
      report();
    }
    weights_.final_norm = norm("model.norm", config_.hidden, config_.norm_epsilon);
    weights_.head = head();
    weights_.rope_frequencies = upload_floats(config_.rope_frequencies);
    checkpoint_.expect_all_used();
    report();
    return std::move(weights_);
  }

 private:
  Matrix embedding() {
    const Dims shape{config_.vocab, config_.hidden};
    const auto trits = find_trits(checkpoint_.take_floats(kEmbeddingTensor, shape).view);
    if (!trits) return floats(kEmbeddingTensor, shape, dtype_);
    TernaryWeight weight = pack(*trits);
    checkpoint_.release(kEmbeddingTensor);
    return weight;
  }

  Projection head() {
    Module module{"lm_head", config_.vocab, config_.hidden};
    if (config_.tied_head && !checkpoint_.has(kHeadTensor)) module.weight = kEmbeddingTensor;
    // Some tied checkpoints store the matrix twice. transformers unties two that differ.
    if (config_.tied_head && !is_converted(module) &&
        checkpoint_.are_equal(module.weight, kEmbeddingTensor)) {
      return {Linear{module.rows, {}, weights_.embedding, {}, Activations::kFloat}};
    }
    return projection({module});
  }

  Layer layer(const std::string& prefix) {
    const std::string attention = prefix + "self_attn.";
    const std::string mlp = prefix + "mlp.";
    const int64_t hidden = config_.hidden;
    const int64_t inner = config_.intermediate;
    const int64_t q_width = config_.heads * config_.dim;
    const int64_t kv_width = config_.kv_heads * config_.dim;
    const float epsilon = config_.norm_epsilon;
    Layer result;
    result.attention_norm = norm(prefix + "input_layernorm", hidden, epsilon);
    result.qkv = projection({{attention + "q_proj", q_width, hidden, config_.attention_bias},
                             {attention + "k_proj", kv_width, hidden, config_.attention_bias},
                             {attention + "v_proj", kv_width, hidden, config_.attention_bias}});
    result.attention_out =
        projection({{attention + "o_proj", hidden, q_width, config_.attention_bias}});
    result.mlp_norm = norm(prefix + "post_attention_layernorm", hidden, epsilon);
    result.gate_up = projection({{mlp + "gate_proj", inner, hidden, config_.mlp_bias},
                                 {mlp + "up_proj", inner, hidden, config_.mlp_bias}});
    result.down = projection({{mlp + "down_proj", hidden, inner, config_.mlp_bias}});
    if (config_.head_norms) {
      result.q_norm = norm(attention + "q_norm", config_.dim, epsilon);
      result.k_norm = norm(attention + "k_norm", config_.dim, epsilon);
    }
    if (config_.sub_norms) {
      result.attention_sub_norm = norm(attention + "attn_sub_norm", q_width, epsilon);
      result.mlp_sub_norm = norm(mlp + "ffn_sub_norm", inner, epsilon);
    }
    return result;
  }

  // `on_gpu` is the type that the tensor has there.
  Array floats(const std::string& name, const Dims& shape, DType on_gpu) {
    Array array = checkpoint_.take_floats(name, shape);
    if (context_.device().is_cuda()) {
      array = upload_as(context_, array.view, on_gpu,
                        [&](std::span<const std::byte> read) { checkpoint_.release(read); });
    }
    weights_.parameters += array.view.elements();
    weights_.bytes += array.bytes().size();
    return array;
  }

  Array upload_floats(const std::vector<float>& values) {
    return upload_as(context_, Tensor(values.data(), DType::kF32, {std::ssize(values)}),
                     DType::kF32);
  }

  TernaryWeight pack(const TritMatrix& matrix) {
    TernaryWeight weight = pack_weight(context_, matrix);
    weights_.ternary_parameters += matrix.rows * matrix.columns;
    weights_.parameters += matrix.rows * matrix.columns;
    weights_.bytes += weight.nbytes();
    return weight;
  }

  Norm norm(const std::string& module, int64_t width, float epsilon) {
    return {floats(module + ".weight", {width}, DType::kF32), epsilon};
  }

  // A norm that only multiplies. Any mean square below 2^55 vanishes beside this epsilon, so it
  // divides by a constant power of two, which its weights undo.
  Norm scaling(std::vector<float> scales) {
    constexpr float kDivisor = 0x1p40F;
    for (float& scale : scales) scale *= kDivisor;
    weights_.bytes += scales.size() * sizeof(float);
    return {upload_floats(scales), kDivisor * kDivisor};
  }

  bool is_converted(const Module& module) const {
    return config_.quantization && config_.quantization->converts(module.name);
  }

  // The epsilon of a layer's own norm, if it has one.
  std::optional<float> own_norm(const TernaryLayer& layer) const {
    if (!config_.quantization || layer.activations == Activations::kFloat) return std::nullopt;
    return config_.quantization->norm_epsilon;
  }

  std::optional<TernaryLayer> as_ternary(const Module& module) {
    if (config_.quantization && is_converted(module)) {
      return read_bitnet_layer(checkpoint_, config_.quantization->storage, module);
    }
    return find_ternary_layer(checkpoint_, module);
  }

  Projection projection(const std::vector<Module>& modules) {
    Projection result;
    std::vector<TernaryLayer> run;  // Neighbours that treat their input alike.
    const auto end_run = [&] {
      if (!run.empty()) result.push_back(join(std::exchange(run, {})));
    };
    for (const Module& module : modules) {
      std::optional<TernaryLayer> next = as_ternary(module);
      if (!next) {
        end_run();
        result.push_back(dense(module));
        continue;
      }
      if (!run.empty() && (own_norm(*next) || next->activations != run.back().activations ||
                           next->input_scales != run.back().input_scales)) {
        end_run();
      }
      run.push_back(std::move(*next));
    }
    end_run();
    return result;
  }

  Linear dense(const Module& module) {
    Linear linear{
        module.rows, {}, floats(module.weight, {module.rows, module.columns}, dtype_), {}};
    if (module.biased) linear.bias = floats(module.name + ".bias", {module.rows}, DType::kF32);
    return linear;
  }

  Linear join(std::vector<TernaryLayer> layers) {
    std::vector<TritMatrix> matrices;
    std::vector<float> bias;
    for (TernaryLayer& layer : layers) {
      matrices.push_back(std::move(layer.matrix));
      bias.insert(bias.end(), layer.bias.begin(), layer.bias.end());
    }
    const TernaryWeight weight = pack(stack_rows(std::move(matrices)));
    for (const TernaryLayer& layer : layers) checkpoint_.release(layer.module.weight);

    const TernaryLayer& first = layers.front();
    Linear linear{weight.shape()[0], {}, weight, {}, first.activations};
    weights_.parameters += std::ssize(bias);
    weights_.bytes += bias.size() * sizeof(float);
    if (!bias.empty()) linear.bias = upload_floats(bias);
    if (const std::optional<float> epsilon = own_norm(first)) {
      linear.norm = norm(first.module.name + ".rms_norm", first.module.columns, *epsilon);
    } else if (!first.input_scales.empty()) {
      linear.norm = scaling(first.input_scales);
    }
    return linear;
  }

  const Context& context_;
  const Config& config_;
  Checkpoint& checkpoint_;
  DType dtype_;
  Weights weights_;
};

std::string describe_bytes(size_t bytes) {
  return concat(bytes, " bytes (", std::fixed, std::setprecision(1),
                static_cast<double>(bytes) / 1e9, " GB)");
}

}  // namespace

Weights load_weights(const Context& context, const Config& config, Checkpoint& checkpoint,
                     DType dtype, const Progress& progress) {
  const size_t needed = least_weight_bytes(config, checkpoint, context.device(), dtype);
  const size_t available = free_bytes(context);
  const auto refuse = [&](const std::string& cause) {
    return Error(Error::Kind::kMemory,
                 concat("Model.load: the model does not fit: its weights need at least ",
                        describe_bytes(needed), " and ", context.device(), " has ",
                        describe_bytes(available), " free", cause));
  };
  if (needed > available) throw refuse("");
  try {
    return Loader(context, config, checkpoint, dtype).load(progress);
  } catch (const std::bad_alloc&) {
    throw refuse("; the host ran out of memory part of the way through");
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kMemory) throw;
    throw refuse(concat("; part of the way through: ", error.what()));
  }
}

}  // namespace trine
