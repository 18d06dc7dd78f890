// A formula as a list of distinct nodes, and their shapes and types in one call.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "expr/node.h"

namespace trine {

struct Graph {
  struct Node {
    auto operator<=>(const Node&) const = default;

    Operation operation;
    std::array<int, 3> inputs{};  // Earlier nodes.
  };

  // Equal subexpressions become one node.
  Graph(std::string graph_name, int argument_count, const std::vector<Expr>& expressions);

  std::string name;
  int arguments;
  std::vector<Node> nodes;
  std::vector<int> results;
};

struct NodeType {
  Dims shape;
  std::optional<DType> dtype;  // None for a number, which takes the type of whatever it meets.
  unsigned reduced_axes = 0;   // Of a reduction: a bit for each axis of its input.
};

// One for each node. Throws where the arguments do not fit the formula.
std::vector<NodeType> infer_types(const Graph& graph, const std::vector<FusedArgument>& arguments);

}  // namespace trine
