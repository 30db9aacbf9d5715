// Does what packing would, in registers, on the way from a stage to the tensor cores.
#pragma once
#include "doubt.cuh"

namespace gemmsmith {

using Fragment = uint32_t[4];  // a thread's share of 64 lines x 16 halves

// A magnitude's bits, but zero's are the least as a signed number and the greatest as an unsigned one.
__device__ inline uint32_t size_of(float x) { return __float_as_uint(fabsf(x) - 0x1p-149f); }

// The peaks are not known beforehand, so a line's scale follows the values seen so far: when one would reach 2^15, the
// scale and the line's sums shrink together.
struct RunningScale {
  static constexpr uint32_t kZeroSize = 0x80000001;
  float scale = 0x1p126f;      // a power of four
  uint32_t least = kZeroSize;  // the least size so far

  // Returns the greatest size.
  template <int kCount>
  __device__ int survey(const float (&x)[kCount]) {
    int peak = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const uint32_t one = size_of(x[i]), other = size_of(x[i + 1]);
      peak = __vimax3_s32(peak, one, other), least = __vimin3_u32(least, one, other);
    }
    least = in_place(least);
    return peak;
  }

  // A NaN counts as an overflow, since it hides its neighbours' sizes.
  __device__ bool overflows(int peak) const { return !(__int_as_float(peak) * scale < 0x1p15f); }

  // Brings a new finite peak to about 2^12, so that it seldom has to be done again. Returns the factor for the sums,
  // which is never 0, since one of them may be an Inf.
  __device__ float shrink(int peak) {
    const float before = scale;
    if (overflows(peak)) scale = power_of_two(max(-114, (127 + 12 - (peak >> 23)) & ~1));
    return factor_from(before);
  }

  __device__ float factor_from(float before) const {
    return __int_as_float(max(1, __float_as_int(scale) - __float_as_int(before) + __float_as_int(1.f)));
  }

  __device__ int half_shift() const { return ((__float_as_int(scale) >> 23) - 127) / 2; }
  __device__ bool any() const { return least != kZeroSize; }
  // Lossy values are not counted one by one: if the least is lossy under the last scale, all terms count.
  __device__ bool lossy() const { return any() && __uint_as_float(least) * scale < kSmallestNormalHalf; }
  // In the same way, the least value is the only witness for exact.cuh.
  __device__ bool may_be_whole() const { return !any() | is_whole(__uint_as_float(least)); }
};

// A warp has 16 lines, and each four lanes share two neighbours among them.
template <bool kKMajor>
struct Splitter {
  uint32_t origin;  // of this lane's first pair of values in a stage
  RunningScale lines[2];
  float values[2][8];  // this lane's share of a k-block, by line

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

  // Returns whether this lane's values need a smaller scale.
  __device__ bool survey_own() {
    const int first = lines[0].survey(values[0]), second = lines[1].survey(values[1]);
    return lines[0].overflows(first) | lines[1].overflows(second);
  }
  // The same for all of the warp's, or whether any lane says `also`.
  __device__ bool survey(bool also) { return __any_sync(~0u, survey_own() | also); }

  __device__ float shrink(int line) {
    int peak = finite_peak(values[line]);
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, distance));
    return lines[line].shrink(peak);
  }

  // The 16 terms that are number `step` of a k-block's two.
  __device__ void split(int step, Fragment& hi, Fragment& lo) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = values[i % 2] + 4 * step + i / 2 * 2;
      to_halves({pair[0] * lines[i % 2].scale, pair[1] * lines[i % 2].scale}, hi[i], lo[i]);
      hi[i] = in_place(hi[i]), lo[i] = in_place(lo[i]);  // before the fence
    }
  }

  // What join() needs, where several warps have split parts of the same lines.
  __device__ void write(float4* to) const {
    __stcg(to, {lines[0].scale, lines[1].scale, __uint_as_float(lines[0].least), __uint_as_float(lines[1].least)});
  }
  __device__ void read(const float4* from) {
    const float4 x = __ldcg(from);
    lines[0] = {x.x, __float_as_uint(x.z)}, lines[1] = {x.y, __float_as_uint(x.w)};
  }
  __device__ float4 merge(const float4* from) {
    const float4 x = __ldcg(from);
    const float own[] = {lines[0].scale, lines[1].scale};
    lines[0] = {fminf(own[0], x.x), min(lines[0].least, __float_as_uint(x.z))};
    lines[1] = {fminf(own[1], x.y), min(lines[1].least, __float_as_uint(x.w))};
    return {lines[0].factor_from(own[0]), lines[1].factor_from(own[1]),
            lines[0].factor_from(x.x), lines[1].factor_from(x.y)};
  }

  // Of both lines. Usually every lane has seen a fraction and nothing lossy, and then nothing need be counted.
  __device__ __forceinline__ void trust(int blocks, const Packed& side, Trust (&trusts)[2]) const {
    const auto is_usual = [](const RunningScale& line) { return !line.may_be_whole() & !line.lossy(); };
    if (__all_sync(~0u, is_usual(lines[0]) & is_usual(lines[1]))) {
      for (int i = 0; i < 2; ++i) trusts[i] = {power_of_two(-lines[i].half_shift()), 0.f};
    } else {
      trusts[0] = counted_trust(0, blocks, side), trusts[1] = counted_trust(1, blocks, side);
    }
  }

 private:
  __device__ Trust counted_trust(int line, int blocks, const Packed& side) const {
    const unsigned four = 15u << (threadIdx.x % 32 / 4 * 4);
    const auto lanes = [&](bool condition) { return __popc(__ballot_sync(~0u, condition) & four); };
    const RunningScale& mine = lines[line];
    const int nonzero = lanes(mine.any()), uneven = lanes(mine.any() & !is_power_of_two(mine.least));
    return trust_of({!nonzero, nonzero == 1 && !uneven, !lanes(!mine.may_be_whole()), mine.half_shift(),
                     lanes(mine.lossy()) * blocks * 8}, side);
  }
};

}  // namespace gemmsmith
