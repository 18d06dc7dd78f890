// What a device must provide. A context owns one, bound to its stream or thread count.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "core/decoder_params.h"
#include "core/fused_kernel.h"
#include "runtime/readback.h"
#include "trine/context.h"

namespace trine {

// Host functions that turn kPanelRows dense rows of `columns` int8 trits into one panel and back.
struct PanelCodec {
  void (*pack)(const int8_t* trits, int64_t columns, uint8_t* panel);
  void (*unpack)(const uint8_t* panel, int64_t columns, int8_t* trits);
};

namespace detail {

class Backend {
 public:
  static Backend& of(const Context& context) { return *context.backend_; }

  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual Device device() const = 0;
  virtual std::string description() const = 0;
  virtual void check() = 0;

  // Memory is aligned for any kernel, and may outlive the back end.
  virtual std::shared_ptr<std::byte> allocate(size_t bytes) = 0;
  virtual size_t free_bytes() const = 0;
  // Both are ordered with the ops. The host memory is free for reuse when they return.
  virtual void upload(void* to, const void* from, size_t bytes) = 0;
  virtual void download(void* to, const void* from, size_t bytes) = 0;
  virtual void synchronize() = 0;
  virtual std::unique_ptr<Readback> make_readback(size_t bytes) = 0;
  virtual std::function<void()> record(const std::function<void()>& ops) = 0;

  virtual void cache_write(const CacheWriteParams& params) = 0;
  virtual size_t attention_scratch(int dim, bool batch_invariant) const = 0;
  virtual void attention(const AttentionParams& params, std::byte* scratch) = 0;
  virtual void merge_attention(const MergeParams& params) = 0;

  virtual PanelCodec panel_codec() const = 0;
  virtual bool can_fuse(const TernaryLinearParams& params) const = 0;
  virtual size_t ternary_linear_scratch(const TernaryLinearParams& params) const = 0;
  virtual void ternary_linear(const TernaryLinearParams& params, std::byte* scratch) = 0;

  // Back ends with the same variant can run each other's programs.
  virtual int64_t variant() const = 0;
  // Enough for any program with no more instructions and reductions than these.
  virtual size_t fused_scratch(int instructions, int reductions) const = 0;
  virtual std::unique_ptr<FusedProgram> prepare_fused(const FusedKernel& kernel) const = 0;
  virtual void run_fused(const FusedProgram& program, const FusedBuffers& buffers) = 0;

  virtual size_t dense_linear_scratch(const DenseLinearParams& params) const = 0;
  virtual void dense_linear(const DenseLinearParams& params, std::byte* scratch) = 0;
  virtual void embedding(const EmbeddingParams& params) = 0;
  virtual void ternary_embedding(const TernaryEmbeddingParams& params) = 0;
  virtual void rms_norm(const RmsNormParams& params) = 0;
  virtual void accumulate(const AccumulateParams& params) = 0;
  virtual void gated_activation(const GatedParams& params) = 0;
  virtual void rope_angles(const RopeAnglesParams& params) = 0;
  virtual void rope(const RopeParams& params) = 0;
  // Scratch holds one f32 for each logit.
  virtual void sample(const SampleParams& params, float* scratch) = 0;
};

}  // namespace detail

using detail::Backend;

}  // namespace trine
