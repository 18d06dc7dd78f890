#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string_view>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "ops/fused_function.h"

namespace trine::python {
namespace {

using detail::FusedFunction;

Op op_named(std::string_view name) {
  for (auto op = static_cast<int>(Op::kNeg); op <= static_cast<int>(Op::kMin); ++op) {
    if (name == name_of(static_cast<Op>(op))) return static_cast<Op>(op);
  }
  fail("there is no operation called ", name);
}

// NumPy's float64 scalars are floats too.
bool is_number(nb::handle value) { return PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()); }

Call start_call(const Fused& fused, const nb::tuple& values) {
  const char* name = FusedFunction::of(fused).graph().name.c_str();
  for (size_t i = 0; i < values.size(); ++i) {
    if (!is_number(values[i])) return {name, detail::argument_name(static_cast<int>(i)), values[i]};
  }
  fail<Error::Kind::kType>(name, ": at least one argument must be an array");
}

std::vector<FusedArgument> read_arguments(Call& call, const nb::tuple& values) {
  std::vector<FusedArgument> arguments;
  arguments.reserve(values.size());
  bool seen_first = false;
  for (const nb::handle value : values) {
    if (is_number(value)) {
      arguments.emplace_back(static_cast<float>(static_cast<double>(nb::float_(value))));
    } else if (std::exchange(seen_first, true)) {
      arguments.emplace_back(
          call.view(detail::argument_name(static_cast<int>(arguments.size())), value));
    } else {
      arguments.emplace_back(call.first());
    }
  }
  return arguments;
}

// `out` is None, an array, or a tuple or list of them. Returns a tuple if there are `several`.
nb::object run(const Fused& fused, const nb::tuple& values, nb::handle out, bool several) {
  Call call = start_call(fused, values);
  const std::vector<FusedArgument> arguments = read_arguments(call, values);
  std::vector<Call::Output> outputs;
  outputs.reserve(FusedFunction::of(fused).graph().results.size());
  if (out.is_none()) {
    for (const Tensor& form : fused.results(arguments)) {
      outputs.push_back(call.output(out, form.dtype(), form.shape()));
    }
  } else if (nb::isinstance<nb::tuple>(out) || nb::isinstance<nb::list>(out)) {
    for (const nb::handle array : out)
      outputs.push_back({nb::borrow(array), call.view("out", array)});
  } else {
    outputs.push_back({nb::borrow(out), call.view("out", out)});
  }
  std::vector<Tensor> views;
  views.reserve(outputs.size());
  for (const Call::Output& output : outputs) views.push_back(output.view);

  const FusedFunction& function = FusedFunction::of(fused);
  const auto plan = function.plan(call.context(), arguments, views);
  const Scratch scratch = call.scratch(plan->scratch_bytes());
  call.run(
      [&](const Context& context) { function.run(context, *plan, arguments, views, scratch); });
  if (!several) return call.result(outputs.front());
  nb::list results;
  for (const Call::Output& output : outputs) results.append(call.result(output));
  return nb::tuple(results);
}

std::string explain(const Fused& fused, const nb::tuple& values) {
  Call call = start_call(fused, values);
  return fused.explain(call.context(), read_arguments(call, values));
}

}  // namespace

void bind_fused(nb::module_& module) {
  nb::class_<Expr>(module, "Expr")
      .def(nb::init<float>())
      .def_static("argument", Expr::argument)
      .def_static("apply",
                  [](const char* op, const std::vector<Expr>& inputs) {
                    return elementwise(op_named(op), inputs);
                  })
      .def("astype",
           [](const Expr& self, const char* dtype) {
             return self.astype(dtype_named(dtype).value_or(DType::kU8));
           })
      .def("reduce", [](const Expr& self, const char* op, const std::vector<int>& axes,
                        bool keepdims) { return reduce(op_named(op), self, {axes, keepdims}); });
  nb::class_<Fused>(module, "Fused")
      .def(nb::init<const std::string&, int, const std::vector<Expr>&>())
      .def("run", run, nb::arg(), nb::arg().none(), nb::arg())
      .def("explain", explain);
}

}  // namespace trine::python
