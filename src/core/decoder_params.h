// The same as params.h, for the private ops of a decoder.
#pragma once

#include <cstdint>

#include "core/params.h"

namespace trine {

struct DenseLinearParams {
  Rows x, weight, out;
};

struct EmbeddingParams {
  Rows table, out;
  Indices ids;
};

struct TernaryEmbeddingParams {
  TritPanels table;
  Rows out;
  Indices ids;
};

struct RmsNormParams {
  Rows x, out;
  Floats weight;
  float epsilon = 0;
};

struct AccumulateParams {
  Rows addend, sum;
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

// The rows of `cache.k` are rotated on their way, and may be left rotated or not.
struct RopeParams {
  Heads q;
  CacheWriteParams cache;
  Rows angles;  // For each token, dim / 2 cosines and then as many sines.
  NormParams q_norm, k_norm;
  int64_t heads = 0;  // Of q.
};

// The columns of a row of sampling settings.
enum SampleSetting { kTemperature, kTopK, kTopP, kUniform, kSampleSettings };

struct SampleParams {
  Rows logits;
  Rows settings;  // f32
  int32_t* tokens = nullptr;
  int64_t token_stride = 1;
};

}  // namespace trine
