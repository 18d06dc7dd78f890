#include "trine/expr.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "core/fail.h"
#include "core/floats.h"
#include "expr/node.h"

namespace trine {
namespace {

using detail::ExprNode;

template <class... Inputs>
Expr call(Op op, const Inputs&... inputs) {
  return elementwise(op, std::array<Expr, sizeof...(inputs)>{inputs...});
}

// Strength reduction: common constant exponents become cheaper ops than a general power.
Expr power(const Expr& base, const Expr& exponent) {
  if (const Operation& known = ExprNode::of(exponent).operation; known.op == Op::kConstant) {
    const auto value = std::bit_cast<float>(known.constant_bits);
    if (value == -1) return 1 / base;
    if (value == 0.5F) return sqrt(base);
    if (value == 1) return base;
    if (value == 2) return base * base;
    if (value == 3) return base * base * base;
    if (value == 4) return base * base * (base * base);
  }
  return ExprNode::make({Op::kPow}, std::array{base, exponent});
}

}  // namespace

Expr ExprNode::make(Operation operation, std::span<const Expr> inputs) {
  ExprNode node{std::move(operation)};
  for (size_t i = 0; i < inputs.size(); ++i) {
    node.inputs.at(i) = inputs[i].node_;
    node.depth = std::max(node.depth, inputs[i].node_->depth + 1);
  }
  // The limit also bounds the stack depth of every recursion over a graph, including its
  // destructor's.
  if (node.depth > kMaxNodes) fail("a fused expression may have at most ", kMaxNodes, " nodes");
  return Expr(std::make_shared<const ExprNode>(std::move(node)));
}

Expr elementwise(Op op, std::span<const Expr> inputs) {
  return op == Op::kPow ? power(inputs[0], inputs[1]) : ExprNode::make({op}, inputs);
}

Expr reduce(Op op, const Expr& x, const ReduceOptions& options) {
  return ExprNode::make({.op = op, .axes = options.axes, .keepdims = options.keepdims}, {&x, 1});
}

Expr sum_to(const Expr& x, const Expr& model) {
  return ExprNode::make({.op = Op::kSum, .shaping = Shaping::kSumTo}, std::array{x, model});
}

Expr broadcast_to(const Expr& x, const Expr& model) {
  return ExprNode::make({.op = Op::kCast, .shaping = Shaping::kBroadcast}, std::array{x, model});
}

Expr unsqueeze(const Expr& x, const std::vector<int>& axes) {
  return ExprNode::make({.op = Op::kCast, .axes = axes, .shaping = Shaping::kUnsqueeze}, {&x, 1});
}

Expr element_count(const Expr& model, const std::vector<int>& axes) {
  return ExprNode::make({.axes = axes, .shaping = Shaping::kCount}, {&model, 1});
}

Expr::Expr(std::shared_ptr<const ExprNode> node) : node_(std::move(node)) {}

Expr::Expr(float constant)
    : Expr(ExprNode::make({.constant_bits = std::bit_cast<uint32_t>(constant)}, {})) {}

Expr Expr::argument(int index) {
  return ExprNode::make({.op = Op::kArgument, .argument = index}, {});
}

Expr Expr::astype(DType dtype) const {
  if (!is_float(dtype))
    fail<Error::Kind::kType>("astype: dtype must be f32, f16 or bf16, got ", dtype);
  return ExprNode::make({.op = Op::kCast, .dtype = dtype}, {this, 1});
}

Expr Expr::sum(const ReduceOptions& options) const { return reduce(Op::kSum, *this, options); }
Expr Expr::mean(const ReduceOptions& options) const { return reduce(Op::kMean, *this, options); }
Expr Expr::max(const ReduceOptions& options) const { return reduce(Op::kMax, *this, options); }
Expr Expr::min(const ReduceOptions& options) const { return reduce(Op::kMin, *this, options); }

Expr Expr::argmax(const ReduceOptions& options) const {
  const Expr& x = *this;
  const Expr index = ExprNode::make({.axes = options.axes, .shaping = Shaping::kIndex}, {&x, 1});
  // If there is a NaN, the maximum is NaN too, and equals nothing.
  const Expr is_nan = x != x;  // NOLINT(misc-redundant-expression)
  const Expr is_largest = (x == max({options.axes, true})) | is_nan;
  const Expr first = where(is_largest, index, std::numeric_limits<float>::infinity()).min(options);
  return ExprNode::make({.op = Op::kCast, .dtype = DType::kI32}, {&first, 1});
}

Expr operator-(const Expr& x) { return call(Op::kNeg, x); }
Expr operator+(const Expr& a, const Expr& b) { return call(Op::kAdd, a, b); }
Expr operator-(const Expr& a, const Expr& b) { return call(Op::kSub, a, b); }
Expr operator*(const Expr& a, const Expr& b) { return call(Op::kMul, a, b); }
Expr operator/(const Expr& a, const Expr& b) { return call(Op::kDiv, a, b); }
Expr operator<(const Expr& a, const Expr& b) { return call(Op::kLess, a, b); }
Expr operator<=(const Expr& a, const Expr& b) { return call(Op::kLessEqual, a, b); }
Expr operator>(const Expr& a, const Expr& b) { return b < a; }
Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
Expr operator==(const Expr& a, const Expr& b) { return call(Op::kEqual, a, b); }
Expr operator!=(const Expr& a, const Expr& b) { return call(Op::kNotEqual, a, b); }
Expr operator~(const Expr& x) { return call(Op::kNot, x); }
Expr operator&(const Expr& a, const Expr& b) { return call(Op::kAnd, a, b); }
Expr operator|(const Expr& a, const Expr& b) { return call(Op::kOr, a, b); }

Expr abs(const Expr& x) { return call(Op::kAbs, x); }
Expr sign(const Expr& x) { return call(Op::kSign, x); }
Expr round(const Expr& x) { return call(Op::kRound, x); }
Expr floor(const Expr& x) { return call(Op::kFloor, x); }
Expr ceil(const Expr& x) { return call(Op::kCeil, x); }
Expr exp(const Expr& x) { return call(Op::kExp, x); }
Expr log(const Expr& x) { return call(Op::kLog, x); }
Expr expm1(const Expr& x) { return call(Op::kExpm1, x); }
Expr log1p(const Expr& x) { return call(Op::kLog1p, x); }
Expr sin(const Expr& x) { return call(Op::kSin, x); }
Expr cos(const Expr& x) { return call(Op::kCos, x); }
Expr sqrt(const Expr& x) { return call(Op::kSqrt, x); }
Expr rsqrt(const Expr& x) { return call(Op::kRsqrt, x); }
Expr tanh(const Expr& x) { return call(Op::kTanh, x); }
Expr sigmoid(const Expr& x) { return call(Op::kSigmoid, x); }
Expr erf(const Expr& x) { return call(Op::kErf, x); }
Expr pow(const Expr& base, const Expr& exponent) { return power(base, exponent); }
Expr maximum(const Expr& a, const Expr& b) { return call(Op::kMaximum, a, b); }
Expr minimum(const Expr& a, const Expr& b) { return call(Op::kMinimum, a, b); }
Expr clamp(const Expr& x, const Expr& low, const Expr& high) {
  return call(Op::kClamp, x, low, high);
}
Expr stop_gradient(const Expr& x) { return call(Op::kStopGradient, x); }
Expr where(const Expr& condition, const Expr& a, const Expr& b) {
  return call(Op::kWhere, condition, a, b);
}

}  // namespace trine
