#include "harness/golden.h"

#include <cstdlib>

#include "harness/test_tensor.h"
#include "io/safetensors.h"

namespace trine::test {

const Tensor& stored(const std::string& name) {
  static const auto kTensors = [] {
    const char* folder = std::getenv("TRINE_TEST_DATA");
    return read_safetensors(
        MappedFile(std::filesystem::path(folder != nullptr ? folder : TRINE_TEST_DATA) /
                   "golden.safetensors"));
  }();
  return kTensors.at(name).view;
}

Values golden(const std::string& name) { return values_of(stored(name)); }

}  // namespace trine::test
