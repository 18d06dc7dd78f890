// The tensors of the golden file, by name.
#pragma once

#include <filesystem>
#include <string>

#include "harness/values.h"

namespace trine::test {

// Where tests/data is.
std::filesystem::path data_folder();

const Tensor& stored(const std::string& name);
Values golden(const std::string& name);

}  // namespace trine::test
