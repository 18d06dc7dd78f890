// Linear layers with ternary (1.58-bit) weights, as in BitNet. A trit is one such weight: -1, 0 or
// 1. A weight matrix is [N, K], for N output features and K input features.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>

#include "trine/context.h"
#include "trine/export.h"
#include "trine/tensor.h"

namespace trine {

namespace detail {
struct PackedWeight;
}

// Formats for storing an [N, K] matrix that are the same on every device. Each byte holds four
// trits, starting from its low bits.
enum class PackedFormat {
  kRow2,  // [N, K / 4]: four adjacent columns. 01 is +1, 10 is -1, and 00 and 11 are 0.
  kHf,    // [N / 4, K]: trit + 1 for four rows that lie N / 4 apart, as in transformers.
};

// The scale that multiplies the trits. A number or a float tensor of one element scales the whole
// matrix, a tensor [N] scales each row, and a tensor [N, K / group] scales each group of columns in
// a row. The group size must be a multiple of 64.
using TernaryScale = std::variant<float, Tensor>;

// An immutable [N, K] matrix of trits with its scales, stored at 2 bits a weight on the device of
// the context that made it. Copies share the memory.
//
// The tensors that it is made from may be on the CPU or on that device. Its functions allocate
// memory and synchronise, so call them before capturing a CUDA graph.
class TRINE_API TernaryWeight {
 public:
  // trits is int8 [N, K].
  static TernaryWeight from_trits(const Context& context, const Tensor& trits,
                                  const TernaryScale& scale = 1.0F);
  // data is uint8, in the shape that `format` gives.
  static TernaryWeight from_packed(const Context& context, const Tensor& data, PackedFormat format,
                                   const TernaryScale& scale = 1.0F);
  // Converts a float matrix whose values are already trits times scales, using the fewest scales
  // that reproduce it exactly. Throws if no allowed scales do.
  static TernaryWeight from_dense(const Context& context, const Tensor& matrix);
  // Quantises any float matrix W by BitNet's absmean rule: scale = max(mean |W|, 1e-5), and trit =
  // clamp(round(W / scale), -1, 1).
  static TernaryWeight quantize(const Context& context, const Tensor& matrix);

  Dims shape() const;
  // The shape of the scales: [], [N] or [N, K / group].
  Dims scale_shape() const;
  Dims packed_shape(PackedFormat format) const;
  // The memory that the weight takes, including scales and padding.
  size_t nbytes() const;
  Device device() const;

  // These export the weight into a tensor on the CPU. trits() takes int8 of shape(), scale() takes
  // f32 of scale_shape(), and to_packed() takes uint8 of packed_shape(format).
  void trits(const Tensor& out) const;
  void scale(const Tensor& out) const;
  void to_packed(PackedFormat format, const Tensor& out) const;

  // Returns the same weight on the context's device.
  TernaryWeight to(const Context& context) const;

 private:
  friend struct detail::PackedWeight;
  explicit TernaryWeight(std::shared_ptr<const detail::PackedWeight> packed);

  std::shared_ptr<const detail::PackedWeight> packed_;
};

enum class Activations {
  kFloat,  // x is not quantised.
  kInt8,   // Each row of x is scaled to a largest magnitude of 127 and rounded, as in BitNet.
};

struct TernaryLinearOptions {
  // The bias has shape [N] and any float dtype.
  std::optional<Tensor> bias{};
  Activations activations = Activations::kFloat;
};

// Computes out = x @ (trits * scale).T + bias, where x is [..., K] and out is [..., N]. x and out
// may have different float dtypes.
TRINE_API void ternary_linear(const Context& context, const Tensor& x, const TernaryWeight& weight,
                              const Tensor& out, Scratch scratch,
                              const TernaryLinearOptions& options = {});

// The bytes of scratch that ternary_linear needs for this x, or for any with fewer rows. The data
// of x is not read.
TRINE_API size_t ternary_linear_scratch(const Context& context, const Tensor& x,
                                        const TernaryWeight& weight,
                                        const TernaryLinearOptions& options = {});

}  // namespace trine
