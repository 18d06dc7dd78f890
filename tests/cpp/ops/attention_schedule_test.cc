// Batches large or uneven enough to reach every way in which the GPU divides its work: decode
// shares the keys of the whole batch among a fixed grid, and prefill deals tiles of rows to
// resident blocks.
#include <deque>
#include <string>

#include "harness/attention_cases.h"

namespace trine::test {
namespace {

constexpr Types kF16{DType::kF16};
constexpr Types kBF16{DType::kBF16};
constexpr Types kF32{DType::kF32};
constexpr Types kF16OverFp8{DType::kF16, kFp8};
constexpr Types kBF16OverFp8{DType::kBF16, kFp8};

std::vector<int64_t> drawn(int64_t count, int64_t low, int64_t high) {
  const Values values = Random(static_cast<uint32_t>(count + high)).integers({count}, low, high);
  return {values.data.begin(), values.data.end()};
}

// `count` sequences of length `usual`, but for those named.
std::vector<int64_t> skewed(int64_t count, int64_t usual,
                            std::initializer_list<std::pair<int, int64_t>> others) {
  std::vector lengths(count, usual);
  for (const auto& [seq, length] : others) lengths[seq] = length;
  return lengths;
}

std::vector<AttentionCase> decode_cases() {
  std::vector<AttentionCase> cases;
  const auto add = [&](const std::string& name, const Geometry& geometry,
                       std::initializer_list<Types> all_types, const Settings& settings = {},
                       const Layouts& layouts = {}, Form form = Form::kPaged) {
    for (const Types& types : all_types) {
      cases.push_back(
          {name, geometry, types, with_scales(settings, types, geometry.kv_heads), layouts, form});
    }
  };
  const Geometry skew{.lengths = skewed(128, 40, {{77, 20011}}), .heads = 4, .dim = 32};
  add("long_among_short", skew, {kBF16, kF32, kF16OverFp8});
  add("long_among_short", skew, {kF16}, {}, {}, Form::kPacked);
  add("long_among_short_invariant", skew, {kF16}, {.batch_invariant = true});
  add("long_among_short_all_options", skew, {kF16, kF32, kBF16OverFp8}, all_options(4, 5000));
  add("long_among_short_tokens_innermost", skew, {kF32, kF16}, {}, {.k = kTokensInnermost});
  add("long_at_both_ends",
      {.lengths = skewed(70, 3, {{0, 7000}, {1, 4097}, {69, 6000}}), .heads = 2}, {kF16});
  add("long_among_empty", {.lengths = skewed(700, 0, {{300, 9000}, {650, 1}}), .heads = 2},
      {kF16, kF32}, {.sinks = head_sinks(2)});
  add("all_empty", {.lengths = skewed(600, 0, {}), .heads = 4, .kv_heads = 2}, {kBF16, kF32});
  add("fewer_keys_than_blocks", {.lengths = {1, 2, 0, 1}, .heads = 2}, {kF16});
  add("equal_lengths", {.lengths = skewed(264, 128, {}), .heads = 2, .dim = 32}, {kBF16});
  add("middling_lengths", {.lengths = drawn(37, 0, 900), .heads = 8, .kv_heads = 2}, {kF16, kF32});
  add("thousands_of_tiny", {.lengths = drawn(5000, 0, 5), .heads = 2, .dim = 32, .page_size = 4},
      {kBF16, kF32, kF16OverFp8});
  add("thousands_of_tiny_chunks",
      {.lengths = drawn(3000, 0, 9),
       .queries = drawn(3000, 0, 3),
       .padding = 500,
       .heads = 2,
       .dim = 32,
       .page_size = 3},
      {kF16, kF32});
  add("window_far_into_the_table", {.lengths = {1000003, 70000, 5}, .heads = 4}, {kF16, kF32},
      {.window = 3000});
  add("wide_table", {.lengths = {700, 3}, .heads = 4, .spare_entries = 100000}, {kF16});

  for (const int64_t kv_heads : {5, 8, 40, 300}) {
    add(concat("kv_heads", kv_heads),
        {.lengths = {12000 / kv_heads, 0, 3, 2500 / kv_heads},
         .heads = 2 * kv_heads,
         .kv_heads = kv_heads,
         .dim = 32},
        {kF16, kF32, kBF16OverFp8});
  }
  for (const int64_t group : {7, 16, 17, 32, 33, 64, 130}) {
    add(concat("group", group), {.lengths = {2100, 70, 0}, .heads = group}, {kBF16, kF32},
        {.sinks = head_sinks(group)});
  }
  for (const int64_t dim : {72, 96, 128, 160, 256}) {
    add(concat("dim", dim), {.lengths = {2100, 19, 333}, .heads = 4, .dim = dim},
        {kF16, kF32, kBF16OverFp8});
  }
  for (const int64_t page_size : {1, 5, 24, 256}) {
    add(concat("page", page_size), {.lengths = {3000, 19, 333}, .heads = 4, .page_size = page_size},
        {kBF16, kF16OverFp8});
  }
  for (const int64_t queries : {2, 3, 4, 5, 8, 16, 17, 32}) {
    // The newest keys straddle a multiple of every block size, so some rows see none of the last.
    const int64_t group = queries % 2 == 0 ? 4 : 1;
    const Geometry geometry{.lengths = {2048 + queries / 2, 600, queries - 1},
                            .queries = {queries, 1, queries},
                            .padding = 2,
                            .heads = group};
    add(concat("queries", queries), geometry, {kF16, kF32});
    add(concat("queries", queries, "_all_options"), geometry, {kBF16}, all_options(group, 1026));
  }
  return cases;
}

using DecodeSchedule = AttentionCaseTest;
TRINE_CASES_ON_TARGETS(DecodeSchedule, decode_cases(), fast_targets());

TEST_P(DecodeSchedule, MatchesReference) { EXPECT_TRUE(matches_reference()); }

// Whole and partial tiles of rows over whole and partial blocks of keys, with a decode between
// them.
Geometry chunks(int64_t group, int64_t kv_heads, int64_t dim, int64_t page_size = 16) {
  return {.lengths = {523, 300, 256, 200 / group},
          .queries = {210 / group, 1, 128 / group, 200 / group},
          .padding = 2,
          .heads = group * kv_heads,
          .kv_heads = kv_heads,
          .dim = dim,
          .page_size = page_size};
}

std::vector<AttentionCase> prefill_cases() {
  std::vector<AttentionCase> cases;
  // The two 16-bit types share their code, so they take turns.
  const auto add = [&](const std::string& name, const Geometry& geometry,
                       const Settings& settings = {}, Form form = Form::kPaged,
                       const Layouts& layouts = {}) {
    cases.push_back(
        {name, geometry, cases.size() % 2 == 0 ? kF16 : kBF16, settings, layouts, form});
  };
  for (const int64_t dim : {64, 128, 256}) {
    const std::string name = concat("dim", dim);
    for (const int64_t page_size : {1, 8, 12, 16, 24, 32, 64, 256}) {
      add(concat(name, "_page", page_size), chunks(1, 1, dim, page_size));
    }
    for (const int64_t group : {3, 4, 7}) add(concat(name, "_group", group), chunks(group, 2, dim));
    add(name + "_head_major", chunks(2, 2, dim), {}, Form::kPaged, {.k = kHeadMajor});
    add(name + "_interleaved", chunks(2, 2, dim), {}, Form::kPaged, {.interleave = 3});
    add(name + "_all_options", chunks(3, 1, dim), all_options(3, 200));
    add(name + "_full", chunks(1, 1, dim), {.causal = false});
    add(name, chunks(2, 2, dim), {}, Form::kPacked);
    add(name, uniform(2, 200, 330, 2, 1, dim), {}, Form::kBatched);
    add(name + "_window", uniform(1, 450, 700, 1, 1, dim), {.window = 131}, Form::kBatched);
    add(name + "_tiles_with_no_key", {.lengths = {130, 0}, .queries = {700, 260}, .dim = dim},
        {.sinks = head_sinks(1)});
  }
  for (const int64_t dim : {32, 72, 96, 160}) {
    add(concat("dim", dim), chunks(3, 2, dim));
    add(concat("dim", dim, "_page5"), chunks(1, 1, dim, 5), {.window = 300});
    add(concat("dim", dim), chunks(1, 2, dim), {}, Form::kPacked);
  }
  for (const int64_t window : {1, 63, 128, 129, 500}) {
    add(concat("window", window), {.lengths = {5000, 400}, .queries = {400, 400}},
        {.window = window});
  }
  Geometry edges;
  for (const int64_t size : {63, 64, 65, 127, 128, 129, 191, 192, 193, 383, 384, 385}) {
    edges.lengths.insert(edges.lengths.end(), {size, size + 128});
    edges.queries.insert(edges.queries.end(), 2, size);
  }
  add("sizes_around_tiles", edges);
  add("sizes_around_tiles", edges, {}, Form::kPacked);
  add("group130", {.lengths = {300, 40}, .queries = {3, 1}, .heads = 130, .dim = 128});
  add("group64", {.lengths = {300, 40}, .queries = {8, 1}, .heads = 64});
  add("long_context", {.lengths = {6000}, .queries = {70}, .heads = 3});

  // Each of these has over 400 tiles, some of whose rows see no key.
  const auto many = [](int64_t dim) {
    return Geometry{.lengths = drawn(210, 0, 150),
                    .queries = drawn(210, 9, 24),
                    .padding = 300,
                    .heads = 4,
                    .kv_heads = 2,
                    .dim = dim};
  };
  add("many_tiles_dim64", many(64));
  add("many_tiles_dim128", many(128), all_options(4, 70));
  add("many_tiles", many(32), {.causal = false}, Form::kPacked);
  add("many_tiles", uniform(13, 200, 200, 16, 16, 32), {}, Form::kBatched);
  add("many_tiles_dim256", {.lengths = skewed(410, 9, {{3, 200}, {150, 0}, {270, 129}, {409, 64}}),
                            .queries = drawn(410, 5, 6),
                            .heads = 4,
                            .dim = 256});

  for (const int64_t dim : {64, 80, 128, 256}) {
    for (const Types& types : {kF32, kF16OverFp8, kBF16OverFp8}) {
      cases.push_back({concat("dim", dim), chunks(3, 2, dim), types, with_scales({}, types, 2)});
    }
  }
  cases.push_back({"many_tiles", many(32), kF32});
  cases.push_back({"many_tiles", many(32), kBF16OverFp8, with_scales({}, kBF16OverFp8, 2)});
  return cases;
}

using PrefillSchedule = AttentionCaseTest;
TRINE_CASES_ON_TARGETS(PrefillSchedule, prefill_cases(), fast_targets());

TEST_P(PrefillSchedule, MatchesReference) { EXPECT_TRUE(matches_reference()); }

using AttentionSchedule = TargetTest;
TRINE_ON_TARGETS(AttentionSchedule, fast_targets());

// Counters live in the context, so each call must leave them as it found them.
TEST_P(AttentionSchedule, CallsOfEveryKindShareAContext) {
  const std::pair<Geometry, Types> kinds[] = {
      {{.lengths = {6000}, .heads = 4}, kF16},
      {chunks(2, 1, 64), kBF16},
      {{.lengths = drawn(40, 0, 300), .heads = 6, .kv_heads = 3, .dim = 32}, kF16},
      {{.lengths = {0, 0}}, kF16},
      {{.lengths = {1500, 2}, .queries = {3, 2}, .heads = 2}, kF32},
      {{.lengths = {900, 1700}, .heads = 8}, kBF16OverFp8}};
  std::deque<AttentionCall> calls;
  std::vector<Attended> first;
  for (const auto& [geometry, types] : kinds) {
    const PagedProblem problem = PagedProblem::random(geometry, types);
    first.push_back(calls.emplace_back(context(), problem, types).run_with_lse());
    ASSERT_TRUE(attention_near(first.back(), problem.reference(), target(), types));
  }
  Random random;
  for (int turn = 0; turn < 40; ++turn) {
    const int64_t kind = random.integer(0, std::ssize(calls) - 1);
    calls[kind].out().write(Values::filled(first[kind].out.shape, kNan));
    ASSERT_TRUE(identical(calls[kind].run_with_lse(), first[kind]))
        << "kind " << kind << " on turn " << turn;
  }
}

}  // namespace
}  // namespace trine::test
