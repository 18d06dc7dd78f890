// Software prefetching, for addresses that the hardware prefetcher cannot predict, such as those
// behind a page table.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <span>

#include "core/views.h"

namespace trine::cpu {

// Prefetches a row into L2. In L1, rows with a large stride would map to the same sets and evict
// each other.
[[gnu::always_inline]] inline void prefetch(const std::byte* row, int64_t bytes) {
  constexpr int64_t kLine = 64;
  int64_t at = 0;
  for (; at + 4 * kLine <= bytes; at += 4 * kLine) {
    for (int line = 0; line < 4; ++line) __builtin_prefetch(row + at + line * kLine, 0, 2);
  }
  for (; at < bytes; at += kLine) __builtin_prefetch(row + at, 0, 2);
  if (reinterpret_cast<uintptr_t>(row) % kLine != 0) __builtin_prefetch(row + bytes - 1, 0, 2);
}

// Whether a token's heads lie closer together than its neighbours do, each with contiguous
// channels.
inline bool has_adjacent_heads(const Heads& cache, int heads) {
  return heads > 1 && cache.step == 1 && std::abs(cache.head_stride) < std::abs(cache.token_stride);
}

// Prefetches some tokens of a KV cache a little at a time, interleaved with the computation. Issued
// all at once, the prefetches would fill the core's miss buffers and stall it. A row is one head of
// one token.
//
// A core reads much faster from several sequential streams than from one. So where a token's heads
// are adjacent, it fetches each head for a bundle of tokens before it goes on to the next head.
// Otherwise the streams are the heads, and the pages of the cache.
class Lookahead {
 public:
  static constexpr int kMostRows = 1024;

  Lookahead(DType dtype, int heads) : element_bytes_(size_of(dtype)), heads_(heads) {}

  // Sets the tokens to prefetch over the next `work` units of advance(). `offsets` locate the first
  // head of each token. Whatever remains from the previous call is prefetched first.
  void aim(const Heads& cache, int dim, std::span<const int64_t> offsets, int work) {
    work_per_row_ = credit_ = 0;
    advance(0);
    if (cache.step != 1 || offsets.empty()) return;
    row_bytes_ = dim * element_bytes_;
    const auto tokens = static_cast<int>(offsets.size());
    const std::byte** row = rows_;
    const auto add_heads = [&](int first, int end) {
      const auto* data = static_cast<const std::byte*>(cache.data);
      for (int head = 0; head < heads_; ++head, data += cache.head_stride * element_bytes_) {
        for (int token = first; token < end; ++token)
          *row++ = data + offsets[token] * element_bytes_;
      }
    };
    if (has_adjacent_heads(cache, heads_)) {
      constexpr int kBundle = 8;
      for (int first = 0; first < tokens; first += kBundle) {
        add_heads(first, std::min(first + kBundle, tokens));
      }
    } else {
      constexpr int kUsualPage = 16;
      for (int slot = 0; slot < kUsualPage; ++slot) {
        for (int token = slot; token < tokens; token += kUsualPage) add_heads(token, token + 1);
      }
    }
    next_ = 0;
    end_ = tokens * heads_;
    work_per_row_ = work / end_;
  }

  [[gnu::always_inline]] void advance(int work) {
    for (credit_ += work; credit_ >= work_per_row_ && next_ != end_; credit_ -= work_per_row_) {
      prefetch(rows_[next_++], row_bytes_);
    }
  }

 private:
  int64_t element_bytes_;
  int64_t row_bytes_ = 0;
  int heads_;
  int next_ = 0;
  int end_ = 0;
  int credit_ = 0;
  int work_per_row_ = 0;
  const std::byte* rows_[kMostRows];
};

}  // namespace trine::cpu
