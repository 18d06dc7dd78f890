// Memory on the device under test. It starts as 0xFF bytes, which are NaN in every float type, so a
// stray read spoils the result, and a missed or stray write shows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "harness/values.h"
#include "runtime/array.h"

namespace trine::test {

// By default dense, and aligned to 256 bytes as far as the allocator is.
struct Layout {
  Dims order{};           // The axes from outermost to innermost.
  int64_t shift = 0;      // Elements before the first.
  int64_t step = 1;       // The innermost stride.
  int64_t gap = 0;        // Elements added to each of the other strides.
  unsigned reversed = 0;  // Bit i makes the stride of axis i negative.
  unsigned repeated = 0;  // Bit i makes it 0. The values must not vary along that axis.
  int64_t reach = 0;      // Spreads the outermost axis over more than so many elements.
};

inline const Layout kMisaligned{.shift = 1};
inline const Layout kPadded{.gap = 8};
inline const Layout kScattered{.shift = 3, .step = 2, .gap = 1};
inline const Layout kReversed{.reversed = ~0U};

class TestTensor {
 public:
  // Poisoned, as an output should start.
  TestTensor(const Context& context, DType dtype, const Dims& shape, const Layout& layout = {});
  TestTensor(const Context& context, DType dtype, const Values& values, const Layout& layout = {});

  const Tensor& view() const { return view_; }
  operator const Tensor&() const { return view_; }
  // Shares the memory and the guards of the whole.
  TestTensor select(int axis, int64_t index) const;

  void write(const Values& values) const;
  // Also fails the test if a byte around or between the elements has changed.
  Values read() const;

 private:
  Tensor within(std::vector<uint8_t>& copy, const Tensor& view) const;
  std::vector<uint8_t> copy_to_host() const;
  void copy_from_host(const std::vector<uint8_t>& copy) const;

  const Context* context_;
  Array memory_;  // [slabs, bytes]. With a reach, each index of that axis has a guarded slab.
  Tensor whole_;
  Tensor view_;
};

// Dense and uninitialised. On the CPU only the pages that are touched take memory.
Array sparse_array(const Context& context, DType dtype, const Dims& shape);

// Calls `body` with exactly `bytes` of misaligned garbage, and checks that it stayed inside them.
void with_scratch(const Context& context, size_t bytes, const std::function<void(Scratch)>& body);

}  // namespace trine::test
