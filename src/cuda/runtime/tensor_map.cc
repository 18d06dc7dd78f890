#include "cuda/runtime/tensor_map.h"

#include "cuda/runtime/driver.h"

namespace trine::cuda {

CUtensorMap make_tensor_map(const void* data, std::initializer_list<MapAxis> axes, bool swizzled) {
  cuuint64_t sizes[5];
  cuuint64_t strides[5];
  cuuint32_t box[5];
  cuuint32_t rank = 0;
  for (const MapAxis& axis : axes) {
    sizes[rank] = axis.size;
    strides[rank] = axis.stride_bytes;
    box[rank++] = axis.box;
  }
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const Driver& driver = Driver::get();
  driver.check(driver.cuTensorMapEncodeTiled(
                   &map, CU_TENSOR_MAP_DATA_TYPE_UINT32, rank, const_cast<void*>(data), sizes,
                   strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "encoding a TMA tensor map");
  return map;
}

}  // namespace trine::cuda
