// Scales float32 values into FP16's range, and splits them: hi = half(x), lo = half((x - hi) * 2^11).
#pragma once
#include <cuda_fp16.h>
#include <math.h>
#include <stdint.h>

namespace gemmsmith {

constexpr float kSmallestNormalHalf = 0x1p-14f;

// The bits of the largest magnitude but for Inf and NaN, which are the same under any scale. Dropping the sign and
// adding one to the exponent makes those two the least.
template <int kCount>
__device__ __forceinline__ uint32_t finite_peak(const float (&x)[kCount]) {
  constexpr uint32_t kZero = 1 << 24;
  uint32_t peak = kZero;
#pragma unroll
  for (const float value : x) peak = max(peak, 2 * __float_as_uint(value) + kZero);
  return (peak - kZero) / 2;
}

__device__ inline float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// A line is multiplied twice by 2^half_shift, which brings its peak into [2^13, 2^15). Two equal steps reach every
// float32 exponent, and neither can overflow or underflow before the result does.
__device__ inline int half_shift(uint32_t peak) {
  const int exponent = peak >> 23 ? int(peak >> 23) - 127 : -118 - __clz(peak);
  return peak == 0 ? 0 : (14 - exponent) >> 1;
}

__device__ inline void to_halves(float2 scaled, uint32_t& hi, uint32_t& lo) {
  const __half2 rounded = __float22half2_rn(scaled);
  const float2 back = __half22float2(rounded);
  const __half2 rest = __floats2half2_rn((scaled.x - back.x) * 2048.f, (scaled.y - back.y) * 2048.f);
  hi = reinterpret_cast<const uint32_t&>(rounded), lo = reinterpret_cast<const uint32_t&>(rest);
}

// Turns two values into halves, and returns how many of them lost bits to underflow.
__device__ inline int convert(float x, float y, float scale, uint32_t& hi, uint32_t& lo) {
  const float2 scaled = {x * scale * scale, y * scale * scale};
  to_halves(scaled, hi, lo);
  return (x != 0.f && fabsf(scaled.x) < kSmallestNormalHalf) + (y != 0.f && fabsf(scaled.y) < kSmallestNormalHalf);
}

// hi*hi alone has the right Inf or NaN. The lo half of an Inf is a NaN.
__device__ inline float corrected(float sum, float correction) {
  return fabsf(sum) < INFINITY ? fmaf(correction, 1.f / 2048, sum) : sum;
}

}  // namespace gemmsmith
