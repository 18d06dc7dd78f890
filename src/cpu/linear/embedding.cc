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
  const uint8_t* words = first_word(table, id);
  for (int64_t group = 0; group < table.groups; ++group) {
    const RowScale row(table, id, group);
    const T by_trit[3] = {T(-row.scale), T(0.0F), T(row.scale)};
    const int64_t end = std::min((group + 1) * table.group_columns, table.columns);
    for (int64_t column = group * table.group_columns; column < end; ++column) {
      const int code = code_at<kBits>(words, column);
      out[column * step] = kBits == 2 ? by_trit[code + 1] : T(row.dequantise(code));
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
