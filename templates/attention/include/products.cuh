// The two kinds of product in attention, each as three FP16 ones.
//
// Tensor cores truncate as they add. So the two small terms go first, while the sums are small, and no sum runs on
// from one tile to the next: each tile's is added to its total in ordinary float32.
#pragma once
#include "hopper.cuh"
#include "stage.cuh"

namespace gemmsmith {

// The instructions, for 64 x kColumns sums of 16 terms each. The source spells those that it needs.
template <int kColumns>
struct Dots;  // the right operand's rows are the sums' columns
template <int kColumns>
struct Weighing;  // its rows are the terms

// Describes a Plane to wgmma. `term_bytes` lie between its blocks along the sum, and `line_bytes` across it.
__device__ inline uint64_t descriptor(const void* plane, int term_bytes, int line_bytes) {
  return (shared_address(plane) & 0x3ffff) / 16 | uint64_t(term_bytes / 16) << 16 | uint64_t(line_bytes / 16) << 32;
}

// A warpgroup's 64 own rows of one tensor, each under its own scale. kHeld of the two planes stay in registers.
template <int kSize, int kHeld>
struct OwnRows {
  static constexpr int kSharedBytes = (2 - kHeld) * sizeof(Plane<64, kSize>);
  Plane<64, kSize>* planes;  // lo and then hi, as far as they are not held
  Halves<kSize> halves;
  Range ranges[2];

  __device__ explicit OwnRows(void* shared) : planes(static_cast<Plane<64, kSize>*>(shared)) {}

  // A warp's wgmma reads only that warp's rows, so it may overwrite them as soon as it has waited for its own sums.
  __device__ __forceinline__ void split(Fragment<kSize> rows, int warp, float sign = 1.f) {
    const float peaks[] = {rows.peak(0), rows.peak(1)};
    const Scale scales[] = {Scale(peaks[0]), Scale(peaks[1])};
    rows.each([&](float& value, int r, int) { value *= sign * scales[r].up; });
    halves.split(rows);
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      if constexpr (kHeld < 2) planes[0].write(warp % 4, k, halves.lo[k]);
      if constexpr (kHeld < 1) planes[1].write(warp % 4, k, halves.hi[k]);
    }
    for (int r = 0; r < 2; ++r) ranges[r] = {scales[r].down, fmaxf(rows.norm(r) * scales[r].down, peaks[r])};
  }
  static __device__ void show_to_group(int warp) {
    if constexpr (kHeld < 2) show_to_tma(), sync_group(warp);
  }

  // Starts the dot product of each own row with each row of a tile. kOwnLo is the term that has the own rows' lo.
  template <int kOwnLo, int kRows>
  __device__ __forceinline__ void start_dots(Fragment<kRows>& dots, const SplitTile<kRows, kSize>& tile) const {
    const uint64_t hi = descriptor(&tile.hi, 128, 16 * kSize), lo = hi + sizeof(tile.hi) / 16;
    const uint64_t own = descriptor(planes, 128, 16 * kSize);
    begin_unset(dots.x), pin(dots.x), wgmma_fence();
#pragma unroll
    for (int term = 0; term < 3; ++term)
#pragma unroll
      for (int k = 0; k < kSize / 16; ++k) {
        const uint64_t right = (term == 1 - kOwnLo ? lo : hi) + 16 * k;
        if (kHeld >= (term != kOwnLo ? 1 : 2))
          Dots<kRows>::wgmma(dots.x, term != kOwnLo ? halves.hi[k] : halves.lo[k], right, term || k);
        else
          Dots<kRows>::wgmma(dots.x, own + (term != kOwnLo ? sizeof(*planes) / 16 : 0) + 16 * k, right, term || k);
      }
    wgmma_commit();
  }
};

// Starts summing a tile's rows, from column kFirst on, under the weights in each own row.
template <int kFirst, int kColumns, int kRows, int kSize>
__device__ __forceinline__ void start_weighing(Fragment<kColumns>& sums, const Halves<kRows>& weights,
                                               const SplitTile<kRows, kSize>& tile) {
  const uint64_t hi = descriptor(&tile.hi, 16 * kSize, 128) + kFirst, lo = hi + sizeof(tile.hi) / 16;
  begin_unset(sums.x), pin(sums.x), wgmma_fence();
#pragma unroll
  for (int term = 0; term < 3; ++term)
#pragma unroll
    for (int k = 0; k < kRows / 16; ++k)
      Weighing<kColumns>::wgmma(sums.x, term ? weights.hi[k] : weights.lo[k], (term == 1 ? lo : hi) + 2 * kSize * k,
                                term || k);
  wgmma_commit();
}

// ptxas moves a wait for wgmma ahead of all arithmetic back to the last branch, which would end their overlap. So this
// branches on a result of that arithmetic: on its being a signalling NaN, which no arithmetic gives.
__device__ __forceinline__ void finish_first(float result) {
  asm volatile("{ .reg .pred never; again: setp.eq.b32 never, %0, 0x7f800001;"
               " @never nanosleep.u32 0; @never bra.uni again; }" ::"r"(__float_as_uint(result)) : "memory");
}

template <int kPending, int kColumns>
__device__ __forceinline__ void await(Fragment<kColumns>& sums) { wgmma_wait<kPending>(), pin(sums.x); }

template <int kFirst, int kColumns, int kSize>
__device__ __forceinline__ void promote(Fragment<kSize>& total, Fragment<kColumns>& sums, float2 factors) {
  sums.each([&](float sum, int r, int i) {
    total.x[kFirst / 2 + i] = fmaf(sum, r ? factors.y : factors.x, total.x[kFirst / 2 + i]);
  });
}

// Adds weights @ tile to `total`, kChunk columns at a time. `meanwhile` runs beside the first, and returns the factor
// of each row.
template <int kChunk, int kFirst = 0, int kRows, int kSize, typename Meanwhile>
__device__ __forceinline__ void add_weighed(Fragment<kSize>& total, const Halves<kRows>& weights,
                                            const SplitTile<kRows, kSize>& tile, Meanwhile meanwhile) {
  Fragment<(kChunk < kSize - kFirst ? kChunk : kSize - kFirst)> sums;
  start_weighing<kFirst>(sums, weights, tile);
  const float2 factors = meanwhile();
  await<0>(sums);
  promote<kFirst>(total, sums, factors);
  if constexpr (kFirst + kChunk < kSize)
    add_weighed<kChunk, kFirst + kChunk>(total, weights, tile, [=] { return factors; });
}

// Whether rounding small values of Q and K moved no score by more than float32 rounds a score of 2.
__device__ inline bool scores_stand(Range own, Range streamed, float scale) {
  return dot_error(own, streamed) * fabsf(scale) <= 0x1p-23f;
}

}  // namespace gemmsmith
