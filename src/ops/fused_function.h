// The implementation of Fused: its graph, and a cache of plans for the calls that it has seen.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <utility>
#include <vector>

#include "expr/graph.h"
#include "expr/schedule.h"

namespace trine::detail {

// The schedule and the prepared kernels for one call. They can be reused for any tensors with the
// same dtypes, shapes, strides and alignment.
struct FusedPlan {
  // The scratch that the caller must provide, including the slack for alignment.
  size_t scratch_bytes() const;

  Schedule schedule;
  std::vector<std::unique_ptr<FusedProgram>> programs{};
  std::vector<bool> is_index{};  // For each result, whether it is int32.
  // Scratch holds the temporaries, followed by a workspace that the kernels use in turn.
  std::vector<size_t> offsets{};  // Of each temporary, and last of the workspace.
  size_t working_bytes = 0;
};

class FusedFunction {
 public:
  static const FusedFunction& of(const Fused& fused) { return *fused.function_; }
  static Fused wrap(Graph graph);

  explicit FusedFunction(Graph graph) : graph_(std::move(graph)) {}

  const Graph& graph() const { return graph_; }
  std::shared_ptr<const FusedPlan> plan(const Context& context,
                                        const std::vector<FusedArgument>& arguments,
                                        const std::vector<Tensor>& outputs) const;
  void run(const Context& context, const FusedPlan& plan,
           const std::vector<FusedArgument>& arguments, const std::vector<Tensor>& outputs,
           Scratch scratch) const;

 private:
  FusedPlan make_plan(const Context& context, const std::vector<FusedArgument>& arguments,
                      const std::vector<Tensor>& outputs) const;

  Graph graph_;
  mutable std::mutex mutex_;
  mutable std::map<std::pmr::vector<int64_t>, std::shared_ptr<const FusedPlan>> plans_;
};

// The names of tensors in error messages, such as "argument 3" and "out[1]".
const char* argument_name(int index);
const char* output_name(int index);

}  // namespace trine::detail
