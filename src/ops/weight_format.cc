#include "ops/weight_format.h"

#include <utility>

#include "core/overloaded.h"
#include "ops/packing.h"

namespace trine {
namespace {

// On the CPU the matrices stay in the mapped file, in their own types, and one kernel reads them
// all. On the GPU they are uploaded into one array.
class DenseFormat final : public WeightFormat {
 public:
  DenseFormat(const Placement& placement, const std::vector<HostLinear>& layers) {
    Dims shape{0, layers.front().shape()[1]};
    for (const HostLinear& layer : layers) {
      parts_.push_back(std::get<Array>(layer.matrix));
      shape[0] += layer.shape()[0];
    }
    if (!placement.context.device().is_cuda()) return;
    const Array stacked = Array::allocate(placement.context, placement.dtype, shape);
    int64_t row = 0;
    for (const Array& part : parts_) {
      const Tensor rows = stacked.view.slice(0, row, row + part.view.size(0));
      upload_converted(placement.context, part.view, rows, placement.release);
      row += part.view.size(0);
    }
    parts_ = {stacked};
  }

  WeightSize size() const override {
    WeightSize size;
    for (const Array& part : parts_) size += {part.view.elements(), 0, part.bytes().size()};
    return size;
  }

  std::optional<Tensor> floats() const override {
    return parts_.size() == 1 ? std::optional(parts_.front().view) : std::nullopt;
  }

  size_t scratch_bytes(const Context& context, const Tensor& x) const override {
    return dense_linear_scratch(context, x);
  }

  void multiply(const Launcher& to, const Tensor& x, const std::optional<Tensor>& bias,
                const Tensor& out, Scratch scratch) const override {
    std::vector<Tensor> views;
    views.reserve(parts_.size());
    for (const Array& part : parts_) views.push_back(part.view);
    dense_linear(to, x, views, out, scratch);
    if (bias) accumulate(to, *bias, out);
  }

  bool try_fused(const Launcher& to, const Tensor& x, const std::optional<Tensor>& bias,
                 const Tensor& out, Scratch /*scratch*/,
                 const LinearFusion& fusion) const override {
    return to.device().is_cuda() && try_fused_linear(to, x, parts_.front().view, out, bias, fusion);
  }

  void lookup(const Launcher& to, const Tensor& ids, const Tensor& out) const override {
    embedding(to, parts_.front().view, ids, out);
  }

 private:
  std::vector<Array> parts_;
};

// Ternary and integer weights, which differ only in the bits of a code.
class PanelFormat final : public WeightFormat {
 public:
  PanelFormat(const Placement& placement, std::vector<HostLinear> layers)
      : weight_(pack_weight(placement.context, stack(layers))),
        activations_(layers.front().activations) {
    if (!placement.release) return;
    for (const HostLinear& layer : layers) placement.release(layer.stored.bytes());
  }

  WeightSize size() const override {
    const int64_t parameters = weight_.shape()[0] * weight_.shape()[1];
    const bool is_ternary = weight_.panels.bits == 2;
    return {parameters, is_ternary ? parameters : 0, weight_.nbytes()};
  }

  size_t scratch_bytes(const Context& context, const Tensor& x) const override {
    return packed_linear_scratch("linear", context, x, weight_, {.activations = activations_});
  }

  void multiply(const Launcher& to, const Tensor& x, const std::optional<Tensor>& bias,
                const Tensor& out, Scratch scratch) const override {
    packed_linear("linear", to, x, weight_, out, scratch, {bias, activations_});
  }

  bool try_fused(const Launcher& to, const Tensor& x, const std::optional<Tensor>& bias,
                 const Tensor& out, Scratch scratch, const LinearFusion& fusion) const override {
    return try_fused_linear(to, x, weight_, out, scratch, {bias, activations_}, fusion);
  }

  void lookup(const Launcher& to, const Tensor& ids, const Tensor& out) const override {
    embedding(to, weight_, ids, out);
  }

 private:
  static CodeMatrix stack(std::vector<HostLinear>& layers) {
    std::vector<CodeMatrix> matrices;
    matrices.reserve(layers.size());
    for (HostLinear& layer : layers)
      matrices.push_back(std::get<CodeMatrix>(std::move(layer.matrix)));
    return stack_rows(std::move(matrices));
  }

  PackedWeight weight_;
  Activations activations_;
};

}  // namespace

std::shared_ptr<const WeightFormat> WeightFormat::place(const Placement& placement,
                                                        std::vector<HostLinear> layers) {
  using Placed = std::shared_ptr<const WeightFormat>;
  return std::visit(Overloaded{[&](const Array&) -> Placed {
                                 return std::make_shared<DenseFormat>(placement, layers);
                               },
                               [&](const CodeMatrix&) -> Placed {
                                 return std::make_shared<PanelFormat>(placement, std::move(layers));
                               }},
                    layers.front().matrix);
}

size_t WeightFormat::least_bytes(const Placement& placement, const HostLinear& layer) {
  const bool on_gpu = placement.context.device().is_cuda();
  return std::visit(
      Overloaded{
          [&](const Array& floats) {
            return floats.view.elements() * size_of(on_gpu ? placement.dtype : floats.view.dtype());
          },
          [](const CodeMatrix& codes) { return codes.rows * codes.columns * codes.bits / 8; }},
      layer.matrix);
}

}  // namespace trine
