// What every attention kernel is given, and the launches that launch.cu chooses among.
#pragma once

#include <type_traits>

#include "cuda/attention/plan.h"
#include "cuda/device/divisor.cuh"
#include "cuda/runtime/gpu.h"

namespace trine::cuda {

struct AttentionArguments {
  AttentionParams params;
  AttentionPlan plan;
  Divisor group, page_size, kv_heads, tile_rows, section_tiles, row_tiles, sequence_teams;
  // A score in base 2 is log2_scale * q.k or, with a softcap, log2_scale * tanh(cap_scale * q.k).
  // The fp8 and f32 kernels apply the softmax scale to q.k first, so for them these leave it out.
  float cap_scale;
  float log2_scale;
  float slope_scale;    // Turns an ALiBi slope into the units of what log2_scale multiplies.
  int reach;            // A query attends to no key this far past its own, or farther.
  bool has_variants;    // Whether there is a tree or ALiBi.
  bool adjusts_scores;  // Whether there is either of those, or a softcap.
  bool checks_scales;
  bool vector_out;  // Whether out can be written four elements at a time.
  float* partials;
  std::byte* pending_merges;  // For wide heads: an entry for each block of the decode kernel.
  unsigned* counters;
  unsigned* errors;
};

// Each type has a file of its own, so that they compile in parallel.
template <KeyType kType>
void launch_decode(const Gpu& gpu, const AttentionArguments& arguments);
template <KeyType kType>
void launch_sm80_prefill(const Gpu& gpu, const AttentionArguments& arguments);
template <KeyType kType>
void launch_sm90_prefill(const Gpu& gpu, const AttentionArguments& arguments);

// Calls body(std::integral_constant<int, padded_dim(dim)>), or with 256 for a wide head.
template <class Body>
void visit_dim(int dim, Body&& body) {
  if (padded_dim(dim) == 64) return body(std::integral_constant<int, 64>());
  if (padded_dim(dim) == 128) return body(std::integral_constant<int, 128>());
  body(std::integral_constant<int, 256>());
}

}  // namespace trine::cuda
