#include "runtime/array.h"

#include <sys/mman.h>

#include <algorithm>

#include "core/fail.h"
#include "core/floats.h"
#include "core/overlap.h"
#include "runtime/backend.h"
#include "runtime/parallel.h"

namespace trine {
namespace {

size_t dense_bytes(const Tensor& tensor) { return tensor.elements() * size_of(tensor.dtype()); }

void convert(const void* from, int64_t count, DType from_type, const Tensor& to) {
  constexpr int64_t kBlock = 1 << 16;
  visit_float(from_type, [&]<class From>(From) {
    visit_float(to.dtype(), [&]<class To>(To) {
      const auto* in = static_cast<const From*>(from);
      auto* out = static_cast<To*>(to.data());
      parallel_for(default_threads(), ceil_div(count, kBlock), [&](int64_t block, int) {
        const int64_t end = std::min(count, (block + 1) * kBlock);
        for (int64_t i = block * kBlock; i < end; ++i) out[i] = To(static_cast<float>(in[i]));
      });
    });
  });
}

}  // namespace

Array Array::allocate(const Context& context, DType dtype, const Dims& shape) {
  const auto memory =
      Backend::of(context).memory().allocate(dense_bytes(Tensor(nullptr, dtype, shape)));
  return {.view = Tensor(memory.get(), dtype, shape, context.device()), .owner = memory};
}

Array Array::allocate_lasting(const Context& context, DType dtype, const Dims& shape) {
  constexpr size_t kWorthMapping = size_t{1} << 18U;
  const size_t bytes = dense_bytes(Tensor(nullptr, dtype, shape));
  if (context.device().is_cuda() || bytes < kWorthMapping) return allocate(context, dtype, shape);
  // Streaming weights misses the TLB on every small page. Only an aligned range can become a huge
  // one, so the mapping has room to align the array. That room is never touched, and costs nothing.
  constexpr size_t kHugePage = size_t{1} << 21U;
  const size_t mapped = bytes + kHugePage;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    fail<Error::Kind::kMemory>("cannot allocate ", bytes, " bytes on the CPU");
  }
  void* memory = start;
  size_t room = mapped;
  std::align(kHugePage, bytes, memory, room);
  madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {.view = Tensor(memory, dtype, shape),
          .owner = std::shared_ptr<void>(start, [mapped](void* first) { munmap(first, mapped); })};
}

Scratch Array::bytes() const { return {static_cast<std::byte*>(view.data()), dense_bytes(view)}; }

Array on_host(const Context& context, const Tensor& tensor) {
  if (!tensor.device().is_cuda()) return {.view = tensor, .owner = nullptr};
  const ByteRange range = byte_range(tensor);
  const Array copy = Array::allocate(Context(), DType::kU8, {range.end - range.begin});
  const Scratch bytes = copy.bytes();
  Backend::of(context).memory().download(
      bytes.data(), static_cast<std::byte*>(tensor.data()) + range.begin, bytes.size());
  return {.view = Tensor(bytes.data() - range.begin, tensor.dtype(), tensor.shape(),
                         tensor.strides(), Device::cpu()),
          .owner = copy.owner};
}

void upload(const Context& context, const void* from, const Tensor& to) {
  Backend::of(context).memory().upload(to.data(), from, dense_bytes(to));
}

void download(const Context& context, const Tensor& from, void* to) {
  Backend::of(context).memory().download(to, from.data(), dense_bytes(from));
}

void upload_converted(const Context& context, const Tensor& from, const Tensor& to,
                      const Release& release) {
  const int64_t piece = std::min<int64_t>(from.elements(), 1 << 23);
  const bool converts = from.dtype() != to.dtype();
  const Array staged = Array::allocate(Context(), to.dtype(), {converts ? piece : 0});
  for (int64_t first = 0; first < from.elements(); first += piece) {
    const int64_t count = std::min(piece, from.elements() - first);
    const int64_t item = size_of(from.dtype());
    const std::span bytes(static_cast<const std::byte*>(from.data()) + first * item, count * item);
    if (converts) convert(bytes.data(), count, from.dtype(), staged.view);
    Backend::of(context).memory().upload(
        static_cast<std::byte*>(to.data()) + first * size_of(to.dtype()),
        converts ? staged.bytes().data() : bytes.data(), count * size_of(to.dtype()));
    if (release) release(bytes);
  }
}

Array upload_floats(const Context& context, const std::vector<float>& values) {
  Array array = Array::allocate(context, DType::kF32, {std::ssize(values)});
  upload(context, values.data(), array.view);
  return array;
}

std::unique_ptr<Readback> make_readback(const Context& context, size_t bytes) {
  return Backend::of(context).memory().make_readback(bytes);
}

std::function<void()> record(const Context& context, const std::function<void()>& ops) {
  return Backend::of(context).record(ops);
}

void synchronize(const Context& context) { Backend::of(context).synchronize(); }

size_t free_bytes(const Context& context) { return Backend::of(context).memory().free_bytes(); }

}  // namespace trine
