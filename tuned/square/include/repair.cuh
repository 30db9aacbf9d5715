// Sums the marked outputs again in plain float32, without waiting for the host.
#pragma once
#include "ffma.cuh"
#include "workspace.cuh"

namespace gemmsmith {

using RepairTile = FfmaTile<kPatch, kPatch, 8, 8, 8, 8>;
constexpr int kRepairThreads = RepairTile::kThreads;
constexpr int kMostSparseMarks = 64;  // both ways cost in proportion to k; past this many, the whole patch is cheaper
constexpr int kChainTerms = 256;

// One output by one warp. It loads together, but sums in FfmaTile's order, so that both give the same bits.
template <typename P>
__device__ inline float sum_one(const P& p, int batch, int row, int column, float (&staged)[2][kChainTerms]) {
  const auto a = p.operand_a(batch);
  const auto b = p.operand_b(batch);
  const int lane = threadIdx.x % 32;
  float x[kChainTerms / 32], y[kChainTerms / 32], sum = 0.f;
  const auto fetch = [&](int first_k) {
#pragma unroll
    for (int i = 0; i < kChainTerms / 32; ++i) {
      const int k = first_k + i * 32 + lane;
      x[i] = k < p.k() ? __ldg(a.at(row, k)) : 0.f, y[i] = k < p.k() ? __ldg(b.at(column, k)) : 0.f;
    }
  };
  fetch(0);
#pragma unroll 1
  for (int first_k = 0; first_k < p.k(); first_k += kChainTerms) {
#pragma unroll
    for (int i = 0; i < kChainTerms / 32; ++i) staged[0][i * 32 + lane] = x[i], staged[1][i * 32 + lane] = y[i];
    fetch(first_k + kChainTerms);
    __syncwarp();  // all terms are staged
#pragma unroll 8
    for (int i = 0; i < kChainTerms; i += 4) {
      const float4 u = reinterpret_cast<float4&>(staged[0][i]), v = reinterpret_cast<float4&>(staged[1][i]);
      sum = fmaf(u.w, v.w, fmaf(u.z, v.z, fmaf(u.y, v.y, fmaf(u.x, v.x, sum))));
    }
    __syncwarp();  // and read
  }
  return sum;
}

// With sizes at run time, or before Hopper, it needs more than the 128 registers that two blocks would leave it.
template <typename P>
constexpr int kRepairBlocks =
    kArch == 900 && P::kBatch != kAny && P::kM != kAny && P::kN != kAny && P::kK != kAny ? 2 : 1;

template <typename P>
__global__ void __launch_bounds__(kRepairThreads, kRepairBlocks<P>) repair(const P p, const Workspace w) {
  __shared__ union {
    RepairTile::Shared tile;
    float chains[kRepairThreads / 32][2][kChainTerms];
  } shared;
  __shared__ int found[kMostSparseMarks], found_count;
  await_previous();
  const int patches = int(patch_count(p)), across = ceil_div(p.n(), kPatch), down = ceil_div(p.m(), kPatch);
  bool any = false;
  for (int patch = blockIdx.x + threadIdx.x * gridDim.x; patch < patches; patch += kRepairThreads * gridDim.x)
    any |= __ldcg(w.flags + patch);
  if (!__syncthreads_or(any)) return;

#pragma unroll 1
  for (int patch = blockIdx.x; patch < patches; patch += gridDim.x) {
    if (!__ldcg(w.flags + patch)) continue;
    const uint32_t* marks = w.marks + int64_t(patch) * kPatchWords;
    const int batch = patch / across / down, top = patch / across % down * kPatch, left = patch % across * kPatch;
    if (threadIdx.x == 0) found_count = 0;
    __syncthreads();  // the list is empty
    for (int word = threadIdx.x; word < kPatchWords; word += kRepairThreads) {
      uint32_t bits = __ldcg(marks + word);
      for (int slot = bits ? atomicAdd(&found_count, __popc(bits)) : 0; bits && slot < kMostSparseMarks;
           bits &= bits - 1)
        found[slot++] = word * 32 + __ffs(bits) - 1;
    }
    __syncthreads();  // the list is complete

    // The two ways pad k differently; adding 0 makes them agree on the sign of a zero as well.
    if (found_count <= kMostSparseMarks) {
      for (int i = threadIdx.x / 32; i < found_count; i += kRepairThreads / 32) {
        const int row = top + found[i] / kPatch, column = left + found[i] % kPatch;
        if (P::kPaired && column % 2) continue;  // its neighbour's warp sums both
        auto& staged = shared.chains[threadIdx.x / 32];
        float x[4] = {sum_one(p, batch, row, column, staged) + 0.f};
        if (P::kPaired && column + 1 < p.n()) x[1] = sum_one(p, batch, row, column + 1, staged) + 0.f;
        if (threadIdx.x % 32 == 0) Columns<P>(p, batch, column, P::kPaired ? 3 : 1).put(row, x);
      }
    } else {
      float sums[8][8] = {};
      RepairTile::sum(shared.tile, p.operand_a(batch), p.operand_b(batch), top, left, 0, p.k(), sums);
      RepairTile::each_four(sums, [&](int j) {
        return [&, j](int i, float (&x)[4]) {
          for (float& value : x) value += 0.f;
          const unsigned mask = __ldcg(marks + (i * kPatch + j) / 32) >> j % 32 & 15;
          if (mask) Columns<P>(p, batch, left + j, mask).put(top + i, x);
        };
      });
    }
    __syncthreads();  // everyone is done with the list and the shared tile
  }
}

template <typename P>
void queue_repair(Queue& queue, const P& p, const Workspace& w) {
  const int blocks = min(int(patch_count(p)), queue.prepare<repair<P>>(kRepairThreads, 0));
  queue.launch<repair<P>>({blocks, kRepairThreads}, p, w);
}

}  // namespace gemmsmith
