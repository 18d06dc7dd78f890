#include "trine/model.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <chrono>
#include <future>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "engine/scheduler.h"
#include "io/shards.h"
#include "io/tensor_source.h"
#include "models/spec.h"
#include "shared_model.h"

namespace trine::python {
namespace {

using Job = SharedModel::Job;
using Sequences = std::vector<std::vector<int32_t>>;

std::unique_ptr<SharedModel> load(const std::filesystem::path& folder, std::optional<int> device,
                                  const std::optional<std::string>& dtype,
                                  std::optional<int64_t> max_context,
                                  std::optional<size_t> cache_bytes, const Progress& progress) {
  ModelOptions options{
      .max_context = max_context, .cache_bytes = cache_bytes, .progress = progress};
  if (device) options.device = device_at(*device);
  if (dtype) options.dtype = dtype_named(*dtype);
  const nb::gil_scoped_release unlocked;
  return std::make_unique<SharedModel>(Model::load(folder, options));
}

nb::dict info_of(const SharedModel& model) {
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
  facts["step_tokens"] = info.step_tokens;
  facts["weight_bytes"] = info.weight_bytes;
  facts["cache_bytes"] = info.cache_bytes;
  return facts;
}

int64_t sequences_held(const SharedModel& model, int64_t length) {
  return Scheduler::sequences_held(model.info().cache_tokens / kPageSize, length);
}

// Runs `call(model, progress)`, which reads so many tokens, and lets Ctrl-C stop it between steps.
// Python's signal handlers may use the model, so a second thread holds its lock.
void run_interruptibly(SharedModel& shared, int64_t tokens,
                       const std::function<void(Model&, const Progress&)>& call) {
  std::atomic<bool> interrupted = false;
  const Progress progress = [&](size_t /*done*/, size_t /*total*/) {
    if (interrupted) fail("interrupted");
  };
  const auto run = [&] { shared.locked([&](Model& model) { call(model, progress); }); };
  {
    const nb::gil_scoped_release unlocked;
    if (tokens <= shared.info().step_tokens) return run();
    std::future<void> result = std::async(std::launch::async, run);
    constexpr std::chrono::milliseconds kPatience(10);
    while (!interrupted && result.wait_for(kPatience) == std::future_status::timeout) {
      const nb::gil_scoped_acquire held;
      interrupted = PyErr_CheckSignals() != 0;
    }
    if (!interrupted) return result.get();
    result.wait();
  }
  throw nb::python_error();
}

// `out` is a fresh f32 NumPy array.
void fill_logits(SharedModel& shared, const std::vector<int32_t>& tokens, nb::handle out) {
  const Tensor view = from_numpy(out, "Model.logits", "out");
  const std::span values(static_cast<float*>(view.data()), view.elements());
  run_interruptibly(shared, std::ssize(tokens), [&](Model& model, const Progress& progress) {
    model.logits(tokens, values, progress);
  });
}

std::vector<std::vector<float>> score(SharedModel& shared, const Sequences& sequences) {
  int64_t tokens = 0;
  for (const std::vector<int32_t>& sequence : sequences) tokens += std::ssize(sequence);
  std::vector<std::vector<float>> scores;
  run_interruptibly(shared, tokens, [&](Model& model, const Progress& progress) {
    scores = model.score(sequences, progress);
  });
  return scores;
}

std::unique_ptr<Job> start(SharedModel& shared, const Sequences& prompts, int64_t max_tokens,
                           float temperature, int64_t top_k, float top_p, uint64_t seed,
                           bool ignore_eos) {
  const GenerateOptions options{max_tokens, temperature, top_k, top_p, std::nullopt, ignore_eos};
  const nb::gil_scoped_release unlocked;
  return std::make_unique<Job>(shared, prompts, options, seed);
}

nb::list poll(Job& job) {
  std::vector<Event> events;
  {
    const nb::gil_scoped_release unlocked;
    events = job.poll();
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
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Job>(module, "Job")
      .def("poll", poll)
      .def("cancel", &Job::cancel, Unlocked())
      .def("close", &Job::close, Unlocked());
  nb::class_<SharedModel>(module, "Model")
      .def("info", info_of)
      .def("sequences_held", sequences_held)
      .def("logits", fill_logits)
      .def("score", score)
      .def("start", start, nb::keep_alive<0, 1>());
  define(module, "load_model", load);
  module.def("check_config",
             [](const std::filesystem::path& folder) { read_spec(*open_tensor_source(folder)); });
  module.def("list_shards", list_shards);
}

}  // namespace trine::python
