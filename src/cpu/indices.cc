#include "cpu/indices.h"

#include <algorithm>

#include "core/fail.h"

namespace trine::cpu {
namespace {

void check_starts(const AttentionParams& params, const char* name, const Indices& starts,
                  const char* tensor, int rows) {
  const char* op = params.paged ? "paged_attention: " : "attention: ";
  if (starts.at(0) != 0) fail(op, name, "[0] must be 0, got ", starts.at(0));
  for (int seq = 1; seq <= params.seqs; ++seq) {
    const int64_t previous = starts.at(seq - 1);
    if (const int64_t start = starts.at(seq); start < previous || start > rows) {
      fail(op, name, "[", seq, "] must be from ", previous, " to the ", rows, " rows of ", tensor,
           ", got ", start);
    }
  }
}

void check_ids(const Indices& ids, int64_t count, int64_t rows) {
  for (int64_t i = 0; i < count; ++i) {
    if (const int64_t id = ids.at(i); id < 0 || id >= rows) {
      fail("embedding: ids[", i, "] must name one of ", rows, " rows, got ", id);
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
  const bool ragged = params.q_starts.data != nullptr;
  if (ragged) check_starts(params, "q_starts", params.q_starts, "q", params.queries);
  if (params.kv_starts.data != nullptr) {
    check_starts(params, "kv_starts", params.kv_starts, "k", params.max_keys);
  }
  if (!params.paged) return;
  for (int seq = 0; seq < params.seqs; ++seq) {
    const int64_t queries =
        ragged ? params.q_starts.at(seq + 1) - params.q_starts.at(seq) : params.queries;
    if (queries == 0) continue;
    const int64_t length = params.seq_lens.at(seq);
    if (length < 0 || length > params.max_keys) {
      fail("paged_attention: seq_lens[", seq, "] must be from 0 to the ", params.max_keys,
           " tokens that page_table spans, got ", length);
    }
    if (length == 0) continue;
    const int64_t first_key = std::max<int64_t>(length - queries + 1 - params.window, 0);
    for (int64_t entry = first_key / params.page_size; entry * params.page_size < length; ++entry) {
      if (const int64_t page = params.page_table.at(seq, entry); page < 0 || page >= params.pages) {
        fail("paged_attention: page_table[", seq, ", ", entry, "] must name one of the cache's ",
             params.pages, " pages, got ", page);
      }
    }
  }
}

void check_indices(const EmbeddingParams& params) {
  check_ids(params.ids, params.out.count, params.table.count);
}

void check_indices(const PackedEmbeddingParams& params) {
  check_ids(params.ids, params.out.count, params.table.rows);
}

}  // namespace trine::cpu
