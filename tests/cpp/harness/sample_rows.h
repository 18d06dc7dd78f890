#pragma once

#include <span>
#include <vector>

#include "core/decoder_params.h"
#include "runtime/array.h"

namespace trine::test {

// The options of each draw, in the memory of the device under test.
class SampleRows {
 public:
  SampleRows(const Context& context, const std::vector<SampleRow>& rows)
      : bytes_(Array::allocate(context, DType::kU8, {std::ssize(rows), sizeof(SampleRow)})) {
    upload(context, rows.data(), bytes_.view);
  }

  std::span<const SampleRow> view() const {
    return {static_cast<const SampleRow*>(bytes_.view.data()),
            static_cast<size_t>(bytes_.view.size(0))};
  }

 private:
  Array bytes_;
};

}  // namespace trine::test
