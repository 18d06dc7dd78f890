// The decoder's row-wise ops: embedding lookup, RMSNorm, gates, RoPE's angles and elementwise
// arithmetic. A block takes one row, or part of a long one.
#include "cuda/device/gate.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/device/runs.cuh"
#include "cuda/launches.h"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;

// out[row][column...] = op.at(row, column)
template <class Op, int kRun>
__global__ void __launch_bounds__(kThreads) map_elements(const __grid_constant__ Op op) {
  const Rows& out = op.out();
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (int64_t row = blockIdx.x; row < out.count; row += gridDim.x) {
    for (int64_t column = (blockIdx.y * kThreads + threadIdx.x) * kRun; column < out.width;
         column += gridDim.y * kThreads * kRun) {
      store_run(out, row * out.strides[0], column, op.template at<kRun>(row, column));
    }
  }
}

// All the views have two axes.
template <class Op>
void launch_map(const Gpu& gpu, const Op& op, bool fours) {
  fours = fours && takes_fours(op.out());
  const dim3 blocks =
      blocks_for_rows(op.out().count, op.out().width, fours ? 4 * kThreads : kThreads, 1);
  launch(gpu, fours ? map_elements<Op, 4> : map_elements<Op, 1>, {blocks, kThreads, 0, true}, op);
}

template <int kRun>
__device__ Run<kRun> run_at(const Rows& rows, int64_t row, int64_t column) {
  return load_run<kRun>(rows, row * rows.strides[0], column);
}

struct Embedding {
  __host__ __device__ const Rows& out() const { return params.out; }
  template <int kRun>
  __device__ Run<kRun> at(int64_t row, int64_t column) const {
    const int64_t id = params.ids.at(row);
    if (id >= 0 && id < params.table.count) return run_at<kRun>(params.table, id, column);
    atomicOr(errors, kBadToken);
    Run<kRun> run;
    for (float& value : run.values) value = NAN;
    return run;
  }

  EmbeddingParams params;
  unsigned* errors;
};

struct Combined {
  __host__ __device__ const Rows& out() const { return params.out; }
  template <int kRun>
  __device__ Run<kRun> at(int64_t row, int64_t column) const {
    Run<kRun> left = run_at<kRun>(params.left, row, column);
    const Run<kRun> right = run_at<kRun>(params.right, row, column);
    for (int i = 0; i < kRun; ++i) {
      switch (params.kind) {
        case Combine::kAdd: left.values[i] += right.values[i]; break;
        case Combine::kMultiply: left.values[i] *= right.values[i]; break;
      }
    }
    return left;
  }

  CombineParams params;
};

struct Gated {
  __host__ __device__ const Rows& out() const { return params.out; }
  template <int kRun>
  __device__ Run<kRun> at(int64_t row, int64_t column) const {
    Run<kRun> run = run_at<kRun>(params.gate, row, column);
    apply_gate(params.kind, run.values, run_at<kRun>(params.up, row, column).values);
    return run;
  }

  GatedParams params;
};

struct RopeAngles {
  __host__ __device__ const Rows& out() const { return params.out; }
  template <int kRun>
  __device__ Run<kRun> at(int64_t token, int64_t column) const {
    const int64_t half = params.out.width / 2;
    const float angle = static_cast<float>(params.positions.at(token)) *
                        load_run<1>(params.frequencies, 0, column % half).values[0];
    return {(column < half ? cosf(angle) : sinf(angle)) * params.magnitude};
  }

  RopeAnglesParams params;
};

// A thread keeps its first kHeld runs of a row in registers, and reads any others again. It reads
// back only what it has stored itself, so an output may replace an input. `x` is of type T.
template <class T, int kRun, int kRowThreads>
__global__ void __launch_bounds__(kRowThreads, 1024 / kRowThreads)
    normalise_rows(const __grid_constant__ RmsNormParams params) {
  constexpr int kHeld = 4;
  constexpr int kStride = kRowThreads * kRun;
  const int64_t width = params.x.width;
  const int first = threadIdx.x * kRun;
  const bool adds = params.residual.data != nullptr;
  const Floats x{params.x.data, kDTypeOf<T>, params.x.step};
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (int64_t row = blockIdx.x; row < params.x.count; row += gridDim.x) {
    const int64_t from = params.x.offset(row);
    const int64_t residual = adds ? params.residual.offset(row) : 0;
    const int64_t sum = adds ? params.sum.offset(row) : 0;
    float squares = 0;
    const auto take = [&](Run<kRun>& run, int64_t column) {
      if (adds) {
        const Run<kRun> other = load_run<kRun>(params.residual, residual, column);
        visit_float(params.sum.dtype, [&]<class Stored>(Stored) {
          for (int i = 0; i < kRun; ++i) run.values[i] = Stored(run.values[i] + other.values[i]);
        });
        store_run(params.sum, sum, column, run);
      }
      for (const float value : run.values) squares += value * value;
    };
    Run<kRun> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * kStride < width) held[i] = load_run<kRun>(x, from, first + i * kStride);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * kStride < width) take(held[i], first + i * kStride);
    }
    for (int64_t column = first + kHeld * kStride; column < width; column += kStride) {
      Run<kRun> run = load_run<kRun>(x, from, column);
      take(run, column);
    }

    const float factor = rsqrtf(block_reduce<kRowThreads>(squares, Sum()) / width + params.epsilon);
    const int64_t to = params.out.offset(row);
    const auto give = [&](Run<kRun> run, int64_t column) {
      const Run<kRun> weights = load_run<kRun>(params.weight, 0, column);
      for (int i = 0; i < kRun; ++i) run.values[i] = run.values[i] * factor * weights.values[i];
      store_run(params.out, to, column, run);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * kStride < width) give(held[i], first + i * kStride);
    }
    for (int64_t column = first + kHeld * kStride; column < width; column += kStride) {
      give(adds ? load_run<kRun>(params.sum, sum, column) : load_run<kRun>(x, from, column),
           column);
    }
  }
}

template <int kRowThreads>
void launch_norm(const Gpu& gpu, const RmsNormParams& params) {
  bool fours = params.x.width % 4 == 0 && takes_fours(params.weight);
  for (const Rows& rows : {params.x, params.out, params.residual, params.sum}) {
    fours = fours && (rows.data == nullptr || is_aligned(rows, 4 * size_of(rows.dtype)));
  }
  const auto kernel = visit_float(params.x.dtype, [&]<class T>(T) {
    return fours ? normalise_rows<T, 4, kRowThreads> : normalise_rows<T, 1, kRowThreads>;
  });
  launch(gpu, kernel, {blocks_for(params.x.count, 1), kRowThreads, 0, true}, params);
}

}  // namespace

void embedding(const Gpu& gpu, const EmbeddingParams& params) {
  launch_map(gpu, Embedding{params, gpu.errors}, takes_fours(params.table));
}

void combine(const Gpu& gpu, const CombineParams& params) {
  launch_map(gpu, Combined{params}, takes_fours(params.left) && takes_fours(params.right));
}

void gated_activation(const Gpu& gpu, const GatedParams& params) {
  launch_map(gpu, Gated{params}, takes_fours(params.gate) && takes_fours(params.up));
}

void rope_angles(const Gpu& gpu, const RopeAnglesParams& params) {
  launch_map(gpu, RopeAngles{params}, false);
}

// A warp is enough for the norm of one attention head.
void rms_norm(const Gpu& gpu, const RmsNormParams& params) {
  params.x.width <= 256 ? launch_norm<32>(gpu, params) : launch_norm<kThreads>(gpu, params);
}

}  // namespace trine::cuda
