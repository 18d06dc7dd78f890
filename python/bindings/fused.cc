#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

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
    if (is_number(values[i])) continue;
    return {name, detail::argument_name(static_cast<int>(i)), values[i], /*takes_bool=*/true};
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

// Returns None instead unless the values are the formula's arguments, as numbers and arrays that
// PyTorch need not see.
nb::object try_run(const Fused& fused, bool several, const nb::tuple& values, nb::handle out) {
  const NativeScope scope;
  DirectTest test;
  const auto all_pass = [&](const nb::tuple& tuple) {
    return std::all_of(tuple.begin(), tuple.end(),
                       [&](nb::handle value) { return is_number(value) || test.passes(value); });
  };
  const bool is_direct =
      std::ssize(values) == FusedFunction::of(fused).graph().arguments && all_pass(values) &&
      (out.is_none() || (is_sequence(out) ? all_pass(nb::tuple(out)) : test.passes(out)));
  return is_direct ? run(fused, values, out, several) : nb::none();
}

// Makes a call of the class's instances first try `self._shortcut(args, out)`, if it has no other
// keyword, and go on to `__call__` only if that returns None. Dynamo can trace only a `__call__`
// that is written in Python, but entering one would take a fifth of a small call's time.
void add_shortcut(const nb::type_object& type) {
  static PyObject* const kShortcut = PyUnicode_InternFromString("_shortcut");
  static PyObject* const kOut = PyUnicode_InternFromString("out");
  ternaryfunc& slot = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_call;
  static const ternaryfunc kCallMethod = slot;  // It is the same for every Python class.
  slot = [](PyObject* self, PyObject* args, PyObject* keywords) {
    const Py_ssize_t count = keywords != nullptr ? PyDict_Size(keywords) : 0;
    PyObject* const out = count == 1 ? PyDict_GetItem(keywords, kOut) : Py_None;
    if (count <= 1 && out != nullptr) {
      const std::array arguments{self, args, out};
      PyObject* result = PyObject_VectorcallMethod(kShortcut, arguments.data(), 3, nullptr);
      if (result != Py_None) return result;
      Py_DECREF(result);
    }
    return kCallMethod(self, args, keywords);
  };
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
    NodeType& type = arguments.emplace_back();
    if (!form) continue;
    type = {Dims(form->first), form->second == "bool" ? DType::kU8 : dtype_named(form->second)};
    if (!type.dtype) {
      fail<Error::Kind::kType>(graph.name, ": argument ", arguments.size() - 1, kArgumentDtypes,
                               form->second);
    }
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
  module.def("add_shortcut", add_shortcut);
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
      .def("reduce", [](const Expr& self, const std::string& op, const std::vector<int>& axes,
                        bool keepdims) {
        const ReduceOptions options{axes, keepdims};
        return op == "argmax" ? self.argmax(options) : reduce(op_named(op), self, options);
      });
  nb::class_<Fused>(module, "Fused")
      .def(nb::init<const std::string&, int, const std::vector<Expr>&>())
      .def_static("parse", parse)
      .def_static("gradient", gradient)
      .def("text", [](const Fused& self) { return to_text(FusedFunction::of(self).graph()); })
      .def("result_forms", result_forms)
      .def("run", run, nb::arg(), nb::arg().none(), nb::arg())
      .def("try_run", try_run, nb::arg(), nb::arg(), nb::arg().none())
      .def("explain", explain);
}

}  // namespace trine::python
