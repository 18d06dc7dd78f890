#include "ops/linear_weight.h"

#include <algorithm>
#include <utility>

namespace trine {
namespace {

bool have_one_format(const HostMatrix& a, const HostMatrix& b) {
  const auto* left = std::get_if<CodeMatrix>(&a);
  const auto* right = std::get_if<CodeMatrix>(&b);
  return left != nullptr && right != nullptr ? left->bits == right->bits : a.index() == b.index();
}

bool can_share_a_matrix(const HostLinear& a, const HostLinear& b) {
  return have_one_format(a.matrix, b.matrix) && a.activations == b.activations && !a.norm &&
         !b.norm && a.input_scales == b.input_scales;
}

std::optional<Tensor> view_of(const std::optional<Array>& array) {
  return array ? std::optional(array->view) : std::nullopt;
}

}  // namespace

// The values between the ops of an unfused product. They lie at the start of scratch, and the
// matrix kernels have the rest. With null scratch, it only counts the bytes.
class LinearWeight::Buffers {
 public:
  Buffers(const LinearWeight& weight, Device device, int64_t tokens, const LinearFusion& fusion,
          std::byte* scratch)
      : start_(scratch), device_(device) {
    const Dims input{tokens, weight.columns_};
    // A squared gate can overflow f16, so it stays in f32 until a norm or a quantiser has scaled
    // it.
    const bool is_scaled_next = fusion.norm || weight.quantises_input_;
    if (fusion.gate) gated = carve(is_scaled_next ? DType::kF32 : weight.dtype_, input);
    if (fusion.norm) normed = carve(weight.dtype_, input);
    if (weight.prepares_input_) prepared = carve(weight.dtype_, input);
    if (fusion.accumulate) product = carve(weight.dtype_, {tokens, weight.rows_});
  }

  Tensor gated, normed, prepared, product;
  size_t bytes = 0;

 private:
  Tensor carve(DType dtype, const Dims& shape) {
    bytes += (0 - reinterpret_cast<uintptr_t>(start_) - bytes) % kScratchAlignment;
    const Tensor tensor(start_ == nullptr ? start_ : start_ + bytes, dtype, shape, device_);
    bytes += tensor.elements() * size_of(dtype);
    return tensor;
  }

  std::byte* start_;
  Device device_;
};

LinearWeight LinearWeight::join(const Placement& placement, std::vector<HostLinear> layers) {
  LinearWeight joined;
  joined.columns_ = layers.front().shape()[1];
  joined.dtype_ = placement.dtype;
  std::vector<HostLinear> neighbours;
  for (HostLinear& layer : layers) {
    if (!neighbours.empty() && !can_share_a_matrix(neighbours.back(), layer)) {
      joined.add_block(placement, std::exchange(neighbours, {}));
    }
    neighbours.push_back(std::move(layer));
  }
  joined.add_block(placement, std::move(neighbours));
  return joined;
}

void LinearWeight::add_block(const Placement& placement, std::vector<HostLinear> layers) {
  const auto upload = [&](const std::vector<float>& values) -> std::optional<Array> {
    if (values.empty()) return std::nullopt;
    size_.bytes += values.size() * sizeof(float);
    return upload_floats(placement.context, values);
  };

  Block block;
  std::vector<float> bias;  // A layer with no bias, beside one that has one, gets zeros.
  for (const HostLinear& layer : layers) {
    if (!layer.bias.empty()) bias.resize(block.rows);
    bias.insert(bias.end(), layer.bias.begin(), layer.bias.end());
    size_.parameters += std::ssize(layer.bias);
    block.rows += layer.shape()[0];
  }
  if (!bias.empty()) bias.resize(block.rows);
  block.bias = upload(bias);

  const HostLinear& first = layers.front();
  if (first.norm) {
    block.norm = upload(first.norm->weight);
    block.epsilon = first.norm->epsilon;
    size_.parameters += columns_;
  }
  block.input_scales = upload(first.input_scales);
  prepares_input_ |= block.norm || block.input_scales;
  quantises_input_ &= first.activations == Activations::kInt8;

  block.matrix = WeightFormat::place(placement, std::move(layers));
  size_ += block.matrix->size();
  rows_ += block.rows;
  blocks_.push_back(std::move(block));
}

std::optional<Tensor> LinearWeight::floats() const {
  if (blocks_.size() != 1 || prepares_input_ || blocks_.front().bias) return std::nullopt;
  return blocks_.front().matrix->floats();
}

size_t LinearWeight::scratch_bytes(const Context& context, int64_t tokens,
                                   const LinearFusion& fusion) const {
  // No input needs more scratch than one in f32.
  const Tensor x(nullptr, DType::kF32, {tokens, columns_}, context.device());
  size_t for_kernels = 0;
  for (const Block& block : blocks_) {
    for_kernels = std::max(for_kernels, block.matrix->scratch_bytes(context, x));
  }
  const Buffers buffers(*this, context.device(), tokens, fusion, nullptr);
  return with_alignment_slack(buffers.bytes) + for_kernels;
}

void LinearWeight::multiply(const Launcher& to, const Tensor& x, const Tensor& out, Scratch scratch,
                            const LinearFusion& fusion) const {
  LinearFusion typed = fusion;
  typed.dtype = dtype_;
  if (const Block& block = blocks_.front();
      blocks_.size() == 1 && !prepares_input_ &&
      block.matrix->try_fused(to, x, view_of(block.bias), out, scratch, typed)) {
    return;
  }

  const Buffers buffers(*this, to.device(), x.size(0), fusion, scratch.data());
  if (buffers.bytes > scratch.size()) {
    fail("linear: scratch must have more than ", buffers.bytes, " bytes, got ", scratch.size());
  }
  Tensor input = x;
  if (fusion.gate) {
    gated_activation(to, *fusion.gate, x.slice(1, 0, columns_), x.slice(1, columns_, x.size(1)),
                     buffers.gated);
    input = buffers.gated;
  }
  if (fusion.norm) {
    rms_norm(to, input, fusion.norm->weight, buffers.normed, {fusion.norm->epsilon});
    input = buffers.normed;
  }
  const Tensor& product = fusion.accumulate ? buffers.product : out;
  int64_t column = 0;
  for (const Block& block : blocks_) {
    if (block.norm) rms_norm(to, input, block.norm->view, buffers.prepared, {block.epsilon});
    if (block.input_scales) scale_columns(to, input, block.input_scales->view, buffers.prepared);
    block.matrix->multiply(to, block.norm || block.input_scales ? buffers.prepared : input,
                           view_of(block.bias), product.slice(1, column, column + block.rows),
                           scratch.subspan(buffers.bytes));
    column += block.rows;
  }
  if (fusion.accumulate) accumulate(to, product, out);
}

void LinearWeight::lookup(const Launcher& to, const Tensor& ids, const Tensor& out) const {
  blocks_.front().matrix->lookup(to, ids, out);
}

}  // namespace trine
