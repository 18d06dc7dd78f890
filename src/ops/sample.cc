#include <cmath>

#include "core/overlap.h"
#include "ops/decoder_ops.h"
#include "runtime/backend.h"

namespace trine {
namespace {

// The CPU keeps a weight for each logit. The GPU computes them anew in each pass.
size_t sample_bytes(const Tensor& logits) {
  return logits.device().is_cuda() ? 0 : logits.elements() * sizeof(float);
}

void check_logits(OpCheck& check, const Tensor& logits) {
  check.rank("logits", logits, 2, "[rows, vocab]");
  if (logits.size(1) == 0) check.fail("the vocabulary must not be empty");
  if (logits.size(1) > 1 << 30) {
    check.fail("the vocabulary must be at most 2^30, got ", logits.size(1));
  }
}

size_t row_bytes(const Tensor& logits) {
  return round_up(logits.size(0) * sizeof(SampleRow), kScratchAlignment);
}

// Checks an option of the public op. A number goes to `number`, and a tensor is returned as a view.
template <class T>
auto checked_option(OpCheck& check, const char* name, const std::variant<T, Tensor>& option,
                    int64_t rows, T& number) {
  constexpr bool kIsFloat = std::is_same_v<T, float>;
  std::conditional_t<kIsFloat, Floats, Indices> view;
  if (const T* given = std::get_if<T>(&option)) {
    number = *given;
    if (number < 0 || !std::isfinite(number))
      check.fail(name, " must be finite and at least 0, got ", number);
    return view;
  }
  const auto& tensor = std::get<Tensor>(option);
  kIsFloat ? check.floats(name, tensor) : check.indices(name, tensor);
  check.shape(name, tensor, {rows}, "[rows]");
  if constexpr (kIsFloat) {
    return floats_of(tensor);
  } else {
    return indices_of(tensor);
  }
}

}  // namespace

void sample(const Launcher& to, const Tensor& logits, std::span<const SampleRow> rows,
            const Tensor& tokens, Scratch scratch, const std::optional<Tensor>& failures) {
  OpCheck check("sample", to.device());
  check.floats("logits", logits);
  check_logits(check, logits);
  if (std::ssize(rows) != logits.size(0)) {
    check.fail("each of the ", logits.size(0), " rows needs its options, got ", rows.size());
  }
  check.shape("tokens", tokens, {logits.size(0)}, "[count]");
  check.typed_output("tokens", tokens, DType::kI32);
  if (failures) {
    check.shape("failures", *failures, tokens.shape(), "[count]");
    check.typed_output("failures", *failures, DType::kI32);
    if (!is_dense(*failures)) check.fail("failures must be dense");
  }
  if (tokens.elements() == 0) return;
  const SampleParams params{rows_of(logits), rows.data(), static_cast<int32_t*>(tokens.data()),
                            tokens.stride(0),
                            failures ? static_cast<DrawFailure*>(failures->data()) : nullptr};
  to.launch({params, check.scratch(scratch, sample_bytes(logits))});
}

size_t sample_scratch(const Tensor& logits) { return with_alignment_slack(sample_bytes(logits)); }

void sample(const Context& context, const Tensor& logits, const Tensor& tokens, Scratch scratch,
            const SampleOptions& options) {
  OpCheck check("sample", context.device());
  check.floats("logits", logits);
  check_logits(check, logits);
  SampleRowsParams params;
  GenerateOptions& shared = params.shared;
  const int64_t rows = params.count = logits.size(0);
  int64_t seed = 0;
  params.temperature =
      checked_option(check, "temperature", options.temperature, rows, shared.temperature);
  params.top_k = checked_option(check, "top_k", options.top_k, rows, shared.top_k);
  params.top_p = checked_option(check, "top_p", options.top_p, rows, shared.top_p);
  params.min_p = checked_option(check, "min_p", options.min_p, rows, shared.min_p);
  params.seeds = checked_option(check, "seed", options.seed, rows, seed);
  params.seed = seed;
  if (shared.top_p == 0 || shared.top_p > 1)
    check.fail("top_p must be above 0 and at most 1, got ", shared.top_p);
  if (shared.min_p > 1) check.fail("min_p must be from 0 to 1, got ", shared.min_p);
  check.shape("tokens", tokens, {rows}, "[rows]");
  check.typed_output("tokens", tokens, DType::kI32);
  if (rows == 0) return;
  std::byte* start = check.scratch(scratch, row_bytes(logits) + sample_bytes(logits));
  params.out = reinterpret_cast<SampleRow*>(start);
  DecoderKernels& kernels = Backend::of(context).decoder();
  kernels.fill_sample_rows(params);
  kernels.sample(
      {rows_of(logits), params.out, static_cast<int32_t*>(tokens.data()), tokens.stride(0)},
      reinterpret_cast<float*>(start + row_bytes(logits)));
}

size_t sample_scratch(const Context& context, const Tensor& logits) {
  OpCheck check("sample", context.device());
  check_logits(check, logits);
  return with_alignment_slack(row_bytes(logits) + sample_bytes(logits));
}

}  // namespace trine
