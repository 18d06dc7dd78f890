// A model's files, whatever their format. A source speaks in the names of transformers, so that the
// code above it needs to know only one name for each setting and each tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "io/json.h"
#include "quant/code_matrix.h"
#include "runtime/array.h"

namespace trine {

// A tensor [dim / 2] that transformers does not have. Each frequency of RoPE is divided by its
// item.
inline constexpr const char* kRopeDivisors = "model.rotary_emb.divisors";

// A matrix that its file holds as ternary or integer codes. Reading it finds all its scales, which
// takes time and memory, so the loader waits until it has a place for it.
struct StoredCodes {
  const char* type;  // For errors.
  int least_bits;
  // The tensor must have two axes. `what` opens each error.
  std::function<CodeMatrix(const std::string& what)> read;
};

struct StoredTensor {
  Array array;  // A read-only view of the values, or of the codes' bytes. It need not be aligned.
  Dims shape;
  std::optional<StoredCodes> codes{};

  // The rest is for the matrix of a linear layer. These activations apply if it is not dense.
  Activations activations = Activations::kFloat;
  float factor = 1;  // Multiplies every weight.
  // Where the file has each of transformers' rows, and its bias. Empty if they are in order.
  std::function<int64_t(int64_t row)> stored_row{};
};

class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // How errors name the source, the part of it that the config comes from, and one of its tensors.
  virtual std::string name() const = 0;
  virtual std::string config_name() const = 0;
  virtual std::string stored_name(const std::string& tensor) const = 0;

  // These two read no weights. Those of a safetensors folder need not have been downloaded yet.
  virtual JsonObject config() const = 0;
  virtual std::optional<JsonObject> generation_config() const = 0;

  virtual std::map<std::string, StoredTensor> map_tensors() = 0;
  // Takes these bytes of a view out of the resident set. They stay readable.
  virtual void release(std::span<const std::byte> part) const = 0;
};

// Chooses the reader for a path. It reads no weights yet.
std::unique_ptr<TensorSource> open_tensor_source(const std::filesystem::path& path);

}  // namespace trine
