// An embedding lookup in a packed weight, whose layout is in layout.h. A block takes part of one
// output row. Each thread unpacks and stores single elements, so the output may have any strides.
#include "cuda/device/floats.cuh"
#include "cuda/launches.h"
#include "cuda/linear/layout.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  PackedEmbeddingParams params;
  unsigned* errors;
};

// A weight has at most 2^30 rows and columns, so 32-bit indices are enough.
__device__ float weight_at(const WeightPanels& table, unsigned row, unsigned column) {
  const auto* chunk = reinterpret_cast<const uint32_t*>(
      table.data + row / kPanelRows * table.panel_bytes() +
      static_cast<int64_t>(column / kChunkColumns) * chunk_bytes(table.bits));
  const CodePlace place = place_of(table.bits, row % kPanelRows, column % kChunkColumns);
  const auto code = static_cast<float>(code_in(__ldg(chunk + place.word), table.bits, place));
  const std::byte* entry =
      table.entry(row / kPanelRows, column / static_cast<unsigned>(table.group_columns));
  const Floats values{entry, table.half_scales ? DType::kF16 : DType::kF32};
  const float scale = load_float(values, row % kPanelRows);
  if (!table.has_offsets) return code * scale;
  return fmaf(code, scale, load_float(values, kPanelRows + row % kPanelRows));
}

__global__ void __launch_bounds__(kThreads) look_up(const __grid_constant__ Arguments arguments) {
  const WeightPanels& table = arguments.params.table;
  const Rows& out = arguments.params.out;
  for (int64_t row = blockIdx.x; row < out.count; row += gridDim.x) {
    const int64_t id = arguments.params.ids.at(row);
    const bool valid = id >= 0 && id < table.rows;
    if (!valid && threadIdx.x == 0) atomicOr(arguments.errors, kBadToken);
    const int64_t first = out.offset(row);
    for (unsigned column = blockIdx.y * kThreads + threadIdx.x; column < out.width;
         column += gridDim.y * kThreads) {
      store_float(out, first + column * out.step,
                  valid ? weight_at(table, static_cast<unsigned>(id), column) : NAN);
    }
  }
}

}  // namespace

void packed_embedding(const Gpu& gpu, const PackedEmbeddingParams& params) {
  const dim3 blocks = blocks_for_rows(params.out.count, params.out.width, kThreads, 2);
  launch(gpu, look_up, {blocks, kThreads}, Arguments{params, gpu.errors});
}

}  // namespace trine::cuda
