#include <cstdlib>
#include <numbers>

#include "cuda/attention/arguments.cuh"
#include "cuda/launches.h"

namespace trine::cuda {
namespace {

int tune(const char* name, int usual) { const char* v = std::getenv(name); return v ? std::atoi(v) : usual; }  // TUNE

template <KeyType kType>
void launch_for(const Gpu& gpu, AttentionArguments arguments) {
  constexpr bool kHalves = kType == KeyType::kF16 || kType == KeyType::kBF16;
  const double scale = kHalves ? arguments.params.scale : 1;
  const double softcap = arguments.params.softcap;
  arguments.cap_scale = softcap > 0 ? static_cast<float>(scale / softcap) : 0;
  arguments.log2_scale = static_cast<float>((softcap > 0 ? softcap : scale) * std::numbers::log2e);

  if (arguments.plan.decode.teams > 0) launch_decode<kType>(gpu, arguments);
  if (arguments.plan.prefill.blocks == 0) return;
  if constexpr (kHalves) {
    if (arguments.plan.prefill.sm90) return launch_sm90_prefill<kType>(gpu, arguments);
  }
  launch_sm80_prefill<kType>(gpu, arguments);
}

}  // namespace

void attention(const Gpu& gpu, const AttentionParams& params, std::byte* scratch) {
  const AttentionArguments arguments{
      .params = params,
      .plan = plan_attention(params, gpu.facts),
      .vector_out = is_vectorizable(params.out, params.dim, 4 * size_of(params.out.dtype)),
      .partials = reinterpret_cast<float*>(scratch),
      .counters = gpu.counters,
      .errors = gpu.errors,
      .tune = {tune("T_0", 0), tune("T_1", 0), tune("T_2", 0), tune("T_3", 0)}};  // TUNE
  switch (arguments.plan.key_type) {
    case KeyType::kF16: return launch_for<KeyType::kF16>(gpu, arguments);
    case KeyType::kBF16: return launch_for<KeyType::kBF16>(gpu, arguments);
    case KeyType::kFp8: return launch_for<KeyType::kFp8>(gpu, arguments);
    case KeyType::kF32: return launch_for<KeyType::kF32>(gpu, arguments);
  }
}

}  // namespace trine::cuda
