#include "io/checkpoint.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "core/fail.h"
#include "core/floats.h"
#include "io/printable.h"

namespace trine {
namespace {

bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<intptr_t>(tensor.data()) % size_of(tensor.dtype()) == 0;
}

}  // namespace

Checkpoint::Checkpoint(TensorSource& source) : source_(source), tensors_(source.map_tensors()) {
  for (const auto& [name, tensor] : tensors_) total_bytes_ += tensor.array.bytes().size();
  copy_misaligned();
}

void Checkpoint::copy_misaligned() {
  size_t needed = 0;
  for (const auto& [name, tensor] : tensors_) {
    if (!is_aligned(tensor.array.view)) needed += tensor.array.bytes().size();
  }
  const Context host;
  if (const size_t available = free_bytes(host); needed > available) {
    fail<Error::Kind::kMemory>(source_.name(), ": copies of its misaligned tensors need ", needed,
                               " bytes, and the host has ", available, " free");
  }
  for (auto& [name, tensor] : tensors_) {
    Array& array = tensor.array;
    if (is_aligned(array.view)) continue;
    const Array copy = Array::allocate(host, array.view.dtype(), array.view.shape());
    std::ranges::copy(array.bytes(), copy.bytes().begin());
    release(array.bytes());
    array = copy;
  }
}

std::string Checkpoint::label(const std::string& name) const {
  return concat(source_.name(), ": the tensor ", printable(source_.stored_name(name)));
}

Array Checkpoint::take(const std::string& name) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail(label(name), " is missing");
  used_.insert(name);
  return found->second.array;
}

const StoredTensor& Checkpoint::take_weight(const std::string& name, const Dims& shape) {
  const DType dtype = take(name).view.dtype();
  const StoredTensor& tensor = tensors_.at(name);
  if (!tensor.codes && !is_float(dtype)) {
    fail(label(name), " must be f32, f16 or bf16 by ", source_.config_name(), ", got ", dtype);
  }
  expect_shape(name, shape);
  return tensor;
}

Array Checkpoint::take_floats(const std::string& name, const Dims& shape) {
  const StoredTensor& tensor = take_weight(name, shape);
  if (tensor.codes) fail(label(name), " must be f32, f16 or bf16, got ", tensor.codes->type);
  return tensor.array;
}

std::vector<float> Checkpoint::copy_floats(const std::string& name, const Dims& shape) {
  const Array stored = take_floats(name, shape);
  std::vector<float> values(stored.view.elements());
  upload_converted(Context(), stored.view, Tensor(values.data(), DType::kF32, shape));
  return values;
}

bool Checkpoint::are_equal(const std::string& name, const std::string& other) {
  const Array a = take(name);
  const Array b = take(other);
  if (name == other) return true;
  if (a.view.dtype() != b.view.dtype() || a.view.shape() != b.view.shape()) return false;
  constexpr size_t kPiece = size_t{16} << 20U;
  for (size_t first = 0; first < a.bytes().size(); first += kPiece) {
    const size_t size = std::min(kPiece, a.bytes().size() - first);
    if (std::memcmp(&a.bytes()[first], &b.bytes()[first], size) != 0) return false;
    release(a.bytes().subspan(first, size));
    release(b.bytes().subspan(first, size));
  }
  return true;
}

void Checkpoint::skip(std::string_view ending) {
  for (const auto& [name, tensor] : tensors_) {
    if (name.ends_with(ending)) take(name);
  }
}

void Checkpoint::expect_shape(const std::string& name, const Dims& shape) const {
  if (const Dims& stored = tensors_.at(name).shape; stored != shape) {
    fail(label(name), " must be ", shape, " by ", source_.config_name(), ", got ", stored);
  }
}

void Checkpoint::expect_all_used() const {
  for (const auto& [name, tensor] : tensors_) {
    if (!used_.contains(name)) {
      fail(label(name), " has no place in the model that ", source_.config_name(), " describes");
    }
  }
}

}  // namespace trine
