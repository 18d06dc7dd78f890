// Loading takes two passes. The first checks each tensor and adds up the memory that the weights
// need, without reading them, so that a model that is broken or too large is refused quickly. The
// second places the weights on the device.
//
// Floats that turn out to be ternary are the exception. Finding that out has read them in full, so
// they are packed at once, while their pages are still in memory.
#include "models/weights.h"

#include <iomanip>
#include <new>
#include <string>
#include <utility>

#include "core/fail.h"
#include "io/checkpoint.h"
#include "models/bitnet_layer.h"

namespace trine {
namespace {

std::string describe_bytes(size_t bytes) {
  return concat(bytes, " bytes (", std::fixed, std::setprecision(1),
                static_cast<double>(bytes) / 1e9, " GB)");
}

class Loader {
 public:
  Loader(const Context& context, const ModelSpec& spec, TensorSource& source, DType dtype,
         const Progress& progress)
      : spec_(spec),
        checkpoint_(source),
        placement_{context, dtype, [this](auto bytes) { checkpoint_.release(bytes); }},
        progress_(progress),
        available_(free_bytes(context)) {}

  Weights load() {
    report(0);
    // Old checkpoints saved this table, which follows from the config.
    checkpoint_.skip(".rotary_emb.inv_freq");
    read_embedding();
    weights_.layers.resize(spec_.layers.size());
    for (size_t index = 0; index < spec_.layers.size(); ++index) {
      read_layer(spec_.layers[index], weights_.layers[index]);
    }
    read_head();
    checkpoint_.expect_all_used();

    for (Unplaced& weight : unplaced_) place(std::move(weight));
    weights_.rope_frequencies = upload_floats(placement_.context, spec_.rope_frequencies);
    report(checkpoint_.total_bytes());
    return std::move(weights_);
  }

  std::string describe_shortage() const {
    return concat("its weights need at least ", describe_bytes(needed_), " and ",
                  placement_.context.device(), " has ", describe_bytes(available_), " free");
  }

 private:
  struct Unplaced {
    LinearWeight* destination;
    std::vector<HostLinear> layers{};
    size_t stored_bytes = 0;
    size_t device_bytes = 0;
  };

  void report(size_t done) const {
    if (progress_) progress_(done, checkpoint_.total_bytes());
  }

  void add(HostLinear layer, Unplaced& weight) {
    const size_t bytes = WeightFormat::least_bytes(placement_, layer);
    needed_ += bytes;
    weight.device_bytes += bytes;
    weight.stored_bytes += layer.stored.bytes().size();
    weight.layers.push_back(std::move(layer));
  }

  void place(Unplaced weight) {
    if (needed_ > available_) fail<Error::Kind::kMemory>("");
    *weight.destination = LinearWeight::join(placement_, std::move(weight.layers));
    weights_.size += weight.destination->size();
    placed_bytes_ += weight.stored_bytes;
    // The last report is for the end of the load.
    report(std::min(placed_bytes_, checkpoint_.total_bytes() - 1));
  }

  HostLinear read_floats(const std::string& weight, const Dims& shape, bool is_table) {
    const Array floats = checkpoint_.take_floats(weight, shape);
    // The search could take hours over a matrix that would not fit even at two bits a weight.
    const bool may_fit = static_cast<size_t>(floats.view.elements()) / 4 <= available_;
    return may_fit ? HostLinear::smallest(floats, is_table) : HostLinear::dense(floats);
  }

  const Quantization* quantization_of(const LinearSpec& linear) const {
    const auto& quantization = spec_.quantization;
    return quantization && quantization->converts(linear.module) ? &*quantization : nullptr;
  }

  HostLinear read_linear(const LinearSpec& linear, const std::string& weight, int64_t columns) {
    if (const Quantization* quantization = quantization_of(linear)) {
      return read_bitnet_layer(checkpoint_, *quantization, linear, weight, columns);
    }
    HostLinear layer = read_floats(weight, {linear.rows, columns}, /*is_table=*/false);
    if (linear.has_bias)
      layer.bias = checkpoint_.copy_floats(linear.module + ".bias", {linear.rows});
    return layer;
  }

  std::optional<Norm> read_norm(const std::optional<NormSpec>& norm, int64_t width) {
    if (!norm) return std::nullopt;
    const std::vector<float> values = checkpoint_.copy_floats(norm->module + ".weight", {width});
    weights_.size += {.parameters = width, .bytes = values.size() * sizeof(float)};
    return Norm{upload_floats(placement_.context, values), norm->epsilon};
  }

  void read_projection(const ProjectionSpec& spec, Projection& projection) {
    projection.norm = read_norm(spec.norm, spec.columns);
    Unplaced weight{&projection.weight};
    for (const LinearSpec& linear : spec.layers) {
      add(read_linear(linear, linear.module + ".weight", spec.columns), weight);
    }
    const bool was_read = weight.stored_bytes > 4 * weight.device_bytes;
    was_read ? place(std::move(weight)) : unplaced_.push_back(std::move(weight));
  }

  void read_layer(const LayerSpec& spec, Layer& layer) {
    read_projection(spec.qkv, layer.qkv);
    read_projection(spec.attention_out, layer.attention_out);
    read_projection(spec.gate_up, layer.gate_up);
    read_projection(spec.down, layer.down);
    layer.q_norm = read_norm(spec.q_norm, spec_.dim);
    layer.k_norm = read_norm(spec.k_norm, spec_.dim);
  }

  // It is placed at once, since the head may share it.
  void read_embedding() {
    Unplaced weight{&weights_.embedding};
    add(read_floats(spec_.embedding + ".weight", {spec_.vocab, spec_.hidden}, /*is_table=*/true),
        weight);
    place(std::move(weight));
  }

  void read_head() {
    if (!spec_.tied_head) return read_projection(spec_.head, weights_.head);
    weights_.head.norm = read_norm(spec_.head.norm, spec_.hidden);
    const LinearSpec& linear = spec_.head.layers.front();
    const std::string table = spec_.embedding + ".weight";
    const std::string own = linear.module + ".weight";
    // Some tied checkpoints store the matrix twice, and transformers unties two that differ.
    const std::string& stored = checkpoint_.has(own) ? own : table;
    if (quantization_of(linear) == nullptr && checkpoint_.are_equal(stored, table)) {
      weights_.head.weight = weights_.embedding;
    } else {
      add(read_linear(linear, stored, spec_.hidden),
          unplaced_.emplace_back(Unplaced{&weights_.head.weight}));
    }
  }

  const ModelSpec& spec_;
  Checkpoint checkpoint_;
  Placement placement_;
  const Progress& progress_;
  size_t available_;
  size_t needed_ = 0;        // On the device, by the matrices that have been read so far.
  size_t placed_bytes_ = 0;  // Of the file.
  std::vector<Unplaced> unplaced_;
  Weights weights_;
};

}  // namespace

Weights load_weights(const Context& context, const ModelSpec& spec, TensorSource& source,
                     DType dtype, const ModelOptions& options) {
  Loader loader(context, spec, source, dtype, options.progress);
  std::string cause;
  try {
    return loader.load();
  } catch (const std::bad_alloc&) {
    cause = "the host ran out of memory";
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kMemory) throw;
    cause = error.what();
  }
  fail<Error::Kind::kMemory>("Model.load: the model does not fit: ", loader.describe_shortage(),
                             cause.empty() ? "" : "; part of the way through: ", cause);
}

}  // namespace trine
