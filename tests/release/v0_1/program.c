/* The C interface of version 0.1, given the scripted model's folder. Frozen: see README.md. */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "trine/trine.h"

#define CHECK(...) check(__VA_ARGS__, __LINE__, #__VA_ARGS__)
#define OK(...) check((__VA_ARGS__) == TRINE_OK, __LINE__, #__VA_ARGS__)

/* A pointer to a struct with these fields. Garbage follows it, where a later version has more
 * fields. The library must neither read that nor, as INTACT checks, write it. */
#define GARBAGE "Not part of the struct"
#define NEW(type, ...)           \
  ((type*)&(struct {             \
    type fields;                 \
    char after[sizeof(GARBAGE)]; \
  }){{.struct_size = sizeof(type), __VA_ARGS__}, GARBAGE})
#define INTACT(pointer) (strcmp((const char*)((pointer) + 1), GARBAGE) == 0)

#define TENSOR(type, values, ...)                                  \
  NEW(trine_tensor, .data = (values), .dtype = TRINE_DTYPE_##type, \
      .rank = sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t),  \
      .shape = (int64_t[]){__VA_ARGS__})
#define SCALAR(value) NEW(trine_tensor, .data = (value), .dtype = TRINE_DTYPE_F32)

/* Asks for an op's scratch, and runs the op. */
#define RUN(op, args)                                        \
  do {                                                       \
    OK(op##_scratch(context, args, &(args)->scratch_bytes)); \
    (args)->scratch = malloc((args)->scratch_bytes);         \
    OK(op(context, args));                                   \
    free((args)->scratch);                                   \
  } while (0)

static trine_context* context;

static void check(int holds, int line, const char* condition) {
  if (holds) return;
  printf("program.c:%d: %s\nlast error: %s\n", line, condition, trine_last_error());
  exit(1);
}

static int near(float actual, double expected) { return fabs(actual - expected) < 1e-4; }

/* There is one head of one channel, so a result is a weighted mean of the values. */
static void use_attention(void) {
  float q = 1, k[] = {0, 1, 2}, v[] = {4, 8, 16}, sink = 0, half = 0.5F, two = 2, out, lse;
  int32_t q_starts[] = {0, 1}, kv_starts[] = {0, 3}, table[] = {1, 0}, length = 3;
  int64_t slots[] = {2, 3, 0};
  uint8_t k_pages[4], v_pages[4];
  const double a = exp(2 * tanh(0.25)), b = exp(2 * tanh(0.5)), e = exp(1);

  trine_attention_args* unpaged =
      NEW(trine_attention_args, .q = TENSOR(F32, &q, 1, 1, 1), .k = TENSOR(F32, k, 3, 1, 1),
          .v = TENSOR(F32, v, 3, 1, 1), .out = TENSOR(F32, &out, 1, 1, 1),
          .q_starts = TENSOR(I32, q_starts, 2), .kv_starts = TENSOR(I32, kv_starts, 2),
          .lse = TENSOR(F32, &lse, 1, 1), .sinks = TENSOR(F32, &sink, 1), .scale = &half,
          .window = 2, .softcap = 2, .causal = 1, .batch_invariant = 1);
  RUN(trine_attention, unpaged);
  CHECK(near(out, (8 * a + 16 * b) / (a + b + 1)) && near(lse, log(a + b + 1)));

  /* The write and the read give each scale in a different form. */
  const trine_cache_write_args* write =
      NEW(trine_cache_write_args, .k = unpaged->k, .v = unpaged->v,
          .k_cache = TENSOR(F8_E4M3, k_pages, 2, 2, 1, 1),
          .v_cache = TENSOR(F8_E4M3, v_pages, 2, 2, 1, 1), .slots = TENSOR(I64, slots, 3),
          .k_scale = half, .v_scales = SCALAR(&two));
  OK(trine_cache_write(context, write));
  trine_paged_attention_args* paged =
      NEW(trine_paged_attention_args, .q = unpaged->q, .k_cache = write->k_cache,
          .v_cache = write->v_cache, .page_table = TENSOR(I32, table, 1, 2),
          .seq_lens = TENSOR(I32, &length, 1), .out = unpaged->out, .q_starts = unpaged->q_starts,
          .lse = unpaged->lse, .sinks = unpaged->sinks, .scale = &half, .window = 2, .softcap = 2,
          .batch_invariant = 1, .k_scales = SCALAR(&half), .v_scale = two);
  out = lse = 0;
  RUN(trine_paged_attention, paged);
  CHECK(near(out, (8 * a + 16 * b) / (a + b + 1)) && near(lse, log(a + b + 1)));
  paged->non_causal = 1;
  paged->window = 0;
  RUN(trine_paged_attention, paged);
  CHECK(near(out, (4 + 8 * a + 16 * b) / (a + b + 2)));

  const trine_tensor* outs[] = {TENSOR(F32, v, 1, 1, 1), TENSOR(F32, v + 1, 1, 1, 1)};
  const trine_tensor* lses[] = {TENSOR(F32, k, 1, 1), TENSOR(F32, k + 1, 1, 1)};
  OK(trine_merge_attention(context, NEW(trine_merge_attention_args, .outs = outs, .lses = lses,
                                        .count = 2, .out = paged->out, .lse = paged->lse)));
  CHECK(near(out, (4 + 8 * e) / (1 + e)) && near(lse, log(1 + e)));
}

static void use_ternary(void) {
  int8_t trits[] = {1, -1, 0, 1, 0, 0, -1, -1, 1, 1, 1, 1, -1, 0, 0, 0};
  uint8_t row2[] = {0x49, 0xA0, 0x55, 0x02}, hf[] = {0x26, 0x64, 0x61, 0x62}, bytes[4];
  float dense[16], x[] = {127, 2.25F, 4, 8}, bias[] = {1, 2, 3, 4}, out[4], two = 2;
  for (int i = 0; i < 16; ++i) dense[i] = 2.0F * trits[i];

  const trine_ternary_weight_args* forms[] = {
      NEW(trine_ternary_weight_args, .data = TENSOR(I8, trits, 4, 4), .format = TRINE_WEIGHT_TRITS,
          .scale = &two),
      NEW(trine_ternary_weight_args, .data = TENSOR(U8, row2, 4, 1), .format = TRINE_WEIGHT_ROW2,
          .scales = SCALAR(&two)),
      NEW(trine_ternary_weight_args, .data = TENSOR(U8, hf, 1, 4), .format = TRINE_WEIGHT_HF,
          .scale = &two),
      NEW(trine_ternary_weight_args, .data = TENSOR(F32, dense, 4, 4),
          .format = TRINE_WEIGHT_DENSE),
      NEW(trine_ternary_weight_args, .data = TENSOR(F32, dense, 4, 4),
          .format = TRINE_WEIGHT_QUANTIZE)};
  trine_ternary_weight *made, *weight;
  for (int i = 0; i < 5; ++i) {
    const double scale = forms[i]->format == TRINE_WEIGHT_QUANTIZE ? 20.0 / 16 : 2;
    OK(trine_ternary_weight_create(context, forms[i], &made));
    OK(trine_ternary_weight_to(context, made, &weight));
    trine_ternary_weight_destroy(made);

    trine_ternary_weight_info* info = NEW(trine_ternary_weight_info, .scale_rank = -1);
    OK(trine_ternary_weight_get_info(weight, info));
    CHECK(INTACT(info) && info->shape[0] == 4 && info->shape[1] == 4 && info->scale_rank == 0);
    CHECK(info->nbytes >= 4 && info->device == TRINE_DEVICE_CPU && info->device_index == 0);
    OK(trine_ternary_weight_export(
        weight, NEW(trine_ternary_weight_export_args, .data = TENSOR(U8, bytes, 4, 1),
                    .format = TRINE_WEIGHT_ROW2, .scales = SCALAR(out))));
    CHECK(memcmp(bytes, row2, 4) == 0 && near(out[0], scale));

    trine_ternary_linear_args* linear =
        NEW(trine_ternary_linear_args, .x = TENSOR(F32, x, 4), .weight = weight,
            .out = TENSOR(F32, out, 4), .activations = TRINE_ACTIVATIONS_FLOAT);
    RUN(trine_ternary_linear, linear);
    CHECK(near(out[0], scale * 132.75) && near(out[1], scale * -12));
    linear->bias = TENSOR(F32, bias, 4);
    linear->activations = TRINE_ACTIVATIONS_INT8;
    RUN(trine_ternary_linear, linear);
    CHECK(near(out[0], scale * 133 + 1) && near(out[3], scale * -127 + 4));
    trine_ternary_weight_destroy(weight);
  }

  const trine_ternary_weight_args* floats = NEW(trine_ternary_weight_args, .data = forms[3]->data);
  CHECK(trine_ternary_weight_create(context, floats, &made) == TRINE_ERROR_TYPE && !made);
}

/* The only element of a formula of a tensor and a number, 3. */
static float evaluate(const trine_expr_args* formula, const trine_tensor* tensor) {
  trine_expr* expr;
  trine_fused* fused;
  float numbers[] = {0, 3}, out;
  OK(trine_expr_create(formula, &expr));
  const trine_expr* results[] = {expr};
  OK(trine_fused_create(NEW(trine_fused_args, .name = "formula", .argument_count = 2,
                            .results = results, .result_count = 1),
                        &fused));
  trine_expr_destroy(expr);

  const trine_tensor* arguments[] = {tensor, NULL};
  trine_fused_run_args* call = NEW(trine_fused_run_args, .fused = fused, .arguments = arguments,
                                   .numbers = numbers, .argument_count = 2);
  trine_fused_result* result = NEW(trine_fused_result, .rank = -1);
  OK(trine_fused_get_result(call, 0, result));
  CHECK(INTACT(result) && result->rank == 1 && result->shape[0] == 1);
  CHECK(result->dtype == (formula->dtype ? formula->dtype : TRINE_DTYPE_F32));
  char text[4];
  size_t length;
  OK(trine_fused_explain(context, call, text, sizeof(text), &length));
  CHECK(strlen(text) == 3 && length > 3);

  const trine_tensor* outputs[] = {TENSOR(F32, &out, 1)};
  call->outputs = outputs;
  call->output_count = 1;
  RUN(trine_fused_run, call);
  trine_fused_destroy(fused);
  return out;
}

static void use_fused(void) {
  trine_expr *a, *b, *c;
  OK(trine_expr_create(NEW(trine_expr_args, .op = TRINE_OP_ARGUMENT, .argument = 0), &a));
  OK(trine_expr_create(NEW(trine_expr_args, .op = TRINE_OP_ARGUMENT, .argument = 1), &b));
  OK(trine_expr_create(NEW(trine_expr_args, .op = TRINE_OP_CONSTANT, .constant = 7), &c));

  /* The tables follow the order of the ops' numbers. */
  float x[] = {2, 3, 4}, rounded = 1.003F, zero = 0;
  const double reduced[] = {6, 3, 4, 2};
  for (trine_op op = TRINE_OP_SUM; op <= TRINE_OP_MIN; ++op) {
    const trine_tensor* ends =
        NEW(trine_tensor, .data = x, .dtype = TRINE_DTYPE_F32, .rank = 1, .shape = (int64_t[]){2},
            .strides = (int64_t[]){2}, .device = TRINE_DEVICE_CPU);
    const trine_expr_args* formula = NEW(trine_expr_args, .op = op, .a = a, .axes = (int32_t[]){-1},
                                         .axis_count = 1, .keepdims = 1);
    CHECK(near(evaluate(formula, ends), reduced[op - TRINE_OP_SUM]));
  }
  const double unary[] = {-2,    2, exp(2), log(2), sqrt(2), sqrt(0.5), tanh(2), 1 / (1 + exp(-2)),
                          erf(2)};
  for (trine_op op = TRINE_OP_NEG; op <= TRINE_OP_ERF; ++op) {
    const float actual = evaluate(NEW(trine_expr_args, .op = op, .a = a), TENSOR(F32, x, 1));
    CHECK(near(actual, unary[op - TRINE_OP_NEG]));
  }
  for (int i = 0; i < 3; ++i) {
    const double n = x[i];
    const double binary[] = {n + 3,   n - 3,  n * 3,   n / 3,  n * n * n, fmax(n, 3), fmin(n, 3),
                             (n < 3), n <= 3, (n > 3), n >= 3, n == 3,    n != 3};
    for (trine_op op = TRINE_OP_ADD; op <= TRINE_OP_NOT_EQUAL; ++op) {
      const trine_expr_args* formula = NEW(trine_expr_args, .op = op, .a = a, .b = b);
      CHECK(near(evaluate(formula, TENSOR(F32, x + i, 1)), binary[op - TRINE_OP_ADD]));
    }
  }
  const trine_expr_args* where = NEW(trine_expr_args, .op = TRINE_OP_WHERE, .a = a, .b = b, .c = c);
  CHECK(evaluate(where, TENSOR(F32, x, 1)) == 3 && evaluate(where, TENSOR(F32, &zero, 1)) == 7);
  trine_expr_args* cast =
      NEW(trine_expr_args, .op = TRINE_OP_ASTYPE, .a = a, .dtype = TRINE_DTYPE_BF16);
  CHECK(evaluate(cast, TENSOR(F32, &rounded, 1)) == 1);
  cast->dtype = TRINE_DTYPE_F16;
  CHECK(evaluate(cast, TENSOR(F32, &rounded, 1)) == 1 + 3.0F / 1024);
  trine_expr_destroy(a);
  trine_expr_destroy(b);
  trine_expr_destroy(c);
}

static void use_named_formulas(void) {
  float a = 2, b = 5, g = 3, label = 0.5F, out[4];
  trine_add_args* add = NEW(trine_add_args, .a = SCALAR(&a), .b = SCALAR(&b), .out = SCALAR(out));
  RUN(trine_add, add);
  CHECK(out[0] == 7);
  trine_tanh_l1_args* l1 = NEW(trine_tanh_l1_args, .x = add->a, .target = add->b, .y = SCALAR(out),
                               .diff = SCALAR(out + 1), .loss = SCALAR(out + 2));
  RUN(trine_tanh_l1, l1);
  CHECK(near(out[0], tanh(2)) && near(out[1], tanh(2) - 5) && near(out[2], 5 - tanh(2)));
  trine_lsgan_args* gan =
      NEW(trine_lsgan_args, .a = add->a, .b = add->b, .g = SCALAR(&g), .sq_a = SCALAR(out),
          .sq_b = SCALAR(out + 1), .grad_a = SCALAR(out + 2), .grad_b = SCALAR(out + 3),
          .label = &label);
  RUN(trine_lsgan, gan);
  CHECK(near(out[0], 2.25) && near(out[1], 20.25) && near(out[2], 4.5) && near(out[3], 13.5));
}

/* Runs one request to its end, and gives its tokens as the digits of a number in base 1000. */
static int64_t generate(trine_model* model, const trine_model_add_args* args, trine_finish finish) {
  int64_t request, tokens = 0;
  trine_event* event = NEW(trine_event, .finish = TRINE_FINISH_NONE);
  OK(trine_model_add(model, args, &request));
  for (int32_t idle = 0; !idle;) {
    size_t count;
    OK(trine_model_step(model, &count));
    for (size_t i = 0; i < count; ++i) {
      CHECK(event->finish == TRINE_FINISH_NONE);
      OK(trine_model_get_event(model, i, event));
      CHECK(INTACT(event) && event->request == request);
      if (event->token != -1) tokens = 1000 * tokens + event->token;
    }
    OK(trine_model_idle(model, &idle));
  }
  CHECK(event->finish == finish);
  return tokens;
}

static int32_t stop_if_asked(void* asked, size_t done, size_t total) {
  CHECK(done <= total);
  return *(int32_t*)asked;
}

static void use_engine(const char* folder) {
  trine_model* model;
  CHECK(trine_model_load(NEW(trine_model_load_args, .folder = "absent"), &model) ==
        TRINE_ERROR_FILE);
  int32_t stop = 1;
  const trine_model_load_args* load =
      NEW(trine_model_load_args, .folder = folder, .device = TRINE_DEVICE_CPU,
          .dtype = TRINE_DTYPE_F32, .threads = 1, .max_context = 64, .cache_bytes = 1 << 20,
          .progress = stop_if_asked, .user = &stop);
  CHECK(trine_model_load(load, &model) == TRINE_ERROR_STOPPED && !model);
  stop = 0;
  OK(trine_model_load(load, &model));

  trine_model_info* info = NEW(trine_model_info, .vocab = -1);
  OK(trine_model_get_info(model, info));
  CHECK(INTACT(info) && strcmp(info->architecture, "LlamaForCausalLM") == 0);
  CHECK(info->device == TRINE_DEVICE_CPU && info->device_index == 0 && *info->device_description);
  CHECK(info->dtype == TRINE_DTYPE_F32 && info->cache_dtype == TRINE_DTYPE_F32);
  CHECK(info->vocab == 260 && info->layers == 1 && info->max_context == 64);
  CHECK(info->parameters > 2 * 260 * 260 && info->ternary_parameters <= info->parameters);
  CHECK(info->cache_tokens >= 64 && info->step_tokens > 0);
  CHECK(info->weight_bytes > 0 && info->cache_bytes > 0 && info->cache_bytes <= 1 << 20);

  const double peak = 1 / sqrt(1.0 / 260 + 1e-6), total = log(exp(peak) + 259);
  const int32_t ids[] = {67, 68, 67};
  float out[260];
  OK(trine_model_logits(model, NEW(trine_model_logits_args, .tokens = ids, .token_count = 1,
                                   .out = out, .out_count = 260)));
  CHECK(near(out[67], 0) && near(out[68], peak));
  const int32_t* sequences[] = {ids, ids + 1};
  OK(trine_model_score(
      model, NEW(trine_model_score_args, .sequences = sequences, .lengths = (size_t[]){2, 2},
                 .sequence_count = 2, .out = out, .out_count = 2)));
  CHECK(near(out[0], peak - total) && near(out[1], -total));

  const int64_t four = 4, script = 68069257087;
  uint64_t seed = 7;
  trine_model_add_args* add = NEW(trine_model_add_args, .prompt = ids, .prompt_length = 1);
  CHECK(generate(model, add, TRINE_FINISH_STOP) == 68069);
  /* At this temperature every token is about as likely as any other, unless a filter keeps one. */
  add = NEW(trine_model_add_args, .prompt = ids, .prompt_length = 1, .max_tokens = &four,
            .temperature = 100, .seed = &seed, .ignore_eos = 1);
  const int64_t drawn = generate(model, add, TRINE_FINISH_LENGTH);
  CHECK(drawn != script && generate(model, add, TRINE_FINISH_LENGTH) == drawn);
  add->top_k = 1;
  CHECK(generate(model, add, TRINE_FINISH_LENGTH) == script);
  add->top_k = 0;
  add->top_p = 0.001F;
  CHECK(generate(model, add, TRINE_FINISH_LENGTH) == script);

  int64_t request;
  int32_t idle;
  OK(trine_model_add(model, add, &request));
  OK(trine_model_cancel(model, request));
  OK(trine_model_idle(model, &idle));
  CHECK(idle == 1);
  trine_model_destroy(model);
}

int main(int count, char** arguments) {
  int major, minor, patch;
  int32_t gpus = -1;
  CHECK(count == 2 && sscanf(trine_version(), "%d.%d.%d", &major, &minor, &patch) == 3);
  OK(trine_cuda_device_count(&gpus));
  CHECK(gpus >= 0);
  CHECK(trine_context_check(NULL) == TRINE_ERROR_VALUE && *trine_last_error());

  OK(trine_context_create(NEW(trine_context_args, .device = TRINE_DEVICE_DEFAULT, .threads = 1),
                          &context));
  trine_context_info* info = NEW(trine_context_info, .device_index = -1);
  OK(trine_context_get_info(context, info));
  CHECK(INTACT(info) && info->device == TRINE_DEVICE_CPU && *info->description);
  use_attention();
  use_ternary();
  use_fused();
  use_named_formulas();
  OK(trine_context_check(context));
  trine_context_destroy(context);
  use_engine(arguments[1]);
  return 0;
}
