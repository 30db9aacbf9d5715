// The whole call of a grouped product: make the table, pack A if it is packed, multiply, repair.
#pragma once
#include "group_table.cuh"
#include "packer.cuh"
#include "repair.cuh"

namespace gemmsmith {

// The kernels write a dense C. Where the call wants another, they write it in the workspace, and it is copied.
inline bool is_staged(const GroupedCall& call) { return call.c_across != 1 || call.c_down != call.n; }

// 32 x 32 outputs a block.
template <typename P>
__global__ void __launch_bounds__(256) copy_result(const P p, float* to, int64_t down, int64_t across) {
  __shared__ float square[32][33];
  const unsigned wide = ceil_div(p.n(), 32), lane = threadIdx.x % 32;
  const int rows = p.batch() * p.m(), top = blockIdx.x / wide * 32, left = blockIdx.x % wide * 32;
  await_previous();
  for (int i = threadIdx.x / 32; i < 32; i += 8)
    if (top + i < rows && left + lane < p.n()) square[i][lane] = __ldcg(p.c + (top + i) * p.ldc() + left + lane);
  __syncthreads();  // the square is loaded
  for (int i = threadIdx.x / 32; i < 32; i += 8) {
    const int y = across == 1 ? i : lane, x = across == 1 ? lane : i;
    if (top + y < rows && left + x < p.n()) to[(top + y) * down + (left + x) * across] = square[y][x];
  }
}

// Adds the table and any staged C to the product's workspace, and returns the size of all.
template <typename P>
int64_t lay_out_groups(const GroupedCall& call, P& p, Workspace& w) {
  int64_t bytes = lay_out(p, call.workspace, w);
  const auto take = [&](auto*& part, int64_t count) {
    part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(uintptr_t(call.workspace) + bytes);
    bytes += whole_pages(count * sizeof(*part));
  };
  take(p.table.band_count, 1), take(p.table.starts, call.groups + 1), take(p.table.bands, p.most_bands());
  if (is_staged(call)) take(p.c, int64_t(p.batch()) * p.m() * p.n());
  return bytes;
}

template <typename P>
int64_t grouped_workspace_bytes(const GroupedCall& call) {
  P p(call);
  Workspace w;
  return lay_out_groups(call, p, w);
}

template <typename P, typename Multiply>
const char* queue_groups(const GroupedCall& call, Multiply queue_multiply) {
  P p(call);
  Workspace w = {};
  lay_out_groups(call, p, w);
  P shortest = p;
  if (P::kAlongK) shortest.given.k = 1;
  w.a.doubt_each = doubt_each<SideA<P>>(shortest), w.b.doubt_each = doubt_each<SideB<P>>(shortest);

  Queue queue(call.stream, int(call.device));
  const Kept<SideA<P>> not_kept = {};
  Packer<SideA<P>> packer{queue, p, w, SideA<P>::kPacked, not_kept};
  packer.w.marks.bytes = 0;
  packer.clear_peaks();
  queue_table(queue, p, call.offsets, w.marks);
  packer.pack();
  queue_multiply(queue, p, w);
  queue_repair(queue, p, w);
  if (is_staged(call)) {
    const int blocks = ceil_div(p.batch() * p.m(), 32) * ceil_div(p.n(), 32);
    queue.launch<copy_result<P>>({blocks, 256}, p, call.c, call.c_down, call.c_across);
  }
  return queue.failure;
}

}  // namespace gemmsmith
