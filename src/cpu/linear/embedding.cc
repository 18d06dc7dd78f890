// An embedding lookup in a packed weight. Each task dequantises one row, which is one 32-bit word
// in each line of its panel. layout.h gives the order of the bits.
#include <algorithm>

#include "core/floats.h"
#include "cpu/kernels.h"
#include "cpu/linear/layout.h"
#include "runtime/parallel.h"

namespace trine::cpu {
namespace {

template <int kBits, class T>
void look_up(const WeightPanels& table, int64_t id, T* out, int64_t step) {
  const uint8_t* words = table.data + id / kPanelRows * table.panel_bytes() + id % kPanelRows * 4;
  for (int64_t group = 0; group < table.groups; ++group) {
    const auto read = [&, entry = table.entry(id / kPanelRows, group)](int64_t index) {
      return table.half_scales ? static_cast<float>(reinterpret_cast<const F16*>(entry)[index])
                               : reinterpret_cast<const float*>(entry)[index];
    };
    const float scale = read(id % kPanelRows);
    // In f64 the product is exact, so an offset that nearly cancels it loses nothing.
    const double offset = table.has_offsets ? read(kPanelRows + id % kPanelRows) : 0;
    const T by_trit[3] = {T(-scale), T(0.0F), T(scale)};
    const int64_t end = std::min((group + 1) * table.group_columns, table.columns);
    for (int64_t column = group * table.group_columns; column < end; ++column) {
      const int code = code_at<kBits>(words, column);
      out[column * step] =
          kBits == 2 ? by_trit[code + 1] : T(static_cast<float>(code * double{scale} + offset));
    }
  }
}

}  // namespace

void packed_embedding(const Cpu& cpu, const PackedEmbeddingParams& params) {
  const Rows& out = params.out;
  parallel_for(threads_for(cpu.threads, out.count * out.width), out.count, [&](int64_t row, int) {
    visit_float(out.dtype, [&]<class T>(T) {
      visit_bits(params.table.bits, [&](auto bits) {
        look_up<bits()>(params.table, params.ids.at(row),
                        static_cast<T*>(out.data) + out.offset(row), out.step);
      });
    });
  });
}

}  // namespace trine::cpu
