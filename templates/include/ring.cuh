// A ring of stages in shared memory. One role fills a stage and arrives at its `full` barrier; the summing warps wait
// for that, read the stage, and arrive at its `empty` barrier.
#pragma once
#include "hopper.cuh"

namespace gemmsmith {

// The stage that a role takes next, and the parity with which it waits for that stage's barriers.
template <int kStages>
struct RingPlace {
  int stage = 0, parity = 0;
  __device__ int previous() const { return (stage ? stage : kStages) - 1; }
  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// A summing warp tells its block that it has read a stage, and in a cluster of two also the other.
template <int kCluster>
__device__ inline void release(Barrier& empty) {
  static_assert(kCluster <= 2);
  // CUDA 12.4 spills in the way below. This one is as right, though racecheck does not follow it.
  if constexpr (kCluster > 1 && __CUDACC_VER_MAJOR__ < 13) {
    if (const int lane = threadIdx.x % 32; lane < kCluster) empty.arrive_in_block(lane);
    return;
  }
  if (threadIdx.x % 32) return;
  empty.arrive();
  if (kCluster > 1) empty.arrive_in_block(~blockIdx.x & 1);
}

}  // namespace gemmsmith
