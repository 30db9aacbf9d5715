// The forward pass of a summing warp: softmax(Q K^T * scale + mask) V for 16 queries, one tile of keys after another.
//
// A tile's probabilities are taken against its own greatest score, which gives them all of FP16's range. Its sums then
// join the row's total under one factor. While one warpgroup works out its softmax, another has the tensor cores.
#pragma once
#include "dropout.cuh"
#include "feed.cuh"
#include "masks.cuh"
#include "products.cuh"

namespace gemmsmith {

template <typename Spec>
struct Forward {
  using Own = OwnRows<Spec::kSize, Spec::kHeld>;
  using Scores = Fragment<Spec::kBlockN>;
  using Weights = Halves<Spec::kBlockN>;
  static constexpr int kOwnBytes = Own::kSharedBytes;

  // Scores count in powers of two, unless there is a mask: one of -3e38 would overflow on the way there.
  static constexpr bool kNatural = Spec::kMask != kNoMask;
  static constexpr float kOctave = kNatural ? kLog2E : 1.f;  // octaves in a unit of score
  static constexpr float kHeadroom = 8.f;  // by which a score may pass a row's `top` before its sums are rescaled

  // What the softmax of one tile leaves for each of the lane's rows.
  struct Tile {
    float top[2], sum[2];
  };

  // One row's state. All but `top` are this lane's share, and all are multiples of exp(top).
  struct Row {
    float top = -INFINITY, sum = 0.f;
    float doubt = 0.f;  // times kWorstRounding, it bounds the harm that small values of P and V did to any output
    float least = 0.f;  // times kLeastValueUnit, it is at most any entry of P @ |V|
  };

  const Problem<Spec>& p;
  const Work<Spec>& work;
  RingReader<Spec> reader;
  const int warp;
  Own q;
  Patch patch;
  Row rows[2];
  Range keys_range;
  Fragment<Spec::kValueSize> out;

  __device__ Forward(const Problem<Spec>& p, const Work<Spec>& work, Ring<Spec>& ring, void* own, int warp)
      : p(p), work(work), reader{ring}, warp(warp), q(own) {}

  __device__ __forceinline__ void run() {
    Job job = work.job(p, blockIdx.x);
    Fragment<Spec::kSize> queries = load_queries(job);
    for (;;) {
      patch = {job.batch, job.head, job.row + kWarpRows * warp};
      q.split(queries, warp, copysignf(1.f, p.scale));
      Own::show_to_group(warp);
      rows[0] = rows[1] = {}, keys_range = {}, out = {};
      sum(job.steps);
      job = reader.job();
      queries = load_queries(job);  // on their way while the last job's results leave
      finish();
      if (!job.steps) return;
    }
  }

 private:
  __device__ __forceinline__ Fragment<Spec::kSize> load_queries(const Job& job) const {
    return load_rows<Spec::kSize>(p.q, job.batch, job.head, job.row + kWarpRows * warp, p.queries, p.first_size(),
                                  own_row);
  }
  __device__ const Stage<Spec>& stage(int number) const { return reader.ring.stages[number]; }
  __device__ float score_scale() const { return kNatural ? fabsf(p.scale) : p.octave_scale; }

  __device__ __forceinline__ void sum(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int now = reader.take();
      patch.streamed = stage(now).row;
      if (!group_is_hidden(p, patch)) {
        Scores scores;
        Weights weights;
        q.template start_dots<Problem<Spec>::kOwnLo>(scores, stage(now).first);
        const Tile tile = softmax(scores, stage(now));
        weights.split(scores);
        pin_words(weights), finish_first(tile.sum[0] + tile.sum[1]);  // or the scores would keep their registers
        add_weighed<Spec::kChunk>(out, weights, stage(now).second, [&] { return account(tile, weights, stage(now)); });
      }
      reader.give_back(now);
    }
  }

  // Awaits the dot products, and turns them into probabilities of at most 2^15.
  __device__ __forceinline__ Tile softmax(Scores& scores, const Stage<Spec>& keys) {
    patch.streamed = keys.row;
    Scores mask;
    if constexpr (Spec::kMask == kFullMask) mask = load_mask<Spec::kBlockN>(p, patch);
    const Kept<Spec, Spec::kBlockN> kept(p, patch);
    keys_range.widen(keys.first_range);
    float factors[2];  // never 0, which would make a NaN of a hidden score
    for (int r = 0; r < 2; ++r) factors[r] = fmaxf(q.ranges[r].down * keys.first_range.down * score_scale(), 0x1p-126f);
    await<0>(scores);

    if constexpr (Spec::kMask == kKeyMask) mask.broadcast(keys.shifts);
    if constexpr (kNatural)
      scores.each([&](float& score, int r, int i) { score = fmaf(score, factors[r], mask.x[i]); });
    hide(p, patch, scores);
    Tile tile;
    float base[2];
    for (int r = 0; r < 2; ++r) {
      tile.top[r] = kNatural ? scores.greatest(r) : ceilf(scores.greatest(r) * factors[r]);
      base[r] = tile.top[r] == -INFINITY ? 0.f : tile.top[r];
    }
    scores.each([&](float& score, int r, int) {
      score = fast_exp2(kNatural ? fmaf(score - base[r], kLog2E, 15.f) : fmaf(score, factors[r], 15.f - base[r]));
    });
    for (int r = 0; r < 2; ++r) tile.sum[r] = scores.lane_sum(r);
    kept.drop(scores);
    return tile;
  }

  // Adds a tile to the rows' state, and returns the factors of its product with V.
  __device__ __forceinline__ float2 account(const Tile& tile, const Weights& weights, const Stage<Spec>& values) {
    if (__any_sync(~0u, (tile.top[0] > rows[0].top + kHeadroom) | (tile.top[1] > rows[1].top + kHeadroom))) {
      float shrink[2];
      for (int r = 0; r < 2; ++r) {
        Row& row = rows[r];
        const float top = tile.top[r] > row.top + kHeadroom ? tile.top[r] : row.top;
        shrink[r] = ratio(row.top, top);
        row = {top, row.sum * shrink[r], row.doubt * shrink[r], row.least * shrink[r]};
      }
      out.each([&](float& sum, int r, int) { sum *= shrink[r]; });
    }
    __half2 least[2] = {};
#pragma unroll
    for (int k = 0; k < Scores::kQuads; ++k) {
      const uint2 four = *reinterpret_cast<const uint2*>(values.least + 16 * k + lane_column());
#pragma unroll
      for (int word = 0; word < 4; ++word)
        least[word % 2] = __hfma2(reinterpret_cast<const __half2&>(weights.hi[k][word]),
                                  reinterpret_cast<const __half2&>(word < 2 ? four.x : four.y), least[word % 2]);
    }
    float factors[2];
    for (int r = 0; r < 2; ++r) {
      const float weight = ratio(tile.top[r], rows[r].top) * 0x1p-15f;
      factors[r] = weight * values.second_range.down;
      rows[r].sum = fmaf(weight, tile.sum[r], rows[r].sum);
      const int visible = p.causal ? patch.own + own_row(r) + 1 - patch.streamed : Spec::kBlockN;
      const float peaks = fminf(values.peaks, visible * 0x1p16f);
      if (values.second_range.norm > 0.f) rows[r].doubt += factors[r] * (tile.sum[r] + peaks / 4);
      rows[r].least += factors[r] * (__low2float(least[r]) + __high2float(least[r]));
    }
    return {factors[0], factors[1]};
  }

  static __device__ float ratio(float score, float top) {
    return score == -INFINITY ? 0.f : fast_exp2((score - top) * kOctave);
  }

  // An output stands if its doubt is within 2^-20 of P @ |V|, which is at least the output and at least `least`.
  __device__ __forceinline__ void finish() {
    bool softmax_stands = true, stands = true;
    float factors[2], needed[2];
    for (int r = 0; r < 2; ++r) {
      const float sum = row_sum(rows[r].sum), doubt = row_sum(rows[r].doubt) * (kWorstRounding * 0x1p20f);
      factors[r] = sum == 0.f ? 0.f : __fdividef(Spec::kDropout ? p.keep_scale : 1.f, sum);
      needed[r] = row_sum(rows[r].least) * kLeastValueUnit >= doubt ? 0.f : doubt;
      softmax_stands &= scores_stand(q.ranges[r], keys_range, p.scale) & (out.lane_magnitude(r) + sum < INFINITY);
      rows[r].sum = sum;
    }
    if (lane() % 4 < 2 && p.logsumexp.data) {
      const float top = lane() % 2 ? rows[1].top : rows[0].top, sum = lane() % 2 ? rows[1].sum : rows[0].sum;
      const float total = sum == 0.f ? 0.f : kNatural ? top + logf(sum) : float(top * p.octave + logf(sum));
      const float rest = kNatural && sum != 0.f ? top - total + logf(sum) : 0.f;
      p.set_logsumexp(patch.batch, patch.head, patch.own + own_row(lane() % 2), total, rest);
    }
    store_rows(p.out, patch.batch, patch.head, patch.own, p.queries, p.second_size(), out, factors[0], factors[1]);
    if (__any_sync(~0u, needed[0] + needed[1] > 0.f))
      out.each([&](float sum, int r, int i) {
        stands &= fabsf(sum) >= needed[r] || out.column(i) + lane_column() >= p.second_size();
      });
    const Mark mark = Mark(__reduce_max_sync(~0u, !softmax_stands ? kRepairAll : !stands ? kRepairFirst : kStands));
    if (lane() == 0 && patch.own < p.queries)
      work.marks[(int64_t(patch.batch) * p.heads + patch.head) * work.bands + patch.own / kWarpRows] = mark;
  }
};

}  // namespace gemmsmith
