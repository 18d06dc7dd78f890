// Weights are tiled on the host, whichever device they come from or go to.
#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/floats.h"
#include "ops/packed_weight.h"
#include "quant/code_matrix.h"
#include "quant/ternary_floats.h"
#include "runtime/backend.h"
#include "runtime/parallel.h"

namespace trine {
namespace {

using detail::PackedWeight;

// Checks a constructor's tensor, which may lie on the CPU whatever the context's device.
OpCheck check_for(const char* op, const Context& context, const Tensor& tensor) {
  return {op, tensor.device().is_cuda() ? context.device() : tensor.device()};
}

void check_size(int64_t rows, int64_t columns) {
  constexpr int64_t kMaxSize = int64_t{1} << 30;
  if (rows > kMaxSize || columns > kMaxSize) {
    fail("TernaryWeight: N and K must be at most 2^30, got ", Dims{rows, columns});
  }
}

Array float_matrix(const char* op, const Context& context, const Tensor& matrix) {
  OpCheck check = check_for(op, context, matrix);
  check.floats("matrix", matrix);
  check.rank("matrix", matrix, 2, "[N, K]");
  check_size(matrix.size(0), matrix.size(1));  // Before the search for scales reads it all.
  return on_host(context, matrix);
}

GroupScales read_scale_tensor(const char* op, const Context& context, const Tensor& scale,
                              const CodeMatrix& matrix) {
  OpCheck check = check_for(op, context, scale);
  check.floats("scale", scale);
  const bool single = scale.elements() == 1;
  const bool by_row = scale.shape() == Dims{matrix.rows} || scale.shape() == Dims{matrix.rows, 1};
  const bool by_group = scale.rank() == 2 && scale.size(0) == matrix.rows && scale.size(1) > 0 &&
                        matrix.columns > 0 &&
                        matrix.columns % (scale.size(1) * kScaleGroupMultiple) == 0;
  if (!single && !by_row && !by_group) {
    check.fail(
        "scale must be one number, [N] or [N, K / group] with a group that is a multiple of ",
        kScaleGroupMultiple, "; got shape ", scale.shape(),
        " for [N, K] = ", Dims{matrix.rows, matrix.columns});
  }
  const Array host = on_host(context, scale);
  GroupScales scales{single ? Dims() : scale.shape(), std::vector<float>(scale.elements())};
  const int64_t groups = scales.groups();
  const int64_t row_stride = single ? 0 : scale.stride(0);
  const int64_t group_stride = groups > 1 ? scale.stride(1) : 0;
  visit_float(scale.dtype(), [&]<class T>(T) {
    const auto* data = static_cast<const T*>(host.view.data());
    for (int64_t i = 0; i < scale.elements(); ++i) {
      scales.values[i] =
          static_cast<float>(data[i / groups * row_stride + i % groups * group_stride]);
    }
  });
  return scales;
}

TernaryWeight pack_scaled(const char* op, const Context& context, CodeMatrix matrix,
                          const TernaryScale& scale) {
  const auto* number = std::get_if<float>(&scale);
  matrix.scales = number != nullptr
                      ? GroupScales{{}, {*number}}
                      : read_scale_tensor(op, context, std::get<Tensor>(scale), matrix);
  for (const float value : matrix.scales.values) {
    if (!std::isfinite(value)) fail(op, ": scale must be finite, got ", value);
  }
  return pack_weight(context, matrix);
}

// With no memory yet.
WeightPanels panels_for(int64_t rows, int64_t columns, int64_t groups) {
  check_size(rows, columns);
  WeightPanels panels{.rows = rows, .columns = columns};
  panels.padded_rows = round_up(std::max<int64_t>(rows, 1), kPackedRowMultiple);
  panels.padded_columns = round_up(std::max<int64_t>(columns, 1), kPackedColumnMultiple);
  panels.groups = groups;
  panels.group_columns = groups > 1 ? columns / groups : panels.padded_columns;
  return panels;
}

int64_t code_bytes(const WeightPanels& panels) {
  return panels.padded_rows / kPanelRows * panels.panel_bytes();
}

int64_t tile_bytes(const WeightPanels& panels) {
  return code_bytes(panels) +
         panels.padded_rows / kPanelRows * panels.groups * panels.entry_bytes();
}

WeightPanels panels_for(const CodeMatrix& matrix) {
  const GroupScales& scales = matrix.scales;
  WeightPanels panels = panels_for(matrix.rows, matrix.columns, scales.groups());
  panels.bits = matrix.bits;
  panels.has_offsets = !scales.offsets.empty();
  // Half of the range of f16 is left for the codes, and half for the offset.
  const auto fit_f16 = [](const std::vector<float>& values, float most) {
    return std::ranges::all_of(values, [most](float value) {
      return std::abs(value) <= most && static_cast<float>(F16(value)) == value;
    });
  };
  panels.half_scales =
      panels.groups > 1 && fit_f16(scales.values, 255) && fit_f16(scales.offsets, 255 * 128);
  panels.exact_in_bf16 = std::ranges::all_of(
      scales.values, [](float value) { return static_cast<float>(BF16(value)) == value; });
  return panels;
}

// Calls body(T()) with the type of the entries.
template <class Body>
void visit_scale_type(const WeightPanels& panels, Body body) {
  panels.half_scales ? body(F16()) : body(float{});
}

void write_entries(const CodeMatrix& matrix, const WeightPanels& panels, std::byte* entries) {
  // An empty matrix still remembers its one scale.
  const int64_t rows = std::max<int64_t>(matrix.rows, matrix.scales.values.empty() ? 0 : 1);
  const int64_t count = panels.padded_rows / kPanelRows;
  visit_scale_type(panels, [&]<class T>(T) {
    parallel_for(
        threads_for(default_threads(), rows * panels.groups), count, [&](int64_t panel, int) {
          for (int64_t group = 0; group < panels.groups; ++group) {
            auto* entry = reinterpret_cast<T*>(entries + (panel * panels.groups + group) *
                                                             panels.entry_bytes());
            for (int64_t i = 0, row = panel * kPanelRows; i < kPanelRows; ++i, ++row) {
              entry[i] = T(row < rows ? matrix.scales.at(row, group) : 0.0F);
              if (!panels.has_offsets) continue;
              entry[kPanelRows + i] = T(row < rows ? matrix.scales.offset_at(row, group) : 0.0F);
            }
          }
        });
  });
}

TernaryWeight weight_in(Array tiles, WeightPanels panels, const Dims& scale_shape) {
  panels.data = static_cast<const uint8_t*>(tiles.view.data());
  panels.scales = reinterpret_cast<const std::byte*>(panels.data + code_bytes(panels));
  return PackedWeight::share({panels, std::move(tiles), scale_shape});
}

// Calls body(row, trits) for every row, from many threads.
template <class Body>
void for_each_row(const PackedWeight& weight, int threads, Body body) {
  const WeightPanels& panels = weight.panels;
  const Context context(weight.tiles.view.device());
  const Array host = on_host(context, weight.tiles.view);
  const PanelCodec codec = Backend::of(context).linear().panel_codec(panels.bits);
  parallel_for(threads, ceil_div(panels.rows, kPanelRows), [&](int64_t panel, int) {
    std::vector<int8_t> trits(kPanelRows * panels.padded_columns);
    codec.unpack(static_cast<const uint8_t*>(host.view.data()) + panel * panels.panel_bytes(),
                 panels.padded_columns, trits.data());
    const int64_t first = panel * kPanelRows;
    for (int64_t row = first; row < std::min(first + kPanelRows, panels.rows); ++row) {
      body(row, trits.data() + (row - first) * panels.padded_columns);
    }
  });
}

GroupScales scales_of(const PackedWeight& weight) {
  const Tensor& tiles = weight.tiles.view;
  const Array host =
      on_host(Context(tiles.device()), tiles.slice(0, code_bytes(weight.panels), tiles.size(0)));
  WeightPanels panels = weight.panels;
  panels.scales = static_cast<const std::byte*>(host.view.data());
  GroupScales scales{weight.scale_shape, {}};
  const int64_t count = Tensor(nullptr, DType::kF32, scales.shape).elements();
  const int64_t groups = scales.groups();
  visit_scale_type(panels, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = i / groups;
      const T* entry = reinterpret_cast<const T*>(panels.entry(row / kPanelRows, i % groups));
      scales.values.push_back(static_cast<float>(entry[row % kPanelRows]));
      if (!panels.has_offsets) continue;
      scales.offsets.push_back(static_cast<float>(entry[kPanelRows + row % kPanelRows]));
    }
  });
  return scales;
}

void check_export(const char* op, const Tensor& out, DType dtype, const Dims& shape) {
  OpCheck check(op, Device::cpu());
  check.shape("out", out, shape, "the weight's own shape");
  check.typed_output("out", out, dtype);
}

}  // namespace

TernaryWeight pack_weight(const Context& context, const CodeMatrix& matrix) {
  Backend& backend = Backend::of(context);
  const WeightPanels panels = panels_for(matrix);
  Array tiles = Array::allocate_lasting(context, DType::kU8, {tile_bytes(panels)});
  const bool on_gpu = context.device().is_cuda();
  const Array host = on_gpu ? Array::allocate(Context(), DType::kU8, tiles.view.shape()) : tiles;
  auto* bytes = static_cast<uint8_t*>(host.view.data());
  const PanelCodec codec = backend.linear().panel_codec(panels.bits);
  std::vector<std::vector<int8_t>> buffers(default_threads());
  parallel_for(default_threads(), panels.padded_rows / kPanelRows, [&](int64_t panel, int thread) {
    std::vector<int8_t>& rows = buffers[thread];
    const int64_t first = panel * kPanelRows;
    // Padding must be 0. Its columns are never written, but its rows hold an earlier panel's.
    if (rows.empty() || first + kPanelRows > matrix.rows) {
      rows.assign(kPanelRows * panels.padded_columns, 0);
    }
    for (int64_t row = first; row < std::min(first + kPanelRows, matrix.rows); ++row) {
      matrix.read_row(row, rows.data() + (row - first) * panels.padded_columns);
    }
    codec.pack(rows.data(), panels.padded_columns, bytes + panel * panels.panel_bytes());
  });

  write_entries(matrix, panels, reinterpret_cast<std::byte*>(bytes + code_bytes(panels)));
  if (on_gpu) upload(context, bytes, tiles.view);
  backend.synchronize();  // The weight may now be used on any stream.
  return weight_in(std::move(tiles), panels, matrix.scales.shape);
}

TernaryWeight PackedWeight::borrow(const Tensor& tiles, int64_t rows, int64_t columns,
                                   const Dims& scale_shape) {
  constexpr int kAlignment = 64;
  WeightPanels panels = panels_for(rows, columns, GroupScales{scale_shape, {}}.groups());
  panels.half_scales = panels.groups > 1 && tiles.elements() < tile_bytes(panels);
  if (size_of(tiles.dtype()) != 1 || tiles.shape() != Dims{tile_bytes(panels)} ||
      tiles.stride(0) != 1 || reinterpret_cast<uintptr_t>(tiles.data()) % kAlignment != 0) {
    fail("TernaryWeight: the tiles of a weight of shape ", Dims{rows, columns}, " must be ",
         tile_bytes(panels), " contiguous bytes, aligned to ", kAlignment, "; got ", tiles.dtype(),
         " of shape ", tiles.shape(), " at ", tiles.data());
  }
  return weight_in({tiles, nullptr}, panels, scale_shape);
}

TernaryWeight::TernaryWeight(std::shared_ptr<const PackedWeight> packed)
    : packed_(std::move(packed)) {}

TernaryWeight TernaryWeight::from_trits(const Context& context, const Tensor& trits,
                                        const TernaryScale& scale) {
  constexpr const char* kOp = "TernaryWeight.from_trits";
  OpCheck check = check_for(kOp, context, trits);
  check.typed("trits", trits, DType::kI8);
  check.rank("trits", trits, 2, "[N, K]");
  const Array host = on_host(context, trits);
  return pack_scaled(kOp, context, trits_of_int8(concat(kOp, ": trits"), host.view), scale);
}

TernaryWeight TernaryWeight::from_packed(const Context& context, const Tensor& data,
                                         PackedFormat format, const TernaryScale& scale) {
  constexpr const char* kOp = "TernaryWeight.from_packed";
  OpCheck check = check_for(kOp, context, data);
  check.typed("data", data, DType::kU8);
  check.rank("data", data, 2, format == PackedFormat::kRow2 ? "[N, K / 4]" : "[N / 4, K]");
  const Array host = on_host(context, data);
  return pack_scaled(kOp, context, trits_of_packed(concat(kOp, ": data"), host.view, format),
                     scale);
}

TernaryWeight TernaryWeight::from_dense(const Context& context, const Tensor& matrix) {
  constexpr const char* kOp = "TernaryWeight.from_dense";
  const Array host = float_matrix(kOp, context, matrix);
  return pack_weight(context, trits_of_dense(concat(kOp, ": matrix"), host.view));
}

TernaryWeight TernaryWeight::quantize(const Context& context, const Tensor& matrix) {
  constexpr const char* kOp = "TernaryWeight.quantize";
  const Array host = float_matrix(kOp, context, matrix);
  return pack_weight(context, trits_by_abs_mean(concat(kOp, ": matrix"), host.view));
}

Dims TernaryWeight::shape() const { return {packed_->panels.rows, packed_->panels.columns}; }

Dims TernaryWeight::scale_shape() const { return packed_->scale_shape; }

Dims TernaryWeight::packed_shape(PackedFormat format) const {
  Dims packed = shape();
  const int axis = format == PackedFormat::kRow2 ? 1 : 0;
  if (packed[axis] % 4 != 0) {
    fail("TernaryWeight.to_packed: this format needs ", axis == 1 ? "K" : "N",
         " to be a multiple of 4, got ", packed[axis]);
  }
  packed[axis] /= 4;
  return packed;
}

size_t TernaryWeight::nbytes() const { return packed_->tiles.bytes().size(); }

Device TernaryWeight::device() const { return packed_->tiles.view.device(); }

void TernaryWeight::trits(const Tensor& out) const {
  check_export("TernaryWeight.trits", out, DType::kI8, shape());
  auto* data = static_cast<int8_t*>(out.data());
  for_each_row(*packed_, default_threads(), [&](int64_t row, const int8_t* trits) {
    for (int64_t column = 0; column < out.size(1); ++column) {
      data[row * out.stride(0) + column * out.stride(1)] = trits[column];
    }
  });
}

void TernaryWeight::scale(const Tensor& out) const {
  check_export("TernaryWeight.scale", out, DType::kF32, scale_shape());
  const GroupScales scales = scales_of(*packed_);
  const int64_t groups = scales.groups();
  const int64_t row_stride = out.rank() > 0 ? out.stride(0) : 0;
  const int64_t group_stride = out.rank() > 1 ? out.stride(1) : 0;
  auto* data = static_cast<float*>(out.data());
  for (int64_t i = 0; i < out.elements(); ++i) {
    data[i / groups * row_stride + i % groups * group_stride] = scales.values[i];
  }
}

void TernaryWeight::to_packed(PackedFormat format, const Tensor& out) const {
  check_export("TernaryWeight.to_packed", out, DType::kU8, packed_shape(format));
  const bool row2 = format == PackedFormat::kRow2;
  auto* data = static_cast<uint8_t*>(out.data());
  // One thread, in order: four rows share a byte in the hf format, and field 0 clears it.
  for_each_row(*packed_, 1, [&](int64_t row, const int8_t* trits) {
    for (int64_t column = 0; column < packed_->panels.columns; ++column) {
      const int64_t field = row2 ? column % 4 : row / out.size(0);
      const int code = row2 ? (trits[column] + 3) % 3 : trits[column] + 1;
      uint8_t& byte = row2 ? data[row * out.stride(0) + column / 4 * out.stride(1)]
                           : data[row % out.size(0) * out.stride(0) + column * out.stride(1)];
      byte = static_cast<uint8_t>((field == 0 ? 0 : byte) | (code << (2 * field)));
    }
  });
}

TernaryWeight TernaryWeight::to(const Context& context) const {
  if (context.device() == device()) return *this;
  const Array host = Array::allocate(Context(), DType::kI8, shape());
  trits(host.view);
  CodeMatrix matrix = trits_of_int8("TernaryWeight.to", host.view);
  matrix.scales = scales_of(*packed_);
  return pack_weight(context, matrix);
}

}  // namespace trine
