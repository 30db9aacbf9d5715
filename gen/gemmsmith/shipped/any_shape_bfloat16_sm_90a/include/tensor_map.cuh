// Describes matrices in global memory to TMA.
#pragma once
#include <cuda.h>

#include "queue.cuh"

namespace gemmsmith {

struct Extent {
  int64_t columns, rows, matrices, pitch, step;
};

// TMA moves them in boxes of `box_matrices` times `box_rows` rows of `row_bytes`.
template <typename Value>
static CUtensorMap tensor_map(Queue& queue, const Value* data, Extent extent, int box_rows, int row_bytes = 128,
                              int box_matrices = 1) {
  static const auto encode = driver_function<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int64_t step = extent.matrices > 1 || box_matrices > 1 ? extent.step : extent.rows * extent.pitch;
  const cuuint64_t sizes[] = {cuuint64_t(extent.columns), cuuint64_t(extent.rows), cuuint64_t(extent.matrices)};
  const cuuint64_t strides[] = {extent.pitch * sizeof(Value), step * sizeof(Value)};
  const cuuint32_t box[] = {cuuint32_t(row_bytes / sizeof(Value)), cuuint32_t(box_rows), cuuint32_t(box_matrices)};
  const cuuint32_t steps[] = {1, 1, 1};
  const auto type = sizeof(Value) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = row_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map = {};
  if (queue.failure) return map;
  if (!encode || encode(&map, type, 3, const_cast<Value*>(data), sizes, strides, box, steps,
                        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    queue.failure = "the driver could not encode a tensor map";
  return map;
}

}  // namespace gemmsmith
