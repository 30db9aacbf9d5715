// Tensor cores truncate as they accumulate, so a long sum drifts. A kernel therefore lets them sum only a short run of
// k-blocks, and then promotes the run: it adds it to the total in ordinary float32.
#pragma once
#include "hopper.cuh"
#include "split.cuh"

namespace gemmsmith {

template <int kCount>
__device__ __forceinline__ void promote(float (&total)[kCount], const float (&run)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[i] += run[i];
}

// Adds the sum of hi*lo + lo*hi to that of hi*hi.
template <int kCount>
__device__ __forceinline__ void correct(float (&total)[kCount], const float (&correction)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[i] = corrected(total[i], correction[i]);
}

// Promotion where a second set of sums would not fit in registers. The bank keeps each sum's leading bits, two to a
// register, and the tensor cores go on with the rest, which is too small for their truncation to matter.
template <int kCount>
struct Bank {
  uint32_t pairs[kCount / 2] = {};

  // After the `last` run, `sums` hold the whole totals.
  __device__ __forceinline__ void promote(float (&sums)[kCount], bool last) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      float &x = sums[2 * i], &y = sums[2 * i + 1];
      x += __uint_as_float(pairs[i] << 16), y += __uint_as_float(pairs[i] & 0xffff0000);
      pairs[i] = last ? 0 : leading_bits(x, y);
      x -= __uint_as_float(pairs[i] << 16), y -= __uint_as_float(pairs[i] & 0xffff0000);
    }
  }
};

}  // namespace gemmsmith
