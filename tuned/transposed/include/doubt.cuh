// Values far below their line's peak lose bits in FP16. How many there are bounds the harm to each output, and an
// output that is too small for that bound, or that met an Inf or NaN, is marked for repair.
#pragma once
#include "ptx.cuh"
#include "split.cuh"
#include "workspace.cuh"

namespace gemmsmith {

// Three passes: one lossy value moves a scaled sum by at most 12 * 2^-24, which is 2^-36 times a partner below 2^15,
// and the dropped lo*lo. At worst, all together may move it by a quarter of what k roundings usually do,
// max(16, sqrt(k)) * 2^-24.
// At TF32's precision: it moves the sum by less than 2^-10, which is 2^-25 times a partner below 2^15. All together
// may move it by an eighth of one TF32 rounding.
template <typename P>
float doubt_each(const P& p) { return P::kPasses == 3 ? 48.f / fmaxf(16.f, sqrtf(float(p.k()))) : 16.f; }

// What the epilogue needs of a line.
struct Trust {
  float unscale;  // applied twice; NaN for a packed line that holds an Inf or NaN
  float doubt;    // a scaled sum must be at least its two lines' doubts to stand
};

__device__ inline Trust trust_of(bool all_zero, int half_shift, int lossy, const Workspace& w) {
  return {power_of_two(-half_shift), all_zero ? -1e30f : lossy * w.doubt_each};  // zeros times anything finite is exact
}

__device__ inline Trust trust_of(Line line, const Workspace& w) {
  line = {in_place(line.peak), in_place(line.lossy)};
  const Trust trust = trust_of(line.peak == 0, half_shift(line.peak), line.lossy, w);
  return line.peak < kInfinityBits ? trust : Trust{__uint_as_float(0x7fc00000), 0.f};
}

// The last line stands in for those past the edge.
template <typename Side>
__device__ inline Line load_line(const typename Side::P& p, const Workspace& w, const Tile& tile, int line) {
  const int lines = Side::source(p, 0).lines;
  const Line* from = Side::packed(w).lines + int64_t(Side::matrix(p, tile)) * lines + min(line, lines - 1);
  const uint2 bits = __ldcg(reinterpret_cast<const uint2*>(from));
  return {bits.x, int(bits.y)};
}

__device__ inline Trust from_lane(Trust trust, int lane) {
  return {__shfl_sync(~0u, trust.unscale, lane), __shfl_sync(~0u, trust.doubt, lane)};
}

constexpr float kLargest = 0x1p127f;  // from here up, a result might have been rounded to Inf

__device__ inline float unscaled(float sum, float factor) { return sum * factor * factor; }

__device__ inline bool can_stand(float sum, Trust one, Trust other) {
  return (fabsf(sum) >= one.doubt + other.doubt) & (fabsf(unscaled(sum, one.unscale * other.unscale)) < kLargest);
}

// Unscales sums, and finds out cheaply whether all of a warp's can stand, as they nearly always do: it holds the least
// of them against the greatest doubts, and their total against kLargest.
struct Screen {
  float least = kLargest, total = 0.f;

  __device__ __forceinline__ void unscale(float (&x)[4], float row, const Trust (&columns)[4]) {
    least = fminf(least, fminf(fminf(fabsf(x[0]), fabsf(x[1])), fminf(fabsf(x[2]), fabsf(x[3]))));
#pragma unroll
    for (int j = 0; j < 4; ++j) x[j] = unscaled(x[j], row * columns[j].unscale);
    total += (fabsf(x[0]) + fabsf(x[1])) + (fabsf(x[2]) + fabsf(x[3]));
  }

  __device__ bool passes(Trust row, const Trust (&columns)[4]) const {
    const float doubt = __int_as_float(__reduce_max_sync(~0u, __float_as_int(row.doubt))) +
                        fmaxf(fmaxf(columns[0].doubt, columns[1].doubt), fmaxf(columns[2].doubt, columns[3].doubt));
    return __all_sync(~0u, (least >= doubt) & (total < kLargest));
  }
};

template <int kStep, typename P>
__device__ inline void mark(const P& p, const Workspace& w, int batch, unsigned row, unsigned column, unsigned mask) {
#pragma unroll
  for (int i = 0; i < (kStep == 1 ? 1 : 4); ++i, column += kStep) {
    const unsigned bits = kStep == 1 ? mask : mask >> i & 1;  // four neighbours share a word
    if (!bits) continue;
    const int patch = (batch * ceil_div(p.m(), kPatch) + row / kPatch) * ceil_div(p.n(), kPatch) + column / kPatch;
    atomicOr(w.marks + int64_t(patch) * kPatchWords + (row % kPatch * kPatch + column % kPatch) / 32,
             bits << column % 32);
    w.flags[patch] = 1;
  }
}

}  // namespace gemmsmith
