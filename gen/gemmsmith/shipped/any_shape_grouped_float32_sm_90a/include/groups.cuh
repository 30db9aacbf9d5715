// A grouped product, in the terms of the product's kernels. Each job sees it narrowed to its own group.
//
// Groups of rows are one product, in which a tile's batch chooses only B's matrix. A band is a row of tiles. It starts
// wherever its group does, and the rows that it reads past the group's end are not stored.
//
// Groups of terms are a batch of products. TMA sees A and B as overlapping matrices, one that starts at each term, and
// reads zeros above a matrix's first row. So a group's first k-block starts at a negative row, such that its last one
// ends with the group, and no term of another group is ever loaded. An empty group has one k-block of zeros.
#pragma once
#include "doubt.cuh"
#include "grouped_call.h"
#include "jobs.cuh"

namespace gemmsmith {

struct alignas(8) Band {
  int group, row;
};

// What group_table.cuh makes of the offsets.
struct GroupTable {
  int* band_count;
  int* starts;  // [group], and then the end of the last
  Band* bands;
};

template <typename Plan, bool kOfTerms>
struct Unsliced : Plan {
  static constexpr bool kAlongK = kOfTerms;
  static constexpr int kBatch = kOfTerms ? kAny : 1, kRepairSlices = 1;
  static_assert(Plan::kSplitK == 1 && !Plan::kStreamK && Plan::kTransposeA == kOfTerms);
  static_assert(kOfTerms ? Plan::kRouteB == Route::kSplitInStages && !Plan::kTransposeB
                         : Plan::kRouteB == Route::kSplitInRegisters);
};

template <typename Plan>
struct Grouped : Tiled<Plan> {
  using Base = Tiled<Plan>;
  using Plan::kAlongK, Plan::kStepK, Plan::kTileM, Plan::kTileN;
  static constexpr bool kGrouped = true;
  GroupTable table = {};
  int groups;
  int first = 0;      // of a narrowed one: its group's first row or term
  int shortfall = 0;  // and the zeros in front of its terms

  explicit Grouped(const GroupedCall& call) : Base(as_product(call)), groups(int(call.groups)) {
    this->given.ldc = call.n, this->given.c_step = kAlongK * call.m * call.n;
  }

  // What the offsets divide.
  HOST_DEVICE int extent() const { return kAlongK ? this->k() : this->m(); }

  // At most. Every group that is not empty may end in a short one.
  HOST_DEVICE int most_bands() const { return kAlongK ? 0 : this->m() / kTileM + min(groups, this->m()); }

  // The host knows only a bound.
  HOST_DEVICE int tiles() const {
    if constexpr (kAlongK) return Base::tiles();
    const int across = ceil_div(this->n(), kTileN);
#ifdef __CUDA_ARCH__
    return *table.band_count * across;
#else
    return int(std::min<int64_t>(int64_t(most_bands()) * across, INT32_MAX));
#endif
  }

  __device__ Tile tile(unsigned index) const {
    if constexpr (kAlongK) return Base::tile(index);
    const Tile place = Base::tile_among(index, *table.band_count);
    const Band band = table.bands[place.row / unsigned(kTileM)];
    return {band.group, 0, band.row, place.column};
  }

  __device__ int steps_of(unsigned index) const {
    if constexpr (!kAlongK) return this->steps();
    return max(1, ceil_div(length(Base::tile(index).batch), kStepK));
  }

  // Calls work() with each group that has outputs in a patch, as a plain product. Its rows keep their numbers.
  template <typename Work>
  __device__ __forceinline__ void each_group(unsigned patch, Work work) const {
    const int down = patch / ceil_div(this->n(), Plan::kPatchN);
    if constexpr (kAlongK) {
      work(alone(down / ceil_div(this->m(), Plan::kPatchM)));
    } else {
      const int top = down * Plan::kPatchM;
#pragma unroll 1
      for (int group = group_at(top); group < groups && table.starts[group] < top + Plan::kPatchM; ++group)
        if (length(group)) work(alone(group));
    }
  }

  __device__ bool has_row(int row) const { return kAlongK || (row >= first && row < this->m()); }

  __device__ int length(int group) const { return table.starts[group + 1] - table.starts[group]; }

 private:
  static Call as_product(const GroupedCall& given) {
    static_assert(kConvention >= 2, "a call must give its strides");
    Call call = {};
    call.a = given.a, call.b = given.b, call.c = given.c, call.device = given.device;
    call.batch = kAlongK ? given.groups : 1, call.m = given.m, call.n = given.n, call.k = given.k;
    call.lda = given.lda, call.ldb = given.ldb;
    call.a_step = kAlongK ? given.lda : 0, call.b_step = kAlongK ? given.ldb : given.b_step;
    return call;
  }

  // The first group that ends after the row.
  __device__ int group_at(int row) const {
    int low = 0;
    for (int high = groups; low < high;) {
      const int middle = (low + high) / 2;
      if (table.starts[middle + 1] > row) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  __device__ Grouped alone(int group) const {
    Grouped p = *this;
    p.first = table.starts[group], p.given.a_step = p.given.b_step = 0;
    if constexpr (kAlongK) p.a += p.first * this->lda(), p.b += p.first * this->ldb(), p.given.k = length(group);
    else p.b += group * this->b_step(), p.given.m = table.starts[group + 1];
    return p;
  }
};

template <typename Plan>
__device__ __forceinline__ Grouped<Plan> seen_by(const Job& job, const Grouped<Plan>& whole) {
  Grouped<Plan> p = whole;
  const int group = job.tile.batch;
  if constexpr (Plan::kAlongK) {
    p.given_steps = job.part.steps, p.given.k = job.part.steps * Plan::kStepK;
    p.first = whole.table.starts[group], p.shortfall = p.k() - whole.length(group);
  } else {
    p.given.m = whole.table.starts[group + 1];
  }
  return p;
}

// A lossy value matters less in a longer sum. For groups of terms, `whole` has the doubts of the shortest.
template <typename Plan>
__device__ __forceinline__ Workspace seen_by(const Grouped<Plan>& p, const Workspace& whole) {
  Workspace w = whole;
  const float share = Plan::kAlongK ? fminf(1.f, kLeastRoundings * rsqrtf(float(p.k()))) : 1.f;
  w.a.doubt_each *= share, w.b.doubt_each *= share;
  return w;
}

template <typename Plan, bool kIsA>
struct Side<Grouped<Plan>, kIsA> : Side<Tiled<Plan>, kIsA> {
  using Base = Side<Tiled<Plan>, kIsA>;
  using P = Grouped<Plan>;

  // A group's B counts as read once if most groups have a single band.
  __device__ static bool read_once(const P& p) {
    if constexpr (kIsA || Plan::kAlongK) return Base::read_once(p);
    else return p.b_step() && p.m() <= int64_t(p.groups) * (Plan::kTileM * 3 / 4);
  }

  __device__ static int matrix(const P& p, const Tile& tile) { return Plan::kAlongK ? p.first : Base::matrix(p, tile); }
};

template <typename Plan, bool kIsA>
struct Feed<Side<Grouped<Plan>, kIsA>> : Feed<Side<Tiled<Plan>, kIsA>> {
  using P = Grouped<Plan>;

  HOST_DEVICE Feed(const P& p, const Workspace& w) : Feed<Side<Tiled<Plan>, kIsA>>(p, w) {
    if (Plan::kAlongK) this->matrices = p.k();
    else if (!kIsA && p.b_step()) this->matrices = p.groups;
  }

  __device__ static int first_value(const P& p, const Tile&) { return Plan::kAlongK ? -p.shortfall : 0; }
};

}  // namespace gemmsmith
