// A cache of compiled kernels in $XDG_CACHE_HOME/trine or  /.cache/trine. It exists only to save
// time, so a file that is missing, damaged or cannot be written is never an error.
#pragma once

#include <optional>
#include <string>

namespace trine::cuda {

// `key` is everything that the binary was made from.
std::optional<std::string> read_cached(const std::string& key);
void write_cached(const std::string& key, const std::string& binary);

}  // namespace trine::cuda
