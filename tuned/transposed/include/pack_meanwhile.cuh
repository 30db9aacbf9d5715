// Packs the later lines of a k-major operand while the first tiles are multiplied, on warps that would otherwise idle.
// A warp takes whichever lines are next, so a tile never waits for a block that is not running.
#pragma once
#include "hopper.cuh"
#include "pack.cuh"

namespace gemmsmith {

template <typename Side>
struct PackerMeanwhile {
  using P = typename Side::P;
  using Format = typename Side::Source::Format;
  static constexpr int kLinesATurn = 2, kHold = 8;
  static_assert(P::kLinesBeforehand % kProgressLines == 0 && P::kSplitK == 1);
  const P& p;
  const Workspace& w;

  // A warp's whole work.
  __device__ __forceinline__ void pack() const {
    if (!w.progress) return;
    const int lines = int(Side::lines(p));
    for (int first = take(), next; first < lines; first = next) {
      next = take();
      const int count = min(kLinesATurn, lines - first);
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        if (const int ahead = i + 1 < count ? first + i + 1 : next; ahead < lines) prefetch_line(ahead);
        pack_line(first + i);
      }
      __threadfence(), __syncwarp();  // the lines are out
      if (lane() == 0) atomicAdd(w.progress + 1 + first / kProgressLines, count);
    }
  }

  // Until TMA may load the `count` lines from `line` on of the tile's matrix.
  __device__ void await(const Tile& tile, int line, int count) const {
    if (!w.progress) return;
    const int each = Side::source(p, 0).lines, origin = Side::slice(p, tile) * each;
    const int end = origin + min(line + count, each), lines = int(Side::lines(p));
    for (int part = max(origin + line, P::kLinesBeforehand) / kProgressLines; part * kProgressLines < end; ++part)
      while (load_acquiring(w.progress + 1 + part) < min(kProgressLines, lines - part * kProgressLines)) {}
    show_memory_to_tma();
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int take() const {
    return P::kLinesBeforehand + __shfl_sync(~0u, lane() ? 0 : atomicAdd(w.progress, kLinesATurn), 0);
  }

  __device__ void prefetch_line(unsigned index) const {
    const unsigned each = Side::source(p, 0).lines;
    constexpr int kTerms = 128 / sizeof(typename Format::Element);
    for (int k = lane() * kTerms; k < p.k(); k += 32 * kTerms)
      prefetch_to_l2(Side::source(p, index / each).at(index % each, k));
  }

  // It is read twice, the second time from L2.
  __device__ __forceinline__ void pack_line(unsigned index) const {
    const unsigned each = Side::source(p, 0).lines;
    const auto source = Side::source(p, index / each);
    const int quads = p.steps() * (P::kStepK / 4);
    typename Format::Quad held[kHold];
    const auto fetch = [&](auto load, int first) {
#pragma unroll
      for (int i = 0; i < kHold; ++i)
        held[i] = load(source.at(index % each, 4 * (first + 32 * i)), p.k() - 4 * (first + 32 * i));
    };
    uint32_t peak = 0;
#pragma unroll 1
    for (int first = 0; first < quads; first += 32 * kHold) {
      source.with_loader([&](auto load) { fetch(load, first + lane()); });
      peak = max(peak, peak_of<Format>(held));
    }
    peak = __reduce_max_sync(~0u, peak);
    const float scale = power_of_two(half_shift(peak));
    uint2* to = reinterpret_cast<uint2*>(Side::packed(w).blocks) + int64_t(index) * p.steps() * (Side::kBlockBytes / 8);
    int lossy = 0;
    Evidence evidence;
#pragma unroll 1
    for (int first = lane(); first < quads; first += 32 * kHold) {
      source.template with_loader<true>([&](auto load) { fetch(load, first); });
      if (needs_a_look<P>(peak)) look_at<Format>(held, evidence);
#pragma unroll
      for (int i = 0; i < kHold; ++i)
        if (first + 32 * i < quads) lossy += put_quad<Side>(to, first + 32 * i, held[i], scale);
    }
    lossy = __reduce_add_sync(~0u, lossy), evidence.counts = __reduce_add_sync(~0u, evidence.counts);
    if (lane() == 0) Side::packed(w).lines[index] = {peak, lossy * Line::kOneLossy | evidence.notes()};
  }
};

}  // namespace gemmsmith
