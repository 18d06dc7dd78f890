/* The header of version 0.1.0, without its comments. Frozen: see ../../README.md. */
#ifndef TRINE_TRINE_H
#define TRINE_TRINE_H

#include <stddef.h>
#include <stdint.h>

#include "trine/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t trine_status;
enum {
  TRINE_OK = 0,
  TRINE_ERROR_VALUE = 1,
  TRINE_ERROR_TYPE = 2,
  TRINE_ERROR_FILE = 3,
  TRINE_ERROR_MEMORY = 4,
  TRINE_ERROR_DEVICE = 5,
  TRINE_ERROR_STOPPED = 6,
  TRINE_ERROR_OTHER = 7
};

TRINE_API const char* trine_last_error(void);

TRINE_API const char* trine_version(void);

typedef int32_t trine_dtype;
enum {
  TRINE_DTYPE_DEFAULT = 0,
  TRINE_DTYPE_F32 = 1,
  TRINE_DTYPE_F16 = 2,
  TRINE_DTYPE_BF16 = 3,
  TRINE_DTYPE_I8 = 4,
  TRINE_DTYPE_U8 = 5,
  TRINE_DTYPE_I32 = 6,
  TRINE_DTYPE_I64 = 7,
  TRINE_DTYPE_F8_E4M3 = 8
};

typedef int32_t trine_device;
enum { TRINE_DEVICE_DEFAULT = 0, TRINE_DEVICE_CPU = 1, TRINE_DEVICE_CUDA = 2 };

enum { TRINE_MAX_RANK = 8 };

typedef struct trine_tensor {
  size_t struct_size;
  void* data;
  trine_dtype dtype;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides;
  trine_device device;
  int32_t device_index;
} trine_tensor;

typedef struct trine_context trine_context;

typedef struct trine_context_args {
  size_t struct_size;
  trine_device device;
  int32_t device_index;
  void* stream;
  int32_t threads;
  int32_t reserved;
} trine_context_args;

typedef struct trine_context_info {
  size_t struct_size;
  trine_device device;
  int32_t device_index;
  const char* description;
} trine_context_info;

TRINE_API trine_status trine_cuda_device_count(int32_t* count);

TRINE_API trine_status trine_context_create(const trine_context_args* args,
                                            trine_context** context);
TRINE_API void trine_context_destroy(trine_context* context);
TRINE_API trine_status trine_context_get_info(const trine_context* context,
                                              trine_context_info* info);
TRINE_API trine_status trine_context_check(const trine_context* context);

typedef struct trine_cache_write_args {
  size_t struct_size;
  const trine_tensor* k;
  const trine_tensor* v;
  const trine_tensor* k_cache;
  const trine_tensor* v_cache;
  const trine_tensor* slots;
  float k_scale;
  float v_scale;
  const trine_tensor* k_scales;
  const trine_tensor* v_scales;
} trine_cache_write_args;

TRINE_API trine_status trine_cache_write(const trine_context* context,
                                         const trine_cache_write_args* args);

typedef struct trine_attention_args {
  size_t struct_size;
  const trine_tensor* q;
  const trine_tensor* k;
  const trine_tensor* v;
  const trine_tensor* out;
  void* scratch;
  size_t scratch_bytes;
  const trine_tensor* q_starts;
  const trine_tensor* kv_starts;
  const trine_tensor* lse;
  const trine_tensor* sinks;
  const float* scale;
  int64_t window;
  float softcap;
  int32_t causal;
  int32_t batch_invariant;
  int32_t reserved;
} trine_attention_args;

TRINE_API trine_status trine_attention(const trine_context* context,
                                       const trine_attention_args* args);
TRINE_API trine_status trine_attention_scratch(const trine_context* context,
                                               const trine_attention_args* args, size_t* bytes);

typedef struct trine_paged_attention_args {
  size_t struct_size;
  const trine_tensor* q;
  const trine_tensor* k_cache;
  const trine_tensor* v_cache;
  const trine_tensor* page_table;
  const trine_tensor* seq_lens;
  const trine_tensor* out;
  void* scratch;
  size_t scratch_bytes;
  const trine_tensor* q_starts;
  const trine_tensor* lse;
  const trine_tensor* sinks;
  const float* scale;
  int64_t window;
  float softcap;
  int32_t non_causal;
  int32_t batch_invariant;
  int32_t reserved;
  float k_scale;
  float v_scale;
  const trine_tensor* k_scales;
  const trine_tensor* v_scales;
} trine_paged_attention_args;

TRINE_API trine_status trine_paged_attention(const trine_context* context,
                                             const trine_paged_attention_args* args);
TRINE_API trine_status trine_paged_attention_scratch(const trine_context* context,
                                                     const trine_paged_attention_args* args,
                                                     size_t* bytes);

typedef struct trine_merge_attention_args {
  size_t struct_size;
  const trine_tensor* const* outs;
  const trine_tensor* const* lses;
  size_t count;
  const trine_tensor* out;
  const trine_tensor* lse;
} trine_merge_attention_args;

TRINE_API trine_status trine_merge_attention(const trine_context* context,
                                             const trine_merge_attention_args* args);

typedef struct trine_ternary_weight trine_ternary_weight;

typedef int32_t trine_weight_format;
enum {
  TRINE_WEIGHT_TRITS = 0,
  TRINE_WEIGHT_ROW2 = 1,
  TRINE_WEIGHT_HF = 2,
  TRINE_WEIGHT_DENSE = 3,
  TRINE_WEIGHT_QUANTIZE = 4
};

typedef struct trine_ternary_weight_args {
  size_t struct_size;
  const trine_tensor* data;
  trine_weight_format format;
  int32_t reserved;
  const float* scale;
  const trine_tensor* scales;
} trine_ternary_weight_args;

typedef struct trine_ternary_weight_info {
  size_t struct_size;
  int64_t shape[2];
  int64_t scale_shape[2];
  int32_t scale_rank;
  int32_t reserved;
  size_t nbytes;
  trine_device device;
  int32_t device_index;
} trine_ternary_weight_info;

typedef struct trine_ternary_weight_export_args {
  size_t struct_size;
  const trine_tensor* data;
  trine_weight_format format;
  int32_t reserved;
  const trine_tensor* scales;
} trine_ternary_weight_export_args;

TRINE_API trine_status trine_ternary_weight_create(const trine_context* context,
                                                   const trine_ternary_weight_args* args,
                                                   trine_ternary_weight** weight);
TRINE_API trine_status trine_ternary_weight_to(const trine_context* context,
                                               const trine_ternary_weight* source,
                                               trine_ternary_weight** weight);
TRINE_API void trine_ternary_weight_destroy(trine_ternary_weight* weight);
TRINE_API trine_status trine_ternary_weight_get_info(const trine_ternary_weight* weight,
                                                     trine_ternary_weight_info* info);
TRINE_API trine_status trine_ternary_weight_export(const trine_ternary_weight* weight,
                                                   const trine_ternary_weight_export_args* args);

typedef int32_t trine_activations;
enum { TRINE_ACTIVATIONS_FLOAT = 0, TRINE_ACTIVATIONS_INT8 = 1 };

typedef struct trine_ternary_linear_args {
  size_t struct_size;
  const trine_tensor* x;
  const trine_ternary_weight* weight;
  const trine_tensor* out;
  void* scratch;
  size_t scratch_bytes;
  const trine_tensor* bias;
  trine_activations activations;
  int32_t reserved;
} trine_ternary_linear_args;

TRINE_API trine_status trine_ternary_linear(const trine_context* context,
                                            const trine_ternary_linear_args* args);
TRINE_API trine_status trine_ternary_linear_scratch(const trine_context* context,
                                                    const trine_ternary_linear_args* args,
                                                    size_t* bytes);

typedef struct trine_expr trine_expr;

typedef int32_t trine_op;
enum {
  TRINE_OP_CONSTANT = 1,
  TRINE_OP_ARGUMENT = 2,
  TRINE_OP_ASTYPE = 3,
  TRINE_OP_SUM = 4,
  TRINE_OP_MEAN = 5,
  TRINE_OP_MAX = 6,
  TRINE_OP_MIN = 7,
  TRINE_OP_NEG = 8,
  TRINE_OP_ABS = 9,
  TRINE_OP_EXP = 10,
  TRINE_OP_LOG = 11,
  TRINE_OP_SQRT = 12,
  TRINE_OP_RSQRT = 13,
  TRINE_OP_TANH = 14,
  TRINE_OP_SIGMOID = 15,
  TRINE_OP_ERF = 16,
  TRINE_OP_ADD = 17,
  TRINE_OP_SUB = 18,
  TRINE_OP_MUL = 19,
  TRINE_OP_DIV = 20,
  TRINE_OP_POW = 21,
  TRINE_OP_MAXIMUM = 22,
  TRINE_OP_MINIMUM = 23,
  TRINE_OP_LESS = 24,
  TRINE_OP_LESS_EQUAL = 25,
  TRINE_OP_GREATER = 26,
  TRINE_OP_GREATER_EQUAL = 27,
  TRINE_OP_EQUAL = 28,
  TRINE_OP_NOT_EQUAL = 29,
  TRINE_OP_WHERE = 30
};

typedef struct trine_expr_args {
  size_t struct_size;
  trine_op op;
  trine_dtype dtype;
  const trine_expr* a;
  const trine_expr* b;
  const trine_expr* c;
  float constant;
  int32_t argument;
  const int32_t* axes;
  size_t axis_count;
  int32_t keepdims;
  int32_t reserved;
} trine_expr_args;

TRINE_API trine_status trine_expr_create(const trine_expr_args* args, trine_expr** expr);
TRINE_API void trine_expr_destroy(trine_expr* expr);

typedef struct trine_fused trine_fused;

typedef struct trine_fused_args {
  size_t struct_size;
  const char* name;
  size_t argument_count;
  const trine_expr* const* results;
  size_t result_count;
} trine_fused_args;

typedef struct trine_fused_run_args {
  size_t struct_size;
  const trine_fused* fused;
  const trine_tensor* const* arguments;
  const float* numbers;
  size_t argument_count;
  const trine_tensor* const* outputs;
  size_t output_count;
  void* scratch;
  size_t scratch_bytes;
} trine_fused_run_args;

typedef struct trine_fused_result {
  size_t struct_size;
  trine_dtype dtype;
  int32_t rank;
  int64_t shape[TRINE_MAX_RANK];
} trine_fused_result;

TRINE_API trine_status trine_fused_create(const trine_fused_args* args, trine_fused** fused);
TRINE_API void trine_fused_destroy(trine_fused* fused);
TRINE_API trine_status trine_fused_run(const trine_context* context,
                                       const trine_fused_run_args* args);
TRINE_API trine_status trine_fused_run_scratch(const trine_context* context,
                                               const trine_fused_run_args* args, size_t* bytes);
TRINE_API trine_status trine_fused_get_result(const trine_fused_run_args* args, size_t index,
                                              trine_fused_result* result);
TRINE_API trine_status trine_fused_explain(const trine_context* context,
                                           const trine_fused_run_args* args, char* text,
                                           size_t capacity, size_t* length);

typedef struct trine_add_args {
  size_t struct_size;
  const trine_tensor* a;
  const trine_tensor* b;
  const trine_tensor* out;
  void* scratch;
  size_t scratch_bytes;
} trine_add_args;

TRINE_API trine_status trine_add(const trine_context* context, const trine_add_args* args);
TRINE_API trine_status trine_add_scratch(const trine_context* context, const trine_add_args* args,
                                         size_t* bytes);

typedef struct trine_tanh_l1_args {
  size_t struct_size;
  const trine_tensor* x;
  const trine_tensor* target;
  const trine_tensor* y;
  const trine_tensor* diff;
  const trine_tensor* loss;
  void* scratch;
  size_t scratch_bytes;
} trine_tanh_l1_args;

TRINE_API trine_status trine_tanh_l1(const trine_context* context, const trine_tanh_l1_args* args);
TRINE_API trine_status trine_tanh_l1_scratch(const trine_context* context,
                                             const trine_tanh_l1_args* args, size_t* bytes);

typedef struct trine_lsgan_args {
  size_t struct_size;
  const trine_tensor* a;
  const trine_tensor* b;
  const trine_tensor* g;
  const trine_tensor* sq_a;
  const trine_tensor* sq_b;
  const trine_tensor* grad_a;
  const trine_tensor* grad_b;
  void* scratch;
  size_t scratch_bytes;
  const float* label;
} trine_lsgan_args;

TRINE_API trine_status trine_lsgan(const trine_context* context, const trine_lsgan_args* args);
TRINE_API trine_status trine_lsgan_scratch(const trine_context* context,
                                           const trine_lsgan_args* args, size_t* bytes);

typedef struct trine_model trine_model;

typedef struct trine_model_load_args {
  size_t struct_size;
  const char* folder;
  trine_device device;
  int32_t device_index;
  trine_dtype dtype;
  int32_t threads;
  int64_t max_context;
  size_t cache_bytes;
  int32_t (*progress)(void* user, size_t done, size_t total);
  void* user;
} trine_model_load_args;

typedef struct trine_model_info {
  size_t struct_size;
  const char* architecture;
  trine_device device;
  int32_t device_index;
  const char* device_description;
  trine_dtype dtype;
  trine_dtype cache_dtype;
  int64_t vocab;
  int64_t layers;
  int64_t parameters;
  int64_t ternary_parameters;
  int64_t max_context;
  int64_t cache_tokens;
  int64_t step_tokens;
  size_t weight_bytes;
  size_t cache_bytes;
} trine_model_info;

TRINE_API trine_status trine_model_load(const trine_model_load_args* args, trine_model** model);
TRINE_API void trine_model_destroy(trine_model* model);
TRINE_API trine_status trine_model_get_info(const trine_model* model, trine_model_info* info);

typedef struct trine_model_logits_args {
  size_t struct_size;
  const int32_t* tokens;
  size_t token_count;
  float* out;
  size_t out_count;
} trine_model_logits_args;

TRINE_API trine_status trine_model_logits(trine_model* model, const trine_model_logits_args* args);

typedef struct trine_model_score_args {
  size_t struct_size;
  const int32_t* const* sequences;
  const size_t* lengths;
  size_t sequence_count;
  float* out;
  size_t out_count;
} trine_model_score_args;

TRINE_API trine_status trine_model_score(trine_model* model, const trine_model_score_args* args);

typedef struct trine_model_add_args {
  size_t struct_size;
  const int32_t* prompt;
  size_t prompt_length;
  const int64_t* max_tokens;
  float temperature;
  float top_p;
  int64_t top_k;
  const uint64_t* seed;
  int32_t ignore_eos;
  int32_t reserved;
} trine_model_add_args;

typedef int32_t trine_finish;
enum { TRINE_FINISH_NONE = 0, TRINE_FINISH_STOP = 1, TRINE_FINISH_LENGTH = 2 };

typedef struct trine_event {
  size_t struct_size;
  int64_t request;
  int32_t token;
  trine_finish finish;
} trine_event;

TRINE_API trine_status trine_model_add(trine_model* model, const trine_model_add_args* args,
                                       int64_t* request);
TRINE_API trine_status trine_model_step(trine_model* model, size_t* event_count);
TRINE_API trine_status trine_model_get_event(const trine_model* model, size_t index,
                                             trine_event* event);
TRINE_API trine_status trine_model_cancel(trine_model* model, int64_t request);
TRINE_API trine_status trine_model_idle(const trine_model* model, int32_t* idle);

#ifdef __cplusplus
}
#endif

#endif
