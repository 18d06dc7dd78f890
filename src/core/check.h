// Argument checks, done once for every device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/fail.h"
#include "trine/context.h"
#include "trine/tensor.h"

namespace trine {

// What kernels may assume of the scratch pointer that OpCheck gives them.
inline constexpr size_t kScratchAlignment = 256;

// The size to ask of a caller when a kernel needs `bytes`.
constexpr size_t with_alignment_slack(size_t bytes) {
  return bytes == 0 ? 0 : bytes + kScratchAlignment;
}

// Checks the arguments of one call. Declare inputs first, then outputs, then scratch: each thing
// written is compared with all that came before it. The tensors must outlive this object.
class OpCheck {
 public:
  static constexpr int kMaxTensors = 96;

  OpCheck(const char* op, Device device) : op_(op), device_(device) {}

  template <Error::Kind kKind = Error::Kind::kValue, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    trine::fail<kKind>(op_, ": ", parts...);
  }

  // Inputs.
  void floats(const char* name, const Tensor& tensor);
  void indices(const char* name, const Tensor& tensor);
  void typed(const char* name, const Tensor& tensor, DType dtype);

  // An input that is no tensor, which only takes its place in the order.
  void number() { arguments_.at(count_++) = {.name = nullptr, .tensor = nullptr}; }

  // Outputs. Bit i of `may_replace` lets one be the very same view as input i.
  void float_output(const char* name, const Tensor& tensor, uint64_t may_replace = 0);
  void typed_output(const char* name, const Tensor& tensor, DType dtype);
  std::byte* scratch(Scratch given, size_t needed);

  // `axes` spells the expected shape out, as in "[tokens, heads, dim]".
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
