#include "trine/attention.h"

#include "c_api/call.h"

using namespace trine;
using namespace trine::c_api;

namespace {

template <class Args, class Options>
void read_cache_scales(const Call& call, const Args& in, Options& options) {
  options.k_scale = call.scale("k_scales", in.k_scale == 0 ? nullptr : &in.k_scale, in.k_scales);
  options.v_scale = call.scale("v_scales", in.v_scale == 0 ? nullptr : &in.v_scale, in.v_scales);
}

template <class Options, class Args>
Options shared_options(const Call& call, const Args& in) {
  Options options;
  options.q_starts = call.optional_tensor("q_starts", in.q_starts);
  options.lse = call.optional_tensor("lse", in.lse);
  options.sinks = call.optional_tensor("sinks", in.sinks);
  options.scale = unless_null(in.scale);
  options.window = unless_zero(in.window);
  if (in.window_size != nullptr) options.window_size = {in.window_size[0], in.window_size[1]};
  options.alibi_slopes = call.optional_tensor("alibi_slopes", in.alibi_slopes);
  options.softcap = unless_zero(in.softcap);
  options.batch_invariant = in.batch_invariant != 0;
  return options;
}

AttentionOptions options_of(const Call& call, const trine_attention_args& in) {
  auto options = shared_options<AttentionOptions>(call, in);
  options.causal = in.causal != 0;
  options.kv_starts = call.optional_tensor("kv_starts", in.kv_starts);
  return options;
}

PagedAttentionOptions options_of(const Call& call, const trine_paged_attention_args& in) {
  auto options = shared_options<PagedAttentionOptions>(call, in);
  options.causal = in.non_causal == 0;
  options.tree = call.optional_tensor("tree", in.tree);
  read_cache_scales(call, in, options);
  return options;
}

}  // namespace

trine_status trine_cache_write(const trine_context* context, const trine_cache_write_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    CacheWriteOptions options{.padded = in.padded != 0};
    read_cache_scales(call, in, options);
    cache_write(on, call.tensor("k", in.k), call.tensor("v", in.v),
                call.tensor("k_cache", in.k_cache), call.tensor("v_cache", in.v_cache),
                call.tensor("slots", in.slots), options);
  });
}

trine_status trine_attention(const trine_context* context, const trine_attention_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    attention(on, call.tensor("q", in.q), call.tensor("k", in.k), call.tensor("v", in.v),
              call.tensor("out", in.out), call.scratch(in), options_of(call, in));
  });
}

trine_status trine_attention_scratch(const trine_context* context, const trine_attention_args* args,
                                     size_t* bytes) {
  return run_query(__func__, context, args, bytes, [](const Call& call, auto& on, const auto& in) {
    const Tensor q = call.tensor("q", in.q);
    return attention_scratch(on, q, call.optional_tensor("v", in.v).value_or(q),
                             options_of(call, in));
  });
}

trine_status trine_attention_backward(const trine_context* context,
                                      const trine_attention_backward_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    const trine_attention_args forward = call.read(in.forward, "forward");
    const AttentionGradients gradients{
        .out = call.tensor("out_gradient", in.out_gradient),
        .q = call.tensor("q_gradient", in.q_gradient),
        .k = call.tensor("k_gradient", in.k_gradient),
        .v = call.tensor("v_gradient", in.v_gradient),
        .lse = call.optional_tensor("lse_gradient", in.lse_gradient),
        .sinks = call.optional_tensor("sinks_gradient", in.sinks_gradient)};
    attention_backward(on, call.tensor("q", forward.q), call.tensor("k", forward.k),
                       call.tensor("v", forward.v), call.tensor("out", forward.out), gradients,
                       call.scratch(in), options_of(call, forward));
  });
}

trine_status trine_attention_backward_scratch(const trine_context* context,
                                              const trine_attention_backward_args* args,
                                              size_t* bytes) {
  return run_query(__func__, context, args, bytes, [](const Call& call, auto& on, const auto& in) {
    return attention_backward_scratch(on, call.tensor("q", call.read(in.forward, "forward").q));
  });
}

trine_status trine_paged_attention(const trine_context* context,
                                   const trine_paged_attention_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    paged_attention(on, call.tensor("q", in.q), call.tensor("k_cache", in.k_cache),
                    call.tensor("v_cache", in.v_cache), call.tensor("page_table", in.page_table),
                    call.tensor("seq_lens", in.seq_lens), call.tensor("out", in.out),
                    call.scratch(in), options_of(call, in));
  });
}

trine_status trine_paged_attention_scratch(const trine_context* context,
                                           const trine_paged_attention_args* args, size_t* bytes) {
  return run_query(__func__, context, args, bytes, [](const Call& call, auto& on, const auto& in) {
    const Tensor q = call.tensor("q", in.q);
    return paged_attention_scratch(on, q, call.optional_tensor("v_cache", in.v_cache).value_or(q),
                                   options_of(call, in));
  });
}

trine_status trine_merge_attention(const trine_context* context,
                                   const trine_merge_attention_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    merge_attention(on, call.tensors("outs", in.outs, in.count),
                    call.tensors("lses", in.lses, in.count), call.tensor("out", in.out),
                    call.tensor("lse", in.lse));
  });
}
