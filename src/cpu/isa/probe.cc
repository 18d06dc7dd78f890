// Micro-benchmarks of the CPU's peak memory bandwidth and arithmetic throughput, for a roofline.
// The memory probes divide their buffer evenly among the threads. The arithmetic probes use enough
// independent accumulators to keep every execution port of a core busy.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/isa/int8_kernel.h"
#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/isa/probe.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

// Several streams with software prefetch keep more cache misses in flight than one plain loop does.
void read_memory(const std::byte* memory, int64_t bytes) {
  constexpr int kStreams = 4;
  constexpr int64_t kLine = 64;
  constexpr int64_t kAhead = 16 * kLine;
  const int64_t length = bytes / kStreams;
  auto seen = hn::Zero(kI32);
  for (int64_t at = 0; at < length; at += kLine) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const std::byte* line = memory + stream * length + at;
      __builtin_prefetch(line + kAhead);
      for (int64_t i = 0; i < kLine; i += 4 * kLanes) {
        seen = hn::Xor(seen, hn::LoadU(kI32, reinterpret_cast<const int32_t*>(line + i)));
      }
    }
  }
  [[maybe_unused]] const volatile int32_t kept = hn::GetLane(hn::MaxOfLanes(kI32, seen));
}

int64_t float_probe(int64_t rounds) {
  // On the scalar target the compiler auto-vectorises four accumulators into one, as it does in the
  // kernels, so it takes four times as many.
  constexpr int kChains = kHas32Registers ? 24 : kLanes == 1 ? 48 : 12;
  const volatile float unknown = 0.75F;
  const Vector factor = splat(unknown);
  const Vector term = splat(unknown);
  Vector sums[kChains];
  for (Vector& sum : sums) sum = splat(unknown);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 48
    for (Vector& sum : sums) {
      // The accumulator must be an operand that the FMA overwrites. On NEON that is the addend, and
      // on x86 it may be a factor.
      sum = HWY_TARGET == HWY_NEON ? hn::MulAdd(factor, term, sum) : hn::MulAdd(sum, factor, term);
    }
  }
  HWY_ALIGN float results[kChains][kLanes];
#pragma GCC unroll 48
  for (int chain = 0; chain < kChains; ++chain) store(sums[chain], results[chain]);
  asm volatile("" : : "r"(results) : "memory");
  return rounds * kChains * kLanes * 2;
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {
namespace {

Probe arithmetic_probe(int threads, int64_t (*loop)(int64_t)) {
  // There are many tasks, so that fast cores take more of them than slow cores, as in the kernels.
  constexpr int64_t kRounds = 1 << 14;
  const int64_t tasks = int64_t{threads} * 256;
  return {[=] { parallel_for(threads, tasks, [=](int64_t, int) { loop(kRounds); }); },
          static_cast<double>(tasks * loop(kRounds))};
}

}  // namespace

Probe make_probe(ProbeKind kind, Scratch memory) {
  const Cpu cpu{default_target(), default_threads()};
  if (kind == ProbeKind::kFloat) {
    return arithmetic_probe(cpu.threads, TRINE_FOR_TARGET(cpu, float_probe));
  }
  if (kind == ProbeKind::kInt8) return arithmetic_probe(cpu.threads, cpu.target.int8->probe);

  constexpr int64_t kPage = 4096;
  const int64_t tasks = int64_t{cpu.threads} * 4;
  const int64_t half = std::ssize(memory) / 2 / tasks / kPage * kPage;
  const auto read = TRINE_FOR_TARGET(cpu, read_memory);
  const auto move = [=](int64_t task, int) {
    std::byte* part = memory.data() + 2 * half * task;
    if (kind == ProbeKind::kRead) return read(part, 2 * half);
    std::memcpy(part + half, part, half);
  };
  return {[=] { parallel_for(cpu.threads, tasks, move); }, static_cast<double>(2 * half * tasks)};
}

}  // namespace trine::cpu
#endif
