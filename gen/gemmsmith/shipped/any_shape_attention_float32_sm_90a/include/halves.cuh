// Splits float32 values for the FP16 tensor cores: hi = half(x * scale), lo = half(x * scale - hi).
//
// The scale is a power of two that brings a row's or a tile's peak just below 2^15. A matrix product scales `lo` up
// and sums its terms apart. Here that would cost a second set of sums, so all three terms share one, and a value far
// below the peak is rounded to a multiple of 2^-24. `Range` says what that can do, and each pass checks its results.
#pragma once
#include <cuda_fp16.h>

#include "fragment.cuh"
#include "hopper.cuh"

namespace gemmsmith {

constexpr float kWorstRounding = 0x1p-25f;  // of a scaled value that is too small for 22 bits

struct Scale {
  float up, down;

  // `down` stays at 2^-63 or more, so that the product of two cannot underflow.
  __device__ explicit Scale(float peak) {
    const uint32_t exponent = max(__float_as_uint(peak) & 0x7f800000, (127u - 49) << 23);
    down = __uint_as_float(exponent - (14 << 23)), up = __uint_as_float(((2 * 127u + 14) << 23) - exponent);
  }
};

// Of a row, or of all the rows of a tile.
struct Range {
  float down;  // turns halves back into values
  float norm;  // of the longest row

  __device__ float rounding() const { return norm > 0.f ? down * kWorstRounding : 0.f; }
  __device__ void widen(Range other) { down = fmaxf(down, other.down), norm = fmaxf(norm, other.norm); }
};

// How far the rounding of small values moves the dot product of two rows, as a root mean square.
__device__ inline float dot_error(Range a, Range b) { return a.rounding() * b.norm + b.rounding() * a.norm; }

__device__ __forceinline__ void split_pair(float x, float y, uint32_t& hi, uint32_t& lo) {
  const __half2 rounded = __floats2half2_rn(x, y);
  const __half2 rest = __floats2half2_rn(x - __low2float(rounded), y - __high2float(rounded));
  hi = reinterpret_cast<const uint32_t&>(rounded), lo = reinterpret_cast<const uint32_t&>(rest);
}

// A Fragment as the left operand of a product: hi[k] and lo[k] hold its columns 16k to 16k + 15.
template <int kColumns>
struct Halves {
  static constexpr int kWords = kColumns / 4;
  uint32_t hi[kWords / 4][4], lo[kWords / 4][4];

  __device__ __forceinline__ void split(const Fragment<kColumns>& values, float up_0 = 1.f, float up_1 = 1.f) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const float up = word % 2 ? up_1 : up_0;
      split_pair(values.x[2 * word] * up, values.x[2 * word + 1] * up, hi[word / 4][word % 4], lo[word / 4][word % 4]);
    }
  }
};

template <int kColumns>
__device__ __forceinline__ void pin_words(Halves<kColumns>& halves) {
#pragma unroll
  for (int word = 0; word < halves.kWords; ++word)
    asm volatile("" : "+r"(halves.hi[word / 4][word % 4]), "+r"(halves.lo[word / 4][word % 4]));
}

// The hi or the lo halves of a tile, in the blocks of 8 x 8 that wgmma reads with no swizzle.
template <int kRows, int kColumns>
struct Plane {
  uint32_t blocks[kRows / 8][kColumns / 8][32];

  // In shared memory: 16 columns from 16 * k on, of 16 rows from 16 * band on.
  __device__ __forceinline__ void write(int band, int k, const uint32_t (&words)[4]) {
    store_matrices(&blocks[2 * band + lane() / 8 % 2][2 * k + lane() / 16][lane() % 8 * 4], words);
  }
};

template <int kRows, int kColumns>
struct SplitTile {
  Plane<kRows, kColumns> hi, lo;
};

}  // namespace gemmsmith
