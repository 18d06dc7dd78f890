#include <array>
#include <string>

#include "core/check.h"
#include "runtime/backend.h"
#include "trine/attention.h"

namespace trine {

void merge_attention(const Context& context, std::span<const Tensor> outs,
                     std::span<const Tensor> lses, const Tensor& out, const Tensor& lse) {
  static const auto kNames = [] {
    std::array<std::array<std::string, 2>, kMaxMergedParts> names;
    for (int i = 0; i < kMaxMergedParts; ++i) {
      names[i] = {concat("outs[", i, "]"), concat("lses[", i, "]")};
    }
    return names;
  }();
  OpCheck check("merge_attention", context.device());
  if (outs.empty() || outs.size() > kMaxMergedParts) {
    check.fail("outs must hold from 1 to ", kMaxMergedParts, " results, got ", outs.size());
  }
  if (lses.size() != outs.size()) {
    check.fail("lses must hold one for each of the ", outs.size(), " outs, got ", lses.size());
  }
  const Dims& shape = outs[0].shape();
  if (shape.size() < 1 || shape.size() > 4) {
    check.fail("outs[0] must be [..., dim] with at most four axes, got shape ", shape);
  }
  const Dims rows(std::span(shape.begin(), shape.end() - 1));
  constexpr const char* kRowAxes = "the shape of outs[0] without its last axis";

  MergeParams params;
  for (; params.parts < std::ssize(outs); ++params.parts) {
    const int i = params.parts;
    check.floats(kNames[i][0].c_str(), outs[i]);
    check.typed(kNames[i][1].c_str(), lses[i], DType::kF32);
    check.shape(kNames[i][0].c_str(), outs[i], shape, "the shape of outs[0]");
    check.shape(kNames[i][1].c_str(), lses[i], rows, kRowAxes);
    params.outs[i] = heads_of(outs[i]);
    params.lses[i] = head_values_of(lses[i]);
  }
  check.shape("out", out, shape, "the shape of outs[0]");
  check.shape("lse", lse, rows, kRowAxes);
  check.float_output("out", out);
  check.typed_output("lse", lse, DType::kF32);
  if (lse.elements() == 0) return;

  const auto size_from_end = [&](int back) {
    return back <= shape.size() ? shape[shape.size() - back] : 1;
  };
  params.out = heads_of(out);
  params.lse = head_values_of(lse);
  params.rows = lse.elements();
  params.tokens = size_from_end(3);
  params.heads = size_from_end(2);
  params.dim = size_from_end(1);
  Backend::of(context).attention().merge_attention(params);
}

}  // namespace trine
