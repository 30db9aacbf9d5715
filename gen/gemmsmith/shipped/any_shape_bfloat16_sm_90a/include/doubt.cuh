// Values far below their line's peak lose bits in FP16. How many there are bounds the harm to each output, and an
// output that is too small for that bound is marked for repair.
// So is one that float32 would give exactly: see exact.cuh.
#pragma once
#include "exact.cuh"
#include "ptx.cuh"
#include "split.cuh"

namespace gemmsmith {

constexpr float kLeastRoundings = 16.f;

// One lossy value of a split operand moves a scaled sum by at most 12 * 2^-24, which is 2^-36 times a partner below
// 2^15, and the dropped lo*lo. One with no lo half moves it by less than 2^-10, which is 2^-25 times such a partner.
// At worst, all together may move it by a quarter of what k roundings usually do, max(16, sqrt(k)) * 2^-24, or at
// TF32's precision by an eighth of one TF32 rounding.
template <typename Side>
float doubt_each(const typename Side::P& p) {
  const float roundings = fmaxf(kLeastRoundings, sqrtf(float(p.k())));
  return Side::P::kPasses == 1 ? 16.f : (Side::kSplit ? 48.f : 65536.f) / roundings;
}

// What the epilogue needs of a line.
struct Trust {
  float unscale;  // applied twice, so its sign is free to say that the line is whole
  float doubt;    // a scaled sum must be at least its two lines' doubts to stand
};

struct Findings {
  bool all_zero, lone, whole;
  int half_shift, lossy;
};

// Zeros times anything are exact. Nothing else that meets a lone line stands.
__device__ inline Trust trust_of(Findings line, const Packed& side) {
  const float unscale = __uint_as_float(uint32_t(line.whole) << 31 | 127 - line.half_shift << 23);
  const float doubt = fmaxf(line.lossy * side.doubt_each, line.lone ? 1e29f : 0.f);
  return {line.all_zero ? 1.f : unscale, line.all_zero ? -1e30f : doubt};
}

template <typename P>
__device__ inline Trust trust_of(Line line, const Packed& side) {
  line = {in_place(line.peak), in_place(line.notes)};
  const bool lone = P::kPasses > 1 && is_power_of_two(line.peak) & !(line.notes & Line::kSeveral);
  const bool whole = P::kPasses > 1 && is_whole(__uint_as_float(line.peak)) & !(line.notes & Line::kFractions);
  return trust_of({line.peak == 0, lone, whole, half_shift(line.peak), int(line.notes / Line::kOneLossy)}, side);
}

// Whether both are whole, and one may hold a value past 2^11.
__device__ inline bool are_wide_integers(Trust one, Trust other) {
  return (fmaxf(one.unscale, other.unscale) < 0.f) & (fminf(one.unscale, other.unscale) <= -0.5f);
}

// Stands for both in the test above, and has the greater doubt.
__device__ inline Trust worst(Trust one, Trust other) {
  return {fminf(one.unscale, other.unscale), fmaxf(one.doubt, other.doubt)};
}
__device__ inline Trust worst_in_warp(Trust mine) {
  return {__uint_as_float(__reduce_max_sync(~0u, __float_as_uint(mine.unscale))),
          __int_as_float(__reduce_max_sync(~0u, __float_as_int(mine.doubt)))};
}

// The last line stands in for those past the edge.
template <typename Side>
__device__ inline Line load_line(const typename Side::P& p, const Workspace& w, const Tile& tile, int line) {
  const int lines = Side::source(p, 0).lines;
  const Line* from = Side::packed(w).lines + int64_t(Side::slice(p, tile)) * lines + min(line, lines - 1);
  const uint2 bits = __ldcg(reinterpret_cast<const uint2*>(from));
  return {bits.x, bits.y};
}

__device__ inline Trust from_lane(Trust trust, int lane) {
  return {__shfl_sync(~0u, trust.unscale, lane), __shfl_sync(~0u, trust.doubt, lane)};
}

constexpr float kLargest = 0x1p127f;  // from here up, a result might have been rounded to Inf
constexpr float kExactIntegers = 0x1.01p24f;  // 2^24, and the most that a sum below it can be off

__device__ inline float unscaled(float sum, float factor) { return sum * factor * factor; }

// Under moderate scales no sum overflows as it is unscaled, and doing that by the row and then by the column rounds
// only once.
__device__ inline bool is_moderate(Trust x) { return (fabsf(x.unscale) >= 0x1p-32f) & (fabsf(x.unscale) <= 0x1p15f); }

// NaN if any is.
template <int kCount>
__device__ __forceinline__ float least_magnitude(const float (&sums)[kCount]) {
  float least = INFINITY;
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm("min.NaN.f32 %0, %0, %1;" : "+f"(least) : "f"(fabsf(sums[i])));
  return least;
}

// A scaled sum cannot overflow, so its Inf or NaN comes from the operands'. That is the right one, unless it is the NaN
// of an Inf times a value that was lost.
__device__ inline bool can_stand(float sum, Trust one, Trust other) {
  if (!(fabsf(sum) < INFINITY)) return sum == sum || fmaxf(one.doubt, other.doubt) <= 0.f;
  const float size = fabsf(unscaled(sum, one.unscale * other.unscale));
  return (fabsf(sum) >= one.doubt + other.doubt) & (size < kLargest) &
         !(are_wide_integers(one, other) & (size < kExactIntegers));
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
    const Trust column = worst(worst(columns[0], columns[1]), worst(columns[2], columns[3]));
    row = worst_in_warp(row);
    return __all_sync(~0u, (least >= row.doubt + column.doubt) & (total < kLargest) & !are_wide_integers(row, column));
  }
};

// A whole warp calls it. With a kStep of 1, each kLanes lanes have neighbouring fours of one word, and mark as one.
template <int kStep, int kLanes, typename P>
__device__ inline void mark(const P& p, const Workspace& w, int batch, unsigned row, unsigned column, unsigned mask) {
#pragma unroll
  for (int i = 0; i < (kStep == 1 ? 1 : 4); ++i, column += kStep) {
    unsigned bits = (kStep == 1 ? mask : mask >> i & 1) << column % 32;
    for (int distance = 1; kStep == 1 && distance < kLanes; distance *= 2) bits |= __shfl_xor_sync(~0u, bits, distance);
    if (!bits || (kStep == 1 && threadIdx.x % kLanes)) continue;
    const int patch = patch_of(p, batch, row, column);
    atomicOr(word_of<P>(w.marks, patch, row, column), bits);
    w.marks.flags[patch] = 1;
  }
}

}  // namespace gemmsmith
