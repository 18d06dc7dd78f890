// The tensors of a model's folder, and which of them the loader has used.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>

#include "io/shards.h"
#include "runtime/array.h"

namespace trine {

inline constexpr const char* kEmbeddingTensor = "model.embed_tokens.weight";
inline constexpr const char* kHeadTensor = "lm_head.weight";

class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  const std::map<std::string, Array>& tensors() const { return shards_.tensors; }
  bool has(const std::string& name) const { return tensors().contains(name); }
  // These count the tensor as used.
  Array take(const std::string& name);
  Array take_floats(const std::string& name, const Dims& shape);
  bool are_equal(const std::string& name, const std::string& other);
  // Throws unless the tensor is the shape that the config implies.
  void expect_shape(const std::string& name, const Tensor& tensor, const Dims& shape) const;
  // A tensor that nothing took means that the model is not the one we think it is.
  void expect_all_used() const;

  // Takes a tensor, or a part of one, out of the resident set. It stays readable.
  void release(const std::string& name) const { release(tensors().at(name).bytes()); }
  void release(std::span<const std::byte> part) const;

  // How errors name a tensor.
  std::string label(const std::string& name) const;
  size_t used_bytes() const { return used_bytes_; }
  size_t total_bytes() const { return total_bytes_; }

 private:
  void copy_misaligned();

  std::filesystem::path folder_;
  Shards shards_;
  std::set<std::string> used_;
  size_t used_bytes_ = 0;
  size_t total_bytes_ = 0;
};

}  // namespace trine
