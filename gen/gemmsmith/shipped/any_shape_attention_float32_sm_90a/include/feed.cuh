// The ring of stages in shared memory: the warpgroup that fills it, and how the others read it.
#pragma once
#include "pack.cuh"
#include "ring.cuh"
#include "work.cuh"

namespace gemmsmith {

// With kStageSplit, the next tile to split.
struct Order {
  Job job;
  TilePlace place;
};

template <typename Spec>
struct Ring {
  Stage<Spec> stages[Spec::kStages];
  Job jobs[Spec::kStages];  // beside a job's first stage
  // A stage is read only after `full`, and refilled only after every summing thread has arrived at `empty`.
  // One lane could arrive for its warp, but compute-sanitizer would not see that this orders the other lanes too.
  Barrier full[Spec::kStages], empty[Spec::kStages];
  // For stage_split.cuh. The order is read only after `ordered`, and replaced only after `order_read`.
  Barrier ordered, order_read;
  float2 pools[2][4];
  Order order;

  __device__ void init(int stage) {
    constexpr int kFillingThreads = Spec::kStageSplit ? 5 * 32 : 1;
    full[stage].init(kFillingThreads), empty[stage].init(128 * Spec::kGroups);
    if (stage == 0) ordered.init(1), order_read.init(kFillingThreads);
  }
};

template <typename Spec>
struct RingReader {
  Ring<Spec>& ring;
  RingPlace<Spec::kStages> at;

  __device__ Job job() const {
    ring.full[at.stage].wait(at.parity);
    return ring.jobs[at.stage];
  }
  // Waits for the next stage, and returns its number.
  __device__ int take() {
    const int taken = at.stage;
    ring.full[taken].wait(at.parity);
    at.advance();
    return taken;
  }
  __device__ void give_back(int taken) const { ring.empty[taken].arrive(); }
};

__device__ inline void bulk_copy(void* to, const void* from, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

// The summing warps read their own rows straight from memory, about when the ring has gone round once more.
template <typename Spec>
__device__ __forceinline__ void prefetch_own_rows(const Problem<Spec>& p, const Job& job) {
  const auto fetch = [&](const Strided& x, int size) {
    prefetch_rows(x, job.batch, job.head, job.row, min(job.row + Spec::kBlockM, p.own_rows()), size);
  };
  fetch(p.own_first(), p.first_size());
  if (Spec::kPass != kForward) fetch(p.own_second(), p.second_size());
  if (Spec::kPass == kQueryGrad) fetch(p.out, p.second_size());
}

// One warp takes the block's jobs, and copies their packed tiles, from the last to the first.
template <typename Spec>
__device__ __forceinline__ void feed(const Problem<Spec>& p, const Work<Spec>& work, Ring<Spec>& ring) {
  constexpr bool kOwnsKeys = Problem<Spec>::kOwnsKeys;
  RingPlace<Spec::kStages> at;
  for (int index = blockIdx.x;;) {
    const Job job = work.job(p, index);
    if (job.steps) prefetch_own_rows(p, job);
    if (lane() == 0) {
      ring.empty[at.stage].wait(at.parity ^ 1);
      ring.jobs[at.stage] = job;
      if (!job.steps) ring.full[at.stage].arrive();
      const int heads = kOwnsKeys ? p.group : 1, head = kOwnsKeys ? job.head * p.group : job.head / p.group;
#pragma unroll 1
      for (int tile = job.tiles.end - 1; tile >= job.tiles.begin; --tile)
#pragma unroll 1
        for (int i = 0; i < heads; ++i, at.advance()) {
          const int stage = work.first_stage(p, job.batch, head + i) + tile;
          if (Spec::kMeanwhile && stage >= work.packed_first) {
            while (load_acquiring(work.ready + stage) < 2) __nanosleep(100);
            show_memory_to_tma();
          }
          ring.empty[at.stage].wait(at.parity ^ 1);
          ring.full[at.stage].arrive_expecting(sizeof(Stage<Spec>));
          bulk_copy(&ring.stages[at.stage], work.stages + stage, sizeof(Stage<Spec>), ring.full[at.stage]);
        }
      index = gridDim.x + atomicAdd(work.taken, 1);
    }
    if (!job.steps) return;
    index = __shfl_sync(~0u, index, 0);
  }
}

}  // namespace gemmsmith
