// The parts of the module trine._core, which the typed package wraps.
#pragma once

#include <nanobind/nanobind.h>

namespace trine::python {

// Defines a function whose arguments may all be None, so that ours are the errors that users see.
template <class Result, class... Arguments>
void define(nanobind::module_& module, const char* name, Result (*function)(Arguments...)) {
  module.def(name, function, (static_cast<void>(sizeof(Arguments)), nanobind::arg().none())...);
}

void bind_attention(nanobind::module_& module);
void bind_linear(nanobind::module_& module);
void bind_experts(nanobind::module_& module);
void bind_fused(nanobind::module_& module);
void bind_decoder_ops(nanobind::module_& module);
void bind_model(nanobind::module_& module);
void bind_files(nanobind::module_& module);
void bind_bench(nanobind::module_& module);

}  // namespace trine::python
