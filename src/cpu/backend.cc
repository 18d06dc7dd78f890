#include "cpu/backend.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <utility>

#include "core/fail.h"
#include "cpu/attention/backward.h"
#include "cpu/experts/kernels.h"
#include "cpu/expr/program.h"
#include "cpu/indices.h"
#include "cpu/kernels.h"
#include "cpu/linear/layout.h"
#include "cpu/step.h"
#include "runtime/backend.h"
#include "runtime/host_memory.h"
#include "runtime/parallel.h"
#include "runtime/training_kernels.h"

namespace trine::cpu {
namespace {

class ImmediateReadback final : public Readback {
 public:
  void start(const void* from, size_t bytes) override {
    const auto* first = static_cast<const std::byte*>(from);
    bytes_.assign(first, first + bytes);
  }
  const void* finish() override { return bytes_.data(); }

 private:
  std::vector<std::byte> bytes_;
};

class CpuMemory final : public DeviceMemory {
 public:
  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    constexpr std::align_val_t kCacheLine{64};
    auto* memory = static_cast<std::byte*>(::operator new(bytes, kCacheLine, std::nothrow));
    if (memory == nullptr)
      fail<Error::Kind::kMemory>("cannot allocate ", bytes, " bytes on the CPU");
    return {memory, [](std::byte* pointer) { ::operator delete(pointer, kCacheLine); }};
  }
  size_t free_bytes() const override { return free_host_memory(); }
  void upload(void* to, const void* from, size_t bytes) override {
    std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
  }
  void download(void* to, const void* from, size_t bytes) override { upload(to, from, bytes); }
  std::unique_ptr<Readback> make_readback(size_t /*bytes*/) override {
    return std::make_unique<ImmediateReadback>();
  }
};

class CpuAttention final : public AttentionKernels {
 public:
  explicit CpuAttention(const Cpu& cpu) : cpu_(cpu) {}

  void cache_write(const CacheWriteParams& params) override {
    check_indices(params);
    cpu::cache_write(cpu_, params);
  }
  size_t attention_scratch(int dim, bool /*batch_invariant*/) const override {
    return cpu::attention_scratch(cpu_, dim);
  }
  void attention(const AttentionParams& params, std::byte* scratch) override {
    check_indices(params);
    cpu::attention(cpu_, params, scratch);
  }
  void merge_attention(const MergeParams& params) override { cpu::merge_attention(cpu_, params); }

 private:
  const Cpu& cpu_;
};

class CpuBackward final : public BackwardKernels {
 public:
  explicit CpuBackward(const Cpu& cpu) : cpu_(cpu) {}

  size_t attention_backward_scratch(int64_t rows, int dim) const override {
    return cpu::attention_backward_scratch(cpu_, rows, dim);
  }
  void attention_backward(const AttentionBackwardParams& params, std::byte* scratch) override {
    check_indices(params.forward);
    cpu::attention_backward(cpu_, params, scratch);
  }

 private:
  const Cpu& cpu_;
};

class CpuLinear final : public LinearKernels {
 public:
  explicit CpuLinear(const Cpu& cpu) : cpu_(cpu) {}

  PanelCodec panel_codec(int bits) const override { return cpu::panel_codec(bits); }
  bool can_fuse(const PackedLinearParams& params) const override {
    return params.int8 && params.weight.columns <= kMostFusedColumns;
  }
  size_t packed_linear_scratch(const PackedLinearParams& params) const override {
    return cpu::packed_linear_scratch(cpu_, params);
  }
  void packed_linear(const PackedLinearParams& params, std::byte* scratch) override {
    cpu::packed_linear(cpu_, params, scratch);
  }

  size_t dense_linear_scratch(const Rows& x) const override { return cpu::dense_linear_scratch(x); }
  void dense_linear(const JoinedDenseParams& params, std::byte* scratch) override {
    cpu::dense_linear(cpu_, params, scratch);
  }
  void embedding(const EmbeddingParams& params) override {
    check_indices(params);
    cpu::embedding(cpu_, params);
  }
  void packed_embedding(const PackedEmbeddingParams& params) override {
    check_indices(params);
    cpu::packed_embedding(cpu_, params);
  }

 private:
  const Cpu& cpu_;
};

class CpuDecoder final : public DecoderKernels {
 public:
  explicit CpuDecoder(const Cpu& cpu) : cpu_(cpu) {}

  void rms_norm(const RmsNormParams& params) override { cpu::rms_norm(cpu_, params); }
  void combine(const CombineParams& params) override { cpu::combine(cpu_, params); }
  void gated_activation(const GatedParams& params) override { cpu::gated_activation(cpu_, params); }
  void rope_angles(const RopeAnglesParams& params) override { cpu::rope_angles(cpu_, params); }
  void rope(const RopeParams& params) override {
    check_indices(params.cache);
    cpu::rope(cpu_, params);
    cpu::cache_write(cpu_, params.cache);
  }
  void rotate(const RotateParams& params) override { cpu::rotate(cpu_, params); }
  void screen_input(const ScreenInputParams& params) override { cpu::screen_input(cpu_, params); }
  size_t rescore_scratch(const Rows& x) const override { return cpu::rescore_scratch(cpu_, x); }
  void rescore(const RescoreParams& params, std::byte* scratch) override {
    cpu::rescore(cpu_, params, scratch);
  }
  void fill_sample_rows(const SampleRowsParams& params) override { cpu::fill_sample_rows(params); }
  void sample(const SampleParams& params, float* scratch) override {
    cpu::sample(cpu_, params, scratch);
  }
  void adjust_logits(const AdjustParams& params) override { cpu::adjust_logits(cpu_, params); }
  void log_probabilities(const LogprobParams& params) override {
    cpu::log_probabilities(cpu_, params);
  }

 private:
  const Cpu& cpu_;
};

class CpuExperts final : public ExpertKernels {
 public:
  explicit CpuExperts(const Cpu& cpu) : cpu_(cpu) {}

  void route(const RouteParams& params) override { cpu::route(cpu_, params); }
  size_t grouped_linear_scratch(const GroupedLinearParams& params) const override {
    return cpu::grouped_linear_scratch(cpu_, params);
  }
  void grouped_linear(const GroupedLinearParams& params, std::byte* scratch) override {
    cpu::grouped_linear(cpu_, params, scratch);
  }
  void mix(const MixParams& params) override { cpu::mix(cpu_, params); }

 private:
  const Cpu& cpu_;
};

class CpuExpr final : public ExprKernels {
 public:
  explicit CpuExpr(const Cpu& cpu) : cpu_(cpu) {}

  int64_t variant() const override { return -cpu_.threads; }
  size_t fused_scratch(int instructions, int reductions) const override {
    return BlockProgram::scratch_bound(cpu_.threads, instructions, reductions);
  }
  int64_t partial_rows(const FusedKernel& /*kernel*/) const override { return 0; }
  std::unique_ptr<FusedProgram> prepare_fused(const FusedKernel& kernel) const override {
    return std::make_unique<BlockProgram>(kernel, cpu_.threads);
  }
  void run_fused(const FusedProgram& program, const FusedBuffers& buffers) override {
    cpu::run_fused(cpu_, static_cast<const BlockProgram&>(program), buffers);
  }

 private:
  const Cpu& cpu_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Cpu& cpu) : cpu_(cpu) {}

  Device device() const override { return Device::cpu(); }
  std::string description() const override {
    return concat("CPU (", cpu_.target.name, ", ", cpu_.threads,
                  cpu_.threads == 1 ? " thread)" : " threads)");
  }
  void check() override {}
  void synchronize() override {}
  std::function<void()> record(const std::function<void()>& ops) override { return ops; }
  std::function<void()> compile(StepPlan plan) override {
    return compile_step(*this, std::move(plan));
  }

  DeviceMemory& memory() override { return memory_; }
  AttentionKernels& attention() override { return attention_; }
  LinearKernels& linear() override { return linear_; }
  DecoderKernels& decoder() override { return decoder_; }
  ExpertKernels& experts() override { return experts_; }
  ExprKernels& expr() override { return expr_; }
  BackwardKernels& backward() override { return backward_; }

 private:
  Cpu cpu_;
  CpuMemory memory_;
  CpuAttention attention_{cpu_};
  CpuLinear linear_{cpu_};
  CpuDecoder decoder_{cpu_};
  CpuExperts experts_{cpu_};
  CpuExpr expr_{cpu_};
  CpuBackward backward_{cpu_};
};

}  // namespace

Target default_target() {
  static const std::vector<Target> kSupported = supported_targets();
  const char* forced = std::getenv("TRINE_CPU_TARGET");
  return choose_target(kSupported, forced != nullptr ? forced : "");
}

std::unique_ptr<Backend> make_backend(int threads) {
  return std::make_unique<CpuBackend>(
      Cpu{.target = default_target(), .threads = threads > 0 ? threads : default_threads()});
}

}  // namespace trine::cpu
