#include "cuda/runtime/replay.h"

#include <exception>
#include <mutex>
#include <utility>

namespace trine::cuda {
namespace {

// CUDA refuses to wait for a device while any of its streams is being captured, and ends the
// capture too.
std::mutex capture_mutex;

class PinnedReadback final : public Readback {
 public:
  PinnedReadback(int device, cudaStream_t stream, size_t bytes) : device_(device), stream_(stream) {
    const DeviceGuard guard(device);
    const OutsideCapture outside;
    memory_ = allocate_pinned(bytes);
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
    copied_.reset(event, released_by(cudaEventDestroy));
  }

  void start(const void* from, size_t bytes) override {
    const DeviceGuard guard(device_);
    copy_to_pinned(stream_, memory_.get(), from, bytes);
    check_cuda(cudaEventRecord(copied_.get(), stream_), "copying from the GPU");
  }

  const void* finish() override {
    check_cuda(cudaEventSynchronize(copied_.get()), "waiting for the stream");
    return memory_.get();
  }

 private:
  int device_;
  cudaStream_t stream_;
  std::shared_ptr<void> memory_;
  std::shared_ptr<CUevent_st> copied_;
};

}  // namespace

std::function<void()> record_graph(int device, Gpu& gpu, const std::function<void()>& ops) {
  constexpr const char* kDoing = "recording a graph";
  const DeviceGuard guard(device);
  const std::shared_ptr<CUstream_st> side = make_stream();
  const std::scoped_lock lock(capture_mutex);
  check_cuda(cudaStreamBeginCapture(side.get(), cudaStreamCaptureModeThreadLocal), kDoing);
  cudaStream_t stream = std::exchange(gpu.stream, side.get());
  std::exception_ptr failure;
  try {
    ops();
  } catch (...) {
    failure = std::current_exception();
  }
  gpu.stream = stream;
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(side.get(), &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph_owner(graph,
                                                                             cudaGraphDestroy);
  if (failure) {
    cudaGetLastError();  // A capture that was spoilt also fails to end.
    std::rethrow_exception(failure);
  }
  check_cuda(status, kDoing);

  cudaGraphExec_t ready = nullptr;
  check_cuda(cudaGraphInstantiate(&ready, graph), kDoing);
  const std::shared_ptr<CUgraphExec_st> owner(ready, released_by(cudaGraphExecDestroy));
  return [device, stream, owner] {
    const DeviceGuard replay_guard(device);
    check_cuda(cudaGraphLaunch(owner.get(), stream), "replaying a graph");
  };
}

void wait_for_device() {
  const std::scoped_lock lock(capture_mutex);
  check_cuda(cudaDeviceSynchronize(), "waiting for the device");
}

std::unique_ptr<Readback> make_readback(int device, cudaStream_t stream, size_t bytes) {
  return std::make_unique<PinnedReadback>(device, stream, bytes);
}

}  // namespace trine::cuda
