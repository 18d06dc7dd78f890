// Vectorised loads and stores for any float type. A Run is a few consecutive elements, held as f32:
// four if the alignment of all of a kernel's views allows it, and otherwise one.
#pragma once

#include "core/views.h"
#include "cuda/device/floats.cuh"

namespace trine::cuda {

// Setting a view's dtype to this constant removes the branches on dtype from its loads, so that
// several can be in flight at once.
template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kF32
                                  : std::is_same_v<T, __half> ? DType::kF16
                                                              : DType::kBF16;

// Whether a view can be accessed four elements at a time.
inline bool takes_fours(const Rows& rows) {
  return rows.axes == 1 && rows.width % 4 == 0 && is_aligned(rows, 4 * size_of(rows.dtype));
}

inline bool takes_fours(const Floats& vector) {
  return vector.data == nullptr || is_aligned(vector, 4 * size_of(vector.dtype));
}

template <int kCount>
struct Run {
  float values[kCount];
};

// `start` is the offset of the row.
template <int kCount, class View>
__device__ __forceinline__ Run<kCount> load_run(const View& view, int64_t start, int64_t column) {
  if constexpr (kCount == 1) {
    return {load_float(view, start + column * view.step)};
  } else {
    return visit_float(view.dtype, [&]<class T>(T) {
      using Word = std::conditional_t<sizeof(T) == 4, uint4, uint2>;
      const Word bits =
          *reinterpret_cast<const Word*>(static_cast<const T*>(view.data) + start + column);
      const auto four = bits_as<Vector<T, 4>>(bits);
      return Run<4>{four.lanes[0], four.lanes[1], four.lanes[2], four.lanes[3]};
    });
  }
}

template <int kCount, class View>
__device__ __forceinline__ void store_run(const View& view, int64_t start, int64_t column,
                                          const Run<kCount>& run) {
  if constexpr (kCount == 1) {
    store_float(view, start + column * view.step, run.values[0]);
  } else {
    store_four(view, start + column, {run.values[0], run.values[1], run.values[2], run.values[3]});
  }
}

}  // namespace trine::cuda
