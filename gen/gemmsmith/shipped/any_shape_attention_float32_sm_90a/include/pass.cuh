// One pass of attention from start to end: prepare, sum, repair.
//
// The summing kernel is persistent. Each of kGroups warpgroups has 64 own rows of a job, and a further one feeds them.
// With kStageSplit, a last one splits the tiles.
#pragma once
#include <type_traits>

#include "backward.cuh"
#include "forward.cuh"
#include "prepare.cuh"
#include "repair.cuh"
#include "stage_split.cuh"

namespace gemmsmith {

template <typename Spec>
using Summer = std::conditional_t<Spec::kPass == kForward, Forward<Spec>, Backward<Spec>>;

template <typename Spec>
constexpr int kSharedBytes = sizeof(Ring<Spec>) + Spec::kGroups * Summer<Spec>::kOwnBytes;

template <typename Spec>
constexpr int kThreads = 128 * (Spec::kGroups + 1 + Spec::kStageSplit);

template <typename Spec>
__global__ void __launch_bounds__(kThreads<Spec>, 1)
attention_sum(const __grid_constant__ Problem<Spec> p, const __grid_constant__ Work<Spec> work) {
  extern __shared__ __align__(128) uint8_t memory[];
  Ring<Spec>& ring = *reinterpret_cast<Ring<Spec>*>(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that the roles are warp-uniform
  if (threadIdx.x < Spec::kStages) ring.init(threadIdx.x);
  __syncthreads();
  let_next_start();
  await_previous();

  constexpr bool kShortOfRegisters = kThreads<Spec> > 256;
  if (warp / 4 == Spec::kGroups) {
    if constexpr (kShortOfRegisters) shrink_registers<Spec::kFeedingRegisters>();
    if constexpr (Spec::kStageSplit) {
      if (warp % 4 == 0) order_tiles(p, work, ring);
      else if (warp % 4 == 1) write_all_notes(p, ring);
    } else {
      if (warp % 4 == 0) feed(p, work, ring);
      else if constexpr (Spec::kMeanwhile > 0) pack_meanwhile(p, work);
    }
  } else if (Spec::kStageSplit && warp / 4 > Spec::kGroups) {
    if constexpr (Spec::kStageSplit) shrink_registers<Spec::kSplittingRegisters>(), split_tiles(p, ring, warp % 4);
  } else {
    if constexpr (kShortOfRegisters) grow_registers<Spec::kSummingRegisters>();
    Summer<Spec>(p, work, ring, memory + sizeof(ring) + warp / 4 * Summer<Spec>::kOwnBytes, warp).run();
  }
}

template <typename Spec>
void queue_pass(Queue& queue, const AttentionCall& call) {
  const int resident = queue.prepare<attention_sum<Spec>>(kThreads<Spec>, kSharedBytes<Spec>);
  if (queue.failure) return;
  const Problem<Spec> p(call);
  const Work<Spec> work(p, resident);
  queue.follows_kernel = false;  // a pass reuses the workspace of the one before, so it must not start early
  queue_prepare(queue, p, work);
  queue.launch<attention_sum<Spec>>({min(resident, work.jobs()), kThreads<Spec>, kSharedBytes<Spec>}, p, work);
  queue_repair(queue, p, work);
}

template <typename... Specs>
struct Passes {
  static int64_t workspace_bytes(const AttentionCall& call) {
    int64_t most = 0;
    ((most = max(most, Work<Specs>(Problem<Specs>(call), 1).bytes)), ...);
    return most;
  }
  static const char* launch(const AttentionCall& call) {
    Queue queue(call.stream, call.device);
    if (call.random.on_host) call.random.report();
    if (const int64_t bytes = call.bytes_to_clear())
      queue.check(cudaMemsetAsync(call.grad_mask.data, 0, bytes, queue.stream));
    (queue_pass<Specs>(queue, call), ...);
    return queue.failure;
  }
};

}  // namespace gemmsmith
