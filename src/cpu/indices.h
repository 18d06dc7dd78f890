// Range checks of slots, page tables, lengths, offsets and token ids. The CPU runs them before the
// kernel, so a bad index throws before anything is written.
#pragma once

#include "core/decoder_params.h"

namespace trine::cpu {

void check_indices(const CacheWriteParams& params);
void check_indices(const AttentionParams& params);
void check_indices(const EmbeddingParams& params);
void check_indices(const PackedEmbeddingParams& params);

}  // namespace trine::cpu
