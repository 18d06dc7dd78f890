// An embedding lookup in a ternary weight, whose layout is in layout.h. A block takes part of one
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
  const auto* chunk =
      reinterpret_cast<const uint32_t*>(table.data + row / kPanelRows * table.panel_bytes() +
                                        static_cast<int64_t>(column / kChunkColumns) * kChunkBytes);
  const unsigned lane = 4 * (row % 8) + column / 2 % 4;
  const unsigned bit =
      16 * (column % 2) + 8 * (column / 8 % 2) + 4 * (column / 16 % 2) + 2 * (row / 8 % 2);
  const int trit = static_cast<int>(__ldg(chunk + 4 * lane + column / 32 % 4) << (30 - bit)) >> 30;
  const unsigned group = column / static_cast<unsigned>(table.group_columns);
  return static_cast<float>(trit) * __ldg(table.scales + group * table.padded_rows + row);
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
