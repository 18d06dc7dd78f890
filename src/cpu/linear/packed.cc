// The linear layer for ternary and integer weights, out = x @ (codes * scale + offset).T + bias,
// over the layout of layout.h.
//
// A first pass copies each row of x to scratch, as f32 or quantised to int8. Each task of the
// second pass then computes kBlockRows output features for up to kTaskTokens tokens, accumulating
// in f32. Codes are multiplied as they are. A scale then multiplies their sum, and an offset the
// sum of x.
//
// - Int8 activations go to the target's micro-kernel (cpu/isa/int8_kernel.h), whose integer sums
//   are scaled once for each scale group.
// - Float activations are scaled once for each span. For a few tokens, codes are unpacked in
//   registers on their way to the multiply-add. For more, a span of the block is unpacked to a
//   patch of f32, which stays in L1 while it is multiplied by all of the task's tokens. Both add in
//   the same order, so a token's result does not depend on the rest of the batch.
#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/isa/int8_kernel.h"
#include "cpu/kernels.h"
#include "cpu/linear/layout.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/packed.cc"
#include <hwy/foreach_target.h>

#include "cpu/linear/fields-inl.h"
#include "cpu/simd/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTaskTokens = 258;
// The most tokens for which codes are unpacked in registers.
constexpr int kFewTokens = kHas32Registers ? 4 : 2;

using Totals = float (*)[kBlockRows];

// The rows of x in scratch. Each has its values, and then words that depend on their type.
struct PreparedRows {
  PreparedRows(const PackedLinearParams& params, std::byte* scratch)
      : data(scratch),
        stride(prepared_row_bytes(params)),
        columns(params.weight.padded_columns),
        span(span_columns(params.weight)),
        span_shift(std::countr_zero(static_cast<uint64_t>(span))) {}

  // In the order of their fields in a word, which fields-inl.h defines.
  float* floats(int64_t token) const { return reinterpret_cast<float*>(data + token * stride); }
  // The sum of the span that starts at `column`. Only weights with offsets have it.
  float& span_sum(int64_t token, int64_t column) const {
    return floats(token)[columns + (column >> span_shift)];
  }

  int8_t* bytes(int64_t token) const { return reinterpret_cast<int8_t*>(data + token * stride); }
  // The dequantisation scale.
  float& unit(int64_t token) const { return *reinterpret_cast<float*>(bytes(token) + columns); }
  // The sum of the bytes before `column`, which is a multiple of the span. It may wrap around.
  uint32_t& prefix_sum(int64_t token, int64_t column) const {
    return reinterpret_cast<uint32_t*>(bytes(token) + columns)[1 + (column >> span_shift)];
  }

  std::byte* data;
  int64_t stride;
  int64_t columns;
  int64_t span;
  int span_shift;
};

template <int kBits>
void copy_row(const PackedLinearParams& params, const PreparedRows& x, int64_t token) {
  float* values = x.floats(token);
  read_padded(params.x, params.x.offset(token), params.x.width, x.columns, values);
  sort_by_field<kBits>(values, x.columns);
  if (!params.weight.has_offsets) return;
  for (int64_t first = 0; first < x.columns; first += x.span) {
    Vector sum = splat(0);
    for (int64_t i = 0; i < x.span; i += kLanes) sum = hn::Add(sum, load(values + first + i));
    x.span_sum(token, first) = sum_of(sum);
  }
}

void quantise_row(const PackedLinearParams& params, const PreparedRows& x, int64_t token) {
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
  x.unit(token) = finite ? 1 / factor : std::numeric_limits<float>::quiet_NaN();

  const hn::Rebind<int8_t, hn::ScalableTag<float>> bytes;
  int8_t* values = x.bytes(token);
  const int64_t span = x.span;
  uint32_t* running = &x.prefix_sum(token, 0);
  *running = 0;
  for (int64_t first = 0; first < params.weight.padded_columns; first += kChunk) {
    const int64_t count = read_chunk(first);
    for (int64_t start = 0; start < count; start += span, ++running) {
      auto sum = hn::Zero(kI32);
      for (int64_t i = start; i < start + span; i += kLanes) {
        // Adding 1.5 * 2^23 rounds to nearest, ties to even, and leaves the integer in the low
        // bits.
        const Vector magic = splat(0x1.8p23F);
        const Vector scaled = finite ? hn::Mul(load(chunk + i), splat(factor)) : splat(0);
        const auto value =
            hn::Sub(hn::BitCast(kI32, hn::Add(scaled, magic)), hn::BitCast(kI32, magic));
        hn::StoreU(hn::DemoteTo(bytes, value), bytes, values + first + i);
        sum = hn::Add(sum, value);
      }
      running[1] = running[0] + hn::GetLane(hn::SumOfLanes(kI32, sum));
    }
  }
}

// One task's tile of the output: kBlockRows weight rows from `row`, by `tokens` tokens from
// `token`.
struct Block {
  const uint8_t* codes() const { return weight.data + row / kPanelRows * weight.panel_bytes(); }

  const WeightPanels& weight;
  int64_t row;
  int64_t token;
  int64_t tokens;
  // The buffer for its unpacked codes, or null if the micro-kernel reads them packed.
  uint8_t* spread;
};

// The scales and offsets of a block's rows as f32, for one group after another.
class Group {
 public:
  explicit Group(const Block& block)
      : entry_(block.weight.entry(block.row / kPanelRows, 0)),
        entry_bytes_(block.weight.entry_bytes()),
        panel_bytes_(block.weight.groups * entry_bytes_),
        ahead_(entry_ + kBlockPanels * panel_bytes_),
        columns_(block.weight.group_columns),
        half_(block.weight.half_scales),
        has_offsets_(block.weight.has_offsets) {}

  // Moves on to the next group if `column` is the end of this one.
  HWY_INLINE void reach(int64_t column) {
    if (column < end_) return;
    half_ ? read_entries<F16>() : read_entries<float>();
    end_ += columns_;
    entry_ += entry_bytes_;
    // The entries of the next block follow this one's, and arrive at the same pace.
    for (int64_t i = 0; i < kBlockPanels * entry_bytes_; i += kLineBytes, ahead_ += kLineBytes) {
      __builtin_prefetch(ahead_, 0, 2);
    }
  }
  int64_t end() const { return end_; }

  // totals += products * scale, for the vector of rows from `n`.
  HWY_INLINE void add_scaled(Vector products, int64_t n, float* totals) const {
    store(hn::MulAdd(products, load(scales_ + n), load(totals + n)), totals + n);
  }
  HWY_INLINE Vector scales(int64_t n) const { return load(scales_ + n); }
  bool has_offsets() const { return has_offsets_; }
  HWY_INLINE void add_offsets(float sum_of_x, float* totals) const {
    for (int64_t n = 0; n < kBlockRows; n += kLanes) {
      store(hn::MulAdd(splat(sum_of_x), load(offsets_ + n), load(totals + n)), totals + n);
    }
  }

 private:
  template <class T>
  HWY_INLINE void read_entries() {
    const auto read_half = [&](int first, float* to) HWY_ATTR __attribute__((always_inline)) {
      const std::byte* entry = entry_;
      for (int panel = 0; panel < kBlockPanels; ++panel, entry += panel_bytes_, to += kPanelRows) {
        for (int64_t n = 0; n < kPanelRows; n += kLanes) {
          store(load(reinterpret_cast<const T*>(entry) + first + n), to + n);
        }
      }
    };
    read_half(0, scales_);
    if (has_offsets_) read_half(kPanelRows, offsets_);
  }

  HWY_ALIGN float scales_[kBlockRows];
  HWY_ALIGN float offsets_[kBlockRows];
  const std::byte* entry_;
  int64_t entry_bytes_;
  int64_t panel_bytes_;  // From the entries of one panel to the next.
  const std::byte* ahead_;
  int64_t columns_;
  int64_t end_ = 0;
  bool half_;
  bool has_offsets_;
};

// The result has the layout of 8-bit codes, but keeps its zero point.
template <int kBits>
void spread_codes(const Block& block) {
  constexpr int64_t kFields = 8 / kBits;
  const auto mask = hn::Set(kU32, 0x01010101U * ((1U << kBits) - 1));
  const uint8_t* from = block.codes();
  const uint8_t* end = from + kBlockPanels * block.weight.panel_bytes();
  for (uint8_t* to = block.spread; from < end; from += kLineBytes, to += kFields * kLineBytes) {
    __builtin_prefetch(from + 16 * kLineBytes);
    for (int64_t byte = 0; byte < kLineBytes; byte += 4 * kLanes) {
      Words words = load_words(from + byte);
      for (int64_t field = 0; field < kFields; ++field, words = hn::ShiftRight<kBits>(words)) {
        hn::Store(hn::And(words, mask), kU32,
                  reinterpret_cast<uint32_t*>(to + field * kLineBytes + byte));
      }
    }
  }
}

void multiply_int8(const PreparedRows& x, const Block& block, const Int8Kernel& kernel,
                   Totals totals) {
  const WeightPanels& weight = block.weight;
  const int64_t columns = round_up(weight.columns, x.span);
  const bool spread = block.spread != nullptr;
  if (spread) weight.bits == 2 ? spread_codes<2>(block) : spread_codes<4>(block);
  const uint8_t* codes = spread ? block.spread : block.codes();
  const int bits = spread ? 8 : weight.bits;
  const int64_t panel_bytes = bytes_of_columns(bits, weight.padded_columns);
  const int excess = zero_point(weight.bits) - (bits == 8 ? kernel.byte_bias : 0);
  HWY_ALIGN int32_t sums[kInt8Tokens][kBlockRows];
  for (int64_t first = 0; first < block.tokens; first += kInt8Tokens) {
    const auto tokens = static_cast<int>(std::min<int64_t>(kInt8Tokens, block.tokens - first));
    Group group(block);
    for (int64_t begin = 0, end = 0; begin < columns; begin = end) {
      group.reach(begin);
      end = std::min({columns, group.end(), begin + weight.most_exact_columns()});
      const int64_t done = bytes_of_columns(bits, begin);
      // No other block follows a spread one, so its prefetch never moves on.
      kernel.multiply({codes + done, bits, panel_bytes, (end - begin) / kStepColumns,
                       spread ? INT64_MAX : panel_bytes - done,
                       x.bytes(block.token + first) + begin, x.stride, tokens, sums});
      for (int i = 0; i < tokens; ++i) {
        const int64_t token = block.token + first + i;
        const auto sum_of_x =
            static_cast<int32_t>(x.prefix_sum(token, end) - x.prefix_sum(token, begin));
        const auto correction = hn::Set(kI32, excess * sum_of_x);
        const float unit = x.unit(token);
        float* to = totals[first + i];
        for (int64_t n = 0; n < kBlockRows; n += kLanes) {
          const Vector sum = hn::ConvertTo(kF32, hn::Sub(hn::Load(kI32, sums[i] + n), correction));
          store(hn::MulAdd(sum, hn::Mul(group.scales(n), splat(unit)), load(to + n)), to + n);
        }
        if (group.has_offsets()) group.add_offsets(static_cast<float>(sum_of_x) * unit, to);
      }
    }
  }
}

// The distance from a block's first word to that of its row `n`, in the same line.
HWY_INLINE int64_t word_offset(int64_t n, int64_t panel_bytes) {
  return n / kPanelRows * panel_bytes + n % kPanelRows * 4;
}

// Unpacks and transposes one span: patch[k][n] is the code in field k of the block's row n.
template <int kBits>
void unpack_patch(const uint8_t* codes, int64_t panel_bytes, int64_t ahead, int64_t span,
                  Totals patch) {
  constexpr int kFields = line_columns(kBits);
  for (int64_t k = 0; k < span; k += kFields, codes += kLineBytes) {
    for (int64_t n = 0; n < kBlockRows; n += kLanes) {
      const uint8_t* from = codes + word_offset(n, panel_bytes);
      if (n % kPanelRows == 0) __builtin_prefetch(from + ahead);
      const Words words = load_words(from);
#pragma GCC unroll 16
      for (int field = 0; field < kFields; ++field) {
        store(code_in<kBits>(words, field), patch[k + field] + n);
      }
    }
  }
}

// Adds the scaled products of one span and a few tokens to their totals.
template <int kBits, int kTokens>
HWY_INLINE void multiply_in_registers(const uint8_t* codes, int64_t panel_bytes, int64_t ahead,
                                      Matrix x, int64_t span, const Group& group, Totals totals) {
  constexpr int kVectors = std::min<int>(kBlockRows / kLanes, kTokens == 1 ? 8 : 4);
  constexpr int kFields = line_columns(kBits);
  constexpr int kRun = kFieldsPerShift<kBits>;
  for (int64_t n = 0; n < kBlockRows; n += kVectors * kLanes) {
    Vector sums[kTokens][kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kTokens * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);
    const uint8_t* line = codes + word_offset(n, panel_bytes);
    for (int64_t k = 0; k < span; k += kFields, line += kLineBytes) {
#pragma GCC unroll 4
      for (int first = 0; first < kFields; first += kRun) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const uint8_t* from = line + word_offset(v * kLanes, panel_bytes);
          if (first == 0 && v * kLanes % kPanelRows == 0) __builtin_prefetch(from + ahead);
          const Words words = load_words(from);
#pragma GCC unroll 4
          for (int field = first; field < first + kRun; ++field) {
            const Vector code = code_in<kBits>(words, field);
#pragma GCC unroll 4
            for (int t = 0; t < kTokens; ++t) {
              sums[t][v] = hn::MulAdd(splat(x.data[t * x.stride + k + field]), code, sums[t][v]);
            }
          }
        }
        // This makes the next run reload the words, because no registers are free to hold them.
        asm("" : "+r"(line));
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kTokens * kVectors; ++i) {
      group.add_scaled(sums[i / kVectors][i % kVectors], n + i % kVectors * kLanes,
                       totals[i / kVectors]);
    }
  }
}

void multiply_patch(Totals patch, Matrix x, int64_t tokens, int64_t span, const Group& group,
                    Totals totals) {
  for (int64_t first = 0; first < tokens; first += kMatmulRows) {
    multiply({x.data + first * x.stride, x.stride}, {&patch[0][0], kBlockRows},
             std::min<int64_t>(kMatmulRows, tokens - first), span, kBlockRows,
             [&group, to = totals + first](int i, int64_t n, Vector sum)
                 HWY_ATTR { group.add_scaled(sum, n, to[i]); });
  }
}

template <int kBits>
void multiply_float(const PreparedRows& x, const Block& block, Totals totals) {
  const int64_t panel_bytes = block.weight.panel_bytes();
  const uint8_t* first_line = block.codes();
  Group group(block);
  HWY_ALIGN float patch[kLongestSpan][kBlockRows];
  for (int64_t column = 0; column < block.weight.columns; column += x.span) {
    group.reach(column);
    const int64_t done = bytes_of_columns(kBits, column);
    const uint8_t* codes = first_line + done;
    const int64_t ahead = prefetch_distance(panel_bytes - done, panel_bytes);
    const Matrix inputs{x.floats(block.token) + column, x.stride / int64_t{sizeof(float)}};
    if (block.tokens <= kFewTokens) {
      with_constant<kFewTokens>(block.tokens, [&](auto tokens) HWY_ATTR {
        multiply_in_registers<kBits, tokens()>(codes, panel_bytes, ahead, inputs, x.span, group,
                                               totals);
      });
    } else {
      unpack_patch<kBits>(codes, panel_bytes, ahead, x.span, patch);
      multiply_patch(patch, inputs, block.tokens, x.span, group, totals);
    }
    for (int64_t i = 0; group.has_offsets() && i < block.tokens; ++i) {
      group.add_offsets(x.span_sum(block.token + i, column), totals[i]);
    }
  }
}

void run_block(const PackedLinearParams& params, const PreparedRows& x, const Block& block,
               const Int8Kernel& kernel) {
  HWY_ALIGN float totals[kTaskTokens][kBlockRows];
  std::fill_n(&totals[0][0], block.tokens * kBlockRows, 0.0F);
  if (params.int8) {
    multiply_int8(x, block, kernel, totals);
  } else {
    visit_bits(params.weight.bits,
               [&](auto bits) HWY_ATTR { multiply_float<bits()>(x, block, totals); });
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
  const PreparedRows x(params, scratch);
  parallel_for(threads_for(cpu.threads, inputs), tokens, [&](int64_t token, int) HWY_ATTR {
    if (params.int8) return quantise_row(params, x, token);
    visit_bits(params.weight.bits, [&](auto bits) HWY_ATTR { copy_row<bits()>(params, x, token); });
  });

  const int64_t row_blocks = params.weight.padded_rows / kBlockRows;
  const int64_t task_tokens =
      round_up(ceil_div(tokens, ceil_div(tokens, kTaskTokens)), kInt8Tokens);
  const int64_t tasks = row_blocks * ceil_div(tokens, task_tokens);
  const int threads = threads_for(cpu.threads, inputs * row_blocks * 8);
  const int64_t room = cpu.target.int8->wants_spread ? spread_bytes(params) : 0;
  auto* rooms = reinterpret_cast<uint8_t*>(scratch) + tokens * x.stride;
  const auto run_task = [&](int64_t task, int thread) HWY_ATTR {
    const int64_t token = task / row_blocks * task_tokens;
    const Block block{params.weight, task % row_blocks * kBlockRows, token,
                      std::min(task_tokens, tokens - token),
                      room > 0 ? rooms + thread * room : nullptr};
    run_block(params, x, block, *cpu.target.int8);
  };
  if (tokens <= (params.int8 ? kInt8Tokens : kFewTokens)) {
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
