// A 4-bit copy of a dense head. It finds the few tokens that a draw can choose, the candidates, so
// that only their rows of the exact head are read. core/screen_rule.h has the mathematics.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/decoder_ops.h"
#include "ops/packed_weight.h"

namespace trine {

// Copies share their memory.
class Screen {
 public:
  // Borrows the exact head [vocab, width], which lies on the context's device. `source` is the
  // matrix on the CPU from which that was made, in any float type. Both must be dense.
  // `release` is told of the source's bytes as they are read, from many threads.
  Screen(const Context& context, const Tensor& exact, const Tensor& source,
         const Release& release = {});

  // Whether this head can be screened, and is large enough to gain by it.
  static bool pays(const Tensor& exact);

  size_t bytes() const;
  // Enough for up to so many rows.
  size_t scratch_bytes(const Context& context, int64_t rows) const;

  // Fills dense f32 logits [count, vocab] from dense x [count, width], which on the GPU must have
  // the head's type. Candidates get their exact logits and the other tokens estimates, so sample()
  // draws a greedy or top-k token as from exact logits. On the CPU these have the bits of
  // dense_linear, and on the GPU bits of their own that do not depend on the other rows.
  void logits(const Launcher& to, const Tensor& x, std::span<const SampleRow> draws,
              const Tensor& logits, Scratch scratch) const;
  // Takes the logits that dense_linear made of x, and gives the candidates of greedy and top-k rows
  // the bits that logits() would.
  void settle(const Launcher& to, const Tensor& x, std::span<const SampleRow> draws,
              const Tensor& logits, Scratch scratch) const;

 private:
  size_t kernel_bytes(const Context& context, int64_t rows) const;
  void run(const Launcher& to, const Tensor& x, std::span<const SampleRow> draws,
           const Tensor& logits, Scratch scratch, bool screened) const;

  Tensor exact_;
  PackedWeight codes_;
  Array rows_;
  Array columns_;
  float centre_length_ = 0;
};

}  // namespace trine
