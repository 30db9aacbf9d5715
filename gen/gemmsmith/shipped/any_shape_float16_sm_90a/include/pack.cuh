// Packs an operand into k-blocks. A float32 line is held in registers until its peak is known, so that it is read
// once. Where a line is too long for that, a survey finds the peaks beforehand.
#pragma once
#include "changes.cuh"
#include "exact.cuh"
#include "ptx.cuh"
#include "split.cuh"

namespace gemmsmith {

enum class Pass { kSurvey, kPack };

// Lines that are contiguous are rows: a team of threads holds a piece of one, `hold` quads each.
// Lines that lie side by side make strips of 32: a warp holds `hold` k-blocks of a strip, one line a lane. A piece of
// the strip is a team of warps, and a cluster of pieces agrees on the peaks.
struct Packing {
  int threads, team, hold, cluster;
  bool surveyed;
};

HOST_DEVICE constexpr int least(int x, int y) { return x < y ? x : y; }
HOST_DEVICE constexpr int greatest(int x, int y) { return x < y ? y : x; }
HOST_DEVICE constexpr int power_of_two_above(int size) {
  int power = 1;
  while (power < size) power *= 2;
  return power;
}

template <typename Side>
HOST_DEVICE constexpr Packing packing_for(int blocks) {
  using P = typename Side::P;
  if (Side::Source::kKMajor) {
    const int quads = blocks * (P::kStepK / 4);
    if (quads > (P::kScaled ? 512 * 16 : 256 * 8)) return {256, 256, 8, 1, P::kScaled};
    const int wanted = power_of_two_above(ceil_div(quads, P::kScaled ? 4 : 8));
    const int team = least(quads > 256 * 16 ? 512 : 256, greatest(4, wanted));
    return {greatest(team, 256), team, ceil_div(quads, team), 1, false};
  }
  const int hold = P::kPasses > 1 && blocks > 8 ? 2 : 1, warps = power_of_two_above(ceil_div(blocks, hold));
  const int most_blocks = kArch == 900 ? 8 : 1;
  if (!P::kScaled || warps > 16 * most_blocks) return {256, least(warps, 2), hold, 1, P::kScaled};
  const int team = least(warps, warps <= 8 * most_blocks ? 8 : 16);
  return {32 * greatest(team, 8), team, hold, ceil_div(blocks, team * hold), false};
}

// Constant wherever a slice's length is. Otherwise the launch gives it.
template <typename Side>
HOST_DEVICE constexpr Packing known_or(Packing given) {
  using P = typename Side::P;
  if constexpr (P::kFixedSlices) {
    constexpr Packing kKnown = packing_for<Side>(ceil_div(ceil_div(P::kK, P::kStepK), P::kSplitK));
    return kKnown;
  } else {
    return given;
  }
}

template <typename Side, int kHold>
constexpr int kMostThreads = known_or<Side>({Side::Source::kKMajor && kHold < 16 ? 256 : 512}).threads;

__device__ inline void clear_share(const Marks& marks) {
  const int64_t first = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, stride = int64_t(gridDim.x) * blockDim.x;
#pragma unroll 1
  for (int64_t i = first; i < marks.bytes / 16; i += stride) reinterpret_cast<uint4*>(marks.bits)[i] = {};
}

// For a call with no packing kernel that could do it quickly on its way.
template <typename P>
__global__ void clear_marks(const Marks marks) {
  let_next_start();
  clear_share(marks);
}

// A survey begins from zeros. The host cannot clear the peaks of a weight that stays packed, since it does not know
// whether that has changed.
template <typename P>
__global__ void clear_lines(Line* lines, int64_t count, const Change change) {
  let_next_start();
  await_previous();
  if (change.ruled_out()) return;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) lines[i] = {};
}

// Packing needs the kernel before it only after a survey or a check for changes, and otherwise runs beside that one.
// One thread waits all the same, so that whoever awaits this kernel has awaited every earlier one. Returns the block's
// place in the work: packing walks backwards after a survey, whose last reads are still in L2.
template <typename Side, Pass kPass>
__device__ inline unsigned begin_packing(const Workspace& w, const Packing& plan, const Change& change) {
  const bool after_survey = plan.surveyed && kPass == Pass::kPack;
  let_next_start();
  if (after_survey || change.flag || (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0)) await_previous();
  __syncwarp();
  if (Side::P::kScaled && kPass == Pass::kPack) clear_share(w.marks);
  return after_survey ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

template <typename Format, int kCount>
__device__ __forceinline__ uint32_t peak_of(const typename Format::Quad (&quads)[kCount]) {
  float x[4 * kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) Format::widen(quads[i], x + 4 * i);
  return finite_peak(x);
}

template <typename Format, int kCount>
__device__ __forceinline__ void look_at(const typename Format::Quad (&quads)[kCount], Evidence& evidence) {
#pragma unroll
  for (const auto& quad : quads) {
    float x[4];
    Format::widen(quad, x);
    evidence.add(x);
  }
}

// Packs quad number `quad` of a line. Returns how many of its values lost bits.
template <typename Side>
__device__ __forceinline__ int put_quad(uint2* line, unsigned quad, typename Side::Source::Quad values, float scale) {
  if constexpr (Side::P::kScaled) {
    float x[4];
    uint2 hi, lo;
    Side::Source::Format::widen(values, x);
    const int lossy = convert(x[0], x[1], scale, hi.x, lo.x) + convert(x[2], x[3], scale, hi.y, lo.y);
    if (Side::kSplit) line[quad / 8 * 16 + quad % 8] = hi, line[quad / 8 * 16 + quad % 8 + 8] = lo;
    else line[quad] = hi;
    return lossy;
  } else {
    line[quad] = values;
    return 0;
  }
}

template <typename Side, Pass kPass, int kHold>
__global__ void __launch_bounds__(kMostThreads<Side, kHold>)
pack_rows(const typename Side::P p, const Workspace w, const Packing given, const Change change) {
  using P = typename Side::P;
  const Packing plan = known_or<Side>(given);
  const unsigned block = begin_packing<Side, kPass>(w, plan, change), quads = p.steps() * (P::kStepK / 4);
  if (change.ruled_out()) return;
  const unsigned pieces = ceil_div(quads, plan.team * kHold), lines = Side::source(p, 0).lines;
  const int team_bits = __popc(plan.team - 1);
  const unsigned team = block * (plan.threads >> team_bits) + (threadIdx.x >> team_bits);
  const unsigned member = threadIdx.x & (plan.team - 1), index = team / pieces, matrix = index / lines;
  const bool active = matrix < Side::matrices(p) * p.slices();
  const auto source = Side::source(p, matrix / p.slices());
  const int first_quad = team % pieces * plan.team * kHold + member, first_k = matrix % p.slices() * quads * 4;
  const int terms = active ? min(int(quads * 4), p.k() - first_k) : 0;

  using Format = typename Side::Source::Format;
  typename Format::Quad held[kHold];
  source.template with_loader<kPass == Pass::kPack>([&](auto load) {
#pragma unroll
    for (int i = 0; i < kHold; ++i) {
      const int k = (first_quad + i * plan.team) * 4;
      held[i] = load(source.at(index % lines, first_k + k), terms - k);
    }
  });

  Line& line = Side::packed(w).lines[index];
  uint32_t peak = 0;
  if (plan.surveyed && kPass == Pass::kPack) {
    if (active) peak = __ldcg(&line.peak);
  } else if constexpr (P::kScaled) {
    __shared__ uint32_t warp_peaks[kMostThreads<Side, kHold> / 32];
    peak = peak_of<Format>(held);
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
      if (distance < plan.team) peak = max(peak, __shfl_xor_sync(~0u, peak, distance));
    if (kPass == Pass::kSurvey) {
      if (active && member % 32 == 0) atomicMax(&line.peak, peak);
      return;
    }
    if (threadIdx.x % 32 == 0) warp_peaks[threadIdx.x / 32] = peak;
    if (active && member == 0) line.notes = 0;
    __syncthreads();  // the warps' peaks are in, and the count is zero before anyone adds to it
    for (int i = 0; i < plan.team / 32; ++i) peak = max(peak, warp_peaks[(threadIdx.x - member) / 32 + i]);
    if (active && member == 0) line.peak = peak;
  }

  if constexpr (P::kScaled) {
    if (needs_a_look<P>(peak)) {
      Evidence evidence;
      look_at<Format>(held, evidence);
      const unsigned lanes = plan.team >= 32 ? ~0u : (1u << plan.team) - 1 << (threadIdx.x - member) % 32;
      evidence.counts = __reduce_add_sync(lanes, evidence.counts);
      if (member % 32 == 0) evidence.add_to(line);
    }
  }
  const float scale = power_of_two(half_shift(peak));
  int lossy = 0;
  uint2* to = reinterpret_cast<uint2*>(Side::packed(w).blocks) + int64_t(index) * p.steps() * (Side::kBlockBytes / 8);
#pragma unroll
  for (int i = 0; i < kHold; ++i) {
    const unsigned quad = first_quad + i * plan.team;
    if (!active || quad >= quads) break;
    lossy += put_quad<Side>(to, quad, held[i], scale);
  }
  if (P::kScaled && plan.team >= 32) lossy = __reduce_add_sync(~0u, lossy) * (member % 32 == 0);
  if (lossy) atomicAdd(&line.notes, lossy * Line::kOneLossy);
}

template <typename Side, Pass kPass, int kHold>
__global__ void __launch_bounds__(kMostThreads<Side, kHold>, 512 / kMostThreads<Side, kHold>)
pack_strips(const typename Side::P p, const Workspace w, const Packing given, const Change change) {
  using P = typename Side::P;
  using Format = typename Side::Source::Format;
  using Element = std::conditional_t<P::kScaled, float, typename Format::Element>;
  constexpr int kBlockK = P::kStepK, kChunks = Side::kBlockBytes / 16;
  extern __shared__ uint4 transposers[][32][8];  // one a warp: turns a k-block a lane into 128-byte stores
  const Packing plan = known_or<Side>(given);
  const bool clustered = kArch == 900 && plan.cluster > 1;
  const unsigned block = begin_packing<Side, kPass>(w, plan, change);
  if (change.ruled_out()) return;
  const int team_bits = __popc(plan.team - 1);
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, member = warp & (plan.team - 1);
  const unsigned block_lines = plan.threads >> team_bits, cluster_blocks = plan.cluster * plan.team * kHold;
  const unsigned across = ceil_div(Side::source(p, 0).lines, block_lines), down = ceil_div(p.steps(), cluster_blocks);
  const unsigned rank = block % plan.cluster, cluster = block / plan.cluster;
  const unsigned matrix = cluster / across / down, piece = cluster / across % down;
  const auto source = Side::source(p, matrix / p.slices());
  const int strip = cluster % across * block_lines + (warp >> team_bits) * 32;
  const int first_block = piece * cluster_blocks + (rank * plan.team + member) * kHold;
  const int blocks_left = p.steps() - first_block;
  const int first_k = (matrix % p.slices() * p.steps() + first_block) * kBlockK;
  const bool active = strip + lane < source.lines;
  const int terms = active ? min(blocks_left * kBlockK, p.k() - first_k) : 0;
  const int64_t first_index = int64_t(matrix) * source.lines + strip;

  Element held[kHold * kBlockK];
  const auto fetch = [&](auto load) {
    auto from = source.at(strip + lane, first_k);
#pragma unroll
    for (int i = 0; i < kHold * kBlockK; ++i, from = from + source.offset(1, 0)) {
      const auto value = i < terms ? load(from) : typename Format::Element{};
      if constexpr (P::kScaled) held[i] = Format::widen(value);
      else held[i] = value;
    }
  };
  const bool whole_cache_lines = sizeof(typename Format::Element) == 4 && !P::kComplex && source.ld % 32 == 0;
  if (kPass == Pass::kPack && whole_cache_lines) fetch([&](auto from) { return source.template load<true>(from); });
  else fetch([&](auto from) { return source.load(from); });  // a neighbour needs the rest of the cache line

  Line& line = Side::packed(w).lines[first_index + lane];
  uint32_t peak = 0;
  if (plan.surveyed && kPass == Pass::kPack) {
    if (active) peak = __ldcg(&line.peak);
  } else if constexpr (P::kScaled) {
    __shared__ uint32_t warp_peaks[kMostThreads<Side, kHold> / 32][32], block_peaks[32];
    const bool leads = active && member == 0 && rank == 0;
    warp_peaks[warp][lane] = peak = finite_peak(held);
    if (leads && kPass == Pass::kPack) line.notes = 0;
    __syncthreads();  // the warps' peaks are in, and the count is zero before anyone adds to it
    for (int i = 0; i < plan.team; ++i) peak = max(peak, warp_peaks[warp - member + i][lane]);
    if (kPass == Pass::kSurvey) {
      if (leads) atomicMax(&line.peak, peak);
      return;
    }
    if (clustered) {  // then a block is one team
      if (warp == 0) block_peaks[lane] = peak;
      cluster_arrive(), cluster_wait();  // the same two facts, for the whole cluster
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (i < plan.cluster) peak = max(peak, load_from_block(&block_peaks[lane], i));
      cluster_arrive();  // awaited at the end: a block must outlive the reads of its peaks
    }
    if (leads) line.peak = peak;
  }

  if constexpr (P::kScaled) {
    Evidence evidence;
    if (needs_a_look<P>(peak)) evidence.add(held), evidence.add_to(line);
  }
  const float scale = power_of_two(half_shift(peak));
  int lossy = 0;
  uint4(&table)[32][8] = transposers[warp];
#pragma unroll
  for (int h = 0; h < kHold; ++h) {
    if (h >= blocks_left) break;
#pragma unroll
    for (int chunk = 0; chunk < kBlockK / 8; ++chunk) {
      const Element* x = held + h * kBlockK + chunk * 8;
      if constexpr (P::kScaled) {
        uint4 hi, lo;
        lossy += convert(x[0], x[1], scale, hi.x, lo.x) + convert(x[2], x[3], scale, hi.y, lo.y) +
                 convert(x[4], x[5], scale, hi.z, lo.z) + convert(x[6], x[7], scale, hi.w, lo.w);
        table[lane][chunk ^ lane % 8] = hi;
        if (Side::kSplit) table[lane][(chunk + 4) ^ lane % 8] = lo;
      } else {
        const uint2 low = Format::quad_of(x[0], x[1], x[2], x[3]), high = Format::quad_of(x[4], x[5], x[6], x[7]);
        table[lane][chunk ^ lane % 8] = {low.x, low.y, high.x, high.y};
      }
    }
    __syncwarp();  // the table is full
#pragma unroll
    for (int i = 0; i < 32; i += 32 / kChunks) {
      const int row = i + lane / kChunks;
      uint4* to = Side::packed(w).blocks + ((first_index + row) * p.steps() + first_block + h) * kChunks;
      if (strip + row < source.lines) to[lane % kChunks] = table[row][lane % kChunks ^ row % 8];
    }
    __syncwarp();  // and empty again
  }
  if (lossy) atomicAdd(&line.notes, lossy * Line::kOneLossy);
  if (clustered) cluster_wait();
}

}  // namespace gemmsmith
