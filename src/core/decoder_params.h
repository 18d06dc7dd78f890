// The checked arguments of the decoder's ops, as params.h holds those of attention and of the
// packed linear layer.
#pragma once

#include <cmath>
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
  // If there is a residual, x + residual is stored in `sum`, and what is stored is normalised.
  Rows residual{}, sum{};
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
  // Whether the attention that follows has a row that reads the keys of another row.
  bool rows_read_each_other = false;
};

inline constexpr int kMostRotatedPairs = 512;

// Rotates q and k in place, by angles that it computes itself.
struct RotateParams {
  Heads q, k;
  Indices positions;  // [batch, tokens]
  Floats frequencies;
  int64_t batch = 0, tokens = 0;
  int64_t heads = 0, kv_heads = 0;
  int pairs = 0;
  bool interleaved = false;
};

// How to draw a token from one row of logits. The request's options reach the kernel as they are.
struct SampleRow {
  GenerateOptions options;
  float uniform = 0;  // The random number, in [0, 1), that decides the draw.
};
static_assert(std::is_trivially_copyable_v<SampleRow>, "it is copied to the device as bytes");

// The number that decides a seed's draw at a position. This is SplitMix64, which keeps no state, so
// preemption and discarded draws do not change a request's random numbers.
TRINE_HOST_DEVICE inline float uniform_for(uint64_t seed, uint64_t position) {
  const auto output = [](uint64_t start, uint64_t index) {
    uint64_t bits = start + (index + 1) * 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31U);
  };
  return static_cast<float>(output(output(seed, 0), position) >> 40U) * 0x1p-24F;
}

// Fills the SampleRows of the public op. Where an array is null, every row takes the number in
// `shared`, and row i the seed + i.
struct SampleRowsParams {
  // read(array) gives this row's element of an array of floats.
  template <class Read>
  TRINE_HOST_DEVICE void fill(int64_t row, Read read) const {
    GenerateOptions options = shared;
    if (temperature.data != nullptr)
      options.temperature = fminf(fmaxf(read(temperature), 0), 3e38F);
    if (top_k.data != nullptr) options.top_k = top_k.at(row);
    if (top_p.data != nullptr) options.top_p = fmaxf(fminf(read(top_p), 1), 1e-30F);
    if (min_p.data != nullptr) options.min_p = fminf(fmaxf(read(min_p), 0), 1);
    out[row] = {options, uniform_for(seeds.data != nullptr ? seeds.at(row) : seed + row, 0)};
  }

  GenerateOptions shared;
  uint64_t seed = 0;
  Floats temperature, top_p, min_p;
  Indices top_k, seeds;
  SampleRow* out = nullptr;
  int64_t count = 0;
};

// Why a row has no token to draw.
enum class DrawFailure : int32_t {
  kNone,
  kNotFinite,    // A logit is NaN or plus infinity.
  kNoTokenLeft,  // They are all minus infinity.
};

// `largest` is a row's largest logit, where NaN counts as infinity.
TRINE_HOST_DEVICE inline DrawFailure failure_with(float largest) {
  if (largest == -INFINITY) return DrawFailure::kNoTokenLeft;
  return largest == INFINITY ? DrawFailure::kNotFinite : DrawFailure::kNone;
}

TRINE_HOST_DEVICE inline bool is_greedy(const GenerateOptions& options) {
  return options.temperature <= 0 || options.top_k == 1;
}

struct SampleParams {
  Rows logits;
  const SampleRow* rows = nullptr;
  int32_t* tokens = nullptr;
  int64_t token_stride = 1;
  DrawFailure* failures = nullptr;  // One for each row. Without them, such a row gives -1.
};

}  // namespace trine
