// The fixture for calls with bad arguments.
#pragma once

#include <deque>

#include "harness/targets.h"

namespace trine::test {

inline constexpr auto kType = Error::Kind::kType;

inline Tensor read_only(const Tensor& view) {
  return {static_cast<const void*>(view.data()), view.dtype(), view.shape(), view.device()};
}

// Its tensors stay poisoned, or the test fails.
class ErrorTest : public TargetTest {
 protected:
  void TearDown() override {
    for (const TestTensor& tensor : tensors_) {
      const Values values = tensor.read();
      const DType dtype = tensor.view().dtype();
      const double poison = dtype == DType::kU8 ? 255 : dtype == DType::kI32 ? -1 : kNan;
      EXPECT_TRUE(identical(values, Values::filled(values.shape, poison))) << "a failed op wrote";
    }
    TargetTest::TearDown();
  }

  Tensor make(const Dims& shape, DType dtype = DType::kF32) {
    return tensors_.emplace_back(context(), dtype, shape).view();
  }
  Tensor indices(const Dims& shape) { return make(shape, DType::kI32); }
  Scratch scratch(size_t bytes) {
    return {static_cast<std::byte*>(make({static_cast<int64_t>(bytes)}, DType::kU8).data()), bytes};
  }

  // The same view, said to be on another device.
  Tensor elsewhere(const Tensor& view) const {
    return {view.data(), view.dtype(), view.shape(), on_gpu() ? Device::cpu() : Device::cuda()};
  }

 private:
  std::deque<TestTensor> tensors_;
};

}  // namespace trine::test
