#include "cpu/indices.h"

#include "core/fail.h"

namespace trine::cpu {
namespace {

void check_q_starts(const AttentionParams& params) {
  if (params.q_starts.at(0) != 0) {
    fail("paged_attention: q_starts[0] must be 0, got ", params.q_starts.at(0));
  }
  for (int seq = 1; seq <= params.seqs; ++seq) {
    const int64_t previous = params.q_starts.at(seq - 1);
    if (const int64_t start = params.q_starts.at(seq); start < previous || start > params.queries) {
      fail("paged_attention: q_starts[", seq, "] must be from ", previous, " to the ",
           params.queries, " rows of q, got ", start);
    }
  }
}

}  // namespace

void check_indices(const CacheWriteParams& params) {
  const int64_t slots = params.pages * params.page_size;
  for (int64_t token = 0; token < params.tokens; ++token) {
    if (const int64_t slot = params.slots.at(token); slot >= slots) {
      fail("cache_write: slots[", token, "] must be below the cache's ", slots, " slots, got ",
           slot);
    }
  }
}

void check_indices(const AttentionParams& params) {
  if (!params.paged) return;
  const bool ragged = params.q_starts.data != nullptr;
  if (ragged) check_q_starts(params);
  for (int seq = 0; seq < params.seqs; ++seq) {
    if (ragged && params.q_starts.at(seq) == params.q_starts.at(seq + 1)) continue;
    const int64_t length = params.seq_lens.at(seq);
    if (length < 0 || length > params.max_keys) {
      fail("paged_attention: seq_lens[", seq, "] must be from 0 to the ", params.max_keys,
           " tokens that page_table spans, got ", length);
    }
    for (int64_t entry = 0; entry * params.page_size < length; ++entry) {
      if (const int64_t page = params.page_table.at(seq, entry); page < 0 || page >= params.pages) {
        fail("paged_attention: page_table[", seq, ", ", entry, "] must name one of the cache's ",
             params.pages, " pages, got ", page);
      }
    }
  }
}

void check_indices(const EmbeddingParams& params) {
  for (int64_t row = 0; row < params.out.count; ++row) {
    if (const int64_t id = params.ids.at(row); id < 0 || id >= params.table.count) {
      fail("embedding: ids[", row, "] must name one of ", params.table.count, " rows, got ", id);
    }
  }
}

}  // namespace trine::cpu
