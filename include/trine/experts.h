// The linear layer of a mixture of experts, in which each group of rows has its own weight.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "trine/linear.h"

namespace trine {

namespace detail {
struct StackedWeight;
}

// An immutable copy of E weights, one for each expert. They lie on the context's device, and have
// one shape [N, K] that is not empty. Integer weights also have the same bits, and dense ones the
// same dtype. Their scales may differ in form: the stack takes the largest groups that suit them
// all. Copies share the memory.
//
// Making one allocates memory and synchronises, so do it before capturing a CUDA graph.
class TRINE_API WeightStack {
 public:
  static WeightStack of(const Context& context, std::span<const TernaryWeight> weights);
  static WeightStack of(const Context& context, std::span<const IntWeight> weights);
  static WeightStack of(const Context& context, std::span<const Tensor> weights);

  // [E, N, K]
  Dims shape() const;
  // The memory that the stack takes, including scales, offsets and padding.
  size_t nbytes() const;
  Device device() const;

 private:
  friend struct detail::StackedWeight;
  explicit WeightStack(detail::StackedWeight stacked);

  std::shared_ptr<const detail::StackedWeight> stacked_;
};

struct GroupedLinearOptions {
  Activations activations = Activations::kFloat;  // Dense weights take only floats.
};

// Multiplies rows starts[e] to starts[e + 1] of x [M, K] by weight e, as linear does, into the same
// rows of out [M, N]. starts is int32 or int64 [E + 1], and rises from 0 to at most M. A group may
// be empty, and the rows after the last group give 0. The host never reads starts on a GPU, so a
// CUDA graph can replay the call with other groups.
TRINE_API void grouped_linear(const Context& context, const Tensor& x, const WeightStack& weights,
                              const Tensor& starts, const Tensor& out, Scratch scratch,
                              const GroupedLinearOptions& options = {});

// The bytes of scratch that grouped_linear needs for this x, or any x with fewer rows, whatever the
// groups. The data of x is not read.
TRINE_API size_t grouped_linear_scratch(const Context& context, const Tensor& x,
                                        const WeightStack& weights,
                                        const GroupedLinearOptions& options = {});

}  // namespace trine
