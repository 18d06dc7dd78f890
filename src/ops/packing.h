// The ways to make a packed weight. Each waits for the device, so that the weight may then be used
// on any stream.
//
// A source tensor lies on the CPU or on the context's device, and is packed where it lies. Errors
// open with `what`, as in "TernaryWeight.from_trits: trits".
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/check.h"
#include "core/packing_params.h"
#include "ops/packed_weight.h"

namespace trine {

// Packs a matrix of the host into the panels of the context's device.
PackedWeight pack_weight(const Context& context, const CodeMatrix& matrix);

// Repacks a weight for the context's device, unless it is there already.
PackedWeight move_weight(const Context& context, const PackedWeight& weight);

// Packs int8 codes, or trits in a portable packing.
PackedWeight pack_codes(const Context& context, const std::string& what, const Tensor& source,
                        Encoding encoding, int bits, GroupScales scales);

// How floats become codes. The statistic names the rule: BitNet's absmean, trits that are there
// already, or rounding to integers.
struct Rounding {
  Statistic statistic;
  int bits = 2;
  int64_t group = 0;  // For integers. 0 stands for whole rows.
};

// Checks a float matrix in the name of `op`, and packs it.
PackedWeight pack_floats(const char* op, const Context& context, const Tensor& matrix,
                         const Rounding& rounding);

// For checking a source tensor.
OpCheck check_source(const char* op, const Context& context, const Tensor& tensor);

// Reads the scales or offsets of a checked float tensor of up to two axes, and refuses any that is
// not finite.
std::vector<float> read_finite(const char* op, const char* name, const Context& context,
                               const Tensor& tensor);

}  // namespace trine
