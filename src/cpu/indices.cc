#include "cpu/indices.h"

#include <algorithm>
#include <utility>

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

// Engines pass their scales whatever the cache's dtype, so an array of ones is no error.
template <class Params>
void check_scales(const char* op, const Params& params, DType cache) {
  if (cache == DType::kF8E4M3) return;
  for (const auto& [name, scales] :
       {std::pair{"k_scale", params.k_scale}, {"v_scale", params.v_scale}}) {
    for (int64_t head = 0; scales.data != nullptr && head < params.kv_heads; ++head) {
      if (scales.at(head) == 1) continue;
      fail(op, ": ", name, " is only for an fp8 cache, so with one of ", cache,
           " it must be 1, got ", scales.at(head));
    }
  }
}

void check_tree(const Indices& tree, int seq, int64_t first, int64_t queries) {
  if (queries > kMaxTreeQueries) {
    fail("paged_attention: with a tree, a sequence has at most ", kMaxTreeQueries,
         " queries, but q_starts gives sequence ", seq, " ", queries);
  }
  for (int64_t query = 0; query < queries; ++query) {
    if (const int64_t parent = tree.at(first + query); parent < -1 || parent >= query) {
      fail("paged_attention: tree[", first + query, "] must be -1 or one of the ", query,
           " earlier queries of its sequence, got ", parent);
    }
  }
}

}  // namespace

void check_indices(const CacheWriteParams& params) {
  check_scales("cache_write", params, params.k_cache.dtype);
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
  check_scales("paged_attention", params, params.k.dtype);
  for (int seq = 0; seq < params.seqs; ++seq) {
    const int64_t queries =
        ragged ? params.q_starts.at(seq + 1) - params.q_starts.at(seq) : params.queries;
    if (queries == 0) continue;
    if (params.tree.data != nullptr) {
      check_tree(params.tree, seq, ragged ? params.q_starts.at(seq) : seq, queries);
    }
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
