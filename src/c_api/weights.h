// The handles of weights, and the arguments that may hold any kind of weight.
#pragma once

#include <algorithm>

#include "c_api/call.h"
#include "trine/linear.h"

struct trine_ternary_weight {
  trine::TernaryWeight value;
};

struct trine_int_weight {
  trine::IntWeight value;
};

namespace trine::c_api {

inline Activations activations_of(const Call& call, trine_activations given) {
  call.choice("activations", "trine_activations", given, 0, TRINE_ACTIVATIONS_INT8);
  return given == TRINE_ACTIVATIONS_INT8 ? Activations::kInt8 : Activations::kFloat;
}

// Returns body(weight) for the one weight that the arguments name.
template <class Args, class Body>
auto visit_weight(const Call& call, const Args& in, const Body& body) {
  const bool given[] = {in.ternary_weight != nullptr, in.int_weight != nullptr,
                        in.dense_weight != nullptr};
  if (const auto count = std::ranges::count(given, true); count != 1) {
    call.fail("give one of ternary_weight, int_weight and dense_weight, got ", count);
  }
  if (in.ternary_weight != nullptr) return body(in.ternary_weight->value);
  if (in.int_weight != nullptr) return body(in.int_weight->value);
  return body(call.tensor("dense_weight", in.dense_weight));
}

}  // namespace trine::c_api
