// The ready-made formulas of trine/expr.h. Each is a Fused that is built on first use.
#include "expr/node.h"
#include "trine/expr.h"

namespace trine {
namespace {

const Fused& add_formula() {
  static const Fused kFormula("add", 2, {Expr::argument(0) + Expr::argument(1)});
  return kFormula;
}

const Fused& tanh_l1_formula() {
  static const Fused kFormula = [] {
    const Expr y = tanh(Expr::argument(0));
    const Expr diff = y - Expr::argument(1);
    return Fused("tanh_l1", 2, {y, diff, abs(diff).sum()});
  }();
  return kFormula;
}

const Fused& lsgan_formula() {
  static const Fused kFormula = [] {
    const Expr g = Expr::argument(2);
    const Expr a = Expr::argument(0) - Expr::argument(3);
    const Expr b = Expr::argument(1) - Expr::argument(3);
    return Fused("lsgan", 4, {a * a, b * b, g * a / element_count(a), g * b / element_count(b)});
  }();
  return kFormula;
}

}  // namespace

void add(const Context& context, const Tensor& a, const Tensor& b, const Tensor& out,
         Scratch scratch) {
  add_formula()(context, {a, b}, {out}, scratch);
}

size_t add_scratch(const Context& context, const Tensor& a, const Tensor& b) {
  return add_formula().scratch(context, {a, b});
}

void tanh_l1(const Context& context, const Tensor& x, const Tensor& target,
             const TanhL1Outputs& out, Scratch scratch) {
  tanh_l1_formula()(context, {x, target}, {out.y, out.diff, out.loss}, scratch);
}

size_t tanh_l1_scratch(const Context& context, const Tensor& x, const Tensor& target) {
  return tanh_l1_formula().scratch(context, {x, target});
}

void lsgan(const Context& context, const Tensor& a, const Tensor& b, const Tensor& g,
           const LsganOutputs& out, Scratch scratch, const LsganOptions& options) {
  lsgan_formula()(context, {a, b, g, options.label}, {out.sq_a, out.sq_b, out.grad_a, out.grad_b},
                  scratch);
}

size_t lsgan_scratch(const Context& context, const Tensor& a, const Tensor& b, const Tensor& g) {
  return lsgan_formula().scratch(context, {a, b, g, 0.0F});
}

}  // namespace trine
