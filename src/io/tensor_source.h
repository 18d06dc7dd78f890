// A model's files, whatever their format. A source speaks in the names of transformers, so that the
// code above it needs to know only one name for each setting and each tensor.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "io/json.h"
#include "runtime/array.h"

namespace trine {

class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // How errors name the source.
  virtual std::string name() const = 0;
  // These two read no weights, which need not have been downloaded yet.
  virtual JsonObject config() const = 0;
  virtual std::optional<JsonObject> generation_config() const = 0;

  // Maps the weights, and returns read-only views of them. The views need not be aligned.
  virtual std::map<std::string, Array> map_tensors() = 0;
  // Takes these bytes of a view out of the resident set. They stay readable.
  virtual void release(std::span<const std::byte> part) const = 0;
};

// Chooses the reader for a path. It reads nothing yet.
std::unique_ptr<TensorSource> open_tensor_source(const std::filesystem::path& path);

}  // namespace trine
