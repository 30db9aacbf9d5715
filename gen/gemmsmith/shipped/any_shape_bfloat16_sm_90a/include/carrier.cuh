// Moves operands into a block that multiplies them without splitting, and its sums out.
#pragma once
#include "tiles.cuh"

namespace gemmsmith {

// Carries kLines x kTerms of an operand from global memory, through registers, into shared memory.
template <typename Source, int kLines, int kTerms, int kThreads>
struct Carrier {
  static constexpr int kAcross = (Source::kKMajor ? kTerms : kLines) / 4;  // quads in one stored row of the tile
  static constexpr int kDown = Source::kKMajor ? kLines : kTerms;
  static constexpr int kQuads = ceil_div(kAcross * kDown, kThreads);

  const Source source;
  typename Source::Place from;
  const int lines_left;
  typename Source::Quad held[kQuads];

  __device__ static int across(int i) { return (threadIdx.x % kAcross + i * kThreads % kAcross) * 4; }
  __device__ static int down(int i) { return threadIdx.x / kAcross + i * kThreads / kAcross; }
  __device__ static bool has_work() { return kAcross * kDown >= kThreads || threadIdx.x < kAcross * kDown; }

  __device__ Carrier(Source source, int line, int k)
      : source(source), from(source.at(line, k) + source.offset(down(0), across(0))), lines_left(source.lines - line) {}

  __device__ void fetch(int terms_left) {
    const int across_left = Source::kKMajor ? terms_left : lines_left;
    const int down_left = Source::kKMajor ? lines_left : terms_left;
    source.with_loader([&](auto load) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const auto at = from + source.offset(i * kThreads / kAcross, i * kThreads % kAcross * 4);
        held[i] = load(at, has_work() && down(i) < down_left ? across_left - across(i) : 0);
      }
    });
    from = from + source.along(kTerms);
  }

  // tile[term] is where that term's lines lie side by side.
  template <typename Terms>
  __device__ void deposit(Terms& tile) const {
    if (!has_work()) return;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      float x[4];
      Source::Format::widen(held[i], x);
      if constexpr (Source::kKMajor) {
#pragma unroll
        for (int j = 0; j < 4; ++j) tile[across(i) + j][down(i)] = x[j];
      } else {
        reinterpret_cast<float4&>(tile[down(i)][across(i)]) = {x[0], x[1], x[2], x[3]};
      }
    }
  }
};

// For each four columns that this thread holds, taker_for(column) gives what is called with each (row, four sums).
template <typename Block, typename Sum, int kThreadM, int kThreadN, typename TakerFor>
__device__ __forceinline__ void each_four(const Sum (&sums)[kThreadM][kThreadN], TakerFor taker_for) {
#pragma unroll
  for (int j = 0; j < kThreadN; j += 4) {
    const auto take = taker_for(Block::column(j));
#pragma unroll
    for (int i = 0; i < kThreadM; ++i) {
      float x[4] = {float(sums[i][j]), float(sums[i][j + 1]), float(sums[i][j + 2]), float(sums[i][j + 3])};
      take(Block::row(i), x);
    }
  }
}

}  // namespace gemmsmith
