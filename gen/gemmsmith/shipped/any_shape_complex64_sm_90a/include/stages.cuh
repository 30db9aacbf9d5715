// Loads k-blocks of A and B into stages, and describes those to wgmma. A stage holds 128-byte rows under the 128-byte
// swizzle: one a line if the operand is k-major, else one a term, in square panels. A 16-bit operand beside a split one
// has 64-byte rows, under the 64-byte swizzle.
#pragma once
#include "hopper.cuh"
#include "tensor_map.cuh"
#include "workspace.cuh"

namespace gemmsmith {

constexpr int kPanelBytes = 64 * 128;

// One lane of a warp. The compiler then knows that it is alone, and feeds TMA from the warp's uniform registers.
__device__ inline bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// The shuffle keeps the address in a register. Working it out again would delay every k-block.
template <typename Shared>
__device__ __forceinline__ Shared& held_shared_memory() {
  extern __shared__ Shared memory[];
  return *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
}

// Whether the tensor cores find a term's lines side by side in a stage, and not a line's terms.
template <typename Side>
constexpr bool kAcrossLines = !Feed<Side>::kKMajor && !Side::P::kScaled;

// Describes to wgmma the 16 halves along k that are number `step` of a stage's four.
template <typename Side>
__device__ inline uint64_t descriptor(const uint8_t* stage, int step) {
  constexpr bool kKMajor = !kAcrossLines<Side>;
  constexpr uint64_t kSwizzle = uint64_t(128 / Side::kBlockBytes) << 62;
  constexpr uint64_t kNextEightRows = uint64_t(8 * Side::kBlockBytes / 16) << 32;
  constexpr uint64_t kNextPanel = uint64_t(kKMajor ? 1 : kPanelBytes / 16) << 16;
  constexpr int kStepBytes = kKMajor ? 32 : 16 * 128;
  return ((shared_address(stage) & 0x3ffff) / 16 | kNextPanel | kNextEightRows | kSwizzle) + step * (kStepBytes / 16);
}

// Calls take(offset in the stage, x, y, z) for each box in this block's share of k-block `block` of kLines lines, which
// kSharers blocks need.
template <typename Side, int kLines, int kSharers, typename Take>
__device__ inline void each_box(const typename Side::P& p, const Tile& tile, int line, int block, Take take) {
  constexpr int kSide = Feed<Side>::kBlockValues;
  const int rank = blockIdx.x % kSharers, matrix = Side::matrix(p, tile);
  const int value = Feed<Side>::first_value(p, tile) + block * kSide;
  if constexpr (Feed<Side>::kKMajor) {
    const int first = rank * (kLines / kSharers);
    const bool halves = Side::gap(p);
    take(first * Side::kBlockBytes, value, halves ? 0 : line + first, halves ? (line + first) / 2 : matrix);
  } else {
    const int first = rank * (kSide / kSharers);
#pragma unroll
    for (int panel = 0; panel < kLines; panel += kSide)
      take((panel + first) * 128, line + panel, value + first, matrix);
  }
}

// Brings the share to L2.
template <typename Side, int kLines, int kSharers>
__device__ inline void prefetch_share(const typename Side::P& p, const CUtensorMap& map, const Tile& tile, int line,
                                      int block) {
  each_box<Side, kLines, kSharers>(p, tile, line, block, [&](int, int x, int y, int z) { tma_prefetch(map, x, y, z); });
}

// Brings it to the stage of every block that needs it. `once` says that nobody will load it again.
template <typename Side, int kLines, int kSharers>
__device__ inline void load_share(const typename Side::P& p, const CUtensorMap& map, const Tile& tile, int line,
                                  int block, uint8_t* to, Barrier& full, bool once) {
  each_box<Side, kLines, kSharers>(p, tile, line, block, [&](int offset, int x, int y, int z) {
    tma_load<kSharers>(to + offset, map, full, x, y, z, once);
  });
}

// The same for float32 rows that TMA cannot take, since they do not start on 16-byte boundaries. A whole warpgroup
// copies them a value at a time.
template <typename Side, int kLines>
__device__ inline void copy_unaligned(const typename Side::P& p, const Tile& tile, int first_line, int block,
                                      uint8_t* to) {
  constexpr bool kKMajor = Side::Source::kKMajor;
  const auto source = Side::source(p, tile.batch);
  const int lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 8;
  const int k = Feed<Side>::first_value(p, tile) + block * 32 + (kKMajor ? lane : first_row);
  uint32_t address = shared_address(to) + first_row * 128 + lane * 4;
#pragma unroll 1
  for (int panel = 0; panel < kLines; panel += 32, address += 32 * 128) {
    const int line = first_line + panel + (kKMajor ? first_row : lane);
    const int rows = line >= source.lines || k >= p.k() ? 0 : kKMajor ? source.lines - line : p.k() - k;
    const float* from = source.at(line, k);
#pragma unroll
    for (int i = 0; i < 8; from += source.offset(i + 1, 0) - source.offset(i, 0), ++i)
      copy_word_async((address ^ i * 16) + i * 128, from, i < rows ? 4 : 0);
  }
}

template <typename Side>
CUtensorMap operand_map(Queue& queue, const Feed<Side>& feed, int lines, int sharers) {
  if (feed.gap)  // each pair of lines is a matrix of two rows, so a box brings the two weights' lines in turn
    return tensor_map(queue, feed.data, {feed.length, 2, feed.lines / 2, feed.gap, feed.pitch}, 2, Side::kBlockBytes,
                      lines / sharers / 2);
  if (feed.kKMajor)
    return tensor_map(queue, feed.data, {feed.length, feed.lines, feed.matrices, feed.pitch, feed.step},
                      lines / sharers, Side::kBlockBytes);
  return tensor_map(queue, feed.data, {feed.lines, feed.length, feed.matrices, feed.pitch, feed.step},
                    feed.kBlockValues / sharers);
}

}  // namespace gemmsmith
