// Launches attention's backward pass, and holds the small kernels that come before the gradients.
#include <numbers>

#include "cuda/attention_backward/tile.cuh"
#include "cuda/device/runs.cuh"

namespace trine::cuda {
namespace backward {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;

__device__ void fill_with_nan(const Heads& view, int tokens, int heads, int dim) {
  for (int64_t row = blockIdx.x; row < int64_t{tokens} * heads; row += gridDim.x) {
    for (int channel = threadIdx.x; channel < dim; channel += kThreads) {
      store_float(view, view.offset(0, row / heads, row % heads) + channel * view.step, NAN);
    }
  }
}

// Checks the offsets of a packed batch, so that the other kernels can trust them. If they are bad,
// every gradient becomes NaN.
__global__ void __launch_bounds__(kThreads)
    check_packing(const __grid_constant__ Arguments arguments) {
  const AttentionBackwardParams& params = arguments.params;
  const AttentionParams& forward = params.forward;
  const auto is_bad = [&](const Indices& starts, int seq, int tokens) {
    const int64_t start = starts.at(seq);
    return (seq == 0 && start != 0) || start > (seq == forward.seqs ? tokens : starts.at(seq + 1));
  };
  bool bad = false;
  for (int seq = threadIdx.x; seq <= forward.seqs; seq += kThreads) {
    bad |= is_bad(forward.q_starts, seq, forward.queries) ||
           is_bad(forward.kv_starts, seq, forward.max_keys);
  }
  bad = __syncthreads_or(bad) != 0;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    *arguments.bad_offsets = bad ? 1 : 0;
    if (bad) atomicOr(arguments.errors, kBadPacking);
  }
  if (!bad) return;
  fill_with_nan(params.q_gradient, forward.queries, params.heads(), forward.dim);
  fill_with_nan(params.k_gradient, forward.max_keys, forward.kv_heads, forward.dim);
  fill_with_nan(params.v_gradient, forward.max_keys, forward.kv_heads, forward.value_dim);
}

// kRowLanes lanes take each (query, head) pair, and read kRun elements at a time.
template <int kRun>
__global__ void __launch_bounds__(kThreads)
    find_statistics(const __grid_constant__ Arguments arguments) {
  const AttentionBackwardParams& params = arguments.params;
  const AttentionParams& forward = params.forward;
  // Threads past the end repeat the last row, because the reduction needs whole warps.
  const int row = min(blockIdx.x * (kThreads / kRowLanes) + threadIdx.x / kRowLanes,
                      static_cast<unsigned>(params.rows() - 1));
  const int head = row % params.heads();
  const int query = row / params.heads() % forward.queries;
  const int outer = row / params.heads() / forward.queries;
  const auto offset = [&](const Heads& view) { return view.offset(outer, query, head); };
  float delta = 0;
#pragma unroll 4
  for (int channel = threadIdx.x % kRowLanes * kRun; channel < forward.value_dim;
       channel += kRowLanes * kRun) {
    const Run<kRun> out = load_run<kRun>(forward.out, offset(forward.out), channel);
    const Run<kRun> slope =
        load_run<kRun>(params.out_gradient, offset(params.out_gradient), channel);
#pragma unroll
    for (int i = 0; i < kRun; ++i) delta = fmaf(out.values[i], slope.values[i], delta);
  }
  delta = warp_reduce<kRowLanes>(delta, Sum());
  if (threadIdx.x % kRowLanes != 0) return;
  if (params.lse_gradient.data != nullptr) {
    delta -= load_float(params.lse_gradient, offset(params.lse_gradient));
  }
  const float lse = load_float(forward.lse, offset(forward.lse));
  // A row that attends to nothing is a constant, whatever its gradients hold.
  arguments.statistics_of(outer, head)[query] =
      lse == -INFINITY ? RowStatistics{0, 0}
                       : RowStatistics{lse * static_cast<float>(M_LOG2E), delta};
}

// A sink is a key whose value is 0, so its gradient is the sum of -P * delta. A block takes a head.
__global__ void __launch_bounds__(kThreads)
    sink_gradients(const __grid_constant__ Arguments arguments) {
  const AttentionBackwardParams& params = arguments.params;
  const AttentionParams& forward = params.forward;
  const int head = blockIdx.x;
  const float sink = load_float(forward.sinks, head * forward.sinks.step);
  double sum = 0;
  for (int row = threadIdx.x; row < params.outer() * forward.queries; row += kThreads) {
    const int outer = row / forward.queries;
    const int query = row % forward.queries;
    const float lse = load_float(forward.lse, forward.lse.offset(outer, query, head));
    if (lse != -INFINITY)
      sum -= expf(sink - lse) * arguments.statistics_of(outer, head)[query].delta;
  }
  sum = block_reduce<kThreads>(sum, Sum());
  if (params.is_packed() && *arguments.bad_offsets != 0) sum = NAN;
  if (threadIdx.x == 0) {
    store_float(params.sinks_gradient, params.sinks_gradient.offset(0, 0, head),
                static_cast<float>(sum));
  }
}

void launch_small_kernels(const Gpu& gpu, const Arguments& arguments) {
  const AttentionBackwardParams& params = arguments.params;
  if (params.is_packed()) {
    launch(gpu, check_packing, {static_cast<unsigned>(gpu.facts.multiprocessors), kThreads},
           arguments);
  }
  if (params.rows() > 0) {
    const auto takes_fours = [&](const Heads& view) {
      return is_vectorizable(view, params.forward.value_dim, 4 * size_of(view.dtype));
    };
    const bool fours = takes_fours(params.forward.out) && takes_fours(params.out_gradient);
    const auto blocks = static_cast<unsigned>(ceil_div(params.rows(), kThreads / kRowLanes));
    launch(gpu, fours ? find_statistics<4> : find_statistics<1>, {blocks, kThreads}, arguments);
  }
  if (params.sinks_gradient.data != nullptr && params.heads() > 0) {
    launch(gpu, sink_gradients, {static_cast<unsigned>(params.heads()), kThreads}, arguments);
  }
}

template <KeyType kType>
void launch_halves(const Gpu& gpu, const Arguments& arguments) {
  arguments.plan.sm90 ? launch_sm90<kType>(gpu, arguments) : launch_sm80<kType>(gpu, arguments);
}

}  // namespace
}  // namespace backward

void attention_backward(const Gpu& gpu, const AttentionBackwardParams& params, std::byte* scratch) {
  const double scale = params.forward.scale;
  const double softcap = params.forward.softcap;
  auto* statistics = reinterpret_cast<backward::RowStatistics*>(scratch);
  const backward::Arguments arguments{
      .params = params,
      .plan = plan_attention_backward(params, gpu.facts),
      .cap_scale = softcap > 0 ? static_cast<float>(scale / softcap) : 0,
      .log2_scale = static_cast<float>((softcap > 0 ? softcap : scale) * std::numbers::log2e),
      .statistics = statistics,
      .bad_offsets = reinterpret_cast<int*>(statistics + params.rows()),
      .errors = gpu.errors};
  backward::launch_small_kernels(gpu, arguments);
  if (arguments.plan.keys.tiles() + arguments.plan.queries.tiles() == 0) return;
  switch (arguments.plan.type) {
    case KeyType::kF16: return backward::launch_halves<KeyType::kF16>(gpu, arguments);
    case KeyType::kBF16: return backward::launch_halves<KeyType::kBF16>(gpu, arguments);
    case KeyType::kFp8:
    case KeyType::kF32: return backward::launch_sm80<KeyType::kF32>(gpu, arguments);
  }
}

}  // namespace trine::cuda
