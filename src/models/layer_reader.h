// Chooses the format of each matrix of a checkpoint, and later reads it in that format.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "io/checkpoint.h"
#include "quant/host_linear.h"
#include "trine/model.h"

namespace trine {

// A layer whose tensors have been checked, and whose format and size are known. Work that reads the
// whole matrix or holds memory is left for finish(), until which the matrix is only a description.
struct PlannedLayer {
  HostLinear layer;
  std::function<void(HostLinear&)> finish = [](HostLinear&) {};
};

class LayerReader {
 public:
  // `available` is the free memory of the device.
  LayerReader(Checkpoint& checkpoint, Quantize quantize, size_t available)
      : checkpoint_(checkpoint), quantize_(quantize), available_(available) {}

  // What a matrix of floats may become if it turns out to be ternary. A table of embeddings and an
  // expert have no input of their own to scale.
  enum class Search { kAnyTrits, kPlainTrits, kNone };

  PlannedLayer plan(const std::string& weight, const Dims& shape, Search search);
  // A line for each of the first few matrices that are mostly ternary, but not ternary enough.
  std::string warnings() const;

 private:
  HostLinear read_floats(const std::string& weight, const Array& floats, Search search);

  Checkpoint& checkpoint_;
  Quantize quantize_;
  size_t available_;
  std::string explanations_;
  int near_misses_ = 0;
};

}  // namespace trine
