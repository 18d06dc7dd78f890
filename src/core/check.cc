#include "core/check.h"

#include <cstdint>

#include "core/floats.h"
#include "core/overlap.h"

namespace trine {
namespace {

ByteRange addresses_of(const Tensor& tensor) {
  const auto address = reinterpret_cast<intptr_t>(tensor.data());
  const ByteRange range = byte_range(tensor);
  return {address + range.begin, address + range.end};
}

}  // namespace

void OpCheck::input(const char* name, const Tensor& tensor) {
  if (tensor.device() != device_) fail(name, " must be on ", device_, ", got ", tensor.device());
  if (tensor.elements() > 0) {
    if (tensor.data() == nullptr) fail(name, " has shape ", tensor.shape(), " but a null pointer");
    if (reinterpret_cast<intptr_t>(tensor.data()) % size_of(tensor.dtype()) != 0) {
      fail(name, " must start at a multiple of its element size, got address ", tensor.data());
    }
  }
  arguments_.at(count_++) = {.name = name, .tensor = &tensor};
}

void OpCheck::written(const char* name, const Tensor& tensor, int earlier,
                      uint64_t may_replace) const {
  if (tensor.read_only()) fail(name, " must be writable, got a read-only array");
  if (overlaps_itself(tensor)) {
    fail(name, " must not overlap itself, got shape ", tensor.shape(), " with strides ",
         tensor.strides());
  }
  const auto [begin, end] = addresses_of(tensor);
  for (int i = 0; i < earlier; ++i, may_replace >>= 1U) {
    const Tensor* other = arguments_[i].tensor;
    if (other == nullptr) continue;
    const ByteRange theirs = addresses_of(*other);
    if (theirs.end <= begin || end <= theirs.begin) continue;
    if ((may_replace & 1U) != 0 && is_same_view(tensor, *other)) continue;
    if (overlap(tensor, *other)) {
      fail(name, " must not overlap ", arguments_[i].name,
           is_same_view(tensor, *other) ? ", which is still needed after it is written" : "");
    }
  }
}

void OpCheck::floats(const char* name, const Tensor& tensor) {
  if (!is_float(tensor.dtype())) {
    fail<Error::Kind::kType>(name, " must be f32, f16 or bf16, got ", tensor.dtype());
  }
  input(name, tensor);
}

void OpCheck::indices(const char* name, const Tensor& tensor) {
  if (tensor.dtype() != DType::kI32 && tensor.dtype() != DType::kI64) {
    fail<Error::Kind::kType>(name, " must be int32 or int64, got ", tensor.dtype());
  }
  input(name, tensor);
}

void OpCheck::typed(const char* name, const Tensor& tensor, DType dtype) {
  if (tensor.dtype() != dtype) {
    fail<Error::Kind::kType>(name, " must be ", dtype, ", got ", tensor.dtype());
  }
  input(name, tensor);
}

void OpCheck::float_output(const char* name, const Tensor& tensor, uint64_t may_replace) {
  floats(name, tensor);
  written(name, tensor, count_ - 1, may_replace);
}

void OpCheck::typed_output(const char* name, const Tensor& tensor, DType dtype) {
  typed(name, tensor, dtype);
  written(name, tensor, count_ - 1);
}

std::byte* OpCheck::scratch(Scratch given, size_t needed) {
  if (needed == 0) return nullptr;
  const size_t bytes = with_alignment_slack(needed);
  if (given.size() < bytes) fail("scratch must hold ", bytes, " bytes, got ", given.size());
  written("scratch", Tensor(given.data(), DType::kU8, {static_cast<int64_t>(bytes)}, device_),
          count_);
  return given.data() + (0 - reinterpret_cast<uintptr_t>(given.data())) % kScratchAlignment;
}

void OpCheck::rank(const char* name, const Tensor& tensor, int rank, const char* axes) const {
  if (tensor.rank() != rank) fail(name, " must be ", axes, ", got shape ", tensor.shape());
}

void OpCheck::shape(const char* name, const Tensor& tensor, const Dims& shape,
                    const char* axes) const {
  if (tensor.shape() != shape) {
    fail(name, " must be ", axes, " = ", shape, ", got shape ", tensor.shape());
  }
}

}  // namespace trine
