#include "trine/attention.h"

#include <algorithm>
#include <cmath>

#include "ops/cache_checks.h"
#include "ops/decoder_ops.h"
#include "runtime/backend.h"
#include "runtime/training_kernels.h"

namespace trine {
namespace {

int checked_dim(const OpCheck& check, const char* name, const Tensor& tensor, int most) {
  if (tensor.rank() < 3) {
    check.fail(name, " must be [..., tokens, heads, dim], got shape ", tensor.shape());
  }
  const int64_t dim = tensor.size(tensor.rank() - 1);
  if (dim < 1 || dim > most) {
    check.fail("dim, the last axis of ", name, ", must be from 1 to ", most, ", got ", dim);
  }
  return static_cast<int>(dim);
}

int checked_length(const OpCheck& check, const char* what, int64_t length) {
  if (length > kMaxAttentionLength) check.fail(what, " must be at most 2^30, got ", length);
  return static_cast<int>(length);
}

template <class Options>
void set_mask(const OpCheck& check, const Options& options, AttentionParams& params) {
  params.causal = options.causal;
  if (options.window) {
    if (*options.window < 1) check.fail("window must be at least 1, got ", *options.window);
    if (!options.causal) check.fail("window ends at each query's own key, so causal must be true");
    if (options.window_size) check.fail("give window or window_size, but not both");
    params.window = static_cast<int>(std::min(*options.window, kMaxAttentionLength));
  }
  if (!options.window_size) return;
  const auto [back, ahead] = *options.window_size;
  if (back < -1 || ahead < -1) {
    check.fail("each side of a window must be a number of keys, or -1 for no limit, got (", back,
               ", ", ahead, ")");
  }
  const auto reach = [](int64_t keys) {
    constexpr int64_t kAll = kMaxAttentionLength - 1;
    return static_cast<int>(keys < 0 ? kAll : std::min(keys, kAll));
  };
  params.window = reach(back) + 1;
  if (options.causal || (back < 0 && ahead < 0)) return;
  params.causal = true;
  params.ahead = reach(ahead);
}

template <class Options>
void set_softmax(OpCheck& check, const Options& options, int64_t heads, AttentionParams& params) {
  params.batch_invariant = options.batch_invariant;
  params.scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(params.dim)));
  if (!std::isfinite(params.scale)) check.fail("scale must be finite, got ", params.scale);
  if (options.softcap) {
    params.softcap = *options.softcap;
    if (!std::isnormal(params.softcap) || params.softcap < 0) {
      check.fail("softcap must be positive and finite, got ", params.softcap);
    }
  }
  if (options.sinks) {
    check.floats("sinks", *options.sinks);
    check.shape("sinks", *options.sinks, {heads}, "[heads]");
    params.sinks = floats_of(*options.sinks);
  }
  if (const auto& slopes = options.alibi_slopes) {
    check.typed("alibi_slopes", *slopes, DType::kF32);
    check.shape("alibi_slopes", *slopes, {heads}, "[heads]");
    params.alibi_slopes = {static_cast<const float*>(slopes->data()), slopes->stride(0)};
  }
}

// What the ops share, once q, k, v and the indices are declared and their shapes match. It does not
// declare out and the LSE, which the backward pass reads and the others write.
template <class Options>
AttentionParams common_params(OpCheck& check, const Tensor& q, const Tensor& k, const Tensor& v,
                              const Tensor& out, const Options& options) {
  AttentionParams params;
  params.dim = checked_dim(check, "q", q, kMaxKeyDim);
  params.value_dim = checked_dim(check, "v", v, kMaxValueDim);
  const int64_t heads = q.size(q.rank() - 2);
  const int64_t kv_heads = k.size(k.rank() - 2);
  if (kv_heads == 0 || heads % kv_heads != 0) {
    check.fail("the heads of q must be a multiple of the KV heads, got ", heads, " and ", kv_heads);
  }
  set_mask(check, options, params);
  set_softmax(check, options, heads, params);
  checked_length(check, "queries times heads", q.elements() / params.dim);
  check.shape("out", out, with_dim_of(q, v), "the shape of q with the last axis of v");
  if (options.lse) {
    check.shape("lse", *options.lse, Dims(std::span(q.shape().begin(), q.shape().end() - 1)),
                "the shape of q without its last axis");
    params.lse = head_values_of(*options.lse);
  }

  params.q = heads_of(q);
  params.k = heads_of(k);
  params.v = heads_of(v);
  params.out = heads_of(out);
  if (options.q_starts) params.q_starts = indices_of(*options.q_starts);
  params.queries = static_cast<int>(q.size(q.rank() - 3));
  params.kv_heads = static_cast<int>(kv_heads);
  params.group = static_cast<int>(heads / kv_heads);
  params.pages = k.rank() == 4 ? k.size(0) : 1;
  params.page_size = checked_length(check, "the token axis of the keys", k.size(k.rank() - 3));
  params.max_keys = params.page_size;
  return params;
}

void declare_results(OpCheck& check, const Tensor& out, const std::optional<Tensor>& lse) {
  check.float_output("out", out);
  if (lse) check.typed_output("lse", *lse, DType::kF32);
}

void set_sequences(const OpCheck& check, int64_t seqs, AttentionParams& params) {
  params.seqs = checked_length(check, "the number of sequences", seqs);
  checked_length(check, "sequences times heads", seqs * params.kv_heads * params.group);
}

void launch(const Launcher& to, OpCheck& check, AttentionParams params, int64_t seqs,
            Scratch scratch) {
  set_sequences(check, seqs, params);
  const AttentionKernels& kernels = Backend::of(to.context()).attention();
  const size_t needed = kernels.attention_scratch(params.widest_dim(), params.batch_invariant);
  to.launch({params, check.scratch(scratch, needed)});
}

size_t scratch_for(const char* op, const Context& context, const Tensor& q, const Tensor* v,
                   bool batch_invariant) {
  const OpCheck check(op, context.device());
  int dim = checked_dim(check, "q", q, kMaxKeyDim);
  // A v that is wrong in any way is left for the op to refuse.
  if (v != nullptr && v->rank() > 0) {
    dim = static_cast<int>(std::clamp<int64_t>(v->size(v->rank() - 1), dim, kMaxKeyDim));
  }
  return with_alignment_slack(
      Backend::of(context).attention().attention_scratch(dim, batch_invariant));
}

// Returns the number of sequences.
int64_t check_packed(OpCheck& check, const Tensor& q, const Tensor& k,
                     const AttentionOptions& options) {
  if (!options.q_starts || !options.kv_starts) {
    check.fail("a packed batch needs both q_starts and kv_starts, got only ",
               options.q_starts ? "q_starts" : "kv_starts");
  }
  constexpr const char* kKeyAxes = "packed as [tokens, kv_heads, dim]";
  const Tensor& starts = *options.q_starts;
  check.indices("q_starts", starts);
  check.indices("kv_starts", *options.kv_starts);
  check.rank("q", q, 3, "packed as [tokens, heads, dim]");
  check.rank("k", k, 3, kKeyAxes);
  check.shape("k", k, {k.size(0), k.size(1), q.size(2)}, kKeyAxes);
  if (starts.rank() != 1 || starts.size(0) == 0) {
    check.fail("q_starts must be [seqs + 1], got shape ", starts.shape());
  }
  check.shape("kv_starts", *options.kv_starts, starts.shape(), "[seqs + 1]");
  return starts.size(0) - 1;
}

int64_t check_batched(const OpCheck& check, const Tensor& q, const Tensor& k) {
  constexpr const char* kKeyAxes = "[batch, keys, kv_heads, dim]";
  check.rank("q", q, 4, "[batch, queries, heads, dim]");
  check.rank("k", k, 4, kKeyAxes);
  check.shape("k", k, {q.size(0), k.size(1), k.size(2), q.size(3)}, kKeyAxes);
  return q.size(0);
}

// Declares the inputs of unpaged attention, and returns the number of sequences.
int64_t check_unpaged(OpCheck& check, const Tensor& q, const Tensor& k, const Tensor& v,
                      const AttentionOptions& options) {
  check.floats("q", q);
  check.floats("k", k);
  check.typed("v", v, k.dtype());
  const int64_t seqs = options.q_starts || options.kv_starts ? check_packed(check, q, k, options)
                                                             : check_batched(check, q, k);
  check.shape("v", v, with_dim_of(k, v), "the shape of k, but for its last axis");
  return seqs;
}

Indices checked_tree(OpCheck& check, const Tensor& q, const PagedAttentionOptions& options) {
  if (!options.tree) return {};
  check.indices("tree", *options.tree);
  check.shape("tree", *options.tree, {q.size(0)}, "[tokens]");
  if (!options.causal) check.fail("tree refines the causal mask, so causal must be true");
  if (options.window || options.window_size || options.alibi_slopes) {
    check.fail("tree cannot be combined with ", options.alibi_slopes ? "alibi_slopes" : "window",
               ", because a query's place in q is not its position in the text");
  }
  return indices_of(*options.tree);
}

void run_paged(const Launcher& to, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
               const Tensor& page_table, const Tensor& seq_lens, const Tensor& out, Scratch scratch,
               const PagedAttentionOptions& options, bool settled) {
  OpCheck check("paged_attention", to.device());
  check.floats("q", q);
  check_cache(check, k_cache);
  check.typed("k_cache", k_cache, k_cache.dtype());
  check.typed("v_cache", v_cache, k_cache.dtype());
  check.indices("page_table", page_table);
  check.indices("seq_lens", seq_lens);
  check.rank("q", q, 3, "[tokens, heads, dim]");
  check.rank("page_table", page_table, 2, "[seqs, max_pages]");
  check.shape("k_cache", k_cache, {k_cache.size(0), k_cache.size(1), k_cache.size(2), q.size(2)},
              kCacheAxes);
  check.shape("v_cache", v_cache, with_dim_of(k_cache, v_cache), kCacheAxes);
  const int64_t seqs = page_table.size(0);
  check.shape("seq_lens", seq_lens, {seqs}, "[seqs]");
  if (options.q_starts) {
    check.indices("q_starts", *options.q_starts);
    check.shape("q_starts", *options.q_starts, {seqs + 1}, "[seqs + 1]");
  } else if (q.size(0) != seqs) {
    check.fail("without q_starts, q must have one row for each of the ", seqs, " sequences, got ",
               q.size(0));
  }
  const HeadScales k_scale = checked_scales(check, "k_scale", options.k_scale, k_cache);
  const HeadScales v_scale = checked_scales(check, "v_scale", options.v_scale, k_cache);
  const Indices tree = checked_tree(check, q, options);

  AttentionParams params = common_params(check, q, k_cache, v_cache, out, options);
  declare_results(check, out, options.lse);
  if (out.elements() == 0) return;
  params.paged = true;
  params.settled_indices = settled;
  params.batch_invariant |= to.order() != SumOrder::kFree;
  params.only_prefill = to.order() == SumOrder::kPrefill;
  params.page_table = indices_of(page_table);
  params.seq_lens = indices_of(seq_lens);
  params.tree = tree;
  params.k_scale = k_scale;
  params.v_scale = v_scale;
  const int64_t max_pages = std::min(page_table.size(1), kMaxAttentionLength);
  params.max_keys = static_cast<int>(std::min(max_pages * params.page_size, kMaxAttentionLength));
  if (!options.q_starts) {
    params.queries = 1;
    for (Heads* view : {&params.q, &params.out, &params.lse}) {
      view->outer_stride = view->token_stride;
    }
  }
  launch(to, check, params, seqs, scratch);
}

}  // namespace

void paged_attention(const Context& context, const Tensor& q, const Tensor& k_cache,
                     const Tensor& v_cache, const Tensor& page_table, const Tensor& seq_lens,
                     const Tensor& out, Scratch scratch, const PagedAttentionOptions& options) {
  run_paged(context, q, k_cache, v_cache, page_table, seq_lens, out, scratch, options, false);
}

void settled_paged_attention(const Launcher& to, const Tensor& q, const Tensor& k_cache,
                             const Tensor& v_cache, const Tensor& page_table,
                             const Tensor& seq_lens, const Tensor& out, Scratch scratch,
                             const PagedAttentionOptions& options) {
  run_paged(to, q, k_cache, v_cache, page_table, seq_lens, out, scratch, options, true);
}

void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Tensor& out, Scratch scratch, const AttentionOptions& options) {
  OpCheck check("attention", context.device());
  const int64_t seqs = check_unpaged(check, q, k, v, options);
  AttentionParams params = common_params(check, q, k, v, out, options);
  declare_results(check, out, options.lse);
  if (out.elements() == 0) return;
  if (options.kv_starts) params.kv_starts = indices_of(*options.kv_starts);
  launch(context, check, params, seqs, scratch);
}

void attention_backward(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& out, const AttentionGradients& gradients, Scratch scratch,
                        const AttentionOptions& options) {
  OpCheck check("attention_backward", context.device());
  const int64_t seqs = check_unpaged(check, q, k, v, options);
  if (!options.lse) check.fail("lse is required: ask the forward call for it");
  AttentionBackwardParams params;
  params.forward = common_params(check, q, k, v, out, options);
  if (options.kv_starts) params.forward.kv_starts = indices_of(*options.kv_starts);
  check.floats("out", out);
  check.typed("lse", *options.lse, DType::kF32);
  check.floats("the gradient of out", gradients.out);
  check.shape("the gradient of out", gradients.out, out.shape(), "the shape of out");
  params.out_gradient = heads_of(gradients.out);
  if (gradients.lse) {
    check.typed("the gradient of lse", *gradients.lse, DType::kF32);
    check.shape("the gradient of lse", *gradients.lse, options.lse->shape(), "the shape of lse");
    params.lse_gradient = head_values_of(*gradients.lse);
  }
  const auto output = [&](const char* name, const Tensor& gradient, const Tensor& of) {
    check.shape(name, gradient, of.shape(), "shaped like that tensor");
    check.float_output(name, gradient);
    return of.rank() == 1 ? head_values_of(gradient) : heads_of(gradient);
  };
  params.q_gradient = output("the gradient of q", gradients.q, q);
  params.k_gradient = output("the gradient of k", gradients.k, k);
  params.v_gradient = output("the gradient of v", gradients.v, v);
  if (gradients.sinks) {
    if (!options.sinks) check.fail("the gradient of sinks is asked for, but there are no sinks");
    params.sinks_gradient = output("the gradient of sinks", *gradients.sinks, *options.sinks);
  }
  set_sequences(check, seqs, params.forward);
  BackwardKernels& kernels = Backend::of(context).backward();
  const size_t needed = kernels.attention_backward_scratch(params.rows(), params.forward.dim);
  kernels.attention_backward(params, check.scratch(scratch, needed));
}

size_t attention_backward_scratch(const Context& context, const Tensor& q) {
  const OpCheck check("attention_backward", context.device());
  const int dim = checked_dim(check, "q", q, kMaxKeyDim);
  const int rows = checked_length(check, "queries times heads", q.elements() / dim);
  return with_alignment_slack(
      Backend::of(context).backward().attention_backward_scratch(rows, dim));
}

size_t attention_scratch(const Context& context, const Tensor& q, const AttentionOptions& options) {
  return scratch_for("attention", context, q, nullptr, options.batch_invariant);
}

size_t attention_scratch(const Context& context, const Tensor& q, const Tensor& v,
                         const AttentionOptions& options) {
  return scratch_for("attention", context, q, &v, options.batch_invariant);
}

size_t paged_attention_scratch(const Context& context, const Tensor& q,
                               const PagedAttentionOptions& options) {
  return scratch_for("paged_attention", context, q, nullptr, options.batch_invariant);
}

size_t paged_attention_scratch(const Context& context, const Tensor& q, const Tensor& v_cache,
                               const PagedAttentionOptions& options) {
  return scratch_for("paged_attention", context, q, &v_cache, options.batch_invariant);
}

}  // namespace trine
