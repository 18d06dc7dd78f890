// Loading takes two passes. The first checks each tensor and adds up the memory that the weights
// need, without reading them, so that a model that is broken or too large is refused quickly. The
// second places the weights on the device.
//
// Floats that turn out to be ternary are the exception. Finding that out has read them in full, so
// they are packed at once, while their pages are still in memory.
#include "models/weights.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <new>
#include <ranges>
#include <string>
#include <utility>
#include <variant>

#include "core/fail.h"
#include "core/floats.h"
#include "io/checkpoint.h"
#include "models/bitnet_layer.h"
#include "models/layer_reader.h"

namespace trine {
namespace {

using Search = LayerReader::Search;

std::string describe_bytes(size_t bytes) {
  return concat(bytes, " bytes (", std::fixed, std::setprecision(1),
                static_cast<double>(bytes) / 1e9, " GB)");
}

bool is_ternary_floats(const HostLinear& layer) {
  const auto* codes = std::get_if<CodeMatrix>(&layer.matrix);
  return codes != nullptr && codes->bits == 2 && is_float(layer.stored.view.dtype());
}

// The bits of a code, or 0 for floats.
int bits_of(const PlannedLayer& planned) {
  const auto* codes = std::get_if<CodeMatrix>(&planned.layer.matrix);
  return codes != nullptr ? codes->bits : 0;
}

class Loader {
 public:
  Loader(const Context& context, const ModelSpec& spec, TensorSource& source, DType dtype,
         const ModelOptions& options)
      : spec_(spec),
        checkpoint_(source),
        placement_{context, dtype, [this](auto bytes) { checkpoint_.release(bytes); }},
        options_(options),
        available_(free_bytes(context)),
        reader_(checkpoint_, options.quantize, available_) {}

  Weights load() {
    report(0);
    // Old checkpoints saved this table, which follows from the config.
    checkpoint_.skip(".rotary_emb.inv_freq");
    // A matrix is in memory twice while it is packed, so the two largest come first.
    read_embedding();
    const bool shares_table = read_head();
    weights_.layers.resize(spec_.layers.size());
    for (size_t index = 0; index < spec_.layers.size(); ++index) {
      read_layer(spec_.layers[index], weights_.layers[index]);
    }
    weights_.rope_frequencies = upload_floats(placement_.context, read_rope_frequencies());
    checkpoint_.expect_all_used();

    for (Unplaced& weight : unplaced_) place(std::move(weight));
    if (shares_table) weights_.head.weight = weights_.embedding;
    if (options_.screen_head) add_screen();
    weights_.warnings = reader_.warnings();
    report(checkpoint_.total_bytes());
    return std::move(weights_);
  }

  std::string describe_shortage() const {
    return concat("its weights need at least ", describe_bytes(needed_), " and ",
                  placement_.context.device(), " has ", describe_bytes(available_), " free");
  }

 private:
  struct Unplaced {
    std::variant<LinearWeight*, StackedWeight*> destination;
    std::vector<PlannedLayer> layers;
    int64_t experts = 1;  // Among which a stack's layers are divided, in order.
  };

  void report(size_t done) const {
    if (options_.progress) options_.progress(done, checkpoint_.total_bytes());
  }

  void add(Unplaced weight) {
    bool was_read = false;
    for (const PlannedLayer& planned : weight.layers) {
      needed_ += WeightFormat::least_bytes(placement_, planned.layer);
      was_read |= is_ternary_floats(planned.layer);
    }
    if (!was_read) return unplaced_.push_back(std::move(weight));
    expect_room_for_trits();
    place(std::move(weight));
  }

  void expect_room() const {
    if (needed_ > available_) fail<Error::Kind::kMemory>("");
  }

  // No format takes less than 2 bits a weight, so the config alone can show that packing is in
  // vain.
  void expect_room_for_trits() {
    size_t least = 0;
    for (const LayerSpec& layer : spec_.layers) {
      const int64_t experts = layer.experts.value_or(ExpertsSpec()).count;
      const auto count = [&](const ProjectionSpec& projection, int64_t copies) {
        for (const LinearSpec& linear : projection.layers)
          least += copies * linear.rows * projection.columns / 4;
      };
      for (const auto* projection : {&layer.qkv, &layer.attention_out}) count(*projection, 1);
      for (const auto* projection : {&layer.gate_up, &layer.down}) count(*projection, experts);
    }
    if (least > available_) needed_ = std::max(needed_, least);
    expect_room();
  }

  void place(Unplaced weight) {
    expect_room();
    std::vector<HostLinear> layers;
    for (auto& [layer, finish] : weight.layers) {
      finish(layer);
      placed_bytes_ += layer.stored.bytes().size();
      layers.push_back(std::move(layer));
    }
    if (StackedWeight** stack = std::get_if<StackedWeight*>(&weight.destination)) {
      **stack = StackedWeight::place(placement_, std::move(layers), weight.experts);
      weights_.size += (*stack)->size();
    } else {
      join(std::move(layers), *std::get<LinearWeight*>(weight.destination));
    }
    // The last report is for the end of the load.
    report(std::min(placed_bytes_, checkpoint_.total_bytes() - 1));
  }

  void join(std::vector<HostLinear> layers, LinearWeight& destination) {
    // An untied head of floats is placed after the embedding.
    if (&destination == &weights_.embedding || &destination == &weights_.head.weight) {
      const auto* floats = std::get_if<Array>(&layers.front().matrix);
      if (floats != nullptr) head_source_ = *floats;
    }
    destination = LinearWeight::join(placement_, std::move(layers));
    weights_.size += destination.size();
  }

  // The screen is only an aid, so it takes a small part of what the weights and the cache that the
  // options ask for will leave.
  bool has_room_for_screen() const {
    const auto token_bytes = static_cast<double>(spec_.token_bytes(cache_dtype(options_)));
    const double cache = options_.cache_bytes
                             ? static_cast<double>(*options_.cache_bytes)
                             : static_cast<double>(options_.max_context.value_or(0)) * token_bytes;
    const double left =
        static_cast<double>(available_) - static_cast<double>(weights_.size.bytes) - cache;
    return static_cast<double>(spec_.vocab * spec_.hidden) / 2 < left / 8;
  }

  void add_screen() {
    const std::optional<Tensor> exact = weights_.head.weight.floats();
    if (!exact || !weights_.head.norm || !Screen::pays(*exact) || !has_room_for_screen()) return;
    // The CPU goes on reading the head where it lies.
    const Release release = exact->device().is_cuda() ? placement_.release : nullptr;
    weights_.screen.emplace(placement_.context, *exact, head_source_.view, release);
    weights_.size.bytes += weights_.screen->bytes();
    if (release) release(head_source_.bytes());
  }

  const Quantization* quantization_of(const LinearSpec& linear) const {
    const auto& quantization = spec_.quantization;
    return quantization && quantization->converts(linear.module) ? &*quantization : nullptr;
  }

  PlannedLayer read_linear(const LinearSpec& linear, const std::string& weight, int64_t columns) {
    if (const Quantization* quantization = quantization_of(linear)) {
      return {read_bitnet_layer(checkpoint_, *quantization, linear, weight, columns)};
    }
    PlannedLayer planned = reader_.plan(weight, {linear.rows, columns}, Search::kAnyTrits);
    if (linear.has_bias) {
      planned.layer.bias = checkpoint_.copy_floats(linear.module + ".bias", {linear.rows});
    }
    return planned;
  }

  std::optional<Norm> read_norm(const std::optional<NormSpec>& norm, int64_t width) {
    if (!norm) return std::nullopt;
    const std::vector<float> values = checkpoint_.copy_floats(norm->module + ".weight", {width});
    weights_.size += {.parameters = width, .bytes = values.size() * sizeof(float)};
    return Norm{upload_floats(placement_.context, values), norm->epsilon};
  }

  void read_projection(const ProjectionSpec& spec, Projection& projection) {
    projection.norm = read_norm(spec.norm, spec.columns);
    std::vector<PlannedLayer> layers;
    layers.reserve(spec.layers.size());
    for (const LinearSpec& linear : spec.layers) {
      layers.push_back(read_linear(linear, linear.module + ".weight", spec.columns));
    }
    add({&projection.weight, std::move(layers)});
  }

  // A stack has one format, so its floats become ternary only if they all do. Codes of several
  // widths all take the widest.
  void read_stack(const ExpertsSpec& experts, const ProjectionSpec& spec, StackedWeight& stack) {
    std::vector<PlannedLayer> layers;
    for (const Search search : {Search::kPlainTrits, Search::kNone}) {
      layers.clear();
      for (int64_t expert = 0; expert < experts.count; ++expert) {
        for (const LinearSpec& linear : spec.layers) {
          layers.push_back(
              reader_.plan(concat(experts.prefix, expert, ".", linear.module, ".weight"),
                           {linear.rows, spec.columns}, search));
        }
      }
      const auto [least, most] = std::ranges::minmax(layers | std::views::transform(bits_of));
      if (least == most || (least > 0 && search == Search::kNone)) {
        return add({&stack, std::move(layers), experts.count});
      }
    }
    fail("the experts ", experts.prefix, "* must be all floats or all quantised");
  }

  void read_experts(const LayerSpec& layer, const ExpertsSpec& spec, Experts& experts) {
    experts.norm = read_norm(layer.gate_up.norm, spec_.hidden).value_or(Norm());
    // The router stays in floats, since a rounding there changes which experts a token takes.
    const Array router =
        checkpoint_.take_floats(spec.router + ".weight", {spec.count, spec_.hidden});
    add({&experts.router, {{HostLinear::dense(router)}}});
    read_stack(spec, layer.gate_up, experts.gate_up);
    read_stack(spec, layer.down, experts.down);
  }

  void read_layer(const LayerSpec& spec, Layer& layer) {
    read_projection(spec.qkv, layer.qkv);
    read_projection(spec.attention_out, layer.attention_out);
    if (spec.experts) {
      read_experts(spec, *spec.experts, layer.experts.emplace());
    } else {
      read_projection(spec.gate_up, layer.gate_up);
      read_projection(spec.down, layer.down);
    }
    layer.q_norm = read_norm(spec.q_norm, spec_.dim);
    layer.k_norm = read_norm(spec.k_norm, spec_.dim);
  }

  void read_embedding() {
    const Dims shape{spec_.vocab, spec_.hidden};
    add({&weights_.embedding,
         {reader_.plan(spec_.embedding + ".weight", shape, Search::kPlainTrits)}});
    expect_room();
  }

  // Returns whether the head is the embedding's table.
  bool read_head() {
    if (!spec_.tied_head) {
      read_projection(spec_.head, weights_.head);
      return false;
    }
    weights_.head.norm = read_norm(spec_.head.norm, spec_.hidden);
    const LinearSpec& linear = spec_.head.layers.front();
    const std::string table = spec_.embedding + ".weight";
    const std::string own = linear.module + ".weight";
    // Some tied checkpoints store the matrix twice, and transformers unties two that differ.
    const std::string& stored = checkpoint_.has(own) ? own : table;
    if (quantization_of(linear) == nullptr && checkpoint_.are_equal(stored, table)) return true;
    add({&weights_.head.weight, {read_linear(linear, stored, spec_.hidden)}});
    return false;
  }

  std::vector<float> read_rope_frequencies() {
    std::vector<float> frequencies = spec_.rope_frequencies;
    if (!checkpoint_.has(kRopeDivisors)) return frequencies;
    const std::vector<float> divisors = checkpoint_.copy_floats(kRopeDivisors, {spec_.dim / 2});
    for (size_t i = 0; i < divisors.size(); ++i) {
      frequencies[i] /= divisors[i];
      if (!std::isfinite(frequencies[i])) {
        fail(checkpoint_.label(kRopeDivisors), " holds ", divisors[i], ", which is no divisor");
      }
    }
    return frequencies;
  }

  const ModelSpec& spec_;
  Checkpoint checkpoint_;
  Placement placement_;
  const ModelOptions& options_;
  size_t available_;
  LayerReader reader_;
  size_t needed_ = 0;        // On the device, by the matrices that have been read so far.
  size_t placed_bytes_ = 0;  // Of the file.
  std::vector<Unplaced> unplaced_;
  Array head_source_;  // The head on the host, if it is floats.
  Weights weights_;
};

}  // namespace

Weights load_weights(const Context& context, const ModelSpec& spec, TensorSource& source,
                     DType dtype, const ModelOptions& options) {
  Loader loader(context, spec, source, dtype, options);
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
