// The integer face of a packed weight.
#include <bit>
#include <utility>

#include "ops/packing.h"
#include "trine/linear.h"

namespace trine {
namespace {

void check_bits(const char* op, int bits) {
  if (bits != 4 && bits != 8) fail(op, ": bits must be 4 or 8, got ", bits);
}

bool is_group_size(int64_t columns) {
  return columns >= kLeastIntGroup && std::has_single_bit(static_cast<uint64_t>(columns));
}

bool suits(const Dims& scale_shape, int64_t rows, int64_t columns) {
  if (scale_shape == Dims{rows} || scale_shape == Dims{rows, 1}) return true;
  if (scale_shape.size() != 2 || scale_shape[0] != rows) return false;
  const int64_t groups = scale_shape[1];
  return groups == 0 ? columns == 0 : columns % groups == 0 && is_group_size(columns / groups);
}

}  // namespace

IntWeight::IntWeight(std::shared_ptr<const PackedWeight> packed) : packed_(std::move(packed)) {}

IntWeight IntWeight::from_codes(const Context& context, const Tensor& codes, const Tensor& scale,
                                int bits, const std::optional<Tensor>& offset) {
  constexpr const char* kOp = "IntWeight.from_codes";
  check_bits(kOp, bits);
  OpCheck check = check_source(kOp, context, codes);
  check.typed("codes", codes, DType::kI8);
  check.rank("codes", codes, 2, "[N, K]");
  check_weight_size(bits, codes.size(0), codes.size(1));
  check_source(kOp, context, scale).floats("scale", scale);
  if (!suits(scale.shape(), codes.size(0), codes.size(1))) {
    check.fail("scale must be [N] or [N, K / group] with a group that is a power of two from ",
               kLeastIntGroup, " up; got shape ", scale.shape(), " for [N, K] = ", codes.shape());
  }
  GroupScales scales{scale.shape(), read_finite(kOp, "scale", context, scale)};
  if (offset) {
    check_source(kOp, context, *offset).floats("offset", *offset);
    check.shape("offset", *offset, scale.shape(), "the shape of scale");
    scales.offsets = read_finite(kOp, "offset", context, *offset);
  }
  return pack_codes(context, concat(kOp, ": codes"), codes, Encoding::kInt8, bits,
                    std::move(scales))
      .as<IntWeight>();
}

IntWeight IntWeight::quantize(const Context& context, const Tensor& matrix, int bits,
                              std::optional<int64_t> group) {
  constexpr const char* kOp = "IntWeight.quantize";
  check_bits(kOp, bits);
  if (group && !is_group_size(*group)) {
    fail(kOp, ": group must be a power of two from ", kLeastIntGroup, " up, got ", *group);
  }
  return pack_floats(kOp, context, matrix, {Statistic::kLeastScale, bits, group.value_or(0)})
      .as<IntWeight>();
}

Dims IntWeight::shape() const { return packed_->shape(); }

Dims IntWeight::scale_shape() const { return packed_->scale_shape; }

int IntWeight::bits() const { return packed_->panels.bits; }

bool IntWeight::has_offset() const { return packed_->panels.has_offsets; }

size_t IntWeight::nbytes() const { return packed_->nbytes(); }

Device IntWeight::device() const { return packed_->device(); }

void IntWeight::codes(const Tensor& out) const { packed_->export_codes("IntWeight.codes", out); }

void IntWeight::scale(const Tensor& out) const { packed_->export_scales("IntWeight.scale", out); }

void IntWeight::offset(const Tensor& out) const {
  packed_->export_offsets("IntWeight.offset", out);
}

IntWeight IntWeight::to(const Context& context) const {
  return move_weight(context, *packed_).as<IntWeight>();
}

}  // namespace trine
