// Sums the marked outputs again from the operands as they are, without waiting for the host.
// A block takes one slice of k of one patch. Each slice is one chain of additions, and the slices are added
// in a fixed tree, so an output's bits depend neither on the marks around it nor on which block ends first.
#pragma once
#include "dmma.cuh"
#include "ffma.cuh"
#include "ptx.cuh"
#include "workspace.cuh"

namespace gemmsmith {

constexpr int kHeldTerms = 16, kFanIn = 8;

// Some twenty copies of it would make the whole source a third slower to compile.
template <typename P>
__device__ __noinline__ void put_with_extras(const P& p, int batch, int row, int column, unsigned mask, float4 sums) {
  float x[4] = {sums.x, sums.y, sums.z, sums.w};
  Columns<P>(p, batch, column, mask).put(row, x);
}

template <typename P, bool kInFloat64>
struct Repair {
  static constexpr int kSlices = kInFloat64 ? P::kRepairSlices : float32_slices(P::kRepairSlices, P::kK);  // or kAny
  static constexpr int kRows = P::kPatchM, kColumns = P::kPatchN, kOutputs = kRows * kColumns;
  static constexpr int kMostSparseMarks = kOutputs / 256;  // past this many, the whole patch is cheaper
  static constexpr int kThreadSide = kOutputs == 4096 ? 4 : 8;
  using Dense = std::conditional_t<kInFloat64, DmmaTile<kRows, kColumns>,
                                   FfmaTile<kRows, kColumns, 64 / kThreadSide, kThreadSide, kThreadSide, 8>>;
  static constexpr int kThreads = Dense::kThreads, kBlocks = 256 / kThreads;
  static_assert(4 * kMostSparseMarks <= kThreads);

  struct Shared {
    typename Dense::Shared tile;
    uint32_t marks[kPatchWords<P>];
    int found[kMostSparseMarks], found_count;
    volatile unsigned part;  // kept here, so that nothing that follows from it takes a register while a patch is summed
  };

  const P& p;
  const Workspace& w;
  Shared& shared;

  __device__ static int slices(const Workspace& w) { return known_or(kSlices, w.repair_slices); }
  __device__ unsigned patch() const { return shared.part / slices(w); }
  __device__ int slice() const { return shared.part % slices(w); }
  __device__ int batch() const { return patch() / ceil_div(p.n(), kColumns) / ceil_div(p.m(), kRows); }
  __device__ int top() const { return patch() / ceil_div(p.n(), kColumns) % ceil_div(p.m(), kRows) * kRows; }
  __device__ int left() const { return patch() % ceil_div(p.n(), kColumns) * kColumns; }
  __device__ Tile corner() const { return {batch(), 0, top(), left()}; }
  __device__ int slice_terms() const { return ceil_div(ceil_div(p.k(), 32), slices(w)) * 32; }
  __device__ int first_k() const { return slice() * slice_terms(); }
  __device__ int terms() const { return min(slice_terms(), p.k() - first_k()); }
  __device__ float* sums_of(int slice) const { return w.repaired + (int64_t(patch()) * slices(w) + slice) * kOutputs; }
  // Outputs are numbered row by row within the patch.
  __device__ unsigned marks_of_four(int first) const { return shared.marks[first / 32] >> first % 32 & 15; }

  // Returns `part`.
  __device__ __forceinline__ unsigned run(unsigned part) const {
    if (threadIdx.x == 0) shared.found_count = 0, shared.part = part;
    __syncthreads();  // the list is empty
    for (int word = in_place(threadIdx.x); word < kPatchWords<P>; word += kThreads) {
      uint32_t bits = shared.marks[word] = __ldcg(w.marks.bits + int64_t(patch()) * kPatchWords<P> + word);
      if constexpr (P::kGrouped) shared.marks[word] = bits *= p.has_row(top() + word * 32 / kColumns);
      for (int slot = bits ? atomicAdd(&shared.found_count, __popc(bits)) : 0; bits && slot < kMostSparseMarks;
           bits &= bits - 1)
        shared.found[slot++] = word * 32 + __ffs(bits) - 1;
    }
    __syncthreads();  // the list is complete
    if (shared.found_count <= kMostSparseMarks) sum_listed();
    else sum_all();
    if (kSlices != 1) add_slices();
    part = shared.part;
    __syncthreads();  // everyone is done with the shared memory
    return part;
  }

 private:
  // The two ways to sum pad k differently; adding 0 makes them agree on the sign of a zero as well.
  __device__ __forceinline__ void finish(const Tile& corner, int first, unsigned mask, float (&x)[4]) const {
    for (float& value : x) value += 0.f;
    const int row = corner.row + first / kColumns, column = corner.column + first % kColumns;
    if constexpr (P::kExtras) {
      if (p.has_extras) return put_with_extras(p, corner.batch, row, column, mask, Float32::narrow(x));
    }
    Columns<P>(p, corner.batch, column, mask).put_plain(row, x);
  }

  // Four lanes take each output, and all go through k together, so that what they share is still in cache.
  // The order is Dense's, and so are the bits.
  __device__ __forceinline__ void sum_listed() const {
    const int place = in_place(threadIdx.x) / 4, term = in_place(threadIdx.x) % 4;
    if (place / 8 * 8 >= shared.found_count) return;
    const bool listed = place < shared.found_count;
    const int output = shared.found[listed ? place : 0], length = terms();
    const auto a = p.operand_a(batch());
    const auto b = p.operand_b(batch());
    auto from_a = a.at(top() + output / kColumns, first_k() + term);
    auto from_b = b.at(left() + output % kColumns, first_k() + term);
    int wanted = listed ? length - term : 0;
    typename P::A::Element x[2][kHeldTerms];  // one side loads while the other is summed
    typename P::B::Element y[2][kHeldTerms];
    const auto fetch = [&](int side) {
#pragma unroll
      for (int i = 0; i < kHeldTerms; ++i, from_a = from_a + a.along(4), from_b = from_b + b.along(4)) {
        x[side][i] = 4 * i < wanted ? a.load(from_a) : typename P::A::Element{};
        y[side][i] = 4 * i < wanted ? b.load(from_b) : typename P::B::Element{};
      }
      wanted -= 4 * kHeldTerms;
    };
    typename Dense::Chains chains;
    fetch(0), fetch(1);
#pragma unroll 1
    for (int done = 0; done < length; done += 8 * kHeldTerms) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
#pragma unroll
        for (int i = 0; i < kHeldTerms; ++i) chains.add(P::FormatA::widen(x[side][i]), P::FormatB::widen(y[side][i]));
        fetch(side);
      }
    }
    float sums[4] = {chains.sum()};
    if (P::kPaired) sums[1] = __shfl_down_sync(~0u, sums[0], 4);  // a pair is marked as one, so it is listed in a row
    if (!listed || term) return;
    if (slices(w) > 1) sums_of(slice())[output] = sums[0];
    else if (!P::kPaired || output % 2 == 0) finish(corner(), output, P::kPaired ? 3 : 1, sums);
  }

  __device__ __forceinline__ void sum_all() const {
    typename Dense::Sums sums = {};
    Dense::sum(shared.tile, p.operand_a(batch()), p.operand_b(batch()), top(), left(), first_k(), terms(), sums);
    const Tile corner = this->corner();
    float* const mine = sums_of(slice());
    each_four<Dense>(sums, [&](int j) {
      return [&, j](int i, float (&x)[4]) {
        const int first = i * kColumns + j;
        if (slices(w) > 1) *reinterpret_cast<float4*>(mine + first) = Float32::narrow(x);
        else if (const unsigned mask = marks_of_four(first)) finish(corner, first, mask, x);
      };
    });
  }

  // The last block of kFanIn to arrive adds their sums, leaves them in the first one's place, and goes on for them all.
  __device__ __forceinline__ void add_slices() const {
    constexpr int kMost = kSlices == kAny || kSlices > kFanIn ? kFanIn : kSlices;
    constexpr int kUnroll = (kThreads == 128 ? 32 : 16) / (kMost > 4 ? 8 : 4);
    uint32_t* arrivals = w.marks.arrivals + int64_t(patch()) * slices(w);
    for (int apart = 1; apart < slices(w); apart *= kFanIn) {
      const int group = slice() / (apart * kFanIn), groups = ceil_div(slices(w), apart * kFanIn);
      const int leader = group * apart * kFanIn, members = min(kFanIn, ceil_div(slices(w) - leader, apart));
      __threadfence();
      __syncthreads();  // the block's sums are out
      if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals + group, 1) == members - 1)) return;
      __threadfence();
      arrivals += groups;
      const Tile corner = this->corner();
      float* const sums = sums_of(leader);
#pragma unroll kUnroll
      for (int first = 4 * in_place(threadIdx.x); first < kOutputs; first += 4 * kThreads) {
        const unsigned mask = marks_of_four(first);
        float4 parts[kMost] = {};  // all asked for before the first is added
#pragma unroll
        for (int i = 0; i < kMost; ++i)
          if (mask && i < members)
            parts[i] = __ldcg(reinterpret_cast<float4*>(sums + int64_t(i * apart) * kOutputs + first));
        float x[4] = {};
#pragma unroll
        for (const float4& part : parts) x[0] += part.x, x[1] += part.y, x[2] += part.z, x[3] += part.w;
        if (mask && groups > 1) *reinterpret_cast<float4*>(sums + first) = Float32::narrow(x);
        else if (mask) finish(corner, first, mask, x);
      }
    }
  }
};

template <typename P, typename R>
__global__ void __launch_bounds__(R::kThreads, R::kBlocks) repair(const __grid_constant__ P p, const Workspace w) {
  __shared__ typename R::Shared shared;
  await_previous();
  const unsigned slices = R::slices(w), parts = patch_count(p) * slices;
  bool any = false;
  for (unsigned part = blockIdx.x + threadIdx.x * gridDim.x; part < parts; part += R::kThreads * gridDim.x)
    any |= __ldcg(w.marks.flags + part / slices);
  if (!__syncthreads_or(any)) return;
#pragma unroll 1
  for (unsigned part = blockIdx.x; part < parts; part += gridDim.x) {
    if (!__ldcg(w.marks.flags + part / slices)) continue;
    if constexpr (P::kGrouped) p.each_group(part, [&](const P& group) { part = R{group, w, shared}.run(part); });
    else part = R{p, w, shared}.run(part);
  }
}

template <typename P, bool kInFloat64 = P::kRepairsInFloat64>
void queue_repair(Queue& queue, const P& p, const Workspace& w) {
  if constexpr (kInFloat64) {
    if (!repairs_in_float64(p)) return queue_repair<P, false>(queue, p, w);
  }
  using R = Repair<P, kInFloat64>;
  const int blocks = min(int(patch_count(p) * w.repair_slices), queue.prepare<repair<P, R>>(R::kThreads, 0));
  queue.launch<repair<P, R>>({blocks, R::kThreads}, p, w);
}

}  // namespace gemmsmith
