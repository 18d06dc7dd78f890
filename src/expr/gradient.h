// Reverse-mode differentiation of a formula. The backward pass is another formula, which holds for
// every shape and can itself be differentiated. It recomputes the forward values instead of saving
// them. Where a function is not differentiable, as abs is at 0, it uses PyTorch's subgradient.
#pragma once

#include <optional>
#include <vector>

#include "expr/graph.h"

namespace trine {

struct Gradient {
  // The backward graph. It takes the forward arguments, followed by the gradients of the chosen
  // results.
  Graph graph;
  // Result i of the graph is the gradient of forward argument arguments[i], and has that argument's
  // shape and dtype.
  std::vector<int> arguments;
};

// Differentiates the chosen `results` with respect to the chosen `arguments`. An argument that no
// gradient reaches is left out, and if that is all of them, nothing is returned.
std::optional<Gradient> differentiate(const Graph& graph, const std::vector<int>& arguments,
                                      const std::vector<int>& results);

}  // namespace trine
