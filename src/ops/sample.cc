#include "ops/decoder_ops.h"

namespace trine {
namespace {

// The CPU keeps a weight for each logit. The GPU computes them anew in each pass.
size_t sample_bytes(const Tensor& logits) {
  return logits.device().is_cuda() ? 0 : logits.elements() * sizeof(float);
}

}  // namespace

void sample(const Launcher& to, const Tensor& logits, std::span<const SampleRow> rows,
            const Tensor& tokens, Scratch scratch) {
  OpCheck check("sample", to.device());
  check.floats("logits", logits);
  check.rank("logits", logits, 2, "[count, vocab]");
  if (logits.size(1) == 0) check.fail("the vocabulary must not be empty");
  if (logits.size(1) > 1 << 30) {
    check.fail("the vocabulary must be at most 2^30, got ", logits.size(1));
  }
  if (std::ssize(rows) != logits.size(0)) {
    check.fail("each of the ", logits.size(0), " rows needs its options, got ", rows.size());
  }
  check.shape("tokens", tokens, {logits.size(0)}, "[count]");
  check.typed_output("tokens", tokens, DType::kI32);
  if (tokens.elements() == 0) return;
  const SampleParams params{rows_of(logits), rows.data(), static_cast<int32_t*>(tokens.data()),
                            tokens.stride(0)};
  to.launch({params, check.scratch(scratch, sample_bytes(logits))});
}

size_t sample_scratch(const Tensor& logits) { return with_alignment_slack(sample_bytes(logits)); }

}  // namespace trine
