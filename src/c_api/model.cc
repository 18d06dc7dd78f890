#include "trine/model.h"

#include <algorithm>
#include <utility>

#include "c_api/call.h"

using namespace trine;
using namespace trine::c_api;

struct trine_model {
  struct FlatEvent {
    Event event;
    std::vector<trine_token_logprob> logprobs{}, prompt_logprobs{};
  };

  Model value;
  std::vector<FlatEvent> events{};  // Of the last step.
};

namespace {

ModelOptions options_of(const Call& call, const trine_model_load_args& in) {
  ModelOptions options{.device = call.device("args", in.device, in.device_index),
                       .max_context = unless_zero(in.max_context),
                       .cache_bytes = unless_zero(in.cache_bytes),
                       .threads = in.threads,
                       .max_batch = unless_zero(in.max_batch),
                       .screen_head = in.no_screen_head == 0,
                       .batch_invariant = in.batch_invariant != 0};
  if (in.dtype != TRINE_DTYPE_DEFAULT) options.dtype = call.dtype("dtype", in.dtype);
  constexpr Quantize kQuantize[] = {Quantize::kNone, Quantize::kInt8, Quantize::kInt4};
  options.quantize =
      kQuantize[call.choice("quantize", "trine_quantize", in.quantize, 0, TRINE_QUANTIZE_INT4)];
  if (call.choice("draft", "trine_draft", in.draft, 0, TRINE_DRAFT_LOOKUP) == TRINE_DRAFT_LOOKUP) {
    options.draft = Draft::kLookup;
  }
  if (in.progress != nullptr) {
    options.progress = [progress = in.progress, user = in.user](size_t done, size_t total) {
      if (progress(user, done, total) != 0) throw Stopped("progress asked to stop");
    };
  }
  return options;
}

std::vector<LogitBias> bias_of(const Call& call, const trine_model_add_args& in) {
  const std::span values =
      call.array("logit_bias_values", in.logit_bias_values, in.logit_bias_count);
  std::vector<LogitBias> bias;
  for (const int32_t token : call.array("logit_bias_tokens", in.logit_bias_tokens, values.size())) {
    bias.push_back({token, values[bias.size()]});
  }
  return bias;
}

GenerateOptions options_of(const Call& call, const trine_model_add_args& in,
                           std::span<const LogitBias> bias) {
  const GenerateOptions defaults;
  return {.max_tokens = unless_null(in.max_tokens).value_or(defaults.max_tokens),
          .temperature = in.temperature,
          .top_k = in.top_k,
          .top_p = unless_zero(in.top_p).value_or(defaults.top_p),
          .seed = unless_null(in.seed),
          .ignore_eos = in.ignore_eos != 0,
          .min_p = in.min_p,
          .repetition_penalty =
              unless_zero(in.repetition_penalty).value_or(defaults.repetition_penalty),
          .presence_penalty = in.presence_penalty,
          .frequency_penalty = in.frequency_penalty,
          .logit_bias = bias,
          .stop_token_ids = call.array("stop_token_ids", in.stop_token_ids, in.stop_token_count),
          .n = unless_zero(in.n).value_or(defaults.n),
          .logprobs = unless_null(in.logprobs),
          .prompt_logprobs = unless_null(in.prompt_logprobs)};
}

trine_finish finish_of(const Event& event) {
  if (!event.finish) return TRINE_FINISH_NONE;
  switch (*event.finish) {
    case FinishReason::kStop: return TRINE_FINISH_STOP;
    case FinishReason::kLength: return TRINE_FINISH_LENGTH;
    case FinishReason::kError: break;
  }
  return TRINE_FINISH_ERROR;
}

trine_model::FlatEvent flatten(Event event) {
  const auto append = [](const Logprobs& from, std::vector<trine_token_logprob>& to) {
    to.push_back({from.chosen.token, from.chosen.logprob});
    for (const auto [token, logprob] : from.top) to.push_back({token, logprob});
  };
  trine_model::FlatEvent flat{std::move(event)};
  if (flat.event.logprobs) append(*flat.event.logprobs, flat.logprobs);
  for (const Logprobs& each : flat.event.prompt_logprobs) append(each, flat.prompt_logprobs);
  return flat;
}

}  // namespace

trine_status trine_model_load(const trine_model_load_args* args, trine_model** model) {
  return guarded(__func__, [&](const Call& call) {
    trine_model*& made = call.new_handle("model", model);
    const auto in = call.read(args);
    call.required("folder", in.folder);
    made = new trine_model{Model::load(in.folder, options_of(call, in))};
  });
}

void trine_model_destroy(trine_model* model) { delete model; }

trine_status trine_model_get_info(const trine_model* model, trine_model_info* info) {
  return guarded(__func__, [&](const Call& call) {
    const ModelInfo& known = call.required("model", model).value.info();
    call.write("info", info,
               {.struct_size = 0,
                .architecture = known.architecture.c_str(),
                .device = to_c(known.device),
                .device_index = known.device.index,
                .device_description = known.device_description.c_str(),
                .dtype = to_c(known.dtype),
                .cache_dtype = to_c(known.cache_dtype),
                .vocab = known.vocab,
                .layers = known.layers,
                .parameters = known.parameters,
                .ternary_parameters = known.ternary_parameters,
                .max_context = known.max_context,
                .cache_tokens = known.cache_tokens,
                .step_tokens = known.step_tokens,
                .weight_bytes = known.weight_bytes,
                .cache_bytes = known.cache_bytes,
                .warnings = known.warnings.c_str(),
                .max_batch = known.max_batch});
  });
}

trine_status trine_model_logits(trine_model* model, const trine_model_logits_args* args) {
  return guarded(__func__, [&](const Call& call) {
    Model& value = call.required("model", model).value;
    const auto in = call.read(args);
    value.logits(call.array("tokens", in.tokens, in.token_count),
                 call.array("out", in.out, in.out_count));
  });
}

trine_status trine_model_score(trine_model* model, const trine_model_score_args* args) {
  return guarded(__func__, [&](const Call& call) {
    Model& value = call.required("model", model).value;
    const auto in = call.read(args);
    const std::span starts = call.array("sequences", in.sequences, in.sequence_count);
    std::vector<std::vector<int32_t>> sequences;
    size_t scored = 0;
    for (const size_t length : call.array("lengths", in.lengths, in.sequence_count)) {
      const size_t index = sequences.size();
      const std::span tokens = call.array({"sequences", index}, starts[index], length);
      sequences.emplace_back(tokens.begin(), tokens.end());
      scored += std::max<size_t>(length, 1) - 1;
    }
    if (in.out_count != scored) {
      call.fail("out_count must be ", scored, ", one for each token after a sequence's first, got ",
                in.out_count);
    }
    auto out = call.array("out", in.out, in.out_count).begin();
    for (const auto& scores : value.score(sequences)) out = std::ranges::copy(scores, out).out;
  });
}

trine_status trine_model_add(trine_model* model, const trine_model_add_args* args,
                             int64_t* request) {
  return guarded(__func__, [&](const Call& call) {
    Model& value = call.required("model", model).value;
    int64_t& id = call.required("request", request);
    const auto in = call.read(args);
    const std::vector<LogitBias> bias = bias_of(call, in);
    id = value.add(call.array("prompt", in.prompt, in.prompt_length), options_of(call, in, bias));
  });
}

trine_status trine_model_step(trine_model* model, size_t* event_count) {
  return guarded(__func__, [&](const Call& call) {
    trine_model& self = call.required("model", model);
    size_t& count = call.required("event_count", event_count);
    std::vector<Event> events = self.value.step();
    self.events.clear();
    for (Event& event : events) self.events.push_back(flatten(std::move(event)));
    count = self.events.size();
  });
}

trine_status trine_model_get_event(const trine_model* model, size_t index, trine_event* event) {
  return guarded(__func__, [&](const Call& call) {
    const auto& events = call.required("model", model).events;
    if (index >= events.size()) {
      call.fail("index must be below the last step's ", events.size(), " events, got ", index);
    }
    const auto& [known, logprobs, prompt_logprobs] = events[index];
    call.write("event", event,
               {.struct_size = 0,
                .request = known.request,
                .token = known.token.value_or(-1),
                .finish = finish_of(known),
                .logprobs = logprobs.data(),
                .logprob_count = logprobs.size(),
                .prompt_logprobs = prompt_logprobs.data(),
                .prompt_logprob_count = prompt_logprobs.size(),
                .cached_tokens = known.cached_tokens,
                .error = known.error.c_str()});
  });
}

trine_status trine_model_cancel(trine_model* model, int64_t request) {
  return guarded(__func__,
                 [&](const Call& call) { call.required("model", model).value.cancel(request); });
}

trine_status trine_model_idle(const trine_model* model, int32_t* idle) {
  return guarded(__func__, [&](const Call& call) {
    call.required("idle", idle) = call.required("model", model).value.idle() ? 1 : 0;
  });
}
