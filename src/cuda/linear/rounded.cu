// The forward pass of a ternary layer in training, which never waits for the host. The float weight
// is rounded and packed into scratch, and the int8 GEMM multiplies it by quantised activations.
//
// The activations are quantised by a separate op, because the backward pass needs them, and because
// torch.compile can then fuse that step into the kernel before. So they arrive in their natural
// order, and not in that of layout.h. The weight's columns are permuted instead, which leaves each
// lane with four adjacent columns of a slice.
#include "cuda/device/reduce.cuh"
#include "cuda/device/runs.cuh"
#include "cuda/linear/arguments.cuh"
#include "cuda/linear/rounded.h"
#include "cuda/ptx/math.cuh"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;
// The number of partial sums of the weight's magnitudes. A block finds each.
constexpr int kParts = 1024;

// Reads four adjacent elements of the row at `start`, with zeros past its end. T is the dtype if
// the rows can be read as vectors, and otherwise void.
template <class T>
__device__ __forceinline__ Run<4> read_four(const Rows& rows, int64_t start, int64_t column) {
  Run<4> four = {};
  if constexpr (std::is_void_v<T>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < rows.width) four.values[i] = load_run<1>(rows, start, column + i).values[0];
    }
  } else {
    // With no branch around it, several such loads can be in flight.
    four = load_run<4>(Floats{rows.data, kDTypeOf<T>}, start, min(column, rows.width - 4));
#pragma unroll
    for (float& value : four.values) value = column < rows.width ? value : 0;
  }
  return four;
}

// Calls body(std::type_identity<T>) with the T that read_four takes for these rows.
template <class Body>
void visit_reader(const Rows& rows, const Body& body) {
  if (!takes_fours(rows)) return body(std::type_identity<void>());
  visit_float(rows.dtype, [&]<class T>(T) { body(std::type_identity<T>()); });
}

// A warp takes one row, and finds it in the cache for its second pass.
template <class T>
__global__ void __launch_bounds__(kThreads)
    quantize(const __grid_constant__ QuantizeRowsParams params) {
  const Rows& x = params.x;
  const int64_t row = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
  if (row >= x.count) return;
  const int64_t start = row * x.strides[0];
  const int64_t padded = round_up(x.width, kPackedColumnMultiple);
  float peak = kMinMagnitude;
#pragma unroll 4
  for (int64_t column = threadIdx.x % 32 * 4; column < padded; column += 128) {
    for (const float value : read_four<T>(x, start, column).values) {
      peak = ptx::max_or_nan(peak, fabsf(value));
    }
  }
  // As integers, magnitudes sort as the floats do, with NaN the largest.
  peak = __int_as_float(__reduce_max_sync(kWholeWarp, __float_as_int(peak)));
  const float factor = isfinite(peak) ? kInt8Peak / peak : NAN;
  if (threadIdx.x % 32 == 0) params.units[row] = 1 / factor;
#pragma unroll 4
  for (int64_t column = threadIdx.x % 32 * 4; column < padded; column += 128) {
    const Run<4> four = read_four<T>(x, start, column);
    Vector<int8_t, 4> codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes.lanes[i] = static_cast<int8_t>(__float2int_rn(four.values[i] * factor));
    }
    *reinterpret_cast<Vector<int8_t, 4>*>(params.codes + row * padded + column) = codes;
  }
}

struct RoundingArguments {
  Rows weight;
  WeightPanels panels;
  double* parts;
  float* scale;  // The op's output.
};

// The sums are f64, as TernaryWeight::quantize's are, so that both arrive at the same f32 scale.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_magnitudes(const __grid_constant__ RoundingArguments arguments) {
  const Rows& weight = arguments.weight;
  double sum = 0;
  // A warp takes kLoads * 128 columns of a row at a time.
  constexpr int kLoads = 4;
  const int64_t runs = ceil_div(weight.width, kLoads * 128);
  for (int64_t run = (blockIdx.x * kThreads + threadIdx.x) / 32; run < weight.count * runs;
       run += kParts * kThreads / 32) {
    const int64_t start = run / runs * weight.strides[0];
    const int64_t first = run % runs * kLoads * 128 + threadIdx.x % 32 * 4;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      for (const float value : read_four<T>(weight, start, first + i * 128).values) {
        sum += fabsf(value);
      }
    }
  }
  sum = block_reduce<kThreads>(sum, Sum());
  if (threadIdx.x == 0) arguments.parts[blockIdx.x] = sum;
}

// The whole block calls it. A weight that is not finite gives NaN.
__device__ float find_scale(const RoundingArguments& arguments) {
  double sum = 0;
#pragma unroll
  for (int i = 0; i < kParts; i += kThreads) sum += arguments.parts[i + threadIdx.x];
  sum = block_reduce<kThreads>(sum, Sum());
  const auto elements = static_cast<double>(arguments.weight.count * arguments.weight.width);
  return isfinite(sum) ? fmaxf(static_cast<float>(sum / elements), kMinMagnitude) : NAN;
}

// A warp packs one chunk of a panel.
template <class T>
__global__ void __launch_bounds__(kThreads)
    pack_trits(const __grid_constant__ RoundingArguments arguments) {
  const Rows& weight = arguments.weight;
  const WeightPanels& panels = arguments.panels;
  // Comparing with this rounds exactly as a division by the scale would, with ties going to 0.
  const float threshold = find_scale(arguments) / 2;
  const int lane = threadIdx.x % 32;
  const int64_t panel_chunks = panels.padded_columns / kChunkColumns;
  const int64_t chunk = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
  const int64_t first_row = chunk / panel_chunks * kPanelRows;
  if (first_row >= panels.padded_rows) return;
  Vector<uint32_t, 4> words = {};
#pragma unroll
  for (int i = 0; i < 2 * kChunkSlices; ++i) {
    const int slice = i / 2 * kSliceColumns;
    const int64_t row = first_row + i % 2 * 8 + lane / 4;
    const int64_t column = chunk % panel_chunks * kChunkColumns + slice + lane % 4 * 4;
    const bool is_padding = row >= weight.count;
    const Run<4> four = read_four<T>(weight, is_padding ? 0 : row * weight.strides[0],
                                     is_padding ? weight.width : column);
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      // Lane 0's place for the column that this byte of a fragment would normally hold.
      const CodePlace place = place_of(2, i % 2 * 8, slice + byte % 2 * 8 + byte / 2);
      const float value = four.values[byte];
      const uint32_t code = value > threshold ? 1 : value < -threshold ? 3 : 0;
      words.lanes[place.word] |= code << place.shift;
    }
  }
  auto* chunks = reinterpret_cast<Vector<uint32_t, 4>*>(const_cast<uint8_t*>(panels.data));
  chunks[chunk * 32 + lane] = words;
}

// The GEMM starts early, and reads its codes before the previous kernel has ended. Coming between
// pack_trits and the GEMM, this kernel ensures that they are complete.
__global__ void __launch_bounds__(kThreads)
    write_scales(const __grid_constant__ RoundingArguments arguments) {
  const float scale = find_scale(arguments);
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row == 0) *arguments.scale = scale;
  if (row < arguments.panels.padded_rows)
    const_cast<float*>(arguments.panels.row_scales())[row] = scale;
}

// Scratch holds the codes, then a scale for each row, and then the partial sums.
WeightPanels panels_of(int64_t rows, int64_t columns) {
  const int64_t padded_columns = round_up(columns, kPackedColumnMultiple);
  return {.rows = rows,
          .columns = columns,
          .padded_rows = round_up(rows, kPackedRowMultiple),
          .padded_columns = padded_columns,
          .group_columns = padded_columns};
}

int64_t code_bytes(const WeightPanels& panels) {
  return panels.padded_rows / kPanelRows * panels.panel_bytes();
}

WeightPanels round_weight(const Gpu& gpu, const RoundedLinearParams& params, std::byte* scratch) {
  WeightPanels panels = panels_of(params.weight.count, params.weight.width);
  std::byte* scales = scratch + code_bytes(panels);
  panels.data = reinterpret_cast<const uint8_t*>(scratch);
  panels.scales = scales;
  const RoundingArguments arguments{
      params.weight, panels, reinterpret_cast<double*>(scales + panels.padded_rows * sizeof(float)),
      params.scale};
  const auto blocks = [](int64_t items, int each) {
    return static_cast<unsigned>(ceil_div(items, each));
  };
  visit_reader(params.weight, [&]<class T>(std::type_identity<T>) {
    const int64_t chunks = code_bytes(panels) / chunk_bytes(2);
    launch(gpu, sum_magnitudes<T>, {kParts, kThreads}, arguments);
    launch(gpu, pack_trits<T>, {blocks(chunks, kThreads / 32), kThreads}, arguments);
  });
  launch(gpu, write_scales, {blocks(panels.padded_rows, kThreads), kThreads}, arguments);
  return panels;
}

}  // namespace

void quantize_rows(const Gpu& gpu, const QuantizeRowsParams& params) {
  const auto blocks = static_cast<unsigned>(ceil_div(params.x.count, kThreads / 32));
  visit_reader(params.x, [&]<class T>(std::type_identity<T>) {
    launch(gpu, quantize<T>, {blocks, kThreads}, params);
  });
}

size_t rounded_linear_scratch(int64_t rows, int64_t columns) {
  const WeightPanels panels = panels_of(rows, columns);
  return code_bytes(panels) + panels.padded_rows * sizeof(float) + kParts * sizeof(double);
}

void rounded_linear(const Gpu& gpu, const RoundedLinearParams& params, std::byte* scratch) {
  const PackedLinearParams product{.x = {.count = params.out.count, .width = params.weight.width},
                                   .out = params.out,
                                   .weight = round_weight(gpu, params, scratch),
                                   .bias = params.bias,
                                   .int8 = true};
  if (params.out.count == 0) return;
  LinearPlan plan = plan_tiled_linear(product, gpu.facts);
  plan.prepares = false;
  auto* codes = reinterpret_cast<std::byte*>(const_cast<int8_t*>(params.codes));
  LinearArguments arguments = linear_arguments(product, plan, codes);
  arguments.units = const_cast<float*>(params.units);
  if (plan.kernel == LinearKernel::kSm80) return launch_sm80_linear(gpu, arguments);
  launch_sm90_linear<Operand::kInt8>(gpu, arguments);
}

}  // namespace trine::cuda
