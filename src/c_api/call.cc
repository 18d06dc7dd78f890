#include "c_api/call.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <string_view>

namespace trine::c_api {
namespace {

static_assert(TRINE_MAX_RANK == kMaxRank);

// kDTypes[i] is the trine_dtype with the value i + 1.
constexpr DType kDTypes[] = {DType::kF32, DType::kF16, DType::kBF16, DType::kI8,
                             DType::kU8,  DType::kI32, DType::kI64,  DType::kF8E4M3};

}  // namespace

Name Name::dot(const char* member) const {
  Name name = *this;
  name.field = member;
  return name;
}

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  stream << name.base;
  if (name.index) stream << '[' << *name.index << ']';
  if (name.field != nullptr) stream << '.' << name.field;
  return stream;
}

size_t Call::struct_size(const Name& name, const void* given) const {
  // No struct will ever be this large. A larger size must be uninitialised, and trusting it would
  // read past the caller's struct.
  constexpr size_t kMaxSize = 4096;
  const size_t size = required(name, static_cast<const size_t*>(given));
  if (size == 0 || size > kMaxSize || size % sizeof(size_t) != 0) {
    fail(name.dot("struct_size"), " must be the sizeof of its struct, got ", size);
  }
  return size;
}

void Call::read_bytes(const Name& name, const void* given, void* known, size_t known_size) const {
  const size_t size = struct_size(name, given);
  for (size_t offset = known_size; offset < size; ++offset) {
    if (static_cast<const char*>(given)[offset] == 0) continue;
    fail(name, " sets a field that trine ", trine_version(), " does not know: byte ", offset,
         " is not 0, and the struct ends at ", known_size);
  }
  std::memcpy(known, given, std::min(size, known_size));
}

void Call::write_bytes(const Name& name, void* given, const void* known, size_t known_size) const {
  const size_t size = struct_size(name, given);
  std::memset(given, 0, size);
  std::memcpy(given, known, std::min(size, known_size));
  std::memcpy(given, &size, sizeof(size));
}

int32_t Call::choice(const Name& name, const char* type, int32_t value, int32_t first,
                     int32_t last) const {
  if (value < first || value > last) {
    fail(name, " must be a ", type, " from ", first, " to ", last, ", got ", value);
  }
  return value;
}

DType Call::dtype(const Name& name, trine_dtype value) const {
  if (value < 1 || value > std::ssize(kDTypes)) {
    fail<Error::Kind::kType>(name, " must be a trine_dtype from 1 to ", std::size(kDTypes),
                             ", got ", value);
  }
  return kDTypes[value - 1];
}

std::optional<Device> Call::device(const Name& owner, trine_device kind, int32_t index) const {
  choice(owner.dot("device"), "trine_device", kind, TRINE_DEVICE_DEFAULT, TRINE_DEVICE_CUDA);
  if (kind == TRINE_DEVICE_CUDA) return Device::cuda(index);
  if (index != 0) fail(owner.dot("device_index"), " is only for TRINE_DEVICE_CUDA, got ", index);
  return kind == TRINE_DEVICE_CPU ? std::optional(Device::cpu()) : std::nullopt;
}

Tensor Call::tensor(const Name& name, const trine_tensor* given) const {
  const trine_tensor view = read(given, name);
  if (view.rank < 0 || view.rank > kMaxRank) {
    fail(name.dot("rank"), " must be from 0 to ", kMaxRank, ", got ", view.rank);
  }
  const DType type = dtype(name.dot("dtype"), view.dtype);
  const Device place = device(name, view.device, view.device_index).value_or(Device::cpu());
  const Dims shape(array(name.dot("shape"), view.shape, view.rank));
  try {
    if (view.strides == nullptr) return {view.data, type, shape, place};
    return {view.data, type, shape, Dims(std::span(view.strides, view.rank)), place};
  } catch (const Error& error) {
    fail(name, ": ", error.what());
  }
}

std::optional<Tensor> Call::optional_tensor(const Name& name, const trine_tensor* given) const {
  return given == nullptr ? std::nullopt : std::optional(tensor(name, given));
}

std::vector<Tensor> Call::tensors(const char* name, const trine_tensor* const* given,
                                  size_t count) const {
  std::vector<Tensor> views;
  for (const trine_tensor* view : array(name, given, count)) {
    views.push_back(tensor({name, views.size()}, view));
  }
  return views;
}

std::variant<float, Tensor> Call::scale(const char* plural, const float* number,
                                        const trine_tensor* given) const {
  if (given == nullptr) return unless_null(number).value_or(1.0F);
  if (number != nullptr) {
    fail("give ", std::string_view(plural, std::strlen(plural) - 1), " or ", plural, ", got both");
  }
  return tensor(plural, given);
}

trine_dtype to_c(DType dtype) {
  return static_cast<trine_dtype>(std::ranges::find(kDTypes, dtype) - kDTypes + 1);
}

trine_device to_c(Device device) { return device.is_cuda() ? TRINE_DEVICE_CUDA : TRINE_DEVICE_CPU; }

}  // namespace trine::c_api
