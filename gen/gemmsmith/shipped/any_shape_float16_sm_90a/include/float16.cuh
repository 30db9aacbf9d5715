#pragma once
#include <cuda_fp16.h>

#include "sixteen_bits.cuh"

namespace gemmsmith {

struct Float16Casts {
  __device__ static float widen(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  __device__ static __half2 narrow(float x, float y) { return __floats2half2_rn(x, y); }
};
using Float16 = SixteenBits<Float16Casts>;

}  // namespace gemmsmith
