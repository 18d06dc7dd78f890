// What lies behind a TernaryWeight and an IntWeight, which are its two public faces.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "core/params.h"
#include "quant/code_matrix.h"
#include "runtime/array.h"

namespace trine {
namespace detail {

// Copies share the memory.
struct PackedWeight {
  template <class Face>
  static const PackedWeight& of(const Face& face) {
    return *face.packed_;
  }
  template <class Face>
  Face as() const {
    return Face(std::make_shared<const PackedWeight>(*this));
  }

  // Makes a weight in memory that it does not own, and that holds the tiles of a weight that was
  // packed for the same kind of device. Of `format` it reads the rows, columns, bits and flags.
  static PackedWeight borrow(const Tensor& tiles, const WeightPanels& format,
                             const Dims& scale_shape);
  // Makes a weight with the matrix's shape and scales. Its codes are still to be written.
  static PackedWeight with_scales(const Context& context, const CodeMatrix& matrix);

  Dims shape() const { return {panels.rows, panels.columns}; }
  size_t nbytes() const { return tiles.bytes().size(); }
  Device device() const { return tiles.view.device(); }
  // The part of the tiles that holds the codes.
  Tensor code_bytes() const;

  // These check a tensor of the CPU, in the name of `op`, and fill it.
  void export_codes(const char* op, const Tensor& out) const;
  void export_scales(const char* op, const Tensor& out) const;
  void export_offsets(const char* op, const Tensor& out) const;
  GroupScales scales() const;
  // Calls body(row, codes) for every row. With one thread, the rows come in order.
  void for_each_row(int threads, const std::function<void(int64_t, const int8_t*)>& body) const;

  WeightPanels panels;
  Array tiles;       // Bytes: the panels, and then the scales.
  Dims scale_shape;  // As the user gave it. Kernels always find a scale for each row.
};

}  // namespace detail

using detail::PackedWeight;

// Throws if a weight of so many bits cannot have this shape.
void check_weight_size(int bits, int64_t rows, int64_t columns);

// Lets `write` fill some bytes of the context's device through a pointer of the host.
void fill_from_host(const Context& context, const Tensor& bytes,
                    const std::function<void(std::byte*)>& write);

void check_export(const char* op, const Tensor& out, DType dtype, const Dims& shape);

}  // namespace trine
