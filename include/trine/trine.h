/* trine's C interface, in C99. It is the only one of trine's headers with a stable ABI.
 *
 * Calls. A function that can fail returns a status, and trine_last_error() then has the message.
 * Arguments are checked before anything is written, except that a function that makes a handle sets
 * it to NULL first. Of what a call is given, only a context's stream is kept afterwards, although
 * on a GPU the tensors' data and the scratch must stay valid until the queued work has run. The
 * destroy functions accept NULL.
 *
 * Structs. Zero a struct, set struct_size to its sizeof, and then set the fields that you need. 0
 * or NULL selects a field's default. Where 0 is a valid value but not the default, the field is a
 * pointer to the value. A field with no default is marked as required.
 *
 * Versions. Later versions add values to enums, and add fields only at the end of a struct. Structs
 * have no padding, and refer to each other only by pointer. If your struct_size is smaller than the
 * library's, the missing fields take their defaults. If it is larger, the fields that the library
 * does not know must be zero in a struct that it reads, and are set to zero in one that it fills.
 *
 * Scratch. Most ops take a workspace from the caller, on the context's device. It need not be
 * initialised or aligned. An op's _scratch function takes the same struct as the op, and returns a
 * size that is enough for these shapes and any smaller ones. For that query the outputs may be left
 * out, and the tensors need no data. */
#ifndef TRINE_TRINE_H
#define TRINE_TRINE_H

#include <stddef.h>
#include <stdint.h>

#include "trine/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming) */

/* ---- Errors ---- */

typedef int32_t trine_status;
enum {
  TRINE_OK = 0,
  TRINE_ERROR_VALUE = 1,   /* A wrong pointer, shape, device, index, option or file contents. */
  TRINE_ERROR_TYPE = 2,    /* A wrong dtype. */
  TRINE_ERROR_FILE = 3,    /* A file that is missing, unreadable or cut off. */
  TRINE_ERROR_MEMORY = 4,  /* Too little memory. */
  TRINE_ERROR_DEVICE = 5,  /* The GPU, its driver or one of its libraries failed or is absent. */
  TRINE_ERROR_STOPPED = 6, /* A callback asked to stop. */
  TRINE_ERROR_OTHER = 7
};

/* The message of this thread's last failed call, or "". It is valid until the thread's next
 * failure. */
TRINE_API const char* trine_last_error(void);

/* The version of the library that is loaded, as "major.minor.patch". */
TRINE_API const char* trine_version(void);

/* ---- Tensors ---- */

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
  TRINE_DTYPE_F8_E4M3 = 8 /* float8_e4m3fn: no infinity, and a largest value of 448. */
};

typedef int32_t trine_device;
enum { TRINE_DEVICE_DEFAULT = 0, TRINE_DEVICE_CPU = 1, TRINE_DEVICE_CUDA = 2 };

enum { TRINE_MAX_RANK = 8 };

/* A strided view of memory that the caller owns. */
typedef struct trine_tensor {
  size_t struct_size;
  void* data;        /* The element at index 0. An input's data is never written. */
  trine_dtype dtype; /* Required. */
  int32_t rank;
  const int64_t* shape;   /* Required unless rank is 0. */
  const int64_t* strides; /* Counted in elements. By default contiguous and row-major. */
  trine_device device;    /* By default the CPU. */
  int32_t device_index;   /* Which GPU. */
} trine_tensor;

/* ---- Contexts ---- */

/* Where ops run: a device, with its CUDA stream or its number of CPU threads. Make one context for
 * each stream. Host threads may share a context. */
typedef struct trine_context trine_context;

typedef struct trine_context_args {
  size_t struct_size;
  trine_device device; /* By default the CPU. */
  int32_t device_index;
  void* stream;     /* The cudaStream_t that ops are queued on. */
  int32_t threads;  /* The number of CPU threads. By default one for each usable core. */
  int32_t reserved; /* Must be 0, like every field of this name. */
} trine_context_args;

typedef struct trine_context_info {
  size_t struct_size;
  trine_device device;
  int32_t device_index;
  /* A human-readable description of the hardware and its kernels. The context owns the string. */
  const char* description;
} trine_context_info;

/* Counts the usable NVIDIA GPUs. There are 0 without a driver, or in a build without CUDA. */
TRINE_API trine_status trine_cuda_device_count(int32_t* count);

TRINE_API trine_status trine_context_create(const trine_context_args* args,
                                            trine_context** context);
TRINE_API void trine_context_destroy(trine_context* context);
TRINE_API trine_status trine_context_get_info(const trine_context* context,
                                              trine_context_info* info);
/* Waits for the device, and fails if a kernel has met an out-of-range index since the last check.
 * This is how GPU ops report such indices, because the host never reads them. CPU ops fail at
 * once. */
TRINE_API trine_status trine_context_check(const trine_context* context);

/* ---- Attention ----
 *
 * A KV cache has the logical shape [pages, page_size, kv_heads, dim]. To use another memory layout,
 * pass a view of that shape with other strides. Float tensors are f32, f16 or bf16, and a cache may
 * also be fp8. Index tensors are int32 or int64. With grouped-query attention (GQA), query head h
 * reads KV head h / (heads / kv_heads). The head size, dim, is at most 576. That of V may differ,
 * and is at most 512. A query that attends to no key gives an output of 0. */

/* Writes new keys and values into a paged cache. */
typedef struct trine_cache_write_args {
  size_t struct_size;
  const trine_tensor* k;       /* Required: [tokens, kv_heads, dim]. */
  const trine_tensor* v;       /* Required: like k, but for its dim. */
  const trine_tensor* k_cache; /* Required. */
  const trine_tensor* v_cache; /* Required. */
  /* Required: [tokens]. Each token goes to the slot page * page_size + offset. A token with a
   * negative slot is skipped, and the other slots must be distinct. */
  const trine_tensor* slots;
  /* An fp8 cache stores x / scale, saturated at -448 and 448. Give each scale either as a number
   * (k_scale, by default 1) or as an f32 tensor of shape [] or [kv_heads] (k_scales). */
  float k_scale;
  float v_scale;
  const trine_tensor* k_scales;
  const trine_tensor* v_scales;
  int32_t padded; /* Lets k and v have more rows than slots. The extra rows are not read. */
  int32_t reserved;
} trine_cache_write_args;

TRINE_API trine_status trine_cache_write(const trine_context* context,
                                         const trine_cache_write_args* args);

/* Attention over keys and values that are not paged. */
typedef struct trine_attention_args {
  size_t struct_size;
  const trine_tensor* q;   /* Required: [batch, queries, heads, dim]. */
  const trine_tensor* k;   /* Required: [batch, keys, kv_heads, dim]. */
  const trine_tensor* v;   /* Required: like k, but for its dim. */
  const trine_tensor* out; /* Required: shaped like q, with the dim of v. */
  void* scratch;
  size_t scratch_bytes;
  /* A packed (variable-length) batch has no batch axis, and sets both of these, which are
   * FlashAttention's cu_seqlens. Each has shape [seqs + 1]. q_starts holds offsets into the rows of
   * q, and kv_starts into those of k and v. */
  const trine_tensor* q_starts;
  const trine_tensor* kv_starts;
  /* An optional output that receives the log-sum-exp (LSE) of each query's scores. It is f32, and
   * has the shape of q without its last axis. */
  const trine_tensor* lse;
  /* Attention sinks, [heads]. Each is an extra logit in its head's softmax, with no value
   * vector. */
  const trine_tensor* sinks;
  const float* scale; /* The softmax scale, which multiplies q.k. By default 1 / sqrt(dim). */
  /* A sliding window: each causal query attends to this many keys, its own included. */
  int64_t window;
  float softcap; /* Turns each scaled score s into softcap * tanh(s / softcap). */
  /* Applies a causal mask, aligned to the bottom right: the last query attends to every key. */
  int32_t causal;
  /* Makes a sequence's result bitwise independent of the rest of the batch. */
  int32_t batch_invariant;
  int32_t reserved;
  /* In place of `window`, two numbers as in FlashAttention: how many keys before a query's own it
   * attends to, and, unless it is causal, how many after. -1 means no limit. */
  const int64_t* window_size;
  /* ALiBi: f32, [heads]. A score loses the slope times its key's distance from the query's own. */
  const trine_tensor* alibi_slopes;
} trine_attention_args;

TRINE_API trine_status trine_attention(const trine_context* context,
                                       const trine_attention_args* args);
TRINE_API trine_status trine_attention_scratch(const trine_context* context,
                                               const trine_attention_args* args, size_t* bytes);

/* The backward pass of attention. Each gradient has the shape of the tensor that it is named after,
 * and any float dtype. Padding rows get gradients of 0. */
typedef struct trine_attention_backward_args {
  size_t struct_size;
  /* Required: the arguments of the forward call, which must have had an lse. Its out and lse are
   * only read, and its scratch is not used. */
  const trine_attention_args* forward;
  const trine_tensor* out_gradient; /* Required: the input. */
  const trine_tensor* q_gradient;   /* Required: these three are the outputs. */
  const trine_tensor* k_gradient;
  const trine_tensor* v_gradient;
  void* scratch;
  size_t scratch_bytes;
  const trine_tensor* lse_gradient;   /* An f32 input, for a loss that also depends on the LSE. */
  const trine_tensor* sinks_gradient; /* An optional output. */
} trine_attention_backward_args;

TRINE_API trine_status trine_attention_backward(const trine_context* context,
                                                const trine_attention_backward_args* args);
/* It reads only the shape of forward->q. The size is linear in the number of queries. */
TRINE_API trine_status trine_attention_backward_scratch(const trine_context* context,
                                                        const trine_attention_backward_args* args,
                                                        size_t* bytes);

/* Attention over a paged cache. A field that is also in trine_cache_write_args or
 * trine_attention_args has the same meaning here. */
typedef struct trine_paged_attention_args {
  size_t struct_size;
  const trine_tensor* q;          /* Required: [tokens, heads, dim]. */
  const trine_tensor* k_cache;    /* Required. */
  const trine_tensor* v_cache;    /* Required. */
  const trine_tensor* page_table; /* Required: [seqs, max_pages]. */
  const trine_tensor* seq_lens;   /* Required: [seqs]. Lengths include the new tokens. */
  const trine_tensor* out;        /* Required: shaped like q, with the dim of v_cache. */
  void* scratch;
  size_t scratch_bytes;
  const trine_tensor* q_starts; /* [seqs + 1]. By default each sequence has one query. */
  const trine_tensor* lse;
  const trine_tensor* sinks;
  const float* scale;
  int64_t window;
  float softcap;
  int32_t non_causal; /* This op is causal by default. */
  int32_t batch_invariant;
  int32_t reserved;
  float k_scale;
  float v_scale;
  const trine_tensor* k_scales;
  const trine_tensor* v_scales;
  const int64_t* window_size;
  const trine_tensor* alibi_slopes;
  /* A tree mask, [tokens]: each query's parent among its sequence's earlier queries, or -1. A query
   * attends to the older keys, its ancestors and itself. A sequence has at most 64 such queries. */
  const trine_tensor* tree;
} trine_paged_attention_args;

TRINE_API trine_status trine_paged_attention(const trine_context* context,
                                             const trine_paged_attention_args* args);
TRINE_API trine_status trine_paged_attention_scratch(const trine_context* context,
                                                     const trine_paged_attention_args* args,
                                                     size_t* bytes);

/* Merges up to 32 attention results over disjoint sets of keys into the result over all the keys,
 * by weighting each with its log-sum-exp. A part whose LSE is infinite is empty. Every field is
 * required. */
typedef struct trine_merge_attention_args {
  size_t struct_size;
  const trine_tensor* const* outs; /* Each [..., dim], with at most four axes. */
  const trine_tensor* const* lses; /* Each f32, of that shape without its last axis. */
  size_t count;
  const trine_tensor* out;
  const trine_tensor* lse;
} trine_merge_attention_args;

TRINE_API trine_status trine_merge_attention(const trine_context* context,
                                             const trine_merge_attention_args* args);

/* ---- Ternary linear layers ---- */

/* An immutable [N, K] matrix of trits (-1, 0 or 1) with its scales, stored at 2 bits a weight on
 * one device. N counts output features and K input features. A weight may outlive the context that
 * made it. The functions that make or export one allocate memory and synchronise. */
typedef struct trine_ternary_weight trine_ternary_weight;

/* ROW2 and HF are packed formats: each byte holds four trits, starting from its low bits. */
typedef int32_t trine_weight_format;
enum {
  TRINE_WEIGHT_TRITS = 0,   /* int8 [N, K]. */
  TRINE_WEIGHT_ROW2 = 1,    /* uint8 [N, K / 4]: 01 is +1, 10 is -1, 00 and 11 are 0. */
  TRINE_WEIGHT_HF = 2,      /* uint8 [N / 4, K]: trit + 1 for four rows that lie N / 4 apart. */
  TRINE_WEIGHT_DENSE = 3,   /* Floats [N, K] that are already ternary: lossless, or an error. */
  TRINE_WEIGHT_QUANTIZE = 4 /* Any floats [N, K], quantised by BitNet's absmean rule. */
};

/* The tensors may be on the CPU or on the context's device. */
typedef struct trine_ternary_weight_args {
  size_t struct_size;
  const trine_tensor* data; /* Required. */
  trine_weight_format format;
  int32_t reserved;
  /* The scale that multiplies the trits. Give either a number (scale, by default 1) or a float
   * tensor (scales) of one element, [N] or [N, K / group], where the group size is a multiple of
   * 64. DENSE and QUANTIZE compute their own scales, and take neither. */
  const float* scale;
  const trine_tensor* scales;
} trine_ternary_weight_args;

typedef struct trine_ternary_weight_info {
  size_t struct_size;
  int64_t shape[2];
  int64_t scale_shape[2]; /* [], [N] or [N, K / group], in the first scale_rank entries. */
  int32_t scale_rank;
  int32_t reserved;
  size_t nbytes;
  trine_device device;
  int32_t device_index;
} trine_ternary_weight_info;

/* The tensors on the CPU that receive the weight. Either may be NULL. */
typedef struct trine_ternary_weight_export_args {
  size_t struct_size;
  const trine_tensor* data;
  trine_weight_format format; /* The format of data: TRITS, ROW2 or HF. */
  int32_t reserved;
  const trine_tensor* scales; /* f32, of scale_shape. */
} trine_ternary_weight_export_args;

TRINE_API trine_status trine_ternary_weight_create(const trine_context* context,
                                                   const trine_ternary_weight_args* args,
                                                   trine_ternary_weight** weight);
/* Makes a new handle to the same weight on the context's device. If the source is already there,
 * the two share their memory. */
TRINE_API trine_status trine_ternary_weight_to(const trine_context* context,
                                               const trine_ternary_weight* source,
                                               trine_ternary_weight** weight);
TRINE_API void trine_ternary_weight_destroy(trine_ternary_weight* weight);
TRINE_API trine_status trine_ternary_weight_get_info(const trine_ternary_weight* weight,
                                                     trine_ternary_weight_info* info);
TRINE_API trine_status trine_ternary_weight_export(const trine_ternary_weight* weight,
                                                   const trine_ternary_weight_export_args* args);

typedef int32_t trine_activations;
enum {
  TRINE_ACTIVATIONS_FLOAT = 0, /* x is not quantised. */
  /* Each row of x is scaled to a largest magnitude of 127 and rounded, as in BitNet. */
  TRINE_ACTIVATIONS_INT8 = 1
};

/* out = x @ (trits * scale).T + bias. Each tensor may have any float type. */
typedef struct trine_ternary_linear_args {
  size_t struct_size;
  const trine_tensor* x;              /* Required: [..., K]. */
  const trine_ternary_weight* weight; /* Required. */
  const trine_tensor* out;            /* Required: [..., N]. */
  void* scratch;
  size_t scratch_bytes;
  const trine_tensor* bias; /* [N]. */
  trine_activations activations;
  int32_t reserved;
} trine_ternary_linear_args;

TRINE_API trine_status trine_ternary_linear(const trine_context* context,
                                            const trine_ternary_linear_args* args);
TRINE_API trine_status trine_ternary_linear_scratch(const trine_context* context,
                                                    const trine_ternary_linear_args* args,
                                                    size_t* bytes);

/* ---- Integer weights, and the linear layer on any weight ---- */

/* An immutable [N, K] matrix of signed 4- or 8-bit codes on one device. A weight is code * scale +
 * offset. The columns that share a scale and an offset are a group: a whole row, or a power of two
 * from 16 up that divides K. The handle follows the rules of trine_ternary_weight. */
typedef struct trine_int_weight trine_int_weight;

/* Give either codes or matrix. The tensors may be on the CPU or on the context's device. */
typedef struct trine_int_weight_args {
  size_t struct_size;
  int32_t bits; /* Required: 4 or 8. */
  int32_t reserved;
  const trine_tensor* codes;   /* int8 [N, K], from -8 to 7 if there are 4 bits. */
  const trine_tensor* scales;  /* Required with codes: floats, [N] or [N, K / group]. */
  const trine_tensor* offsets; /* Only with codes: shaped like scales. */
  /* Any floats [N, K]. They are rounded to the nearest codes, with no offsets, and with the least
   * scales that clip nothing. */
  const trine_tensor* matrix;
  int64_t group; /* Only with matrix. By default a whole row. */
} trine_int_weight_args;

typedef struct trine_int_weight_info {
  size_t struct_size;
  int64_t shape[2];
  int64_t scale_shape[2]; /* [N] or [N, K / group], in the first scale_rank entries. */
  int32_t scale_rank;
  int32_t bits;
  size_t nbytes;
  trine_device device;
  int32_t device_index;
  int32_t has_offsets;
  int32_t reserved;
} trine_int_weight_info;

/* The tensors on the CPU that receive the weight. Any may be NULL. */
typedef struct trine_int_weight_export_args {
  size_t struct_size;
  const trine_tensor* codes;   /* int8 [N, K]. */
  const trine_tensor* scales;  /* f32, of scale_shape. */
  const trine_tensor* offsets; /* Like scales. A weight with no offsets gives zeros. */
} trine_int_weight_export_args;

TRINE_API trine_status trine_int_weight_create(const trine_context* context,
                                               const trine_int_weight_args* args,
                                               trine_int_weight** weight);
TRINE_API trine_status trine_int_weight_to(const trine_context* context,
                                           const trine_int_weight* source,
                                           trine_int_weight** weight);
TRINE_API void trine_int_weight_destroy(trine_int_weight* weight);
TRINE_API trine_status trine_int_weight_get_info(const trine_int_weight* weight,
                                                 trine_int_weight_info* info);
TRINE_API trine_status trine_int_weight_export(const trine_int_weight* weight,
                                               const trine_int_weight_export_args* args);

/* out = x @ weight.T + bias. Each tensor may have any float type. */
typedef struct trine_linear_args {
  size_t struct_size;
  const trine_tensor* x; /* Required: [..., K]. */
  /* Exactly one of these three is required. */
  const trine_ternary_weight* ternary_weight;
  const trine_int_weight* int_weight;
  const trine_tensor* dense_weight; /* [N, K]. It takes only float activations. */
  const trine_tensor* out;          /* Required: [..., N]. */
  void* scratch;
  size_t scratch_bytes;
  const trine_tensor* bias; /* [N]. */
  trine_activations activations;
  int32_t reserved;
} trine_linear_args;

TRINE_API trine_status trine_linear(const trine_context* context, const trine_linear_args* args);
TRINE_API trine_status trine_linear_scratch(const trine_context* context,
                                            const trine_linear_args* args, size_t* bytes);

/* ---- Mixtures of experts, which trine/experts.h describes ---- */

/* An immutable copy of E weights of one kind and one shape [N, K], on one device. The handle
 * follows the rules of trine_ternary_weight, and outlives the weights that it was made from. */
typedef struct trine_weight_stack trine_weight_stack;

typedef struct trine_weight_stack_args {
  size_t struct_size;
  size_t count; /* Required: E. */
  /* Exactly one of these three arrays is required. The weights are on the context's device. */
  const trine_ternary_weight* const* ternary_weights;
  const trine_int_weight* const* int_weights;
  const trine_tensor* const* dense_weights;
} trine_weight_stack_args;

typedef struct trine_weight_stack_info {
  size_t struct_size;
  int64_t shape[3]; /* [E, N, K] */
  size_t nbytes;
  trine_device device;
  int32_t device_index;
} trine_weight_stack_info;

TRINE_API trine_status trine_weight_stack_create(const trine_context* context,
                                                 const trine_weight_stack_args* args,
                                                 trine_weight_stack** stack);
TRINE_API void trine_weight_stack_destroy(trine_weight_stack* stack);
TRINE_API trine_status trine_weight_stack_get_info(const trine_weight_stack* stack,
                                                   trine_weight_stack_info* info);

/* Rows starts[e] to starts[e + 1] of x go through weight e, and later rows give 0. */
typedef struct trine_grouped_linear_args {
  size_t struct_size;
  const trine_tensor* x;             /* Required: [M, K]. */
  const trine_weight_stack* weights; /* Required. */
  const trine_tensor* starts;        /* Required: int32 or int64 [E + 1], from 0 to at most M. */
  const trine_tensor* out;           /* Required: [M, N]. */
  void* scratch;
  size_t scratch_bytes;
  trine_activations activations;
  int32_t reserved;
} trine_grouped_linear_args;

TRINE_API trine_status trine_grouped_linear(const trine_context* context,
                                            const trine_grouped_linear_args* args);
/* Reads only x, weights and activations. */
TRINE_API trine_status trine_grouped_linear_scratch(const trine_context* context,
                                                    const trine_grouped_linear_args* args,
                                                    size_t* bytes);

/* ---- The other ops of a decoder, which trine/decoder.h describes ---- */

typedef struct trine_embedding_args {
  size_t struct_size;
  /* Exactly one of these three is required. */
  const trine_ternary_weight* ternary_weight;
  const trine_int_weight* int_weight;
  const trine_tensor* dense_weight; /* [N, K]. */
  const trine_tensor* ids;          /* Required: [count], int32 or int64. */
  const trine_tensor* out;          /* Required: [count, K]. */
} trine_embedding_args;

TRINE_API trine_status trine_embedding(const trine_context* context,
                                       const trine_embedding_args* args);

typedef struct trine_rms_norm_args {
  size_t struct_size;
  const trine_tensor* x;      /* Required: [..., width]. */
  const trine_tensor* weight; /* Required: [width]. */
  const trine_tensor* out;    /* Required. */
  const float* eps;           /* By default 1e-6. */
  /* Give both or neither. `sum` receives x + residual, which is then normalised. */
  const trine_tensor* residual;
  const trine_tensor* sum;
} trine_rms_norm_args;

TRINE_API trine_status trine_rms_norm(const trine_context* context,
                                      const trine_rms_norm_args* args);

/* Rotates q and k in place. Every tensor is required. */
typedef struct trine_rope_args {
  size_t struct_size;
  const trine_tensor* q;           /* [tokens, heads, dim], or with a batch axis first. */
  const trine_tensor* k;           /* [tokens, kv_heads, dim], likewise. */
  const trine_tensor* positions;   /* [tokens], likewise. */
  const trine_tensor* frequencies; /* f32 [pairs]. */
  int32_t interleaved;
  int32_t reserved;
} trine_rope_args;

TRINE_API trine_status trine_rope(const trine_context* context, const trine_rope_args* args);

typedef struct trine_sample_args {
  size_t struct_size;
  const trine_tensor* logits; /* Required: [rows, vocab]. */
  const trine_tensor* tokens; /* Required: int32 [rows]. */
  void* scratch;
  size_t scratch_bytes;
  int64_t seed;      /* Row i uses seed + i. */
  int64_t top_k;     /* By default no limit. */
  float temperature; /* By default 0, which is greedy. */
  float top_p;       /* By default 1. */
  float min_p;
  int32_t reserved;
  /* Each of these may replace its number with a tensor [rows]. */
  const trine_tensor* seeds;
  const trine_tensor* top_ks;
  const trine_tensor* temperatures;
  const trine_tensor* top_ps;
  const trine_tensor* min_ps;
} trine_sample_args;

TRINE_API trine_status trine_sample(const trine_context* context, const trine_sample_args* args);
TRINE_API trine_status trine_sample_scratch(const trine_context* context,
                                            const trine_sample_args* args, size_t* bytes);

/* ---- Fused expressions ---- */

/* A symbolic value in a formula of elementwise ops and reductions. It has no shape or dtype until
 * the formula is called, and then follows NumPy's rules for broadcasting and NaN. It may be
 * destroyed before the expressions and formulas that were made from it. */
typedef struct trine_expr trine_expr;

typedef int32_t trine_op;
enum {
  /* No inputs. */
  TRINE_OP_CONSTANT = 1,
  TRINE_OP_ARGUMENT = 2,
  /* One input. */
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
  /* Two inputs. Comparisons give 1 or 0. */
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
  /* Three inputs. Selects b where a is not 0, and c elsewhere. */
  TRINE_OP_WHERE = 30,
  /* One input. ARGMAX gives int32, and ROUND takes ties to even. NOT, AND and OR are logical. */
  TRINE_OP_ARGMAX = 31,
  TRINE_OP_SIGN = 32,
  TRINE_OP_ROUND = 33,
  TRINE_OP_FLOOR = 34,
  TRINE_OP_CEIL = 35,
  TRINE_OP_EXPM1 = 36,
  TRINE_OP_LOG1P = 37,
  TRINE_OP_SIN = 38,
  TRINE_OP_COS = 39,
  TRINE_OP_NOT = 40,
  TRINE_OP_STOP_GRADIENT = 41,
  /* Two inputs. */
  TRINE_OP_AND = 42,
  TRINE_OP_OR = 43,
  /* Three inputs. Gives a, but at least b and at most c. */
  TRINE_OP_CLAMP = 44
};

/* Fields that the op does not use must be zero. */
typedef struct trine_expr_args {
  size_t struct_size;
  trine_op op;       /* Required. */
  trine_dtype dtype; /* Required for ASTYPE: the float dtype to round to. */
  const trine_expr* a;
  const trine_expr* b;
  const trine_expr* c;
  float constant;   /* For CONSTANT: its value. */
  int32_t argument; /* For ARGUMENT: its index in the call. */
  /* For SUM, MEAN, MAX, MIN and ARGMAX: the axes to reduce, by default all. Negative ones count
   * from the end. */
  const int32_t* axes;
  size_t axis_count;
  int32_t keepdims;
  int32_t reserved;
} trine_expr_args;

TRINE_API trine_status trine_expr_create(const trine_expr_args* args, trine_expr** expr);
TRINE_API void trine_expr_destroy(trine_expr* expr);

/* A formula that runs as fused kernels, as few as its reductions allow. Threads may share one. It
 * may have at most 4,096 distinct nodes, 64 arguments and 32 results. */
typedef struct trine_fused trine_fused;

typedef struct trine_fused_args {
  size_t struct_size;
  const char* name; /* The prefix of its error messages. By default "fused". */
  size_t argument_count;
  const trine_expr* const* results; /* Required. */
  size_t result_count;
} trine_fused_args;

typedef struct trine_fused_run_args {
  size_t struct_size;
  const trine_fused* fused; /* Required. */
  /* Argument i is the tensor arguments[i], or the scalar numbers[i] if that tensor is NULL.
   * Integer tensors, and booleans as U8, are read as f32, which is exact up to 2^24. */
  const trine_tensor* const* arguments;
  const float* numbers;
  size_t argument_count;
  /* Required: one for each result, of any float dtype, or int32 for ARGMAX. An elementwise formula
   * may run in place, if the output is exactly the same view as an argument. */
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
/* On the GPU, the first call with a new combination of dtypes or a new kind of memory layout
 * compiles a kernel. */
TRINE_API trine_status trine_fused_run(const trine_context* context,
                                       const trine_fused_run_args* args);
TRINE_API trine_status trine_fused_run_scratch(const trine_context* context,
                                               const trine_fused_run_args* args, size_t* bytes);
/* Infers the dtype and shape of one result. The outputs in args may be left out. */
TRINE_API trine_status trine_fused_get_result(const trine_fused_run_args* args, size_t index,
                                              trine_fused_result* result);
/* Writes a human-readable list of the kernels that would run. Like snprintf, it writes at most
 * `capacity` bytes, including the terminator, and sets `length` to the length of the whole text.
 * The outputs in args may be left out. */
TRINE_API trine_status trine_fused_explain(const trine_context* context,
                                           const trine_fused_run_args* args, char* text,
                                           size_t capacity, size_t* length);

/* Three ready-made formulas follow. All their tensors are required. */

/* out = a + b */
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

/* An L1 loss after tanh: y = tanh(x), diff = y - target, and the scalar loss = sum(abs(diff)). */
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

/* The terms of a least-squares GAN loss. For each input x of a and b, with n elements:
 *   sq_x = (x - label)^2 and grad_x = g * (x - label) / n. */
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
  const float* label; /* By default 1. */
} trine_lsgan_args;

TRINE_API trine_status trine_lsgan(const trine_context* context, const trine_lsgan_args* args);
TRINE_API trine_status trine_lsgan_scratch(const trine_context* context,
                                           const trine_lsgan_args* args, size_t* bytes);

/* ---- The engine ---- */

/* A BitNet, Llama, Mistral, Qwen2 or Qwen3 language model. It takes and returns token ids, and all
 * the arrays that its functions take are in host memory. Only one thread may use it at a time. */
typedef struct trine_model trine_model;

typedef int32_t trine_quantize;
enum { TRINE_QUANTIZE_NONE = 0, TRINE_QUANTIZE_INT8 = 1, TRINE_QUANTIZE_INT4 = 2 };

typedef int32_t trine_draft;
enum { TRINE_DRAFT_NONE = 0, TRINE_DRAFT_LOOKUP = 1 };

typedef struct trine_model_load_args {
  size_t struct_size;
  /* Required: a GGUF file, a folder with one, or a folder with config.json and safetensors files.
   * The files must not change until the model is destroyed. */
  const char* folder;
  trine_device device; /* By default the first GPU, if there is one. */
  int32_t device_index;
  /* The dtype of the activations and the KV cache. By default the CPU uses f32 activations with a
   * bf16 cache, and the GPU uses bf16 for both. */
  trine_dtype dtype;
  int32_t threads;
  /* The longest sequence, in tokens. By default it is the checkpoint's limit, or as much as the KV
   * cache holds if that is less. */
  int64_t max_context;
  /* The size of the KV cache. By default it holds max_context, 32,768 tokens, or 256 tokens for
   * each sequence of max_batch, whichever is most, but takes at most half of the free memory. */
  size_t cache_bytes;
  /* Called with the number of the checkpoint's bytes that are loaded so far. If it returns anything
   * but 0, loading stops with TRINE_ERROR_STOPPED. */
  int32_t (*progress)(void* user, size_t done, size_t total);
  void* user;
  trine_quantize quantize; /* Rounds the dense matrices to integer weights as they load. */
  trine_draft draft;       /* How to guess tokens, for speculative decoding. */
  /* The most requests in one step, up to 4,096. By default 512 on the GPU and 128 on the CPU. */
  int64_t max_batch;
  /* By default a step screens a large head through a 4-bit copy, and computes exact logits only for
   * the tokens that can be drawn. If this is not 0, it computes them all. */
  int32_t no_screen_head;
  /* If not 0, a request's tokens are independent of the other requests on the GPU too, as they
   * always are on the CPU. */
  int32_t batch_invariant;
} trine_model_load_args;

/* The model owns the strings. */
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
  int64_t cache_tokens; /* The capacity of the KV cache, which all sequences share. */
  int64_t step_tokens;  /* The most tokens that one step processes. */
  size_t weight_bytes;
  size_t cache_bytes;
  /* What the user should know about how the model was loaded, one line for each thing. Usually
   * "". */
  const char* warnings;
  int64_t max_batch; /* The most requests that one step serves. */
} trine_model_info;

TRINE_API trine_status trine_model_load(const trine_model_load_args* args, trine_model** model);
TRINE_API void trine_model_destroy(trine_model* model);
TRINE_API trine_status trine_model_get_info(const trine_model* model, trine_model_info* info);

/* Computes the logits at every position of one sequence. Every field is required. */
typedef struct trine_model_logits_args {
  size_t struct_size;
  const int32_t* tokens;
  size_t token_count;
  float* out;       /* Receives the logits, [token_count, vocab]. */
  size_t out_count; /* Must be token_count * vocab. */
} trine_model_logits_args;

TRINE_API trine_status trine_model_logits(trine_model* model, const trine_model_logits_args* args);

/* Scores sequences by their log-probabilities. Every field is required. */
typedef struct trine_model_score_args {
  size_t struct_size;
  const int32_t* const* sequences;
  const size_t* lengths;
  size_t sequence_count;
  /* Receives the log-probability of every token but the first of each sequence, with the sequences
   * one after another. */
  float* out;
  size_t out_count; /* Must be the number of those tokens. */
} trine_model_score_args;

TRINE_API trine_status trine_model_score(trine_model* model, const trine_model_score_args* args);

typedef struct trine_model_add_args {
  size_t struct_size;
  const int32_t* prompt; /* Required. */
  size_t prompt_length;
  const int64_t* max_tokens; /* By default 128. */
  float temperature;         /* By default 0, which is greedy decoding. */
  float top_p;               /* By default 1. */
  int64_t top_k;             /* By default no limit. */
  const uint64_t* seed;      /* By default a random one. */
  int32_t ignore_eos;
  int32_t reserved;
  /* These mean what the fields of trine/generate_options.h do. The arrays are copied. */
  float min_p;
  float repetition_penalty; /* By default 1. */
  float presence_penalty;
  float frequency_penalty;
  const int32_t* logit_bias_tokens;
  const float* logit_bias_values;
  size_t logit_bias_count;
  const int32_t* stop_token_ids;
  size_t stop_token_count;
  int64_t n; /* By default 1. The samples are requests with consecutive ids. */
  /* The numbers of alternatives. By default no log-probabilities are computed. */
  const int64_t* logprobs;
  const int64_t* prompt_logprobs;
} trine_model_add_args;

typedef int32_t trine_finish;
enum {
  TRINE_FINISH_NONE = 0,   /* The request is still running. */
  TRINE_FINISH_STOP = 1,   /* The model produced a stop token. */
  TRINE_FINISH_LENGTH = 2, /* max_tokens or max_context was reached. */
  TRINE_FINISH_ERROR = 3   /* The event's `error` says why. Other requests go on. */
};

typedef struct trine_token_logprob {
  int32_t token;
  float logprob;
} trine_token_logprob;

/* What one step did for one request. The model owns the arrays and the string until its next step.
 */
typedef struct trine_event {
  size_t struct_size;
  int64_t request;
  int32_t token; /* The new token, or -1 if there is none. It is never a stop token. */
  trine_finish finish;
  /* If they were asked for: the new token's entry, and then its alternatives. */
  const trine_token_logprob* logprobs;
  size_t logprob_count;
  /* The same for each of the prompt's next few tokens, from its second on, one after another. */
  const trine_token_logprob* prompt_logprobs;
  size_t prompt_logprob_count;
  int64_t cached_tokens; /* How many of the prompt's tokens came from the prefix cache. */
  const char* error;     /* "" unless the request failed. */
} trine_event;

/* Queues a generation request. It starts once the KV cache has room for its prompt. */
TRINE_API trine_status trine_model_add(trine_model* model, const trine_model_add_args* args,
                                       int64_t* request);
/* Runs one step of continuous batching: a forward pass over a batch of the queued requests. A step
 * that only prefills part of a prompt has no events, unless its log-probabilities are wanted. */
TRINE_API trine_status trine_model_step(trine_model* model, size_t* event_count);
/* Reads one of the last step's events. */
TRINE_API trine_status trine_model_get_event(const trine_model* model, size_t index,
                                             trine_event* event);
/* Does nothing if the request has ended. */
TRINE_API trine_status trine_model_cancel(trine_model* model, int64_t request);
/* Sets `idle` to 1 if no request is left, and to 0 otherwise. */
TRINE_API trine_status trine_model_idle(const trine_model* model, int32_t* idle);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif

#endif
