// Takes a block's sums to C. They are unscaled into shared memory. Each block of a cluster then gets its share of the
// rows from all the others, adds them in the order of k, and stores them.
#pragma once
#include "direct_repair.cuh"
#include "direct_sum.cuh"

namespace gemmsmith {

// It does not wait for the thread's stores.
__device__ inline void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

// Copies to the same addresses in another block of the cluster, whose own copy of `done` expects the bytes.
__device__ inline void copy_to_block(int rank, void* to, const void* from, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(address_in_block(to, rank)), "r"(shared_address(from)), "r"(bytes),
               "r"(address_in_block(&done, rank)) : "memory");
}

template <typename B>
struct DirectStore {
  using P = typename B::P;
  using Sums = typename B::Sums;
  using Row = typename B::Results::Row;
  static constexpr int kAcross = B::kBlockN / 4, kApart = B::kThreads / kAcross;

  const P& p;
  typename B::Shared& shared;
  const Share share;
  const int warp;

  __device__ __forceinline__ void store(Sums& sums, const Trusts& trusts, float* partials) const {
    const bool all_stand = screen(sums, trusts);
    if (p.cluster() > 1) cluster_arrive_relaxed();  // the operands' place is free
    if (all_stand) unscale(sums, trusts);
    stage(sums);
    if (!all_stand) DirectRepair<B>{p, shared, share}.run();
    if (p.cluster() > 1) show_to_tma();
    const int column = share.tile.column + threadIdx.x % kAcross * 4;
    if (p.rows_in_quads() && !does_extras(p)) finish(Columns<P, 1, true>(p, partials, share.tile, column));
    else finish(Columns<P>(p, partials, share.tile, column));
  }

 private:
  // Notes the lines in shared memory, and returns whether all of the block's sums are sure to stand.
  __device__ __forceinline__ bool screen(const Sums& sums, const Trusts& trusts) const {
    const unsigned first = threadIdx.x / 4 * 2;
    bool odd = false, lossy = false;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Trust row = trusts.rows[i], column = trusts.columns[i];
      if (threadIdx.x % 4 == 0) shared.rows[first + i] = row;
      if (threadIdx.x % 4 == 0 && first < B::kBlockN)
        shared.columns[first + i] = column, shared.factors[first + i] = column.unscale * column.unscale;
      const Trust both = worst(row, column);
      odd |= !is_moderate(row) | !is_moderate(column) | are_wide_integers(both, both) | (both.doubt > most_doubt());
      lossy |= both.doubt > 0.f;
    }
    if (!__syncthreads_or(odd | lossy)) return true;
    return !__syncthreads_or(odd || !(least_magnitude(sums) >= 2 * most_doubt()));
  }

  // That of a line whose values are all lossy.
  __device__ float most_doubt() const { return p.block_steps * P::kStepK * p.side.doubt_each; }

  __device__ __forceinline__ void unscale(Sums& sums, const Trusts& trusts) const {
#pragma unroll
    for (int sixteen = 0; sixteen < B::kBlockN / 16; ++sixteen) {
      float factors[4];
      Float32::widen(reinterpret_cast<float4*>(shared.factors)[4 * sixteen + threadIdx.x % 4], factors);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[sum_at(i / 4, sixteen, i % 4)];
        sum = sum * (trusts.rows[i / 4].unscale * trusts.rows[i / 4].unscale) * factors[i % 4];
      }
    }
  }

  __device__ __forceinline__ void stage(const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < B::kBlockN / 8; ++i) {
      const auto sum = [&](int column) { return sums[sum_at(i % 2, i / 2, column)]; };
      float4* row = reinterpret_cast<float4*>(shared.results.sums[threadIdx.x / 4 * 2 + i % 2]);
      row[i / 2 * 4 + threadIdx.x % 4] = {sum(0), sum(1), sum(2), sum(3)};
    }
  }

  // How many rows a block of the cluster adds up.
  __device__ int rows_of(int rank) const {
    return max(0, min(p.block_rows, min(B::kBlockM, p.m() - share.tile.row) - rank * p.block_rows));
  }

  // A warp sends to each other block.
  __device__ __forceinline__ void gather() const {
    cluster_wait();
    auto& results = shared.results;
    if (threadIdx.x == 0) shared.gathered.arrive_expecting((p.cluster() - 1) * rows_of(share.rank) * sizeof(Row));
#pragma unroll 1
    for (int rank = warp; rank < p.cluster(); rank += B::kThreads / 32)
      if (rank != share.rank && rows_of(rank) && is_elected())
        copy_to_block(rank, results.gathered[share.rank * p.block_rows], results.sums[rank * p.block_rows],
                      rows_of(rank) * sizeof(Row), shared.gathered);
    shared.gathered.wait(0);
    cluster_arrive_relaxed();
  }

  // A thread takes four columns of a few rows at a time.
  template <bool kAligned>
  __device__ __forceinline__ void finish(const Columns<P, 1, kAligned>& out) const {
    constexpr int kAtOnce = P::kActivation ? 2 : 4;
    __syncthreads();  // the block's sums are final
    if (p.cluster() > 1) gather();
    const int rows = threadIdx.x < kAcross * kApart ? rows_of(share.rank) : 0;
    const int top = share.tile.row + share.rank * p.block_rows;
    const auto add_from = [&](int rank, int first, float (&x)[kAtOnce][4]) {
      const Row* from = (rank == share.rank ? shared.results.sums : shared.results.gathered) + rank * p.block_rows;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Row& row = from[min(first + i * kApart, rows - 1)];
        const float4 part = reinterpret_cast<const float4*>(row)[threadIdx.x % kAcross];
        x[i][0] += part.x, x[i][1] += part.y, x[i][2] += part.z, x[i][3] += part.w;
      }
    };
#pragma unroll 1
    for (int first = threadIdx.x / kAcross; first < rows; first += kAtOnce * kApart) {
      const auto row = [&](int i) { return first + i * kApart < rows ? top + first + i * kApart : p.m(); };
      float x[kAtOnce][4] = {};
#pragma unroll 1
      for (int rank = 0; rank < p.cluster(); ++rank) add_from(rank, first, x);
      if constexpr (P::kExtras && !kAligned) {
        if (out.has_extras()) {
          typename Columns<P>::Addends addends[kAtOnce];
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) addends[i] = out.fetch(row(i));
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) out.combine(x[i], addends[i]), out.finish(row(i), x[i]);
          continue;
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) out.put_plain(row(i), x[i]);
    }
    if (p.cluster() > 1) cluster_wait();  // a block must outlive the copies of its sums
  }
};

}  // namespace gemmsmith
