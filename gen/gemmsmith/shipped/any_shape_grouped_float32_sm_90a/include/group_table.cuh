// The kernel that comes first in a grouped product. It puts the offsets in order, lists the bands, clears the marks,
// and writes the zeros of the rows that no group has.
#pragma once
#include "groups.cuh"
#include "pack.cuh"

namespace gemmsmith {

constexpr int kTableThreads = 256;

// Over this lane and those before it.
template <typename Combine>
__device__ inline int scan(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(earlier, value);
  }
  return value;
}

// One warp's work. Each lane takes a group.
template <typename P>
__device__ void list_groups(const P& p, const int32_t* offsets) {
  const int lane = threadIdx.x;
  int done = 0, bands_done = 0;
  for (int group = lane; group - lane < p.groups; group += 32) {
    const int given = group < p.groups ? min(offsets[group], p.extent()) : 0;
    const int end = scan(max(given, done), [](int x, int y) { return max(x, y); });
    const int before = __shfl_up_sync(~0u, end, 1), first = lane ? before : done;
    if (group < p.groups) p.table.starts[group + 1] = end;
    done = __shfl_sync(~0u, end, 31);
    if constexpr (!P::kAlongK) {
      const int bands = ceil_div(end - first, P::kTileM);
      const int bands_end = bands_done + scan(bands, [](int x, int y) { return x + y; });
      for (int i = 0; i < bands; ++i) p.table.bands[bands_end - bands + i] = {group, first + i * P::kTileM};
      bands_done = __shfl_sync(~0u, bands_end, 31);
    }
  }
  if (lane == 0) p.table.starts[0] = 0, *p.table.band_count = bands_done;
}

template <typename P>
__global__ void __launch_bounds__(kTableThreads) make_table(const P p, const int32_t* offsets, const Marks marks) {
  let_next_start();
  int end = 0;  // of the last group. Each warp finds it by itself
  if constexpr (!P::kAlongK) {
#pragma unroll 4
    for (int group = threadIdx.x % 32; group < p.groups; group += 32) end = max(end, offsets[group]);
    end = min(__reduce_max_sync(~0u, end), p.m());
  }
  if (blockIdx.x == 0 && threadIdx.x < 32) list_groups(p, offsets);
  clear_share(marks);
  if constexpr (!P::kAlongK) {
    const int64_t first = end * p.ldc() + blockIdx.x * kTableThreads + threadIdx.x;
    for (int64_t i = first; i < p.m() * p.ldc(); i += gridDim.x * kTableThreads) p.c[i] = 0.f;
  }
}

template <typename P>
void queue_table(Queue& queue, const P& p, const int32_t* offsets, const Marks& marks) {
  const int blocks = int(std::min<int64_t>(512, marks.bytes / 8192 + 1));
  queue.launch<make_table<P>>({blocks, kTableThreads}, p, offsets, marks);
}

}  // namespace gemmsmith
