// Splits float32 tiles straight into the ring, so that they make no trip through the workspace.
//
// Every job that reads a tile splits it again, so this is for short sequences, where memory is the limit. The feeding
// warp names each tile in an Order and brings it to L2. A warpgroup holds it in registers and splits it. Another warp
// writes the rest of the stage.
#pragma once
#include "feed.cuh"

namespace gemmsmith {

// One tensor of a tile, as float32 in a warpgroup's registers. Warp w has bands w and w + 4 of 16 rows.
template <typename Spec, bool kSecond>
struct RawTile {
  static constexpr int kSize = kSecond ? Spec::kValueSize : Spec::kSize;
  static constexpr int kBands = Spec::kBlockN / kWarpRows, kRounds = tiles_of(kBands, 4);
  static constexpr bool kWeighed = kSecond && Spec::kPass == kForward;  // V, whose harm is bounded entry by entry

  const Problem<Spec>& p;
  float2 (&pool)[4];  // where the warps meet
  const int warp;
  Fragment<kSize> bands[kRounds];

  __device__ bool has(int round) const { return 4 * round + 3 < kBands || 4 * round + warp < kBands; }

  // The last row stands in for those past the end.
  __device__ __forceinline__ void load(const TilePlace& place, int round) {
    const Strided& from = kSecond ? p.streamed_second() : p.streamed_first();
    const float* head = row_of(from, place.batch, place.head, 0) + lane_column();
    const int size = kSecond ? p.second_size() : p.first_size();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int line = place.row + kWarpRows * min(4 * round + warp, kBands - 1) + streamed_row(r);
      const float* row = head + uint64_t(uint32_t(min(line, p.streamed_rows() - 1))) * uint32_t(from.row_step);
#pragma unroll
      for (int k = 0; k < kSize / 16; ++k) {
        float4 four = {};
        if (k < kSize / 16 - 1 || 16 * k + lane_column() < size)
          asm volatile("ld.global.nc.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4];"
                       : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w) : "l"(row + 16 * k) : "memory");
        bands[round].set_quad(r, k, four);
      }
    }
  }

  __device__ __forceinline__ void load(const TilePlace& place) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) load(place, round);
  }

  // Tells the other warps this one's peak, and its share of Stage::peaks or its greatest sum of squares in a row.
  __device__ __forceinline__ void survey() const {
    float peak = 0.f, measure = 0.f;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      for (int r = 0; r < 2; ++r) {
        const float own = bands[round].lane_peak(r);
        peak = fmaxf(peak, own);
        measure = kWeighed ? measure + (has(round) ? own : 0.f) : fmaxf(measure, bands[round].squares(r));
      }
    for (int distance = 4; kWeighed && distance < 32; distance *= 2) measure += __shfl_xor_sync(~0u, measure, distance);
    const float2 mine = {warp_greatest(peak), warp_greatest(measure)};
    if (lane() == 0) pool[warp] = mine;
  }

  // Calls reload(round) as each round's registers become free.
  template <typename Reload>
  __device__ __forceinline__ void split(Stage<Spec>& stage, Reload reload) {
    auto& tile = [&]() -> auto& { if constexpr (kSecond) return stage.second; else return stage.first; }();
    asm volatile("bar.sync 8, 128;" ::: "memory");  // `pool` is full. The other tensor's barrier says that it was read
    const float peak = fmaxf(fmaxf(pool[0].x, pool[1].x), fmaxf(pool[2].x, pool[3].x));
    const Scale scale(peak);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (has(round)) split_band(stage, tile, bands[round], 4 * round + warp, scale.up);
      reload(round);
    }
    if (threadIdx.x % 128 != 96) return;
    const float squares = fmaxf(fmaxf(pool[0].y, pool[1].y), fmaxf(pool[2].y, pool[3].y));
    const bool squares_fit = peak > 0x1p-50f && peak < 0x1p50f;
    const float norm = kWeighed ? peak : squares_fit ? fast_sqrt(squares) : peak * sqrtf(float(kSize));
    (kSecond ? stage.second_range : stage.first_range) = {scale.down, norm};
    if (kWeighed) stage.peaks = (pool[0].y + pool[1].y + pool[2].y + pool[3].y) * scale.up;
  }

  __device__ __forceinline__ void split_band(Stage<Spec>& stage, SplitTile<Spec::kBlockN, kSize>& tile,
                                             const Fragment<kSize>& values, int band, float up) const {
    const __half2 none = __float2half2_rn(INFINITY);
    __half2 least[] = {none, none};
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      uint32_t hi[4], lo[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        split_pair(values.x[8 * k + 2 * word] * up, values.x[8 * k + 2 * word + 1] * up, hi[word], lo[word]);
        if (k < kSize / 16 - 1 || 16 * k + lane_column() < p.second_size())
          least[word % 2] = __hmin2(least[word % 2], __habs2(reinterpret_cast<const __half2&>(hi[word])));
      }
      tile.hi.write(band, k, hi), tile.lo.write(band, k, lo);
    }
    if constexpr (kWeighed) {
      __half2 both = __hmin2(__lows2half2(least[0], least[1]), __highs2half2(least[0], least[1]));
      for (int distance = 1; distance < 4; distance *= 2) both = __hmin2(both, __shfl_xor_sync(~0u, both, distance));
      const int r = lane() % 2;
      const float own = r ? __high2float(both) : __low2float(both);
      if (lane() % 4 < 2) stage.set_least(kWarpRows * band + streamed_row(r), own);
    }
  }
};

// How a splitting warp, or the one that writes the notes, learns of the next tile.
template <typename Spec>
struct OrderReader {
  Ring<Spec>& ring;
  int parity = 0;

  __device__ Order take() {
    ring.ordered.wait(parity), parity ^= 1;
    const Order order = ring.order;
    ring.order_read.arrive();
    return order;
  }
};

template <typename Spec>
__device__ __forceinline__ void split_tiles(const Problem<Spec>& p, Ring<Spec>& ring, int warp) {
  RawTile<Spec, false> first{p, ring.pools[0], warp};
  RawTile<Spec, true> second{p, ring.pools[1], warp};
  constexpr bool kHoldsBoth = Spec::kDeepLoads;  // otherwise each tensor is loaded into registers that the other frees
  OrderReader<Spec> orders{ring};
  Order order = orders.take();
  first.load(order.place);
#pragma unroll 1
  for (RingPlace<Spec::kStages> at;; at.advance()) {
    // A wait for one load is a wait for all, so a tensor's loads start only after the other's have been awaited.
    first.survey();
    if (kHoldsBoth) second.load(order.place);
    ring.empty[at.stage].wait(at.parity ^ 1);
    if (!order.job.steps) return ring.full[at.stage].arrive();
    first.split(ring.stages[at.stage], [&](int round) { if (!kHoldsBoth) second.load(order.place, round); });
    order = orders.take();
    second.survey();
    if (kHoldsBoth) first.load(order.place);
    second.split(ring.stages[at.stage], [&](int round) { if (!kHoldsBoth) first.load(order.place, round); });
    show_to_tma(), ring.full[at.stage].arrive();
  }
}

template <typename Spec>
__device__ __forceinline__ void write_all_notes(const Problem<Spec>& p, Ring<Spec>& ring) {
  OrderReader<Spec> orders{ring};
#pragma unroll 1
  for (RingPlace<Spec::kStages> at;; at.advance()) {
    const Order order = orders.take();
    ring.empty[at.stage].wait(at.parity ^ 1);
    if (lane() == 0) ring.jobs[at.stage] = order.job;
    if (order.job.steps) write_notes(p, ring.stages[at.stage], order.place);
    ring.full[at.stage].arrive();
    if (!order.job.steps) return;
  }
}

// The feeding warp. Once no job is left, it orders the call's first tile, which is loaded and never split.
template <typename Spec>
__device__ __forceinline__ void order_tiles(const Problem<Spec>& p, const Work<Spec>& work, Ring<Spec>& ring) {
  constexpr bool kOwnsKeys = Problem<Spec>::kOwnsKeys;
  int parity = 1;
  const auto send = [&](const Order& order) {
    ring.order_read.wait(parity), parity ^= 1;
    __syncwarp();  // no lane still waits for this phase when the next one ends
    if (lane() == 0) ring.order = order, ring.ordered.arrive();
  };
  for (int index = blockIdx.x;;) {
    const Job job = work.job(p, index);
    if (!job.steps) return send({});
    const int heads = kOwnsKeys ? p.group : 1, head = kOwnsKeys ? job.head * p.group : job.head / p.group;
#pragma unroll 1
    for (int tile = job.tiles.end - 1; tile >= job.tiles.begin; --tile)
#pragma unroll 1
      for (int i = 0; i < heads; ++i) {
        const int row = tile * Spec::kBlockN, end = min(row + Spec::kBlockN, p.streamed_rows());
        send({job, {job.batch, head + i, row}});
        prefetch_rows(p.streamed_first(), job.batch, head + i, row, end, p.first_size());
        prefetch_rows(p.streamed_second(), job.batch, head + i, row, end, p.second_size());
        if (tile == job.tiles.end - 1 && i == 0) prefetch_own_rows(p, job);
      }
    index = gridDim.x + __shfl_sync(~0u, lane() ? 0 : atomicAdd(work.taken, 1), 0);
  }
}

}  // namespace gemmsmith
