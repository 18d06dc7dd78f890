// Tensors that own their memory, for weights and for the engine. Ops themselves never allocate.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "runtime/readback.h"
#include "trine/context.h"
#include "trine/tensor.h"

namespace trine {

// A view, and whatever keeps its memory alive.
struct Array {
  // Dense and uninitialised.
  static Array allocate(const Context& context, DType dtype, const Dims& shape);
  // The same for weights. On the CPU, the pages of a large one go back to the system when it dies,
  // where malloc might keep them.
  static Array allocate_lasting(const Context& context, DType dtype, const Dims& shape);
  // The memory of a dense array, for use as scratch.
  Scratch bytes() const;

  Tensor view;
  std::shared_ptr<const void> owner;
};

// The same elements on the CPU: the view itself if it is there already, else a copy. Synchronises.
Array on_host(const Context& context, const Tensor& tensor);

// Copies to and from a dense tensor on the context's device, in order with the ops.
void upload(const Context& context, const void* from, const Tensor& to);
void download(const Context& context, const Tensor& from, void* to);

// A dense copy of a dense float tensor of the CPU, on the context's device and in `dtype`. It goes
// a piece at a time, and `done` is told of each piece of the source that is no longer needed.
Array upload_as(const Context& context, const Tensor& tensor, DType dtype,
                const std::function<void(std::span<const std::byte>)>& done = {});

std::unique_ptr<Readback> make_readback(const Context& context, size_t bytes);

// Returns a function that does what `ops` does, on the same memory; on the GPU, as one graph. The
// ops must have run before, and no other thread may be using the context.
std::function<void()> record(const Context& context, const std::function<void()>& ops);

void synchronize(const Context& context);
size_t free_bytes(const Context& context);

}  // namespace trine
