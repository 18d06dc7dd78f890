// Tensors that own their memory, for weights and for the engine. Ops themselves never allocate.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/readback.h"
#include "trine/context.h"
#include "trine/tensor.h"

namespace trine {

// A view, and whatever keeps its memory alive.
struct Array {
  // The array is dense and uninitialised.
  static Array allocate(const Context& context, DType dtype, const Dims& shape);
  // The same, for weights. On the CPU a large one is mapped, so that its pages go back to the
  // system when it is freed. malloc might keep them.
  static Array allocate_lasting(const Context& context, DType dtype, const Dims& shape);
  // The memory of a dense array, for use as scratch.
  Scratch bytes() const;

  Tensor view;
  std::shared_ptr<const void> owner;
};

// Returns the tensor itself if it is on the CPU, and otherwise waits for its device and copies it.
Array on_host(const Context& context, const Tensor& tensor);

// Copies to and from a dense tensor on the context's device, in order with the ops.
void upload(const Context& context, const void* from, const Tensor& to);
void download(const Context& context, const Tensor& from, void* to);

// Told of bytes of host memory that have been copied, and are no longer needed.
using Release = std::function<void(std::span<const std::byte>)>;

// Uploads a dense float tensor of the CPU into a dense one of any float type, a piece at a time.
void upload_converted(const Context& context, const Tensor& from, const Tensor& to,
                      const Release& release = {});
Array upload_floats(const Context& context, const std::vector<float>& values);

std::unique_ptr<Readback> make_readback(const Context& context, size_t bytes);

// Returns a function that does what `ops` does, on the same memory. On the GPU it is a CUDA graph.
// The ops must have run before, and no other thread may be using the context.
std::function<void()> record(const Context& context, const std::function<void()>& ops);

void synchronize(const Context& context);
size_t free_bytes(const Context& context);

}  // namespace trine
