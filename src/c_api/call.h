// The helpers that every function of the C API uses to validate its arguments, convert them to C++
// types, and turn exceptions into status codes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <span>
#include <stdexcept>
#include <variant>
#include <vector>

#include "core/fail.h"
#include "trine/context.h"
#include "trine/trine.h"

struct trine_context {
  trine::Context value;
  std::string description = value.description();
};

namespace trine::c_api {

// The name of an argument in error messages, such as "q", "q.shape" or "outs[2].shape".
struct Name {
  Name(const char* text) : base(text) {}
  Name(const char* text, size_t element) : base(text), index(element) {}
  Name dot(const char* member) const;

  const char* base;
  std::optional<size_t> index;
  const char* field = nullptr;
};

std::ostream& operator<<(std::ostream& stream, const Name& name);

// Thrown when a user's callback asks to stop. It becomes TRINE_ERROR_STOPPED.
struct Stopped : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Converts the arguments of one C function. Its errors begin with that function's name.
class Call {
 public:
  explicit Call(const char* function) : function_(function) {}

  template <Error::Kind kKind = Error::Kind::kValue, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    trine::fail<kKind>(function_, ": ", parts...);
  }

  template <class T>
  T& required(const Name& name, T* pointer) const {
    if (pointer == nullptr) fail(name, " must not be null");
    return *pointer;
  }

  template <class T>
  std::span<T> array(const Name& name, T* data, size_t count) const {
    if (count > 0) required(name, data);
    if (count > PTRDIFF_MAX / sizeof(std::max_align_t)) {
      fail(name, " cannot have ", count, " elements");
    }
    return {data, count};
  }

  // Returns the output slot for a new handle. It is set to null first, so that it is null if the
  // call fails.
  template <class Handle>
  Handle*& new_handle(const Name& name, Handle** place) const {
    return required(name, place) = nullptr;
  }

  // Copies a struct whose struct_size may be that of an older or a newer version of trine.h. Fields
  // that the caller's version lacks are zero.
  template <class Struct>
  Struct read(const Struct* given, const Name& name = "args") const {
    Struct known{};
    read_bytes(name, given, &known, sizeof(known));
    if constexpr (requires { known.reserved; }) {
      if (known.reserved != 0) fail(name.dot("reserved"), " must be 0, got ", known.reserved);
    }
    return known;
  }

  template <class Struct>
  void write(const Name& name, Struct* given, const Struct& known) const {
    write_bytes(name, given, &known, sizeof(known));
  }

  // Checks that `value` is in the range [first, last] of the enum whose name is `type`.
  int32_t choice(const Name& name, const char* type, int32_t value, int32_t first,
                 int32_t last) const;
  DType dtype(const Name& name, trine_dtype value) const;
  // Returns nullopt for TRINE_DEVICE_DEFAULT.
  std::optional<Device> device(const Name& owner, trine_device kind, int32_t index) const;

  const Context& context(const trine_context* handle) const {
    return required("context", handle).value;
  }
  Tensor tensor(const Name& name, const trine_tensor* given) const;
  std::optional<Tensor> optional_tensor(const Name& name, const trine_tensor* given) const;
  std::vector<Tensor> tensors(const char* name, const trine_tensor* const* given,
                              size_t count) const;
  // Reads a scale from a pair of fields: a number such as k_scale, or a tensor such as k_scales,
  // whose name is `plural`. At most one may be set, and the default is 1.
  std::variant<float, Tensor> scale(const char* plural, const float* number,
                                    const trine_tensor* given) const;

  template <class Args>
  Scratch scratch(const Args& args) const {
    return array("scratch", static_cast<std::byte*>(args.scratch), args.scratch_bytes);
  }

 private:
  size_t struct_size(const Name& name, const void* given) const;
  void read_bytes(const Name& name, const void* given, void* known, size_t known_size) const;
  void write_bytes(const Name& name, void* given, const void* known, size_t known_size) const;

  const char* function_;
};

// Reads a field for which 0 is not a valid value, and so selects the default.
template <class T>
std::optional<T> unless_zero(T value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

template <class T>
std::optional<T> unless_null(const T* value) {
  return value == nullptr ? std::nullopt : std::optional(*value);
}

trine_dtype to_c(DType dtype);
trine_device to_c(Device device);

// Call this from a catch block. It stores the exception's message as the thread's last error, and
// returns the matching status.
trine_status report_exception(const char* function) noexcept;

template <class Body>
trine_status guarded(const char* function, const Body& body) noexcept {
  try {
    body(Call(function));
    return TRINE_OK;
  } catch (...) {
    return report_exception(function);
  }
}

// Runs an op as body(call, context, args).
template <class Args, class Body>
trine_status run_op(const char* function, const trine_context* context, const Args* args,
                    const Body& body) noexcept {
  return guarded(function,
                 [&](const Call& call) { body(call, call.context(context), call.read(args)); });
}

// Runs an op's _scratch query like run_op, and stores the size that `body` returns in `bytes`.
template <class Args, class Body>
trine_status run_query(const char* function, const trine_context* context, const Args* args,
                       size_t* bytes, const Body& body) noexcept {
  return guarded(function, [&](const Call& call) {
    size_t& result = call.required("bytes", bytes);
    result = body(call, call.context(context), call.read(args));
  });
}

}  // namespace trine::c_api
