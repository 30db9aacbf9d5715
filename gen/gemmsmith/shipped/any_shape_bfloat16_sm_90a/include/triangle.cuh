// Writes the half of C that was not multiplied: as the mirror image of the other, or as zeros.
#pragma once
#include "product.h"
#include "queue.cuh"

namespace gemmsmith {

// Copies the lower triangle over the upper one, 32 x 32 outputs a block.
template <typename P>
__global__ void __launch_bounds__(256) mirror(const P p, typename P::Element* c) {
  __shared__ typename P::Element square[32][32 + 4 / sizeof(*c)];
  const unsigned side = ceil_div(p.n(), 32), lane = threadIdx.x % 32;
  const int top = blockIdx.x / side % side * 32, left = blockIdx.x % side * 32;
  c += blockIdx.x / side / side * p.c_step();
  await_previous();
  if (left > top) return;
  for (int i = threadIdx.x / 32; i < 32; i += 8)
    if (top + i < p.n() && left + lane < top + i) square[i][lane] = __ldcg(c + (top + i) * p.ldc() + left + lane);
  __syncthreads();  // the square is loaded
  for (int i = threadIdx.x / 32; i < 32; i += 8)
    if (top + lane < p.n() && left + i < top + lane) c[(left + i) * p.ldc() + top + lane] = square[lane][i];
}

template <typename P>
void queue_mirror(Queue& queue, const P& p, typename P::Element* c) {
  const int side = ceil_div(p.n(), 32);
  queue.launch<mirror<P>>({p.batch() * side * side, 256}, p, c);
}

// 32 x 256 outputs a block.
template <typename P>
__global__ void __launch_bounds__(256) clear_other_half(const P p) {
  const unsigned down = ceil_div(p.m(), 32), across = ceil_div(p.n(), 256);
  const int top = blockIdx.x / across % down * 32, column = blockIdx.x % across * 256 + threadIdx.x;
  auto* c = p.c + blockIdx.x / across / down * p.c_step() + column;
  await_previous();
  if (column >= p.n()) return;
  const bool upper = P::kStructure == Structure::kUpper;
  const int end = min(min(top + 32, p.m()), upper ? p.m() : column);
  for (int row = upper ? max(top, column + 1) : top; row < end; ++row) c[row * p.ldc()] = 0;
}

// With kAlsoWhole, a symmetric C is mirrored even if both halves were multiplied.
template <bool kAlsoWhole = false, typename P>
void queue_other_half(Queue& queue, const P& p) {
  if constexpr (P::kStructure == Structure::kUpper || P::kStructure == Structure::kLower) {
    const int blocks = p.batch() * ceil_div(p.m(), 32) * ceil_div(p.n(), 256);
    if (p.skips()) return queue.launch<clear_other_half<P>>({blocks, 256}, p);
  }
  if constexpr (kAlsoWhole || P::kStructure == Structure::kSymmetric) {
    if (!p.symmetric || (p.activate && (P::kInputs || P::kPaired))) return;
    queue_mirror(queue, p, p.c);
    if (P::kActivation && p.sums) queue_mirror(queue, p, p.sums);
  }
}

}  // namespace gemmsmith
