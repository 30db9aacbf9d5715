// Unscales a block's sums where they lie in shared memory, and sums again those that cannot stand.
#pragma once
#include "direct_block.cuh"

namespace gemmsmith {

template <typename B>
struct DirectRepair {
  using P = typename B::P;
  const P& p;
  typename B::Shared& shared;
  const Share share;

  // It begins with a barrier, and one must follow.
  __device__ __forceinline__ void run() const {
    auto& results = shared.results;
    if (threadIdx.x == 0) results.doubted = 0;
    __syncthreads();
#pragma unroll 2
    for (unsigned output = threadIdx.x; output < B::kBlockM * B::kBlockN; output += B::kThreads) {
      const int row = output / B::kBlockN, column = output % B::kBlockN;
      const Trust one = shared.rows[row], other = shared.columns[column];
      float& sum = results.sums[row][column];
      if (!can_stand(sum, one, other) && share.tile.row + row < p.m() && share.tile.column + column < p.n()) {
        if (const int place = atomicAdd(&results.doubted, 1); place < B::kMostListed) results.listed[place] = output;
      }
      sum = unscaled(sum, one.unscale * other.unscale);
    }
    __syncthreads();  // the list is complete
    results.doubted <= B::kMostListed ? sum_listed() : sum_all();
  }

 private:
  __device__ int first_k() const { return (share.tile.slice * p.steps() + share.rank * p.block_steps) * P::kStepK; }
  __device__ int terms() const { return min(p.block_steps * P::kStepK, p.k() - first_k()); }

  // A warp takes each.
  __device__ __forceinline__ void sum_listed() const {
    const auto a = p.operand_a(share.tile.batch);
    const auto b = p.operand_b(share.tile.batch);
#pragma unroll 1
    for (int place = threadIdx.x / 32; place < shared.results.doubted; place += B::kThreads / 32) {
      const unsigned output = shared.results.listed[place], row = output / B::kBlockN, column = output % B::kBlockN;
      double sum = 0.;
#pragma unroll 8
      for (int k = first_k() + threadIdx.x % 32; k < first_k() + terms(); k += 32)
        sum += double(a.load(a.at(share.tile.row + row, k))) * b.load(b.at(share.tile.column + column, k));
      for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      if (threadIdx.x % 32 == 0) shared.results.sums[row][column] = float(sum);
    }
  }

  __device__ __forceinline__ void sum_all() const {
    using Plain = typename B::Plain;
    const Tile& tile = share.tile;
    typename Plain::Sums sums = {};
    Plain::sum(shared.results.plain, p.operand_a(tile.batch), p.operand_b(tile.batch), tile.row, tile.column, first_k(),
               terms(), sums, run_terms(p.k()));
    each_four<Plain>(sums, [&](int column) {
      return [&, column](int row, float (&x)[4]) {
        if (column < B::kBlockN) reinterpret_cast<float4&>(shared.results.sums[row][column]) = Float32::narrow(x);
      };
    });
  }
};

}  // namespace gemmsmith
