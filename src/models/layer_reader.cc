#include "models/layer_reader.h"

#include <utility>

#include "core/fail.h"
#include "core/params.h"
#include "quant/layer_edits.h"
#include "quant/rounding.h"
#include "quant/ternary_floats.h"

namespace trine {
namespace {

constexpr int kMostExplanations = 3;

// 0 stands for whole rows.
int64_t rounding_group(int64_t columns) {
  constexpr int64_t kLargestGroup = 128;
  for (int64_t group = kLargestGroup; group >= kLeastIntGroup; group /= 2) {
    if (columns % group == 0) return group;
  }
  return 0;
}

StoredCodes rounded(const Array& floats, Quantize quantize) {
  const int bits = quantize == Quantize::kInt4 ? 4 : 8;
  return {"integers", bits, [=](const std::string& what) {
            return round_to_integers(what, floats.view, bits, rounding_group(floats.view.size(1)));
          }};
}

bool is_dense(const HostLinear& layer) { return std::holds_alternative<Array>(layer.matrix); }

}  // namespace

HostLinear LayerReader::read_floats(const std::string& weight, const Array& floats, Search search) {
  // The search could take hours over a matrix that would not fit even at two bits a weight.
  if (search == Search::kNone || static_cast<size_t>(floats.view.elements()) / 4 > available_) {
    return HostLinear::dense(floats);
  }
  HostLinear layer = HostLinear::smallest(floats, search == Search::kPlainTrits);
  if (is_dense(layer) && looks_ternary(floats.view) && near_misses_++ < kMostExplanations) {
    explanations_ += concat(explanations_.empty() ? "" : "\n", checkpoint_.label(weight),
                            " is mostly ternary, but ",
                            quantize_ == Quantize::kNone ? "stays dense" : "becomes integers", ": ",
                            explain_no_trits(floats.view));
  }
  return layer;
}

PlannedLayer LayerReader::plan(const std::string& weight, const Dims& shape, Search search) {
  const StoredTensor& stored = checkpoint_.take_weight(weight, shape);
  std::optional<StoredCodes> codes = stored.codes;
  HostLinear planned = codes ? HostLinear{.matrix = CodeMatrix(), .stored = stored.array}
                             : read_floats(weight, stored.array, search);
  if (!is_dense(planned)) {
    planned.activations = stored.activations;
  } else if (quantize_ != Quantize::kNone) {
    codes = rounded(stored.array, quantize_);
  }
  if (codes) planned.matrix = CodeMatrix{shape[0], shape[1], {}, {}, codes->least_bits};

  const auto finish = [this, weight, &stored, codes](HostLinear& layer) {
    if (codes) layer.matrix = codes->read(checkpoint_.label(weight));
    if (stored.factor != 1) scale_matrix(stored.factor, layer);
    if (!stored.stored_row) return;
    reorder_rows(stored.stored_row, layer);
    if (is_dense(layer)) checkpoint_.release(layer.stored.bytes());
  };
  return {std::move(planned), finish};
}

std::string LayerReader::warnings() const {
  if (near_misses_ <= kMostExplanations) return explanations_;
  return concat(explanations_, "\nThe same goes for ", near_misses_ - kMostExplanations,
                " more of the model's matrices");
}

}  // namespace trine
