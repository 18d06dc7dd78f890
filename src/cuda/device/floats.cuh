// Float types on the device, chosen at compile time or at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "trine/tensor.h"

namespace trine::cuda {

// Calls body(T{}), where T is the device's type for a float dtype. `body` may be host or device
// code.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ __forceinline__ auto visit_float(DType dtype, Body&& body) {
  if (dtype == DType::kF32) return body(float{});
  if (dtype == DType::kF16) return body(__half{});
  return body(__nv_bfloat16{});
}

// The same for the types that a KV cache may hold. Conversion to fp8 saturates.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ __forceinline__ auto visit_cached(DType dtype, Body&& body) {
  if (dtype == DType::kF8E4M3) return body(__nv_fp8_e4m3{});
  return visit_float(dtype, body);
}

// Consecutive elements, aligned so that they move in vector loads and stores.
template <class T, int kLanes>
struct alignas(kLanes * sizeof(T) < 16 ? kLanes * sizeof(T) : 16) Vector {
  T lanes[kLanes];
};

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

// Rounds two floats to a 16-bit type and packs them into one register.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class View>
__device__ __forceinline__ float load_float(const View& view, int64_t offset) {
  return visit_float(view.dtype, [&]<class T>(T) {
    return static_cast<float>(static_cast<const T*>(view.data)[offset]);
  });
}

template <class View>
__device__ __forceinline__ void store_float(const View& view, int64_t offset, float value) {
  visit_float(view.dtype, [&]<class T>(T) { static_cast<T*>(view.data)[offset] = T(value); });
}

// Stores four consecutive elements, whose address must be aligned to their total size.
template <class View>
__device__ __forceinline__ void store_four(const View& view, int64_t offset, float4 values) {
  visit_float(view.dtype, [&]<class T>(T) {
    T* to = static_cast<T*>(view.data) + offset;
    if constexpr (std::is_same_v<T, float>) {
      *reinterpret_cast<float4*>(to) = values;
    } else {
      *reinterpret_cast<uint2*>(to) = {pack_pair<T>(values.x, values.y),
                                       pack_pair<T>(values.z, values.w)};
    }
  });
}

}  // namespace trine::cuda
