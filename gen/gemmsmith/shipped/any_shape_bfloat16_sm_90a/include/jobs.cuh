// Deals the parts of a product to clusters as they become free, so that a multiprocessor which another kernel holds
// delays nobody. A part's sums do not depend on who takes it.
//
// The loading thread takes a part, and leaves it as a job beside its first stage, where the other roles find it.
#pragma once
#include "wgmma_block.cuh"

namespace gemmsmith {

template <typename B>
class Dealer {
  using P = typename B::P;

 public:
  static constexpr int kStepsAhead = 4;  // so long before a job's loads end, the next is asked for

  // Waits until the stage is empty. A job with no steps is the last.
  __device__ __forceinline__ Job deal(const P& p, const Workspace& w, typename B::Shared& shared,
                                      const typename B::Place& place) {
    if (B::kCluster > 1 && is_dynamic(p, w)) share(shared);
    Job job = {};
    if (const int index = clusters() + ticket_; index < B::part_count(p, w))
      job.part = B::part_at(p, w, index), job.tile = B::my_tile(p, job.part.tile);
    shared.empty[place.stage].wait(place.parity ^ 1);
    return shared.jobs[place.stage] = job;
  }

  // Once in each job. It does not wait for the answer.
  __device__ __forceinline__ void ask(const P& p, const Workspace& w) {
    if (!is_dynamic(p, w)) ticket_ += clusters();
    else if (leads()) await_previous(), ticket_ = atomicInc(w.parts_taken, ~0u);
  }

 private:
  __device__ static int clusters() { return gridDim.x / B::kCluster; }
  __device__ static bool leads() { return blockIdx.x % B::kCluster == 0; }
  // No kernel before a 16-bit one clears a counter.
  __device__ static bool is_dynamic(const P& p, const Workspace& w) {
    return P::kScaled && B::part_count(p, w) > clusters();
  }

  // The other block has begun all but the last kStages jobs, so it has read what this slot held before.
  __device__ __forceinline__ void share(typename B::Shared& shared) {
    static_assert(B::kCluster <= 2);
    const unsigned slot = messages_ % B::kSlots, parity = messages_ / B::kSlots & 1;
    ++messages_;
    if (leads()) return shared.dealt[slot].send_to_block(1, &shared.tickets[slot], ticket_);
    shared.dealt[slot].arrive_expecting(sizeof(ticket_));
    shared.dealt[slot].wait(parity);
    ticket_ = shared.tickets[slot];
  }

  int ticket_ = int(blockIdx.x / B::kCluster) - clusters();  // counts the parts after each cluster's first
  unsigned messages_ = 0;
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
