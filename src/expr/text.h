// Serialises a formula as one line of text, which identifies it by content in any process. Programs
// saved by torch.export contain these lines, so every later version must still parse them.
//
//   takes 2; argument 0; tanh 0; argument 1; sub 1 2; sum 3 0 -1; return 1 4; name
//
// Each node is a word followed by the indices of its inputs, which are earlier nodes. A reduction
// then has its keepdims flag and its axes. A constant is written as the bits of its f32 value.
#pragma once

#include <string>
#include <string_view>

#include "expr/graph.h"

namespace trine {

std::string to_text(const Graph& graph);
Graph from_text(const std::string& text);

// Looks up a reduction, or an elementwise op other than a cast, by name. Throws for any other name.
Op op_named(std::string_view name);

}  // namespace trine
