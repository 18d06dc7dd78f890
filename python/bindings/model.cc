#include "trine/model.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "engine/config.h"

namespace trine::python {
namespace {

Model load(const std::filesystem::path& folder, std::optional<int> device,
           const std::optional<std::string>& dtype, std::optional<int64_t> max_context,
           std::optional<size_t> cache_bytes, const std::function<void(size_t, size_t)>& progress) {
  ModelOptions options{
      .max_context = max_context, .cache_bytes = cache_bytes, .progress = progress};
  if (device) options.device = device_at(*device);
  if (dtype) options.dtype = dtype_named(*dtype);
  const nb::gil_scoped_release unlocked;
  return Model::load(folder, options);
}

nb::dict info_of(const Model& model) {
  const ModelInfo& info = model.info();
  nb::dict facts;
  facts["architecture"] = info.architecture;
  facts["device"] = info.device;
  facts["dtype"] = concat(info.dtype);
  facts["cache_dtype"] = concat(info.cache_dtype);
  facts["vocab"] = info.vocab;
  facts["layers"] = info.layers;
  facts["parameters"] = info.parameters;
  facts["ternary_parameters"] = info.ternary_parameters;
  facts["max_context"] = info.max_context;
  facts["weight_bytes"] = info.weight_bytes;
  facts["cache_bytes"] = info.cache_bytes;
  return facts;
}

// `out` is a fresh f32 NumPy array.
void fill_logits(Model& model, const std::vector<int32_t>& tokens, nb::handle out) {
  const Tensor view = from_numpy(out, "Model.logits", "out");
  const nb::gil_scoped_release unlocked;
  model.logits(tokens, std::span(static_cast<float*>(view.data()), view.elements()));
}

RequestId add(Model& model, const std::vector<int32_t>& prompt, int64_t max_tokens,
              float temperature, int64_t top_k, float top_p, uint64_t seed, bool ignore_eos) {
  return model.add(prompt, {max_tokens, temperature, top_k, top_p, seed, ignore_eos});
}

nb::list step(Model& model) {
  std::vector<Event> events;
  {
    const nb::gil_scoped_release unlocked;
    events = model.step();
  }
  nb::list tuples;
  for (const Event& event : events) {
    std::optional<std::string> finish;
    if (event.finish) finish = *event.finish == FinishReason::kStop ? "stop" : "length";
    tuples.append(nb::make_tuple(event.request, event.token, finish));
  }
  return tuples;
}

}  // namespace

void bind_model(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def("info", info_of)
      .def("logits", fill_logits)
      .def("add", add)
      .def("step", step)
      .def("cancel", &Model::cancel);
  define(module, "load_model", load);
  module.def("check_config", [](const std::filesystem::path& folder) { read_config(folder); });
}

}  // namespace trine::python
