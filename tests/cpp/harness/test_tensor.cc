#include "harness/test_tensor.h"

#include <algorithm>
#include <cstdlib>

namespace trine::test {
namespace {

constexpr int64_t kGuardBytes = 4096;
constexpr uint8_t kPoison = 0xFF;

Array poisoned_bytes(const Context& context, int64_t count) {
  Array memory = Array::allocate(context, DType::kU8, {count});
  upload(context, std::vector<uint8_t>(count, kPoison).data(), memory.view);
  return memory;
}

// The index of the first changed byte, or -1.
int64_t find_damage(const std::vector<uint8_t>& bytes) {
  const auto found = std::ranges::find_if(bytes, [](uint8_t byte) { return byte != kPoison; });
  return found == bytes.end() ? -1 : found - bytes.begin();
}

void poison(const Tensor& view, int axis, uint8_t* data, int64_t item) {
  if (axis == view.rank()) {
    std::fill_n(data, item, kPoison);
  } else if (axis + 1 == view.rank() && view.stride(axis) == 1) {
    std::fill_n(data, item * view.size(axis), kPoison);
  } else {
    for (int64_t i = 0; i < view.size(axis); ++i) {
      poison(view, axis + 1, data + i * view.stride(axis) * item, item);
    }
  }
}

}  // namespace

TestTensor::TestTensor(const Context& context, DType dtype, const Dims& shape, const Layout& layout)
    : context_(&context) {
  Dims strides = shape;
  int64_t extent = layout.step;
  int64_t first = layout.shift;
  for (int place = shape.size() - 1; place >= 0; --place) {
    const int axis = layout.order.size() > 0 ? static_cast<int>(layout.order[place]) : place;
    const bool reversed = (layout.reversed >> axis & 1U) != 0;
    const int64_t size = std::max<int64_t>(shape[axis], 1);
    strides[axis] = reversed ? -extent : extent;
    if (reversed) first += (size - 1) * extent;
    extent = extent * size + layout.gap;
  }
  memory_ = poisoned_bytes(context, (layout.shift + extent) * size_of(dtype) + 2 * kGuardBytes);
  view_ = whole_ = Tensor(memory_.bytes().data() + kGuardBytes + first * size_of(dtype), dtype,
                          shape, strides, context.device());
}

TestTensor::TestTensor(const Context& context, DType dtype, const Values& values,
                       const Layout& layout)
    : TestTensor(context, dtype, values.shape, layout) {
  write(values);
}

TestTensor TestTensor::select(int axis, int64_t index) const {
  TestTensor part = *this;
  part.view_ = view_.select(axis, index);
  return part;
}

void TestTensor::write(const Values& values) const {
  std::vector<uint8_t> copy = copy_to_host();
  store(values, within(copy, view_));
  upload(*context_, copy.data(), memory_.view);
}

Values TestTensor::read() const {
  std::vector<uint8_t> copy = copy_to_host();
  Values values = values_of(within(copy, view_));
  poison(whole_, 0, static_cast<uint8_t*>(within(copy, whole_).data()), size_of(whole_.dtype()));
  EXPECT_EQ(find_damage(copy), -1)
      << "a write missed the view " << whole_.shape() << " with strides " << whole_.strides()
      << ", whose memory starts at byte " << kGuardBytes;
  return values;
}

Tensor TestTensor::within(std::vector<uint8_t>& copy, const Tensor& view) const {
  const auto offset = static_cast<std::byte*>(view.data()) - memory_.bytes().data();
  return {copy.data() + offset, view.dtype(), view.shape(), view.strides(), Device::cpu()};
}

std::vector<uint8_t> TestTensor::copy_to_host() const {
  std::vector<uint8_t> copy(memory_.bytes().size());
  download(*context_, memory_.view, copy.data());
  return copy;
}

void with_scratch(const Context& context, size_t bytes, const std::function<void(Scratch)>& body) {
  // One byte past an aligned address leaves the least room once the op has aligned it.
  constexpr int64_t kBegin = kGuardBytes + 1;
  const int64_t end = kBegin + static_cast<int64_t>(bytes);
  const Array memory = poisoned_bytes(context, end + kBegin);
  body(memory.bytes().subspan(kBegin, bytes));
  for (const int64_t first : {int64_t{0}, end}) {
    std::vector<uint8_t> guard(kBegin);
    download(context, memory.view.slice(0, first, first + kBegin), guard.data());
    EXPECT_EQ(find_damage(guard), -1)
        << "a write " << (first == 0 ? "before" : "past") << " scratch";
  }
}

}  // namespace trine::test
