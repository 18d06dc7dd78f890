// The int8 micro-kernel for AVX2 without VNNI. vpmaddubsw multiplies codes by activations and adds
// adjacent products into 16 bits. The accumulators stay in 16 bits for as long as they cannot
// overflow, and are only then widened to 32.
#ifdef __x86_64__
#include "cpu/isa/int8_avx2.h"

#define TRINE_DOT_TARGET "avx2"
#include "cpu/isa/int8_dot.h"

namespace trine::cpu {
namespace {

struct Avx2 : Avx2Operands {
  using Sums = __v16hi;
  static constexpr int kMostSums = 12;
  static constexpr int kProductsPerStep = 8;

  [[gnu::target(TRINE_DOT_TARGET)]] static Sums dot(Sums sums, __m256i codes, __m256i x) {
    sums += Sums(_mm256_maddubs_epi16(codes, x));
    // This stops the compiler from reassociating the additions, which would spill registers.
    asm("" : "+x"(sums));
    return sums;
  }
  [[gnu::target(TRINE_DOT_TARGET)]] static __v8si widen(Sums sums) {
    return __v8si(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
  }
};

// Two products of unsigned 8-bit fields could saturate. So the fields are made signed, their signs
// move to the activations, and the magnitudes give at most 2 * 128 * 127, which is widened at once.
struct Avx2Bytes : Avx2Operands {
  using Sums = __v8si;
  static constexpr int kMostSums = 12;

  [[gnu::target(TRINE_DOT_TARGET)]] static Sums dot(Sums sums, __m256i fields, __m256i x) {
    const __m256i codes = fields ^ _mm256_set1_epi8(-128);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes));
    sums += Avx2::widen(Avx2::Sums(pairs));
    asm("" : "+x"(sums));
    return sums;
  }
};

// With one token, unpacking ternary codes costs as much as multiplying them. So the odd fields are
// masked where they lie, which saves two shifts of three. Their products are four times too large,
// and have accumulators of their own. Those leave registers for only two panels at a time.
class TwoPanels {
 public:
  [[gnu::target(TRINE_DOT_TARGET)]] TwoPanels(const Int8Block& block, int64_t first_panel)
      : block_(block), first_panel_(first_panel) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums_[v] = odd_[v] = Avx2::Sums{};
  }

  [[gnu::target(TRINE_DOT_TARGET)]] void multiply(int64_t begin, int64_t end) {
    // A step adds four products to an odd accumulator, each as large as four others.
    constexpr int64_t kOddRun = steps_in_int16(2, 4 * 4);
    for (int64_t step = begin; step < end;) {
      for (const int64_t stop = std::min(step + kOddRun, end); step < stop; ++step) add_step(step);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums_[v] += odd_[v] >> 2;
        odd_[v] = Avx2::Sums{};
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      store_widened<Avx2>(sums_[v], begin > 0,
                          block_.sums[0] + first_panel_ * kPanelRows + v * kPanelRows / 2);
    }
  }

 private:
  static constexpr int kVectors = 4;
  static_assert(bytes_of_columns(2, kStepColumns) == kLineBytes);

  [[gnu::target(TRINE_DOT_TARGET)]] void add_step(int64_t step) {
    const int64_t panel_bytes = block_.panel_bytes;
    const uint8_t* line = block_.codes + first_panel_ * panel_bytes + step * kLineBytes;
    const int64_t ahead = prefetch_distance(block_.bytes_left - step * kLineBytes, panel_bytes);
    __builtin_prefetch(line + ahead);
    __builtin_prefetch(line + panel_bytes + ahead);
    __m256i x[4];
#pragma GCC unroll 4
    for (int64_t field = 0; field < 4; ++field) {
      x[field] = Avx2::broadcast(four_at(block_.x + step * kStepColumns + 4 * field));
    }
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) {
      __m256i words = Avx2::codes<8>(line + v / 2 * panel_bytes + v % 2 * sizeof(__m256i), 0);
#pragma GCC unroll 2
      for (int field = 0; field < 4; field += 2, words = _mm256_srli_epi16(words, 4)) {
        sums_[v] = Avx2::dot(sums_[v], words & _mm256_set1_epi8(3), x[field]);
        odd_[v] = Avx2::dot(odd_[v], words & _mm256_set1_epi8(12), x[field + 1]);
      }
    }
  }

  const Int8Block& block_;
  int64_t first_panel_;
  Avx2::Sums sums_[kVectors];
  Avx2::Sums odd_[kVectors];
};

[[gnu::target(TRINE_DOT_TARGET), gnu::flatten]] void dot_one_ternary_token(const Int8Block& block) {
  constexpr int64_t kRun = steps_in_int16(2, Avx2::kProductsPerStep);
  for (int64_t step = 0; step < block.steps; step += kRun) {
    for (int64_t panel = 0; panel < kBlockPanels; panel += 2) {
      TwoPanels(block, panel).multiply(step, std::min(step + kRun, block.steps));
    }
  }
}

void multiply(const Int8Block& block) {
  if (block.bits == 2 && block.tokens == 1) return dot_one_ternary_token(block);
  dot_block<Avx2, Avx2Bytes>(block);
}

}  // namespace

extern const Int8Kernel kInt8Avx2{
    .multiply = multiply, .probe = dot_probe<Avx2>, .wants_spread = false, .byte_bias = 128};

}  // namespace trine::cpu
#endif
