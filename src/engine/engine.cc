#include "engine/engine.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/fail.h"
#include "core/floats.h"
#include "runtime/devices.h"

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
  // logits() and score() go through the same buffers, so those stay roomy when requests are few.
  const int64_t max_batch = std::max<int64_t>(choose_max_batch(options, device), 128);
  return {.dtype = options.dtype.value_or(device.is_cuda() ? DType::kBF16 : DType::kF32),
          .cache_dtype = options.dtype.value_or(DType::kBF16),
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
      scheduler(pool,
                {.submit = [this](const Batch& batch) { decoder.submit(batch); },
                 .collect = [this] { return decoder.collect(); }},
                {.max_context = sizes.max_context,
                 .step_tokens = sizes.step_tokens,
                 .stop_tokens = spec.stop_tokens,
                 .overlap = choose_overlap(context.device()),
                 .max_batch = info.max_batch,
                 .batch_invariant = sizes.batch_invariant}) {}

Decoder Engine::load_decoder(TensorSource& source, const ModelOptions& options) {
  wanted_context(options, spec);  // A bad value fails before the weights are read.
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
