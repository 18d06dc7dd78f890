// The decoder's row-wise ops: embedding lookup, RMSNorm, gates, RoPE and elementwise arithmetic.
// Each row is one task, and is converted to f32 in chunks that live on the stack.
#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/decoder/rowwise.cc"
#include <hwy/foreach_target.h>

#include "cpu/decoder/rowwise-inl.h"
#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kChunk = 512;

// Up to kChunk elements of one row, with zeros to the end of the last vector.
struct Chunk {
  template <class View>
  Chunk(const View& view, int64_t offset, int64_t first, int64_t width)
      : count(std::min(kChunk, width - first)) {
    read_padded(view, offset + first * view.step, count, round_up(count, kLanes), values);
  }

  Vector at(int64_t i) const { return load(values + i); }

  HWY_ALIGN float values[kChunk];
  int64_t count;
};

// Row `row` of out = combine(a, b), where the rows of a and b start at the given offsets.
template <class A, class B, class Combine>
void combine_row(const A& a, int64_t a_offset, const B& b, int64_t b_offset, const Rows& out,
                 int64_t row, const Combine& combine) {
  for (int64_t first = 0; first < out.width; first += kChunk) {
    Chunk left(a, a_offset, first, out.width);
    const Chunk right(b, b_offset, first, out.width);
    for (int64_t i = 0; i < left.count; i += kLanes) {
      store(combine(left.at(i), right.at(i)), left.values + i);
    }
    write(left.values, left.count, out, out.offset(row) + first * out.step);
  }
}

// Turns the pairs of channels i and i + pairs of a head. The angles fill whole vectors.
void rotate_halves(const Heads& x, int64_t offset, int64_t pairs, const float* cosines,
                   const float* sines) {
  Chunk low(x, offset, 0, pairs);
  Chunk high(x, offset, pairs, 2 * pairs);
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const Vector a = low.at(i);
    const Vector b = high.at(i);
    store(hn::NegMulAdd(b, load(sines + i), hn::Mul(a, load(cosines + i))), low.values + i);
    store(hn::MulAdd(a, load(sines + i), hn::Mul(b, load(cosines + i))), high.values + i);
  }
  write(low.values, pairs, x, offset);
  write(high.values, pairs, x, offset + pairs * x.step);
}

// The same for the channels 2i and 2i + 1.
void rotate_neighbours(const Heads& x, int64_t offset, int64_t pairs, const float* cosines,
                       const float* sines) {
  float values[2 * kMostRotatedPairs];
  read_padded(x, offset, 2 * pairs, 2 * round_up(pairs, kLanes), values);
  for (int64_t i = 0; i < pairs; i += kLanes) {
    Vector a;
    Vector b;
    hn::LoadInterleaved2(kF32, values + 2 * i, a, b);
    hn::StoreInterleaved2(hn::NegMulAdd(b, load(sines + i), hn::Mul(a, load(cosines + i))),
                          hn::MulAdd(a, load(sines + i), hn::Mul(b, load(cosines + i))), kF32,
                          values + 2 * i);
  }
  write(values, 2 * pairs, x, offset);
}

}  // namespace

void embedding_row(const EmbeddingParams& params, int64_t row) {
  for (int64_t first = 0; first < params.out.width; first += kChunk) {
    const Chunk chunk(params.table, params.table.offset(params.ids.at(row)), first,
                      params.out.width);
    write(chunk.values, chunk.count, params.out, params.out.offset(row) + first * params.out.step);
  }
}

void rms_norm_row(const RmsNormParams& params, int64_t row) {
  const bool adds = params.residual.data != nullptr;
  if (adds) {
    combine_row(params.x, params.x.offset(row), params.residual, params.residual.offset(row),
                params.sum, row, [](Vector a, Vector b) HWY_ATTR { return hn::Add(a, b); });
  }
  const Rows& x = adds ? params.sum : params.x;
  float squares = 0;
  for (int64_t first = 0; first < x.width; first += kChunk) {
    const Chunk chunk(x, x.offset(row), first, x.width);
    Vector sum = splat(0);
    for (int64_t i = 0; i < chunk.count; i += kLanes)
      sum = hn::MulAdd(chunk.at(i), chunk.at(i), sum);
    squares += sum_of(sum);
  }
  const float factor = 1 / std::sqrt(squares / static_cast<float>(x.width) + params.epsilon);
  combine_row(x, x.offset(row), params.weight, 0, params.out, row,
              [factor](Vector value, Vector weight)
                  HWY_ATTR { return hn::Mul(hn::Mul(value, splat(factor)), weight); });
}

void combined_row(const CombineParams& params, int64_t row) {
  const auto apply = [&](const auto& combine) HWY_ATTR {
    combine_row(params.left, params.left.offset(row), params.right, params.right.offset(row),
                params.out, row, combine);
  };
  switch (params.kind) {
    case Combine::kAdd: return apply([](Vector a, Vector b) HWY_ATTR { return hn::Add(a, b); });
    case Combine::kMultiply:
      return apply([](Vector a, Vector b) HWY_ATTR { return hn::Mul(a, b); });
  }
}

void gated_row(const GatedParams& params, int64_t row) {
  const auto apply = [&](const auto& activation) HWY_ATTR {
    combine_row(params.gate, params.gate.offset(row), params.up, params.up.offset(row), params.out,
                row,
                [&](Vector gate, Vector up) HWY_ATTR { return hn::Mul(activation(gate), up); });
  };
  switch (params.kind) {
    case Gate::kSilu: return apply([](Vector gate) HWY_ATTR { return silu(gate); });
    case Gate::kRelu2:
      return apply([](Vector gate) HWY_ATTR {
        const Vector positive = hn::IfThenZeroElse(hn::Lt(gate, splat(0)), gate);
        return hn::Mul(positive, positive);
      });
  }
}

void rope_row(const RopeParams& params, int64_t token) {
  const int64_t half = params.angles.width / 2;
  const int64_t angles = params.angles.offset(token);
  const Chunk cosines(params.angles, angles, 0, half);
  const Chunk sines(params.angles, angles, half, 2 * half);
  for (int64_t head = 0; head < params.heads + params.cache.kv_heads; ++head) {
    const bool is_key = head >= params.heads;
    const Heads& x = is_key ? params.cache.k : params.q;
    const int64_t offset = x.offset(0, token, is_key ? head - params.heads : head);
    if (const NormParams& norm = is_key ? params.k_norm : params.q_norm;
        norm.weight.data != nullptr) {
      const Rows row{.data = static_cast<std::byte*>(x.data) + offset * size_of(x.dtype),
                     .dtype = x.dtype,
                     .count = 1,
                     .width = 2 * half,
                     .step = x.step};
      rms_norm_row({row, row, norm.weight, norm.epsilon}, 0);
    }
    rotate_halves(x, offset, half, cosines.values, sines.values);
  }
}

void rotate_row(const RotateParams& params, int64_t index) {
  static_assert(kMostRotatedPairs <= kChunk);
  const int64_t outer = index / params.tokens;
  const int64_t token = index % params.tokens;
  const auto position = static_cast<float>(params.positions.at(outer, token));
  Chunk cosines(params.frequencies, 0, 0, params.pairs);
  Chunk sines = cosines;
  for (int64_t pair = 0; pair < params.pairs; ++pair) {
    const float angle = position * cosines.values[pair];
    cosines.values[pair] = std::cos(angle);
    sines.values[pair] = std::sin(angle);
  }
  const auto turn = params.interleaved ? rotate_neighbours : rotate_halves;
  for (const auto& [x, heads] : {std::pair(params.q, params.heads), {params.k, params.kv_heads}}) {
    for (int64_t head = 0; head < heads; ++head) {
      turn(x, x.offset(outer, token, head), params.pairs, cosines.values, sines.values);
    }
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {
namespace {

template <class Params>
void for_rows(const Cpu& cpu, void (*kernel)(const Params&, int64_t), const Params& params,
              int64_t rows, int64_t row_cost) {
  parallel_for(threads_for(cpu.threads, rows * row_cost), rows,
               [&](int64_t row, int) { kernel(params, row); });
}

// This uses the C library's sine and cosine, because Highway's lose accuracy at the large angles of
// long contexts.
void rope_angles_row(const RopeAnglesParams& params, int64_t token) {
  const int64_t half = params.out.width / 2;
  const auto position = static_cast<float>(params.positions.at(token));
  const auto* frequencies = static_cast<const float*>(params.frequencies.data);
  float* out = static_cast<float*>(params.out.data) + params.out.offset(token);
  for (int64_t i = 0; i < half; ++i) {
    const float angle = position * frequencies[i * params.frequencies.step];
    out[i * params.out.step] = std::cos(angle) * params.magnitude;
    out[(half + i) * params.out.step] = std::sin(angle) * params.magnitude;
  }
}

}  // namespace

void embedding(const Cpu& cpu, const EmbeddingParams& params) {
  for_rows(cpu, TRINE_FOR_TARGET(cpu, embedding_row), params, params.out.count, params.out.width);
}

void rms_norm(const Cpu& cpu, const RmsNormParams& params) {
  for_rows(cpu, TRINE_FOR_TARGET(cpu, rms_norm_row), params, params.out.count, params.out.width);
}

void combine(const Cpu& cpu, const CombineParams& params) {
  for_rows(cpu, TRINE_FOR_TARGET(cpu, combined_row), params, params.out.count, params.out.width);
}

void gated_activation(const Cpu& cpu, const GatedParams& params) {
  for_rows(cpu, TRINE_FOR_TARGET(cpu, gated_row), params, params.out.count, 4 * params.out.width);
}

void rope_angles(const Cpu& cpu, const RopeAnglesParams& params) {
  for_rows(cpu, rope_angles_row, params, params.out.count, 32 * params.out.width);
}

void rope(const Cpu& cpu, const RopeParams& params) {
  for_rows(cpu, TRINE_FOR_TARGET(cpu, rope_row), params, params.angles.count,
           4 * params.heads * params.angles.width);
}

void rotate(const Cpu& cpu, const RotateParams& params) {
  for_rows(cpu, TRINE_FOR_TARGET(cpu, rotate_row), params, params.batch * params.tokens,
           8 * (params.heads + 8) * params.pairs);
}

}  // namespace trine::cpu
#endif
