#include "engine/engine.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/fail.h"
#include "core/floats.h"
#include "runtime/devices.h"
#include "runtime/parallel.h"

namespace trine {
namespace {

// Leaves a warning in `info` if the CPU stands in for a GPU.
Device choose_device(const ModelOptions& options, ModelInfo& info) {
  if (options.device) return *options.device;
  const DefaultDevice choice = default_device(cuda::survey_gpus());
  if (!choice.warning.empty()) info.warnings = choice.warning + "\n";
  return choice.device;
}

int64_t choose_max_batch(const ModelOptions& options, Device device) {
  constexpr int64_t kMost = 4096;
  const int64_t wanted = options.max_batch.value_or(device.is_cuda() ? 512 : 128);
  if (wanted < 1 || wanted > kMost) {
    fail("Model.load: max_batch must be from 1 to ", kMost, ", got ", wanted);
  }
  return wanted;
}

// The sizes that do not depend on the free memory.
DecoderSizes choose_sizes(const ModelOptions& options, Device device) {
  if (options.dtype && !is_float(*options.dtype)) {
    fail<Error::Kind::kType>("Model.load: dtype must be f32, f16 or bf16, got ", *options.dtype);
  }
  // The logits of a prompt go through the same buffers, so those stay roomy when requests are few.
  const int64_t max_batch = std::max<int64_t>(choose_max_batch(options, device), 128);
  return {.dtype = options.dtype.value_or(device.is_cuda() ? DType::kBF16 : DType::kF32),
          .cache_dtype = cache_dtype(options),
          .step_tokens = std::max<int64_t>(device.is_cuda() ? 4096 : 512, max_batch),
          .max_batch = max_batch,
          .batch_invariant = options.batch_invariant && device.is_cuda()};
}

int64_t wanted_context(const ModelOptions& options, const ModelSpec& spec) {
  const int64_t wanted = options.max_context.value_or(spec.max_positions);
  if (wanted < 1 || wanted > spec.max_positions) {
    fail("Model.load: max_context must be from 1 to the model's ", spec.max_positions, ", got ",
         wanted);
  }
  return wanted;
}

// Chooses the size of the KV cache, and so the longest context, from the memory that the weights
// left.
void size_cache(const ModelOptions& options, const ModelSpec& spec, size_t available,
                DecoderSizes& sizes) {
  const int64_t for_a_batch = 256 * sizes.max_batch;
  const int64_t wanted = wanted_context(options, spec);
  const size_t page = page_bytes(spec, sizes.cache_dtype);
  const size_t needed = ceil_div(options.max_context ? wanted : 1, kPageSize) * page;
  const size_t roomy = ceil_div(std::max(wanted, for_a_batch), kPageSize) * page;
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

// Whether to queue the next decode step before the last one's tokens reach the host. The CPU runs a
// batch as it is submitted, so it has nothing to gain.
bool choose_overlap(Device device) {
  const char* value = std::getenv("TRINE_OVERLAP");
  const std::string_view forced = value != nullptr ? value : "";
  if (forced.empty()) return device.is_cuda();
  if (forced != "0" && forced != "1") fail("TRINE_OVERLAP must be 0 or 1, got ", forced);
  return forced == "1";
}

int threads_of(const ModelOptions& options) {
  return options.threads > 0 ? options.threads : default_threads();
}

// A step with so many tokens of prompts takes a few times as long as one that only decodes, and
// still prefills at most of the full speed.
int64_t choose_shared_step(const ModelOptions& options, Device device) {
  return device.is_cuda() ? 512 : std::clamp(4 * threads_of(options), 16, 64);
}

// On the GPU more rows cost little, but a step with guesses has neither the persistent kernel nor
// another step queued behind it. On the CPU the first row pays for reading the weights, and few
// threads soon run out of arithmetic.
DraftCosts choose_draft_costs(const ModelOptions& options, Device device) {
  if (options.draft == Draft::kNone) return {};
  if (device.is_cuda()) return {.fixed = 0.8F, .per_row = 0.03F, .most_rows = 32};
  const float per_row = std::clamp(0.5F / static_cast<float>(threads_of(options)), 0.08F, 0.25F);
  return {.per_row = per_row, .most_rows = 16};
}

ModelSpec with_stop_tokens(ModelSpec spec, std::span<const int64_t> more) {
  spec.stop_tokens.insert(spec.stop_tokens.end(), more.begin(), more.end());
  return spec;
}

}  // namespace

Engine::Engine(TensorSource& source, const ModelOptions& options,
               std::span<const int64_t> more_stop_tokens)
    : spec(with_stop_tokens(read_spec(source), more_stop_tokens)),
      context(choose_device(options, info), {.threads = options.threads}),
      sizes(choose_sizes(options, context.device())),
      decoder(load_decoder(source, options)),
      pool(sizes.pages),
      queue(pool, {.max_context = sizes.max_context,
                   .step_tokens = sizes.step_tokens,
                   .max_batch = info.max_batch,
                   .batch_invariant = sizes.batch_invariant}),
      scheduler(queue, decoder,
                {.stop_tokens = spec.stop_tokens,
                 .overlap = choose_overlap(context.device()),
                 .shared_step_tokens = choose_shared_step(options, context.device()),
                 .dtype = sizes.dtype,
                 .draft = choose_draft_costs(options, context.device())}) {}

Decoder Engine::load_decoder(TensorSource& source, const ModelOptions& options) {
  wanted_context(options, spec);  // A bad value fails before the weights are read.
  const LoopScope loops({.most_threads = options.threads > 0 ? options.threads : kMaxThreads});
  Weights weights = load_weights(context, spec, source, sizes.dtype, options);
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
          .cache_bytes = sizes.pages * page_bytes(spec, sizes.cache_dtype),
          .warnings = info.warnings + weights.warnings,
          .max_batch = choose_max_batch(options, context.device())};
  try {
    return {context, spec, std::move(weights), sizes, StepTraits::of(context)};
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kMemory) throw;
    fail<Error::Kind::kMemory>("Model.load: no room for a cache of ", info.cache_bytes,
                               " bytes and the buffers for ", sizes.step_tokens, " tokens (",
                               error.what(), "); lower max_context, cache_bytes or max_batch");
  }
}

}  // namespace trine
