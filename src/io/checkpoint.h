// The tensors of a source, aligned and checked, with a record of those that the loader has taken.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/tensor_source.h"

namespace trine {

class Checkpoint {
 public:
  explicit Checkpoint(TensorSource& source);

  bool has(const std::string& name) const { return tensors_.contains(name); }

  // All of these count their tensors as used, and throw if one is missing or has another shape.
  Array take(const std::string& name);
  // Floats or codes.
  const StoredTensor& take_weight(const std::string& name, const Dims& shape);
  Array take_floats(const std::string& name, const Dims& shape);
  std::vector<float> copy_floats(const std::string& name, const Dims& shape);
  bool are_equal(const std::string& name, const std::string& other);
  // Counts every tensor whose name has this ending as used.
  void skip(std::string_view ending);

  // Throws unless the tensor has the shape that the config implies.
  void expect_shape(const std::string& name, const Dims& shape) const;
  // Throws if a tensor is left over, since the model is then not the one that the config describes.
  void expect_all_used() const;

  void release(std::span<const std::byte> part) const { source_.release(part); }

  // How errors name a tensor.
  std::string label(const std::string& name) const;
  size_t total_bytes() const { return total_bytes_; }

 private:
  void copy_misaligned();

  const TensorSource& source_;
  std::map<std::string, StoredTensor> tensors_;
  std::set<std::string> used_;
  size_t total_bytes_ = 0;
};

}  // namespace trine
