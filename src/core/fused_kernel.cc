#include "core/fused_kernel.h"

#include <functional>
#include <iterator>
#include <numeric>

namespace trine {
namespace {

int64_t product(const Dims& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

}  // namespace

const char* name_of(Op op) {
  static constexpr const char* kNames[] = {
      "constant", "argument", "load",  "cast",       "neg",           "abs",       "sign",
      "round",    "floor",    "ceil",  "not",        "stop_gradient", "exp",       "expm1",
      "log",      "log1p",    "sin",   "cos",        "sqrt",          "rsqrt",     "tanh",
      "sigmoid",  "erf",      "add",   "sub",        "mul",           "div",       "pow",
      "maximum",  "minimum",  "less",  "less_equal", "equal",         "not_equal", "and",
      "or",       "where",    "clamp", "sum",        "mean",          "max",       "min"};
  static_assert(std::size(kNames) == static_cast<size_t>(Op::kMin) + 1);
  return kNames[static_cast<int>(op)];
}

int64_t FusedKernel::rows() const { return product(kept); }
int64_t FusedKernel::row_length() const { return product(reduced); }

std::vector<int> FusedKernel::reductions() const {
  std::vector<int> found;
  for (int id = 0; id < std::ssize(code); ++id) {
    if (is_reduction(code[id].op)) found.push_back(id);
  }
  return found;
}

std::vector<int> FusedKernel::steps_of_pass(int pass) const {
  std::vector<bool> needed(code.size());
  for (const int id : reductions()) needed[id] = code[id].phase == pass + 1;
  for (const FusedStore& store : stores) {
    if (pass + 1 == passes && !code[store.value].per_row) needed[store.value] = true;
  }
  std::vector<int> steps;
  for (auto id = static_cast<int>(code.size()) - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    steps.push_back(id);
    for (int i = 0; i < arity_of(code[id].op); ++i) {
      if (const int input = code[id].inputs[i]; !code[input].per_row) needed[input] = true;
    }
  }
  return {steps.rbegin(), steps.rend()};
}

}  // namespace trine
