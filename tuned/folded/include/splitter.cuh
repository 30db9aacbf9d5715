// Does what packing would, in registers, on the way from a stage to the tensor cores.
#pragma once
#include "doubt.cuh"

namespace gemmsmith {

using Fragment = uint32_t[4];  // a thread's share of 64 lines x 16 halves

// A warp has 16 lines, and each four lanes share two neighbours among them. The peaks are not known beforehand, so a
// line's scale follows the values seen so far: when one would reach 2^15, the scale and the line's sums shrink together.
template <bool kKMajor>
struct Splitter {
  static constexpr uint32_t kZeroSize = 0x80000001;

  uint32_t origin;                             // of this lane's first pair of values in a stage
  float scale[2] = {0x1p126f, 0x1p126f};       // powers of four
  uint32_t least[2] = {kZeroSize, kZeroSize};  // the least size so far
  float values[2][8];                          // this lane's share of a k-block, by line
  int peak[2];                                 // their greatest size

  // A magnitude's bits, but zero's are the least as a signed number and the greatest as an unsigned one.
  __device__ static uint32_t size(float x) { return __float_as_uint(fabsf(x) - 0x1p-149f); }

  __device__ explicit Splitter(int warp) {
    const unsigned lane = threadIdx.x % 32, line = 16 * warp + lane / 4 * 2, term = lane % 4 * 2;
    const unsigned row = kKMajor ? line : line / 32 * 32 + term, place = kKMajor ? term : line % 32;
    origin = in_place(row * 128 + (place * 4 ^ row % 8 * 16));
  }

  // No two lanes of a half-warp meet in a bank, in either layout.
  __device__ void fetch(const uint8_t* stage) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int quarter = i / 2, next = i % 2;
      const uint32_t offset = (origin ^ next * 16 ^ (kKMajor ? quarter * 32 : 0)) + next * 128;
      const float2 pair = *reinterpret_cast<const float2*>(stage + offset + (kKMajor ? 0 : quarter * 1024));
      if constexpr (kKMajor) values[next][i - next] = pair.x, values[next][i - next + 1] = pair.y;
      else values[0][i] = pair.x, values[1][i] = pair.y;
    }
  }

  // Returns whether any of the warp's lines needs a smaller scale.
  __device__ bool survey() {
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      peak[line] = 0;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const uint32_t x = size(values[line][i]), y = size(values[line][i + 1]);
        peak[line] = __vimax3_s32(peak[line], x, y), least[line] = __vimin3_u32(least[line], x, y);
      }
    }
    least[0] = in_place(least[0]), least[1] = in_place(least[1]);
    return __any_sync(~0u, overflows(0) | overflows(1));
  }

  // A NaN counts as an overflow, since it hides its neighbours' sizes.
  __device__ bool overflows(int line) const { return !(__int_as_float(peak[line]) * scale[line] < 0x1p15f); }

  // Brings a new peak into [2^11, 2^13), so that it seldom has to be done again. Returns the factor for the sums.
  __device__ float shrink(int line) {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      peak[line] = max(peak[line], __shfl_xor_sync(~0u, peak[line], distance));
    const int before = __float_as_int(scale[line]);
    if (overflows(line)) scale[line] = power_of_two((127 + 12 - (peak[line] >> 23)) & ~1);
    return __int_as_float(max(0, __float_as_int(scale[line]) - before + __float_as_int(1.f)));
  }

  // The 16 terms that are number `step` of a k-block's two.
  __device__ void split(int step, Fragment& hi, Fragment& lo) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = values[i % 2] + 4 * step + i / 2 * 2;
      to_halves({pair[0] * scale[i % 2], pair[1] * scale[i % 2]}, hi[i], lo[i]);
      hi[i] = in_place(hi[i]), lo[i] = in_place(lo[i]);  // before the fence
    }
  }

  // Lossy values are not counted one by one: if a lane's least is lossy under the last scale, all of its terms count.
  // An Inf or NaN needs no note: its lo half is a NaN, and so then is each of the line's sums.
  __device__ Trust trust(int line, int blocks, const Workspace& w) const {
    const unsigned four = 15u << (threadIdx.x % 32 / 4 * 4);
    const bool any = least[line] != kZeroSize;
    const bool lossy = any && __uint_as_float(least[line]) * scale[line] < kSmallestNormalHalf;
    return trust_of(!(__ballot_sync(~0u, any) & four), ((__float_as_int(scale[line]) >> 23) - 127) / 2,
                    __popc(__ballot_sync(~0u, lossy) & four) * blocks * 8, w);
  }
};

}  // namespace gemmsmith
