#include "trine/decoder.h"

#include "c_api/weights.h"

using namespace trine;
using namespace trine::c_api;

namespace {

// An option is a number, or else a tensor with one for each row.
template <class T>
std::variant<T, Tensor> option_of(const Call& call, const char* plural, std::optional<T> number,
                                  const trine_tensor* given, T otherwise) {
  if (given == nullptr) return number.value_or(otherwise);
  if (number) call.fail("give ", plural, " or the number that it replaces, not both");
  return call.tensor(plural, given);
}

}  // namespace

trine_status trine_embedding(const trine_context* context, const trine_embedding_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    visit_weight(call, in, [&](const auto& weight) {
      embedding(on, weight, call.tensor("ids", in.ids), call.tensor("out", in.out));
    });
  });
}

trine_status trine_rms_norm(const trine_context* context, const trine_rms_norm_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    rms_norm(on, call.tensor("x", in.x), call.tensor("weight", in.weight),
             call.tensor("out", in.out),
             {unless_null(in.eps).value_or(RmsNormOptions().eps),
              call.optional_tensor("residual", in.residual), call.optional_tensor("sum", in.sum)});
  });
}

trine_status trine_rope(const trine_context* context, const trine_rope_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    rope(on, call.tensor("q", in.q), call.tensor("k", in.k), call.tensor("positions", in.positions),
         call.tensor("frequencies", in.frequencies), {in.interleaved != 0});
  });
}

trine_status trine_sample(const trine_context* context, const trine_sample_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    sample(on, call.tensor("logits", in.logits), call.tensor("tokens", in.tokens), call.scratch(in),
           {option_of(call, "temperatures", unless_zero(in.temperature), in.temperatures, 0.0F),
            option_of(call, "top_ks", unless_zero(in.top_k), in.top_ks, int64_t{0}),
            option_of(call, "top_ps", unless_zero(in.top_p), in.top_ps, 1.0F),
            option_of(call, "min_ps", unless_zero(in.min_p), in.min_ps, 0.0F),
            option_of(call, "seeds", unless_zero(in.seed), in.seeds, int64_t{0})});
  });
}

trine_status trine_sample_scratch(const trine_context* context, const trine_sample_args* args,
                                  size_t* bytes) {
  return run_query(__func__, context, args, bytes, [](const Call& call, auto& on, const auto& in) {
    return sample_scratch(on, call.tensor("logits", in.logits));
  });
}
