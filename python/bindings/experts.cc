#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "call.h"
#include "ops/expert_ops.h"

namespace trine::python {
namespace {

StackedWeight stack_packed(const std::vector<PackedWeight>& weights) {
  const Context& context = context_for(weights.at(0).device());
  const WithoutGil unlocked;
  return StackedWeight::copy(context, weights);
}

StackedWeight stack_dense(const nb::list& weights) {
  Call call("WeightStack", "a weight", weights[0]);
  std::vector<Tensor> views;
  for (const nb::handle weight : weights) views.push_back(call.view("a weight", weight));
  return call.run([&](const Context& context) { return StackedWeight::copy(context, views); });
}

// The caller keeps the matrix alive.
StackedWeight borrow_stack(nb::handle matrix, int64_t experts, int64_t rows) {
  if (nb::isinstance<PackedWeight>(matrix)) {
    return StackedWeight::borrow(nb::cast<PackedWeight>(matrix), experts, rows);
  }
  const Call call("grouped_linear", "weights", matrix);
  return StackedWeight::borrow(Array{call.first(), nullptr}, experts, rows);
}

nb::object multiply_grouped(nb::handle x, const StackedWeight& weights, nb::handle starts,
                            bool int8, nb::handle out) {
  Call call("grouped_linear", "x", x);
  const Tensor& input = call.first();
  const Tensor groups = call.view("starts", starts);
  const GroupedLinearOptions options{int8 ? Activations::kInt8 : Activations::kFloat};
  const size_t bytes = grouped_linear_scratch(call.context(), input, weights, options);
  const Call::Output result = call.output(out, input.dtype(), {input.size(0), weights.rows});
  const Scratch scratch = call.scratch(bytes);
  call.run([&](const Context& context) {
    grouped_linear(context, input, weights, groups, result.view, scratch, options);
  });
  return call.result(result);
}

}  // namespace

void bind_experts(nb::module_& module) {
  nb::class_<StackedWeight>(module, "Stack")
      .def("shape",
           [](const StackedWeight& self) {
             return nb::make_tuple(self.experts, self.rows, self.shape()[2]);
           })
      .def("nbytes", [](const StackedWeight& self) { return self.size().bytes; })
      .def("device",
           [](const StackedWeight& self) { return index_of(self.memory().view.device()); })
      .def("matrix", [](const StackedWeight& self) { return self.matrix; });
  module.def("stack_packed", stack_packed);
  module.def("stack_dense", stack_dense);
  define(module, "borrow_stack", borrow_stack);
  define(module, "multiply_grouped", multiply_grouped);
}

}  // namespace trine::python
