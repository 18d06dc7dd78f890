#include "engine/scorer.h"

#include <algorithm>
#include <iterator>

#include "ops/decoder_ops.h"
#include "trine/expr.h"

namespace trine {
namespace {

// The log-softmax of one logit in each row. It takes the logits [rows, vocab], and those ones
// [rows, 1].
const Fused& log_probability() {
  static const Fused kFormula = [] {
    const ReduceOptions each_row{.axes = {1}, .keepdims = true};
    const Expr logits = Expr::argument(0);
    const Expr top = logits.max(each_row);
    return Fused("Model.score", 2,
                 {Expr::argument(1) - top - log(exp(logits - top).sum(each_row))});
  }();
  return kFormula;
}

}  // namespace

Scorer::Scorer(const Context& context, std::span<const std::vector<int32_t>> sequences,
               int64_t most_rows)
    : context_(context), most_rows_(most_rows) {
  for (const std::span<const int32_t> tokens : sequences) {
    inputs_.push_back(tokens.first(std::max<size_t>(tokens.size(), 1) - 1));
    std::ranges::copy(tokens.last(inputs_.back().size()), std::back_inserter(targets_));
  }
  host_scores_.resize(targets_.size());
}

void Scorer::allocate(int64_t vocab) {
  scores_ = Array::allocate(context_, DType::kF32, {std::ssize(targets_), 1});
  places_ = Array::allocate(context_, DType::kI64, {most_rows_});
  picked_ = Array::allocate(context_, DType::kF32, {most_rows_, 1});
  const Tensor most_logits(nullptr, DType::kF32, {most_rows_, vocab}, context_.device());
  const size_t bytes = log_probability().scratch(context_, {most_logits, picked_.view});
  scratch_ = Array::allocate(context_, DType::kU8, {static_cast<int64_t>(bytes)});
}

void Scorer::take(int64_t first, const Tensor& logits) {
  const int64_t count = logits.size(0);
  const int64_t vocab = logits.size(1);
  if (!scores_.owner) allocate(vocab);
  // Each target's logit is looked up in the logits as one long column.
  std::vector<int64_t> offsets(count);
  for (int64_t row = 0; row < count; ++row) offsets[row] = row * vocab + targets_[first + row];
  const Tensor ids = places_.view.slice(0, 0, count);
  const Tensor picked = picked_.view.slice(0, 0, count);
  upload(context_, offsets.data(), ids);
  embedding(context_, {logits.data(), DType::kF32, {logits.elements(), 1}, logits.device()}, ids,
            picked);
  log_probability()(context_, {logits, picked}, {scores_.view.slice(0, first, first + count)},
                    scratch_.bytes());
  if (first + count == std::ssize(targets_)) download(context_, scores_.view, host_scores_.data());
}

std::vector<std::vector<float>> Scorer::results() const {
  std::vector<std::vector<float>> results;
  auto next = host_scores_.begin();
  for (const std::span<const int32_t> tokens : inputs_) {
    results.emplace_back(next, next + std::ssize(tokens));
    next += std::ssize(tokens);
  }
  return results;
}

}  // namespace trine
