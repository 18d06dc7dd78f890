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
  for (const auto& [name, array] : tensors_) total_bytes_ += array.bytes().size();
  copy_misaligned();
}

void Checkpoint::copy_misaligned() {
  size_t needed = 0;
  for (const auto& [name, array] : tensors_) {
    if (!is_aligned(array.view)) needed += array.bytes().size();
  }
  const Context host;
  if (const size_t available = free_bytes(host); needed > available) {
    fail<Error::Kind::kMemory>(source_.name(), ": copies of its misaligned tensors need ", needed,
                               " bytes, and the host has ", available, " free");
  }
  for (auto& [name, array] : tensors_) {
    if (is_aligned(array.view)) continue;
    const Array copy = Array::allocate(host, array.view.dtype(), array.view.shape());
    std::ranges::copy(array.bytes(), copy.bytes().begin());
    release(array.bytes());
    array = copy;
  }
}

std::string Checkpoint::label(const std::string& name) const {
  return concat(source_.name(), ": the tensor ", printable(name));
}

Array Checkpoint::take(const std::string& name) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail(label(name), " is missing");
  used_.insert(name);
  return found->second;
}

Array Checkpoint::take_floats(const std::string& name, const Dims& shape) {
  Array array = take(name);
  if (!is_float(array.view.dtype())) {
    fail(label(name), " must be f32, f16 or bf16 by config.json, got ", array.view.dtype());
  }
  expect_shape(name, array.view, shape);
  return array;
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
  for (const auto& [name, array] : tensors_) {
    if (name.ends_with(ending)) take(name);
  }
}

void Checkpoint::expect_shape(const std::string& name, const Tensor& tensor,
                              const Dims& shape) const {
  if (tensor.shape() != shape) {
    fail(label(name), " must be ", shape, " by config.json, got ", tensor.shape());
  }
}

void Checkpoint::expect_all_used() const {
  for (const auto& [name, array] : tensors_) {
    if (!used_.contains(name)) {
      fail(label(name), " has no place in the model that config.json describes");
    }
  }
}

}  // namespace trine
