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

// Appends an expression's nodes to a graph in post-order. A node that equals an earlier one is not
// added again, which eliminates common subexpressions.
class Flattener {
 public:
  Flattener(Graph& graph, int max_nodes) : graph_(graph), max_nodes_(max_nodes) {}

  int add(const ExprNode& source) {
    if (const auto seen = by_address_.find(&source); seen != by_address_.end()) return seen->second;
    Graph::Node node{source.operation};
    for (int i = 0; i < source.operation.input_count(); ++i)
      node.inputs[i] = add(*source.inputs[i]);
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
    if (std::ssize(graph_.nodes) > max_nodes_) {
      fail(graph_.name, ": a fused expression may have at most ", max_nodes_, " nodes");
    }
    return place->second;
  }

  Graph& graph_;
  int max_nodes_;
  std::unordered_map<const ExprNode*, int> by_address_;
  std::map<Graph::Node, int> by_value_;
};

std::optional<DType> promote(std::optional<DType> a, std::optional<DType> b) {
  if (!b || !is_float(*b)) return a;
  if (!a) return b;
  return a == b ? a : DType::kF32;
}

class Inference {
 public:
  Inference(const Graph& graph, const std::vector<NodeType>& arguments, SizePairs& equal)
      : graph_(graph), arguments_(arguments), equal_(equal) {}

  std::vector<NodeType> run() && {
    types_.reserve(graph_.nodes.size());
    for (const Graph::Node& node : graph_.nodes) types_.push_back(type_of(node));
    return std::move(types_);
  }

 private:
  NodeType type_of(const Graph::Node& node) {
    const auto& [operation, inputs] = node;
    if (operation.op == Op::kArgument) return argument(operation.argument);
    if (operation.shaping == Shaping::kSumTo)
      return summed_to(types_[inputs[0]], types_[inputs[1]]);
    if (operation.shaping == Shaping::kUnsqueeze) return unsqueezed(operation, types_[inputs[0]]);
    if (operation.shaping == Shaping::kCount) {
      const Dims& shape = types_[inputs[0]].shape;
      return {{}, std::nullopt, axis_bits(operation, shape, shape.size()), true};
    }
    if (operation.shaping == Shaping::kIndex) return indices(operation, types_[inputs[0]].shape);
    if (is_reduction(operation.op)) return reduced(operation, types_[inputs[0]]);

    const Op op = operation.op;
    NodeType type{.shape = {}, .dtype = {}, .is_number = true};
    for (int i = 0; i < operation.input_count(); ++i) {
      const NodeType& input = types_[inputs[i]];
      type.shape = broadcast(op, type.shape, input.shape);
      if (op == Op::kWhere && i == 0) continue;
      type.dtype = promote(type.dtype, input.dtype);
      type.is_number = type.is_number && input.is_number;
      type.is_integer = type.is_integer || input.is_integer;
    }
    if (is_logical(op) && type.is_integer) {
      fail<Error::Kind::kType>(graph_.name,
                               ": & | and ~ are logical and not bitwise, so they take ",
                               "no integers; compare those first, as in mask != 0");
    }
    type.is_integer = type.is_integer && !type.dtype && !is_comparison(op);
    if (op == Op::kCast) {
      type = {type.shape, operation.dtype, 0, false, operation.dtype == DType::kI32};
    }
    // Tensor's constructor throws if the broadcast shape is so large that its element count could
    // overflow.
    if (std::ranges::all_of(type.shape, [](int64_t size) { return size >= 0; })) {
      static_cast<void>(Tensor(nullptr, DType::kF32, type.shape));
    }
    return type;
  }

  NodeType argument(int index) const {
    NodeType type = arguments_[index];
    if (type.dtype == DType::kF8E4M3) {
      fail<Error::Kind::kType>(graph_.name, ": argument ", index, kArgumentDtypes, *type.dtype);
    }
    type.is_number = !type.dtype || (graph_.weak_arguments >> index & 1U) != 0;
    type.is_integer = type.dtype && !is_float(*type.dtype) && type.dtype != DType::kU8;
    if (type.is_number || !is_float(*type.dtype)) type.dtype.reset();
    return type;
  }

  NodeType indices(const Operation& operation, const Dims& shape) const {
    const NodeType type{shape, std::nullopt, axis_bits(operation, shape, shape.size())};
    double count = 1;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if ((type.reduced_axes >> axis & 1U) != 0 && shape[axis] >= 0) count *= double(shape[axis]);
    }
    if (count > kMaxIndices) {
      fail(graph_.name, ": argmax chooses among at most ", kMaxIndices,
           " elements, got more in the shape ", shape);
    }
    return type;
  }

  Dims broadcast(Op op, const Dims& a, const Dims& b) {
    Dims shape = a.size() >= b.size() ? a : b;
    const Dims& shorter = a.size() >= b.size() ? b : a;
    for (int axis = 0; axis < shorter.size(); ++axis) {
      int64_t& size = shape[shape.size() - shorter.size() + axis];
      if (size == 1) size = shorter[axis];
      if (shorter[axis] == 1 || shorter[axis] == size) continue;
      if (size >= 0 && shorter[axis] >= 0) {
        fail(graph_.name, ": the shapes ", a, " and ", b, " do not broadcast, in ", name_of(op));
      }
      equal_.emplace_back(size, shorter[axis]);
    }
    return shape;
  }

  unsigned axis_bits(const Operation& operation, const Dims& input_shape, int rank) const {
    unsigned bits = operation.axes.empty() ? ~0U : 0U;
    for (const int axis : operation.axes) {
      if (axis < -rank || axis >= rank) {
        fail(graph_.name, ": ", name_of(operation.op), " over axis ", axis, ", which the shape ",
             input_shape, " does not have");
      }
      const unsigned bit = 1U << static_cast<unsigned>((axis + rank) % rank);
      if ((bits & bit) != 0) {
        fail(graph_.name, ": ", name_of(operation.op), " names axis ", axis, " twice");
      }
      bits |= bit;
    }
    return bits;
  }

  NodeType reduced(const Operation& operation, const NodeType& input) const {
    const int rank = input.shape.size();
    const bool adds = operation.op == Op::kSum || operation.op == Op::kMean;
    NodeType type{{}, adds ? DType::kF32 : input.dtype, axis_bits(operation, input.shape, rank)};
    for (int axis = 0; axis < rank; ++axis) {
      const bool joined = (type.reduced_axes >> axis & 1U) != 0;
      if (joined && !adds && input.shape[axis] == 0) {
        fail(graph_.name, ": ", name_of(operation.op), " over the empty axis ", axis, " of ",
             input.shape);
      }
      if (!joined || operation.keepdims) type.shape.push_back(joined ? 1 : input.shape[axis]);
    }
    type.is_number = !adds && input.is_number;
    return type;
  }

  NodeType summed_to(const NodeType& input, const NodeType& model) {
    if (broadcast(Op::kSum, input.shape, model.shape) != input.shape) {
      fail(graph_.name, ": the shape ", input.shape, " does not sum to ", model.shape);
    }
    NodeType type{model.shape, model.dtype};
    const int added = input.shape.size() - model.shape.size();
    for (int axis = 0; axis < input.shape.size(); ++axis) {
      if (axis < added || model.shape[axis - added] == 1) type.reduced_axes |= 1U << axis;
    }
    return type;
  }

  NodeType unsqueezed(const Operation& operation, const NodeType& input) const {
    if (operation.axes.empty()) return {input.shape, DType::kF32};
    const int rank = input.shape.size() + static_cast<int>(operation.axes.size());
    if (rank > kMaxRank) fail(graph_.name, ": a value may have at most ", kMaxRank, " axes");
    const unsigned added = axis_bits(operation, input.shape, rank);
    NodeType type{{}, DType::kF32};
    for (int axis = 0, next = 0; axis < rank; ++axis) {
      type.shape.push_back((added >> axis & 1U) != 0 ? 1 : input.shape[next++]);
    }
    return type;
  }

  const Graph& graph_;
  const std::vector<NodeType>& arguments_;
  SizePairs& equal_;
  std::vector<NodeType> types_;
};

}  // namespace

Graph::Graph(std::string graph_name, int argument_count, const std::vector<Expr>& expressions,
             int max_nodes)
    : name(std::move(graph_name)), arguments(argument_count) {
  if (arguments < 0 || arguments > kMaxArguments) {
    fail(name, ": a fused expression takes at most ", kMaxArguments, " arguments, got ", arguments);
  }
  if (expressions.empty() || expressions.size() > kMaxResults) {
    fail(name, ": a fused expression has 1 to ", kMaxResults, " results, got ", expressions.size());
  }
  Flattener flattener(*this, max_nodes);
  for (const Expr& expression : expressions)
    results.push_back(flattener.add(ExprNode::of(expression)));
}

std::vector<NodeType> infer_types(const Graph& graph, const std::vector<FusedArgument>& arguments) {
  std::vector<NodeType> types(arguments.size());
  for (size_t i = 0; i < types.size(); ++i) {
    const auto* tensor = std::get_if<Tensor>(&arguments[i]);
    if (tensor != nullptr) types[i] = {tensor->shape(), tensor->dtype()};
  }
  SizePairs none;
  return infer_types(graph, types, none);
}

std::vector<NodeType> infer_types(const Graph& graph, const std::vector<NodeType>& arguments,
                                  SizePairs& equal) {
  if (std::ssize(arguments) != graph.arguments) {
    fail(graph.name, ": takes ", graph.arguments, " arguments, got ", arguments.size());
  }
  return Inference(graph, arguments, equal).run();
}

}  // namespace trine
