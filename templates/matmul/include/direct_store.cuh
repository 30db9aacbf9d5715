// Takes a block's sums to C. It unscales them into shared memory, sums again those that cannot stand, and adds its share
// of the rows from all the blocks of its cluster.
#pragma once
#include "direct_sum.cuh"

namespace gemmsmith {

// It does not wait for the thread's stores.
__device__ inline void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

__device__ inline float4 load_quad_from_cluster(uint32_t from) {
  float4 x;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "r"(from) : "memory");
  return x;
}

template <typename B>
struct DirectStore {
  using P = typename B::P;
  static constexpr int kBlockM = B::kBlockM, kBlockN = B::kBlockN, kThreads = B::kThreads;

  const P& p;
  typename B::Shared& shared;
  const Share share;

  __device__ __forceinline__ void store(const typename B::Sums& sums, float* partials) const {
    __syncthreads();  // the lines are noted, and the stages have been read
    if (__syncthreads_or(!stage<true>(sums))) stage<false>(sums), repair();
    if (p.cluster() > 1) cluster_arrive(), cluster_wait();  // all blocks' sums are final
    add_blocks(partials);
    if (p.cluster() > 1) cluster_arrive_relaxed(), cluster_wait();  // a block must outlive the reads of its sums
  }

 private:
  // Returns whether all of the warp's sums are sure to stand.
  template <bool kUnscaled>
  __device__ __forceinline__ bool stage(const typename B::Sums& sums) const {
    const unsigned top = threadIdx.x / 4 * 2, left = threadIdx.x % 4 * 4;
    const Trust rows[] = {shared.rows[top], shared.rows[top + 1]};
    Trust worst_columns[4];
    Screen screen;
#pragma unroll
    for (int sixteen = 0; sixteen < kBlockN / 16; ++sixteen) {
      alignas(16) Trust columns[4];
#pragma unroll
      for (int j = 0; j < 4; j += 2)
        reinterpret_cast<float4&>(columns[j]) = reinterpret_cast<float4&>(shared.columns[left + 16 * sixteen + j]);
#pragma unroll
      for (int j = 0; j < 4; ++j) worst_columns[j] = sixteen ? worst(worst_columns[j], columns[j]) : columns[j];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float x[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) x[j] = sums[DirectSummer<B>::sum_at(row, sixteen, j)];
        if (kUnscaled) screen.unscale(x, rows[row].unscale, columns);
        reinterpret_cast<float4&>(shared.results.sums[top + row][left + 16 * sixteen]) = Float32::narrow(x);
      }
    }
    return kUnscaled && screen.passes(worst(rows[0], rows[1]), worst_columns);
  }

  __device__ int first_k() const { return (share.tile.slice * p.steps() + share.first_step) * P::kStepK; }
  __device__ int terms() const { return min(p.block_steps * P::kStepK, p.k() - first_k()); }

  __device__ __forceinline__ void repair() const {
    auto& results = shared.results;
    if (threadIdx.x == 0) results.doubted = 0;
    __syncthreads();  // the scaled sums are staged
#pragma unroll 2
    for (unsigned output = threadIdx.x; output < kBlockM * kBlockN; output += kThreads) {
      const int row = output / kBlockN, column = output % kBlockN;
      const Trust one = shared.rows[row], other = shared.columns[column];
      float& sum = results.sums[row][column];
      if (!can_stand(sum, one, other) && share.tile.row + row < p.m() && share.tile.column + column < p.n()) {
        if (const int place = atomicAdd(&results.doubted, 1); place < B::kMostListed) results.listed[place] = output;
      }
      sum = unscaled(sum, one.unscale * other.unscale);
    }
    __syncthreads();  // the list is complete
    results.doubted <= B::kMostListed ? sum_listed() : sum_all();
    __syncthreads();
  }

  // A warp takes each.
  __device__ __forceinline__ void sum_listed() const {
    const auto a = p.operand_a(share.tile.batch);
    const auto b = p.operand_b(share.tile.batch);
#pragma unroll 1
    for (int place = threadIdx.x / 32; place < shared.results.doubted; place += kThreads / 32) {
      const unsigned output = shared.results.listed[place], row = output / kBlockN, column = output % kBlockN;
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
        if (column < kBlockN) reinterpret_cast<float4&>(shared.results.sums[row][column]) = Float32::narrow(x);
      };
    });
  }

  // A thread takes four columns of a few rows at a time, and adds the blocks' sums in the order of k.
  __device__ __forceinline__ void add_blocks(float* partials) const {
    constexpr int kAcross = kBlockN / 4, kApart = kThreads / kAcross, kAtOnce = P::kActivation ? 2 : 4;
    if (threadIdx.x >= kAcross * kApart) return;
    const int rows = min(kBlockM, p.m() - share.tile.row), each = ceil_div(rows, p.cluster());
    const int end = min(rows, (share.rank + 1) * each), column = threadIdx.x % kAcross * 4;
    const Columns<P> out(p, partials, share.tile, share.tile.column + column);
#pragma unroll 1
    for (int first = share.rank * each + threadIdx.x / kAcross; first < end; first += kAtOnce * kApart) {
      const auto row = [&](int i) { return first + i * kApart < end ? share.tile.row + first + i * kApart : p.m(); };
      [[maybe_unused]] typename Columns<P>::Addends addends[kAtOnce];
      if constexpr (P::kExtras) {
        if (out.has_extras()) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) addends[i] = out.fetch(row(i));
        }
      }
      float x[kAtOnce][4] = {};
#pragma unroll 1
      for (int rank = 0; rank < p.cluster(); rank += 2) {
        float4 parts[2][kAtOnce] = {};  // all asked for before the first is added
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint32_t from = address_in_block(&shared.results.sums[first][column], min(rank + j, p.cluster() - 1));
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i)
            if (rank + j < p.cluster() && first + i * kApart < end)
              parts[j][i] = load_quad_from_cluster(from + i * kApart * sizeof(shared.results.sums[0]));
        }
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          const float4 part = parts[i / kAtOnce][i % kAtOnce];
          float(&sum)[4] = x[i % kAtOnce];
          sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        }
      }
      if constexpr (P::kExtras) {
        if (out.has_extras()) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) out.combine(x[i], addends[i]), out.finish(row(i), x[i]);
          continue;
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) out.put_plain(row(i), x[i]);
    }
  }
};

}  // namespace gemmsmith
