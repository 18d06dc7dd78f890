#include "ops/logits.h"

#include <algorithm>

#include "core/check.h"
#include "core/overlap.h"
#include "runtime/backend.h"

namespace trine {
namespace {

constexpr const char* kAxes = "[count, vocab]";

void check_logits(OpCheck& check, const Tensor& logits) {
  check.typed("logits", logits, DType::kF32);
  check.rank("logits", logits, 2, kAxes);
  if (!is_dense(logits)) check.fail("the logits must be dense");
}

}  // namespace

void adjust_logits(const Context& context, const Tensor& logits, std::span<const SampleRow> draws,
                   const Adjustments& adjustments, const Tensor& out) {
  OpCheck check("adjust_logits", context.device());
  check_logits(check, logits);
  check.shape("out", out, logits.shape(), kAxes);
  check.typed_output("out", out, DType::kF32);
  if (!is_dense(out)) check.fail("out must be dense");
  if (std::ssize(draws) != logits.size(0) || adjustments.rows.size() != draws.size()) {
    check.fail("each of the ", logits.size(0), " rows needs its options and its adjustment");
  }
  if (out.elements() == 0) return;
  Backend::of(context).decoder().adjust_logits({rows_of(logits), rows_of(out), draws.data(),
                                                adjustments.rows.data(), adjustments.edits,
                                                adjustments.masks});
}

void log_probabilities(const Context& context, const Tensor& logits, const Tensor& tokens,
                       const Tensor& out) {
  OpCheck check("log_probabilities", context.device());
  check_logits(check, logits);
  check.typed("tokens", tokens, DType::kI32);
  check.shape("tokens", tokens, {logits.size(0)}, "[count]");
  constexpr const char* kOutAxes = "[count, 1 + alternatives, 2]";
  check.rank("out", out, 3, kOutAxes);
  check.shape("out", out, {logits.size(0), out.size(1), 2}, kOutAxes);
  check.typed_output("out", out, DType::kI32);
  if (!is_dense(tokens) || !is_dense(out)) check.fail("tokens and out must be dense");
  const int64_t alternatives = out.size(1) - 1;
  if (alternatives < 0 || alternatives > std::min<int64_t>(kMostAlternatives, logits.size(1))) {
    check.fail("there cannot be ", alternatives, " alternatives");
  }
  if (logits.elements() == 0) return;
  Backend::of(context).decoder().log_probabilities(
      {rows_of(logits), static_cast<const int32_t*>(tokens.data()),
       static_cast<TokenLogprob*>(out.data()), static_cast<int>(alternatives)});
}

}  // namespace trine
