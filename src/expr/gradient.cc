#include "expr/gradient.h"

#include <algorithm>
#include <bit>
#include <numbers>
#include <utility>

#include "core/fail.h"

namespace trine {
namespace {

using detail::ExprNode;

// One step of the backward pass: a node y, its inputs, and the incoming gradient g, which has the
// shape of y.
struct Step {
  const Operation& operation;
  const std::vector<Expr>& inputs;
  const Expr& y;
  const Expr& g;
};

bool is_constant(const Expr& x) {
  const Operation& operation = ExprNode::of(x).operation;
  return operation.op == Op::kConstant && operation.shaping == Shaping::kNone;
}

bool passes_gradient(Op op, int input) {
  if (op == Op::kWhere) return input > 0;
  return !is_comparison(op) && !is_logical(op) && op != Op::kStopGradient;
}

Expr through_reduction(const Step& step) {
  const Expr& x = step.inputs[0];
  const std::vector<int>& axes = step.operation.axes;
  if (step.operation.shaping == Shaping::kSumTo) return broadcast_to(step.g, x);
  const auto lined_up = [&](const Expr& value) {
    return step.operation.keepdims || axes.empty() ? value : unsqueeze(value, axes);
  };
  const Expr g = lined_up(step.g);
  if (step.operation.op == Op::kSum) return broadcast_to(g, x);
  if (step.operation.op == Op::kMean) return broadcast_to(g / element_count(x, axes), x);
  const Expr chosen = x == lined_up(step.y);
  return g / chosen.sum({axes, true}) * chosen;  // Tied extremes share the gradient evenly.
}

// A value as the forward pass saw it. Comparing it with a number then rounds neither.
Expr unrounded(const Expr& x) { return is_constant(x) ? x : x.astype(DType::kF32); }

Expr through_power(const Step& step, int input) {
  const Expr& base = step.inputs[0];
  const Expr& exponent = step.inputs[1];
  if (input == 1)
    return step.g *
           where((unrounded(base) == 0) * (unrounded(exponent) >= 0), 0, step.y * log(base));
  // exponent - 1 is folded for a constant, because pow has cheaper forms for common constant
  // exponents.
  const Expr lower =
      is_constant(exponent)
          ? Expr(std::bit_cast<float>(ExprNode::of(exponent).operation.constant_bits) - 1)
          : exponent - 1;
  return where(unrounded(exponent) == 0, 0, step.g * (exponent * pow(base, lower)));
}

// The share of a in maximum(a, b), which is also that of b in minimum(a, b).
Expr through_larger(const Expr& a, const Expr& b, const Expr& g) {
  return where(unrounded(a) < unrounded(b), 0, where(unrounded(a) == unrounded(b), 0.5F * g, g));
}

Expr through_clamp(const Step& step, int input) {
  const Expr& x = step.inputs[0];
  const Expr& low = step.inputs[1];
  const Expr& high = step.inputs[2];
  if (input == 0) return where((x >= low) & (x <= high), step.g, 0);
  return where(input == 1 ? (x < low) & (low < high) : (x > high) | (high < low), step.g, 0);
}

// The vector-Jacobian product for one input: this node's contribution to that input's gradient, in
// the input's shape.
Expr share_of(const Step& step, int input) {
  const Expr& x = step.inputs[input];
  const Expr& other = step.inputs[step.inputs.size() - 1 - input];
  const Expr& y = step.y;
  const Expr& g = step.g;
  if (is_reduction(step.operation.op)) return through_reduction(step);
  if (step.operation.shaping == Shaping::kUnsqueeze) {
    return step.operation.axes.empty() ? g : g.sum({step.operation.axes});
  }
  const bool keeps_shape = std::ranges::all_of(step.inputs, [&](const Expr& one) {
    return is_constant(one) || &ExprNode::of(one) == &ExprNode::of(x);
  });
  const auto summed = [&](const Expr& value) { return keeps_shape ? value : sum_to(value, x); };
  switch (step.operation.op) {
    case Op::kNeg: return -g;
    case Op::kAbs: return g * ((unrounded(x) > 0) - (unrounded(x) < 0));
    case Op::kSign:
    case Op::kRound:
    case Op::kFloor:
    case Op::kCeil: return broadcast_to(0, x);
    case Op::kExp: return g * y;
    case Op::kExpm1: return g * exp(x);
    case Op::kLog1p: return g / (1 + x);
    case Op::kSin: return g * cos(x);
    case Op::kCos: return -g * sin(x);
    case Op::kLog: return g / x;
    case Op::kSqrt: return g / (2 * y);
    case Op::kRsqrt: return -0.5F * g * y * y * y;
    case Op::kTanh: return g * (1 - y * y);
    case Op::kSigmoid: return g * (1 - y) * y;
    case Op::kErf: return g * (2 * std::numbers::inv_sqrtpi_v<float> * exp(-(x * x)));
    case Op::kSub: return input == 0 ? summed(g) : -summed(g);
    case Op::kMul: return summed(g * other);
    case Op::kDiv: return input == 0 ? summed(g / other) : -summed(g * y) / x;
    case Op::kPow: return summed(through_power(step, input));
    case Op::kMaximum: return summed(through_larger(x, other, g));
    case Op::kMinimum: return summed(through_larger(other, x, g));
    case Op::kClamp: return summed(through_clamp(step, input));
    case Op::kWhere:
      return summed(input == 1 ? where(step.inputs[0], g, 0) : where(step.inputs[0], 0, g));
    case Op::kAdd:
    case Op::kCast: return summed(g);  // A cast's gradient is straight-through.
    case Op::kConstant:
    case Op::kArgument:
    case Op::kLoad:
    case Op::kLess:
    case Op::kLessEqual:
    case Op::kEqual:
    case Op::kNotEqual:
    case Op::kNot:
    case Op::kAnd:
    case Op::kOr:
    case Op::kStopGradient:
    case Op::kSum:
    case Op::kMean:
    case Op::kMax:
    case Op::kMin: break;
  }
  fail(name_of(step.operation.op), " has no elementwise gradient");
}

class Backward {
 public:
  Backward(const Graph& graph, const std::vector<int>& arguments)
      : graph_(graph), gradients_(graph.nodes.size()) {
    for (const Graph::Node& node : graph.nodes) {
      const Operation& operation = node.operation;
      values_.push_back(ExprNode::make(operation, inputs_of(node)));
      bool wanted =
          operation.op == Op::kArgument && std::ranges::count(arguments, operation.argument) > 0;
      for (int i = 0; i < arity_of(operation.op); ++i) wanted = wanted || flows_to(node, i);
      wanted_.push_back(wanted);
    }
  }

  // Returns (argument, gradient) for each chosen argument that a gradient reaches.
  std::vector<std::pair<int, Expr>> run(const std::vector<int>& results) && {
    for (int i = 0; i < std::ssize(results); ++i) {
      add(graph_.results.at(results[i]), Expr::argument(graph_.arguments + i));
    }
    std::vector<std::pair<int, Expr>> found;
    for (auto id = static_cast<int>(values_.size()) - 1; id >= 0; --id) {
      const std::optional<Expr>& g = gradients_[id];
      if (!wanted_[id] || !g) continue;
      const Graph::Node& node = graph_.nodes[id];
      if (node.operation.op == Op::kArgument) {
        found.emplace_back(node.operation.argument, sum_to(*g, values_[id]));
      }
      const std::vector<Expr> inputs = inputs_of(node);
      for (int i = 0; i < arity_of(node.operation.op); ++i) {
        if (!flows_to(node, i)) continue;
        add(node.inputs[i], share_of({node.operation, inputs, values_[id], *g}, i));
      }
    }
    return found;
  }

 private:
  std::vector<Expr> inputs_of(const Graph::Node& node) const {
    std::vector<Expr> inputs;
    inputs.reserve(node.inputs.size());
    for (int i = 0; i < node.operation.input_count(); ++i)
      inputs.push_back(values_[node.inputs[i]]);
    return inputs;
  }

  bool flows_to(const Graph::Node& node, int input) const {
    return wanted_[node.inputs[input]] && passes_gradient(node.operation.op, input);
  }

  void add(int node, const Expr& share) {
    std::optional<Expr>& total = gradients_[node];
    total = total ? *total + share : share;
  }

  const Graph& graph_;
  // These three are indexed by node.
  std::vector<Expr> values_;
  std::vector<bool> wanted_;  // Whether a gradient can flow from the node to a chosen argument.
  std::vector<std::optional<Expr>> gradients_;
};

}  // namespace

std::optional<Gradient> differentiate(const Graph& graph, const std::vector<int>& arguments,
                                      const std::vector<int>& results) {
  const std::string name = graph.name + ".backward";
  std::vector<int> reached;
  std::vector<Expr> gradients;
  try {
    for (const auto& [argument, gradient] : Backward(graph, arguments).run(results)) {
      reached.push_back(argument);
      gradients.push_back(gradient);
    }
  } catch (const Error&) {
    fail(name, ": the gradient would be a chain of over ", kMaxNodes, " steps; split the function");
  }
  if (reached.empty()) return std::nullopt;
  const int count = graph.arguments + static_cast<int>(results.size());
  if (count > kMaxArguments || reached.size() > kMaxResults) {
    fail(name, ": needs at most ", kMaxArguments, " arguments and results together, and at most ",
         kMaxResults, " arguments that want a gradient, got ", count, " and ", reached.size());
  }
  return Gradient{Graph(name, count, gradients, kMaxDerivedNodes), reached};
}

}  // namespace trine
