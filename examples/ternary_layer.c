/* Runs a ternary linear layer through the C interface, and checks it against plain loops. */
#include <stdio.h>
#include <stdlib.h>
#include <trine/trine.h>

enum { N = 4, K = 64 };

static void check(trine_status status) {
  if (status == TRINE_OK) return;
  fprintf(stderr, "%s\n", trine_last_error());
  exit(1);
}

int main(void) {
  int8_t trits[N][K];
  float input[K], output[N];
  for (int k = 0; k < K; ++k) {
    input[k] = (float)(k % 7);
    for (int n = 0; n < N; ++n) trits[n][k] = (int8_t)(k / (n + 1) % 3 - 1);
  }

  trine_context* context;
  check(trine_context_create(&(trine_context_args){.struct_size = sizeof(trine_context_args)},
                             &context));

  const float scale = 0.5F;
  const trine_tensor matrix = {.struct_size = sizeof matrix,
                               .data = trits,
                               .dtype = TRINE_DTYPE_I8,
                               .rank = 2,
                               .shape = (int64_t[]){N, K}};
  const trine_ternary_weight_args source = {
      .struct_size = sizeof source, .data = &matrix, .scale = &scale};
  trine_ternary_weight* weight;
  check(trine_ternary_weight_create(context, &source, &weight));

  const trine_tensor x = {.struct_size = sizeof x,
                          .data = input,
                          .dtype = TRINE_DTYPE_F32,
                          .rank = 1,
                          .shape = (int64_t[]){K}};
  trine_tensor y = x;
  y.data = output;
  y.shape = (int64_t[]){N};

  trine_ternary_linear_args args = {
      .struct_size = sizeof args, .x = &x, .weight = weight, .out = &y};
  check(trine_ternary_linear_scratch(context, &args, &args.scratch_bytes));
  args.scratch = malloc(args.scratch_bytes);
  check(trine_ternary_linear(context, &args));

  free(args.scratch);
  trine_ternary_weight_destroy(weight);
  trine_context_destroy(context);

  /* The sums are small integers, so they are exact in any order. */
  for (int n = 0; n < N; ++n) {
    float sum = 0;
    for (int k = 0; k < K; ++k) sum += input[k] * trits[n][k];
    printf("y[%d] = %g, expected %g\n", n, output[n], sum * scale);
    if (output[n] != sum * scale) return 1;
  }
  return 0;
}
