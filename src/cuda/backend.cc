#include <filesystem>
#include <utility>

#include "core/fail.h"
#include "cuda/attention/plan.h"
#include "cuda/attention_backward/plan.h"
#include "cuda/experts/launches.h"
#include "cuda/expr/program.h"
#include "cuda/launches.h"
#include "cuda/linear/layout.h"
#include "cuda/linear/plan.h"
#include "cuda/linear/rounded.h"
#include "cuda/runtime/blas.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/jit.h"
#include "cuda/runtime/replay.h"
#include "cuda/step/compiler.h"
#include "runtime/backend.h"
#include "runtime/devices.h"
#include "runtime/step_plan.h"
#include "runtime/training_kernels.h"

namespace trine::cuda {
namespace {

std::string describe_bad_indices(unsigned errors) {
  constexpr std::pair<BadIndex, const char*> kMessages[] = {
      {kBadSlot, "cache_write: slots held a slot past the end of the cache"},
      {kBadPage, "paged_attention: page_table named a page outside the cache"},
      {kBadLength, "paged_attention: seq_lens held a length below 0 or past what page_table spans"},
      {kBadOffsets, "paged_attention: q_starts must rise from 0 to at most the rows of q"},
      {kBadPacking, "attention: q_starts and kv_starts must rise from 0 to at most their rows"},
      {kBadToken, "embedding: ids named a row outside the table"},
      {kBadGroups, "grouped_linear: starts must rise from 0 to at most the rows of x"},
      {kBadTree,
       "paged_attention: tree must give each of a sequence's at most 64 queries an earlier one as "
       "its parent, or -1"},
      {kBadReadScale, "paged_attention: k_scale and v_scale must be 1 unless the cache is fp8"},
      {kBadWriteScale, "cache_write: k_scale and v_scale must be 1 unless the cache is fp8"},
  };
  std::string text;
  for (const auto& [bit, message] : kMessages) {
    if ((errors & bit) != 0) text += concat(text.empty() ? "" : "; ", message);
  }
  return text;
}

// What every part of the back end shares: the device, and the context's stream and counters.
class OnGpu {
 public:
  OnGpu(int device, const Gpu& gpu) : device_(device), gpu_(gpu) {}

 protected:
  template <class Launch, class... Arguments>
  void run(Launch launch_op, const Arguments&... arguments) {
    const DeviceGuard guard(device_);
    launch_op(gpu_, arguments...);
  }

  int device_;
  const Gpu& gpu_;
};

class CudaMemory final : public DeviceMemory, public OnGpu {
 public:
  using OnGpu::OnGpu;

  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    const DeviceGuard guard(device_);
    return allocate_on(device_, bytes);
  }
  size_t free_bytes() const override {
    const DeviceGuard guard(device_);
    return free_bytes_on(device_);
  }
  // The CUDA runtime copies pageable memory to a staging buffer before it returns.
  void upload(void* to, const void* from, size_t bytes) override {
    const DeviceGuard guard(device_);
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, gpu_.stream),
               "copying to the GPU");
  }
  void download(void* to, const void* from, size_t bytes) override {
    const DeviceGuard guard(device_);
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, gpu_.stream),
               "copying from the GPU");
    check_cuda(cudaStreamSynchronize(gpu_.stream), "waiting for the stream");
  }
  std::unique_ptr<Readback> make_readback(size_t bytes) override {
    return cuda::make_readback(device_, gpu_.stream, bytes);
  }
};

class CudaAttention final : public AttentionKernels, public OnGpu {
 public:
  using OnGpu::OnGpu;

  void cache_write(const CacheWriteParams& params) override { run(cuda::cache_write, params); }
  size_t attention_scratch(int dim, bool batch_invariant) const override {
    return cuda::attention_scratch(dim, batch_invariant, gpu_.facts);
  }
  void attention(const AttentionParams& params, std::byte* scratch) override {
    run(cuda::attention, params, scratch);
  }
  void merge_attention(const MergeParams& params) override { run(cuda::merge_attention, params); }
};

class CudaPacking final : public PackingKernels, public OnGpu {
 public:
  using OnGpu::OnGpu;

  void measure(const MeasureParams& params) override { run(cuda::measure, params); }
  void pack(const PackParams& params) override { run(cuda::pack, params); }
};

class CudaRoundedLinear final : public RoundedLinearKernels, public OnGpu {
 public:
  using OnGpu::OnGpu;

  void quantize_rows(const QuantizeRowsParams& params) override {
    run(cuda::quantize_rows, params);
  }
  size_t rounded_linear_scratch(int64_t rows, int64_t columns) const override {
    return cuda::rounded_linear_scratch(rows, columns);
  }
  void rounded_linear(const RoundedLinearParams& params, std::byte* scratch) override {
    run(cuda::rounded_linear, params, scratch);
  }
};

class CudaBackward final : public BackwardKernels, public OnGpu {
 public:
  using OnGpu::OnGpu;

  size_t attention_backward_scratch(int64_t rows, int /*dim*/) const override {
    return cuda::attention_backward_scratch(rows);
  }
  void attention_backward(const AttentionBackwardParams& params, std::byte* scratch) override {
    run(cuda::attention_backward, params, scratch);
  }
};

class CudaLinear final : public LinearKernels, public OnGpu {
 public:
  using OnGpu::OnGpu;

  PanelCodec panel_codec(int bits) const override { return cuda::panel_codec(bits); }
  bool can_fuse(const PackedLinearParams& params) const override {
    return cuda::can_fuse(params, gpu_.facts);
  }
  size_t packed_linear_scratch(const PackedLinearParams& params) const override {
    return cuda::packed_linear_scratch(params);
  }
  void packed_linear(const PackedLinearParams& params, std::byte* scratch) override {
    run(cuda::packed_linear, params, scratch);
  }

  size_t dense_linear_scratch(const Rows& /*x*/) const override { return Blas::kScratchBytes; }
  void dense_linear(const JoinedDenseParams& params, std::byte* scratch) override {
    const DeviceGuard guard(device_);
    for (const DenseLinearParams& part : params.parts) {
      if (!try_dense_vector(gpu_, part)) blas_.dense_linear(gpu_, part, scratch);
    }
  }
  void embedding(const EmbeddingParams& params) override { run(cuda::embedding, params); }
  void packed_embedding(const PackedEmbeddingParams& params) override {
    run(cuda::packed_embedding, params);
  }

 private:
  Blas blas_;
};

class CudaDecoder final : public DecoderKernels, public OnGpu {
 public:
  using OnGpu::OnGpu;

  void rms_norm(const RmsNormParams& params) override { run(cuda::rms_norm, params); }
  void combine(const CombineParams& params) override { run(cuda::combine, params); }
  void gated_activation(const GatedParams& params) override { run(cuda::gated_activation, params); }
  void rope_angles(const RopeAnglesParams& params) override { run(cuda::rope_angles, params); }
  void rope(const RopeParams& params) override { run(cuda::rope, params); }
  void rotate(const RotateParams& params) override { run(cuda::rotate, params); }
  void screen_input(const ScreenInputParams& params) override { run(cuda::screen_input, params); }
  size_t rescore_scratch(const Rows& x) const override { return cuda::rescore_scratch(x); }
  void rescore(const RescoreParams& params, std::byte* scratch) override {
    run(cuda::rescore, params, scratch);
  }
  void fill_sample_rows(const SampleRowsParams& params) override {
    run(cuda::fill_sample_rows, params);
  }
  void sample(const SampleParams& params, float* /*scratch*/) override {
    run(cuda::sample, params);
  }
  void adjust_logits(const AdjustParams& params) override { run(cuda::adjust_logits, params); }
  void log_probabilities(const LogprobParams& params) override {
    run(cuda::log_probabilities, params);
  }
};

class CudaExperts final : public ExpertKernels, public OnGpu {
 public:
  using OnGpu::OnGpu;

  void route(const RouteParams& params) override { run(cuda::route, params); }
  size_t grouped_linear_scratch(const GroupedLinearParams& params) const override {
    return cuda::grouped_linear_scratch(params);
  }
  void grouped_linear(const GroupedLinearParams& params, std::byte* scratch) override {
    run(cuda::grouped_linear, params, scratch);
  }
  void mix(const MixParams& params) override { run(cuda::mix, params); }
};

class CudaExpr final : public ExprKernels, public OnGpu {
 public:
  using OnGpu::OnGpu;

  int64_t variant() const override { return device_; }
  size_t fused_scratch(int /*instructions*/, int reductions) const override {
    return cuda::fused_scratch(reductions, gpu_.facts);
  }
  int64_t partial_rows(const FusedKernel& kernel) const override {
    return cuda::partial_rows(kernel, gpu_.facts);
  }
  std::unique_ptr<FusedProgram> prepare_fused(const FusedKernel& kernel) const override {
    return std::make_unique<JitProgram>(kernel, gpu_.facts);
  }
  void run_fused(const FusedProgram& program, const FusedBuffers& buffers) override {
    const DeviceGuard guard(device_);
    static_cast<const JitProgram&>(program).launch(gpu_, device_, buffers);
  }
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, void* stream) : device_(device) {
    // A framework may be capturing the stream into a graph right now, so set-up uses another one.
    const OutsideCapture outside;
    const DeviceInfo info = inspect_device(device);
    name_ = info.name;
    const DeviceGuard guard(device);
    constexpr size_t kBytes = (kCounters + 1) * sizeof(unsigned);
    words_ = allocate_on(device, kBytes);
    const std::shared_ptr<CUstream_st> side = make_stream();
    check_cuda(cudaMemsetAsync(words_.get(), 0, kBytes, side.get()), "making a context");
    check_cuda(cudaStreamSynchronize(side.get()), "making a context");
    auto* words = reinterpret_cast<unsigned*>(words_.get());
    gpu_ = {info.facts, static_cast<cudaStream_t>(stream), words + kCounters, words};
  }

  Device device() const override { return Device::cuda(device_); }
  std::string description() const override {
    return concat(name_, " (", device(), ", ", target_name(gpu_.facts.target), ")");
  }
  void check() override {
    // This waits for the whole device, since a graph captured on this stream may replay on another.
    const DeviceGuard guard(device_);
    wait_for_device();
    unsigned errors = 0;
    check_cuda(cudaMemcpy(&errors, gpu_.errors, sizeof(errors), cudaMemcpyDeviceToHost),
               "reading the error word");
    if (errors == 0) return;
    check_cuda(cudaMemset(gpu_.errors, 0, sizeof(errors)), "clearing the error word");
    wait_for_device();
    fail(describe_bad_indices(errors));
  }
  void synchronize() override {
    const DeviceGuard guard(device_);
    check_cuda(cudaStreamSynchronize(gpu_.stream), "waiting for the stream");
  }
  std::function<void()> record(const std::function<void()>& ops) override {
    return record_graph(device_, gpu_, ops);
  }
  std::function<void()> compile(StepPlan plan) override {
    return compile_step(*this, gpu_, persistent_, std::move(plan));
  }
  bool has_given_up() override {
    const DeviceGuard guard(device_);
    return persistent_.has_given_up(gpu_);
  }

  DeviceMemory& memory() override { return memory_; }
  AttentionKernels& attention() override { return attention_; }
  LinearKernels& linear() override { return linear_; }
  DecoderKernels& decoder() override { return decoder_; }
  ExpertKernels& experts() override { return experts_; }
  ExprKernels& expr() override { return expr_; }
  BackwardKernels& backward() override { return backward_; }
  PackingKernels* packing() override { return &packing_; }
  RoundedLinearKernels* rounded_linear() override { return &rounded_linear_; }

 private:
  int device_;
  std::string name_;
  std::shared_ptr<std::byte> words_;  // The counters, and then the error word.
  Gpu gpu_;
  PersistentSteps persistent_;
  CudaMemory memory_{device_, gpu_};
  CudaAttention attention_{device_, gpu_};
  CudaLinear linear_{device_, gpu_};
  CudaDecoder decoder_{device_, gpu_};
  CudaExperts experts_{device_, gpu_};
  CudaExpr expr_{device_, gpu_};
  CudaBackward backward_{device_, gpu_};
  CudaPacking packing_{device_, gpu_};
  CudaRoundedLinear rounded_linear_{device_, gpu_};
};

}  // namespace

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::unique_ptr<Backend> make_backend(int device, void* stream) {
  return std::make_unique<CudaBackend>(device, stream);
}

std::map<std::string, std::string> describe_libraries() {
  const auto describe = [](std::string (*path)()) -> std::string {
    try {
      return std::filesystem::path(path()).lexically_normal();
    } catch (const Error& error) {
      return error.what();
    }
  };
  return {{"cublaslt", describe(Blas::library_path)}, {"nvrtc", describe(working_compiler_path)}};
}

}  // namespace trine::cuda
