// The nodes of the expression DAG that an Expr points to.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/fused_kernel.h"
#include "trine/expr.h"

namespace trine {

inline constexpr int kMaxNodes = 4096;
inline constexpr int kMaxDerivedNodes = 8 * kMaxNodes;  // The limit for a backward graph.
inline constexpr int kMaxArguments = 64;
inline constexpr int kMaxResults = 32;
inline constexpr int64_t kMaxIndices = 1 << 24;  // f32 holds every integer up to this.

// Shape-dependent ops, which let one backward graph serve calls of any shape. Each is a variant of
// an Op that the back ends already know, named first below. All but kUnsqueeze take an extra input,
// called the model, of which only the shape and dtype are used, like the argument of NumPy's
// zeros_like.
enum class Shaping {
  kNone,
  kSumTo,      // kSum that undoes a broadcast: the result has the model's shape and dtype.
  kBroadcast,  // kCast to f32 that also broadcasts against the model.
  kUnsqueeze,  // kCast to f32 that also inserts axes of size 1.
  kCount,      // kConstant whose value is the product of the model's sizes along `axes`.
  kIndex,      // kConstant of the model's shape, that counts its elements along `axes`.
};

// A node's op and attributes: everything but its inputs.
struct Operation {
  auto operator<=>(const Operation&) const = default;

  bool has_model() const { return shaping != Shaping::kNone && shaping != Shaping::kUnsqueeze; }
  // A model, if there is one, is the last input.
  int input_count() const { return arity_of(op) + int{has_model()}; }

  Op op = Op::kConstant;
  int argument = 0;
  // The constant is kept as bits, so that when nodes are compared NaN equals itself and -0 differs
  // from 0.
  uint32_t constant_bits = 0;
  DType dtype = DType::kF32;  // For kCast. With kI32 it only marks the value as an index.
  std::vector<int> axes{};
  bool keepdims = false;
  Shaping shaping = Shaping::kNone;
};

namespace detail {

struct ExprNode {
  static const ExprNode& of(const Expr& expr) { return *expr.node_; }
  static Expr make(Operation operation, std::span<const Expr> inputs);

  Operation operation;
  std::array<std::shared_ptr<const ExprNode>, 3> inputs{};
  int depth = 1;
};

}  // namespace detail

// Applies an elementwise op to arity_of(op) inputs.
Expr elementwise(Op op, std::span<const Expr> inputs);
Expr reduce(Op op, const Expr& x, const ReduceOptions& options);

Expr sum_to(const Expr& x, const Expr& model);
Expr broadcast_to(const Expr& x, const Expr& model);
// Inserts axes of size 1, at the positions that `axes` gives in the result.
Expr unsqueeze(const Expr& x, const std::vector<int>& axes);
// The product of the model's sizes along `axes`, as a scalar. An empty list means all axes.
Expr element_count(const Expr& model, const std::vector<int>& axes = {});

}  // namespace trine
