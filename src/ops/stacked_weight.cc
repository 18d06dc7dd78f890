#include "ops/stacked_weight.h"

#include <algorithm>
#include <utility>

#include "core/floats.h"
#include "core/overlap.h"
#include "ops/packing.h"

namespace trine {
namespace {

constexpr const char* kOp = "WeightStack";
constexpr int64_t kMaxRows = int64_t{1} << 30;

int64_t padded(int64_t rows) { return round_up(rows, kPackedRowMultiple); }

// Checks what every kind of weight must have in common.
template <class Weight>
void check_alike(const OpCheck& check, const Context& context, std::span<const Weight> weights) {
  if (weights.empty()) check.fail("it needs at least one weight");
  const Dims shape = weights.front().shape();
  if (shape.size() != 2 || shape[0] == 0 || shape[1] == 0) {
    check.fail("a weight must be [N, K] and not empty, got shape ", shape);
  }
  if (padded(shape[0]) > kMaxRows / std::ssize(weights) || shape[1] > kMaxRows) {
    check.fail("E * N and K must be at most 2^30, got ", weights.size(), " weights of ", shape);
  }
  for (size_t index = 0; index < weights.size(); ++index) {
    if (weights[index].shape() != shape) {
      check.fail("the weights must have one shape, got ", shape, " and, at index ", index, ", ",
                 weights[index].shape());
    }
    if (weights[index].device() != context.device()) {
      check.fail("weight ", index, " must be on ", context.device(), ", got ",
                 weights[index].device());
    }
  }
}

// The rows of zeros that follow an expert of so many rows.
CodeMatrix padding_after(int64_t rows, const CodeMatrix& like) {
  const auto read_row = [columns = like.columns](int64_t, int8_t* codes) {
    std::fill_n(codes, columns, 0);
  };
  return {padded(rows) - rows, like.columns, read_row, {{}, {0.0F}}, like.bits};
}

Array place_floats(const Placement& placement, const std::vector<HostLinear>& layers,
                   int64_t all_rows) {
  // The CPU multiplies by any type, so it keeps that of the file unless the file has several.
  DType dtype = std::get<Array>(layers.front().matrix).view.dtype();
  for (const HostLinear& layer : layers) {
    if (std::get<Array>(layer.matrix).view.dtype() != dtype) dtype = DType::kF32;
  }
  if (placement.context.device().is_cuda()) dtype = placement.dtype;
  Array matrix =
      Array::allocate_lasting(placement.context, dtype, {all_rows, layers.front().shape()[1]});
  int64_t row = 0;
  for (const HostLinear& layer : layers) {
    const Tensor& floats = std::get<Array>(layer.matrix).view;
    upload_converted(placement.context, floats, matrix.view.slice(0, row, row + floats.size(0)),
                     placement.release);
    row += floats.size(0);
  }
  return matrix;
}

PackedWeight place_codes(const Placement& placement, std::vector<HostLinear>& layers,
                         int64_t expert_rows) {
  std::vector<CodeMatrix> parts;
  int64_t row = 0;
  for (HostLinear& layer : layers) {
    parts.push_back(std::get<CodeMatrix>(std::move(layer.matrix)));
    row += parts.back().rows;
    if (row % expert_rows == 0) parts.push_back(padding_after(expert_rows, parts.back()));
  }
  PackedWeight matrix = pack_weight(placement.context, stack_rows(std::move(parts)));
  if (!placement.release) return matrix;
  for (const HostLinear& layer : layers) placement.release(layer.stored.bytes());
  return matrix;
}

template <class Face>
WeightStack stack_of_faces(const Context& context, std::span<const Face> faces) {
  std::vector<PackedWeight> weights;
  weights.reserve(faces.size());
  for (const Face& face : faces) weights.push_back(PackedWeight::of(face));
  return StackedWeight::copy(context, weights).face();
}

}  // namespace

// The codes are copied as they are. The scales are written anew, since their forms may differ.
StackedWeight StackedWeight::copy(const Context& context, std::span<const PackedWeight> weights) {
  const OpCheck check(kOp, context.device());
  check_alike(check, context, weights);
  const WeightPanels& first = weights.front().panels;
  std::vector<CodeMatrix> parts;
  for (const PackedWeight& weight : weights) {
    if (weight.panels.bits != first.bits) {
      check.fail<Error::Kind::kType>("the weights must be of one kind, got codes of ", first.bits,
                                     " and of ", weight.panels.bits, " bits");
    }
    parts.push_back({first.rows, first.columns, {}, weight.scales(), first.bits});
    parts.push_back(padding_after(first.rows, parts.back()));
  }
  const PackedWeight matrix = PackedWeight::with_scales(context, stack_rows(std::move(parts)));
  int64_t byte = 0;
  for (const PackedWeight& weight : weights) {
    const Array codes = on_host(context, weight.code_bytes());
    const int64_t end = byte + codes.view.size(0);
    upload(context, codes.view.data(), matrix.code_bytes().slice(0, byte, end));
    byte = end;
  }
  synchronize(context);
  return {matrix, std::ssize(weights), first.rows};
}

StackedWeight StackedWeight::copy(const Context& context, std::span<const Tensor> weights) {
  const OpCheck check(kOp, context.device());
  check_alike(check, context, weights);
  const Tensor& first = weights.front();
  for (const Tensor& weight : weights) {
    OpCheck(kOp, context.device()).floats("a weight", weight);
    if (weight.dtype() != first.dtype()) {
      check.fail<Error::Kind::kType>("the weights must be of one kind, got ", first.dtype(),
                                     " and ", weight.dtype());
    }
  }
  const int64_t rows = first.size(0);
  const Array matrix =
      Array::allocate_lasting(context, first.dtype(), {std::ssize(weights) * rows, first.size(1)});
  // Scaling by ones is a copy from any strides that stays on the device.
  const Array ones = upload_floats(context, std::vector<float>(first.size(1), 1));
  for (int64_t index = 0; index < std::ssize(weights); ++index) {
    scale_columns(context, weights[index], ones.view,
                  matrix.view.slice(0, index * rows, (index + 1) * rows));
  }
  synchronize(context);
  return {matrix, std::ssize(weights), rows};
}

StackedWeight StackedWeight::place(const Placement& placement, std::vector<HostLinear> layers,
                                   int64_t experts) {
  int64_t all_rows = 0;
  for (const HostLinear& layer : layers) all_rows += layer.shape()[0];
  const int64_t rows = all_rows / experts;
  if (padded(rows) > kMaxRows / experts) {
    fail("a layer's experts must have at most 2^30 rows in all, got ", experts, " of ", rows);
  }
  if (std::holds_alternative<Array>(layers.front().matrix)) {
    return {place_floats(placement, layers, all_rows), experts, rows};
  }
  return {place_codes(placement, layers, rows), experts, rows};
}

StackedWeight StackedWeight::borrow(Matrix matrix, int64_t experts, int64_t rows) {
  const auto* floats = std::get_if<Array>(&matrix);
  const Dims shape = floats ? floats->view.shape() : std::get<PackedWeight>(matrix).shape();
  const bool is_plain = !floats || (is_float(floats->view.dtype()) && is_dense(floats->view));
  if (!is_plain || experts < 1 || rows < 1 || rows > kMaxRows || experts > kMaxRows / rows ||
      shape.size() != 2 || shape[1] < 1 || shape[0] != experts * (floats ? rows : padded(rows))) {
    fail(kOp, ": a matrix of shape ", shape, " is not a stack of ", experts, " weights of ", rows,
         " rows");
  }
  return {std::move(matrix), experts, rows};
}

Dims StackedWeight::shape() const {
  const auto* packed = std::get_if<PackedWeight>(&matrix);
  return {experts, rows, packed ? packed->panels.columns : memory().view.size(1)};
}

const Array& StackedWeight::memory() const {
  const auto* packed = std::get_if<PackedWeight>(&matrix);
  return packed ? packed->tiles : std::get<Array>(matrix);
}

WeightSize StackedWeight::size() const {
  const auto* packed = std::get_if<PackedWeight>(&matrix);
  const int64_t parameters = experts * rows * shape()[2];
  return {parameters, packed && packed->panels.bits == 2 ? parameters : 0, memory().bytes().size()};
}

WeightStack::WeightStack(StackedWeight stacked)
    : stacked_(std::make_shared<const StackedWeight>(std::move(stacked))) {}

WeightStack WeightStack::of(const Context& context, std::span<const TernaryWeight> weights) {
  return stack_of_faces(context, weights);
}

WeightStack WeightStack::of(const Context& context, std::span<const IntWeight> weights) {
  return stack_of_faces(context, weights);
}

WeightStack WeightStack::of(const Context& context, std::span<const Tensor> weights) {
  return StackedWeight::copy(context, weights).face();
}

Dims WeightStack::shape() const { return stacked_->shape(); }
size_t WeightStack::nbytes() const { return stacked_->size().bytes; }
Device WeightStack::device() const { return stacked_->memory().view.device(); }

}  // namespace trine
