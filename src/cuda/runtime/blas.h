// The dense linear layer, through cuBLASLt.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>

#include "core/decoder_params.h"
#include "cuda/runtime/gpu.h"

namespace trine::cuda {

// cuBLASLt is loaded, and its handle is created, on the first call of dense_linear.
class Blas {
 public:
  static constexpr size_t kScratchBytes = size_t{32} << 20U;

  static std::string library_path();

  void dense_linear(const Gpu& gpu, const DenseLinearParams& params, std::byte* scratch);

 private:
  std::mutex mutex_;
  std::shared_ptr<void> handle_;
};

}  // namespace trine::cuda
