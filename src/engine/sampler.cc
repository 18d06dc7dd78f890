#include "engine/sampler.h"

#include <algorithm>

#include "ops/decoder_ops.h"
#include "ops/logits.h"

namespace trine {
namespace {

// Larger batches are adjusted in parts, so that the second copy of the logits stays small.
constexpr int64_t kAdjustedRows = 128;

template <class T>
void append(std::vector<std::byte>& bytes, std::span<const T> values) {
  const std::span raw = std::as_bytes(values);
  bytes.insert(bytes.end(), raw.begin(), raw.end());
}

}  // namespace

void PackedAdjustments::assign(std::span<const Adjustment> adjustments) {
  std::vector<RowAdjustment> rows;
  int64_t edits = 0;
  int32_t masks = 0;
  for (const Adjustment& adjustment : adjustments) {
    rows.push_back({edits, static_cast<int32_t>(adjustment.edits.size()),
                    adjustment.mask.empty() ? RowAdjustment::kNoMask : masks++});
    edits += std::ssize(adjustment.edits);
  }
  bytes_.clear();
  if (edits == 0 && masks == 0) return;
  append<RowAdjustment>(bytes_, rows);
  edits_at_ = bytes_.size();
  for (const Adjustment& adjustment : adjustments) append(bytes_, adjustment.edits);
  masks_at_ = bytes_.size();
  for (const Adjustment& adjustment : adjustments) append(bytes_, adjustment.mask);
}

Sampler::Draws Sampler::Draws::slice(int64_t first, int64_t last) const {
  return {samples.subspan(first, last - first), tokens.slice(0, first, last),
          failures.slice(0, first, last)};
}

Sampler::Sampler(const Context& context, int64_t max_rows, int64_t vocab) : context_(context) {
  const Tensor most_logits(nullptr, DType::kF32, {max_rows, vocab}, context.device());
  scratch_ =
      Array::allocate(context, DType::kU8, {static_cast<int64_t>(sample_scratch(most_logits))});
  adjusted_ = Array::allocate(context, DType::kF32, {std::min(max_rows, kAdjustedRows), vocab});
  logprobs_ = Array::allocate(context, DType::kI32, {max_rows, 1 + kMostAlternatives, 2});
}

void Sampler::draw(const Launcher& to, const Tensor& logits, const Draws& draws) const {
  sample(to, logits, draws.samples, draws.tokens, scratch_.bytes(), draws.failures);
}

void Sampler::draw(const Tensor& logits, const PackedAdjustments& adjustments, const Draws& draws) {
  const int64_t bytes = std::ssize(adjustments.bytes_);
  if (bytes == 0) return draw(context_, logits, draws);
  if (!adjustments_.owner || adjustments_.view.size(0) < bytes) {
    synchronize(context_);  // An earlier draw may still be reading the old one.
    adjustments_ = Array::allocate(context_, DType::kU8, {2 * bytes});
  }
  upload(context_, adjustments.bytes_.data(), adjustments_.view.slice(0, 0, bytes));
  const auto* start = static_cast<const std::byte*>(adjustments_.view.data());
  for (int64_t first = 0; first < logits.size(0); first += kAdjustedRows) {
    const int64_t last = std::min(first + kAdjustedRows, logits.size(0));
    const Draws part = draws.slice(first, last);
    const Tensor adjusted = adjusted_.view.slice(0, 0, last - first);
    adjust_logits(context_, logits.slice(0, first, last), part.samples,
                  {{reinterpret_cast<const RowAdjustment*>(start) + first, part.samples.size()},
                   reinterpret_cast<const TokenEdit*>(start + adjustments.edits_at_),
                   reinterpret_cast<const uint32_t*>(start + adjustments.masks_at_)},
                  adjusted);
    draw(context_, adjusted, part);
  }
}

Tensor Sampler::log_probabilities(const Tensor& logits, const Tensor& tokens,
                                  int64_t alternatives) const {
  const Tensor out(logprobs_.view.data(), DType::kI32, {logits.size(0), 1 + alternatives, 2},
                   context_.device());
  trine::log_probabilities(context_, logits, tokens, out);
  return out;
}

Logprobs logprobs_from(const TokenLogprob* row, int64_t alternatives) {
  return {row[0], {row + 1, row + 1 + alternatives}};
}

}  // namespace trine
