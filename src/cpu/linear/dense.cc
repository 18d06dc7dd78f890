// The dense linear layer. Weights are read in place, in a mapped file's own type and row-major
// order, and x is copied to scratch as f32. A task multiplies kDenseRows rows of one weight by as
// many tokens as fit in L2. Vector lanes run along K in the same order at every M, so a token's
// result does not depend on the rest of the batch.
//
// If x and the weights are all bf16, a target with a matrix unit uses that instead, again at every
// M.
#include <algorithm>
#include <cstring>

#include "cpu/isa/bf16_kernel.h"
#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/dense.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileTokens = kHas32Registers ? 6 : 4;
constexpr int64_t kMaxTaskTokens = 96;
static_assert(kMaxTaskTokens % kBf16GroupTokens == 0);

struct Task {
  const float* x;
  int64_t x_stride;
  int64_t row;
  int64_t rows;
  int64_t tokens;
};

// Rows past the weight's last repeat it; their sums are never written out.
template <int kRows, int kTokens, class T>
HWY_INLINE void multiply_tile(const Rows& weight, int64_t row, const float* x, int64_t x_stride,
                              float* out) {
  const T* rows[kRows];
  Vector sums[kTokens][kRows];
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    rows[r] = static_cast<const T*>(weight.data) +
              std::min(row + r, weight.count - 1) * weight.strides[0];
  }
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kRows; ++i) sums[i / kRows][i % kRows] = splat(0);

  const auto add = [&](int64_t k, const auto& load_row) HWY_ATTR __attribute__((always_inline)) {
    Vector weights[kRows];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) weights[r] = load_row(rows[r] + k);
#pragma GCC unroll 6
    for (int t = 0; t < kTokens; ++t) {
      const Vector input = load(x + t * x_stride + k);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[t][r] = hn::MulAdd(input, weights[r], sums[t][r]);
    }
  };
  const int64_t whole = weight.width / kLanes * kLanes;
  const int64_t next_tile = kRows * weight.strides[0];
  for (int64_t k = 0; k < whole; k += kLanes) {
    add(k, [=](const T* from) HWY_ATTR {
      // Short rows end before the hardware's prefetcher has caught on.
      if constexpr (kTokens <= 2) __builtin_prefetch(from + next_tile);
      return load(from);
    });
  }
  if (whole < weight.width) {
    add(whole, [count = weight.width - whole](const T* from) HWY_ATTR {
      T padded[kLanes] = {};
      std::copy_n(from, count, padded);
      return load(padded);
    });
  }
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kRows; ++i) {
    out[i / kRows * kDenseRows + i % kRows] = sum_of(sums[i / kRows][i % kRows]);
  }
}

template <class T>
void multiply_task(const Rows& weight, const Task& task, float* out) {
  for (int64_t token = 0; token < task.tokens; token += kTileTokens) {
    with_constant<kTileTokens>(task.tokens - token, [&](auto tokens) HWY_ATTR {
      constexpr int kRows = kHas32Registers || tokens() <= 2 ? 4 : 3;
      for (int64_t row = 0; row < task.rows; row += kRows) {
        multiply_tile<kRows, tokens(), T>(weight, task.row + row, task.x + token * task.x_stride,
                                          task.x_stride, out + token * kDenseRows + row);
      }
    });
  }
}

// Copies the group of tokens from `first` into the layout of Bf16Block.
void interleave(const Rows& x, int64_t first, int64_t group_tokens, BF16* to) {
  const int64_t padded = round_up(x.width, kBf16StepColumns);
  std::fill_n(to, padded * group_tokens, BF16());
  for (int64_t i = 0; i < std::min(group_tokens, x.count - first); ++i) {
    const BF16* from = static_cast<const BF16*>(x.data) + x.offset(first + i);
    BF16* pair = to + 2 * i;
    int64_t k = 0;
    for (; x.step == 1 && k + 2 <= x.width; k += 2)
      std::memcpy(pair + k * group_tokens, from + k, 4);
    for (; k < x.width; ++k) pair[k / 2 * 2 * group_tokens + k % 2] = from[k * x.step];
  }
}

}  // namespace

void run_dense_linear(const Cpu& cpu, const JoinedDenseParams& joined, float* x, int64_t stride) {
  const Rows& input = joined.parts.front().x;
  const int64_t tokens = input.count;
  const int64_t inputs = tokens * input.width;
  const bool has_matrix_unit = cpu.target.bf16 != nullptr && input.dtype == DType::kBF16 &&
                               std::ranges::all_of(joined.parts, [](const auto& part) {
                                 return part.weight.dtype == DType::kBF16;
                               });
  const int64_t group_tokens = has_matrix_unit ? std::min(tokens, kBf16GroupTokens) : 1;
  const auto group_at = [&](int64_t token) {
    return reinterpret_cast<BF16*>(x) + token * round_up(input.width, kBf16StepColumns);
  };
  parallel_for(threads_for(cpu.threads, inputs), ceil_div(tokens, group_tokens),
               [&](int64_t group, int) HWY_ATTR {
                 const int64_t token = group * group_tokens;
                 if (has_matrix_unit)
                   return interleave(input, token, group_tokens, group_at(token));
                 read_padded(input, input.offset(token), input.width, stride, x + token * stride);
               });

  constexpr int64_t kCachedFloats = 64 << 10;
  const int64_t task_tokens =
      has_matrix_unit ? kMaxTaskTokens
                      : std::min(round_up(kCachedFloats / stride + 1, kTileTokens), kMaxTaskTokens);
  int64_t row_blocks = 0;
  for (const DenseLinearParams& part : joined.parts) {
    row_blocks += ceil_div(part.weight.count, kDenseRows);
  }
  const auto run_task = [&](int64_t index, int) HWY_ATTR {
    const int64_t token = index / row_blocks * task_tokens;
    int64_t row = index % row_blocks * kDenseRows;
    const DenseLinearParams* part = joined.parts.data();
    for (; row >= part->weight.count; ++part) row -= round_up(part->weight.count, kDenseRows);
    const Task task{x + token * stride, stride, row, std::min(kDenseRows, part->weight.count - row),
                    std::min(task_tokens, tokens - token)};
    float sums[kMaxTaskTokens * kDenseRows];
    const Rows& weight = part->weight;
    if (has_matrix_unit) {
      cpu.target.bf16->multiply_dense(
          {static_cast<const BF16*>(weight.data) + row * weight.strides[0], weight.strides[0],
           task.rows, weight.width, group_at(token), group_tokens, task.tokens, sums});
    } else {
      visit_float(weight.dtype, [&]<class T>(T) HWY_ATTR { multiply_task<T>(weight, task, sums); });
    }
    for (int64_t i = 0; i < task.tokens; ++i) {
      write(sums + i * kDenseRows, task.rows, part->out,
            part->out.offset(token + i) + row * part->out.step);
    }
  };
  parallel_for(threads_for(cpu.threads, inputs * row_blocks * kDenseRows),
               row_blocks * ceil_div(tokens, task_tokens), run_task);
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {
namespace {

// A row of x takes an odd number of cache lines, so that rows do not compete for the same cache
// sets.
int64_t x_stride(const Rows& x) { return (ceil_div(x.width, 16) | 1) * 16; }

}  // namespace

size_t dense_linear_scratch(const Rows& x) {
  const int64_t grouped =
      x.count <= kBf16GroupTokens ? x.count : round_up(x.count, kBf16GroupTokens);
  return std::max(x.count * x_stride(x) * sizeof(float),
                  grouped * round_up(x.width, kBf16StepColumns) * sizeof(BF16));
}

void dense_linear(const Cpu& cpu, const JoinedDenseParams& params, std::byte* scratch) {
  TRINE_FOR_TARGET(cpu, run_dense_linear)
  (cpu, params, reinterpret_cast<float*>(scratch), x_stride(params.parts.front().x));
}

}  // namespace trine::cpu
#endif
