// Which files make up a GGUF model. A split one is NAME-00001-of-0000N.gguf and those after it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace trine {

// The GGUF file that a path stands for, or the first part of it. The path is such a file or any of
// its parts, or a folder with one GGUF model and no safetensors checkpoint. A folder with several
// is an error, and any other path gives nothing.
std::optional<std::filesystem::path> find_gguf(const std::filesystem::path& path);

// Part `index`, from 0, of the split model that this file belongs to by its name.
std::optional<std::filesystem::path> gguf_part(const std::filesystem::path& path, int64_t index);

}  // namespace trine
