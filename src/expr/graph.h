// A formula as a topologically sorted list of nodes, and the inference of their shapes and dtypes
// for one call.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "expr/node.h"

namespace trine {

struct Graph {
  struct Node {
    auto operator<=>(const Node&) const = default;

    Operation operation;
    std::array<int, 3> inputs{};  // The indices of earlier nodes.
  };

  // Flattens the expressions, and eliminates common subexpressions.
  Graph(std::string graph_name, int argument_count, const std::vector<Expr>& expressions,
        int max_nodes = kMaxNodes);

  std::string name;
  int arguments;
  std::vector<Node> nodes;
  std::vector<int> results;
  // Bit i marks argument i as weakly typed: like a scalar, it takes no part in dtype promotion,
  // even if it is passed as a tensor.
  uint64_t weak_arguments = 0;
};

struct NodeType {
  Dims shape;
  // Empty for a weakly typed value, which takes the dtype of whatever it is combined with.
  std::optional<DType> dtype;
  // For a reduction, a kCount or a kIndex, a bit mask of the input axes that it covers.
  unsigned reduced_axes = 0;
  bool is_number = false;   // It is made of scalars alone.
  bool is_integer = false;  // It is computed from signed integers, and from no float tensor.
};

// The middle of the message that refuses an argument's dtype.
inline constexpr const char* kArgumentDtypes =
    " must be f32, f16, bf16, i8, u8, i32, i64 or bool, got ";

// Returns the shape and dtype of every node. Throws if the arguments do not fit the formula.
std::vector<NodeType> infer_types(const Graph& graph, const std::vector<FusedArgument>& arguments);

// The same inference with symbolic shapes. Each negative size names an unknown size other than 1.
// Where broadcasting needs two sizes to match, the pair is added to `equal`, and the result is
// valid only if every such pair turns out equal.
using SizePairs = std::vector<std::pair<int64_t, int64_t>>;
std::vector<NodeType> infer_types(const Graph& graph, const std::vector<NodeType>& arguments,
                                  SizePairs& equal);

}  // namespace trine
