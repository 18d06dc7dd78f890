// Attention for any strides and any mix of float types, in f32 arithmetic.
// A block holds its 32 rows and 32 keys at a time in shared memory as f32. Each warp has four rows.
// For the scores a lane takes one key; for the values it takes every 32nd channel.
#include "cuda/attention/tile.cuh"

namespace trine::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kRows = tile_rows(AttentionKernel::kGeneral, 0);
constexpr int kWarpRows = kRows / kWarps;
constexpr int kKeys = 32;

template <int kDim>
struct Shared {
  // The padding puts the lanes' 16-byte reads in different banks.
  float keys[kKeys][partial_floats(kDim)];
  float values[kKeys][kDim + 1];
  float queries[kRows][kDim];
  KeyOffsets offsets[kKeys];
};

// Neighbouring threads read along whichever axis is closer in memory.
template <int kDim, int kStride>
__device__ void load_keys(const Heads& view, int dim, const KeyOffsets* offsets, bool is_v,
                          float (&to)[kKeys][kStride]) {
  const bool by_token = view.token_stride != 0 && abs(view.token_stride) < abs(view.step);
  visit_float(view.dtype, [&]<class T>(T) {
#pragma unroll 8
    for (int i = threadIdx.x; i < kKeys * kDim; i += kThreads) {
      const int key = by_token ? i % kKeys : i / kDim;
      const int channel = by_token ? i / kKeys : i % kDim;
      const KeyOffsets row = offsets[key];
      const bool present = row.k != KeyOffsets::kAbsent && channel < dim;
      const T* data = static_cast<const T*>(view.data);
      to[key][channel] =
          present ? static_cast<float>(__ldg(data + (is_v ? row.v : row.k) + channel * view.step))
                  : 0;
    }
  });
}

template <int kDim>
struct WarpRow {
  __device__ void attend(const Shared<kDim>& shared, int row, bool sees_key, float log2_scale) {
    const int lane = threadIdx.x % 32;
    float4 dot{};
#pragma unroll 8
    for (int channel = 0; channel < kDim; channel += 4) {
      const float4 q = *reinterpret_cast<const float4*>(&shared.queries[row][channel]);
      const float4 k = *reinterpret_cast<const float4*>(&shared.keys[lane][channel]);
      dot = {dot.x + q.x * k.x, dot.y + q.y * k.y, dot.z + q.z * k.z, dot.w + q.w * k.w};
    }
    const float score = sees_key ? (dot.x + dot.y + (dot.z + dot.w)) * log2_scale : -INFINITY;
    const float joint = fmaxf(max, warp_reduce(score, Max()));
    const float weight = ptx::exp2(score - softmax_shift(joint));
    const float shrink = ptx::exp2(max - softmax_shift(joint));
    max = joint;
    sum = sum * shrink + warp_reduce(weight, Sum());

    float block[kDim / 32] = {};
#pragma unroll 8
    for (int key = 0; key < kKeys; ++key) {
      const float share = __shfl_sync(kWholeWarp, weight, key);
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) block[i] += share * shared.values[key][32 * i + lane];
    }
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) values[i] = values[i] * shrink + block[i];
  }

  float values[kDim / 32] = {};
  float max = -INFINITY;
  float sum = 0;
};

template <int kDim>
__global__ void __launch_bounds__(kThreads)
    general_attention(const __grid_constant__ AttentionArguments arguments) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  const AttentionParams& params = arguments.params;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  __shared__ SharedTile<kRows> tile;
  if (!start_tile<kKeys>(arguments, tile)) return;

  for (int row = warp; row < tile.rows; row += kWarps) {
    const int64_t offset = tile.q_offsets[row];
    for (int channel = lane; channel < kDim; channel += 32) {
      shared.queries[row][channel] =
          channel < params.dim ? load_float(params.q, offset + channel * params.q.step) : 0;
    }
  }

  WarpRow<kDim> rows[kWarpRows];
  for (int first = tile.key_begin; first < tile.key_end; first += kKeys) {
    if (warp == 0) shared.offsets[lane] = locate_key(arguments, tile, first + lane);
    __syncthreads();
    load_keys<kDim>(params.k, params.dim, shared.offsets, false, shared.keys);
    load_keys<kDim>(params.v, params.dim, shared.offsets, true, shared.values);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      const int row = warp + i * kWarps;
      if (row >= tile.rows) break;
      const bool sees_key = first + lane < tile.key_ends[row];
      rows[i].attend(shared, row, sees_key, arguments.log2_scale);
    }
  }

  __syncthreads();
  static_assert(kRows == kKeys, "the states take the place of the keys");
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    float* state = shared.keys[warp + i * kWarps];
#pragma unroll
    for (int j = 0; j < kDim / 32; ++j) state[32 * j + lane] = rows[i].values[j];
    if (lane == 0) *reinterpret_cast<float2*>(state + kDim) = {rows[i].max, rows[i].sum};
  }
  finish_tile<kDim, kRows, 1, kThreads>(arguments, tile, &shared.keys[0][0]);
}

}  // namespace

void launch_general_attention(const Gpu& gpu, const AttentionArguments& arguments) {
  visit_dim(arguments.params.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    launch(gpu, general_attention<kDim>,
           {attention_blocks(arguments.pass), kThreads, sizeof(Shared<kDim>)}, arguments);
  });
}

}  // namespace trine::cuda
