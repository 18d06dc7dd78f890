#include "expr/graph.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "core/fail.h"
#include "core/floats.h"

namespace trine {
namespace {

using detail::ExprNode;

class Flattener {
 public:
  explicit Flattener(Graph& graph) : graph_(graph) {}

  int add(const ExprNode& source) {
    if (const auto seen = by_address_.find(&source); seen != by_address_.end()) return seen->second;
    Graph::Node node{source.operation};
    for (int i = 0; i < arity_of(source.operation.op); ++i) node.inputs[i] = add(*source.inputs[i]);
    return by_address_[&source] = intern(node);
  }

 private:
  int intern(const Graph::Node& node) {
    const Operation& operation = node.operation;
    if (operation.op == Op::kArgument &&
        (operation.argument < 0 || operation.argument >= graph_.arguments)) {
      fail(graph_.name, ": uses argument ", operation.argument, " but takes ", graph_.arguments);
    }
    const auto [place, is_new] = by_value_.emplace(node, static_cast<int>(graph_.nodes.size()));
    if (is_new) graph_.nodes.push_back(node);
    if (graph_.nodes.size() > kMaxNodes) {
      fail(graph_.name, ": a fused expression may have at most ", kMaxNodes, " nodes");
    }
    return place->second;
  }

  Graph& graph_;
  std::unordered_map<const ExprNode*, int> by_address_;
  std::map<Graph::Node, int> by_value_;
};

Dims broadcast(const Graph& graph, Op op, const Dims& a, const Dims& b) {
  Dims shape = a.size() >= b.size() ? a : b;
  const Dims& shorter = a.size() >= b.size() ? b : a;
  for (int axis = 0; axis < shorter.size(); ++axis) {
    int64_t& size = shape[shape.size() - shorter.size() + axis];
    if (size == 1) size = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != size) {
      fail(graph.name, ": the shapes ", a, " and ", b, " do not broadcast, in ", name_of(op));
    }
  }
  return shape;
}

std::optional<DType> promote(std::optional<DType> a, std::optional<DType> b) {
  if (!a || !b) return a ? a : b;
  return a == b ? a : DType::kF32;
}

NodeType argument_type(const Graph& graph, int index, const FusedArgument& argument) {
  const auto* tensor = std::get_if<Tensor>(&argument);
  if (tensor == nullptr) return {};
  if (!is_float(tensor->dtype())) {
    fail<Error::Kind::kType>(graph.name, ": argument ", index, " must be f32, f16 or bf16, got ",
                             tensor->dtype());
  }
  return {tensor->shape(), tensor->dtype()};
}

NodeType reduction_type(const Graph& graph, const Operation& operation, const NodeType& input) {
  const int rank = input.shape.size();
  const bool adds = operation.op == Op::kSum || operation.op == Op::kMean;
  NodeType type{{}, adds ? DType::kF32 : input.dtype, operation.axes.empty() ? ~0U : 0U};
  for (const int axis : operation.axes) {
    if (axis < -rank || axis >= rank) {
      fail(graph.name, ": ", name_of(operation.op), " over axis ", axis, ", which the shape ",
           input.shape, " does not have");
    }
    const unsigned bit = 1U << static_cast<unsigned>((axis + rank) % rank);
    if ((type.reduced_axes & bit) != 0) {
      fail(graph.name, ": ", name_of(operation.op), " names axis ", axis, " twice");
    }
    type.reduced_axes |= bit;
  }
  for (int axis = 0; axis < rank; ++axis) {
    const bool reduced = (type.reduced_axes >> axis & 1U) != 0;
    if (reduced && !adds && input.shape[axis] == 0) {
      fail(graph.name, ": ", name_of(operation.op), " over the empty axis ", axis, " of ",
           input.shape);
    }
    if (!reduced || operation.keepdims) type.shape.push_back(reduced ? 1 : input.shape[axis]);
  }
  return type;
}

}  // namespace

Graph::Graph(std::string graph_name, int argument_count, const std::vector<Expr>& expressions)
    : name(std::move(graph_name)), arguments(argument_count) {
  if (arguments < 0 || arguments > kMaxArguments) {
    fail(name, ": a fused expression takes at most ", kMaxArguments, " arguments, got ", arguments);
  }
  if (expressions.empty() || expressions.size() > kMaxResults) {
    fail(name, ": a fused expression has 1 to ", kMaxResults, " results, got ", expressions.size());
  }
  Flattener flattener(*this);
  for (const Expr& expression : expressions)
    results.push_back(flattener.add(ExprNode::of(expression)));
}

std::vector<NodeType> infer_types(const Graph& graph, const std::vector<FusedArgument>& arguments) {
  if (std::ssize(arguments) != graph.arguments) {
    fail(graph.name, ": takes ", graph.arguments, " arguments, got ", arguments.size());
  }
  std::vector<NodeType> types;
  types.reserve(graph.nodes.size());
  for (const auto& [operation, inputs] : graph.nodes) {
    NodeType type;
    if (operation.op == Op::kArgument) {
      type = argument_type(graph, operation.argument, arguments[operation.argument]);
    } else if (is_reduction(operation.op)) {
      type = reduction_type(graph, operation, types[inputs[0]]);
    } else {
      for (int i = 0; i < arity_of(operation.op); ++i) {
        const NodeType& input = types[inputs[i]];
        type.shape = broadcast(graph, operation.op, type.shape, input.shape);
        if (operation.op != Op::kWhere || i > 0) type.dtype = promote(type.dtype, input.dtype);
      }
      if (operation.op == Op::kCast) type.dtype = operation.dtype;
      // Refuses a broadcast so large that counts would overflow.
      static_cast<void>(Tensor(nullptr, DType::kF32, type.shape));
    }
    types.push_back(type);
  }
  return types;
}

}  // namespace trine
