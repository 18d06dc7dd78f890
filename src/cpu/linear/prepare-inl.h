// The first pass of a product with packed weights. It copies a row of x to scratch, as f32 or
// quantised to int8, with the sums that zero points and offsets need.
#if defined(TRINE_CPU_PREPARE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_PREPARE_INL_H
#undef TRINE_CPU_PREPARE_INL_H
#else
#define TRINE_CPU_PREPARE_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/decoder/rowwise-inl.h"
#include "cpu/linear/fields-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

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
  // The sum of the span that starts at `column`. It is only set for weights with offsets.
  float& span_sum(int64_t token, int64_t column) const {
    return floats(token)[columns + (column >> span_shift)];
  }

  // The sum of all the spans.
  float& row_sum(int64_t token) const { return span_sum(token, columns); }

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
  float total = 0;
  for (int64_t first = 0; first < x.columns; first += x.span) {
    Vector sum = splat(0);
    for (int64_t i = 0; i < x.span; i += kLanes) sum = hn::Add(sum, load(values + first + i));
    x.span_sum(token, first) = sum_of(sum);
    total += x.span_sum(token, first);
  }
  x.row_sum(token) = total;
}

inline void quantise_row(const Rows& input, const PreparedRows& x, int64_t token) {
  constexpr int64_t kChunk = 1024;
  HWY_ALIGN float chunk[kChunk];
  const auto read_chunk = [&](int64_t first) HWY_ATTR {
    const int64_t padded = std::min(kChunk, x.columns - first);
    read_padded(input, input.offset(token) + first * input.step,
                std::min(kChunk, input.width - first), padded, chunk);
    return padded;
  };

  // The absmax is taken on the bits as integers. They order as the magnitudes do, and NaN is the
  // largest, so it is not lost.
  auto largest = hn::BitCast(kI32, splat(kMinMagnitude));
  for (int64_t first = 0; first < input.width; first += kChunk) {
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
  for (int64_t first = 0; first < x.columns; first += kChunk) {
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

// In decode one thread prepares a row that other cores have just written, with a norm's weights
// that come from memory, and all the others wait. It reads those fastest as several streams.
template <class View>
HWY_INLINE void prefetch_row(const View& view, int64_t offset, int64_t width) {
  constexpr int64_t kStreams = 8;
  if (view.data == nullptr || view.step != 1) return;
  const int64_t item = size_of(view.dtype);
  const std::byte* row = static_cast<const std::byte*>(view.data) + offset * item;
  const int64_t stream_bytes = round_up(width * item / kStreams, kLineBytes);
  for (int64_t at = 0; at < stream_bytes; at += kLineBytes) {
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(row + stream * stream_bytes + at, 0, 2);
    }
  }
}

// Applies the fused gate and norm to a row, and quantises the result while it is still in L1.
inline void quantise_fused_row(const PackedLinearParams& params, const PreparedRows& x,
                               int64_t token) {
  const FusionParams& fusion = params.fusion;
  prefetch_row(params.x, params.x.offset(token), params.x.width * (fusion.gated ? 2 : 1));
  if (token == 0) prefetch_row(fusion.norm.weight, 0, params.x.width);
  HWY_ALIGN float values[kMostFusedColumns];
  // With a stride of 0, this is the row of any token.
  const Rows staged{.data = values, .count = params.x.count, .width = params.x.width};
  const Rows* input = &params.x;
  if (fusion.gated) {
    Rows up = params.x;
    up.data = static_cast<std::byte*>(up.data) + up.width * up.step * size_of(up.dtype);
    gated_row({params.x, up, staged, fusion.gate}, token);
    input = &staged;
  }
  if (fusion.norm.weight.data != nullptr) {
    rms_norm_row({*input, staged, fusion.norm.weight, fusion.norm.epsilon}, token);
    input = &staged;
  }
  quantise_row(*input, x, token);
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
