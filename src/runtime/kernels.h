// The kernels that a back end provides, as one small interface for each family of ops. Arguments
// have been checked, and `scratch` is aligned and as large as the matching function asked for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/decoder_params.h"
#include "core/screen_params.h"

namespace trine {

struct AdjustParams;
struct LogprobParams;

class AttentionKernels {
 public:
  virtual ~AttentionKernels() = default;

  virtual void cache_write(const CacheWriteParams& params) = 0;
  virtual size_t attention_scratch(int dim, bool batch_invariant) const = 0;
  virtual void attention(const AttentionParams& params, std::byte* scratch) = 0;
  virtual void merge_attention(const MergeParams& params) = 0;
};

// Host functions that pack kPanelRows rows of `columns` signed codes into one panel, and unpack it.
struct PanelCodec {
  void (*pack)(const int8_t* codes, int64_t columns, uint8_t* panel);
  void (*unpack)(const uint8_t* panel, int64_t columns, int8_t* codes);
};

// Matrix products and row lookups, for each weight format.
class LinearKernels {
 public:
  virtual ~LinearKernels() = default;

  virtual PanelCodec panel_codec(int bits) const = 0;
  // Whether packed_linear can apply params.fusion itself.
  virtual bool can_fuse(const PackedLinearParams& params) const = 0;
  virtual size_t packed_linear_scratch(const PackedLinearParams& params) const = 0;
  virtual void packed_linear(const PackedLinearParams& params, std::byte* scratch) = 0;
  virtual void packed_embedding(const PackedEmbeddingParams& params) = 0;

  virtual size_t dense_linear_scratch(const Rows& x) const = 0;
  virtual void dense_linear(const JoinedDenseParams& params, std::byte* scratch) = 0;
  virtual void embedding(const EmbeddingParams& params) = 0;
};

// What a decoder needs between its linear layers and attention.
class DecoderKernels {
 public:
  virtual ~DecoderKernels() = default;

  virtual void rms_norm(const RmsNormParams& params) = 0;
  virtual void combine(const CombineParams& params) = 0;
  virtual void gated_activation(const GatedParams& params) = 0;
  virtual void rope_angles(const RopeAnglesParams& params) = 0;
  virtual void rope(const RopeParams& params) = 0;
  virtual void rotate(const RotateParams& params) = 0;
  virtual void screen_input(const ScreenInputParams& params) = 0;
  virtual size_t rescore_scratch(const Rows& x) const = 0;
  virtual void rescore(const RescoreParams& params, std::byte* scratch) = 0;
  virtual void fill_sample_rows(const SampleRowsParams& params) = 0;
  // On the CPU, scratch holds one f32 for each logit.
  virtual void sample(const SampleParams& params, float* scratch) = 0;
  virtual void adjust_logits(const AdjustParams& params) = 0;
  virtual void log_probabilities(const LogprobParams& params) = 0;
};

struct FusedKernel;
struct FusedBuffers;
class FusedProgram;

// Fused expressions. A kernel is prepared once, and then run on any buffers of the same layout.
class ExprKernels {
 public:
  virtual ~ExprKernels() = default;

  // Back ends with the same variant can run each other's programs.
  virtual int64_t variant() const = 0;
  // Enough for any program with at most these numbers of instructions and reductions.
  virtual size_t fused_scratch(int instructions, int reductions) const = 0;
  // The FusedKernel::partial_rows for a kernel that sums its rows, or 0 if it cannot run here.
  virtual int64_t partial_rows(const FusedKernel& kernel) const = 0;
  virtual std::unique_ptr<FusedProgram> prepare_fused(const FusedKernel& kernel) const = 0;
  virtual void run_fused(const FusedProgram& program, const FusedBuffers& buffers) = 0;
};

}  // namespace trine
