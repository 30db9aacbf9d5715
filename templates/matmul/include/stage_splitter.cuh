// Does what packing would, in a stage: a thread takes one line's 32 floats, and leaves its halves in their place.
#pragma once
#include "splitter.cuh"

namespace gemmsmith {

template <typename Side>
struct StageSplitter {
  RunningScale line;

  // A warp's 32 lines are one panel in either layout. Returns the factor for this line's sums so far.
  __device__ __forceinline__ float split(uint8_t* panel) {
    const unsigned lane = in_place(threadIdx.x) % 32, row = lane * 128 + lane % 8 * 16;
    alignas(16) float x[32];
    if constexpr (Side::Source::kKMajor) {
#pragma unroll
      for (int i = 0; i < 8; ++i) reinterpret_cast<float4*>(x)[i] = *reinterpret_cast<float4*>(panel + (row ^ i * 16));
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) x[i] = *reinterpret_cast<float*>(panel + i * 128 + (lane * 4 ^ i % 8 * 16));
    }
    const float factor = line.overflows(line.survey(x)) ? line.shrink(finite_peak(x)) : 1.f;
    __syncwarp();  // the panel has been read
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t hi[4], lo[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        to_halves({x[8 * i + 2 * j] * line.scale, x[8 * i + 2 * j + 1] * line.scale}, hi[j], lo[j]);
      *reinterpret_cast<uint4*>(panel + (row ^ i * 16)) = {hi[0], hi[1], hi[2], hi[3]};
      *reinterpret_cast<uint4*>(panel + (row ^ (i + 4) * 16)) = {lo[0], lo[1], lo[2], lo[3]};
    }
    return factor;
  }

  // Leaves what packing would have learnt, with a peak that leads to the same scale. All tiles of a line agree on it.
  __device__ void note(const typename Side::P& p, const Workspace& w, const Tile& tile, int number) const {
    const int lines = Side::source(p, 0).lines;
    const uint32_t peak = line.any() ? __float_as_uint(power_of_two(13 - 2 * line.half_shift())) : 0;
    if (number < lines)
      Side::packed(w).lines[int64_t(Side::slice(p, tile)) * lines + number] = {peak, line.lossy() * p.steps() * 32};
  }
};

}  // namespace gemmsmith
