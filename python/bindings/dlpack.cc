#include "dlpack.h"

#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>
#include <vector>

#include "core/fail.h"

namespace trine::python {
namespace {

using nb::dlpack::dltensor;
using Code = nb::dlpack::dtype_code;

// nanobind describes the tensor, but keeps this header of DLPack 1.x to itself. Its own importer
// would hide the flag that marks a copy, and writing to a copy would lose the result.
struct VersionedCapsule {
  static constexpr uint64_t kReadOnly = 1;
  static constexpr uint64_t kCopied = 2;

  static VersionedCapsule& of(nb::handle capsule) {
    void* header = PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned");
    if (header == nullptr) throw nb::python_error();
    return *static_cast<VersionedCapsule*>(header);
  }

  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  dltensor tensor;
};

// DLPack's table of C functions, up to the one that describes an array without exporting it.
struct ExchangeApi {
  uint32_t major, minor;
  void *older_table, *allocate, *export_owned, *import_owned;
  DescribeArray describe;
};

// What NumPy's __array_struct__ points to.
struct NumpyStruct {
  static constexpr int kNativeOrder = 0x200;
  static constexpr int kWritable = 0x400;

  int two;
  int rank;
  char kind;
  int item_bytes;
  int flags;
  const Py_intptr_t* shape;
  const Py_intptr_t* strides;
  void* data;
};

struct TypeNames {
  DType dtype;
  const char* name;
  Code code;
  char numpy_kind;  // 0 for the types of ml-dtypes, which go by name.
};

constexpr TypeNames kTypes[] = {
    {DType::kF32, "float32", Code::Float, 'f'},
    {DType::kF16, "float16", Code::Float, 'f'},
    {DType::kBF16, "bfloat16", Code::Bfloat, 0},
    {DType::kI8, "int8", Code::Int, 'i'},
    {DType::kU8, "uint8", Code::UInt, 'u'},
    {DType::kI32, "int32", Code::Int, 'i'},
    {DType::kI64, "int64", Code::Int, 'i'},
    {DType::kF8E4M3, "float8_e4m3fn", Code::Float8_E4M3FN, 0},
};

template <class Matches>
const TypeNames* find_type(Matches matches) {
  for (const TypeNames& type : kTypes) {
    if (matches(type)) return &type;
  }
  return nullptr;
}

const TypeNames& names_of(DType dtype) {
  return *find_type([=](const TypeNames& type) { return type.dtype == dtype; });
}

nb::dlpack::dtype dlpack_type(const TypeNames& type) {
  return {static_cast<uint8_t>(type.code), static_cast<uint8_t>(8 * size_of(type.dtype)), 1};
}

int dlpack_type(Device device) {
  return device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value;
}

[[noreturn]] void refuse_dtype(const char* op, const char* name, std::string_view got) {
  fail<Error::Kind::kType>(op, ": ", name, " has the dtype ", got, ", which is not supported; ",
                           "floats are float32, float16 or bfloat16, indices int32 or int64, ",
                           "and an fp8 KV cache is float8_e4m3fn");
}

std::string dlpack_type_name(const dltensor& source) {
  // Both are in the order of DLPack's codes.
  constexpr const char* kKinds[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  constexpr const char* kFp8Formats[] = {"e3m4",     "e4m3", "e4m3b11fnuz", "e4m3fn",
                                         "e4m3fnuz", "e5m2", "e5m2fnuz",    "e8m0fnu"};
  if (source.dtype.code < std::size(kKinds))
    return concat(kKinds[source.dtype.code], int{source.dtype.bits});
  const size_t format = source.dtype.code - std::size(kKinds);
  return format < std::size(kFp8Formats) ? concat("float8_", kFp8Formats[format])
                                         : concat("float", int{source.dtype.bits});
}

void check_rank(const char* op, const char* name, int rank) {
  if (rank > kMaxRank) fail(op, ": ", name, " must have at most ", kMaxRank, " axes, got ", rank);
}

Tensor::Pointer pointer(void* data, bool read_only) {
  return read_only ? Tensor::Pointer(static_cast<const void*>(data)) : Tensor::Pointer(data);
}

Tensor from_dlpack(const dltensor& source, bool read_only, const char* op, const char* name,
                   bool takes_bool) {
  const TypeNames* type =
      find_type([&](const TypeNames& candidate) { return dlpack_type(candidate) == source.dtype; });
  if (takes_bool && source.dtype == nb::dtype<bool>()) type = &names_of(DType::kU8);
  if (type == nullptr) refuse_dtype(op, name, dlpack_type_name(source));
  Device device;
  const int kind = source.device.device_type;
  if (kind == nb::device::cuda::value || kind == nb::device::cuda_managed::value) {
    device = Device::cuda(source.device.device_id);
  } else if (kind != nb::device::cpu::value && kind != nb::device::cuda_host::value) {
    fail(op, ": ", name, " must be on the CPU or a CUDA device, got DLPack device type ", kind);
  }
  check_rank(op, name, source.ndim);
  const auto data = pointer(static_cast<std::byte*>(source.data) + source.byte_offset, read_only);
  const Dims shape(std::span(source.shape, source.ndim));
  if (source.strides == nullptr) return {data, type->dtype, shape, device};
  return {data, type->dtype, shape, Dims(std::span(source.strides, source.ndim)), device};
}

}  // namespace

const char* name_of(DType dtype) { return names_of(dtype).name; }

std::optional<DType> dtype_named(std::string_view name) {
  const TypeNames* type = find_type([=](const TypeNames& other) { return other.name == name; });
  return type != nullptr ? std::optional(type->dtype) : std::nullopt;
}

// The capsule is left unconsumed, so that its own destructor releases the tensor.
Tensor from_capsule(nb::handle capsule, const char* op, const char* name, bool takes_bool) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    // An unversioned capsule starts with its tensor.
    const auto* tensor = static_cast<dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    return from_dlpack(*tensor, false, op, name, takes_bool);
  }
  const VersionedCapsule& managed = VersionedCapsule::of(capsule);
  if (managed.major != 1) fail(op, ": ", name, " uses DLPack ", managed.major, ", not 1");
  const bool read_only =
      (managed.flags & (VersionedCapsule::kReadOnly | VersionedCapsule::kCopied)) != 0;
  return from_dlpack(managed.tensor, read_only, op, name, takes_bool);
}

DescribeArray describer_of(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* table = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return table->major == 1 ? table->describe : nullptr;
}

Tensor from_description(DescribeArray describe, nb::handle array, const char* op, const char* name,
                        bool takes_bool) {
  dltensor tensor;
  if (describe(array.ptr(), &tensor) != 0) throw nb::python_error();
  return from_dlpack(tensor, false, op, name, takes_bool);
}

// This is faster than NumPy's DLPack export, which also refuses the types of ml-dtypes.
Tensor from_numpy(nb::handle array, const char* op, const char* name, bool takes_bool) {
  static PyObject* const kAttribute = PyUnicode_InternFromString("__array_struct__");
  const nb::object capsule = nb::getattr(array, kAttribute);
  const auto& source = *static_cast<NumpyStruct*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  const TypeNames* type = find_type([&](const TypeNames& candidate) {
    return candidate.numpy_kind == source.kind && size_of(candidate.dtype) == source.item_bytes;
  });
  if (takes_bool && source.kind == 'b') type = &names_of(DType::kU8);
  if (type == nullptr || (source.flags & NumpyStruct::kNativeOrder) == 0) {
    const nb::object dtype = array.attr("dtype");
    const nb::str type_name(dtype.attr("type").attr("__name__"));
    type = find_type([&](const TypeNames& candidate) {
      return candidate.numpy_kind == 0 && std::string_view(candidate.name) == type_name.c_str();
    });
    if (type == nullptr) refuse_dtype(op, name, nb::str(dtype).c_str());
  }
  check_rank(op, name, source.rank);
  Dims shape;
  Dims strides;
  for (int axis = 0; axis < source.rank; ++axis) {
    if (source.shape[axis] > 1 && source.strides[axis] % source.item_bytes != 0) {
      fail(op, ": the strides of ", name, " must be whole elements, got ", source.strides[axis],
           " bytes");
    }
    shape.push_back(source.shape[axis]);
    strides.push_back(source.strides[axis] / source.item_bytes);
  }
  return {pointer(source.data, (source.flags & NumpyStruct::kWritable) == 0), type->dtype, shape,
          strides, Device::cpu()};
}

nb::object to_capsule(const Array& array, nb::handle max_version, bool is_copy) {
  const Tensor& view = array.view;
  const std::vector<size_t> shape(view.shape().begin(), view.shape().end());
  const nb::object exporter =
      nb::cast(nb::ndarray<nb::array_api>(
                   view.data(), shape.size(), shape.data(), nb::cast(array, nb::rv_policy::copy),
                   view.strides().begin(), dlpack_type(names_of(view.dtype())),
                   dlpack_type(view.device()), view.device().index),
               nb::rv_policy::reference);
  nb::object capsule = exporter.attr("__dlpack__")(nb::arg("max_version") = max_version);
  if (is_copy && PyCapsule_IsValid(capsule.ptr(), "dltensor") == 0) {
    VersionedCapsule::of(capsule).flags |= VersionedCapsule::kCopied;
  }
  return capsule;
}

DlpackDevice dlpack_device(Device device) { return {dlpack_type(device), device.index}; }

std::optional<Device> from_dlpack_device(DlpackDevice device) {
  if (device == dlpack_device(Device::cpu())) return Device::cpu();
  const auto [type, index] = device;
  if (type != nb::device::cuda::value || index < 0 || index >= cuda_device_count()) return {};
  return Device::cuda(index);
}

}  // namespace trine::python
