// Software prefetching, for addresses that the hardware prefetcher cannot predict, such as those
// behind a page table.
#pragma once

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

// Prefetches some tokens of a KV cache a little at a time, interleaved with the computation. Issued
// all at once, the prefetches would fill the core's miss buffers and stall it.
//
// A core reads much faster from several sequential streams than from one. So where a token's heads
// are adjacent, it fetches each head for a bundle of tokens before it goes on to the next head.
class Lookahead {
 public:
  Lookahead(DType dtype, int heads, int dim)
      : element_bytes_(size_of(dtype)), row_bytes_(dim * element_bytes_), heads_(heads) {}

  // Sets the tokens to prefetch over the next `work` units of advance(). `offsets` locate the first
  // head of each token. Whatever remains from the previous call is prefetched first.
  void aim(const Heads& cache, std::span<const int64_t> offsets, int work) {
    work_per_row_ = credit_ = 0;
    advance(0);
    if (cache.step != 1 || offsets.empty()) return;
    data_ = static_cast<const std::byte*>(cache.data);
    head_stride_ = cache.head_stride;
    bundle_ = heads_ > 1 && std::abs(cache.head_stride) < std::abs(cache.token_stride) ? 8 : 1;
    next_ = offsets.data();
    end_ = next_ + offsets.size();
    work_per_row_ = work / (static_cast<int>(offsets.size()) * heads_);
  }

  [[gnu::always_inline]] void advance(int work) {
    for (credit_ += work; credit_ >= work_per_row_ && next_ != end_; credit_ -= work_per_row_) {
      prefetch(data_ + (next_[token_] + head_ * head_stride_) * element_bytes_, row_bytes_);
      ++token_;
      if (token_ < bundle_ && next_ + token_ != end_) continue;
      if (++head_ == heads_) {
        head_ = 0;
        next_ += token_;
      }
      token_ = 0;
    }
  }

 private:
  int64_t element_bytes_;
  int64_t row_bytes_;
  int heads_;
  const std::byte* data_ = nullptr;
  int64_t head_stride_ = 0;
  const int64_t* next_ = nullptr;
  const int64_t* end_ = nullptr;
  int bundle_ = 1;
  int token_ = 0;  // Within the bundle that starts at next_.
  int head_ = 0;
  int credit_ = 0;
  int work_per_row_ = 0;
};

}  // namespace trine::cpu
