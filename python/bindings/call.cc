#include "call.h"

#include <dlfcn.h>

#include <algorithm>
#include <exception>
#include <map>
#include <thread>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "core/fail.h"

namespace trine::python {

// The parts of a Framework of _ops/frameworks.py. Like the contexts they are never released, since
// Python and CUDA may both be gone when statics are destroyed.
struct Framework {
  // Nothing for a library that does not tell.
  std::optional<uintptr_t> stream_on(Device device) const {
    const nb::object stream = current_stream(device.index);
    return stream.is_none() ? std::nullopt : std::optional(nb::cast<uintptr_t>(stream));
  }

  nb::handle self;
  nb::handle export_array;  // None for NumPy.
  nb::handle current_stream;
  nb::handle empty;
  nb::handle mark_written;  // May be None.
  nb::handle is_negated;    // May be None.
  nb::handle thread_count;  // May be None.
  nb::handle is_tracing;    // May be None, and then so is the next.
  nb::handle is_grad_enabled;
  DescribeArray describe = nullptr;
  bool immutable = false;
};

namespace {

// The device, the stream, the number of CPU threads, and the calling thread if the stream is CUDA's
// one for each thread.
using ContextKey = std::tuple<int, void*, int, std::thread::id>;
constexpr uintptr_t kPerThreadStream = 2;

std::map<ContextKey, Context>& contexts() {
  static auto* const kContexts = new std::map<ContextKey, Context>;
  return *kContexts;
}

// Null if the value is not an array.
const Framework* find_framework(nb::handle array) {
  static std::unordered_map<PyObject*, Framework> by_type;
  // The arrays of a call are usually all of one type.
  static std::pair<PyObject*, const Framework*> last;
  const nb::handle type = array.type();
  if (type.ptr() == last.first) return last.second;
  if (const auto found = by_type.find(type.ptr()); found != by_type.end()) {
    last = {type.ptr(), &found->second};
    return last.second;
  }
  nb::object self = nb::module_::import_("trine._ops.frameworks").attr("framework_for")(type);
  if (self.is_none()) return nullptr;
  const auto part = [&](const char* attribute) { return nb::getattr(self, attribute).release(); };
  const Framework framework{
      .self = self.inc_ref(),
      .export_array = part("export"),
      .current_stream = part("current_stream"),
      .empty = part("empty"),
      .mark_written = part("mark_written"),
      .is_negated = part("is_negated"),
      .thread_count = part("thread_count"),
      .is_tracing = part("is_tracing"),
      .is_grad_enabled = part("is_grad_enabled"),
      .describe = nb::cast<bool>(self.attr("has_c_exchange")) ? describer_of(type) : nullptr,
      .immutable = nb::cast<bool>(self.attr("immutable"))};
  return &by_type.emplace(type.inc_ref().ptr(), framework).first->second;
}

const Framework& framework_of(const char* op, const char* name, nb::handle array) {
  const Framework* framework = find_framework(array);
  if (framework == nullptr) refuse_type(op, name, "an array with DLPack", array);
  return *framework;
}

bool is_scalar(nb::handle value) {
  if (PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr())) return true;
  static const nb::handle kIsScalar =
      nb::getattr(nb::module_::import_("trine._ops.frameworks"), "is_scalar").release();
  return nb::cast<bool>(kIsScalar(value));
}

bool is_number(nb::handle value) { return !PyBool_Check(value.ptr()) && is_scalar(value); }

float to_float(nb::handle number) {
  return static_cast<float>(static_cast<double>(nb::float_(number)));
}

}  // namespace

void refuse_type(const char* op, const char* name, const char* expected, nb::handle got) {
  fail<Error::Kind::kType>(op, ": ", name, " must be ", expected, ", got ",
                           nb::inst_name(got).c_str());
}

bool DirectTest::passes(nb::handle array) {
  static PyObject* const kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  const Framework* framework = find_framework(array);
  if (framework == nullptr) return false;
  if (framework->is_tracing.is_none()) return true;
  if (!grad_enabled_) {
    if (nb::bool_(framework->is_tracing())) return false;
    grad_enabled_ = framework->is_grad_enabled().is(Py_True);
  }
  return !*grad_enabled_ || nb::getattr(array, kRequiresGrad).is(Py_False);
}

const Context& context_for(Device device, const ContextOptions& options) {
  const bool per_thread = reinterpret_cast<uintptr_t>(options.stream) == kPerThreadStream;
  const ContextKey key{index_of(device), options.stream, options.threads,
                       per_thread ? std::this_thread::get_id() : std::thread::id()};
  return contexts().try_emplace(key, device, options).first->second;
}

void check_contexts(Device device, bool every_gpu) {
  std::vector<const Context*> on_device;
  for (const auto& [key, context] : contexts()) {
    const int index = std::get<0>(key);
    if (every_gpu ? index >= 0 : index == index_of(device)) on_device.push_back(&context);
  }
  if (on_device.empty()) on_device.push_back(&context_for(device));
  const WithoutGil unlocked;
  std::exception_ptr error;
  for (const Context* context : on_device) {
    try {
      context->check();
    } catch (const Error&) {
      error = std::current_exception();  // The others are still cleared.
    }
  }
  if (error) std::rethrow_exception(error);
}

Call::Call(const char* op, const char* name, nb::handle first, bool takes_bool)
    : op_(op), takes_bool_(takes_bool), framework_(&framework_of(op, name, first)) {
  kept_.reserve(16);
  first_ = view(name, first);
  const Device device = first_.device();
  int threads = 0;
  if (device.is_cuda()) {
    const std::optional<uintptr_t> stream = framework_->stream_on(device);
    stream_ = stream.value_or(0);
    waits_ = !stream;
  } else if (!framework_->thread_count.is_none()) {
    // PyTorch loads its OpenMP library globally, and GNU's, LLVM's and Intel's all have this entry.
    static const auto kRegion =
        reinterpret_cast<OpenMpRegion>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    borrowed_ = kRegion;
    threads = std::min(nb::cast<int>(framework_->thread_count()), kMaxThreads);
  }
  auto* const stream = reinterpret_cast<void*>(stream_);  // NOLINT(*-int-to-ptr)
  context_ = &context_for(device, {.threads = threads, .stream = stream});
}

Tensor Call::view(const char* name, nb::handle array) {
  const Framework& framework = framework_of(op_, name, array);
  if (framework.export_array.is_none()) return from_numpy(array, op_, name, takes_bool_);
  if (!framework.is_negated.is_none() && framework.is_negated(array).is(Py_True)) {
    fail(op_, ": ", name, " is a view whose sign is not in its memory; pass its resolve_neg()");
  }
  // Another framework has streams of its own, so it must order its work before ours.
  const bool foreign = !framework.self.is(framework_->self) && first_.device().is_cuda();
  if (!foreign && framework.describe != nullptr) {
    kept_.push_back(nb::borrow(array));
    return from_description(framework.describe, array, op_, name, takes_bool_);
  }
  kept_.push_back(foreign ? framework.self.attr("export_to")(array, stream_)
                          : framework.export_array(array));
  const Tensor tensor = from_capsule(kept_.back(), op_, name, takes_bool_);
  if (foreign && tensor.device().is_cuda() && framework.stream_on(tensor.device()) != stream_) {
    waits_ = true;
  }
  if (!framework.immutable) return tensor;
  return {static_cast<const void*>(tensor.data()), tensor.dtype(), tensor.shape(), tensor.strides(),
          tensor.device()};
}

Tensor Call::written(const char* name, nb::handle array) {
  const nb::handle mark = framework_of(op_, name, array).mark_written;
  if (!mark.is_none()) mark(nb::make_tuple(array));
  return view(name, array);
}

std::vector<Tensor> Call::all_written(const char* name, const nb::tuple& arrays) {
  const bool marks_all = !framework_->mark_written.is_none() &&
                         std::all_of(arrays.begin(), arrays.end(), [&](nb::handle array) {
                           return framework_of(op_, name, array).self.is(framework_->self);
                         });
  if (marks_all) framework_->mark_written(arrays);
  std::vector<Tensor> views;
  views.reserve(arrays.size());
  for (const nb::handle array : arrays)
    views.push_back(marks_all ? view(name, array) : written(name, array));
  return views;
}

std::optional<Tensor> Call::optional_view(const char* name, nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(view(name, array));
}

bool Call::flag(const char* name, nb::handle value) const {
  if (!is_scalar(value)) refuse_type(op_, name, "a bool", value);
  return PyObject_IsTrue(value.ptr()) == 1;
}

std::optional<float> Call::optional_number(const char* name, nb::handle value) const {
  if (value.is_none()) return std::nullopt;
  if (!is_number(value)) refuse_type(op_, name, "a number or None", value);
  return to_float(value);
}

std::optional<int64_t> Call::optional_integer(const char* name, nb::handle value) const {
  if (value.is_none()) return std::nullopt;
  if (!is_number(value) || PyIndex_Check(value.ptr()) == 0) {
    refuse_type(op_, name, "an integer or None", value);
  }
  const int64_t clamped = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return clamped;
}

std::variant<float, Tensor> Call::number_or_view(const char* name, nb::handle value) {
  if (is_number(value)) return to_float(value);
  if (!nb::hasattr(value, "__dlpack__")) refuse_type(op_, name, "a number or an array", value);
  return view(name, value);
}

Call::Output Call::output(nb::handle given, DType dtype, const Dims& shape) {
  if (!given.is_none()) return {nb::borrow(given), written("out", given)};
  nb::list sizes;
  for (const int64_t size : shape) sizes.append(size);
  const nb::object array = framework_->empty(sizes, name_of(dtype), index_of(first_.device()));
  return {array, view("out", array), true};
}

Scratch Call::scratch(size_t bytes) {
  if (bytes == 0) return {};
  if (!first_.device().is_cuda()) {
    // Several times faster than a framework's allocator, and the CPU has no stream to respect.
    host_scratch_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    return {host_scratch_.get(), bytes};
  }
  const Output memory = output(nb::none(), DType::kU8, {static_cast<int64_t>(bytes)});
  kept_.push_back(memory.object);
  return {static_cast<std::byte*>(memory.view.data()), bytes};
}

nb::object Call::result(const Output& output) const {
  if (!output.is_new || !nb::isinstance<Array>(output.object)) return output.object;
  return framework_->self.attr("adopt")(output.object);
}

}  // namespace trine::python
