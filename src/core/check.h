// Checks of an op's arguments. They run before the op reaches a back end, so all devices share
// them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/fail.h"
#include "trine/context.h"
#include "trine/tensor.h"

namespace trine {

// The alignment of the pointer that OpCheck::scratch returns, which kernels may rely on.
inline constexpr size_t kScratchAlignment = 256;

// The caller's scratch may have any alignment, so an op asks for enough to align it.
constexpr size_t with_alignment_slack(size_t bytes) {
  return bytes == 0 ? 0 : bytes + kScratchAlignment;
}

// Checks the dtype, device, alignment and aliasing of one call's arguments. Declare the inputs
// first, then the outputs, then the scratch, because each output is tested for overlap only with
// the arguments declared before it. The tensors must outlive this object.
class OpCheck {
 public:
  static constexpr int kMaxTensors = 96;

  OpCheck(const char* op, Device device) : op_(op), device_(device) {}

  template <Error::Kind kKind = Error::Kind::kValue, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    trine::fail<kKind>(op_, ": ", parts...);
  }

  // These check and declare an input.
  void floats(const char* name, const Tensor& tensor);
  void indices(const char* name, const Tensor& tensor);
  void typed(const char* name, const Tensor& tensor, DType dtype);

  // Declares a scalar input. It needs no check, but takes an index, which `may_replace` counts.
  void number() { arguments_.at(count_++) = {.name = nullptr, .tensor = nullptr}; }

  // These check and declare an output. To allow an op in place, bit i of `may_replace` lets the
  // output be exactly the same view as input i.
  void float_output(const char* name, const Tensor& tensor, uint64_t may_replace = 0);
  void typed_output(const char* name, const Tensor& tensor, DType dtype);
  // Checks the caller's scratch, and returns an aligned pointer to `needed` bytes of it.
  std::byte* scratch(Scratch given, size_t needed);

  // These check a shape, and declare nothing. `axes` describes the expected shape for the error
  // message, as in "[tokens, heads, dim]".
  void rank(const char* name, const Tensor& tensor, int rank, const char* axes) const;
  void shape(const char* name, const Tensor& tensor, const Dims& shape, const char* axes) const;

 private:
  struct Argument {
    const char* name;
    const Tensor* tensor;
  };

  void input(const char* name, const Tensor& tensor);
  void written(const char* name, const Tensor& tensor, int earlier, uint64_t may_replace = 0) const;

  const char* op_;
  Device device_;
  std::array<Argument, kMaxTensors> arguments_;  // The first count_ are set.
  int count_ = 0;
};

}  // namespace trine
