// Runs a decode loop over a paged KV cache. Each step appends one token's key and value to every
// sequence, and then computes that token's attention.
#include <trine/attention.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

int main() {
  using trine::DType, trine::Tensor;
  constexpr int kSeqs = 2, kHeads = 4, kKvHeads = 2, kDim = 64;
  constexpr int kPages = 6, kPageSize = 16, kSteps = 40;
  const trine::Context context;

  // K and V are interleaved in one buffer. Another layout would only need different strides.
  std::vector<float> memory(kPages * 2 * kPageSize * kKvHeads * kDim);
  const Tensor cache(memory.data(), DType::kF32, {kPages, 2, kPageSize, kKvHeads, kDim});
  const Tensor k_cache = cache.select(1, 0), v_cache = cache.select(1, 1);

  float queries[kSeqs][kHeads * kDim] = {}, results[kSeqs][kHeads * kDim];
  float keys[kSeqs][kKvHeads * kDim] = {}, values[kSeqs][kKvHeads * kDim];
  int32_t pages[kSeqs][kPages] = {}, lengths[kSeqs] = {}, places[kSeqs];
  const Tensor q(queries, DType::kF32, {kSeqs, kHeads, kDim}), out(results, q.dtype(), q.shape());
  const Tensor k(keys, DType::kF32, {kSeqs, kKvHeads, kDim}), v(values, k.dtype(), k.shape());
  const Tensor page_table(pages, DType::kI32, {kSeqs, kPages});
  const Tensor seq_lens(lengths, DType::kI32, {kSeqs}), slots(places, DType::kI32, {kSeqs});
  std::vector<std::byte> scratch(trine::paged_attention_scratch(context, q));

  int next_page = 0;
  for (int step = 0; step < kSteps; ++step) {
    for (int seq = 0; seq < kSeqs; ++seq) {
      const int position = lengths[seq]++;
      int32_t& page = pages[seq][position / kPageSize];
      if (position % kPageSize == 0) page = next_page++;
      places[seq] = page * kPageSize + position % kPageSize;
      // A model would compute this token's query, key and value here.
      std::ranges::fill(values[seq], static_cast<float>(100 * seq + position));
    }
    trine::cache_write(context, k, v, k_cache, v_cache, slots);
    trine::paged_attention(context, q, k_cache, v_cache, page_table, seq_lens, out, scratch);
  }

  // A query of zeros gives every key the same weight, so the result is the mean of the values.
  for (int seq = 0; seq < kSeqs; ++seq) {
    const double mean = 100 * seq + (kSteps - 1) / 2.0;
    std::printf("sequence %d: %g, expected %g\n", seq, results[seq][0], mean);
    if (!(std::abs(results[seq][0] - mean) < 1e-3)) return 1;
  }
}
