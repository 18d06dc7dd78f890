#include "trine/experts.h"

#include "c_api/weights.h"

struct trine_weight_stack {
  trine::WeightStack value;
};

using namespace trine;
using namespace trine::c_api;

namespace {

template <class Handle>
auto weights_of(const Call& call, const char* name, const Handle* const* given, size_t count) {
  std::vector<decltype(Handle::value)> weights;
  for (const Handle* handle : call.array(name, given, count)) {
    weights.push_back(call.required({name, weights.size()}, handle).value);
  }
  return weights;
}

WeightStack stack_of(const Call& call, const Context& on, const trine_weight_stack_args& in) {
  const bool given[] = {in.ternary_weights != nullptr, in.int_weights != nullptr,
                        in.dense_weights != nullptr};
  if (const auto count = std::ranges::count(given, true); count != 1) {
    call.fail("give one of ternary_weights, int_weights and dense_weights, got ", count);
  }
  if (in.ternary_weights != nullptr) {
    return WeightStack::of(on, weights_of(call, "ternary_weights", in.ternary_weights, in.count));
  }
  if (in.int_weights != nullptr) {
    return WeightStack::of(on, weights_of(call, "int_weights", in.int_weights, in.count));
  }
  return WeightStack::of(on, call.tensors("dense_weights", in.dense_weights, in.count));
}

GroupedLinearOptions options_of(const Call& call, const trine_grouped_linear_args& in) {
  return {activations_of(call, in.activations)};
}

}  // namespace

trine_status trine_weight_stack_create(const trine_context* context,
                                       const trine_weight_stack_args* args,
                                       trine_weight_stack** stack) {
  return guarded(__func__, [&](const Call& call) {
    trine_weight_stack*& result = call.new_handle("stack", stack);
    result = new trine_weight_stack{stack_of(call, call.context(context), call.read(args))};
  });
}

void trine_weight_stack_destroy(trine_weight_stack* stack) { delete stack; }

trine_status trine_weight_stack_get_info(const trine_weight_stack* stack,
                                         trine_weight_stack_info* info) {
  return guarded(__func__, [&](const Call& call) {
    const WeightStack& value = call.required("stack", stack).value;
    trine_weight_stack_info known{};
    std::ranges::copy(value.shape(), known.shape);
    known.nbytes = value.nbytes();
    known.device = to_c(value.device());
    known.device_index = value.device().index;
    call.write("info", info, known);
  });
}

trine_status trine_grouped_linear(const trine_context* context,
                                  const trine_grouped_linear_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    grouped_linear(on, call.tensor("x", in.x), call.required("weights", in.weights).value,
                   call.tensor("starts", in.starts), call.tensor("out", in.out), call.scratch(in),
                   options_of(call, in));
  });
}

trine_status trine_grouped_linear_scratch(const trine_context* context,
                                          const trine_grouped_linear_args* args, size_t* bytes) {
  return run_query(__func__, context, args, bytes, [](const Call& call, auto& on, const auto& in) {
    return grouped_linear_scratch(on, call.tensor("x", in.x),
                                  call.required("weights", in.weights).value, options_of(call, in));
  });
}
