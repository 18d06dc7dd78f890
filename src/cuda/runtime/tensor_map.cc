#include "cuda/runtime/tensor_map.h"

#include "cuda/runtime/driver.h"

namespace trine::cuda {

CUtensorMap make_tensor_map(const void* data, const MapAxis (&axes)[3], bool swizzled) {
  cuuint64_t sizes[3];
  cuuint64_t strides[3];
  cuuint32_t box[3];
  for (int axis = 0; axis < 3; ++axis) {
    sizes[axis] = axes[axis].size;
    strides[axis] = axes[axis].stride_bytes;
    box[axis] = axes[axis].box;
  }
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const Driver& driver = Driver::get();
  driver.check(driver.cuTensorMapEncodeTiled(
                   &map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, const_cast<void*>(data), sizes,
                   strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "describing a tensor to the copy engine");
  return map;
}

}  // namespace trine::cuda
