// The checked arguments of the decoder's private ops, as params.h holds those of the public ones.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "core/params.h"
#include "trine/generate_options.h"

namespace trine {

struct DenseLinearParams {
  Rows x, weight, out;
  SumOrder order = SumOrder::kFree;
};

// Products that share their x. The weights lie apart, as they do in a mapped file.
struct JoinedDenseParams {
  std::vector<DenseLinearParams> parts;
};

struct EmbeddingParams {
  Rows table, out;
  Indices ids;
};

struct PackedEmbeddingParams {
  WeightPanels table;
  Rows out;
  Indices ids;
};

struct RmsNormParams {
  Rows x, out;
  Floats weight;
  float epsilon = 0;
};

enum class Combine { kAdd, kMultiply };

// out = left + right, or left * right. `out` may be `left`.
struct CombineParams {
  Rows left, right, out;
  Combine kind = Combine::kAdd;
};

struct GatedParams {
  Rows gate, up, out;
  Gate kind = Gate::kSilu;
};

struct RopeAnglesParams {
  Indices positions;
  Floats frequencies;
  Rows out;
  float magnitude = 1;
};

// Rotates q in place, and k on its way into the cache. A kernel may or may not rotate `cache.k`
// too.
struct RopeParams {
  Heads q;
  CacheWriteParams cache;
  Rows angles;  // For each token, dim / 2 cosines and then as many sines.
  NormParams q_norm, k_norm;
  int64_t heads = 0;  // Of q.
};

// How to draw a token from one row of logits. The request's options reach the kernel as they are.
struct SampleRow {
  GenerateOptions options;
  float uniform = 0;  // The random number, in [0, 1), that decides the draw.
};
static_assert(std::is_trivially_copyable_v<SampleRow>, "it is copied to the device as bytes");

struct SampleParams {
  Rows logits;
  const SampleRow* rows = nullptr;
  int32_t* tokens = nullptr;
  int64_t token_stride = 1;
};

}  // namespace trine
