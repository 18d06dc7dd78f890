// The CPU's memory layout for ternary and integer weights, and the sizes of their layer's scratch.
//
// A code is stored unsigned, with a zero point added, in a field of 2, 4 or 8 bits. A panel (16
// weight rows) is a sequence of 64-byte lines, each holding 16, 8 or 4 columns of all its rows. The
// 32-bit word r of a line belongs to row r. Field j of the word's byte b, counting from the low
// bits, holds the code of column 4j + b.
//
// One shift and one mask therefore give four adjacent columns of every row as bytes. That is the
// operand which a VNNI-style dot product multiplies by four broadcast activations. Each row stays
// in its own lane, so no horizontal sum is needed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/floats.h"
#include "core/params.h"

namespace trine::cpu {

inline constexpr int kLineBytes = 64;
// One call of a micro-kernel covers a block of kBlockRows weight rows and up to kInt8Tokens tokens.
// AMX takes more tokens, in whole tiles.
inline constexpr int kBlockRows = kPackedRowMultiple;
inline constexpr int kBlockPanels = kBlockRows / kPanelRows;
inline constexpr int kInt8Tokens = 6;
inline constexpr int kMostInt8Tokens = 32;
inline constexpr int kTokenPadding = 16;
// A fused gate or norm keeps its row of results on the stack.
inline constexpr int64_t kMostFusedColumns = 16384;

constexpr int zero_point(int bits) { return bits == 2 ? 1 : 1 << (bits - 1); }
constexpr int largest_field(int bits) { return bits == 2 ? 2 : (1 << bits) - 1; }
constexpr int line_columns(int bits) { return 32 / bits; }
// The bytes that so many columns take in a panel.
constexpr int64_t bytes_of_columns(int bits, int64_t columns) {
  return columns * (kPanelRows * bits / 8);
}

inline const uint8_t* first_word(const WeightPanels& weight, int64_t row) {
  return weight.data + row / kPanelRows * weight.panel_bytes() + row % kPanelRows * 4;
}

// The signed code in `column` of the row whose first word is at `row`.
template <int kBits>
int code_at(const uint8_t* row, int64_t column) {
  const uint8_t byte = row[column / line_columns(kBits) * kLineBytes + column % 4];
  const int64_t field = column % line_columns(kBits) / 4;
  return (byte >> field * kBits & ((1 << kBits) - 1)) - zero_point(kBits);
}

// One row's scale and offset in one group.
struct RowScale {
  RowScale(const WeightPanels& weight, int64_t row, int64_t group) {
    const auto read = [&, entry = weight.entry(row / kPanelRows, group)](int64_t index) {
      return weight.half_scales ? static_cast<float>(reinterpret_cast<const F16*>(entry)[index])
                                : reinterpret_cast<const float*>(entry)[index];
    };
    scale = read(row % kPanelRows);
    if (weight.has_offsets) offset = read(kPanelRows + row % kPanelRows);
  }

  // In f64 the product is exact, so an offset that nearly cancels it loses nothing.
  float dequantise(int code) const { return static_cast<float>(code * double{scale} + offset); }

  float scale = 0;
  float offset = 0;
};

// Calls body(std::integral_constant<int, bits>).
template <class Body>
decltype(auto) visit_bits(int bits, const Body& body) {
  if (bits == 2) return body(std::integral_constant<int, 2>());
  if (bits == 4) return body(std::integral_constant<int, 4>());
  return body(std::integral_constant<int, 8>());
}

// A panel is too short for the hardware prefetcher to get ahead, so kernels prefetch this many
// bytes past the line that they read, which has `bytes_left` to the end of its panel. Near that
// end, the prefetch moves on to the matching panel in the next block of rows.
constexpr int64_t prefetch_distance(int64_t bytes_left, int64_t panel_bytes) {
  constexpr int64_t kAhead = int64_t{16} * kLineBytes;
  return kAhead + (kAhead < bytes_left ? 0 : (kBlockPanels - 1) * panel_bytes);
}

// A span is a run of columns that lies within one scale group. It is the unit in which x is summed
// for zero points and offsets, and in which float products are scaled.
inline constexpr int64_t kLongestSpan = kScaleGroupMultiple;
inline int64_t span_columns(const WeightPanels& weight) {
  return std::min(kLongestSpan, weight.group_columns);
}

// The scratch for one row of x, which holds its f32 or int8 values, a sum for each span, and two
// more words. The size is an odd number of cache lines, so that rows do not map to the same cache
// sets.
inline int64_t prepared_row_bytes(const PackedLinearParams& params) {
  const int64_t columns = params.weight.padded_columns;
  const int64_t bytes =
      columns * (params.int8 ? 1 : 4) + (columns / span_columns(params.weight) + 2) * 4;
  return (ceil_div(bytes, kLineBytes) | 1) * kLineBytes;
}

inline int64_t prepared_bytes(const PackedLinearParams& params) {
  return round_up(params.x.count, params.int8 ? kTokenPadding : 1) * prepared_row_bytes(params);
}

// The scratch that each thread needs to spread a block of weight rows, which means to unpack its
// fields to one a byte. It is 0 where that does not pay: it takes many tokens to amortise the
// unpacking, and the unpacked block must fit in L2.
inline int64_t spread_bytes(const PackedLinearParams& params) {
  const bool pays = params.int8 && params.weight.bits < 8 && params.x.count >= 48 &&
                    params.weight.padded_columns <= 8192;
  return pays ? kBlockRows * params.weight.padded_columns : 0;
}

}  // namespace trine::cpu
