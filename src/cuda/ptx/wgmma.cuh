// wgmma, the asynchronous matrix product that a warpgroup (four warps) issues together on sm_90a:
// d [64, n] += a [64, k] @ b [k, n].
//
// `a` is either in registers, where each warp holds 16 rows laid out as for mma, or in shared
// memory like `b`. `b` is in shared memory, in rows of 128 bytes with the 128-byte swizzle. It is
// normally K-major: there are n rows, and one instruction reads 32 bytes of each. When transposed
// (MN-major), a row holds 64 of the n columns, and one instruction reads 16 rows.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace trine::cuda::ptx {

// The swizzle pattern repeats every eight rows, so an operand must be aligned to this size.
inline constexpr int kSwizzleBytes = 8 * 128;

// Builds the matrix descriptor of an operand in shared memory. Adding to `address` steps along the
// rows. For a transposed operand, `column_bytes` is the distance to the next 64 of the n columns.
__device__ inline uint64_t describe_swizzled(uint32_t address, uint32_t column_bytes = 16) {
  return ((address & 0x3FFFFU) >> 4U | column_bytes / 16 << 16U) |
         uint64_t{kSwizzleBytes / 16} << 32U | uint64_t{1} << 62U;
}

// Advances a descriptor by `bytes`. No carry reaches the high word, so a 32-bit addition is enough.
__device__ inline uint64_t moved(uint64_t description, uint32_t bytes) {
  return (description & 0xFFFFFFFF00000000U) | (static_cast<uint32_t>(description) + bytes / 16);
}

// This fence must come between writing registers and issuing the wgmma that reads them.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are unfinished. The compiler does not know that
// this changes the accumulators, so call ptx::pin on them before reading them.
template <int kPending>
__device__ inline void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Register reallocation (setmaxnreg) for a warp-specialised block that has an SM to itself. The
// producer warpgroup gives up registers, and the kGroups consumer warpgroups claim them. A claim
// for more than were given up would wait for ever, which the static_assert rules out.
template <int kGroups>
struct RegisterTrade {
  static constexpr int kLoading = kGroups == 2 ? 40 : 32;
  static constexpr int kComputing = kGroups == 2 ? 232 : 160;
  static constexpr int kAtLaunch = (64 << 10) / (128 * (kGroups + 1)) / 8 * 8;
  static_assert(kLoading + kGroups * kComputing <= (kGroups + 1) * kAtLaunch);

  static __device__ void give() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLoading));
  }
  static __device__ void claim() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kComputing));
  }
};

// Inline PTX has no loops, so these macros spell out the lists of accumulator registers.
#define TRINE_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TRINE_NAMES_16 TRINE_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TRINE_NAMES_32                                                            \
  TRINE_NAMES_16                                                                  \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31"
#define TRINE_NAMES_48                                                            \
  TRINE_NAMES_32                                                                  \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
  "%47"
#define TRINE_NAMES_64                                                            \
  TRINE_NAMES_48                                                                  \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, " \
  "%63"
#define TRINE_SUMS_8(kind, i)                                                                 \
  kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3]), kind(d[i + 4]), kind(d[i + 5]), \
      kind(d[i + 6]), kind(d[i + 7])
#define TRINE_SUMS_16(kind, i) TRINE_SUMS_8(kind, i), TRINE_SUMS_8(kind, i + 8)
#define TRINE_SUMS_32(kind, i) TRINE_SUMS_16(kind, i), TRINE_SUMS_16(kind, i + 16)
#define TRINE_SUMS_48(kind, i) TRINE_SUMS_32(kind, i), TRINE_SUMS_16(kind, i + 32)
#define TRINE_SUMS_64(kind, i) TRINE_SUMS_32(kind, i), TRINE_SUMS_32(kind, i + 32)
#define TRINE_PRODUCT(n, count, types, kind, operands, flag, options, ...)                \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag                                 \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #n types " {" TRINE_NAMES_##count \
               "}, " operands ", add" options "; }"                                       \
               : TRINE_SUMS_##count(kind, 0)                                              \
               : "l"(b), "r"(int{add}), __VA_ARGS__)
#define TRINE_FLOAT_PRODUCT(n, count, ...)                           \
  if constexpr (std::is_same_v<T, __half>) {                         \
    TRINE_PRODUCT(n, count, "k16.f32.f16.f16", "+f", __VA_ARGS__);   \
  } else {                                                           \
    TRINE_PRODUCT(n, count, "k16.f32.bf16.bf16", "+f", __VA_ARGS__); \
  }
#define TRINE_A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
// The arguments from b_name on are the asm placeholders of the operands after the accumulators.
#define TRINE_WGMMA(n, count, b_name, flag, a0, a1, a2, a3, last)                                 \
  template <class T, bool kTransposed = false, class Sum>                                         \
  __device__ __forceinline__ void wgmma(Sum(&d)[count], const uint32_t (&a)[4], uint64_t b,       \
                                        bool add) {                                               \
    if constexpr (std::is_same_v<T, int8_t>) {                                                    \
      TRINE_PRODUCT(n, count, "k32.s32.s8.s8", "+r", "{" a0 ", " a1 ", " a2 ", " a3 "}, " b_name, \
                    flag, "", TRINE_A);                                                           \
    } else {                                                                                      \
      TRINE_FLOAT_PRODUCT(n, count, "{" a0 ", " a1 ", " a2 ", " a3 "}, " b_name, flag,            \
                          ", 1, 1, " last, TRINE_A, "n"(int{kTransposed}))                        \
    }                                                                                             \
  }                                                                                               \
  template <class T>                                                                              \
  __device__ __forceinline__ void wgmma(float (&d)[count], uint64_t a, uint64_t b, bool add) {    \
    TRINE_FLOAT_PRODUCT(n, count, a0 ", " b_name, flag, ", 1, 1, 0, 0", "l"(a))                   \
  }

// These define wgmma<T>(d, a, b, add) for each n, where T is int8_t, __half or __nv_bfloat16.
// Unless `add` is set, the product overwrites d.
TRINE_WGMMA(32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
TRINE_WGMMA(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
TRINE_WGMMA(96, 48, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
TRINE_WGMMA(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")

}  // namespace trine::cuda::ptx
