// The decoder's small ops. A block takes a row, or a stretch of one; a thread takes single
// elements, so any strides work.
#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/launches.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;

__device__ float element(const Rows& rows, int64_t row, int64_t column) {
  return load_float(rows, rows.offset(row) + column * rows.step);
}

// out[row][column] = op(row, column)
template <class Op>
__global__ void __launch_bounds__(kThreads) map_elements(const __grid_constant__ Op op) {
  const Rows& out = op.out();
  for (int64_t row = blockIdx.x; row < out.count; row += gridDim.x) {
    for (int64_t column = blockIdx.y * kThreads + threadIdx.x; column < out.width;
         column += gridDim.y * kThreads) {
      store_float(out, out.offset(row) + column * out.step, op(row, column));
    }
  }
}

template <class Op>
void launch_map(const Gpu& gpu, const Op& op) {
  // With many rows, a thread takes several elements.
  const unsigned most = op.out().count < 1024 ? 1024 : 2;
  const dim3 blocks(blocks_for(op.out().count, 1), min(blocks_for(op.out().width, kThreads), most));
  launch(gpu, map_elements<Op>, {blocks, kThreads}, op);
}

struct Embedding {
  __host__ __device__ const Rows& out() const { return params.out; }
  __device__ float operator()(int64_t row, int64_t column) const {
    const int64_t id = params.ids.at(row);
    if (id >= 0 && id < params.table.count) return element(params.table, id, column);
    atomicOr(errors, kBadToken);
    return NAN;
  }

  EmbeddingParams params;
  unsigned* errors;
};

struct Accumulate {
  __host__ __device__ const Rows& out() const { return params.sum; }
  __device__ float operator()(int64_t row, int64_t column) const {
    return element(params.sum, row, column) + element(params.addend, row, column);
  }

  AccumulateParams params;
};

struct Gated {
  __host__ __device__ const Rows& out() const { return params.out; }
  __device__ float operator()(int64_t row, int64_t column) const {
    const float gate = element(params.gate, row, column);
    const float up = element(params.up, row, column);
    if (params.kind == Gate::kSilu) return gate / (1 + expf(-gate)) * up;
    return (gate < 0 ? 0 : gate * gate) * up;
  }

  GatedParams params;
};

struct RopeAngles {
  __host__ __device__ const Rows& out() const { return params.out; }
  __device__ float operator()(int64_t token, int64_t column) const {
    const int64_t half = params.out.width / 2;
    const float angle = static_cast<float>(params.positions.at(token)) *
                        load_float(params.frequencies, column % half * params.frequencies.step);
    return column < half ? cosf(angle) : sinf(angle);
  }

  RopeAnglesParams params;
};

constexpr int kNormThreads = 512;

__global__ void __launch_bounds__(kNormThreads)
    normalise_rows(const __grid_constant__ RmsNormParams params) {
  const int64_t width = params.x.width;
  for (int64_t row = blockIdx.x; row < params.x.count; row += gridDim.x) {
    visit_float(params.x.dtype, [&]<class T>(T) {
      const T* x = static_cast<const T*>(params.x.data) + params.x.offset(row);
      float squares = 0;
#pragma unroll 4
      for (int64_t column = threadIdx.x; column < width; column += kNormThreads) {
        const auto value = static_cast<float>(__ldg(x + column * params.x.step));
        squares += value * value;
      }
      const float factor =
          rsqrtf(block_reduce<kNormThreads>(squares, Sum()) / width + params.epsilon);
      const int64_t out = params.out.offset(row);
      for (int64_t column = threadIdx.x; column < width; column += kNormThreads) {
        store_float(params.out, out + column * params.out.step,
                    static_cast<float>(__ldg(x + column * params.x.step)) * factor *
                        load_float(params.weight, column * params.weight.step));
      }
    });
  }
}

// A thread turns one pair of channels.
__global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ RopeParams params) {
  const int half = static_cast<int>(params.angles.width / 2);
  for (int64_t token = blockIdx.x; token < params.angles.count; token += gridDim.x) {
    for (int64_t pair = blockIdx.y * kThreads + threadIdx.x; pair < params.heads * half;
         pair += gridDim.y * kThreads) {
      const int64_t channel = pair % half;
      const int64_t low = params.x.offset(0, token, pair / half) + channel * params.x.step;
      const int64_t high = low + half * params.x.step;
      const float cosine = element(params.angles, token, channel);
      const float sine = element(params.angles, token, half + channel);
      const float a = load_float(params.x, low);
      const float b = load_float(params.x, high);
      store_float(params.x, low, a * cosine - b * sine);
      store_float(params.x, high, b * cosine + a * sine);
    }
  }
}

}  // namespace

void embedding(const Gpu& gpu, const EmbeddingParams& params) {
  launch_map(gpu, Embedding{params, gpu.errors});
}

void accumulate(const Gpu& gpu, const AccumulateParams& params) {
  launch_map(gpu, Accumulate{params});
}

void gated_activation(const Gpu& gpu, const GatedParams& params) { launch_map(gpu, Gated{params}); }

void rope_angles(const Gpu& gpu, const RopeAnglesParams& params) {
  launch_map(gpu, RopeAngles{params});
}

void rms_norm(const Gpu& gpu, const RmsNormParams& params) {
  launch(gpu, normalise_rows, {blocks_for(params.x.count, 1), kNormThreads}, params);
}

void rope(const Gpu& gpu, const RopeParams& params) {
  const unsigned stretches = blocks_for(params.heads * params.angles.width / 2, kThreads);
  launch(gpu, rotate, {dim3(blocks_for(params.angles.count, 1), min(stretches, 64U)), kThreads},
         params);
}

}  // namespace trine::cuda
