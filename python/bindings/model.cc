#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "core/overlap.h"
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
                              bool screen_head, bool batch_invariant, bool looks_up,
                              const std::vector<int64_t>& stop_tokens, nb::handle progress) {
  ModelOptions options{.max_context = max_context,
                       .cache_bytes = cache_bytes,
                       .threads = threads,
                       .quantize = quantize,
                       .max_batch = max_batch,
                       .screen_head = screen_head,
                       .batch_invariant = batch_invariant,
                       .draft = looks_up ? Draft::kLookup : Draft::kNone};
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

nb::dict load_of(Session& model) {
  const Session::Load load = model.load();
  nb::dict counts;
  counts["running"] = load.running;
  counts["waiting"] = load.waiting;
  counts["pages"] = model.info().cache_tokens / kPageSize;
  counts["free_pages"] = load.free_pages;
  counts["guessed"] = load.guesses.made;
  counts["accepted"] = load.guesses.accepted;
  return counts;
}

int64_t sequences_held(const Session& model, int64_t length) {
  return RunQueue::sequences_held(model.info().cache_tokens / kPageSize, length);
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

// Reads a group's options from Python, and owns their lists. An option that is absent keeps its
// default, as does a list that is None, and other keys are ignored.
class OptionReader {
 public:
  OptionReader(const nb::dict& given, int64_t vocab) : vocab_(vocab) {
    for_each_option(options, [&](const char* name, auto& field) {
      if (given.contains(name)) read(name, given[name], field);
    });
  }

  GenerateOptions options;

 private:
  static void read(const char* name, const nb::object& value, int64_t& count) {
    count = to_count(name, value);
  }
  static void read(const char* name, const nb::object& value, float& number) {
    number = to_number(name, value);
  }
  static void read(const char* /*name*/, const nb::object& value, bool& flag) {
    flag = static_cast<bool>(nb::bool_(value));
  }
  static void read(const char* name, const nb::object& value, std::optional<uint64_t>& seed) {
    if (!value.is_none()) seed = to_count(name, value);
  }
  // False would otherwise count as 0, and so turn the option on.
  static void read(const char* name, const nb::object& value, std::optional<int64_t>& count) {
    if (nb::isinstance<nb::bool_>(value))
      refuse_type("Model.generate", name, "a count or None", value);
    if (!value.is_none()) count = to_count(name, value);
  }
  void read(const char* name, const nb::object& value, std::span<const int32_t>& tokens) {
    if (!is_given(name, value, "Collection", "a list of token ids")) return;
    for (const nb::handle token : value) stop_tokens_.push_back(to_token(name, token));
    tokens = stop_tokens_;
  }
  void read(const char* name, const nb::object& value, std::span<const LogitBias>& bias) {
    if (!is_given(name, value, "Mapping", "a dict from token ids to numbers")) return;
    for (const nb::handle token : value) {
      bias_.push_back({to_token(name, token), to_number("a value of logit_bias", value[token])});
    }
    bias = bias_;
  }

  bool is_given(const char* name, nb::handle list, const char* kind, const char* wanted) const {
    if (list.is_none()) return false;
    if (!nb::isinstance(list, nb::module_::import_("collections.abc").attr(kind))) {
      refuse_type("Model.generate", name, wanted, list);
    }
    if (std::cmp_greater(nb::len(list), vocab_)) {
      fail("Model.generate: ", name, " must have at most ", vocab_, " tokens, got ", nb::len(list));
    }
    return true;
  }

  // A key in JSON is a string, so digits count as their number.
  int32_t to_token(const char* list, nb::handle value) const {
    constexpr size_t kMostDigits = 18;
    const bool is_digits = nb::isinstance<nb::str>(value) && nb::len(value) <= kMostDigits &&
                           nb::cast<bool>(value.attr("isdecimal")());
    const std::string name = concat("a token of ", list);
    const int64_t token = to_count(name.c_str(), is_digits ? nb::int_(value) : nb::borrow(value));
    if (token >= vocab_) {
      fail("Model.generate: ", name, " must be from 0 to ", vocab_ - 1, ", got ", token);
    }
    return static_cast<int32_t>(token);
  }

  int64_t vocab_;
  std::vector<int32_t> stop_tokens_;
  std::vector<LogitBias> bias_;
};

// `words` is None or an int32 NumPy vector.
Mask mask_of(nb::handle words) {
  if (words.is_none()) return nullptr;
  const Tensor view = from_numpy(words, "Model.generate", "mask");
  if (view.dtype() != DType::kI32 || !is_dense(view)) fail("a mask must be dense int32");
  const auto* first = static_cast<const uint32_t*>(view.data());
  return std::make_shared<const std::vector<uint32_t>>(first, first + view.elements());
}

std::unique_ptr<Job> start(Session& model) {
  return std::make_unique<Job>(model, Job::Owner::kLastThreadToUseIt);
}

void add(Session& model, Job& job, Sequences prompts, const nb::dict& options, nb::handle mask) {
  const NativeScope scope;  // Converting an option may run Python code.
  const OptionReader reader(options, model.info().vocab);
  job.add({.prompts = std::move(prompts), .options = reader.options, .mask = mask_of(mask)});
}

const char* name_of(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop: return "stop";
    case FinishReason::kLength: return "length";
    case FinishReason::kError: break;
  }
  return "error";
}

nb::dict alternatives_of(const Logprobs& logprobs) {
  nb::dict alternatives;
  for (const auto [token, logprob] : logprobs.top) alternatives[nb::int_(token)] = logprob;
  return alternatives;
}

// The parts of an event that most events lack, or None.
nb::object details_of(const Event& event) {
  if (!event.logprobs && event.prompt_logprobs.empty() && event.error.empty()) return nb::none();
  nb::object logprobs = nb::none();
  if (event.logprobs) {
    logprobs = nb::make_tuple(event.logprobs->chosen.logprob, alternatives_of(*event.logprobs));
  }
  nb::list of_prompt;
  for (const Logprobs& each : event.prompt_logprobs) {
    const nb::dict entries = alternatives_of(each);
    entries[nb::int_(each.chosen.token)] = each.chosen.logprob;
    of_prompt.append(entries);
  }
  return nb::make_tuple(logprobs, of_prompt, event.error);
}

nb::list poll(Session& model, const std::vector<Job*>& jobs) {
  std::vector<std::vector<Event>> events;
  {
    const WithoutGil unlocked;
    events = model.poll(jobs, [&] { unlocked.check_signals(); });
  }
  nb::list tuples;
  for (size_t job = 0; job < events.size(); ++job) {
    for (const Event& event : events[job]) {
      std::optional<std::string> finish;
      if (event.finish) finish = name_of(*event.finish);
      tuples.append(nb::make_tuple(job, event.request, event.token, finish, event.cached_tokens,
                                   details_of(event)));
    }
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
      .def("allow", [](Job& self, RequestId request,
                       const nb::object& mask) { self.allow(request, mask_of(mask)); })
      .def("cancel", &Job::cancel)
      .def("close", &Job::close);
  nb::class_<Session>(module, "Model")
      .def("info", info_of)
      .def("warnings", [](const Session& self) { return self.info().warnings; })
      .def("sequences_held", sequences_held)
      .def("stop_tokens", &Session::stop_tokens)
      .def("load", load_of)
      .def("logits", fill_logits)
      .def("score", score)
      .def("start", start, nb::keep_alive<0, 1>())
      .def("add", add, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("poll", poll);
  define(module, "load_model", load);
}

}  // namespace trine::python
