#pragma once
#include <cuda_bf16.h>

#include "sixteen_bits.cuh"

namespace gemmsmith {

struct Bfloat16Casts {
  __device__ static float widen(uint16_t bits) { return __bfloat162float(__ushort_as_bfloat16(bits)); }
  __device__ static __nv_bfloat162 narrow(float x, float y) { return __floats2bfloat162_rn(x, y); }
};
using Bfloat16 = SixteenBits<Bfloat16Casts>;

}  // namespace gemmsmith
