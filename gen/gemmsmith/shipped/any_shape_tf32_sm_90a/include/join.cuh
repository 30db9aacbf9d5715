// Adds up the parts of a tile of the last wave, a warp's share at a time. The last warp to arrive does it, so none ever
// waits for a block that is not running. It adds them in the order of k, whichever that warp is.
#pragma once
#include "ptx.cuh"
#include "workspace.cuh"

namespace gemmsmith {

// For sums whose lines have one scale in all parts. A Splitter has the same three functions.
struct CommonScales {
  __device__ void write(float4*) const {}
  __device__ void read(const float4*) {}
  __device__ float4 merge(const float4*) { return {1.f, 1.f, 1.f, 1.f}; }
};

// The summing warps come first in each block. Returns whether `sums` and `scales` are now the whole tile's.
template <typename P, int kCluster, int kCount, typename Scales>
__device__ __forceinline__ bool join(const Workspace& w, const Part& part, float (&sums)[kCount], Scales& scales) {
  static_assert(P::kSummingWarps * 32 * kCount == P::kTileM * P::kTileN);
  if (part.number == Part::kWhole) return true;
  const unsigned thread = in_place(threadIdx.x), lane = thread % 32;
  const int warp = thread / 32 * kCluster + in_place(blockIdx.x) % kCluster, rests = in_place(w.last_wave.rests);
  const int share = (part.tile - int(w.last_wave.tiles_before)) * P::kSummingWarps + warp;
  const auto place_of = [&](int number) {
    return w.part_sums + (share * (rests + 1) + number) * (kCount / 4 + 1) * 32 + lane;
  };

  if (part.number > 0 || __any_sync(~0u, load_acquiring(w.parts_done + share) < rests)) {
    float4* const mine = place_of(part.number);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) __stcg(mine + 8 * i, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    scales.write(mine + 8 * kCount);
    __threadfence(), __syncwarp();  // the sums are out
    if (__shfl_sync(~0u, lane ? 0 : atomicAdd(w.parts_done + share, 1), 0) < rests) return false;
    __syncwarp(), __threadfence();
    const float4* const head = place_of(0);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 x = __ldcg(head + 8 * i);
      sums[i] = x.x, sums[i + 1] = x.y, sums[i + 2] = x.z, sums[i + 3] = x.w;
    }
    scales.read(head + 8 * kCount);
  }
#pragma unroll 1
  for (int number = 1; number <= rests; ++number) {
    const float4* const rest = place_of(number);
    const float4 by = scales.merge(rest + 8 * kCount);  // for the two rows of `sums`, then for the rest's
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 x = __ldcg(rest + 8 * i);
      sums[i] = fmaf(sums[i], by.x, x.x * by.z), sums[i + 1] = fmaf(sums[i + 1], by.x, x.y * by.z);
      sums[i + 2] = fmaf(sums[i + 2], by.y, x.z * by.w), sums[i + 3] = fmaf(sums[i + 3], by.y, x.w * by.w);
    }
  }
  return true;
}

}  // namespace gemmsmith
