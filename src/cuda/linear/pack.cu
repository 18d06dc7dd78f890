// Packs a weight whose source lies on the GPU, to the same codes and scales as the host gives it.
//
// To measure, a warp takes one block of a row's columns. To pack, a thread block takes one chunk of
// layout.h: its threads OR their codes into shared memory, and then copy the chunk out. Elements
// are read one at a time, so the source may have any strides.
#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/launches.h"
#include "cuda/linear/layout.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kMostChunkWords = chunk_bytes(8) / 4;

__device__ int64_t offset_of(const Rows& matrix, int64_t row, int64_t column) {
  return row * matrix.strides[0] + column * matrix.step;
}

// The whole warp calls it.
__device__ double statistic_of(const MeasureParams& params, int64_t row, int64_t first,
                               int64_t last) {
  double sum = 0;
  float positive = 0;
  float negative = 0;
  float least = INFINITY;  // Of the magnitudes that are not 0.
  for (int64_t column = first + threadIdx.x % 32; column < last; column += 32) {
    const float value = load_float(params.matrix, offset_of(params.matrix, row, column));
    sum += fabsf(value);
    if (value > positive) positive = value;
    if (-value > negative) negative = -value;
    if (value != 0) least = fminf(least, fabsf(value));
  }
  sum = warp_reduce(sum, Sum());
  positive = warp_reduce(positive, Max());
  negative = warp_reduce(negative, Max());
  least = -warp_reduce(-least, Max());
  if (!isfinite(sum)) return NAN;
  const float most = fmaxf(positive, negative);
  switch (params.statistic) {
    case Statistic::kMagnitudeSum: return sum;
    case Statistic::kSharedMagnitude: return most <= least ? most : NAN;
    case Statistic::kLeastScale: break;
  }
  return least_scale(positive, negative, params.bits);
}

__global__ void __launch_bounds__(kThreads)
    measure_blocks(const __grid_constant__ MeasureParams params) {
  const Rows& matrix = params.matrix;
  const int64_t blocks = ceil_div(matrix.width, params.block_columns);
  for (int64_t i = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; i < matrix.count * blocks;
       i += int64_t{gridDim.x} * kWarps) {
    const int64_t first = i % blocks * params.block_columns;
    const double value =
        statistic_of(params, i / blocks, first, min(first + params.block_columns, matrix.width));
    if (threadIdx.x % 32 == 0) params.out[i] = value;
  }
}

__device__ float scale_at(const WeightPanels& weight, int64_t row, int64_t column) {
  const std::byte* entry = weight.entry(row / kPanelRows, column / weight.group_columns);
  return weight.half_scales ? __half2float(reinterpret_cast<const __half*>(entry)[row % kPanelRows])
                            : reinterpret_cast<const float*>(entry)[row % kPanelRows];
}

// The result is out of range if the source holds no valid code there.
__device__ int code_at(const PackParams& params, int64_t row, int64_t column) {
  const Rows& source = params.source;
  const auto* bytes = static_cast<const uint8_t*>(source.data);
  switch (params.encoding) {
    case Encoding::kInt8: return static_cast<int8_t>(bytes[offset_of(source, row, column)]);
    case Encoding::kRow2: {
      const int field = bytes[offset_of(source, row, column / 4)] >> (2 * (column % 4));
      return (field & 1) - ((field >> 1) & 1);
    }
    case Encoding::kHf: {
      const int byte = bytes[offset_of(source, row % source.count, column)];
      return ((byte >> (2 * (row / source.count))) & 3) - 1;
    }
    case Encoding::kFloats: break;
  }
  const float scale = scale_at(params.weight, row, column);
  const float value = load_float(source, offset_of(source, row, column));
  const int nearest = scale == 0 ? 0 : __float2int_rn(__fdiv_rn(value, scale));
  return max(least_code(params.weight.bits), min(nearest, most_code(params.weight.bits)));
}

__global__ void __launch_bounds__(kThreads) pack_chunks(const __grid_constant__ PackParams params) {
  __shared__ uint32_t words[kMostChunkWords];
  const WeightPanels& weight = params.weight;
  const int bits = weight.bits;
  const int chunk_words = chunk_bytes(bits) / 4;
  const int64_t panel_chunks = weight.padded_columns / kChunkColumns;
  const int64_t chunks = weight.padded_rows / kPanelRows * panel_chunks;
  for (int64_t chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) {
    // A thread clears the words that it copied out last time, so no barrier is needed before this.
    for (int i = threadIdx.x; i < chunk_words; i += kThreads) words[i] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < kPanelRows * kChunkColumns; i += kThreads) {
      const int64_t row = chunk / panel_chunks * kPanelRows + i / kChunkColumns;
      const int64_t column = chunk % panel_chunks * kChunkColumns + i % kChunkColumns;
      if (row >= weight.rows || column >= weight.columns) continue;
      const int code = code_at(params, row, column);
      if (code < least_code(bits) || code > most_code(bits)) atomicOr(params.refused, 1);
      const CodePlace place = place_of(bits, i / kChunkColumns, i % kChunkColumns);
      atomicOr(&words[place.word], (static_cast<uint32_t>(code) & ((1U << bits) - 1))
                                       << place.shift);
    }
    __syncthreads();
    auto* out = reinterpret_cast<uint32_t*>(params.codes) + chunk * chunk_words;
    for (int i = threadIdx.x; i < chunk_words; i += kThreads) out[i] = words[i];
  }
}

}  // namespace

void measure(const Gpu& gpu, const MeasureParams& params) {
  const int64_t blocks = params.matrix.count * ceil_div(params.matrix.width, params.block_columns);
  launch(gpu, measure_blocks, {blocks_for(blocks, kWarps), kThreads}, params);
}

void pack(const Gpu& gpu, const PackParams& params) {
  const WeightPanels& weight = params.weight;
  const int64_t chunks = weight.padded_rows / kPanelRows * (weight.padded_columns / kChunkColumns);
  launch(gpu, pack_chunks, {blocks_for(chunks, 1), kThreads}, params);
}

}  // namespace trine::cuda
