// Programs have these numbers compiled in. A line may be added to a list, and never changed.
#include <gtest/gtest.h>

#include <cstddef>
#include <initializer_list>

#include "trine/trine.h"

namespace {

struct Field {
  const char* name;
  size_t offset, size, pinned_size;
};

// The fields lie end to end and fill the struct: stray bytes in padding would read as new fields.
void expect_layout(const char* type, size_t size, std::initializer_list<Field> fields) {
  size_t end = sizeof(size_t);  // Of struct_size.
  for (const Field& field : fields) {
    EXPECT_EQ(field.offset, end) << type << '.' << field.name;
    EXPECT_EQ(field.size, field.pinned_size) << type << '.' << field.name;
    end += field.pinned_size;
  }
  EXPECT_EQ(size, end) << type;
}

#define F(name, size) \
  Field { #name, offsetof(Struct, name), sizeof(decltype(Struct::name)), size }
#define LAYOUT(type, ...)                                \
  {                                                      \
    using Struct = type;                                 \
    static_assert(offsetof(Struct, struct_size) == 0);   \
    expect_layout(#type, sizeof(Struct), {__VA_ARGS__}); \
  }

TEST(CLayouts, OfStructsAreFrozen) {
  LAYOUT(trine_tensor, F(data, 8), F(dtype, 4), F(rank, 4), F(shape, 8), F(strides, 8),
         F(device, 4), F(device_index, 4));
  LAYOUT(trine_context_args, F(device, 4), F(device_index, 4), F(stream, 8), F(threads, 4),
         F(reserved, 4));
  LAYOUT(trine_context_info, F(device, 4), F(device_index, 4), F(description, 8));
  LAYOUT(trine_cache_write_args, F(k, 8), F(v, 8), F(k_cache, 8), F(v_cache, 8), F(slots, 8),
         F(k_scale, 4), F(v_scale, 4), F(k_scales, 8), F(v_scales, 8), F(padded, 4),
         F(reserved, 4));
  LAYOUT(trine_attention_args, F(q, 8), F(k, 8), F(v, 8), F(out, 8), F(scratch, 8),
         F(scratch_bytes, 8), F(q_starts, 8), F(kv_starts, 8), F(lse, 8), F(sinks, 8), F(scale, 8),
         F(window, 8), F(softcap, 4), F(causal, 4), F(batch_invariant, 4), F(reserved, 4),
         F(window_size, 8), F(alibi_slopes, 8));
  LAYOUT(trine_attention_backward_args, F(forward, 8), F(out_gradient, 8), F(q_gradient, 8),
         F(k_gradient, 8), F(v_gradient, 8), F(scratch, 8), F(scratch_bytes, 8), F(lse_gradient, 8),
         F(sinks_gradient, 8));
  LAYOUT(trine_paged_attention_args, F(q, 8), F(k_cache, 8), F(v_cache, 8), F(page_table, 8),
         F(seq_lens, 8), F(out, 8), F(scratch, 8), F(scratch_bytes, 8), F(q_starts, 8), F(lse, 8),
         F(sinks, 8), F(scale, 8), F(window, 8), F(softcap, 4), F(non_causal, 4),
         F(batch_invariant, 4), F(reserved, 4), F(k_scale, 4), F(v_scale, 4), F(k_scales, 8),
         F(v_scales, 8), F(window_size, 8), F(alibi_slopes, 8), F(tree, 8));
  LAYOUT(trine_merge_attention_args, F(outs, 8), F(lses, 8), F(count, 8), F(out, 8), F(lse, 8));
  LAYOUT(trine_ternary_weight_args, F(data, 8), F(format, 4), F(reserved, 4), F(scale, 8),
         F(scales, 8));
  LAYOUT(trine_ternary_weight_info, F(shape, 16), F(scale_shape, 16), F(scale_rank, 4),
         F(reserved, 4), F(nbytes, 8), F(device, 4), F(device_index, 4));
  LAYOUT(trine_ternary_weight_export_args, F(data, 8), F(format, 4), F(reserved, 4), F(scales, 8));
  LAYOUT(trine_ternary_linear_args, F(x, 8), F(weight, 8), F(out, 8), F(scratch, 8),
         F(scratch_bytes, 8), F(bias, 8), F(activations, 4), F(reserved, 4));
  LAYOUT(trine_int_weight_args, F(bits, 4), F(reserved, 4), F(codes, 8), F(scales, 8),
         F(offsets, 8), F(matrix, 8), F(group, 8));
  LAYOUT(trine_int_weight_info, F(shape, 16), F(scale_shape, 16), F(scale_rank, 4), F(bits, 4),
         F(nbytes, 8), F(device, 4), F(device_index, 4), F(has_offsets, 4), F(reserved, 4));
  LAYOUT(trine_int_weight_export_args, F(codes, 8), F(scales, 8), F(offsets, 8));
  LAYOUT(trine_linear_args, F(x, 8), F(ternary_weight, 8), F(int_weight, 8), F(dense_weight, 8),
         F(out, 8), F(scratch, 8), F(scratch_bytes, 8), F(bias, 8), F(activations, 4),
         F(reserved, 4));
  LAYOUT(trine_expr_args, F(op, 4), F(dtype, 4), F(a, 8), F(b, 8), F(c, 8), F(constant, 4),
         F(argument, 4), F(axes, 8), F(axis_count, 8), F(keepdims, 4), F(reserved, 4));
  LAYOUT(trine_fused_args, F(name, 8), F(argument_count, 8), F(results, 8), F(result_count, 8));
  LAYOUT(trine_fused_run_args, F(fused, 8), F(arguments, 8), F(numbers, 8), F(argument_count, 8),
         F(outputs, 8), F(output_count, 8), F(scratch, 8), F(scratch_bytes, 8));
  LAYOUT(trine_fused_result, F(dtype, 4), F(rank, 4), F(shape, 64));
  LAYOUT(trine_add_args, F(a, 8), F(b, 8), F(out, 8), F(scratch, 8), F(scratch_bytes, 8));
  LAYOUT(trine_tanh_l1_args, F(x, 8), F(target, 8), F(y, 8), F(diff, 8), F(loss, 8), F(scratch, 8),
         F(scratch_bytes, 8));
  LAYOUT(trine_lsgan_args, F(a, 8), F(b, 8), F(g, 8), F(sq_a, 8), F(sq_b, 8), F(grad_a, 8),
         F(grad_b, 8), F(scratch, 8), F(scratch_bytes, 8), F(label, 8));
  LAYOUT(trine_weight_stack_args, F(count, 8), F(ternary_weights, 8), F(int_weights, 8),
         F(dense_weights, 8));
  LAYOUT(trine_weight_stack_info, F(shape, 24), F(nbytes, 8), F(device, 4), F(device_index, 4));
  LAYOUT(trine_grouped_linear_args, F(x, 8), F(weights, 8), F(starts, 8), F(out, 8), F(scratch, 8),
         F(scratch_bytes, 8), F(activations, 4), F(reserved, 4));
  LAYOUT(trine_embedding_args, F(ternary_weight, 8), F(int_weight, 8), F(dense_weight, 8),
         F(ids, 8), F(out, 8));
  LAYOUT(trine_rms_norm_args, F(x, 8), F(weight, 8), F(out, 8), F(eps, 8), F(residual, 8),
         F(sum, 8));
  LAYOUT(trine_rope_args, F(q, 8), F(k, 8), F(positions, 8), F(frequencies, 8), F(interleaved, 4),
         F(reserved, 4));
  LAYOUT(trine_sample_args, F(logits, 8), F(tokens, 8), F(scratch, 8), F(scratch_bytes, 8),
         F(seed, 8), F(top_k, 8), F(temperature, 4), F(top_p, 4), F(min_p, 4), F(reserved, 4),
         F(seeds, 8), F(top_ks, 8), F(temperatures, 8), F(top_ps, 8), F(min_ps, 8));
  LAYOUT(trine_model_load_args, F(folder, 8), F(device, 4), F(device_index, 4), F(dtype, 4),
         F(threads, 4), F(max_context, 8), F(cache_bytes, 8), F(progress, 8), F(user, 8),
         F(quantize, 4), F(draft, 4), F(max_batch, 8), F(no_screen_head, 4), F(batch_invariant, 4));
  LAYOUT(trine_model_info, F(architecture, 8), F(device, 4), F(device_index, 4),
         F(device_description, 8), F(dtype, 4), F(cache_dtype, 4), F(vocab, 8), F(layers, 8),
         F(parameters, 8), F(ternary_parameters, 8), F(max_context, 8), F(cache_tokens, 8),
         F(step_tokens, 8), F(weight_bytes, 8), F(cache_bytes, 8), F(warnings, 8), F(max_batch, 8));
  LAYOUT(trine_model_logits_args, F(tokens, 8), F(token_count, 8), F(out, 8), F(out_count, 8));
  LAYOUT(trine_model_score_args, F(sequences, 8), F(lengths, 8), F(sequence_count, 8), F(out, 8),
         F(out_count, 8));
  LAYOUT(trine_model_add_args, F(prompt, 8), F(prompt_length, 8), F(max_tokens, 8),
         F(temperature, 4), F(top_p, 4), F(top_k, 8), F(seed, 8), F(ignore_eos, 4), F(reserved, 4),
         F(min_p, 4), F(repetition_penalty, 4), F(presence_penalty, 4), F(frequency_penalty, 4),
         F(logit_bias_tokens, 8), F(logit_bias_values, 8), F(logit_bias_count, 8),
         F(stop_token_ids, 8), F(stop_token_count, 8), F(n, 8), F(logprobs, 8),
         F(prompt_logprobs, 8));
  LAYOUT(trine_event, F(request, 8), F(token, 4), F(finish, 4), F(logprobs, 8), F(logprob_count, 8),
         F(prompt_logprobs, 8), F(prompt_logprob_count, 8), F(cached_tokens, 8), F(error, 8));
  EXPECT_EQ(offsetof(trine_token_logprob, logprob), 4);
  EXPECT_EQ(sizeof(trine_token_logprob), 8);
}

void expect_counting(int first, std::initializer_list<int> values) {
  for (const int value : values) EXPECT_EQ(value, first++);
}

TEST(CLayouts, OfEnumsAreFrozen) {
  expect_counting(
      0, {TRINE_OK, TRINE_ERROR_VALUE, TRINE_ERROR_TYPE, TRINE_ERROR_FILE, TRINE_ERROR_MEMORY,
          TRINE_ERROR_DEVICE, TRINE_ERROR_STOPPED, TRINE_ERROR_OTHER});
  expect_counting(
      0, {TRINE_DTYPE_DEFAULT, TRINE_DTYPE_F32, TRINE_DTYPE_F16, TRINE_DTYPE_BF16, TRINE_DTYPE_I8,
          TRINE_DTYPE_U8, TRINE_DTYPE_I32, TRINE_DTYPE_I64, TRINE_DTYPE_F8_E4M3});
  expect_counting(0, {TRINE_DEVICE_DEFAULT, TRINE_DEVICE_CPU, TRINE_DEVICE_CUDA});
  expect_counting(8, {TRINE_MAX_RANK});
  expect_counting(0, {TRINE_WEIGHT_TRITS, TRINE_WEIGHT_ROW2, TRINE_WEIGHT_HF, TRINE_WEIGHT_DENSE,
                      TRINE_WEIGHT_QUANTIZE});
  expect_counting(0, {TRINE_ACTIVATIONS_FLOAT, TRINE_ACTIVATIONS_INT8});
  expect_counting(1,
                  {TRINE_OP_CONSTANT,   TRINE_OP_ARGUMENT, TRINE_OP_ASTYPE,        TRINE_OP_SUM,
                   TRINE_OP_MEAN,       TRINE_OP_MAX,      TRINE_OP_MIN,           TRINE_OP_NEG,
                   TRINE_OP_ABS,        TRINE_OP_EXP,      TRINE_OP_LOG,           TRINE_OP_SQRT,
                   TRINE_OP_RSQRT,      TRINE_OP_TANH,     TRINE_OP_SIGMOID,       TRINE_OP_ERF,
                   TRINE_OP_ADD,        TRINE_OP_SUB,      TRINE_OP_MUL,           TRINE_OP_DIV,
                   TRINE_OP_POW,        TRINE_OP_MAXIMUM,  TRINE_OP_MINIMUM,       TRINE_OP_LESS,
                   TRINE_OP_LESS_EQUAL, TRINE_OP_GREATER,  TRINE_OP_GREATER_EQUAL, TRINE_OP_EQUAL,
                   TRINE_OP_NOT_EQUAL,  TRINE_OP_WHERE});
  expect_counting(31,
                  {TRINE_OP_ARGMAX, TRINE_OP_SIGN, TRINE_OP_ROUND, TRINE_OP_FLOOR, TRINE_OP_CEIL,
                   TRINE_OP_EXPM1, TRINE_OP_LOG1P, TRINE_OP_SIN, TRINE_OP_COS, TRINE_OP_NOT,
                   TRINE_OP_STOP_GRADIENT, TRINE_OP_AND, TRINE_OP_OR, TRINE_OP_CLAMP});
  expect_counting(0, {TRINE_QUANTIZE_NONE, TRINE_QUANTIZE_INT8, TRINE_QUANTIZE_INT4});
  expect_counting(0, {TRINE_DRAFT_NONE, TRINE_DRAFT_LOOKUP});
  expect_counting(0,
                  {TRINE_FINISH_NONE, TRINE_FINISH_STOP, TRINE_FINISH_LENGTH, TRINE_FINISH_ERROR});
}

}  // namespace
