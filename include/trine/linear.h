// Linear layers with ternary, integer or dense weights. A weight matrix is [N, K], for N output
// features and K input features.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "trine/context.h"
#include "trine/export.h"
#include "trine/tensor.h"
#include "trine/ternary.h"

namespace trine {

// An immutable [N, K] matrix of signed 4- or 8-bit codes, on the device of the context that made
// it. A weight is code * scale + offset. The columns that share a scale and an offset are a group:
// a whole row, or a power of two from 16 up that divides K. Copies share the memory.
//
// The tensors that it is made from may be on the CPU or on that device. Its functions allocate
// memory and synchronise, so call them before capturing a CUDA graph.
class TRINE_API IntWeight {
 public:
  // codes is int8 [N, K], from -8 to 7 if there are 4 bits. scale holds floats, [N] or
  // [N, K / group], and offset has the same shape.
  static IntWeight from_codes(const Context& context, const Tensor& codes, const Tensor& scale,
                              int bits, const std::optional<Tensor>& offset = std::nullopt);
  // Rounds any float matrix to the nearest codes, with no offsets, and with the least scales that
  // clip nothing. With no `group`, each row has one scale.
  static IntWeight quantize(const Context& context, const Tensor& matrix, int bits = 4,
                            std::optional<int64_t> group = 128);

  Dims shape() const;
  // The shape of the scales and of the offsets: [N] or [N, K / group].
  Dims scale_shape() const;
  int bits() const;
  bool has_offset() const;
  // The memory that the weight takes, including scales, offsets and padding.
  size_t nbytes() const;
  Device device() const;

  // These export the weight into a tensor on the CPU. codes() takes int8 of shape(), and the others
  // take f32 of scale_shape(). A weight with no offsets gives zeros for them.
  void codes(const Tensor& out) const;
  void scale(const Tensor& out) const;
  void offset(const Tensor& out) const;

  // Returns the same weight on the context's device.
  IntWeight to(const Context& context) const;

 private:
  friend struct detail::PackedWeight;
  explicit IntWeight(std::shared_ptr<const detail::PackedWeight> packed);

  std::shared_ptr<const detail::PackedWeight> packed_;
};

using LinearOptions = TernaryLinearOptions;

// Computes out = x @ weight.T + bias, where x is [..., K] and out is [..., N]. Every tensor may
// have its own float dtype. A dense weight takes only float activations.
TRINE_API void linear(const Context& context, const Tensor& x, const TernaryWeight& weight,
                      const Tensor& out, Scratch scratch, const LinearOptions& options = {});
TRINE_API void linear(const Context& context, const Tensor& x, const IntWeight& weight,
                      const Tensor& out, Scratch scratch, const LinearOptions& options = {});
TRINE_API void linear(const Context& context, const Tensor& x, const Tensor& weight,
                      const Tensor& out, Scratch scratch, const LinearOptions& options = {});

// The bytes of scratch that linear needs for this weight and this x, or any x with fewer rows. No
// tensor's data is read.
TRINE_API size_t linear_scratch(const Context& context, const Tensor& x,
                                const TernaryWeight& weight, const LinearOptions& options = {});
TRINE_API size_t linear_scratch(const Context& context, const Tensor& x, const IntWeight& weight,
                                const LinearOptions& options = {});
TRINE_API size_t linear_scratch(const Context& context, const Tensor& x, const Tensor& weight,
                                const LinearOptions& options = {});

}  // namespace trine
