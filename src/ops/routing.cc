#include "core/overlap.h"
#include "ops/expert_ops.h"

namespace trine {
namespace {

constexpr const char* kChoiceAxes = "[tokens, chosen]";

template <class T>
T* dense_data(const OpCheck& check, const char* name, const Tensor& tensor, const Dims& shape,
              const char* axes) {
  check.shape(name, tensor, shape, axes);
  if (!is_dense(tensor)) check.fail(name, " must be dense, got strides ", tensor.strides());
  return static_cast<T*>(tensor.data());
}

}  // namespace

void route(const Launcher& to, const Tensor& logits, bool normalised, const Routes& routes) {
  OpCheck check("route", to.device());
  check.typed("logits", logits, DType::kF32);
  check.rank("logits", logits, 2, "[tokens, experts]");
  check.rank("rows", routes.rows, 2, kChoiceAxes);
  const int64_t tokens = logits.size(0);
  const int64_t experts = logits.size(1);
  const int64_t chosen = routes.rows.size(1);
  if (chosen < 1 || chosen > experts || experts > kMaxRoutedExperts || tokens * chosen > 1 << 30) {
    check.fail("cannot choose ", chosen, " of ", experts, " experts for ", tokens, " tokens");
  }
  check.typed_output("shares", routes.shares, DType::kF32);
  check.typed_output("rows", routes.rows, DType::kI32);
  check.typed_output("row_tokens", routes.row_tokens, DType::kI32);
  check.typed_output("starts", routes.starts, DType::kI32);
  const RouteParams params{
      dense_data<float>(check, "logits", logits, {tokens, experts}, "[tokens, experts]"),
      dense_data<float>(check, "shares", routes.shares, {tokens, chosen}, kChoiceAxes),
      dense_data<int32_t>(check, "rows", routes.rows, {tokens, chosen}, kChoiceAxes),
      dense_data<int32_t>(check, "row_tokens", routes.row_tokens, {tokens * chosen}, "[rows]"),
      dense_data<int32_t>(check, "starts", routes.starts, {experts + 1}, "[experts + 1]"),
      static_cast<int>(tokens),
      static_cast<int>(experts),
      static_cast<int>(chosen),
      normalised};
  if (tokens > 0) to.launch({params});
}

void mix(const Launcher& to, const Tensor& results, const Routes& routes, const Tensor& sum) {
  OpCheck check("mix", to.device());
  check.floats("results", results);
  check.typed("shares", routes.shares, DType::kF32);
  check.typed("rows", routes.rows, DType::kI32);
  check.typed_output("sum", sum, DType::kF32);
  check.rank("rows", routes.rows, 2, kChoiceAxes);
  check.rank("sum", sum, 2, "[tokens, width]");
  const Dims choices{sum.size(0), routes.rows.size(1)};
  check.shape("results", results, {choices[0] * choices[1], sum.size(1)}, "[rows, width]");
  const MixParams params{rows_of(results), rows_of(sum),
                         dense_data<float>(check, "shares", routes.shares, choices, kChoiceAxes),
                         dense_data<int32_t>(check, "rows", routes.rows, choices, kChoiceAxes),
                         static_cast<int>(choices[1])};
  if (params.results.step != 1 || params.sum.step != 1) check.fail("rows must be contiguous");
  if (sum.elements() > 0) to.launch({params});
}

}  // namespace trine
