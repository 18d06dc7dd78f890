// On the CPU a bad index raises before anything is written.
#pragma once

#include "core/decoder_params.h"

namespace trine::cpu {

void check_indices(const CacheWriteParams& params);
void check_indices(const AttentionParams& params);
void check_indices(const EmbeddingParams& params);
void check_indices(const TernaryEmbeddingParams& params);

}  // namespace trine::cpu
