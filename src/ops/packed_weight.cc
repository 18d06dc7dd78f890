// The memory of a packed weight: its size, its scale entries, and reading it back.
#include "ops/packed_weight.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/floats.h"
#include "runtime/backend.h"
#include "runtime/parallel.h"

namespace trine {
namespace {

const char* face_name(int bits) { return bits == 2 ? "TernaryWeight" : "IntWeight"; }

// Fills in what follows from the shape. The result has no memory yet.
WeightPanels with_padding(WeightPanels panels, const Dims& scale_shape) {
  check_weight_size(panels.bits, panels.rows, panels.columns);
  panels.padded_rows = round_up(std::max<int64_t>(panels.rows, 1), kPackedRowMultiple);
  panels.padded_columns = round_up(std::max<int64_t>(panels.columns, 1), kPackedColumnMultiple);
  panels.groups = scale_shape.size() == 2 ? std::max<int64_t>(scale_shape[1], 1) : 1;
  panels.group_columns = panels.groups > 1 ? panels.columns / panels.groups : panels.padded_columns;
  return panels;
}

WeightPanels panels_for(const CodeMatrix& matrix) {
  const GroupScales& scales = matrix.scales;
  WeightPanels panels = with_padding(
      {.rows = matrix.rows, .columns = matrix.columns, .bits = matrix.bits}, scales.shape);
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

int64_t bytes_of_codes(const WeightPanels& panels) {
  return panels.padded_rows / kPanelRows * panels.panel_bytes();
}

int64_t bytes_of_tiles(const WeightPanels& panels) {
  return bytes_of_codes(panels) +
         panels.padded_rows / kPanelRows * panels.groups * panels.entry_bytes();
}

Tensor entry_bytes(const PackedWeight& weight) {
  return weight.tiles.view.slice(0, bytes_of_codes(weight.panels), weight.tiles.view.size(0));
}

PackedWeight weight_in(Array tiles, WeightPanels panels, const Dims& scale_shape) {
  panels.data = static_cast<const uint8_t*>(tiles.view.data());
  panels.scales = reinterpret_cast<const std::byte*>(panels.data + bytes_of_codes(panels));
  return {panels, std::move(tiles), scale_shape};
}

// Calls body(T()) with the type of the entries.
template <class Body>
void visit_scale_type(const WeightPanels& panels, Body body) {
  panels.half_scales ? body(F16()) : body(float{});
}

void write_entries(const GroupScales& scales, const WeightPanels& panels, std::byte* entries) {
  // An empty matrix still remembers its one scale.
  const int64_t rows = scales.values.empty() ? 0 : std::max<int64_t>(panels.rows, 1);
  const int threads = threads_for(default_threads(), rows * panels.groups);
  visit_scale_type(panels, [&]<class T>(T) {
    parallel_for(threads, panels.padded_rows / kPanelRows, [&](int64_t panel, int) {
      for (int64_t group = 0; group < panels.groups; ++group) {
        auto* entry =
            reinterpret_cast<T*>(entries + (panel * panels.groups + group) * panels.entry_bytes());
        for (int64_t i = 0, row = panel * kPanelRows; i < kPanelRows; ++i, ++row) {
          entry[i] = T(row < rows ? scales.at(row, group) : 0.0F);
          if (!panels.has_offsets) continue;
          entry[kPanelRows + i] = T(row < rows ? scales.offset_at(row, group) : 0.0F);
        }
      }
    });
  });
}

// No values stand for zeros.
void write_floats(const std::vector<float>& values, const Tensor& out) {
  const int64_t groups = out.rank() > 1 ? out.size(1) : 1;
  const int64_t row_stride = out.rank() > 0 ? out.stride(0) : 0;
  const int64_t group_stride = out.rank() > 1 ? out.stride(1) : 0;
  auto* data = static_cast<float*>(out.data());
  for (int64_t i = 0; i < out.elements(); ++i) {
    data[i / groups * row_stride + i % groups * group_stride] = values.empty() ? 0 : values[i];
  }
}

}  // namespace

void check_weight_size(int bits, int64_t rows, int64_t columns) {
  constexpr int64_t kMaxSize = int64_t{1} << 30;
  if (rows > kMaxSize || columns > kMaxSize) {
    fail(face_name(bits), ": N and K must be at most 2^30, got ", Dims{rows, columns});
  }
}

void fill_from_host(const Context& context, const Tensor& bytes,
                    const std::function<void(std::byte*)>& write) {
  if (!context.device().is_cuda()) return write(static_cast<std::byte*>(bytes.data()));
  const Array host = Array::allocate(Context(), DType::kU8, bytes.shape());
  write(host.bytes().data());
  upload(context, host.view.data(), bytes);
}

void check_export(const char* op, const Tensor& out, DType dtype, const Dims& shape) {
  OpCheck check(op, Device::cpu());
  check.shape("out", out, shape, "the weight's own shape");
  check.typed_output("out", out, dtype);
}

PackedWeight PackedWeight::borrow(const Tensor& tiles, const WeightPanels& format,
                                  const Dims& scale_shape) {
  constexpr int kAlignment = 64;
  const WeightPanels panels = with_padding(format, scale_shape);
  const int64_t bytes = bytes_of_tiles(panels);
  if (size_of(tiles.dtype()) != 1 || tiles.shape() != Dims{bytes} || tiles.stride(0) != 1 ||
      reinterpret_cast<uintptr_t>(tiles.data()) % kAlignment != 0) {
    fail(face_name(panels.bits), ": the tiles of a weight of shape ",
         Dims{panels.rows, panels.columns}, " must be ", bytes, " contiguous bytes, aligned to ",
         kAlignment, "; got ", tiles.dtype(), " of shape ", tiles.shape(), " at ", tiles.data());
  }
  return weight_in({tiles, nullptr}, panels, scale_shape);
}

PackedWeight PackedWeight::with_scales(const Context& context, const CodeMatrix& matrix) {
  const WeightPanels format = panels_for(matrix);
  PackedWeight weight =
      weight_in(Array::allocate_lasting(context, DType::kU8, {bytes_of_tiles(format)}), format,
                matrix.scales.shape);
  fill_from_host(context, entry_bytes(weight),
                 [&](std::byte* entries) { write_entries(matrix.scales, format, entries); });
  return weight;
}

Tensor PackedWeight::code_bytes() const { return tiles.view.slice(0, 0, bytes_of_codes(panels)); }

void PackedWeight::for_each_row(int threads,
                                const std::function<void(int64_t, const int8_t*)>& body) const {
  const Context context(device());
  const Array host = on_host(context, code_bytes());
  const PanelCodec codec = Backend::of(context).linear().panel_codec(panels.bits);
  parallel_for(threads, ceil_div(panels.rows, kPanelRows), [&](int64_t panel, int) {
    std::vector<int8_t> codes(kPanelRows * panels.padded_columns);
    codec.unpack(static_cast<const uint8_t*>(host.view.data()) + panel * panels.panel_bytes(),
                 panels.padded_columns, codes.data());
    const int64_t first = panel * kPanelRows;
    for (int64_t row = first; row < std::min(first + kPanelRows, panels.rows); ++row) {
      body(row, codes.data() + (row - first) * panels.padded_columns);
    }
  });
}

GroupScales PackedWeight::scales() const {
  const Array host = on_host(Context(device()), entry_bytes(*this));
  WeightPanels readable = panels;
  readable.scales = static_cast<const std::byte*>(host.view.data());
  GroupScales found{scale_shape, {}};
  const int64_t count = Tensor(nullptr, DType::kF32, scale_shape).elements();
  visit_scale_type(panels, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = i / panels.groups;
      const T* entry =
          reinterpret_cast<const T*>(readable.entry(row / kPanelRows, i % panels.groups));
      found.values.push_back(static_cast<float>(entry[row % kPanelRows]));
      if (!panels.has_offsets) continue;
      found.offsets.push_back(static_cast<float>(entry[kPanelRows + row % kPanelRows]));
    }
  });
  return found;
}

void PackedWeight::export_codes(const char* op, const Tensor& out) const {
  check_export(op, out, DType::kI8, shape());
  for_each_row(default_threads(), [&](int64_t row, const int8_t* codes) {
    int8_t* to = static_cast<int8_t*>(out.data()) + row * out.stride(0);
    const int64_t columns = out.size(1);
    const int64_t step = out.stride(1);
    for (int64_t column = 0; column < columns; ++column) to[column * step] = codes[column];
  });
}

void PackedWeight::export_scales(const char* op, const Tensor& out) const {
  check_export(op, out, DType::kF32, scale_shape);
  write_floats(scales().values, out);
}

void PackedWeight::export_offsets(const char* op, const Tensor& out) const {
  check_export(op, out, DType::kF32, scale_shape);
  write_floats(scales().offsets, out);
}

}  // namespace trine
