// The first kernel of a pass. It resets the workspace, finds the keys that padding leaves, and may pack the tiles.
#pragma once
#include "queue.cuh"
#include "dropout.cuh"
#include "pack.cuh"
#include "work.cuh"

namespace gemmsmith {

template <typename Spec>
constexpr int kPrepareWarps = Spec::kBlockN / kWarpRows;

// A warp's work for one sequence.
template <typename Spec>
__device__ inline void survey(const Problem<Spec>& p, const Work<Spec>& work, int batch) {
  const int each = p.own_heads() * work.kVerdictsEach;
  for (int i = lane(); i < each; i += 32) work.verdicts[batch * each + i] = {};
  const int stages = p.streamed_heads() * work.tiles;
  for (int i = lane(); Spec::kMeanwhile && i < stages; i += 32) work.ready[batch * stages + i] = 0;
  if constexpr (Spec::kMask == kKeyMask) {
    Span seen = {p.keys, 0};
#pragma unroll 8
    for (int key = lane(); key < p.keys; key += 32)
      if (mask_entry(p, batch, 0, 0, key) != -INFINITY) seen = {min(seen.begin, key), key + 1};
    seen = {__reduce_min_sync(~0u, seen.begin), __reduce_max_sync(~0u, seen.end)};
    if (lane() == 0) work.visible[batch] = seen;
  }
  if (batch == 0 && lane() == 0) {
    work.taken[0] = work.taken[1] = 0;
    if (Spec::kDropout) p.random.report();
  }
}

template <typename Spec>
__global__ void __launch_bounds__(32 * kPrepareWarps<Spec>)
attention_prepare(const __grid_constant__ Problem<Spec> p, const __grid_constant__ Work<Spec> work) {
  let_next_start();
  // The last stage goes first, so that those which are needed soonest are still in L2.
  const int tensor = gridDim.x - 1 - blockIdx.x, batch = blockIdx.x * kPrepareWarps<Spec> + threadIdx.x / 32;
  if (!Spec::kStageSplit && tensor < 2 * work.packed_first)
    pack<Team<kPrepareWarps<Spec>>>(p, work.stages[tensor / 2], work.place_of(p, tensor / 2), tensor % 2);
  else if (batch < p.batch) survey(p, work, batch);
}

template <typename Spec>
void queue_prepare(Queue& queue, const Problem<Spec>& p, const Work<Spec>& work) {
  const int blocks = tiles_of(p.batch, kPrepareWarps<Spec>) + 2 * work.packed_first;
  queue.launch<attention_prepare<Spec>>({blocks, 32 * kPrepareWarps<Spec>}, p, work);
}

}  // namespace gemmsmith
