#include "trine/tensor.h"

#include <algorithm>
#include <ostream>

#include "core/fail.h"

namespace trine {
namespace {

// This limit is far beyond any real memory, yet byte offsets and their sums still fit in 64 bits.
constexpr int64_t kMaxExtent = int64_t{1} << 56;

void check_shape(const Dims& shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (size < 0) fail("Tensor: sizes must not be negative, got ", shape);
    if (size > kMaxExtent / elements) fail("Tensor: shape ", shape, " has over 2^56 elements");
    elements *= std::max<int64_t>(size, 1);
  }
}

void check_axis(const char* op, const Dims& shape, int64_t axis) {
  if (axis < 0 || axis >= shape.size()) fail(op, ": shape ", shape, " has no axis ", axis);
}

}  // namespace

int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kF8E4M3:
    case DType::kI8:
    case DType::kU8: return 1;
    case DType::kF16:
    case DType::kBF16: return 2;
    case DType::kF32:
    case DType::kI32: return 4;
    case DType::kI64: return 8;
  }
  fail<Error::Kind::kType>("unknown dtype ", static_cast<int>(dtype));
}

Dims::Dims(std::span<const int64_t> values) {
  for (const int64_t value : values) push_back(value);
}

void Dims::push_back(int64_t value) {
  if (size_ == kMaxRank) fail("a tensor has at most ", kMaxRank, " axes");
  values_[size_++] = value;
}

Tensor::Tensor(Pointer data, DType dtype, const Dims& shape, Device device)
    : data_(data), dtype_(dtype), device_(device), shape_(shape), strides_(shape) {
  check_shape(shape);
  int64_t stride = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    strides_[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
}

Tensor::Tensor(Pointer data, DType dtype, const Dims& shape, const Dims& strides, Device device)
    : data_(data), dtype_(dtype), device_(device), shape_(shape), strides_(strides) {
  check_shape(shape);
  if (strides.size() != rank()) fail("Tensor: shape ", shape, " does not match strides ", strides);
  for (int axis = 0; axis < rank(); ++axis) {
    // Frameworks put arbitrary values in the stride of an axis of size 0 or 1, since it is never
    // used.
    if (shape[axis] <= 1) {
      strides_[axis] = 0;
    } else if (const int64_t limit = kMaxExtent / rank() / shape[axis];
               strides[axis] > limit || strides[axis] < -limit) {
      fail("Tensor: strides ", strides, " are too large for shape ", shape);
    }
  }
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape_) count *= size;
  return count;
}

Tensor Tensor::slice(int axis, int64_t begin, int64_t end) const {
  check_axis("Tensor::slice", shape_, axis);
  if (begin < 0 || end < begin || end > size(axis)) {
    fail("Tensor::slice: [", begin, ", ", end, ") is outside axis ", axis, " of ", shape_);
  }
  Tensor result = *this;
  result.shape_[axis] = end - begin;
  if (data() != nullptr && result.elements() > 0) {
    result.data_.address = static_cast<std::byte*>(data()) + begin * stride(axis) * size_of(dtype_);
  }
  return result;
}

Tensor Tensor::select(int axis, int64_t index) const {
  Tensor result = slice(axis, index, index + 1);
  result.shape_ = result.strides_ = Dims();
  for (int kept = 0; kept < rank(); ++kept) {
    if (kept == axis) continue;
    result.shape_.push_back(size(kept));
    result.strides_.push_back(stride(kept));
  }
  return result;
}

Tensor Tensor::permute(const Dims& order) const {
  Tensor result = *this;
  for (int axis = 0; axis < rank(); ++axis) {
    if (order.size() != rank() || std::ranges::count(order, axis) != 1) {
      fail("Tensor::permute: ", order, " is not an order of ", rank(), " axes");
    }
  }
  for (int axis = 0; axis < rank(); ++axis) {
    result.shape_[axis] = size(static_cast<int>(order[axis]));
    result.strides_[axis] = stride(static_cast<int>(order[axis]));
  }
  return result;
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  switch (dtype) {
    case DType::kF32: return stream << "f32";
    case DType::kF16: return stream << "f16";
    case DType::kBF16: return stream << "bf16";
    case DType::kI8: return stream << "int8";
    case DType::kU8: return stream << "uint8";
    case DType::kI32: return stream << "int32";
    case DType::kI64: return stream << "int64";
    case DType::kF8E4M3: return stream << "fp8 e4m3";
  }
  return stream << "dtype " << static_cast<int>(dtype);
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.index : stream << "cpu";
}

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.size(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << ']';
}

}  // namespace trine
