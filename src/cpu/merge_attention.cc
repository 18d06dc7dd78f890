#include "core/fail.h"
#include "cpu/kernels.h"

namespace trine::cpu {

void merge_attention(const Cpu& /*cpu*/, const MergeParams& /*params*/) {
  fail("merge_attention: not available on the CPU");
}

}  // namespace trine::cpu
