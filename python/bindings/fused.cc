#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "expr/gradient.h"
#include "expr/text.h"
#include "ops/fused_function.h"

namespace trine::python {
namespace {

using detail::FusedFunction;

// An array's shape and dtype.
using Form = std::pair<std::vector<int64_t>, std::string>;

// NumPy's float64 scalars are floats too.
bool is_number(nb::handle value) { return PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()); }

bool is_sequence(nb::handle out) {
  return nb::isinstance<nb::tuple>(out) || nb::isinstance<nb::list>(out);
}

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
  std::vector<Call::Output> made;
  std::vector<Tensor> views;
  nb::tuple given;
  if (out.is_none()) {
    for (const Tensor& form : fused.results(arguments)) {
      views.push_back(made.emplace_back(call.output(out, form.dtype(), form.shape())).view);
    }
  } else {
    given = is_sequence(out) ? nb::tuple(out) : nb::make_tuple(out);
    views = call.all_written("out", given);
  }

  const FusedFunction& function = FusedFunction::of(fused);
  const auto plan = function.plan(call.context(), arguments, views);
  const Scratch scratch = call.scratch(plan->scratch_bytes());
  call.run(
      [&](const Context& context) { function.run(context, *plan, arguments, views, scratch); });
  if (!out.is_none()) return several ? nb::object(given) : nb::object(given[0]);
  if (!several) return call.result(made.front());
  nb::list results;
  for (const Call::Output& output : made) results.append(call.result(output));
  return nb::tuple(results);
}

// Returns None instead if `objects(*arrays)` is true. NumPy's arrays are not among those, and with
// no others it is not called, since that takes a fifth of a small call's time.
nb::object run_unless(const Fused& fused, nb::handle objects, const nb::tuple& values,
                      nb::handle out, bool several) {
  const NativeScope scope;
  static const nb::handle kNumpy = nb::getattr(nb::module_::import_("numpy"), "ndarray").release();
  std::vector<PyObject*> arrays;
  const auto note = [&](nb::handle value) {
    if (value.type().is(kNumpy) || is_number(value)) return;
    if (arrays.empty()) arrays.reserve(8);
    arrays.push_back(value.ptr());
  };
  for (const nb::handle value : values) note(value);
  if (is_sequence(out)) {
    for (const nb::handle array : out) note(array);
  } else if (!out.is_none()) {
    note(out);
  }
  if (!arrays.empty()) {
    const nb::object answer =
        nb::steal(PyObject_Vectorcall(objects.ptr(), arrays.data(), arrays.size(), nullptr));
    if (!answer.is_valid()) throw nb::python_error();
    if (nb::cast<bool>(answer)) return nb::none();
  }
  return run(fused, values, out, several);
}

std::string explain(const Fused& fused, const nb::tuple& values) {
  Call call = start_call(fused, values);
  return fused.explain(call.context(), read_arguments(call, values));
}

std::pair<std::vector<Form>, SizePairs> result_forms(
    const Fused& fused, const std::vector<std::optional<Form>>& forms) {
  const Graph& graph = FusedFunction::of(fused).graph();
  std::vector<NodeType> arguments;
  for (const std::optional<Form>& form : forms) {
    if (form && !dtype_named(form->second)) {
      fail<Error::Kind::kType>(graph.name, ": argument ", arguments.size(),
                               " must be f32, f16 or bf16, got ", form->second);
    }
    arguments.push_back(form ? NodeType{Dims(form->first), dtype_named(form->second)} : NodeType{});
  }
  SizePairs equal;
  const std::vector<NodeType> types = infer_types(graph, arguments, equal);
  std::vector<Form> results;
  for (const int node : graph.results) {
    const NodeType& type = types[node];
    results.emplace_back(std::vector(type.shape.begin(), type.shape.end()),
                         name_of(type.dtype.value_or(DType::kF32)));
  }
  return {results, equal};
}

Fused parse(const std::string& text, uint64_t weak_arguments) {
  Graph graph = from_text(text);
  graph.weak_arguments = weak_arguments;
  return FusedFunction::wrap(std::move(graph));
}

std::pair<std::string, std::vector<int>> gradient(const std::string& text,
                                                  const std::vector<int>& arguments,
                                                  const std::vector<int>& results) {
  const std::optional<Gradient> found = differentiate(from_text(text), arguments, results);
  if (!found) return {};
  return {to_text(found->graph), found->arguments};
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
      .def("count", [](const Expr& self) { return element_count(self); })
      .def("astype",
           [](const Expr& self, const char* dtype) {
             return self.astype(dtype_named(dtype).value_or(DType::kU8));
           })
      .def("reduce", [](const Expr& self, const char* op, const std::vector<int>& axes,
                        bool keepdims) { return reduce(op_named(op), self, {axes, keepdims}); });
  nb::class_<Fused>(module, "Fused")
      .def(nb::init<const std::string&, int, const std::vector<Expr>&>())
      .def_static("parse", parse)
      .def_static("gradient", gradient)
      .def("text", [](const Fused& self) { return to_text(FusedFunction::of(self).graph()); })
      .def("result_forms", result_forms)
      .def("run", run, nb::arg(), nb::arg().none(), nb::arg())
      .def("run_unless", run_unless, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("explain", explain);
}

}  // namespace trine::python
