#include "ops/decoder_ops.h"
#include "ops/packed_weight.h"

namespace trine {
namespace {

void check_lookup(OpCheck& check, int64_t width, const Tensor& ids, const Tensor& out) {
  check.indices("ids", ids);
  check.rank("ids", ids, 1, "[count]");
  check.shape("out", out, {ids.size(0), width}, kRowAxes);
  check.float_output("out", out);
}

}  // namespace

void embedding(const Launcher& to, const Tensor& table, const Tensor& ids, const Tensor& out) {
  OpCheck check("embedding", to.device());
  check.floats("table", table);
  check.rank("table", table, 2, "[vocab, width]");
  check_lookup(check, table.size(1), ids, out);
  if (out.elements() == 0) return;
  to.launch({EmbeddingParams{rows_of(table), rows_of(out), indices_of(ids)}});
}

void embedding(const Launcher& to, const PackedWeight& table, const Tensor& ids,
               const Tensor& out) {
  OpCheck check("embedding", to.device());
  if (table.device() != to.device()) {
    check.fail("the table must be on ", to.device(), ", got ", table.device());
  }
  check_lookup(check, table.shape()[1], ids, out);
  if (out.elements() == 0) return;
  to.launch({PackedEmbeddingParams{table.panels, rows_of(out), indices_of(ids)}});
}

void embedding(const Context& context, const TernaryWeight& weight, const Tensor& ids,
               const Tensor& out) {
  embedding(Launcher(context), PackedWeight::of(weight), ids, out);
}

void embedding(const Context& context, const IntWeight& weight, const Tensor& ids,
               const Tensor& out) {
  embedding(Launcher(context), PackedWeight::of(weight), ids, out);
}

void embedding(const Context& context, const Tensor& weight, const Tensor& ids, const Tensor& out) {
  embedding(Launcher(context), weight, ids, out);
}

}  // namespace trine
