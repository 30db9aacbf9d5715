// The operands as the tensor cores read them, and the workspace that holds them. A line comes in k-blocks. Where a
// float32 operand is split, those have 32 terms: 32 hi halves and then 32 lo halves, or 32 floats that are not yet
// split, or the 32 halves of a 16-bit operand. Otherwise they are 64 halves.
#pragma once
#include <algorithm>
#include <type_traits>

#include "float64.cuh"
#include "output.cuh"

namespace gemmsmith {

// How an operand reaches the tensor cores.
enum class Route { kInPlace, kPacked, kPackedMeanwhile, kSplitInRegisters, kSplitInStages };

// What is learnt about one slice of one line.
struct alignas(8) Line {
  static constexpr uint32_t kAny = 1, kSeveral = 2, kFractions = 4, kOneLossy = 8;
  uint32_t peak;   // the bits of the largest finite magnitude
  uint32_t notes;  // what exact.cuh found among the values, and above that, how many lost bits to underflow
};

struct Packed {
  uint4* blocks;     // [matrix][slice][line][k-block]
  Line* lines;       // [matrix][slice][line]
  float doubt_each;  // what one lossy value adds to its line's doubt
};

// Outputs are marked, and repaired, in patches of P::kPatchM x P::kPatchN. All of this starts as zeros.
struct Marks {
  uint32_t* bits;      // [patch][row][word]: one an output
  uint32_t* flags;     // [patch]: whether any of its bits is set
  uint32_t* arrivals;  // [patch][slice]: repair's counters
  int64_t bytes;
};

struct Workspace {
  Packed a, b;
  float* partials;
  Marks marks;
  float* repaired;  // [patch][slice][row][column], in the place of the blocks and partials, which are dead by then
  int repair_slices;
  uint32_t* progress;  // of packing meanwhile: the lines taken, then those done of each kProgressLines. Null if all are
  uint32_t* parts_taken;  // by clusters that were done with their first
  LastWave last_wave;
  float4* part_sums;     // [tile][warp][part][quad][lane]: the last quad holds scales
  uint32_t* parts_done;  // [tile][warp]
};

constexpr int kProgressLines = 64;

template <typename P>
constexpr int kPatchWords = P::kPatchM * P::kPatchN / 32;

template <typename P>
HOST_DEVICE inline int64_t patch_count(const P& p) {
  return int64_t(p.batch()) * ceil_div(p.m(), P::kPatchM) * ceil_div(p.n(), P::kPatchN);
}

template <typename P>
__device__ inline int patch_of(const P& p, int batch, unsigned row, unsigned column) {
  // Groups of rows share one C.
  const int above = P::kGrouped && P::kBatch == 1 ? 0 : batch * ceil_div(p.m(), P::kPatchM);
  return (above + row / P::kPatchM) * ceil_div(p.n(), P::kPatchN) + column / P::kPatchN;
}

// An output's mark is bit `column % 32` of this.
template <typename P>
__device__ inline uint32_t* word_of(const Marks& marks, int patch, unsigned row, unsigned column) {
  return marks.bits + int64_t(patch) * kPatchWords<P> + (row % P::kPatchM * P::kPatchN + column % P::kPatchN) / 32;
}

template <typename P>
__device__ inline unsigned marks_of_four(const P& p, const Marks& marks, int batch, unsigned row, unsigned column) {
  return __ldcg(word_of<P>(marks, patch_of(p, batch, row, column), row, column)) >> column % 32 & 15;
}

// A kernel that was made for an H100 may be run on an H800, so the GPU at hand has the last word.
template <typename P>
bool repairs_in_float64(const P& p) {
  return P::kRepairsInFloat64 && has_fast_float64(p.device);
}

// A few long float32 chains would all drift one way on constant inputs, further than a single one may. So in float32,
// k is cut into short slices or not at all.
HOST_DEVICE constexpr int float32_slices(int slices, int k) {
  constexpr int kLongestChain = 2048;
  return slices > 1 && slices < ceil_div(k, kLongestChain) ? ceil_div(k, kLongestChain) : slices;
}

// Repair cuts k where the patches alone would leave much of the device idle. It also cuts a long k, along which one
// marked output would keep one warp busy for long, as far as the slices' sums are no larger than the lesser operand.
template <typename P>
int repair_slices(const P& p) {
  constexpr int kStepTerms = 32, kShortestSlice = 2048, kMostShort = 4;
  int slices = P::kRepairSlices;
  if (slices == kAny)
    slices = std::max(balanced_slices(patch_count(p), ceil_div(p.k(), kStepTerms), P::kResidentPatches),
                      std::min(kMostShort, p.k() / std::max({p.m(), p.n(), kShortestSlice})));
  return repairs_in_float64(p) ? slices : float32_slices(slices, p.k());
}

inline int64_t whole_pages(int64_t bytes) { return (bytes + 255) / 256 * 256; }

template <typename Problem, bool kIsA>
struct Side {
  using P = Problem;
  using Source = std::conditional_t<kIsA, typename P::A, typename P::B>;
  static constexpr Route kRoute = kIsA ? P::kRouteA : P::kRouteB;
  static constexpr bool kMeanwhile = kRoute == Route::kPackedMeanwhile;
  static constexpr bool kPacked = kRoute == Route::kPacked || kMeanwhile;
  static constexpr bool kReadsHalves = !kIsA && !kPacked && P::kTakesHalves;
  static constexpr bool kHasLines = P::kScaled && kRoute != Route::kSplitInRegisters;
  static constexpr bool kSplit = P::kPasses > 1 && sizeof(typename Source::Element) == 4;  // it has lo halves
  static constexpr int kBlockBytes = P::kStepK * 2 * (1 + kSplit);  // a line's share of a k-block

  HOST_DEVICE static Source source(const P& p, int matrix) {
    if constexpr (kIsA) return p.operand_a(matrix);
    else return p.operand_b(matrix);
  }
  HOST_DEVICE static Packed packed(const Workspace& w) { return kIsA ? w.a : w.b; }
  HOST_DEVICE static int64_t gap(const P& p) { return kReadsHalves ? p.gap : 0; }
  HOST_DEVICE static int64_t step(const P& p) { return kIsA ? p.a_step() : p.b_step(); }
  HOST_DEVICE static int matrices(const P& p) { return step(p) ? p.batch() : 1; }
  HOST_DEVICE static int64_t lines(const P& p) { return int64_t(matrices(p)) * p.slices() * source(p, 0).lines; }
  static int lines_beforehand(const P& p) {
    if constexpr (kMeanwhile) return int(std::min<int64_t>(lines(p), P::kLinesBeforehand));
    else return int(lines(p));
  }
  static int64_t progress_bytes(const P& p) { return kMeanwhile * 4 * (1 + ceil_div(int(lines(p)), kProgressLines)); }
  static int64_t block_bytes(const P& p) { return whole_pages(kPacked * lines(p) * p.steps() * kBlockBytes); }
  static int64_t line_bytes(const P& p) { return whole_pages(kHasLines * lines(p) * sizeof(Line)); }

  // Whether each value has just one tile that loads it from where it lies.
  __device__ static bool read_once(const P& p) {
    return !kPacked && (kIsA ? p.n() <= P::kTileN : p.m() <= P::kTileM) && matrices(p) == p.batch();
  }

  __device__ static int slice(const P& p, const Tile& tile) {
    return (step(p) ? tile.batch : 0) * p.slices() + tile.slice;
  }

  // Which of its matrices a tile reads. Each slice of a packed operand is a matrix of its own.
  __device__ static int matrix(const P& p, const Tile& tile) {
    return kPacked ? slice(p, tile) : step(p) ? tile.batch : 0;
  }
};
template <typename P>
using SideA = Side<P, true>;
template <typename P>
using SideB = Side<P, false>;

// An operand as matrices of stored values, packed or where it lies.
template <typename Side>
struct Feed {
  using P = typename Side::P;
  using Value = std::conditional_t<Side::kPacked, uint16_t, typename Side::Source::Element>;
  static constexpr bool kKMajor = Side::kPacked || Side::Source::kKMajor;
  static constexpr int kBlockValues = Side::kBlockBytes / sizeof(Value);
  const Value* data;
  int matrices, lines;
  int64_t length;       // a line's values
  int64_t pitch, step;  // from one stored row to the next, and from one matrix to the next
  int64_t gap;          // see Halves

  HOST_DEVICE Feed(const P& p, const Workspace& w) : gap(Side::gap(p)) {
    const auto source = Side::source(p, 0);
    data = Side::kPacked ? reinterpret_cast<const Value*>(Side::packed(w).blocks)
                         : reinterpret_cast<const Value*>(source.data);
    matrices = Side::matrices(p) * (Side::kPacked ? p.slices() : 1);
    lines = source.lines;
    length = Side::kPacked ? int64_t(p.steps()) * kBlockValues : p.k();
    pitch = Side::kPacked ? length : source.ld;
    step = Side::kPacked ? pitch * lines : Side::step(p);
  }

  HOST_DEVICE bool aligned() const { return (pitch | step) * sizeof(Value) % 16 == 0; }
  __device__ static int first_value(const P& p, const Tile& tile) {
    return Side::kPacked ? 0 : tile.slice * p.steps() * kBlockValues;
  }
};

// Lays the workspace out from `memory` on, and returns its size.
template <typename P>
int64_t lay_out(const P& p, void* memory, Workspace& w) {
  int64_t bytes = 0;
  const auto take = [&](auto*& part, int64_t size) {
    part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(reinterpret_cast<uintptr_t>(memory) + bytes);
    bytes += whole_pages(size);
  };
  take(w.a.blocks, SideA<P>::block_bytes(p)), take(w.b.blocks, SideB<P>::block_bytes(p));
  take(w.partials, partial_bytes(p));
  int64_t shares = 0;
  if constexpr (P::kStreamK) {
    const int64_t tiles = int64_t(p.batch()) * ceil_div(p.m(), P::kTileM) * ceil_div(p.n(), P::kTileN);
    w.last_wave = p.slices() == 1 ? LastWave::of(tiles, p.steps(), P::kResidentTiles) : LastWave{p.tiles(), p.steps()};
    shares = w.last_wave.tiles * P::kSummingWarps;
    take(w.part_sums, shares * (1 + w.last_wave.rests) * (4 * P::kTileM * P::kTileN / P::kSummingWarps + 512));
  }
  if constexpr (P::kScaled) {
    w.repair_slices = repair_slices(p), w.repaired = static_cast<float*>(memory);
    const int64_t patches = patch_count(p), parts = w.repair_slices > 1 ? patches * w.repair_slices : 0;
    bytes = std::max(bytes, parts * P::kPatchM * P::kPatchN * 4);
    take(w.a.lines, SideA<P>::line_bytes(p)), take(w.b.lines, SideB<P>::line_bytes(p));
    const int64_t before = bytes;
    take(w.marks.bits, patches * kPatchWords<P> * 4), take(w.marks.flags, patches * 4);
    take(w.marks.arrivals, parts * 4);
    take(w.progress, SideA<P>::progress_bytes(p) + SideB<P>::progress_bytes(p));  // cleared with the marks
    take(w.parts_done, shares * 4), take(w.parts_taken, 4);                       // likewise
    w.marks.bytes = bytes - before;
  }
  return bytes;
}

}  // namespace gemmsmith
