// The ternary linear layer, out = x @ (trits * scale).T + bias, over weights in the layout of
// layout.h.
//
// A first pass copies each row of x to scratch, as f32 or quantised to int8. Each task of the
// second pass then computes kBlockRows output features for up to kTaskTokens tokens, accumulating
// in f32.
//
// - Int8 activations go to the target's micro-kernel (cpu/isa/int8_kernel.h), whose integer sums
//   are scaled once for each scale group.
// - For float activations, a 64 x 64 block of weights, called a patch, is unpacked to f32. It stays
//   in L1 while it is multiplied by all of the task's tokens.
#include <algorithm>
#include <cmath>

#include "cpu/isa/int8_kernel.h"
#include "cpu/kernels.h"
#include "cpu/linear/layout.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/packed.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTaskTokens = 258;
constexpr int64_t kPatchColumns = kScaleGroupMultiple;

using Totals = float (*)[kBlockRows];

// One row of x in scratch, after quantisation.
struct QuantisedRow {
  QuantisedRow(const PackedLinearParams& params, std::byte* scratch, int64_t token)
      : values(reinterpret_cast<int8_t*>(scratch + token * prepared_row_bytes(params))),
        running_sums(reinterpret_cast<uint32_t*>(values + params.weight.padded_columns)),
        unit(reinterpret_cast<float*>(running_sums + params.weight.padded_columns / kPatchColumns +
                                      1)) {}

  // The sum of the activations in columns [begin, end). Codes are trit + 1, so this is the
  // zero-point correction to subtract from a micro-kernel's result.
  int32_t sum(int64_t begin, int64_t end) const {
    return static_cast<int32_t>(running_sums[end / kPatchColumns] -
                                running_sums[begin / kPatchColumns]);
  }

  int8_t* values;
  // The prefix sums of `values` at each multiple of kPatchColumns. They may wrap around.
  uint32_t* running_sums;
  float* unit;  // The dequantisation scale.
};

void quantise_row(const PackedLinearParams& params, int64_t token, const QuantisedRow& row) {
  constexpr int64_t kChunk = 1024;
  HWY_ALIGN float chunk[kChunk];
  const auto read_chunk = [&](int64_t first) HWY_ATTR {
    const int64_t padded = std::min(kChunk, params.weight.padded_columns - first);
    read_padded(params.x, params.x.offset(token) + first * params.x.step,
                std::min(kChunk, params.x.width - first), padded, chunk);
    return padded;
  };

  // The absmax is taken on the bits as integers. They order as the magnitudes do, and NaN is the
  // largest, so it is not lost.
  auto largest = hn::BitCast(kI32, splat(kMinMagnitude));
  for (int64_t first = 0; first < params.x.width; first += kChunk) {
    const int64_t count = read_chunk(first);
    for (int64_t i = 0; i < count; i += kLanes) {
      largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(load(chunk + i))));
    }
  }
  const auto peak = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI32, largest)));
  const float factor = kInt8Peak / peak;
  const bool finite = std::isfinite(peak);
  *row.unit = finite ? 1 / factor : std::numeric_limits<float>::quiet_NaN();

  const hn::Rebind<int8_t, hn::ScalableTag<float>> bytes;
  uint32_t* running = row.running_sums;
  *running = 0;
  for (int64_t first = 0; first < params.weight.padded_columns; first += kChunk) {
    const int64_t count = read_chunk(first);
    for (int64_t patch = 0; patch < count; patch += kPatchColumns, ++running) {
      auto sum = hn::Zero(kI32);
      for (int64_t i = patch; i < patch + kPatchColumns; i += kLanes) {
        // Adding 1.5 * 2^23 rounds to nearest, ties to even, and leaves the integer in the low
        // bits.
        const Vector magic = splat(0x1.8p23F);
        const Vector scaled = finite ? hn::Mul(load(chunk + i), splat(factor)) : splat(0);
        const auto value =
            hn::Sub(hn::BitCast(kI32, hn::Add(scaled, magic)), hn::BitCast(kI32, magic));
        hn::StoreU(hn::DemoteTo(bytes, value), bytes, row.values + first + i);
        sum = hn::Add(sum, value);
      }
      running[1] = running[0] + hn::GetLane(hn::SumOfLanes(kI32, sum));
    }
  }
}

// One task's tile of the output: kBlockRows weight rows from `row`, by `tokens` tokens from
// `token`.
struct Block {
  void read_scales(int64_t column, float* to) const {
    for (int64_t panel = 0; panel < kBlockPanels; ++panel) {
      const std::byte* entry =
          weight.entry(row / kPanelRows + panel, column / weight.group_columns);
      for (int64_t n = 0; n < kPanelRows; n += kLanes) {
        store(weight.half_scales ? load(reinterpret_cast<const F16*>(entry) + n)
                                 : load(reinterpret_cast<const float*>(entry) + n),
              to + panel * kPanelRows + n);
      }
    }
  }
  const uint8_t* codes(int64_t column) const {
    return weight.data + row / kPanelRows * weight.panel_bytes() +
           column / kLineColumns * kLineBytes;
  }

  const WeightPanels& weight;
  int64_t row;
  int64_t token;
  int64_t tokens;
  // The buffer for its unpacked codes, or null if the micro-kernel reads them packed.
  uint8_t* spread;
};

void spread_codes(const Block& block, uint8_t* to) {
  const uint8_t* from = block.codes(0);
  const uint8_t* end = from + kBlockPanels * block.weight.panel_bytes();
  for (; from < end; from += kLineBytes, to += 4 * kLineBytes) {
    __builtin_prefetch(from + 16 * kLineBytes);
    for (int64_t byte = 0; byte < kLineBytes; byte += 4 * kLanes) {
      auto words = hn::Load(kI32, reinterpret_cast<const int32_t*>(from + byte));
      for (int field = 0; field < 4; ++field, words = hn::ShiftRight<2>(words)) {
        hn::Store(hn::And(words, hn::Set(kI32, 0x03030303)), kI32,
                  reinterpret_cast<int32_t*>(to + field * kLineBytes + byte));
      }
    }
  }
}

void multiply_int8(const PackedLinearParams& params, std::byte* scratch, const Block& block,
                   const Int8Kernel& kernel, Totals totals) {
  const WeightPanels& weight = params.weight;
  const int64_t columns = round_up(weight.columns, kPatchColumns);
  const bool spread = block.spread != nullptr;
  if (spread) spread_codes(block, block.spread);
  HWY_ALIGN int32_t sums[kInt8Tokens][kBlockRows];
  for (int64_t first = 0; first < block.tokens; first += kInt8Tokens) {
    const auto tokens = static_cast<int>(std::min<int64_t>(kInt8Tokens, block.tokens - first));
    const int8_t* x = QuantisedRow(params, scratch, block.token + first).values;
    for (int64_t begin = 0, end = 0; begin < columns; begin = end) {
      end = std::min({columns, round_up(begin + 1, weight.group_columns),
                      begin + weight.most_exact_columns()});
      kernel.multiply({spread ? block.spread + begin * kPanelRows : block.codes(begin),
                       weight.panel_bytes() * (spread ? 4 : 1), (end - begin) / kLineColumns,
                       (weight.padded_columns - begin) / kLineColumns, x + begin,
                       prepared_row_bytes(params), tokens, sums, spread});
      HWY_ALIGN float scales[kBlockRows];
      block.read_scales(begin, scales);
      for (int i = 0; i < tokens; ++i) {
        const QuantisedRow row(params, scratch, block.token + first + i);
        const auto excess = hn::Set(kI32, row.sum(begin, end));
        for (int64_t n = 0; n < kBlockRows; n += kLanes) {
          const Vector sum = hn::ConvertTo(kF32, hn::Sub(hn::Load(kI32, sums[i] + n), excess));
          const Vector scale = hn::Mul(load(scales + n), splat(*row.unit));
          store(hn::MulAdd(sum, scale, load(totals[first + i] + n)), totals[first + i] + n);
        }
      }
    }
  }
}

// Unpacks and transposes a patch: patch[k][n] is the trit in row n of the block, at `column + k`.
void unpack_patch(const Block& block, int64_t column, Totals patch) {
  const uint8_t* codes = block.codes(column);
  for (int64_t n = 0; n < kBlockRows; n += kLanes) {
    const uint8_t* panel = codes + n / kPanelRows * block.weight.panel_bytes() + n % kPanelRows * 4;
    for (int64_t line = 0; line < kPatchColumns / kLineColumns; ++line) {
      auto words = hn::LoadU(kI32, reinterpret_cast<const int32_t*>(panel + line * kLineBytes));
#pragma GCC unroll 16
      for (int i = 0; i < kLineColumns; ++i, words = hn::ShiftRight<2>(words)) {
        const auto trit = hn::Sub(hn::And(words, hn::Set(kI32, 3)), hn::Set(kI32, 1));
        store(hn::ConvertTo(kF32, trit), patch[line * kLineColumns + (i % 4 * 4 + i / 4)] + n);
      }
    }
  }
}

void multiply_float(const PackedLinearParams& params, std::byte* scratch, const Block& block,
                    Totals totals) {
  const int64_t stride = prepared_row_bytes(params) / int64_t{sizeof(float)};
  const float* x = reinterpret_cast<const float*>(scratch) + block.token * stride;
  HWY_ALIGN float patch[kPatchColumns][kBlockRows];
  for (int64_t column = 0; column < params.weight.columns; column += kPatchColumns) {
    unpack_patch(block, column, patch);
    HWY_ALIGN float scales[kBlockRows];
    block.read_scales(column, scales);
    const int64_t depth = std::min(kPatchColumns, params.weight.columns - column);
    for (int64_t first = 0; first < block.tokens; first += kMatmulRows) {
      multiply({x + first * stride + column, stride}, {&patch[0][0], kBlockRows},
               std::min<int64_t>(kMatmulRows, block.tokens - first), depth, kBlockRows,
               [&scales, to = totals + first](int i, int64_t n, Vector sum) HWY_ATTR {
                 store(hn::MulAdd(sum, load(scales + n), load(to[i] + n)), to[i] + n);
               });
    }
  }
}

void run_block(const PackedLinearParams& params, std::byte* scratch, const Block& block,
               const Int8Kernel& kernel) {
  HWY_ALIGN float totals[kTaskTokens][kBlockRows];
  std::fill_n(&totals[0][0], block.tokens * kBlockRows, 0.0F);
  if (params.int8) {
    multiply_int8(params, scratch, block, kernel, totals);
  } else {
    multiply_float(params, scratch, block, totals);
  }

  const int64_t rows = std::min<int64_t>(kBlockRows, params.weight.rows - block.row);
  HWY_ALIGN float bias[kBlockRows] = {};
  if (params.bias.data != nullptr) read(params.bias, block.row * params.bias.step, rows, bias);
  for (int64_t i = 0; i < block.tokens; ++i) {
    for (int64_t n = 0; n < kBlockRows; n += kLanes) {
      store(hn::Add(load(totals[i] + n), load(bias + n)), totals[i] + n);
    }
    write(totals[i], rows, params.out,
          params.out.offset(block.token + i) + block.row * params.out.step);
  }
}

// A schedule for memory-bound tasks, as in decode, where every jump to other weight rows restarts
// the prefetch streams. As in guided scheduling, each thread first takes one long run of
// consecutive tasks, and shorter runs then balance the load.
void stream_tasks(int threads, int64_t tasks, TaskRef body) {
  constexpr int64_t kRounds = 3;
  constexpr int64_t kSixteenthsBefore[kRounds + 1] = {0, 12, 15, 16};
  parallel_for(threads, kRounds * threads, [&](int64_t stretch, int thread) HWY_ATTR {
    const int64_t first = tasks * kSixteenthsBefore[stretch / threads] / 16;
    const int64_t count = tasks * kSixteenthsBefore[stretch / threads + 1] / 16 - first;
    const int64_t part = stretch % threads;
    for (int64_t i = count * part / threads; i < count * (part + 1) / threads; ++i) {
      body(first + i, thread);
    }
  });
}

}  // namespace

void run_packed_linear(const Cpu& cpu, const PackedLinearParams& params, std::byte* scratch) {
  const int64_t tokens = params.x.count;
  const int64_t inputs = tokens * params.x.width;
  parallel_for(threads_for(cpu.threads, inputs), tokens, [&](int64_t token, int) HWY_ATTR {
    if (params.int8) return quantise_row(params, token, QuantisedRow(params, scratch, token));
    read(params.x, params.x.offset(token), params.x.width,
         reinterpret_cast<float*>(scratch + token * prepared_row_bytes(params)));
  });

  const int64_t row_blocks = params.weight.padded_rows / kBlockRows;
  const int64_t task_tokens =
      round_up(ceil_div(tokens, ceil_div(tokens, kTaskTokens)), kInt8Tokens);
  const int64_t tasks = row_blocks * ceil_div(tokens, task_tokens);
  const int threads = threads_for(cpu.threads, inputs * row_blocks * 8);
  const int64_t room = cpu.target.int8->wants_spread ? spread_bytes(params) : 0;
  auto* rooms = reinterpret_cast<uint8_t*>(scratch) + tokens * prepared_row_bytes(params);
  const auto run_task = [&](int64_t task, int thread) HWY_ATTR {
    const int64_t token = task / row_blocks * task_tokens;
    const Block block{params.weight, task % row_blocks * kBlockRows, token,
                      std::min(task_tokens, tokens - token),
                      room > 0 ? rooms + thread * room : nullptr};
    run_block(params, scratch, block, *cpu.target.int8);
  };
  if (params.int8 && tokens <= kInt8Tokens) {
    stream_tasks(threads, tasks, run_task);
  } else {
    parallel_for(threads, tasks, run_task);
  }
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

size_t packed_linear_scratch(const Cpu& cpu, const PackedLinearParams& params) {
  return params.x.count * prepared_row_bytes(params) + cpu.threads * spread_bytes(params);
}

void packed_linear(const Cpu& cpu, const PackedLinearParams& params, std::byte* scratch) {
  TRINE_FOR_TARGET(cpu, run_packed_linear)(cpu, params, scratch);
}

}  // namespace trine::cpu
#endif
