// The kernel of attention's backward pass, whose tasks and buffers are in backward_work.h. dK and
// dV are summed as their transposes, so that four of the five products have a column for each key,
// and waste nothing on an odd head size.
#include "cpu/attention/backward.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "cpu/attention/backward_work.h"
#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/backward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/backward_products-inl.h"
#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

using backward::kBlockKeys;
using backward::kBlockQueries;
using backward::kKeyStride;
using backward::Span;

// The columns of a band that some rows meet, within the first `columns`.
Span met_by(trine::Band band, Span rows, int columns) {
  return Span{0, columns}.within({rows.begin + band.low, rows.end + band.high});
}

class TaskRunner {
 public:
  TaskRunner(const backward::Shared& shared, const backward::Task& task, backward::Buffers& buffers,
             float* query_sums)
      : shared_(shared), task_(task), buffers_(buffers), query_sums_(query_sums) {}

  void run() {
    if (task_.finds_queries) {
      for_each_query([&](int head, int query) { std::fill_n(query_sums(head, query), width_, 0); });
    }
    for (int first = task_.own_keys.begin; first < task_.own_keys.end; first += kBlockKeys) {
      add_key_block(task_.own_keys.within({first, first + kBlockKeys}));
    }
    if (!task_.finds_queries) return;
    for_each_query([&](int head, int query) HWY_ATTR {
      float* sums = query_sums(head, query);
      for (int i = 0; i < width_; i += kLanes) {
        store(hn::Mul(load(sums + i), splat(forward_.scale)), sums + i);
      }
      write(sums, forward_.dim, params_.q_gradient, query_at(params_.q_gradient, head, query));
    });
  }

 private:
  Span heads() const {
    return {task_.kv_head * forward_.group, (task_.kv_head + 1) * forward_.group};
  }

  template <class Body>
  void for_each_query(const Body& body) const {
    for (int head = heads().begin; head < heads().end; ++head) {
      for (int query = task_.own_queries.begin; query < task_.own_queries.end; ++query) {
        body(head, query);
      }
    }
  }

  int64_t query_at(const Heads& view, int head, int query) const {
    return view.offset(task_.outer, task_.queries.begin + query, head);
  }
  int64_t key_at(const Heads& view, int key) const {
    return view.offset(task_.outer, task_.keys.begin + key, task_.kv_head);
  }
  int64_t shared_row(int head, int query) const {
    return shared_.row_of(task_.outer, head, task_.queries.begin + query);
  }
  float* query_sums(int head, int query) const {
    const Span own = task_.own_queries;
    return query_sums_ + (int64_t{head - heads().begin} * own.size() + query - own.begin) * width_;
  }

  void add_key_block(Span keys) {
    const Span queries = task_.own_queries.within({keys.begin - band_.high, keys.end - band_.low});
    const auto clear = [&](float* sums, int dim) {
      for (int64_t row = 0; task_.finds_keys && row < round_up(dim, kQuad); ++row) {
        std::fill_n(sums + row * kKeyStride, round_up(keys.size(), kColumns), 0);
      }
    };
    clear(buffers_.key_sums, forward_.dim);
    clear(buffers_.value_sums, forward_.value_dim);
    if (queries.size() > 0) {
      read_keys(forward_.v, forward_.value_dim, keys, buffers_.values_by_channel);
      read_keys(forward_.k, forward_.dim, keys, buffers_.keys_by_channel);
    }
    for (int head = heads().begin; head < heads().end; ++head) {
      for (int first = queries.begin; first < queries.end; first += kBlockQueries) {
        add_block(head, queries.within({first, first + kBlockQueries}), keys);
      }
    }
    if (!task_.finds_keys) return;
    write_keys(buffers_.key_sums, forward_.scale, params_.k_gradient, forward_.dim, keys);
    write_keys(buffers_.value_sums, 1, params_.v_gradient, forward_.value_dim, keys);
  }

  // Reads the rows into buffers_.keys, and their transpose into `by_channel`.
  void read_keys(const Heads& view, int dim, Span keys, float* by_channel) const {
    for (int i = 0; i < keys.size(); ++i) {
      read_padded(view, key_at(view, keys.begin + i), dim, round_up(dim, kColumns),
                  buffers_.keys + i * stride_);
    }
    const int padded = round_up(keys.size(), kColumns);
    std::fill(buffers_.keys + keys.size() * stride_, buffers_.keys + padded * stride_, 0);
    transpose({buffers_.keys, stride_}, padded, dim, 1, by_channel, kKeyStride);
  }

  void write_keys(const float* by_channel, float factor, const Heads& view, int dim,
                  Span keys) const {
    transpose({by_channel, kKeyStride}, dim, keys.size(), factor, buffers_.keys, stride_);
    for (int i = 0; i < keys.size(); ++i) {
      write(buffers_.keys + i * stride_, dim, view, key_at(view, keys.begin + i));
    }
  }

  // A head's rows lie far apart, where the processor would not prefetch them by itself.
  void prefetch_query(int head, int query) const {
    if (query >= task_.own_queries.end) return;
    for (const auto& [view, dim] :
         {std::pair{&forward_.q, forward_.dim}, {&params_.out_gradient, forward_.value_dim}}) {
      if (view->step != 1) continue;
      const int64_t size = size_of(view->dtype);
      const auto* row = static_cast<const char*>(view->data) + query_at(*view, head, query) * size;
      for (int64_t byte = 0; byte < dim * size; byte += 64) hwy::Prefetch(row + byte);
    }
  }

  // A matrix unit takes the whole product, in which the masked weights are zeros.
  template <class Left, class Depth>
  void product(Left a, Matrix b, int rows, int depth, int width, Product to,
               const Depth& depth_of) const {
    if (shared_.unit == nullptr) return multiply_block(a, b, rows, width, to, depth_of);
    RoundedProducts(*shared_.unit, buffers_).multiply(a, b, rows, depth, width, to);
  }

  void add_block(int head, Span queries, Span keys) {
    const int rows = queries.size();
    const int dim = forward_.dim;
    const int value_dim = forward_.value_dim;
    const int columns = keys.size();
    for (int i = 0; i < rows; ++i) {
      read(forward_.q, query_at(forward_.q, head, queries.begin + i), dim,
           buffers_.queries + i * stride_);
      read(params_.out_gradient, query_at(params_.out_gradient, head, queries.begin + i), value_dim,
           buffers_.out_gradients + i * stride_);
    }
    // The mask, with the block's first query and key at 0.
    const trine::Band band{std::max(queries.begin + band_.low, keys.begin - rows) - keys.begin,
                           std::min(queries.begin + band_.high, keys.end) - keys.begin};
    const auto channels = [&](int all) {
      return [=](Span tile_rows, Span tile_columns) {
        return Span{0, met_by(band, tile_rows, columns).within(tile_columns).size() > 0 ? all : 0};
      };
    };
    product(Matrix{buffers_.queries, stride_}, {buffers_.keys_by_channel, kKeyStride}, rows, dim,
            columns, {buffers_.weights, kKeyStride, false}, channels(dim));
    product(Matrix{buffers_.out_gradients, stride_}, {buffers_.values_by_channel, kKeyStride}, rows,
            value_dim, columns, {buffers_.slopes, kKeyStride, false}, channels(value_dim));
    for (int i = 0; i < rows; ++i) {
      prefetch_query(head, queries.end + i);
      differentiate(head, queries.begin + i, met_by(band, {i, i + 1}, columns), keys,
                    buffers_.weights + int64_t{i} * kKeyStride,
                    buffers_.slopes + int64_t{i} * kKeyStride);
    }
    if (task_.finds_keys) {
      const auto met = [&](Span, Span tile) { return met_by(band.transposed(), tile, rows); };
      product(Transposed{buffers_.out_gradients, stride_}, {buffers_.weights, kKeyStride},
              value_dim, rows, columns, {buffers_.value_sums, kKeyStride, true}, met);
      product(Transposed{buffers_.queries, stride_}, {buffers_.slopes, kKeyStride}, dim, rows,
              columns, {buffers_.key_sums, kKeyStride, true}, met);
    }
    if (task_.finds_queries) {
      product(Matrix{buffers_.slopes, kKeyStride}, {buffers_.keys, stride_}, rows, columns, width_,
              {query_sums(head, queries.begin), width_, true},
              [&](Span tile, Span) { return met_by(band, tile, columns); });
    }
  }

  // Turns one query's row of Q K^T into P, and its row of dO V^T into dS.
  void differentiate(int head, int query, Span seen, Span keys, float* weights,
                     float* slopes) const {
    const auto* lses = static_cast<const float*>(forward_.lse.data);
    const Vector lse = splat(lses[query_at(forward_.lse, head, query)]);
    const Vector delta = splat(shared_.deltas[shared_row(head, query)]);
    const Vector scale = splat(forward_.scale);
    const float softcap = forward_.softcap;
    const bool has_alibi = forward_.alibi_slopes.data != nullptr;
    const Vector alibi_slope = splat(forward_.alibi_slopes.at(head));
    const int own_column = task_.keys.size() - task_.queries.size() + query - keys.begin;
    for (int64_t i = seen.begin / kLanes * kLanes; i < seen.end; i += kLanes) {
      Vector score = hn::Mul(load(weights + i), scale);
      Vector slope = hn::Sub(load(slopes + i), delta);
      if (softcap != 0) {
        const Vector capped = tanh(hn::Div(score, splat(softcap)));
        score = hn::Mul(capped, splat(softcap));
        slope = hn::Mul(slope, hn::NegMulAdd(capped, capped, splat(1)));
      }
      if (has_alibi) {
        const auto distance = hn::Abs(hn::Iota(kI32, static_cast<int>(i) - own_column));
        score = hn::NegMulAdd(hn::ConvertTo(kF32, distance), alibi_slope, score);
      }
      const Vector weight = exp_of_negative(at_most(hn::Sub(score, lse), 0));
      store(weight, weights + i);
      store(hn::Mul(weight, slope), slopes + i);
    }
    for (float* row : {weights, slopes}) {
      std::fill(row, row + seen.begin, 0);
      std::fill(row + seen.end, row + round_up(keys.size(), kColumns), 0);
    }
  }

  const backward::Shared& shared_;
  const backward::Task& task_;
  backward::Buffers& buffers_;
  float* query_sums_;  // [group, own queries, width_]
  const AttentionBackwardParams& params_ = shared_.params;
  const AttentionParams& forward_ = params_.forward;
  const trine::Band band_ = trine::Band::of(forward_, task_.queries.size(), task_.keys.size());
  const int width_ = round_up(forward_.dim, kColumns);
  const int64_t stride_ = round_up(forward_.widest_dim(), kColumns) + backward::kRowPadding;
};

}  // namespace

void run_backward_task(const backward::Shared& shared, const backward::Task& task,
                       backward::Buffers& buffers, float* query_sums) {
  if (shared.unit != nullptr) shared.unit->enter();
  TaskRunner(shared, task, buffers, query_sums).run();
  if (shared.unit != nullptr) shared.unit->leave();
}

// Finds the delta of each head of one query.
void find_deltas(const backward::Shared& shared, int outer, int query) {
  const AttentionBackwardParams& params = shared.params;
  const int dim = params.forward.value_dim;
  const int64_t padded = round_up(dim, kLanes);
  HWY_ALIGN float out[kMaxValueDim];
  HWY_ALIGN float slopes[kMaxValueDim];
  for (int head = 0; head < params.heads(); ++head) {
    const auto at = [&](const Heads& view) { return view.offset(outer, query, head); };
    read_padded(params.forward.out, at(params.forward.out), dim, padded, out);
    read_padded(params.out_gradient, at(params.out_gradient), dim, padded, slopes);
    Vector sum = splat(0);
    for (int64_t i = 0; i < padded; i += kLanes)
      sum = hn::MulAdd(load(out + i), load(slopes + i), sum);
    const auto* of_lse = static_cast<const float*>(params.lse_gradient.data);
    shared.deltas[shared.row_of(outer, head, query)] =
        sum_of(sum) - (of_lse != nullptr ? of_lse[at(params.lse_gradient)] : 0);
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {
namespace {

// Only then does rounding P and dS to bf16 cost no more than the call's own types do.
bool is_all_bf16(const AttentionBackwardParams& params) {
  const AttentionParams& forward = params.forward;
  return std::ranges::all_of(std::array{forward.q, forward.k, params.out_gradient,
                                        params.q_gradient, params.k_gradient, params.v_gradient},
                             [](const Heads& view) { return view.dtype == DType::kBF16; });
}

// A sink is a key whose value is 0, so its gradient is the sum of -P * delta.
void find_sink_gradient(const backward::Shared& shared, int head) {
  const AttentionBackwardParams& params = shared.params;
  const AttentionParams& forward = params.forward;
  float sink = 0;
  visit_float(forward.sinks.dtype, [&]<class T>(T) {
    sink = static_cast<float>(static_cast<const T*>(forward.sinks.data)[head * forward.sinks.step]);
  });
  double sum = 0;
  for (int outer = 0; outer < params.outer(); ++outer) {
    for (int query = 0; query < forward.queries; ++query) {
      const float lse =
          static_cast<const float*>(forward.lse.data)[forward.lse.offset(outer, query, head)];
      // Such a row, which may be padding, attends to nothing.
      if (lse == -INFINITY) continue;
      sum -= std::exp(sink - lse) * shared.deltas[shared.row_of(outer, head, query)];
    }
  }
  const Heads& to = params.sinks_gradient;
  visit_float(to.dtype, [&]<class T>(T) {
    static_cast<T*>(to.data)[to.offset(0, 0, head)] = T(static_cast<float>(sum));
  });
}

}  // namespace

size_t attention_backward_scratch(const Cpu& cpu, int64_t rows, int dim) {
  return cpu.threads * sizeof(backward::Buffers) +
         rows * (round_up(dim, backward::kMostColumns) + 1) * sizeof(float);
}

void attention_backward(const Cpu& cpu, const AttentionBackwardParams& params, std::byte* scratch) {
  const AttentionParams& forward = params.forward;
  auto* buffers = reinterpret_cast<backward::Buffers*>(scratch);
  auto* query_sums = reinterpret_cast<float*>(buffers + cpu.threads);
  const int64_t width = round_up(forward.dim, backward::kMostColumns);
  const backward::Shared shared{params, query_sums + params.rows() * width,
                                is_all_bf16(params) ? cpu.target.bf16 : nullptr};
  const int64_t elements = params.rows() * forward.dim;

  const auto deltas = TRINE_FOR_TARGET(cpu, find_deltas);
  const int64_t queries = elements > 0 ? int64_t{params.outer()} * forward.queries : 0;
  parallel_for(threads_for(cpu.threads, elements), queries, [&](int64_t i, int) {
    deltas(shared, static_cast<int>(i / forward.queries), static_cast<int>(i % forward.queries));
  });
  if (params.sinks_gradient.data != nullptr) {
    parallel_for(threads_for(cpu.threads, params.rows()), params.heads(),
                 [&](int64_t head, int) { find_sink_gradient(shared, static_cast<int>(head)); });
  }

  const auto run = TRINE_FOR_TARGET(cpu, run_backward_task);
  const int threads = threads_for(cpu.threads, elements * std::min(forward.max_keys, 1 << 20));
  const std::vector<backward::Task> tasks = backward::plan_tasks(params, threads);
  // Fresh memory is slow to touch, so if there is room, a thread keeps one place for all its tasks.
  int64_t most_rows = 0;
  for (const backward::Task& task : tasks)
    most_rows = std::max(most_rows, task.rows_of_sums(forward));
  const bool reuses = threads * most_rows <= params.rows();
  parallel_for(threads, std::ssize(tasks), [&](int64_t index, int thread) {
    const backward::Task& task = tasks[index];
    run(shared, task, buffers[thread],
        query_sums + (reuses ? thread * most_rows : task.first_sum) * width);
  });
}

}  // namespace trine::cpu
#endif
