// The CPU kernels, and how they reach the code for a context's instruction set.
#pragma once

#include <array>
#include <cstddef>

#include "core/decoder_params.h"
#include "cpu/isa/target.h"
#include "runtime/kernels.h"

// Picks the version of a Highway function that was compiled for the target of `cpu`. Highway's own
// dispatch makes one choice for the whole process, which other libraries share, so it is not used.
#define TRINE_FOR_TARGET(cpu, function)                                                    \
  (std::array<decltype(&HWY_STATIC_DISPATCH(function)), 5>{                                \
      HWY_CHOOSE_FALLBACK(function), HWY_CHOOSE_SSE4(function), HWY_CHOOSE_AVX2(function), \
      HWY_CHOOSE_AVX3(function), HWY_CHOOSE_NEON(function)}[static_cast<int>((cpu).target.simd)])

namespace trine::cpu {

struct Cpu {
  Target target;
  int threads = 1;
};

void cache_write(const Cpu& cpu, const CacheWriteParams& params);
size_t attention_scratch(const Cpu& cpu, int dim);
void attention(const Cpu& cpu, const AttentionParams& params, std::byte* scratch);
void merge_attention(const Cpu& cpu, const MergeParams& params);

PanelCodec panel_codec(int bits);
size_t packed_linear_scratch(const Cpu& cpu, const PackedLinearParams& params);
void packed_linear(const Cpu& cpu, const PackedLinearParams& params, std::byte* scratch);

struct BlockProgram;
void run_fused(const Cpu& cpu, const BlockProgram& program, const FusedBuffers& buffers);

size_t dense_linear_scratch(const Rows& x);
void dense_linear(const Cpu& cpu, const JoinedDenseParams& params, std::byte* scratch);
void embedding(const Cpu& cpu, const EmbeddingParams& params);
void packed_embedding(const Cpu& cpu, const PackedEmbeddingParams& params);
void rms_norm(const Cpu& cpu, const RmsNormParams& params);
void combine(const Cpu& cpu, const CombineParams& params);
void gated_activation(const Cpu& cpu, const GatedParams& params);
void rope_angles(const Cpu& cpu, const RopeAnglesParams& params);
void rope(const Cpu& cpu, const RopeParams& params);
void rotate(const Cpu& cpu, const RotateParams& params);
void screen_input(const Cpu& cpu, const ScreenInputParams& params);
size_t rescore_scratch(const Cpu& cpu, const Rows& x);
void rescore(const Cpu& cpu, const RescoreParams& params, std::byte* scratch);
void fill_sample_rows(const SampleRowsParams& params);
void sample(const Cpu& cpu, const SampleParams& params, float* scratch);
void adjust_logits(const Cpu& cpu, const AdjustParams& params);
void log_probabilities(const Cpu& cpu, const LogprobParams& params);

}  // namespace trine::cpu
