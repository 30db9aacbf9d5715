// Stores a warp's 16 x kWidth sums as 16-bit values, to rows that may start at any element, such as a vocabulary's.
// Each row is shifted on its way, so that all but eight of its values leave in aligned pieces of 16 bytes.
#pragma once
#include "output.cuh"
#include "ptx.cuh"

namespace gemmsmith {

// Eight 16-bit values from number `first` on, among the sixteen at `from`.
__device__ inline uint4 shifted_eight(const uint4* from, unsigned first) {
  const uint4 low = from[0], high = from[1];
  uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = first & 4 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = first & 2 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], first % 2 * 16); };
  return {word(0), word(1), word(2), word(3)};
}

// `tile` has the warp's own first row, and no column past the edge of C. The sums are whole, and there are no extras.
template <typename P, int kWidth, typename Staging>
__device__ __forceinline__ void store_ragged(const P& p, const Tile& tile, const float (&sums)[kWidth / 2],
                                             Staging& staging) {
  using Format = typename P::Format;
  using Element = typename P::Element;
  using Rows = Element[8][kWidth + 8];  // padded against bank conflicts
  static_assert(sizeof(Rows) <= sizeof(Staging));
  constexpr unsigned kRowLanes = kWidth / 8;
  const unsigned lane = in_place(threadIdx.x) % 32, member = lane % kRowLanes;
  Rows& rows = reinterpret_cast<Rows&>(staging);

  uint32_t pairs[kWidth / 4];
  const auto narrow = [&](auto bias_at) {
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i)
      pairs[i] = Format::narrow_pair(sums[2 * i] + bias_at(i / 2 * 8), sums[2 * i + 1] + bias_at(i / 2 * 8 + 1));
  };
  const Element* bias = p.bias + tile.column + lane % 4 * 2;
  if (P::kBias && p.bias) narrow([&](int column) { return Format::widen(Format::load(bias + column)); });
  else narrow([](int) { return -0.f; });

#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i)
      reinterpret_cast<uint32_t*>(rows[lane / 4])[4 * i + lane % 4] = pairs[2 * i + half];
    __syncwarp();  // eight rows are staged
#pragma unroll 4
    for (int first = 0; first < 8; first += 32 / kRowLanes) {
      const int i = first + lane / kRowLanes, row = tile.row + 8 * half + i;
      Element* to = p.c + tile.batch * p.c_step() + row * p.ldc() + tile.column;
      const unsigned head = -uintptr_t(to) % 16 / 2, loose = member < head ? member : kWidth - 8 + member % 8;
      const uint4 eight = shifted_eight(reinterpret_cast<const uint4*>(rows[i]) + member, head);
      const Element one = rows[i][loose];
      if (row < p.m() && member < kRowLanes - 1) reinterpret_cast<uint4*>(to + head)[member] = eight;
      if (row < p.m() && member < 8) to[loose] = one;
    }
    __syncwarp();  // and read
  }
}

}  // namespace gemmsmith
