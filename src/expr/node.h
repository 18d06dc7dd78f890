// What lies behind an Expr.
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
inline constexpr int kMaxArguments = 64;
inline constexpr int kMaxResults = 32;

// All that a node is, apart from its inputs.
struct Operation {
  auto operator<=>(const Operation&) const = default;

  Op op = Op::kConstant;
  int argument = 0;
  uint32_t constant_bits = 0;  // As bits, so that NaN equals itself and -0 differs from 0.
  DType dtype = DType::kF32;
  std::vector<int> axes{};
  bool keepdims = false;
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

// An elementwise op on as many inputs as it takes.
Expr elementwise(Op op, std::span<const Expr> inputs);
Expr reduce(Op op, const Expr& x, const ReduceOptions& options);

}  // namespace trine
