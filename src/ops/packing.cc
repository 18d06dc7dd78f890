// A matrix that lies on a GPU is packed there, and only its statistics and scales visit the host.
// The kernels say no more than that something is wrong with it. The host's path then runs, and
// finds the value that the error names.
#include "ops/packing.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "core/floats.h"
#include "quant/rounding.h"
#include "quant/ternary_floats.h"
#include "runtime/backend.h"
#include "runtime/parallel.h"

namespace trine {
namespace {

// Null where the host packs this source.
PackingKernels* kernels_for(const Context& context, const Tensor& source) {
  const bool is_there = source.device() == context.device() && source.elements() > 0;
  return is_there ? Backend::of(context).packing() : nullptr;
}

// Of `format` it reads all but the codes.
std::optional<PackedWeight> pack_in_place(const Context& context, PackingKernels& kernels,
                                          const Tensor& source, Encoding encoding,
                                          const CodeMatrix& format) {
  PackedWeight weight = PackedWeight::with_scales(context, format);
  int32_t refused = 0;
  const Array flag = Array::allocate(context, DType::kI32, {1});
  upload(context, &refused, flag.view);
  kernels.pack({rows_of(source), encoding, weight.panels,
                static_cast<uint8_t*>(weight.code_bytes().data()),
                static_cast<int32_t*>(flag.view.data())});
  download(context, flag.view, &refused);  // This waits for the kernel.
  return refused == 0 ? std::optional(std::move(weight)) : std::nullopt;
}

// The statistic of each block of each row, unless some block has none.
std::optional<std::vector<double>> measure(const Context& context, PackingKernels& kernels,
                                           const Tensor& matrix, const Rounding& rounding,
                                           int64_t block_columns) {
  std::vector<double> values(matrix.size(0) * ceil_div(matrix.size(1), block_columns));
  const Array out = Array::allocate(context, DType::kI64, {std::ssize(values)});
  kernels.measure({rows_of(matrix), rounding.statistic, rounding.bits, block_columns,
                   static_cast<double*>(out.view.data())});
  download(context, out.view, values.data());
  if (std::ranges::any_of(values, [](double value) { return std::isnan(value); })) return {};
  return values;
}

std::optional<GroupScales> find_scales(const Context& context, PackingKernels& kernels,
                                       const Tensor& matrix, const Rounding& rounding) {
  const int64_t block_columns = rounding.statistic == Statistic::kSharedMagnitude
                                    ? kScaleGroupMultiple
                                : rounding.group > 0 ? rounding.group
                                                     : matrix.size(1);
  const auto values = measure(context, kernels, matrix, rounding, block_columns);
  if (!values) return std::nullopt;
  const auto as_floats = [&] { return std::vector<float>(values->begin(), values->end()); };
  switch (rounding.statistic) {
    case Statistic::kMagnitudeSum: return abs_mean_scale(*values, matrix.elements());
    case Statistic::kSharedMagnitude: return fewest_scales(as_floats(), matrix.shape());
    case Statistic::kLeastScale: return integer_scales(as_floats(), matrix.shape(), rounding.group);
  }
  return std::nullopt;
}

CodeMatrix round_on_host(const std::string& what, const Tensor& matrix, const Rounding& rounding) {
  switch (rounding.statistic) {
    case Statistic::kMagnitudeSum: return trits_by_abs_mean(what, matrix);
    case Statistic::kSharedMagnitude: return trits_of_dense(what, matrix);
    case Statistic::kLeastScale: break;
  }
  return round_to_integers(what, matrix, rounding.bits, rounding.group);
}

}  // namespace

PackedWeight pack_weight(const Context& context, const CodeMatrix& matrix) {
  PackedWeight weight = PackedWeight::with_scales(context, matrix);
  const WeightPanels& panels = weight.panels;
  const PanelCodec codec = Backend::of(context).linear().panel_codec(panels.bits);
  std::vector<std::vector<int8_t>> buffers(default_threads());
  fill_from_host(context, weight.code_bytes(), [&](std::byte* bytes) {
    const auto pack_panel = [&](int64_t panel, int thread) {
      std::vector<int8_t>& rows = buffers[thread];
      const int64_t first = panel * kPanelRows;
      // Padding must be 0. Its columns are never written, but its rows hold an earlier panel's.
      if (rows.empty() || first + kPanelRows > matrix.rows) {
        rows.assign(kPanelRows * panels.padded_columns, 0);
      }
      for (int64_t row = first; row < std::min(first + kPanelRows, matrix.rows); ++row) {
        matrix.read_row(row, rows.data() + (row - first) * panels.padded_columns);
      }
      codec.pack(rows.data(), panels.padded_columns,
                 reinterpret_cast<uint8_t*>(bytes + panel * panels.panel_bytes()));
    };
    parallel_for(default_threads(), panels.padded_rows / kPanelRows, pack_panel);
  });
  synchronize(context);
  return weight;
}

PackedWeight move_weight(const Context& context, const PackedWeight& weight) {
  if (context.device() == weight.device()) return weight;
  const Array host = Array::allocate(Context(), DType::kI8, weight.shape());
  weight.export_codes("to", host.view);
  return pack_codes(context, "to", host.view, Encoding::kInt8, weight.panels.bits, weight.scales());
}

PackedWeight pack_codes(const Context& context, const std::string& what, const Tensor& source,
                        Encoding encoding, int bits, GroupScales scales) {
  const auto codes_of = [&](const Tensor& tensor) {
    const PackedFormat format = encoding == Encoding::kHf ? PackedFormat::kHf : PackedFormat::kRow2;
    return encoding == Encoding::kInt8 ? codes_of_int8(what, tensor, bits)
                                       : trits_of_packed(what, tensor, format);
  };
  CodeMatrix matrix = codes_of(source);
  matrix.scales = std::move(scales);
  if (PackingKernels* kernels = kernels_for(context, source)) {
    if (auto weight = pack_in_place(context, *kernels, source, encoding, matrix)) return *weight;
  }
  const Array host = on_host(context, source);
  matrix.read_row = codes_of(host.view).read_row;
  return pack_weight(context, matrix);
}

PackedWeight pack_floats(const char* op, const Context& context, const Tensor& matrix,
                         const Rounding& rounding) {
  OpCheck check = check_source(op, context, matrix);
  check.floats("matrix", matrix);
  check.rank("matrix", matrix, 2, "[N, K]");
  // The size is checked before the search for scales reads the whole matrix.
  check_weight_size(rounding.bits, matrix.size(0), matrix.size(1));
  if (rounding.group > 0 && matrix.size(1) % rounding.group != 0) {
    check.fail("group must divide K = ", matrix.size(1), ", got ", rounding.group);
  }
  if (PackingKernels* kernels = kernels_for(context, matrix)) {
    if (auto scales = find_scales(context, *kernels, matrix, rounding)) {
      const CodeMatrix format{
          matrix.size(0), matrix.size(1), {}, std::move(*scales), rounding.bits};
      auto weight = pack_in_place(context, *kernels, matrix, Encoding::kFloats, format);
      if (weight) return *weight;
    }
  }
  const Array host = on_host(context, matrix);
  return pack_weight(context, round_on_host(concat(op, ": matrix"), host.view, rounding));
}

OpCheck check_source(const char* op, const Context& context, const Tensor& tensor) {
  return {op, tensor.device().is_cuda() ? context.device() : tensor.device()};
}

std::vector<float> read_finite(const char* op, const char* name, const Context& context,
                               const Tensor& tensor) {
  const Array host = on_host(context, tensor);
  std::vector<float> values(tensor.elements());
  const int64_t groups = tensor.rank() == 2 ? tensor.size(1) : 1;
  const int64_t row_stride = values.size() > 1 ? tensor.stride(0) : 0;
  const int64_t group_stride = groups > 1 ? tensor.stride(1) : 0;
  visit_float(tensor.dtype(), [&]<class T>(T) {
    const auto* data = static_cast<const T*>(host.view.data());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = static_cast<float>(data[i / groups * row_stride + i % groups * group_stride]);
      if (!std::isfinite(values[i])) fail(op, ": ", name, " must be finite, got ", values[i]);
    }
  });
  return values;
}

}  // namespace trine
