#include "trine/model.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/fail.h"
#include "core/floats.h"
#include "engine/decoder.h"
#include "engine/scheduler.h"
#include "engine/scorer.h"
#include "io/tensor_source.h"

namespace trine {
namespace {

Device choose_device(const ModelOptions& options) {
  return options.device.value_or(cuda_device_count() > 0 ? Device::cuda() : Device::cpu());
}

DecoderSizes choose_types(const ModelOptions& options, Device device) {
  if (options.dtype && !is_float(*options.dtype)) {
    fail<Error::Kind::kType>("Model.load: dtype must be f32, f16 or bf16, got ", *options.dtype);
  }
  return {.dtype = options.dtype.value_or(device.is_cuda() ? DType::kBF16 : DType::kF32),
          .cache_dtype = options.dtype.value_or(DType::kBF16),
          .step_tokens = device.is_cuda() ? 4096 : 512};
}

int64_t wanted_context(const ModelOptions& options, const ModelSpec& spec) {
  const int64_t wanted = options.max_context.value_or(spec.max_positions);
  if (wanted < 1 || wanted > spec.max_positions) {
    fail("Model.load: max_context must be from 1 to the model's ", spec.max_positions, ", got ",
         wanted);
  }
  return wanted;
}

// Sets the pages and the context, once the weights have taken their memory.
void size_cache(const ModelOptions& options, const ModelSpec& spec, size_t available,
                DecoderSizes& sizes) {
  constexpr int64_t kDefaultTokens = 32768;
  const int64_t wanted = wanted_context(options, spec);
  const size_t page = page_bytes(spec, sizes.cache_dtype);
  const size_t needed = ceil_div(options.max_context ? wanted : 1, kPageSize) * page;
  const size_t roomy = ceil_div(std::max(wanted, kDefaultTokens), kPageSize) * page;
  const size_t bytes =
      options.cache_bytes.value_or(std::max(needed, std::min(roomy, available / 2)));
  if (bytes < needed) {
    fail("Model.load: cache_bytes must be at least ", needed, " to hold ",
         needed / page * kPageSize, " tokens, got ", bytes);
  }
  if (bytes > available) {
    fail<Error::Kind::kMemory>("Model.load: the cache needs ", bytes, " bytes and the device has ",
                               available, "; lower max_context or cache_bytes");
  }
  sizes.pages = std::min(static_cast<int64_t>(bytes / page), kMaxAttentionLength / kPageSize);
  sizes.max_context = std::min(wanted, sizes.pages * kPageSize);
}

// The CPU runs a batch as it is submitted, so it has nothing to gain.
bool choose_overlap(Device device) {
  const char* value = std::getenv("TRINE_OVERLAP");
  const std::string_view forced = value != nullptr ? value : "";
  if (forced.empty()) return device.is_cuda();
  if (forced != "0" && forced != "1") fail("TRINE_OVERLAP must be 0 or 1, got ", forced);
  return forced == "1";
}

void check_tokens(const char* op, std::span<const int32_t> tokens, const ModelInfo& info) {
  if (std::ssize(tokens) > info.max_context) {
    fail(op, ": ", tokens.size(), " tokens do not fit the context of ", info.max_context);
  }
  for (const int32_t token : tokens) {
    if (token < 0 || token >= info.vocab) {
      fail(op, ": token ids must be from 0 to ", info.vocab - 1, ", got ", token);
    }
  }
}

void check_options(const GenerateOptions& options) {
  if (options.max_tokens < 0) {
    fail("Model.generate: max_tokens must not be negative, got ", options.max_tokens);
  }
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    fail("Model.generate: temperature must be finite and at least 0, got ", options.temperature);
  }
  if (options.top_k < 0) fail("Model.generate: top_k must not be negative, got ", options.top_k);
  if (std::isnan(options.top_p) || options.top_p <= 0 || options.top_p > 1) {
    fail("Model.generate: top_p must be above 0 and at most 1, got ", options.top_p);
  }
}

}  // namespace

struct Model::State {
  State(TensorSource& source, const ModelOptions& options)
      : spec(read_spec(source)),
        context(choose_device(options), {.threads = options.threads}),
        sizes(choose_types(options, context.device())),
        decoder(load_decoder(source, options)),
        pool(sizes.pages),
        scheduler(pool,
                  {.submit = [this](const Batch& batch) { decoder.submit(batch); },
                   .collect = [this] { return decoder.collect(); }},
                  {.max_context = sizes.max_context,
                   .step_tokens = sizes.step_tokens,
                   .stop_tokens = spec.stop_tokens,
                   .overlap = choose_overlap(context.device())}) {}

  // Also completes `sizes` and fills `info`.
  Decoder load_decoder(TensorSource& source, const ModelOptions& options) {
    wanted_context(options, spec);  // Fails before the slow part.
    Weights weights = load_weights(context, spec, source, sizes.dtype, options.progress);
    size_cache(options, spec, free_bytes(context), sizes);
    info = {.architecture = spec.architecture,
            .device = context.device(),
            .device_description = context.description(),
            .dtype = sizes.dtype,
            .cache_dtype = sizes.cache_dtype,
            .vocab = spec.vocab,
            .layers = std::ssize(spec.layers),
            .parameters = weights.size.parameters,
            .ternary_parameters = weights.size.ternary_parameters,
            .max_context = sizes.max_context,
            .cache_tokens = sizes.pages * kPageSize,
            .step_tokens = sizes.step_tokens,
            .weight_bytes = weights.size.bytes,
            .cache_bytes = sizes.pages * page_bytes(spec, sizes.cache_dtype)};
    try {
      return {context, spec, std::move(weights), sizes};
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kMemory) throw;
      fail<Error::Kind::kMemory>("Model.load: no room for a cache of ", info.cache_bytes,
                                 " bytes and the buffers for ", sizes.step_tokens, " tokens (",
                                 error.what(), "); lower max_context or cache_bytes");
    }
  }

  ModelSpec spec;
  Context context;
  DecoderSizes sizes;
  ModelInfo info;
  Decoder decoder;
  PagePool pool;
  Scheduler scheduler;
  Scorer scorer{context, info, decoder, pool, scheduler};
};

Model::Model(std::unique_ptr<State> state) : state_(std::move(state)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

Model Model::load(const std::filesystem::path& folder, const ModelOptions& options) {
  return Model(std::make_unique<State>(*open_tensor_source(folder), options));
}

const ModelInfo& Model::info() const { return state_->info; }

void Model::logits(std::span<const int32_t> tokens, std::span<float> out,
                   const Progress& progress) {
  check_tokens("Model.logits", tokens, info());
  const int64_t count = std::ssize(tokens);
  if (std::ssize(out) != count * info().vocab) {
    fail("Model.logits: out must hold [tokens, vocab] = ", Dims{count, info().vocab},
         " floats, got ", out.size());
  }
  state_->scorer.logits(tokens, out, progress);
}

std::vector<std::vector<float>> Model::score(std::span<const std::vector<int32_t>> sequences,
                                             const Progress& progress) {
  for (const std::vector<int32_t>& tokens : sequences) check_tokens("Model.score", tokens, info());
  return state_->scorer.score(sequences, progress);
}

RequestId Model::add(std::span<const int32_t> prompt, const GenerateOptions& options) {
  if (prompt.empty()) fail("Model.generate: a prompt must have at least one token");
  check_tokens("Model.generate", prompt, info());
  check_options(options);
  return state_->scheduler.add(prompt, options);
}

std::vector<Event> Model::step() { return state_->scheduler.step(); }

void Model::cancel(RequestId request) { state_->scheduler.cancel(request); }

bool Model::idle() const { return state_->scheduler.idle(); }

}  // namespace trine
