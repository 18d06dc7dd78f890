// The linear layer for ternary and integer weights, out = x @ (codes * scale + offset).T + bias,
// over the layout of layout.h.
//
// A first pass copies each row of x to scratch, as f32 or quantised to int8 (prepare-inl.h). Each
// task of the second pass then computes kBlockRows output features for up to kTaskTokens tokens,
// accumulating in f32. Codes are multiplied as they are. A scale then multiplies their sum, and an
// offset the sum of x.
//
// - Int8 activations go to the target's micro-kernel (cpu/isa/int8_kernel.h), whose integer sums
//   are scaled once for each scale group. Such a layer can also apply a gate and a norm in its
//   first pass, and add to a residual in its second.
// - Float activations are scaled once for each span. For a few tokens, codes are unpacked in
//   registers on their way to the multiply-add. For more, 64 x 64 of them, called a patch, are
//   unpacked to f32. The patch stays in L1 while it is multiplied by all of the task's tokens. Both
//   add in the same order, so a token's result does not depend on the rest of the batch.
#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/isa/int8_kernel.h"
#include "cpu/kernels.h"
#include "cpu/linear/layout.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/packed.cc"
#include <hwy/foreach_target.h>

#include "cpu/linear/fields-inl.h"
#include "cpu/linear/prepare-inl.h"
#include "cpu/simd/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTaskTokens = 258;
constexpr int64_t kLeastTaskTokens = 96;
constexpr int64_t kCachedInputBytes = 640 << 10;
constexpr int64_t kPatchColumns = kLongestSpan;
// The most tokens for which codes are unpacked in registers.
constexpr int kFewTokens = kHas32Registers ? 4 : 2;

using Totals = float (*)[kBlockRows];

// One task's tile of the output: kBlockRows weight rows from `row`, by `tokens` tokens from
// `token`.
struct Block {
  const uint8_t* codes() const { return first_word(weight, row); }

  const WeightPanels& weight;
  int64_t row;
  int64_t token;
  int64_t tokens;
  // The buffer for its unpacked codes, or null if the micro-kernel reads them packed.
  uint8_t* spread;
};

// The scales and offsets of a block's rows in one group.
struct Group {
  // Adds the group's part to the totals of the vector of rows from `n`.
  HWY_INLINE void add(Vector products, Vector scale, bool has_offsets, const float& sum_of_x,
                      int64_t n, float* totals) const {
    Vector total = hn::MulAdd(products, scale, load(totals + n));
    if (has_offsets) total = hn::MulAdd(splat(sum_of_x), load(offsets + n), total);
    store(total, totals + n);
  }

  HWY_ALIGN float scales[kBlockRows];
  HWY_ALIGN float offsets[kBlockRows];
};

// Reads a block's groups, one after another.
class GroupReader {
 public:
  explicit GroupReader(const Block& block)
      : weight_(block.weight),
        entry_(weight_.entry(block.row / kPanelRows, 0)),
        entry_bytes_(weight_.entry_bytes()),
        panel_bytes_(weight_.groups * entry_bytes_),
        ahead_(entry_ + kBlockPanels * panel_bytes_) {}

  // Reads the next group if it starts at `column`.
  HWY_INLINE void reach(int64_t column, Group& group) {
    if (column < end_) return;
    weight_.half_scales ? read<F16>(group) : read<float>(group);
    end_ += weight_.group_columns;
    entry_ += entry_bytes_;
    // The entries of the next block follow this one's, and are fetched at the same pace.
    for (int64_t i = 0; i < kBlockPanels * entry_bytes_; i += kLineBytes, ahead_ += kLineBytes) {
      __builtin_prefetch(ahead_, 0, 2);
    }
  }
  int64_t end() const { return end_; }

 private:
  template <class T>
  HWY_INLINE void read(Group& group) const {
    const auto convert_rows = [&](int first, float* to) HWY_ATTR __attribute__((always_inline)) {
      const std::byte* entry = entry_;
      for (int panel = 0; panel < kBlockPanels; ++panel, entry += panel_bytes_, to += kPanelRows) {
        for (int64_t n = 0; n < kPanelRows; n += kLanes) {
          store(load(reinterpret_cast<const T*>(entry) + first + n), to + n);
        }
      }
    };
    convert_rows(0, group.scales);
    if (weight_.has_offsets) convert_rows(kPanelRows, group.offsets);
  }

  const WeightPanels& weight_;
  const std::byte* entry_;
  int64_t entry_bytes_;
  int64_t panel_bytes_;  // From the entries of one panel to the next.
  const std::byte* ahead_;
  int64_t end_ = 0;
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

// Adds the bias and the residual to the totals of a block's tokens, and writes them out.
void finish(const PackedLinearParams& params, const Block& block, Totals totals) {
  const Rows& out = params.out;
  const int64_t rows = std::min<int64_t>(kBlockRows, params.weight.rows - block.row);
  HWY_ALIGN float term[kBlockRows];
  const auto add_term = [&term](float* to) HWY_ATTR {
    for (int64_t n = 0; n < kBlockRows; n += kLanes) {
      store(hn::Add(load(to + n), load(term + n)), to + n);
    }
  };
  if (params.bias.data != nullptr) {
    read_padded(params.bias, block.row * params.bias.step, rows, kBlockRows, term);
    for (int64_t i = 0; i < block.tokens; ++i) add_term(totals[i]);
  }
  for (int64_t i = 0; i < block.tokens; ++i) {
    const int64_t offset = out.offset(block.token + i) + block.row * out.step;
    if (params.fusion.accumulate) {
      read_padded(out, offset, rows, kBlockRows, term);
      add_term(totals[i]);
    }
    write(totals[i], rows, out, offset);
  }
}

// A block's outputs are a few cache lines in each of many rows, which the hardware cannot predict.
void prefetch_outputs(const Rows& out, const Block& block) {
  const int64_t item = size_of(out.dtype);
  for (int64_t i = 0; out.step == 1 && i < block.tokens; ++i) {
    const std::byte* first =
        static_cast<std::byte*>(out.data) + (out.offset(block.token + i) + block.row) * item;
    for (int64_t byte = 0; byte < kBlockRows * item; byte += kLineBytes) {
      __builtin_prefetch(first + byte, 0, 2);
    }
  }
}

// Multiplies as many tokens as one call of the micro-kernel takes.
void multiply_int8(const PreparedRows& x, const Block& block, const Int8Kernel& kernel,
                   Totals totals) {
  const WeightPanels& weight = block.weight;
  const int64_t columns = round_up(weight.columns, x.span);
  const bool spread = block.spread != nullptr;
  const uint8_t* codes = spread ? block.spread : block.codes();
  const int bits = spread ? 8 : weight.bits;
  const int64_t panel_bytes = bytes_of_columns(bits, weight.padded_columns);
  const int excess = zero_point(weight.bits) - (bits == 8 ? kernel.byte_bias : 0);
  const bool has_offsets = weight.has_offsets;
  const auto tokens = static_cast<int>(block.tokens);
  HWY_ALIGN int32_t sums[kMostInt8Tokens][kBlockRows];
  GroupReader reader(block);
  Group group;
  for (int64_t begin = 0, end = 0; begin < columns; begin = end) {
    reader.reach(begin, group);
    end = std::min({columns, reader.end(), begin + weight.most_exact_columns()});
    const int64_t done = bytes_of_columns(bits, begin);
    // No other block follows a spread one, so its prefetch never moves on.
    kernel.multiply({codes + done, bits, panel_bytes, (end - begin) / kStepColumns,
                     spread ? INT64_MAX : panel_bytes - done, x.bytes(block.token) + begin,
                     x.stride, tokens, sums});
    for (int i = 0; i < tokens; ++i) {
      const int64_t token = block.token + i;
      const auto sum_of_x =
          static_cast<int32_t>(x.prefix_sum(token, end) - x.prefix_sum(token, begin));
      const auto correction = hn::Set(kI32, excess * sum_of_x);
      const float unit = x.unit(token);
      const float scaled_sum = static_cast<float>(sum_of_x) * unit;
      for (int64_t n = 0; n < kBlockRows; n += kLanes) {
        const Vector sum = hn::ConvertTo(kF32, hn::Sub(hn::Load(kI32, sums[i] + n), correction));
        group.add(sum, hn::Mul(load(group.scales + n), splat(unit)), has_offsets, scaled_sum, n,
                  totals[i]);
      }
    }
  }
}

void run_int8_block(const PackedLinearParams& params, const PreparedRows& x, const Block& block,
                    const Int8Kernel& kernel) {
  if (block.spread != nullptr) {
    block.weight.bits == 2 ? spread_codes<2>(block) : spread_codes<4>(block);
  }
  HWY_ALIGN float totals[kMostInt8Tokens][kBlockRows];
  kernel.enter();
  for (int64_t first = 0; first < block.tokens; first += kernel.most_tokens) {
    const Block part{block.weight, block.row, block.token + first,
                     std::min<int64_t>(kernel.most_tokens, block.tokens - first), block.spread};
    prefetch_outputs(params.out, part);
    std::fill_n(&totals[0][0], part.tokens * kBlockRows, 0.0F);
    multiply_int8(x, part, kernel, totals);
    finish(params, part, totals);
  }
  kernel.leave();
}

// The distance from a block's first word to that of its row `n`, in the same line.
HWY_INLINE int64_t word_offset(int64_t n, int64_t panel_bytes) {
  return n / kPanelRows * panel_bytes + n % kPanelRows * 4;
}

// Multiplies a few tokens, with no pass through memory between the packed codes and their sums.
template <int kBits, int kTokens>
HWY_NOINLINE void multiply_in_registers(const PreparedRows x, const Block& block, Totals totals) {
  constexpr int kVectors = 4;
  constexpr int kFields = line_columns(kBits);
  constexpr int kRun = kFieldsPerShift<kBits>;
  const int64_t panel_bytes = block.weight.panel_bytes();
  const uint8_t* codes = block.codes();
  const bool has_offsets = block.weight.has_offsets;
  const int64_t token = block.token;
  GroupReader reader(block);
  Group group;
  for (int64_t column = 0; column < block.weight.columns; column += x.span) {
    reader.reach(column, group);
    const int64_t done = bytes_of_columns(kBits, column);
    const int64_t ahead = prefetch_distance(panel_bytes - done, panel_bytes);
    for (int64_t n = 0; n < kBlockRows; n += kVectors * kLanes) {
      Vector sums[kTokens][kVectors];
#pragma GCC unroll 16
      for (int i = 0; i < kTokens * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);
      const uint8_t* line = codes + done + word_offset(n, panel_bytes);
      for (int64_t k = column; k < column + x.span; k += kFields, line += kLineBytes) {
#pragma GCC unroll 8
        for (int first = 0; first < kFields; first += kRun) {
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) {
            const uint8_t* from = line + word_offset(v * kLanes, panel_bytes);
            if (first == 0 && v * kLanes % kPanelRows == 0) __builtin_prefetch(from + ahead);
            const Words run = start_run<kBits>(load_words(from), first);
#pragma GCC unroll 4
            for (int i = 0; i < kRun; ++i) {
              const Vector code = code_in<kBits>(run, i);
#pragma GCC unroll 4
              for (int t = 0; t < kTokens; ++t) {
                const Vector input = splat(x.floats(token + t)[k + first + i]);
                sums[t][v] = hn::MulAdd(input, code, sums[t][v]);
              }
            }
          }
          // This makes the next run reload the words, because no registers are free to hold them.
          asm("" : "+r"(line));
        }
      }
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        const float sum_of_x = has_offsets ? x.span_sum(token + t, column) : 0;
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const int64_t row = n + v * kLanes;
          group.add(sums[t][v], load(group.scales + row), has_offsets, sum_of_x, row, totals[t]);
        }
      }
    }
  }
}

// Unpacks and transposes kPatchColumns from `column`: patch[k][n] is the code in field k of row n.
template <int kBits>
void unpack_patch(const Block& block, int64_t column, Totals patch) {
  constexpr int kFields = line_columns(kBits);
  constexpr int kRun = kFieldsPerShift<kBits>;
  const int64_t panel_bytes = block.weight.panel_bytes();
  const int64_t done = bytes_of_columns(kBits, column);
  const int64_t ahead = prefetch_distance(panel_bytes - done, panel_bytes);
  const uint8_t* line = block.codes() + done;
  for (int64_t k = 0; k < kPatchColumns; k += kFields, line += kLineBytes) {
    for (int64_t n = 0; n < kBlockRows; n += kLanes) {
      const uint8_t* from = line + word_offset(n, panel_bytes);
      if (n % kPanelRows == 0) __builtin_prefetch(from + ahead);
      const Words words = load_words(from);
#pragma GCC unroll 8
      for (int first = 0; first < kFields; first += kRun) {
        const Words run = start_run<kBits>(words, first);
#pragma GCC unroll 4
        for (int i = 0; i < kRun; ++i) store(code_in<kBits>(run, i), patch[k + first + i] + n);
      }
    }
  }
}

void multiply_patches(const PreparedRows& x, const Block& block, Totals totals) {
  const int64_t stride = x.stride / int64_t{sizeof(float)};
  GroupReader reader(block);
  Group groups[kPatchColumns / kLeastIntGroup];
  HWY_ALIGN float patch[kPatchColumns][kBlockRows];
  for (int64_t column = 0; column < block.weight.columns; column += kPatchColumns) {
    visit_bits(block.weight.bits,
               [&](auto bits) HWY_ATTR { unpack_patch<bits()>(block, column, patch); });
    const int64_t spans = ceil_div(std::min(kPatchColumns, block.weight.columns - column), x.span);
    for (int64_t i = 0; i < spans; ++i) reader.reach(column + i * x.span, groups[i]);
    for (int64_t first = 0; first < block.tokens; first += kMatmulRows) {
      for (int64_t i = 0, k = 0; i < spans; ++i, k += x.span) {
        const auto add = [&group = groups[i], to = totals + first, stride,
                          has_offsets = block.weight.has_offsets,
                          sums_of_x = &x.span_sum(block.token + first, column + k)](
                             int token, int64_t n, Vector products) HWY_ATTR {
          group.add(products, load(group.scales + n), has_offsets, sums_of_x[token * stride], n,
                    to[token]);
        };
        multiply({x.floats(block.token + first) + column + k, stride}, {patch[k], kBlockRows},
                 std::min<int64_t>(kMatmulRows, block.tokens - first), x.span, kBlockRows, add);
      }
    }
  }
}

// An infinite activation meets a code and its offset separately, which gives NaN if their signs
// differ or the code is 0. Such activations decide a total alone, so it is redone from just them.
void redo_infinities(const PreparedRows& x, int64_t token, const Block& block, float* totals) {
  const WeightPanels& weight = block.weight;
  bool is_first = true;
  for (int64_t field = 0; field < x.columns; ++field) {
    const float input = x.floats(token)[field];
    if (std::isfinite(input)) continue;
    if (std::isnan(input)) {
      std::fill_n(totals, kBlockRows, input);
      return;
    }
    if (std::exchange(is_first, false)) std::fill_n(totals, kBlockRows, 0.0F);
    const int64_t column = column_of_field(weight.bits, field);
    for (int64_t n = 0; n < kBlockRows; ++n) {
      const uint8_t* words = first_word(weight, block.row + n);
      const int code = weight.bits == 4 ? code_at<4>(words, column) : code_at<8>(words, column);
      const RowScale row(weight, block.row + n, column / weight.group_columns);
      totals[n] += input * row.dequantise(code);
    }
  }
}

void run_float_block(const PackedLinearParams& params, const PreparedRows& x, const Block& block) {
  HWY_ALIGN float totals[kTaskTokens][kBlockRows];
  std::fill_n(&totals[0][0], block.tokens * kBlockRows, 0.0F);
  if (block.tokens > kFewTokens) {
    multiply_patches(x, block, totals);
  } else {
    visit_bits(params.weight.bits, [&](auto bits) HWY_ATTR {
      with_constant<kFewTokens>(block.tokens, [&](auto tokens) HWY_ATTR {
        multiply_in_registers<decltype(bits)::value, tokens()>(x, block, totals);
      });
    });
  }
  for (int64_t i = 0; params.weight.has_offsets && i < block.tokens; ++i) {
    if (!std::isfinite(x.row_sum(block.token + i))) {
      redo_infinities(x, block.token + i, block, totals[i]);
    }
  }
  finish(params, block, totals);
}

// Divides the tokens evenly among as few tasks as can hold them.
int64_t tokens_of_a_task(const PackedLinearParams& params, const Int8Kernel& kernel) {
  const int64_t multiple = params.int8 ? kernel.most_tokens : kMatmulRows;
  int64_t most = kTaskTokens / multiple * multiple;
  // The int8 kernels read all of a task's tokens again for each block, so those should stay in L2.
  if (params.int8) {
    most = std::clamp(round_up(kCachedInputBytes / prepared_row_bytes(params), multiple),
                      kLeastTaskTokens, most);
  }
  return round_up(ceil_div(params.x.count, ceil_div(params.x.count, most)), multiple);
}

}  // namespace

void run_packed_linear(const Cpu& cpu, const PackedLinearParams& params, std::byte* scratch) {
  const int64_t tokens = params.x.count;
  const int64_t inputs = tokens * params.x.width;
  const PreparedRows x(params, scratch);
  const bool has_prologue = params.fusion.gated || params.fusion.norm.weight.data != nullptr;
  const auto prepare = [&](int64_t token, int) HWY_ATTR {
    if (has_prologue) return quantise_fused_row(params, x, token);
    if (params.int8) return quantise_row(params.x, x, token);
    visit_bits(params.weight.bits, [&](auto bits) HWY_ATTR { copy_row<bits()>(params, x, token); });
  };
  parallel_for(threads_for(cpu.threads, inputs * (has_prologue ? 8 : 1)), tokens, prepare);

  const Int8Kernel* kernel = cpu.target.int8;
  if (tokens < kernel->least_tokens || x.span < kernel->least_span) kernel = kernel->fallback;
  const int64_t row_blocks = params.weight.padded_rows / kBlockRows;
  const int64_t task_tokens = tokens_of_a_task(params, *kernel);
  const int64_t room = kernel->wants_spread ? spread_bytes(params) : 0;
  auto* rooms = reinterpret_cast<uint8_t*>(scratch) + prepared_bytes(params);
  const auto run_task = [&](int64_t task, int thread) HWY_ATTR {
    const int64_t token = task / row_blocks * task_tokens;
    const Block block{params.weight, task % row_blocks * kBlockRows, token,
                      std::min(task_tokens, tokens - token),
                      room > 0 ? rooms + thread * room : nullptr};
    params.int8 ? run_int8_block(params, x, block, *kernel) : run_float_block(params, x, block);
  };
  parallel_for(threads_for(cpu.threads, inputs * row_blocks * 8),
               row_blocks * ceil_div(tokens, task_tokens), run_task);
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

size_t packed_linear_scratch(const Cpu& cpu, const PackedLinearParams& params) {
  return prepared_bytes(params) + cpu.threads * spread_bytes(params);
}

void packed_linear(const Cpu& cpu, const PackedLinearParams& params, std::byte* scratch) {
  TRINE_FOR_TARGET(cpu, run_packed_linear)(cpu, params, scratch);
}

}  // namespace trine::cpu
#endif
