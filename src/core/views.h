// Plain structs that kernels take in place of a Tensor. Strides and offsets count elements, and
// `step` is always the stride of the last axis.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "trine/tensor.h"

namespace trine {

// A tensor [..., width], seen as `count` rows.
struct Rows {
  TRINE_HOST_DEVICE int64_t offset(int64_t row) const {
    int64_t result = 0;
    for (int axis = axes - 1; axis > 0; --axis) {
      result += row % sizes[axis] * strides[axis];
      row /= sizes[axis];
    }
    return result + row * strides[0];
  }

  void* data = nullptr;
  DType dtype = DType::kF32;
  // The number of leading axes after contiguous ones are coalesced. It is nearly always 1.
  int axes = 1;
  int64_t count = 0;
  int64_t width = 0;
  int64_t step = 1;  // The stride within a row.
  int64_t sizes[kMaxRank - 1] = {};
  int64_t strides[kMaxRank - 1] = {};
};

// A vector of floats. A null pointer stands for an argument that was left out.
struct Floats {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t step = 0;
};

// A vector or matrix of int32 or int64. A null pointer stands for an argument that was left out.
struct Indices {
  TRINE_HOST_DEVICE int64_t at(int64_t row, int64_t column = 0) const {
    const int64_t offset = row * row_stride + column * column_stride;
    return wide ? static_cast<const int64_t*>(data)[offset]
                : static_cast<const int32_t*>(data)[offset];
  }

  const void* data = nullptr;
  // True for int64.
  bool wide = false;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// An attention tensor [outer, tokens, heads, dim], where `outer` indexes the pages of a KV cache or
// the sequences of a batch.
struct Heads {
  TRINE_HOST_DEVICE int64_t offset(int64_t outer, int64_t token, int64_t head) const {
    return outer * outer_stride + token * token_stride + head * head_stride;
  }

  // Whether the token stride is smaller than the channel stride, as in a transposed cache.
  TRINE_HOST_DEVICE bool tokens_innermost() const {
    const auto distance = [](int64_t stride) { return stride < 0 ? -stride : stride; };
    return token_stride != 0 && distance(token_stride) < distance(step);
  }

  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t outer_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t step = 1;
};

// An f32 for each head, such as an fp8 cache's scales, or `number` for all if `data` is null.
struct HeadScales {
  TRINE_HOST_DEVICE float at(int64_t head) const {
    return data != nullptr ? data[head * step] : number;
  }

  const float* data = nullptr;
  int64_t step = 0;
  float number = 1;
};

Rows rows_of(const Tensor& tensor);
Floats floats_of(const Tensor& vector);
Indices indices_of(const Tensor& tensor);
// Takes [outer, tokens, heads, dim], or the same with leading axes left out.
Heads heads_of(const Tensor& tensor);
// Takes a tensor with one value for each head, such as the LSE: [outer, tokens, heads], or the same
// with leading axes left out.
Heads head_values_of(const Tensor& tensor);

// Whether each row is contiguous and starts on a multiple of `bytes`.
bool is_aligned(const Rows& rows, int64_t bytes);
bool is_aligned(const Floats& vector, int64_t bytes);
// Whether every row of `dim` elements can be read as a whole number of aligned vectors of `bytes`
// bytes.
bool is_vectorizable(const Heads& view, int64_t dim, int64_t bytes);

}  // namespace trine
