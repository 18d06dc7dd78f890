// The row-wise ops of rowwise.cc that a linear layer can also apply as its prologue.
#if defined(TRINE_CPU_ROWWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_ROWWISE_INL_H
#undef TRINE_CPU_ROWWISE_INL_H
#else
#define TRINE_CPU_ROWWISE_INL_H
#endif

#include <hwy/highway.h>

#include "core/decoder_params.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

void rms_norm_row(const RmsNormParams& params, int64_t row);
void gated_row(const GatedParams& params, int64_t row);

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
