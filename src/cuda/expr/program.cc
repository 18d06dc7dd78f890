#include "cuda/expr/program.h"

#include <bit>

#include "core/stack_arena.h"
#include "cuda/expr/prelude.h"
#include "cuda/runtime/jit.h"

namespace trine::cuda {

JitProgram::JitProgram(const FusedKernel& kernel, const DeviceFacts& facts)
    : plan_(plan_fused(kernel, facts)), source_(generate_source(kernel, plan_)) {}

std::string JitProgram::source() const {
  return source_.constants + kFusedPrelude + "\n" + source_.body;
}

void JitProgram::launch(const Gpu& gpu, int device, const FusedBuffers& buffers) const {
  if (function_ == nullptr) function_ = load_function(device, source(), kFusedEntry);
  StackArena arena;
  std::pmr::vector<int64_t> words(source_.words.begin(), source_.words.end(), &arena);
  for (const auto& [kind, index, word] : source_.slots) {
    using Kind = FusedSource::Slot::Kind;
    switch (kind) {
      case Kind::kBuffer: words[word] = reinterpret_cast<intptr_t>(buffers.pointers[index]); break;
      case Kind::kNumber: words[word] = std::bit_cast<uint32_t>(buffers.numbers[index]); break;
      case Kind::kScratch: words[word] = reinterpret_cast<intptr_t>(buffers.scratch); break;
      case Kind::kCounter: words[word] = reinterpret_cast<intptr_t>(gpu.counters); break;
    }
  }
  launch_function(gpu, function_,
                  {.blocks = static_cast<unsigned>(plan_.grid.row_blocks * plan_.grid.splits),
                   .threads = plan_.layout.row_threads * plan_.layout.element_threads,
                   .early_start = true},
                  words.data());
}

}  // namespace trine::cuda
