// The tensors of the golden file, by name.
#pragma once

#include <string>

#include "harness/values.h"

namespace trine::test {

const Tensor& stored(const std::string& name);
Values golden(const std::string& name);

}  // namespace trine::test
