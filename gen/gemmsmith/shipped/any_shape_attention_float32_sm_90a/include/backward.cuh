// The two gradient passes of a summing warp. With P = exp(scores - logsumexp) and dS = P * (dO V^T - delta):
//
//   own queries:  dQ = scale * dS K
//   own keys:     dK = scale * dS^T Q, and dV = P^T dO
//
// Each works out P and dS afresh, so neither waits for another block or adds to its results.
#pragma once
#include "dropout.cuh"
#include "feed.cuh"
#include "masks.cuh"
#include "products.cuh"

namespace gemmsmith {

template <typename Spec>
struct Backward {
  using OwnFirst = OwnRows<Spec::kSize, Spec::kHeld>;
  using OwnSecond = OwnRows<Spec::kValueSize, Spec::kHeld>;
  using Scores = Fragment<Spec::kBlockN>;
  using Weights = Halves<Spec::kBlockN>;
  static constexpr int kOwnBytes = OwnFirst::kSharedBytes + OwnSecond::kSharedBytes;
  static constexpr bool kOwnsKeys = Problem<Spec>::kOwnsKeys;

  // What small values do to a sum over one tile, in scaled units: random roundings, each times a partner below 2^15.
  static constexpr float kTileError = kWorstRounding * 0x1p15f * (Spec::kBlockN > 64 ? 12 : 8);

  static constexpr float kDominantWeight = 0.75f;

  template <int kSize>
  struct Gradient {
    Fragment<kSize> sums;
    float doubt;  // about how far small values may have moved an entry of the lane's two rows
  };

  const Problem<Spec>& p;
  const Work<Spec>& work;
  RingReader<Spec> reader;
  const int warp;
  OwnFirst first;
  OwnSecond second;
  Patch patch;
  int own_head;
  float shifts[2];  // added to the scores of each own row: -logsumexp, or a key mask
  float rests[2];   // of own queries' logsumexp, negated and in octaves
  float deltas[2];  // of own queries
  float excess[2];  // the lane's share of the sum of their dS
  float weight[2];  // and of their P
  int dominant[2];  // the key that has most of such a row's weight, in the lane that has met it, or -1
  Range streamed_range;
  Gradient<Spec::kSize> grad_first;
  Gradient<Spec::kValueSize> grad_second;  // of own values

  __device__ Backward(const Problem<Spec>& p, const Work<Spec>& work, Ring<Spec>& ring, void* own, int warp)
      : p(p), work(work), reader{ring}, warp(warp), first(own),
        second(static_cast<uint8_t*>(own) + OwnFirst::kSharedBytes) {}

  __device__ __forceinline__ void run() {
    Job job = work.job(p, blockIdx.x);
    Rows rows = load(job);
    for (;;) {
      begin(job, rows);
#pragma unroll 1
      for (int left = job.steps; left--;) {
        const int now = reader.take();
        const Stage<Spec>& stage = reader.ring.stages[now];
        patch.streamed = stage.row;
        if (kOwnsKeys) patch.head = stage.head;
        if (!group_is_hidden(p, patch)) add(stage, !left);
        reader.give_back(now);
      }
      if constexpr (!kOwnsKeys) balance_dominant();
      job = reader.job();
      if (kLoadsEarly) rows = load(job);
      finish();
      if (!job.steps) return;
      if (!kLoadsEarly) rows = load(job);
    }
  }

 private:
  // Whether there are registers for a job's rows to be on their way while the last one's results leave.
  static constexpr bool kLoadsEarly = (Spec::kSize + Spec::kValueSize) * Spec::kGroups <= 320;

  struct Rows {
    Fragment<Spec::kSize> first;
    Fragment<Spec::kValueSize> second, out;
    float shifts[2], rests[2];
  };

  __device__ float keep_scale() const { return Spec::kDropout ? p.keep_scale : 1.f; }

  __device__ __forceinline__ Rows load(const Job& job) const {
    const int own = job.row + kWarpRows * warp;
    Rows rows;
    rows.first = load_rows<Spec::kSize>(p.own_first(), job.batch, job.head, own, p.own_rows(), p.first_size(), own_row);
    rows.second =
        load_rows<Spec::kValueSize>(p.own_second(), job.batch, job.head, own, p.own_rows(), p.second_size(), own_row);
    if (!kOwnsKeys)
      rows.out = load_rows<Spec::kValueSize>(p.out, job.batch, job.head, own, p.queries, p.second_size(), own_row);
    for (int r = 0; r < 2; ++r) {
      const int row = own + own_row(r);
      if (!kOwnsKeys) rows.shifts[r] = -p.logsumexp_at(job.batch, job.head, row);
      else if (Spec::kMask == kKeyMask) rows.shifts[r] = mask_entry(p, job.batch, 0, 0, row);
      if (!kOwnsKeys && Spec::kMask != kNoMask) rows.rests[r] = p.rest_at(job.batch, job.head, row);
    }
    return rows;
  }

  __device__ __forceinline__ void begin(const Job& job, Rows& rows) {
    patch = {job.batch, job.head, job.row + kWarpRows * warp}, own_head = job.head;
    if constexpr (!kOwnsKeys) rows.out.each([&](float& term, int, int i) { term *= rows.second.x[i]; });
    for (int r = 0; r < 2; ++r) {
      shifts[r] = rows.shifts[r], rests[r] = rows.rests[r] * -kLog2E, excess[r] = weight[r] = 0.f, dominant[r] = -1;
      if constexpr (!kOwnsKeys) deltas[r] = row_sum(rows.out.lane_sum(r));
    }
    first.split(rows.first, warp), second.split(rows.second, warp);
    OwnFirst::show_to_group(warp);
    streamed_range = {}, grad_first = {}, grad_second = {};
  }

  __device__ __forceinline__ void finish() const {
    report(0, grad_first, kOwnsKeys ? p.grad_k : p.grad_q, p.first_size(), p.scale);
    if constexpr (kOwnsKeys) report(1, grad_second, p.grad_v, p.second_size(), keep_scale());
    else if (const int query = patch.own + own_row(lane() % 2); lane() % 4 < 2 && query < p.queries)
      p.delta()[p.query_index(patch.batch, patch.head, query)] = lane() % 2 ? deltas[1] : deltas[0];
  }

  // A whole row of dS sums to 0. It misses that by about 2^-22 of delta, since tensor cores truncate both O and dO V^T,
  // and where K or Q has a mean, that excess would outweigh all other errors. So the last tile takes it back, if it
  // holds its share of the row's weight, and the pass for dK gets a delta that has none.
  __device__ __forceinline__ void balance(Scores& slopes, const Scores& probabilities, bool last) {
    for (int r = 0; r < 2; ++r) excess[r] += slopes.lane_sum(r), weight[r] += probabilities.lane_sum(r);
    if (!last) return;
    float shares[2];
    for (int r = 0; r < 2; ++r) {
      const bool whole = is_whole_row(row_sum(weight[r]), shifts[r]);
      const float sum = row_sum(excess[r]), total = whole ? sum : 0.f;
      shares[r] = __fdividef(total, fmaxf(row_sum(probabilities.lane_sum(r)), __fdividef(Spec::kBlockN / 4, p.keys)));
      deltas[r] += total, excess[r] = total, dominant[r] = row_max(dominant[r]);
      if (dominant[r] >= 0) shares[r] = 0.f;
    }
    slopes.each([&](float& slope, int r, int i) { slope = fmaf(-shares[r], probabilities.x[i], slope); });
  }

  // Where one key has most of the weight, its dS is the small difference of two large numbers, and the excess is
  // nearly all its error. So that key takes it back.
  __device__ __forceinline__ void find_dominant(Scores& probabilities, float greatest_norm) {
    if (!__any_sync(~0u, greatest_norm > kDominantWeight)) return;
    const int first_key = patch.streamed + lane_column();
    probabilities.each([&](float probability, int r, int i) {
      if (probability > kDominantWeight) dominant[r] = first_key + Scores::column(i);
    });
  }
  __device__ __forceinline__ void balance_dominant() {
    if (!__any_sync(~0u, max(dominant[0], dominant[1]) >= 0)) return;
    Fragment<Spec::kSize> keys = {};
    for (int r = 0; r < 2; ++r)
      if (dominant[r] >= 0) keys.load_row(r, row_of(p.k, patch.batch, own_head / p.group, dominant[r]), p.first_size());
    grad_first.sums.each([&](float& sum, int r, int i) { sum = fmaf(-excess[r], keys.x[i], sum); });
  }

  __device__ __forceinline__ void add(const Stage<Spec>& stage, bool last) {
    Scores scores, slopes;  // they become P and dS
    first.template start_dots<Problem<Spec>::kOwnLo>(scores, stage.first);
    second.template start_dots<Problem<Spec>::kOwnLo>(slopes, stage.second);
    Scores mask;
    if constexpr (Spec::kMask == kFullMask) mask = load_mask<Spec::kBlockN>(p, patch);
    const Kept<Spec, Spec::kBlockN> kept(p, patch);
    streamed_range.widen(stage.first_range);
    await<1>(scores);
    to_probabilities(scores, mask, stage);
    const float norms[] = {scores.norm(0), scores.norm(1)};
    finish_first(norms[0] + norms[1]), await<0>(slopes);
    if constexpr (!kOwnsKeys) find_dominant(scores, fmaxf(norms[0], norms[1]));
    to_slopes(slopes, scores, kept, stage);
    if constexpr (!kOwnsKeys) store_mask_gradient(p, patch, slopes), balance(slopes, scores, last);

    // Small values of dO and V have moved each dO V^T, and this carries that through the sum over the tile.
    for (int r = 0; r < 2; ++r)
      grad_first.doubt += norms[r] * dot_error(second.ranges[r], stage.second_range) * stage.first_range.norm *
                          (1.f / sqrtf(float(Spec::kSize)));
    Weights weights;
    float2 factors;
    const auto split_slopes = [&] {
      factors = split(weights, slopes, slopes.peak(0), slopes.peak(1), stage.first_range, grad_first.doubt);
    };
    if constexpr (kOwnsKeys) {
      Weights probabilities;
      const float2 of_values = split(probabilities, scores, norms[0], norms[1], stage.second_range, grad_second.doubt);
      add_weighed<Spec::kChunk>(grad_second.sums, probabilities, stage.second, [&] {
        split_slopes(), pin_words(weights), finish_first(factors.x);
        return of_values;
      });
    } else {
      split_slopes();
    }
    add_weighed<Spec::kChunk>(grad_first.sums, weights, stage.first, [&] { return factors; });
  }

  // The mask is added before logsumexp is taken off, so that it is rounded as it was in the forward pass.
  __device__ __forceinline__ void to_probabilities(Scores& scores, Scores& mask, const Stage<Spec>& stage) const {
    Scores columns;
    if constexpr (kOwnsKeys || Spec::kMask == kKeyMask) columns.broadcast(stage.shifts);
    float factors[2];
    for (int r = 0; r < 2; ++r) factors[r] = first.ranges[r].down * stage.first_range.down * p.scale;
    scores.each([&](float& score, int r, int i) {
      const float shift = kOwnsKeys ? columns.x[i] : shifts[r];
      if constexpr (Spec::kMask == kKeyMask) mask.x[i] = kOwnsKeys ? shifts[r] : columns.x[i];
      score = Spec::kMask == kNoMask ? fmaf(score, factors[r], shift) : fmaf(score, factors[r], mask.x[i]) + shift;
    });
    hide(p, patch, scores);
    if constexpr (kOwnsKeys && Spec::kMask != kNoMask) columns.broadcast(stage.rests);
    scores.each([&](float& score, int r, int i) {
      score = fast_exp2(fmaf(score, kLog2E, Spec::kMask == kNoMask ? 0.f : kOwnsKeys ? columns.x[i] : rests[r]));
    });
  }

  // Also drops entries of P, for dV.
  __device__ __forceinline__ void to_slopes(Scores& slopes, Scores& probabilities,
                                            const Kept<Spec, Spec::kBlockN>& kept, const Stage<Spec>& stage) const {
    Scores columns;
    if constexpr (kOwnsKeys) columns.broadcast(stage.deltas);
    float factors[2];
    for (int r = 0; r < 2; ++r) factors[r] = second.ranges[r].down * stage.second_range.down * keep_scale();
    kept.each([&](int i, bool is_kept) {
      const int r = Scores::row(i);
      const float delta = kOwnsKeys ? columns.x[i] : deltas[r];
      slopes.x[i] = probabilities.x[i] * fmaf(is_kept ? slopes.x[i] : 0.f, factors[r], -delta);
      if (kOwnsKeys) probabilities.x[i] = is_kept ? probabilities.x[i] : 0.f;
    });
  }

  // Splits weights that are at most their row's bound, and returns the factors of their product with a tile.
  static __device__ __forceinline__ float2 split(Weights& weights, const Scores& values, float bound_0, float bound_1,
                                                 Range tile, float& doubt) {
    const Scale scales[] = {Scale(bound_0), Scale(bound_1)};
    weights.split(values, scales[0].up, scales[1].up);
    const float bound = fmaxf(bound_0, bound_1);
    if (bound > 0.f && tile.norm > 0.f) doubt += Scale(bound).down * tile.down * kTileError;
    return {scales[0].down * tile.down, scales[1].down * tile.down};
  }

  // Stores a gradient, and adds to its head's verdict.
  template <int kSize>
  __device__ __forceinline__ void report(int which, const Gradient<kSize>& gradient, const Strided& to, int size,
                                         float factor) const {
    store_rows(to, patch.batch, own_head, patch.own, p.own_rows(), size, gradient.sums, factor, factor);
    Verdict mine = {};
    for (int r = 0; r < 2; ++r) {
      if (patch.own + own_row(r) >= p.own_rows()) continue;
      const float doubt = scores_stand(first.ranges[r], streamed_range, p.scale) ? gradient.doubt : INFINITY;
      const float mean = gradient.sums.lane_magnitude(r) / (kSize / 4);
      mine = {max(mine.doubt, __float_as_uint(doubt)), max(mine.size, __float_as_uint(mean))};
    }
    mine = {__reduce_max_sync(~0u, mine.doubt), __reduce_max_sync(~0u, mine.size)};
    Verdict& all = work.verdict(p, patch.batch, own_head, which);
    if (lane() == 0) atomicMax(&all.doubt, mine.doubt), atomicMax(&all.size, mine.size);
  }
};

}  // namespace gemmsmith
