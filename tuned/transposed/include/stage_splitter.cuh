// Does what packing would for the right operand, in its stages: a thread of a further warpgroup takes one line's 32
// floats, and leaves its halves in their place.
#pragma once
#include "jobs.cuh"
#include "splitter.cuh"

namespace gemmsmith {

template <typename B>
struct StageSplitter {
  using Side = typename B::Right;
  RunningScale line;
  int nonzeros = 0;  // counted only as far as it takes to tell a lone line

  // One warp's whole work.
  __device__ __forceinline__ static void split_tiles(const typename B::P& p, const Workspace& w,
                                                     typename B::Shared& shared, int warp) {
    const bool has_lines = B::kBlockN == 128 || 32 * warp < B::kBlockN;
    Job& job = shared.held_jobs[4 * B::kGroups + warp];
    typename B::Place place;
    while (int steps_left = take_job<B>(shared, place, job)) {
      StageSplitter splitter;
#pragma unroll 1
      for (; steps_left--; place.advance()) {
        auto& shrinking = shared.notes.shrinking[place.stage];
        shared.full[place.stage].wait(place.parity);
        const float factor = has_lines ? splitter.split(shared.right[place.stage] + warp * 32 * 128) : 1.f;
        const int number = in_place(threadIdx.x) % 128;
        shrinking.factors[number] = max(1u, __float_as_uint(factor) >> 16);
        if (const bool any = __any_sync(~0u, factor != 1.f); number % 32 == 0) shrinking.by_warp[warp] = any;
        if (!steps_left && has_lines) splitter.note(seen_by(job, p), w, job.tile, B::right_line(job.tile) + number);
        show_to_tma();
        shared.notes.split[place.stage].arrive();
      }
    }
  }

 private:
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
    const int peak = line.survey(x);
    float factor = 1.f;
    if (line.overflows(peak)) {  // as it does with a line's first values
      factor = line.shrink(finite_peak(x));
      if (is_power_of_two(peak)) {
#pragma unroll
        for (const float value : x) nonzeros += value != 0.f;
      } else {
        nonzeros += 2;
      }
    } else {
      nonzeros += peak > 0;
    }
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
  __device__ void note(const typename B::P& p, const Workspace& w, const Tile& tile, int number) const {
    const int lines = Side::source(p, 0).lines;
    const uint32_t peak = line.any() ? __float_as_uint(power_of_two(13 - 2 * line.half_shift())) : 0;
    const uint32_t notes = line.lossy() * p.steps() * 32 * Line::kOneLossy | !line.may_be_whole() * Line::kFractions |
                           (nonzeros > 1) * Line::kSeveral;
    if (number < lines) Side::packed(w).lines[int64_t(Side::slice(p, tile)) * lines + number] = {peak, notes};
  }
};

}  // namespace gemmsmith
