// Deals the parts of a product to clusters as they become free, so that a multiprocessor which another kernel holds
// delays nobody. A part's sums do not depend on who takes it.
//
// The loading thread takes a part, and leaves it as a job beside its first stage, where the other roles find it.
#pragma once
#include "wgmma_block.cuh"

namespace gemmsmith {

// One lane of a warp. The compiler then knows that it is alone, and feeds TMA from the warp's uniform registers.
__device__ inline bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

template <typename B>
class Dealer {
 public:
  // Waits until the stage is empty. A job with no steps is the last.
  __device__ __forceinline__ Job deal(const typename B::P& p, const Workspace& w, typename B::Shared& shared,
                                      const typename B::Place& place) {
    const int count = B::part_count(p, w), clusters = gridDim.x / B::kCluster;
    const bool leads = blockIdx.x % B::kCluster == 0;
    if (index_ < 0) index_ = blockIdx.x / B::kCluster;
    else if (!B::P::kScaled || count <= clusters) index_ += clusters;  // no kernel before a 16-bit one clears a counter
    else if (leads) await_previous(), index_ = clusters + atomicAdd(w.parts_taken, 1);
    shared.empty[place.stage].wait(place.parity ^ 1);
    if (B::kCluster > 1 && B::P::kScaled && count > clusters) share(shared, place.stage, leads);
    Job job = {};
    if (index_ < count) job.part = B::part_at(p, w, index_), job.tile = B::my_tile(p, job.part.tile);
    return shared.jobs[place.stage] = job;
  }

 private:
  // The stage is empty in the whole cluster, so the other block has read the last number that was sent beside it.
  __device__ __forceinline__ void share(typename B::Shared& shared, int stage, bool leads) {
    static_assert(B::kCluster <= 2);
    if (leads) return shared.dealt[stage].send_to_block(1, &shared.dealt_parts[stage], index_);
    shared.dealt[stage].arrive_expecting(sizeof(index_));
    shared.dealt[stage].wait(parities_ >> stage & 1);
    parities_ ^= 1 << stage, index_ = shared.dealt_parts[stage];
  }

  int index_ = -1;
  unsigned parities_ = 0;  // of each stage's `dealt`
};

// The product as a job sees it, and the workspace as that one does. A grouped product overloads both.
template <typename P>
__device__ __forceinline__ const P& seen_by(const Job&, const P& p) { return p; }
template <typename P>
__device__ __forceinline__ const Workspace& seen_by(const Tiled<P>&, const Workspace& w) { return w; }

// A warp copies the next job, which must outlast the stage. Returns its steps.
template <typename B>
__device__ __forceinline__ int take_job(typename B::Shared& shared, const typename B::Place& place, Job& mine) {
  shared.full[place.stage].wait(place.parity);
  __syncwarp();  // the job before has been read
  int steps = 0;
  if (in_place(threadIdx.x) % 32 == 0) steps = (mine = shared.jobs[place.stage]).part.steps;
  __syncwarp();  // this one is there
  return __shfl_sync(~0u, steps, 0);
}

}  // namespace gemmsmith
