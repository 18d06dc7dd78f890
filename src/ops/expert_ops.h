// The ops of a mixture of experts. Like those of decoder_ops.h, each takes a Launcher.
#pragma once

#include <cstddef>

#include "ops/stacked_weight.h"

namespace trine {

void grouped_linear(const Launcher& to, const Tensor& x, const StackedWeight& weights,
                    const Tensor& starts, const Tensor& out, Scratch scratch,
                    const GroupedLinearOptions& options = {});
size_t grouped_linear_scratch(const Context& context, const Tensor& x, const StackedWeight& weights,
                              const GroupedLinearOptions& options = {});

// Where a batch's tokens go. Each (token, choice) pair has one row of the grouped products, and the
// rows are sorted by expert. All four tensors are dense.
struct Routes {
  Tensor shares;      // f32 [tokens, chosen]: what each choice's result counts for.
  Tensor rows;        // int32 [tokens, chosen]
  Tensor row_tokens;  // int32 [tokens * chosen]
  Tensor starts;      // int32 [experts + 1], as grouped_linear takes it.
};

// Sends each token to the experts with the largest of its dense f32 logits [tokens, experts], and
// of equal ones to the first. The shares are the logits' softmax, which is over the chosen experts
// alone if `normalised`.
void route(const Launcher& to, const Tensor& logits, bool normalised, const Routes& routes);

// Adds to each token's row of the f32 `sum` its rows of results [tokens * chosen, width], times
// their shares. The rows of both are contiguous.
void mix(const Launcher& to, const Tensor& results, const Routes& routes, const Tensor& sum);

}  // namespace trine
