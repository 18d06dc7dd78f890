// The host function that launches each op's kernels. The caller has made the GPU current.
#pragma once

#include <cstddef>

#include "core/decoder_params.h"
#include "core/logit_params.h"
#include "core/packing_params.h"
#include "core/screen_params.h"
#include "cuda/runtime/gpu.h"

namespace trine::cuda {

struct LinearPlan;

void cache_write(const Gpu& gpu, const CacheWriteParams& params);
void attention(const Gpu& gpu, const AttentionParams& params, std::byte* scratch);
// Decode attention on the lean kernel, alone or with RoPE and the write to the cache. Where that
// kernel does not suit, they do nothing and return false.
bool try_lean_attention(const Gpu& gpu, const AttentionParams& params, std::byte* scratch);
bool try_lean_attention(const Gpu& gpu, const RopeParams& rope, const AttentionParams& params,
                        std::byte* scratch);
void merge_attention(const Gpu& gpu, const MergeParams& params);
void packed_linear(const Gpu& gpu, const PackedLinearParams& params, std::byte* scratch);
void planned_linear(const Gpu& gpu, const PackedLinearParams& params, const LinearPlan& plan,
                    std::byte* scratch);

// A GEMV for one token and aligned 16-bit rows. Otherwise it does nothing and returns false.
bool try_dense_vector(const Gpu& gpu, const DenseLinearParams& params);
void embedding(const Gpu& gpu, const EmbeddingParams& params);
void packed_embedding(const Gpu& gpu, const PackedEmbeddingParams& params);
void measure(const Gpu& gpu, const MeasureParams& params);
void pack(const Gpu& gpu, const PackParams& params);
void rms_norm(const Gpu& gpu, const RmsNormParams& params);
void combine(const Gpu& gpu, const CombineParams& params);
void gated_activation(const Gpu& gpu, const GatedParams& params);
void rope_angles(const Gpu& gpu, const RopeAnglesParams& params);
void rope(const Gpu& gpu, const RopeParams& params);
void rotate(const Gpu& gpu, const RotateParams& params);
void screen_input(const Gpu& gpu, const ScreenInputParams& params);
size_t rescore_scratch(const Rows& x);
void rescore(const Gpu& gpu, const RescoreParams& params, std::byte* scratch);
void fill_sample_rows(const Gpu& gpu, const SampleRowsParams& params);
void sample(const Gpu& gpu, const SampleParams& params);
void adjust_logits(const Gpu& gpu, const AdjustParams& params);
void log_probabilities(const Gpu& gpu, const LogprobParams& params);

}  // namespace trine::cuda
