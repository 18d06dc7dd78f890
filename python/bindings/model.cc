#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "core/overloaded.h"
#include "engine/options.h"
#include "engine/session.h"

namespace trine::python {
namespace {

using Job = Session::Job;
using Sequences = std::vector<std::vector<int32_t>>;

std::unique_ptr<Session> load(const std::filesystem::path& folder, std::optional<int> device,
                              const std::optional<std::string>& dtype,
                              std::optional<int64_t> max_context, std::optional<size_t> cache_bytes,
                              Quantize quantize, std::optional<int64_t> max_batch, int threads,
                              bool screen_head, bool batch_invariant,
                              const std::vector<int64_t>& stop_tokens, nb::handle progress) {
  ModelOptions options{.max_context = max_context,
                       .cache_bytes = cache_bytes,
                       .threads = threads,
                       .quantize = quantize,
                       .max_batch = max_batch,
                       .screen_head = screen_head,
                       .batch_invariant = batch_invariant};
  if (device) options.device = device_at(*device);
  if (dtype) options.dtype = dtype_named(*dtype);
  const WithoutGil unlocked;
  options.progress = [&](size_t done, size_t total) {
    unlocked.with_gil([&] { progress(done, total); });
  };
  return std::make_unique<Session>(folder, options, stop_tokens);
}

nb::dict info_of(const Session& model) {
  const ModelInfo& info = model.info();
  nb::dict facts;
  facts["architecture"] = info.architecture;
  facts["device"] = info.device_description;
  facts["dtype"] = concat(info.dtype);
  facts["cache_dtype"] = concat(info.cache_dtype);
  facts["vocab"] = info.vocab;
  facts["layers"] = info.layers;
  facts["parameters"] = info.parameters;
  facts["ternary_parameters"] = info.ternary_parameters;
  facts["max_context"] = info.max_context;
  facts["cache_tokens"] = info.cache_tokens;
  facts["max_batch"] = info.max_batch;
  facts["step_tokens"] = info.step_tokens;
  facts["weight_bytes"] = info.weight_bytes;
  facts["cache_bytes"] = info.cache_bytes;
  return facts;
}

int64_t sequences_held(const Session& model, int64_t length) {
  return Scheduler::sequences_held(model.info().cache_tokens / kPageSize, length);
}

// `out` is a fresh f32 NumPy array.
void fill_logits(Session& model, const std::vector<int32_t>& tokens, nb::handle out) {
  const Tensor view = from_numpy(out, "Model.logits", "out");
  const std::span values(static_cast<float*>(view.data()), view.elements());
  const WithoutGil unlocked;
  model.logits(tokens, values, [&](size_t, size_t) { unlocked.check_signals(); });
}

std::vector<std::vector<float>> score(Session& model, const Sequences& sequences) {
  const WithoutGil unlocked;
  return model.score(sequences, [&](size_t, size_t) { unlocked.check_signals(); });
}

int64_t to_count(const char* name, nb::handle value) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) {
    PyErr_Clear();
    refuse_type("Model.generate", name, "an integer", value);
  }
  int64_t count = -1;
  if (!nb::try_cast(index, count) || count < 0) {
    fail("Model.generate: ", name, " must be from 0 to 2^63 - 1, got ", nb::str(index).c_str());
  }
  return count;
}

float to_number(const char* name, nb::handle value) {
  if (!nb::isinstance(value, nb::module_::import_("numbers").attr("Real"))) {
    refuse_type("Model.generate", name, "a number", value);
  }
  return static_cast<float>(static_cast<double>(nb::float_(value)));
}

// An option that `given` lacks keeps its default, and other keys are ignored.
GenerateOptions options_in(const nb::dict& given) {
  GenerateOptions options;
  for_each_option(options, [&](const char* name, auto& field) {
    if (!given.contains(name)) return;
    const nb::object value = given[name];
    Overloaded{[&](int64_t& count) { count = to_count(name, value); },
               [&](float& number) { number = to_number(name, value); },
               [&](bool& flag) { flag = static_cast<bool>(nb::bool_(value)); },
               [&](std::optional<uint64_t>& seed) {
                 if (!value.is_none()) seed = to_count(name, value);
               }}(field);
  });
  return options;
}

std::unique_ptr<Job> start(Session& model, Sequences prompts, const nb::dict& options) {
  const NativeScope scope;  // Converting an option may run Python code.
  auto job = std::make_unique<Job>(model, Job::Owner::kLastThreadToUseIt);
  job->add(std::move(prompts), options_in(options));
  return job;
}

const char* name_of(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop: return "stop";
    case FinishReason::kLength: break;
  }
  return "length";
}

nb::list poll(Job& job) {
  std::vector<Event> events;
  {
    const WithoutGil unlocked;
    events = job.poll([&] { unlocked.check_signals(); });
  }
  nb::list tuples;
  for (const Event& event : events) {
    std::optional<std::string> finish;
    if (event.finish) finish = name_of(*event.finish);
    tuples.append(nb::make_tuple(event.request, event.token, finish));
  }
  return tuples;
}

}  // namespace

void bind_model(nb::module_& module) {
  nb::enum_<Quantize>(module, "Quantize")
      .value("none", Quantize::kNone)
      .value("int8", Quantize::kInt8)
      .value("int4", Quantize::kInt4);
  nb::class_<Job>(module, "Job")
      .def("poll", poll)
      .def("cancel", &Job::cancel)
      .def("close", &Job::close);
  nb::class_<Session>(module, "Model")
      .def("info", info_of)
      .def("warnings", [](const Session& self) { return self.info().warnings; })
      .def("sequences_held", sequences_held)
      .def("logits", fill_logits)
      .def("score", score)
      .def("start", start, nb::keep_alive<0, 1>());
  define(module, "load_model", load);
}

}  // namespace trine::python
