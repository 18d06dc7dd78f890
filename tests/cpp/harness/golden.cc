#include "harness/golden.h"

#include <cstdlib>

#include "harness/test_tensor.h"
#include "io/safetensors.h"

namespace trine::test {

std::filesystem::path data_folder() {
  const char* folder = std::getenv("TRINE_TEST_DATA");
  return folder != nullptr ? folder : TRINE_TEST_DATA;
}

const Tensor& stored(const std::string& name) {
  static const auto kTensors = read_safetensors(MappedFile(data_folder() / "golden.safetensors"));
  return kTensors.at(name).view;
}

Values golden(const std::string& name) { return values_of(stored(name)); }

}  // namespace trine::test
