// Hopper's PTX: barriers, TMA, register budgets and wgmma's fences.
#pragma once
#include <cuda.h>

#include "ptx.cuh"

namespace gemmsmith {

struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __device__ void wait(int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
  __device__ bool test(int parity) {
    int done;
    asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
                 " selp.b32 %0, 1, 0, done; }"
                 : "=r"(done) : "r"(shared_address(this)), "r"(parity) : "memory");
    return done;
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Writes a word in another block of the cluster, whose own copy of this barrier expects its bytes.
  __device__ void send_to_block(int rank, int* to, int word) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(address_in_block(to, rank)), "r"(word), "r"(address_in_block(this, rank)) : "memory");
  }
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
};

// Copies a box to the same place in the first kBlocks blocks of the cluster, or with 1 to this block. `once` says that
// nobody reads the box again, so that it is the first to leave L2. Other loads name no cache policy at all, since even
// the normal one slows them.
template <int kBlocks>
__device__ inline void tma_load(void* to, const CUtensorMap& map, Barrier& done, int x, int y, int z,
                                bool once = false) {
#define TMA_LOAD(qualifiers, operands, policy)                                                                  \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" qualifiers         \
               " [%0], [%1, {%3, %4, %5}], [%2]" operands ";"                                                   \
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z),        \
               "h"(uint16_t((1 << kBlocks) - 1)), "l"(policy) : "memory")
  if (once) {
    uint64_t evict_first;  // made at each load, since keeping it takes two of the loading thread's few registers
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
    if constexpr (kBlocks == 1) TMA_LOAD(".L2::cache_hint", ", %7", evict_first);
    else TMA_LOAD(".multicast::cluster.L2::cache_hint", ", %6, %7", evict_first);
  } else {
    if constexpr (kBlocks == 1) TMA_LOAD("", "", 0l);
    else TMA_LOAD(".multicast::cluster", ", %6", 0l);
  }
#undef TMA_LOAD
}
__device__ inline void tma_prefetch(const CUtensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               ::"l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}
__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Four 8 x 8 matrices of 16-bit values in the tensor cores' layout. Each lane names where one row goes.
__device__ inline void store_matrices(void* to, const uint32_t* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(to)), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
}
__device__ inline void show_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void show_memory_to_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
__device__ inline void tma_store(const CUtensorMap& map, const void* from, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
               "cp.async.bulk.commit_group;" ::"l"(&map), "r"(shared_address(from)), "r"(x), "r"(y), "r"(z) : "memory");
}
// Until this thread's stores have read their shared memory.
__device__ inline void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The four warps of a warpgroup. Barrier 0 is the whole block's.
__device__ inline void sync_group(int warp) { asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory"); }

template <int kCount>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from moving its own use of the sums across this point.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int kCount>
__device__ __forceinline__ void clear(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = 0.f;
}
// For sums that their first wgmma overwrites. CUDA 12 serialises a loop of wgmma whose sums begin unset.
template <int kCount>
__device__ __forceinline__ void begin_unset(float (&sums)[kCount]) {
  if (__CUDACC_VER_MAJOR__ < 13) clear(sums);
}
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The leading 16 bits of two floats, rounded and kept finite: x in the low half of the word and y in the high half.
__device__ inline uint32_t leading_bits(float x, float y) {
  uint32_t pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x), "f"(y));
  return pair;
}

}  // namespace gemmsmith
