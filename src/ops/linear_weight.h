// The weights of a model's linear layer, in any format: the one type that the engine multiplies by.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "ops/weight_format.h"

namespace trine {

// Copies share their memory, which is how a tied head shares the embedding's.
class LinearWeight {
 public:
  LinearWeight() = default;
  // Joins layers that read the same input, such as q, k and v, into one whose output has theirs
  // side by side. Neighbours become one matrix, and so one kernel launch, unless their formats
  // differ or they prepare their inputs differently.
  static LinearWeight join(const Placement& placement, std::vector<HostLinear> layers);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  const WeightSize& size() const { return size_; }
  // The matrix on its device, if the layer is nothing but a product with one matrix of floats.
  std::optional<Tensor> floats() const;

  // out [M, N] = the product of x [M, K] and the weights, with the prologue and the epilogue that
  // `fusion` asks for. It is one fused op where the device has one, and otherwise one op for each
  // part. Without a prologue, x must have the placement's dtype. `out` has that dtype or f32.
  void multiply(const Launcher& to, const Tensor& x, const Tensor& out, Scratch scratch,
                const LinearFusion& fusion = {}) const;
  // Enough for up to so many tokens.
  size_t scratch_bytes(const Context& context, int64_t tokens,
                       const LinearFusion& fusion = {}) const;

  // out [count, K] = the rows that ids [count] name. The weight must have been made of one layer,
  // with nothing to apply to its input.
  void lookup(const Launcher& to, const Tensor& ids, const Tensor& out) const;

 private:
  // Neighbouring layers that have become one matrix.
  struct Block {
    std::shared_ptr<const WeightFormat> matrix;
    int64_t rows = 0;
    std::optional<Array> bias{};
    std::optional<Array> norm{};
    float epsilon = 0;
    std::optional<Array> input_scales{};
  };
  class Buffers;

  void add_block(const Placement& placement, std::vector<HostLinear> layers);

  std::vector<Block> blocks_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  DType dtype_ = DType::kF32;
  bool quantises_input_ = true;  // Whether every block does.
  bool prepares_input_ = false;  // Whether some block has a norm or scales of its own.
  WeightSize size_;
};

}  // namespace trine
