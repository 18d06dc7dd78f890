// A matrix on a device, in one of the weight formats. Each format is one implementation of this
// interface, and nothing above LinearWeight knows which one it has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "ops/decoder_ops.h"
#include "quant/host_linear.h"

namespace trine {

struct WeightSize {
  WeightSize& operator+=(const WeightSize& other) {
    parameters += other.parameters;
    ternary_parameters += other.ternary_parameters;
    bytes += other.bytes;
    return *this;
  }

  int64_t parameters = 0;
  int64_t ternary_parameters = 0;
  size_t bytes = 0;
};

// Where weights go.
struct Placement {
  const Context& context;
  DType dtype;  // The type of the activations, which dense weights take on the GPU.
  Release release{};
};

class WeightFormat {
 public:
  // Stacks the matrices of layers that have the same format, width and kind of activations.
  static std::shared_ptr<const WeightFormat> place(const Placement& placement,
                                                   std::vector<HostLinear> layers);
  // What place() will need for a layer's matrix, without scales and padding.
  static size_t least_bytes(const Placement& placement, const HostLinear& layer);

  virtual ~WeightFormat() = default;

  virtual WeightSize size() const = 0;
  // The matrix on its device, if it is a single one of floats.
  virtual std::optional<Tensor> floats() const { return std::nullopt; }
  virtual size_t scratch_bytes(const Context& context, const Tensor& x) const = 0;
  // out [M, N] = x [M, K] @ matrix.T + bias
  virtual void multiply(const Launcher& to, const Tensor& x, const std::optional<Tensor>& bias,
                        const Tensor& out, Scratch scratch) const = 0;
  // The same with a prologue and an epilogue, if the device has a kernel that does it all.
  virtual bool try_fused(const Launcher& to, const Tensor& x, const std::optional<Tensor>& bias,
                         const Tensor& out, Scratch scratch, const LinearFusion& fusion) const = 0;
  // For a matrix that was placed from one layer.
  virtual void lookup(const Launcher& to, const Tensor& ids, const Tensor& out) const = 0;
};

}  // namespace trine
