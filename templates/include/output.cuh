// From sums to C: through the partial sums of split-K if there are any, then through the epilogue.
// Outputs travel in fours: columns `column + i * kStep` of one row. Bit i of a mask says that number i is meant.
#pragma once
#include "queue.cuh"
#include "tiles.cuh"

namespace gemmsmith {

template <int kStep, typename P>
__device__ inline unsigned inside_mask(const P& p, int row, int column) {
  if (row >= p.m()) return 0;
  if (kStep == 1 && p.ldc() % 4 == 0) return column < p.n() ? 15 : 0;
  unsigned mask = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) mask |= unsigned(column + i * kStep < p.n()) << i;
  return mask;
}

template <int kStep, typename P>
__device__ inline void write_four(const P& p, typename P::Element* to, const float (&x)[4], unsigned mask) {
  if (kStep == 1 && p.ldc() % 4 == 0 && mask == 15) {
    *reinterpret_cast<typename P::Format::Quad*>(to) = P::Format::narrow(x);
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (mask >> i & 1) to[i * kStep] = P::Format::narrow(x[i]);
}

// Every whole sum reaches C through here.
template <int kStep, typename P>
__device__ inline void finish(const P& p, int batch, int row, int column, float (&x)[4], unsigned mask) {
  const int64_t at = batch * p.c_step() + row * p.ldc() + column;
  if (P::kBias && p.bias) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (mask >> i & 1) x[i] += P::Format::widen(P::Format::load(p.bias + column + i * kStep));
  }
  if constexpr (P::kActivation) {
    if (p.sums) write_four<kStep>(p, p.sums + at, x, mask);
    if (p.activate) {
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] = P::activation(x[i]);
    }
  }
  write_four<kStep>(p, p.c + at, x, mask);
}

// The slices' sums are kept as [batch][slice][m][n rounded up to 4].
template <typename P>
HOST_DEVICE inline int64_t partial_index(const P& p, int batch, int slice, int row, int column) {
  return ((int64_t(batch) * p.slices() + slice) * p.m() + row) * (ceil_div(p.n(), 4) * 4) + column;
}

template <typename P>
int64_t partial_bytes(const P& p) { return p.slices() == 1 ? 0 : partial_index(p, p.batch(), 0, 0, 0) * 4; }

// Takes one slice's sums.
template <int kStep, typename P>
__device__ inline void deliver(const P& p, float* partials, const Tile& tile, int row, int column, float (&x)[4],
                               unsigned mask) {
  if (p.slices() == 1) return finish<kStep>(p, tile.batch, row, column, x, mask);
  float* to = partials + partial_index(p, tile.batch, tile.slice, row, column);
  if (kStep == 1 && mask == 15) {
    *reinterpret_cast<float4*>(to) = {x[0], x[1], x[2], x[3]};
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (mask >> i & 1) to[i * kStep] = x[i];
}

constexpr int kReduceThreads = 128;

template <typename P>
__global__ void __launch_bounds__(kReduceThreads) add_slices(const P p, float* partials) {
  let_next_start();
  await_previous();
  const int64_t index = int64_t(blockIdx.x) * kReduceThreads + threadIdx.x, line = index / ceil_div(p.n(), 4);
  const int batch = int(line / p.m()), row = int(line % p.m()), column = int(index % ceil_div(p.n(), 4)) * 4;
  if (batch >= p.batch()) return;
  constexpr int kAtOnce = P::kSplitK == kAny || P::kSplitK > 16 ? 16 : P::kSplitK;
  float x[4] = {};
#pragma unroll 1
  for (int first = 0; first < p.slices(); first += kAtOnce) {
    float4 parts[kAtOnce] = {};  // all asked for before the first is added
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (first + i < p.slices())
        parts[i] = __ldcg(reinterpret_cast<float4*>(partials + partial_index(p, batch, first + i, row, column)));
    float group[4] = {};  // two short chains drift less than one long one
#pragma unroll
    for (const float4& part : parts) group[0] += part.x, group[1] += part.y, group[2] += part.z, group[3] += part.w;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] += group[i];
  }
  finish<1>(p, batch, row, column, x, inside_mask<1>(p, row, column));
}

template <typename P>
void queue_reduction(Queue& queue, const P& p, float* partials) {
  if constexpr (P::kSplitK != 1) {
    const int64_t fours = int64_t(p.batch()) * p.m() * ceil_div(p.n(), 4);
    const int blocks = int((fours + kReduceThreads - 1) / kReduceThreads);
    if (p.slices() > 1) queue.launch<add_slices<P>>({blocks, kReduceThreads}, p, partials);
  }
}

}  // namespace gemmsmith
