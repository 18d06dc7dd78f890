// The ternary face of a packed weight.
#include <utility>

#include "ops/packing.h"
#include "trine/ternary.h"

namespace trine {
namespace {

GroupScales read_scales(const char* op, const Context& context, const TernaryScale& given,
                        int64_t rows, int64_t columns) {
  const auto* number = std::get_if<float>(&given);
  const Tensor scale =
      number != nullptr ? Tensor(number, DType::kF32, {}) : std::get<Tensor>(given);
  OpCheck check = check_source(op, context, scale);
  check.floats("scale", scale);
  const bool single = scale.elements() == 1;
  const bool by_row = scale.shape() == Dims{rows} || scale.shape() == Dims{rows, 1};
  const bool by_group = scale.rank() == 2 && scale.size(0) == rows && scale.size(1) > 0 &&
                        columns > 0 && columns % (scale.size(1) * kScaleGroupMultiple) == 0;
  if (!single && !by_row && !by_group) {
    check.fail(
        "scale must be one number, [N] or [N, K / group] with a group that is a multiple of ",
        kScaleGroupMultiple, "; got shape ", scale.shape(), " for [N, K] = ", Dims{rows, columns});
  }
  return {single ? Dims() : scale.shape(), read_finite(op, "scale", context, scale)};
}

}  // namespace

TernaryWeight::TernaryWeight(std::shared_ptr<const PackedWeight> packed)
    : packed_(std::move(packed)) {}

TernaryWeight TernaryWeight::from_trits(const Context& context, const Tensor& trits,
                                        const TernaryScale& scale) {
  constexpr const char* kOp = "TernaryWeight.from_trits";
  OpCheck check = check_source(kOp, context, trits);
  check.typed("trits", trits, DType::kI8);
  check.rank("trits", trits, 2, "[N, K]");
  return pack_codes(context, concat(kOp, ": trits"), trits, Encoding::kInt8, 2,
                    read_scales(kOp, context, scale, trits.size(0), trits.size(1)))
      .as<TernaryWeight>();
}

TernaryWeight TernaryWeight::from_packed(const Context& context, const Tensor& data,
                                         PackedFormat format, const TernaryScale& scale) {
  constexpr const char* kOp = "TernaryWeight.from_packed";
  const bool row2 = format == PackedFormat::kRow2;
  OpCheck check = check_source(kOp, context, data);
  check.typed("data", data, DType::kU8);
  check.rank("data", data, 2, row2 ? "[N, K / 4]" : "[N / 4, K]");
  const int64_t rows = data.size(0) * (row2 ? 1 : 4);
  const int64_t columns = data.size(1) * (row2 ? 4 : 1);
  return pack_codes(context, concat(kOp, ": data"), data, row2 ? Encoding::kRow2 : Encoding::kHf, 2,
                    read_scales(kOp, context, scale, rows, columns))
      .as<TernaryWeight>();
}

TernaryWeight TernaryWeight::from_dense(const Context& context, const Tensor& matrix) {
  return pack_floats("TernaryWeight.from_dense", context, matrix, {Statistic::kSharedMagnitude})
      .as<TernaryWeight>();
}

TernaryWeight TernaryWeight::quantize(const Context& context, const Tensor& matrix) {
  return pack_floats("TernaryWeight.quantize", context, matrix, {Statistic::kMagnitudeSum})
      .as<TernaryWeight>();
}

Dims TernaryWeight::shape() const { return packed_->shape(); }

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

size_t TernaryWeight::nbytes() const { return packed_->nbytes(); }

Device TernaryWeight::device() const { return packed_->device(); }

void TernaryWeight::trits(const Tensor& out) const {
  packed_->export_codes("TernaryWeight.trits", out);
}

void TernaryWeight::scale(const Tensor& out) const {
  packed_->export_scales("TernaryWeight.scale", out);
}

void TernaryWeight::to_packed(PackedFormat format, const Tensor& out) const {
  check_export("TernaryWeight.to_packed", out, DType::kU8, packed_shape(format));
  const bool row2 = format == PackedFormat::kRow2;
  auto* data = static_cast<uint8_t*>(out.data());
  // One thread, in order: four rows share a byte in the hf format, and field 0 clears it.
  packed_->for_each_row(1, [&](int64_t row, const int8_t* trits) {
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
  return move_weight(context, *packed_).as<TernaryWeight>();
}

}  // namespace trine
