#pragma once

#include <filesystem>
#include <memory>

#include "io/tensor_source.h"

namespace trine {

// Reads the header of this file, and of any further parts.
std::unique_ptr<TensorSource> open_gguf(const std::filesystem::path& first);

}  // namespace trine
