// Shapes, layouts, types and options drawn together, for the combinations that no list thought of.
#include <algorithm>
#include <cmath>

#include "harness/attention_cases.h"
#include "harness/property.h"

namespace trine::test {
namespace {

Types draw_types(Draw& draw, Form form) {
  Types types{draw.float_type()};
  if (draw.one_in(8)) types.cache = draw.float_type();
  if (form == Form::kPaged && draw.one_in(4)) types.cache = kFp8;
  if (draw.one_in(8)) types.out = draw.float_type();
  types.sinks = draw.float_type();
  draw.note(form, ", ", types, ", sinks in ", types.sinks);
  return types;
}

Geometry draw_geometry(Draw& draw, Form form) {
  Geometry geometry;
  geometry.kv_heads = draw.one_of({1, 1, 2, 3});
  const int64_t group = draw.one_of({1, 1, 2, 3, 4, 7, 8, 20});
  geometry.heads = geometry.kv_heads * group;
  geometry.dim =
      draw.one_in(4) ? draw.integer(1, 256) : draw.one_of({8, 32, 64, 64, 72, 96, 128, 128, 256});
  geometry.page_size = draw.one_of({1, 3, 8, 16, 16, 24, 32, 64, 100});
  geometry.spare_entries = draw.size(20);
  const bool decode_only = form == Form::kPaged && draw.one_in(3);
  const int64_t seqs = draw.one_in(10) ? draw.integer(6, 80) : draw.integer(1, 5);
  const int64_t crowd = geometry.kv_heads * (1 + seqs / 6);
  for (int64_t seq = 0; seq < seqs; ++seq) {
    geometry.lengths.push_back(draw.size((decode_only ? 2000 : 700) / crowd));
    if (decode_only) continue;
    geometry.queries.push_back(draw.one_in(4) ? 1 : draw.size(500 / group / (1 + seqs / 6)));
  }
  if (form == Form::kBatched) {
    std::ranges::fill(geometry.lengths, geometry.lengths[0]);
    std::ranges::fill(geometry.queries, geometry.queries[0]);
  } else if (!decode_only) {
    geometry.padding = draw.size(20);
  }
  draw.note("lengths ", testing::PrintToString(geometry.lengths), ", queries ",
            testing::PrintToString(geometry.queries), ", padding ", geometry.padding, ", heads ",
            geometry.heads, "/", geometry.kv_heads, ", dim ", geometry.dim, ", pages of ",
            geometry.page_size);
  return geometry;
}

Settings draw_settings(Draw& draw, const Geometry& geometry, const Types& types) {
  Settings settings{.causal = !draw.one_in(4), .batch_invariant = draw.one_in(4)};
  if (draw.one_in(3)) {
    settings.scale = draw.one_of({2.0F, 0.3F, 0.0F, -1.0F}) / std::sqrt(float(geometry.dim));
  }
  if (settings.causal && draw.one_in(2)) settings.window = 1 + draw.size(400);
  if (draw.one_in(3)) settings.softcap = draw.one_of({1.0F, 5.0F, 30.0F});
  if (draw.one_in(3)) settings.sinks = head_sinks(geometry.heads);
  draw.note("causal ", settings.causal, ", invariant ", settings.batch_invariant, ", scale ",
            testing::PrintToString(settings.scale), ", window ", settings.window.value_or(0),
            ", softcap ", settings.softcap.value_or(0), ", sinks ", settings.sinks.has_value());
  return draw.one_in(4) ? settings : with_scales(settings, types, geometry.kv_heads);
}

void draw_variants(Draw& draw, Form form, Geometry& geometry, Settings& settings) {
  if (draw.one_in(4)) geometry.dim = draw.one_of({draw.integer(257, 576), int64_t{576}});
  if (draw.one_in(2) || geometry.dim > 512) {
    geometry.value_dim = draw.one_of<int64_t>({draw.integer(1, 512), 32, 64, 128});
  }
  if (form == Form::kPaged && draw.one_in(3)) {
    for (int64_t& queries : geometry.queries) queries = std::min<int64_t>(queries, 64);
    settings.causal = true;
    settings.window.reset();
    settings.tree = random_tree(draw, geometry);
  } else {
    if (draw.one_in(2)) settings.alibi_slopes = head_slopes(geometry.heads);
    if (!settings.window) settings.window_size = {draw.size(300) - 1, draw.size(300) - 1};
    // ALiBi costs a query the accuracy of f32 if all its keys are far away.
    for (size_t seq = 0; settings.alibi_slopes && seq < geometry.queries.size(); ++seq) {
      geometry.queries[seq] = std::min(geometry.queries[seq], geometry.lengths[seq] + 8);
    }
  }
  const WindowSize window = settings.window_size.value_or(WindowSize{});
  draw.note("then dims ", geometry.dim, " and ", geometry.value_dim.value_or(geometry.dim),
            ", tree ", settings.tree.has_value(), ", ALiBi ", settings.alibi_slopes.has_value(),
            ", window (", window.back, ", ", window.ahead, ")");
}

Layouts draw_layouts(Draw& draw, Form form) {
  constexpr unsigned kHeads = 0b0100, kChannels = 0b1000;
  const int rank = form == Form::kBatched ? 4 : 3;
  // Rows of NaN follow packed keys, so those cannot repeat along their tokens.
  const unsigned cache_axes = form == Form::kPacked ? kHeads | kChannels : ~0U;
  Layouts layouts{.k = draw.layout("k", 4, cache_axes), .index_type = draw.index_type()};
  if (draw.one_in(2)) layouts.v = draw.layout("v", 4, cache_axes);
  // With both q and k the same in every channel, scores would be too large for f32's accuracy.
  layouts.q = draw.layout("q", rank, (layouts.k.repeated & kChannels) != 0 ? 0 : ~0U);
  layouts.out = draw.layout("out", rank);
  layouts.lse = draw.layout("lse", rank - 1);
  layouts.indices = draw.layout(concat(layouts.index_type, " indices"), 0);
  if (draw.one_in(8)) {
    layouts.interleave = draw.integer(0, 4);
    draw.note("k and v are interleaved instead, at axis ", *layouts.interleave);
  }
  return layouts;
}

// Gives the problem's tensors the repeats of their layouts.
template <class Problem>
void fit(Draw& draw, const Types& types, const Layouts& layouts, Problem& problem) {
  problem.q = repeated(std::move(problem.q), layouts.q.repeated);
  for (const auto& [cache, axes] :
       {std::pair{&problem.k, layouts.k.repeated}, {&problem.v, layouts.v.repeated}}) {
    // Unused slots hold NaN, which must not be the value that repeats.
    if ((axes & 0b0011U) != 0) *cache = draw.normal(cache->shape, types.cache);
    *cache = repeated(std::move(*cache), axes);
  }
  // A query is judged by its largest result, and with few distinct channels all of them may cancel.
  if (problem.v.shape[3] < 24 || (layouts.v.repeated & 0b1100U) != 0) {
    for (double& value : problem.v.data) value = std::abs(value);
  }
}

testing::AssertionResult drawn_attention(Draw& draw, Form form) {
  const Types types = draw_types(draw, form);
  Geometry geometry = draw_geometry(draw, form);
  Settings settings = draw_settings(draw, geometry, types);
  Layouts layouts = draw_layouts(draw, form);
  if (draw.one_in(3)) draw_variants(draw, form, geometry, settings);
  if (geometry.value_dim) layouts.interleave.reset();
  const auto compare = [&](const AttentionCall& call, const Attended& expected) {
    Attended actual = draw.one_in(4) ? Attended{call.run(), expected.lse} : call.run_with_lse();
    actual.out = forgiven(std::move(actual.out), expected.out, types.out, 0);
    return attention_near(actual, expected, draw.target, types);
  };
  PagedProblem problem = PagedProblem::random(geometry, types, settings);
  if (form == Form::kBatched) {
    UnpagedProblem batch = problem.batched();
    fit(draw, types, layouts, batch);
    return compare({draw.context, batch, types, layouts}, reference(batch));
  }
  fit(draw, types, layouts, problem);
  return compare(call_as(form, draw.context, problem, types, layouts), problem.reference());
}

const bool kPagedDrawn = add_property(
    {"paged_attention", 22, [](Draw& draw) { return drawn_attention(draw, Form::kPaged); }});
const bool kUnpagedDrawn =
    add_property({"attention", 15, [](Draw& draw) {
                    return drawn_attention(draw, draw.one_of({Form::kPacked, Form::kBatched}));
                  }});

}  // namespace
}  // namespace trine::test
