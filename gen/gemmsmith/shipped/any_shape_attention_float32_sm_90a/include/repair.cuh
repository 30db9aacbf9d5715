// Works out again what a pass could not vouch for, with nothing scaled: three TF32 products stand for each float32 one.
//
// A block takes one band of 16 own rows at a time. Its warps share out the streamed rows, 16 at a time, which they read
// straight from memory, and their sums are then added in a fixed order.
#pragma once
#include "ptx.cuh"
#include "queue.cuh"
#include "dropout.cuh"
#include "masks.cuh"
#include "work.cuh"

namespace gemmsmith {

constexpr int kRepairWarps = 4;

// The blocks that share a multiprocessor. Each waits much for memory, so they are as many as have room for their sums.
template <typename Spec, int kColumns = (Spec::kPass == kKeyGrad ? 3 : 2) * (Spec::kSize + Spec::kValueSize)>
constexpr int kRepairBlocks = kColumns <= 256 ? 4 : kColumns <= 512 ? 3 : 2;

// Half of a value, so that rounding it cannot overflow. The tensor cores read only the leading 19 bits of `lo`.
struct Tf32Pair {
  uint32_t hi, lo;

  __device__ Tf32Pair(float x) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(hi) : "f"(0.5f * x));
    lo = __float_as_uint(fmaf(0.5f, x, -__uint_as_float(hi)));
  }
};

__device__ inline void mma_tf32(float* sums, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                                uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Adds 16 terms to each of 16 x 16 sums. A lane brings four terms of each of its two rows and its two columns.
template <int kOwnLo = 0>
__device__ __forceinline__ void add_terms(float* sums, float4 row_0, float4 row_1, float4 column_0, float4 column_1) {
  const Tf32Pair a[2][4] = {{row_0.x, row_1.x, row_0.y, row_1.y}, {row_0.z, row_1.z, row_0.w, row_1.w}};
  const Tf32Pair b[2][4] = {{column_0.x, column_0.y, column_0.z, column_0.w},
                            {column_1.x, column_1.y, column_1.z, column_1.w}};
  float fresh[8] = {};
#pragma unroll
  for (int term = 0; term < 3; ++term)
#pragma unroll
    for (int k = 0; k < 2; ++k)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto left = [&](int i) { return term != kOwnLo ? a[k][i].hi : a[k][i].lo; };
        const auto right = [&](int i) { return term == 1 - kOwnLo ? b[half][2 * k + i].lo : b[half][2 * k + i].hi; };
        mma_tf32(fresh + 4 * half, left(0), left(1), left(2), left(3), right(0), right(1));
      }
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = fmaf(4.f, fresh[i], sums[i]);
}

// A Fragment that all the warps of a block share.
template <int kSize>
struct SharedFragment {
  float4 quads[2][kSize / 16][32];

  __device__ __forceinline__ void set(const Fragment<kSize>& values) {
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k)
      for (int r = 0; r < 2; ++r) quads[r][k][lane()] = values.quad(r, k);
  }

  // Leaves the last warp with the total of all warps' `values`.
  __device__ __forceinline__ void add_up(Fragment<kSize>& values, int warp) {
#pragma unroll 1
    for (int turn = 0; turn < kRepairWarps; ++turn) {
      __syncthreads();  // the warp before has written, or at first, everyone has finished reading
      if (turn != warp) continue;
      if (turn) {
        Fragment<kSize> before;
#pragma unroll
        for (int k = 0; k < kSize / 16; ++k)
          for (int r = 0; r < 2; ++r) before.set_quad(r, k, quads[r][k][lane()]);
        values.each([&](float& value, int, int i) { value += before.x[i]; });
      }
      set(values);
    }
  }
};

template <typename Spec>
struct Repair {
  static constexpr bool kOwnsKeys = Problem<Spec>::kOwnsKeys;
  using Scores = Fragment<16>;
  using First = Fragment<Spec::kSize>;
  using Second = Fragment<Spec::kValueSize>;

  struct Shared {
    SharedFragment<Spec::kSize> first;
    SharedFragment<Spec::kValueSize> second;
    float2 softmaxes[kRepairWarps][kWarpRows];  // each warp's greatest score, and its sum of exponentials
  };

  const Problem<Spec>& p;
  Shared& shared;
  const int warp, batch, head, row;
  const Mark mark;

  __device__ __forceinline__ void run() {
    __syncthreads();  // the band before is done with `shared`
    if (warp == 0)
      shared.first.set(load_rows<Spec::kSize>(p.own_first(), batch, head, row, p.own_rows(), p.first_size(), own_row));
    if (warp == 1 && Spec::kPass != kForward) {
      Second second =
          load_rows<Spec::kValueSize>(p.own_second(), batch, head, row, p.own_rows(), p.second_size(), own_row);
      shared.second.set(second);
      if constexpr (Spec::kPass == kQueryGrad) write_deltas(second);
    }
    __syncthreads();
    if constexpr (Spec::kPass == kForward) forward();
    else backward();
  }

 private:
  __device__ int streamed_head(const Patch& patch) const { return kOwnsKeys ? patch.head : head / p.group; }
  __device__ float keep_scale() const { return Spec::kDropout ? p.keep_scale : 1.f; }

  // Those of the summing kernel depend on the sums that are in doubt.
  __device__ __forceinline__ void write_deltas(Second& grad_out) const {
    const Second out = load_rows<Spec::kValueSize>(p.out, batch, head, row, p.queries, p.second_size(), own_row);
    grad_out.each([&](float& term, int, int i) { term *= out.x[i]; });
    for (int r = 0; r < 2; ++r) {
      const float delta = row_sum(grad_out.lane_sum(r));
      if (lane() % 4 == 0) p.delta()[p.query_index(batch, head, row + own_row(r))] = delta;
    }
  }

  template <typename Visit>
  __device__ __forceinline__ void each_patch(Visit visit) const {
    const int begin = kOwnsKeys && p.causal ? row : 0, heads = kOwnsKeys ? p.group : 1;
    const int end = !kOwnsKeys && p.causal ? min(p.keys, row + kWarpRows) : p.streamed_rows();
#pragma unroll 1
    for (int i = 0; i < heads; ++i)
#pragma unroll 1
      for (int streamed = begin + 16 * warp; streamed < end; streamed += 16 * kRepairWarps)
        visit(Patch{batch, head * heads + i, row, streamed});
  }

  template <int kSize>
  __device__ __forceinline__ Scores dots(const SharedFragment<kSize>& own, const Strided& streamed, int size,
                                         const Patch& patch) const {
    const auto others =
        load_rows<kSize>(streamed, batch, streamed_head(patch), patch.streamed, p.streamed_rows(), size, streamed_row);
    Scores sums = {};
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k)
      add_terms<Problem<Spec>::kOwnLo>(sums.x, own.quads[0][k][lane()], own.quads[1][k][lane()], others.quad(0, k),
                                       others.quad(1, k));
    return sums;
  }

  template <int kSize>
  __device__ __forceinline__ void add_weighed(Fragment<kSize>& total, const Scores& weights, const Strided& streamed,
                                              int size, const Patch& patch) const {
    const float* rows[4];
    for (int i = 0; i < 4; ++i)
      rows[i] =
          row_of(streamed, batch, streamed_head(patch), min(patch.streamed + lane_column() + i, p.streamed_rows() - 1));
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      // Neighbouring columns go to the two halves of the sums, and the middle two of a lane's four then change places.
      const int column = 16 * k + lane() / 4 * 2, inside = k < kSize / 16 - 1 ? column : min(column, size - 2);
      float2 x[4];
      for (int i = 0; i < 4; ++i) x[i] = __ldg(reinterpret_cast<const float2*>(rows[i] + inside));
      float* at = total.x + 8 * k;
      float sums[] = {at[0], at[4], at[2], at[6], at[1], at[5], at[3], at[7]};
      add_terms(sums, weights.quad(0, 0), weights.quad(1, 0), {x[0].x, x[1].x, x[2].x, x[3].x},
                {x[0].y, x[1].y, x[2].y, x[3].y});
      total.set_quad(0, k, {sums[0], sums[4], sums[1], sums[5]});
      total.set_quad(1, k, {sums[2], sums[6], sums[3], sums[7]});
    }
  }

  __device__ __forceinline__ Scores scores_of(const Patch& patch) const {
    Scores mask = {};
    if constexpr (Spec::kMask != kNoMask) mask = load_mask<16>(p, patch);
    Scores scores = dots(shared.first, p.streamed_first(), p.first_size(), patch);
    scores.each([&](float& score, int, int i) { score = fmaf(score, p.scale, mask.x[i]); });
    hide(p, patch, scores);
    return scores;
  }

  static __device__ float ratio(float score, float top) {
    return fast_exp2((score - (top == -INFINITY ? 0.f : top)) * kLog2E);
  }

  __device__ __forceinline__ void forward() const {
    Second out = {};
    float tops[] = {-INFINITY, -INFINITY}, sums[2] = {}, shrink[2];
    const auto move_to = [&](int r, float top) { shrink[r] = ratio(tops[r], top), tops[r] = top; };
    each_patch([&](const Patch& patch) {
      Scores scores = scores_of(patch);
      for (int r = 0; r < 2; ++r) move_to(r, fmaxf(tops[r], scores.greatest(r)));
      scores.each([&](float& score, int r, int) { score = ratio(score, tops[r]); });
      for (int r = 0; r < 2; ++r) sums[r] = fmaf(sums[r], shrink[r], scores.lane_sum(r));
      Kept<Spec, 16>(p, patch).drop(scores);
      out.each([&](float& sum, int r, int) { sum *= shrink[r]; });
      add_weighed(out, scores, p.v, p.second_size(), patch);
    });
    for (int r = 0; r < 2; ++r) {
      sums[r] = row_sum(sums[r]);
      if (lane() % 4 == 0) shared.softmaxes[warp][own_row(r)] = {tops[r], sums[r]};
    }
    __syncthreads();
    for (int r = 0; r < 2; ++r) {
      float top = -INFINITY, sum = 0.f;
      for (const auto& warps : shared.softmaxes) top = fmaxf(top, warps[own_row(r)].x);
      for (const auto& warps : shared.softmaxes) sum = fmaf(warps[own_row(r)].y, ratio(warps[own_row(r)].x, top), sum);
      move_to(r, top);
      shrink[r] *= sum == 0.f ? 0.f : keep_scale() / sum;
      const float total = sum == 0.f ? 0.f : top + logf(sum), rest = sum == 0.f ? 0.f : top - total + logf(sum);
      if (mark == kRepairAll && warp == 0 && lane() % 4 == 0) p.set_logsumexp(batch, head, row + own_row(r), total, rest);
    }
    out.each([&](float& sum, int r, int) { sum *= shrink[r]; });
    store(shared.second, out, p.out, p.second_size(), 1.f);
  }

  __device__ __forceinline__ void backward() const {
    First grad_first = {};
    Second grad_second = {};
    each_patch([&](const Patch& patch) {
      Scores scores = scores_of(patch), slopes = dots(shared.second, p.streamed_second(), p.second_size(), patch);
      Kept<Spec, 16>(p, patch).each([&](int i, bool kept) {
        const int query =
            kOwnsKeys ? patch.streamed + lane_column() + Scores::column(i) : row + own_row(Scores::row(i));
        const int64_t index = p.query_index(batch, patch.head, min(query, p.queries - 1));
        const float rest = Spec::kMask == kNoMask ? 0.f : p.rest_at(batch, patch.head, query);
        const float exponent = scores.x[i] - p.logsumexp_at(batch, patch.head, query) - rest;
        const float probability = query < p.queries ? fast_exp2(exponent * kLog2E) : 0.f;
        slopes.x[i] = probability * fmaf(kept ? slopes.x[i] : 0.f, keep_scale(), -p.delta()[index]);
        scores.x[i] = kept ? probability : 0.f;
      });
      store_mask_gradient(p, patch, slopes);
      add_weighed(grad_first, slopes, p.streamed_first(), p.first_size(), patch);
      if constexpr (kOwnsKeys) add_weighed(grad_second, scores, p.grad_out, p.second_size(), patch);
    });
    store(shared.first, grad_first, kOwnsKeys ? p.grad_k : p.grad_q, p.first_size(), p.scale);
    if (kOwnsKeys && mark == kRepairAll) store(shared.second, grad_second, p.grad_v, p.second_size(), keep_scale());
  }

  template <int kSize>
  __device__ __forceinline__ void store(SharedFragment<kSize>& meeting, Fragment<kSize>& sums, const Strided& to,
                                        int size, float factor) const {
    meeting.add_up(sums, warp);
    if (warp == kRepairWarps - 1) store_rows(to, batch, head, row, p.own_rows(), size, sums, factor, factor);
  }
};

template <typename Spec>
__device__ inline Mark mark_of(const Work<Spec>& work, int band) {
  if constexpr (Spec::kPass == kForward) return work.marks[band];
  const Verdict* verdicts = work.verdicts + band / work.bands * work.kVerdictsEach;
  return !verdicts[work.kVerdictsEach - 1].stands() ? kRepairAll : !verdicts[0].stands() ? kRepairFirst : kStands;
}

template <typename Spec>
__global__ void __launch_bounds__(32 * kRepairWarps, kRepairBlocks<Spec>)
attention_repair(const __grid_constant__ Problem<Spec> p, const __grid_constant__ Work<Spec> work) {
  constexpr int kThreads = 32 * kRepairWarps;
  __shared__ typename Repair<Spec>::Shared shared;
  __shared__ Mark marks[kThreads];
  await_previous();
  const int bands = work.heads * work.bands, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  for (int first = blockIdx.x; first < bands; first += kThreads * gridDim.x) {
    const int mine = first + threadIdx.x * gridDim.x;
    if (!__syncthreads_or(marks[threadIdx.x] = mine < bands ? mark_of(work, mine) : kStands)) continue;
#pragma unroll 1
    for (int i = 0, band = first; i < kThreads && band < bands; ++i, band += gridDim.x) {
      const int pair = band / work.bands, row = band % work.bands * kWarpRows;
      if (marks[i]) Repair<Spec>{p, shared, warp, pair / p.own_heads(), pair % p.own_heads(), row, marks[i]}.run();
    }
    __syncthreads();  // everyone has read `marks`
  }
}

template <typename Spec>
void queue_repair(Queue& queue, const Problem<Spec>& p, const Work<Spec>& work) {
  const int resident = queue.prepare<attention_repair<Spec>>(32 * kRepairWarps, 0);
  queue.launch<attention_repair<Spec>>({min(resident, work.heads * work.bands), 32 * kRepairWarps}, p, work);
}

}  // namespace gemmsmith
