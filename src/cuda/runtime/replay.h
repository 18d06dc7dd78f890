// CUDA graphs and asynchronous copies to the host, which keep the GPU busy while the host works.
#pragma once

#include <functional>
#include <memory>

#include "cuda/runtime/gpu.h"
#include "runtime/readback.h"

namespace trine::cuda {

// Captures what `ops` launches into a CUDA graph. The default stream cannot be captured, so
// gpu.stream is another stream meanwhile. The result launches the graph on the usual stream.
std::function<void()> record_graph(int device, Gpu& gpu, const std::function<void()>& ops);

// Waits for every stream of the current device, once no thread is in record_graph.
void wait_for_device();

// Queues a small copy from the current device, of whole and aligned 32-bit words.
void copy_to_pinned(cudaStream_t stream, void* to, const void* from, size_t bytes);

std::unique_ptr<Readback> make_readback(int device, cudaStream_t stream, size_t bytes);

}  // namespace trine::cuda
