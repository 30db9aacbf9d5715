// Turns float32 rows into stages in the workspace. A team of warps packs one tensor of one stage at a time.
#pragma once
#include "masks.cuh"
#include "ptx.cuh"
#include "work.cuh"

namespace gemmsmith {

__device__ inline void count_releasing(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// A warp brings rows `begin` to `end` of one head to L2.
__device__ __forceinline__ void prefetch_rows(const Strided& x, int batch, int head, int begin, int end, int size) {
#pragma unroll 1
  for (int row = begin + lane(); row < end; row += 32) {
    const float* from = row_of(x, batch, head, row);
#pragma unroll 1
    for (int at = 0; at < size; at += 32) prefetch_to_l2(from + at);
  }
}

// The warps that pack one tensor together: a lone one, or a whole block. Magnitudes compare as their bits do.
template <int kCount>
struct Team {
  static constexpr int kWarps = kCount;
  static __device__ int warp() { return kWarps > 1 ? threadIdx.x / 32 : 0; }
  static __device__ bool leads() { return warp() == 0 && lane() == 0; }

  static __device__ float greatest(float x) { return pooled(x, [](float a, float b) { return fmaxf(a, b); }); }
  // The sum over the warps of the greatest in each.
  static __device__ float total(float x) { return pooled(x, [](float a, float b) { return a + b; }); }

 private:
  template <typename Combine>
  static __device__ float pooled(float x, Combine combine) {
    x = warp_greatest(x);
    if constexpr (kWarps > 1) {
      __shared__ float pool[kWarps];
      __syncthreads();  // everyone has read the last values
      pool[warp()] = x;
      __syncthreads();
      x = pool[0];
#pragma unroll
      for (int i = 1; i < kWarps; ++i) x = combine(x, pool[i]);
    }
    return x;
  }
};

// Sixteen neighbouring values of a row, which make 16 bytes in each of two blocks of each Plane.
struct Piece {
  float x[16];

  // Past the head size, its first values stand in.
  __device__ __forceinline__ void load(const float* from, int inside) {
#pragma unroll
    for (int i = 0; i < 16; i += 4)
      asm volatile("ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(x[i]), "=f"(x[i + 1]), "=f"(x[i + 2]), "=f"(x[i + 3])
                   : "l"(from + (i < inside ? i : 0)));
  }
  __device__ __forceinline__ float peak() const {
    float even = 0.f, odd = 0.f;
#pragma unroll
    for (int i = 0; i < 16; i += 2) even = fmaxf(even, fabsf(x[i])), odd = fmaxf(odd, fabsf(x[i + 1]));
    return fmaxf(even, odd);
  }
  __device__ __forceinline__ float least() const {
    float even = INFINITY, odd = INFINITY;
#pragma unroll
    for (int i = 0; i < 16; i += 2) even = fminf(even, fabsf(x[i])), odd = fminf(odd, fabsf(x[i + 1]));
    return fminf(even, odd);
  }
  // Writes the halves, with zeros past the first `inside` values. Returns the sum of the scaled values' squares.
  __device__ __forceinline__ float write(uint32_t* hi, uint32_t* lo, float up, int inside) const {
    float squares = 0.f;
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      uint32_t high[4], low[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float factor = 4 * i < inside ? up : 0.f;
        const float a = x[4 * i + 2 * block] * factor, b = x[4 * i + 2 * block + 1] * factor;
        split_pair(a, b, high[i], low[i]);
        squares = fmaf(a, a, fmaf(b, b, squares));
      }
      *reinterpret_cast<uint4*>(hi + 32 * block) = {high[0], high[1], high[2], high[3]};
      *reinterpret_cast<uint4*>(lo + 32 * block) = {low[0], low[1], low[2], low[3]};
    }
    return squares;
  }
};

// In each round, a warp's lanes take one Piece each. A lone warp loads some rounds ahead, and a block all at once.
//
// The scale is taken from the first Pieces, since FP16 has room for twice their peak. Only a tile whose later values
// pass that is packed twice.
template <typename Warps, bool kSecond, typename Spec>
__device__ __forceinline__ void pack_tensor(const Problem<Spec>& p, Stage<Spec>& stage, const TilePlace& place) {
  constexpr int kSize = kSecond ? Spec::kValueSize : Spec::kSize;
  constexpr int kLanes = kSize > 64 ? 8 : kSize > 32 ? 4 : 2, kRoundRows = 32 / kLanes;  // kLanes share a row
  constexpr int kRounds = Spec::kBlockN / Warps::kWarps / kRoundRows;
  constexpr int kAhead = Warps::kWarps > 1 ? kRounds : 2 + Spec::kDeepLoads;
  constexpr bool kWeighed = kSecond && Spec::kPass == kForward;  // V, whose harm is bounded entry by entry
  const Strided& source = kSecond ? p.streamed_second() : p.streamed_first();
  const int size = kSecond ? p.second_size() : p.first_size(), rows = min(Spec::kBlockN, p.streamed_rows() - place.row);
  const float* first_row = row_of(source, place.batch, place.head, place.row);
  const int column = lane() / kRoundRows * 16, start = min(column, kSize - 16);  // spare lanes repeat the last Piece
  // The row of the Plane that this lane fills in a round, and the row of the tile that belongs there.
  const auto line = [](int round) { return (Warps::warp() * kRounds + round) * kRoundRows + lane() % kRoundRows; };
  const auto row = [&](int round) {
    const unsigned at = line(round);
    return (at & ~14) | (at & 6) << 1 | (at & 8) >> 2;
  };
  const auto load = [&](Piece& piece, int round) {
    piece.load(first_row + uint64_t(min(row(round), rows - 1u)) * uint32_t(source.row_step) + start,
               Spec::kWholeSizes ? 16 : size - start);
  };
  auto& tile = [&]() -> auto& { if constexpr (kSecond) return stage.second; else return stage.first; }();

  float peak = 0.f;
#pragma unroll 1
  for (bool again = false;; again = true) {
    Piece ahead[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load(ahead[i], in_place(i));
#pragma unroll
    for (const Piece& piece : ahead) peak = fmaxf(peak, piece.peak());
    const Scale scale(peak = Warps::greatest(peak));
    // If kWeighed, the sum of the peaks of this lane's Pieces. Otherwise their greatest sum of squares.
    float measure = 0.f;
#pragma unroll 1
    for (int first = 0; first < kRounds; first += kAhead)
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int round = first + i, at = line(round);
        if (kRounds % kAhead && round == kRounds) break;
        float squares = 0.f, least = ahead[i].least();
        const float piece_peak = ahead[i].peak();
        if (16 * kLanes == kSize || column < kSize)
          squares = ahead[i].write(tile.hi.blocks[at / 8][column / 8] + at % 8 * 4,
                                   tile.lo.blocks[at / 8][column / 8] + at % 8 * 4, scale.up,
                                   Spec::kWholeSizes ? 16 : size - column);
        if (kAhead < kRounds) load(ahead[i], round + kAhead), peak = fmaxf(peak, piece_peak);
        measure = kWeighed ? measure + piece_peak : fmaxf(measure, squares);
        if constexpr (kWeighed) {
          for (int distance = kRoundRows; distance < 32; distance *= 2)
            least = fminf(least, __shfl_xor_sync(~0u, least, distance));
          if (column == 0) stage.set_least(row(round), least * scale.up);
        }
      }
    if (kAhead < kRounds) peak = Warps::greatest(peak);
    if (kAhead < kRounds && !again && peak * scale.up > 65504.f) continue;
    // Summed down the columns, or along the rows.
    for (int distance = kWeighed ? 1 : kRoundRows; distance < (kWeighed ? kRoundRows : 32); distance *= 2)
      measure += __shfl_xor_sync(~0u, measure, distance);
    measure = kWeighed ? Warps::total(measure) : Warps::greatest(measure);
    const float norm = kWeighed ? peak : fmaxf(fast_sqrt(measure) * scale.down, peak);
    if (Warps::leads()) (kSecond ? stage.second_range : stage.first_range) = {scale.down, norm};
    if (Warps::leads() && kWeighed) stage.peaks = measure * scale.up;
    return;
  }
}

// All of a stage but its two tensors.
template <typename Spec>
__device__ __forceinline__ void write_notes(const Problem<Spec>& p, Stage<Spec>& stage, const TilePlace& place) {
  if (lane() == 0) stage.head = place.head, stage.row = place.row;
#pragma unroll
  for (int i = lane(); i < Spec::kBlockN; i += 32) {
    const int row = place.row + i;
    if constexpr (Problem<Spec>::kOwnsKeys) {
      stage.shifts[i] = -p.logsumexp_at(place.batch, place.head, row);
      if (Spec::kMask != kNoMask) stage.rests[i] = p.rest_at(place.batch, place.head, row) * -kLog2E;
      stage.deltas[i] = row < p.queries ? p.delta()[p.query_index(place.batch, place.head, row)] : 0.f;
    } else if constexpr (Spec::kMask == kKeyMask) {
      stage.shifts[i] = mask_entry(p, place.batch, 0, 0, row);
    }
  }
}

template <typename Warps, typename Spec>
__device__ __forceinline__ void pack(const Problem<Spec>& p, Stage<Spec>& stage, const TilePlace& place, bool second) {
  if (!second && Warps::warp() == 0) write_notes(p, stage, place);
  second ? pack_tensor<Warps, true>(p, stage, place) : pack_tensor<Warps, false>(p, stage, place);
}

// Warps of the summing kernel that would idle pack the later stages, while the tensor cores work on earlier ones.
template <typename Spec>
__device__ __forceinline__ void pack_meanwhile(const Problem<Spec>& p, const Work<Spec>& work) {
  for (;;) {
    const int tensor = 2 * work.packed_first + __shfl_sync(~0u, lane() ? 0 : atomicAdd(work.taken + 1, 1), 0);
    if (tensor >= 2 * work.stage_count) return;
    const TilePlace place = work.place_of(p, tensor / 2);
    if constexpr (Spec::kMask == kKeyMask && !Problem<Spec>::kOwnsKeys) {
      const Span keys = work.visible[place.batch];  // no job reads a hidden tile, unless it is the first
      if (place.row && (place.row >= keys.end || place.row + Spec::kBlockN <= keys.begin)) continue;
    }
    const bool second = tensor % 2;
    prefetch_rows(second ? p.streamed_second() : p.streamed_first(), place.batch, place.head, place.row,
                  min(place.row + Spec::kBlockN, p.streamed_rows()), second ? p.second_size() : p.first_size());
    pack<Team<1>>(p, work.stages[tensor / 2], place, second);
    __syncwarp();  // every lane's stores come before the release
    if (lane() == 0) count_releasing(work.ready + tensor / 2);
  }
}

}  // namespace gemmsmith
