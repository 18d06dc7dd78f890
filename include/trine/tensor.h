#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

#include "trine/export.h"

namespace trine {

// kF8E4M3 is PyTorch's float8_e4m3fn: it has no infinity, and its largest value is 448.
enum class DType { kF32, kF16, kBF16, kI8, kU8, kI32, kI64, kF8E4M3 };

// The size of one element in bytes.
TRINE_API int64_t size_of(DType dtype);

struct Device {
  enum class Kind { kCpu, kCuda };

  static Device cpu() { return {}; }
  static Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  bool is_cuda() const { return kind == Kind::kCuda; }
  bool operator==(const Device&) const = default;

  Kind kind = Kind::kCpu;
  int index = 0;
};

inline constexpr int kMaxRank = 8;

// A list of at most kMaxRank integers: a shape, or strides counted in elements.
class TRINE_API Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);

  int size() const { return size_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }
  void push_back(int64_t value);
  bool operator==(const Dims&) const = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int size_ = 0;
};

// A strided view of memory that the caller owns. A view that was made from a const pointer is
// read-only, and ops refuse it as an output.
class TRINE_API Tensor {
 public:
  // A pointer that remembers whether it was const.
  struct Pointer {
    Pointer(std::nullptr_t) {}
    Pointer(void* data) : address(data) {}
    Pointer(const void* data) : address(const_cast<void*>(data)), read_only(true) {}

    void* address = nullptr;
    bool read_only = false;
  };

  // An empty f32 vector.
  Tensor() = default;
  // A contiguous, row-major view.
  Tensor(Pointer data, DType dtype, const Dims& shape, Device device = {});
  // Strides count elements, and may be zero or negative. `data` is the element at index 0.
  Tensor(Pointer data, DType dtype, const Dims& shape, const Dims& strides, Device device);

  void* data() const { return data_.address; }
  bool read_only() const { return data_.read_only; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  int rank() const { return shape_.size(); }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  int64_t size(int axis) const { return shape_[axis]; }
  int64_t stride(int axis) const { return strides_[axis]; }
  int64_t elements() const;

  // A view of the indices [begin, end) along one axis.
  Tensor slice(int axis, int64_t begin, int64_t end) const;
  // A view of one index along an axis, with that axis removed.
  Tensor select(int axis, int64_t index) const;
  // Axis i of the result is axis order[i] of this view.
  Tensor permute(const Dims& order) const;

 private:
  Pointer data_ = nullptr;
  DType dtype_ = DType::kF32;
  Device device_;
  Dims shape_{0};
  Dims strides_{1};
};

TRINE_API std::ostream& operator<<(std::ostream& stream, DType dtype);
TRINE_API std::ostream& operator<<(std::ostream& stream, Device device);
TRINE_API std::ostream& operator<<(std::ostream& stream, const Dims& dims);

}  // namespace trine
