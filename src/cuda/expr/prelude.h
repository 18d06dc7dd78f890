// The helper code at the start of every generated kernel. It includes nothing, so NVRTC needs no
// headers. The generator puts the constants of FusedLayout, and the types Offset and Count, before
// it.
#pragma once

namespace trine::cuda {

inline constexpr const char* kFusedPrelude = R"cuda(
#define FN __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)
constexpr int kThreads = kRowThreads * kElementThreads;
constexpr int kWidth = kAcrossRows ? kVector : 1;  // The number of rows that one thread handles.

struct F16 { unsigned short bits; };
struct BF16 { unsigned short bits; };
template <class T> FN float widen(T x) { return x; }
FN float widen(BF16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
FN float widen(F16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
FN unsigned pack(float low, float high, F16) {
  unsigned y; asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(y) : "f"(low), "f"(high)); return y;
}
FN unsigned pack(float low, float high, BF16) {
  unsigned y; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(y) : "f"(low), "f"(high)); return y;
}
FN float narrow(float x, float) { return x; }
FN int narrow(float x, int) { return x; }
template <class T> FN T narrow(float x, T) { return {(unsigned short)pack(x, x, T())}; }
FN float unpack(const unsigned* words, int j, float) { return __uint_as_float(words[j]); }
FN float unpack(const unsigned* words, int j, F16) { return widen(F16{(unsigned short)(words[j / 2] >> j % 2 * 16)}); }
FN float unpack(const unsigned* words, int j, BF16) { return __uint_as_float(j % 2 ? words[j / 2] & 0xFFFF0000 : words[j / 2] << 16); }
FN unsigned word_of(const float* values, int i, float) { return __float_as_uint(values[i]); }
template <class T> FN unsigned word_of(const float* values, int i, T) { return pack(values[2 * i], values[2 * i + 1], T()); }
FN unsigned bits_of(float x) { return __float_as_uint(x); }
template <class T> FN unsigned bits_of(T x) { return x.bits; }

// One vector of an operand, for each of the three kinds of Lanes. A load or a store moves only the
// first `count` elements.
template <class T> struct Strided {
  FN void load(const T* from, Offset step, int count) { EACH(j, kVector) values[j] = j < count ? from[j * step] : T(); }
  FN float operator[](int j) const { return widen(values[j]); }
  static FN void store(const float* values, T* to, Offset step, int count) {
    EACH(j, kVector) if (j < count) to[j * step] = narrow(values[j], T());
  }
  T values[kVector];
};
template <class T> struct Same {
  FN void load(const T* from, Offset, int count) { value = count > 0 ? *from : T(); }
  FN float operator[](int) const { return widen(value); }
  static FN void store(const float* values, T* to, Offset, int count) { if (count > 0) *to = narrow(values[0], T()); }
  T value;
};
template <class T> struct Packed {
  static constexpr int kPerWord = 4 / sizeof(T), kWords = kVector / kPerWord;
  FN void load(const T* from, Offset, int count) {
    EACH(i, kWords / 4) {
      const uint4 four = count == kVector ? ((const uint4*)from)[i] : uint4{};
      words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
    }
    if (kRagged && count < kVector) EACH(j, kVector - 1) if (j < count) words[j / kPerWord] |= bits_of(from[j]) << j % kPerWord * 16;
  }
  FN float operator[](int j) const { return unpack(words, j, T()); }
  static FN void store(const float* values, T* to, Offset, int count) {
    if (count == kVector) EACH(i, kWords / 4) {
      ((uint4*)to)[i] = {word_of(values, 4 * i, T()), word_of(values, 4 * i + 1, T()),
                         word_of(values, 4 * i + 2, T()), word_of(values, 4 * i + 3, T())};
    }
    if (kRagged && count < kVector) Strided<T>::store(values, to, 1, count);
  }
  unsigned words[kWords];
};
// The same as Packed, for integers of any size.
template <class T> struct Integers : Strided<T> {
  struct alignas(sizeof(T) * kVector < 16 ? sizeof(T) * kVector : 16) Whole { T at[kVector]; };
  FN void load(const T* from, Offset, int count) {
    if (count < kVector) return Strided<T>::load(from, 1, count);
    const Whole whole = *(const Whole*)from;
    EACH(j, kVector) this->values[j] = whole.at[j];
  }
  static FN void store(const float* values, T* to, Offset, int count) { Strided<T>::store(values, to, 1, count); }
};
// A vector of FusedOperand::kOffsets.
struct Offsets {
  FN void load(Offset from, Offset by, int) { first = from, step = by; }
  FN float operator[](int j) const { return first + j * step; }
  Offset first, step;
};
FN void prefetch(const void* from, Offset, int count) {
  if (count > 0) asm volatile("prefetch.global.L2 [%0];" :: "l"(from));
}

FN float maximum(float a, float b) { float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
FN float minimum(float a, float b) { float y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
FN float sign(float x) { return x > 0 ? 1 : x < 0 ? -1 : fabsf(x); }
// a / b for a b that many elements share, as the compiler then keeps three instructions for each.
// It holds 1 / b to 44 bits, so only one quotient in a million is not the correctly rounded one.
// Both parts have the sign of b and neither is 0, which keeps zeros and infinities right.
FN float divide(float a, float b) {
  const float scale = fabsf(b) > 0x1p64f ? 0x1p-64f : fabsf(b) < 0x1p-64f ? 0x1p64f : 1, scaled = b * scale;
  float estimate; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(scaled));
  const float high = estimate * (1 - 0x1p-22f), low = estimate * fmaxf(fmaf(-high, scaled, 1), 0x1p-48f);
  a *= scale;
  return fmaf(a, high, a * low);
}
FN float sigmoid(float x) { const float small = expf(-fabsf(x)); return (x < 0 ? small : 1) / (1 + small); }

// The kinds of reduction. A thread's running sum is f64, so that rounding error does not build up
// over a long row.
struct Adding {
  typedef double Total;
  static FN float neutral() { return 0; }
  template <class T> static FN T combine(T a, float b) { return a + b; }
};
struct Largest {
  typedef float Total;
  static FN float neutral() { return __uint_as_float(0xFF800000); }
  static FN float combine(float a, float b) { return maximum(a, b); }
};
struct Smallest {
  typedef float Total;
  static FN float neutral() { return __uint_as_float(0x7F800000); }
  static FN float combine(float a, float b) { return minimum(a, b); }
};

FN int row_thread() { return kAcrossRows ? threadIdx.x % kRowThreads : threadIdx.x / kElementThreads; }
FN int element_thread() { return kAcrossRows ? threadIdx.x / kRowThreads : threadIdx.x % kElementThreads; }

FN float* meeting_place() { __shared__ float values[kThreads * kWidth]; return values; }

template <class Kind> struct Reduction {
  FN Reduction() { EACH(w, kWidth) total[w] = part[w] = Kind::neutral(); }
  FN void add(int j, float value) { part[j % kWidth] = Kind::combine(part[j % kWidth], value); }
  FN void end_turn() { EACH(w, kWidth) total[w] = Kind::combine(total[w], part[w]), part[w] = Kind::neutral(); }

  // Reduces over the threads of this block that share a row, in a fixed order, and gives them the
  // result.
  FN void join_threads(float (&result)[kWidth]) const {
    constexpr int kNear = kAcrossRows ? kRowThreads : 1, kFar = kNear * kElementThreads;
    constexpr int kStep = kNear > 32 ? kNear : 32;
    EACH(w, kWidth) result[w] = kResident ? part[w] : float(total[w]);
    _Pragma("unroll") for (int lanes = kNear; lanes < 32 && lanes < kFar; lanes *= 2) {
      EACH(w, kWidth) result[w] = Kind::combine(result[w], __shfl_xor_sync(~0u, result[w], lanes));
    }
    if (kFar <= kStep) return;
    __syncthreads();
    if (threadIdx.x % kStep < kNear) EACH(w, kWidth) meeting_place()[w * kThreads + threadIdx.x] = result[w];
    __syncthreads();
    if (kOnePass && element_thread() != 0) return;  // Only that thread stores.
    const float* first = meeting_place() + threadIdx.x / kFar * kFar + threadIdx.x % kNear;
    EACH(w, kWidth) {
      result[w] = first[w * kThreads];
      EACH(i, kFar / kStep - 1) result[w] = Kind::combine(result[w], first[w * kThreads + (i + 1) * kStep]);
    }
  }

  // When a row is split among blocks, each leaves its partial result in `totals`, which is
  // [splits, kWidth, kRowThreads], and the last block combines them.
  static FN void leave(const float (&result)[kWidth], float* totals, int split) {
    if (element_thread() == 0) EACH(w, kWidth) totals[(split * kWidth + w) * kRowThreads + row_thread()] = result[w];
  }
  static FN void join_splits(float (&result)[kWidth], const float* totals, int splits) {
    Reduction all;
    _Pragma("unroll 8") for (int split = element_thread(); split < splits; split += kElementThreads) {
      EACH(w, kWidth) all.add(w, __ldcg(totals + (split * kWidth + w) * kRowThreads + row_thread()));
      all.end_turn();
    }
    all.join_threads(result);
  }

  float part[kWidth];
  typename Kind::Total total[kWidth];
};

// Returns whether this block is the last to arrive. That block resets the counter to 0, and sees
// what the others wrote.
FN bool is_last_block(unsigned* counter, unsigned blocks) {
  __syncthreads();
  unsigned before = 0;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(blocks - 1) : "memory");
  }
  return __syncthreads_or(before == blocks - 1);
}

// On Hopper the kernel uses programmatic dependent launch. This lets the next kernel start, and
// waits for the previous one to complete.
FN void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}
)cuda";

}  // namespace trine::cuda
