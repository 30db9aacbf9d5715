// From sums to C: through the partial sums of split-K if there are any, then through the epilogue.
// Outputs travel in fours: columns `column + i * kStep` of one row. Bit i of a mask says that number i is meant.
#pragma once
#include "elementwise.h"
#include "queue.cuh"
#include "tiles.cuh"
#include "triangle.cuh"

namespace gemmsmith {

// The slices' sums are kept as [batch][slice][m][n rounded up to 4].
template <typename P>
HOST_DEVICE inline int64_t partial_index(const P& p, int batch, int slice, int row, int column) {
  return ((int64_t(batch) * p.slices() + slice) * p.m() + row) * (ceil_div(p.n(), 4) * 4) + column;
}

template <typename P>
int64_t partial_bytes(const P& p) { return p.slices() == 1 ? 0 : partial_index(p, p.batch(), 0, 0, 0) * 4; }

// Whether the multiplying kernel has extras to do. Where k is sliced, they wait for add_slices.
template <typename P>
HOST_DEVICE inline bool does_extras(const P& p) { return p.has_extras && p.slices() == 1; }

// The tanh approximation of GELU is x * sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3). ReLU keeps a NaN.
template <int kCount>
__device__ __forceinline__ void rectify(float (&values)[kCount], Rectifier rectifier) {
  if (rectifier == Rectifier::kGelu) {
#pragma unroll
    for (float& x : values) {
      float y = x * fmaf(x * x, -0.10294324f, -2.3022082f);  // -2u / ln 2
      asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
      x *= y;
    }
  } else if (rectifier == Rectifier::kRelu) {
#pragma unroll
    for (float& x : values) x = x < 0.f ? 0.f : x;
  }
}

// The compiler may turn an assignment of a float4 into four stores.
__device__ inline void store_quad(float* to, float4 x) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
}
__device__ inline void store_quad(uint16_t* to, uint2 x) { *reinterpret_cast<uint2*>(to) = x; }

// Where the sums of four columns go. All that does not depend on the row is decided once, so that the unrolled code
// for a row stays short. With kAligned, rows are whole quads and all four columns are wanted.
template <typename P, int kStep = 1, bool kAligned = false>
struct Columns {
  using Format = typename P::Format;
  using Element = typename P::Element;
  // Then whole sums and a slice's differ only in their address.
  static constexpr bool kOneWay = sizeof(Element) == 4 && !P::kActivation;

  const P& p;
  unsigned mask = 0;
  bool whole, in_quads;
  void* to;       // in row 0
  int64_t pitch;  // in values
  float bias[4] = {-0.f, -0.f, -0.f, -0.f};  // adding -0 changes no bit
  int batch, column;
  InputValues<P, 4 / (1 + P::kPaired)> inputs;  // of those that are the same in all rows
  static_assert(!P::kPaired || kStep == 1, "a pair is two neighbours");

  // For whole sums.
  __device__ Columns(const P& p, int batch, int column, unsigned wanted = 15)
      : Columns(p, true, nullptr, {batch, 0, 0, column}, wanted) {}
  // For the sums of the tile's slice.
  __device__ Columns(const P& p, float* partials, const Tile& tile, int column, unsigned wanted = 15)
      : Columns(p, p.slices() == 1, partials, {tile.batch, tile.slice, 0, column}, wanted) {}

  __device__ bool has_extras() const { return p.has_extras && whole; }

  // Every whole sum reaches C through here, or through the same steps.
  __device__ __forceinline__ void put(int row, float (&x)[4]) const {
    if constexpr (P::kExtras) {
      if (has_extras()) return combine(x, fetch(row)), finish(row, x);
    }
    put_plain(row, x);
  }

  // The steps with extras. A load cannot overtake a store, so a caller with several rows fetches them all first.
  using Addends = Run<Element, 4>;
  __device__ __forceinline__ Addends fetch(int row) const {
    const unsigned wanted = p.addend && row < p.m() ? mask : 0;
    const Element* from = p.addend_at(batch, row, column);
    Addends addends;
#pragma unroll
    for (int i = 0; i < 4; ++i, from += kStep * p.addend_column) addends.values[i] = wanted >> i & 1 ? *from : 0;
    return addends;
  }
  __device__ __forceinline__ void combine(float (&x)[4], const Addends& addends) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = fmaf(p.alpha, x[i], fmaf(p.beta, Format::widen(addends.values[i]), bias[i]));
  }
  // Outputs that are `marked` stay as they are, since repair may need them as its addends.
  __device__ __forceinline__ void finish(int row, float (&x)[4], unsigned marked = 0) const {
    rectify(x, p.rectifier);
    Columns others = *this;
    others.mask &= ~marked, others.in_quads &= !marked;
    if (row < p.m()) others.template write<Format>(static_cast<Element*>(to) + row * pitch, x);
  }

  __device__ __forceinline__ void put_plain(int row, float (&x)[4]) const {
    if (row >= p.m()) return;
    if (!kOneWay && !whole) return write<Float32>(static_cast<float*>(to) + row * pitch, x);
    Element* at = static_cast<Element*>(to) + row * pitch;
    if constexpr (P::kTakesHalves) exchange_pairs(x, p.exchanged);
#pragma unroll
    for (int i = 0; i < 4 * P::kBias; ++i) x[i] += bias[i];
    if constexpr (P::kActivation) {
      if (p.sums) write<Format>(p.sums + (at - p.c), x);
      if (p.activate) {
        auto operands = inputs;
        operands.template load<true, kStep>(p, batch, row, column >> P::kPaired, outputs(), in_quads);
#pragma unroll
        for (int i = 0; i < 4 >> P::kPaired; ++i) x[i] = P::activation(x + (i << P::kPaired), operands.values[i]);
        if constexpr (P::kPaired) return write_pair(p.c + (at - p.c) / 2, x);
      }
    }
    write<Format>(at, x);
  }

 private:
  __device__ Columns(const P& p, bool whole, float* partials, Tile at, unsigned wanted)
      : p(p), whole(whole), batch(at.batch), column(at.column) {
    const bool aligned = kAligned || (kStep == 1 && p.rows_in_quads());
#pragma unroll
    for (int i = 0; i < 4; ++i) mask |= unsigned(at.column + (aligned ? 0 : i * kStep) < p.n()) << i;
    mask &= wanted;
    in_quads = mask == 15 && (aligned || (kStep == 1 && !whole));
    pitch = whole ? p.ldc() : ceil_div(p.n(), 4) * 4;
    if (whole) to = p.c + at.batch * p.c_step() + at.column;
    else to = partials + partial_index(p, at.batch, at.slice, 0, at.column);
    if (P::kBias && whole && p.bias) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (mask >> i & 1) bias[i] = Format::widen(Format::load(p.bias + at.column + i * kStep));
    }
    if (P::kInputs && whole && p.activate)
      inputs.template load<false, kStep>(p, batch, 0, column >> P::kPaired, outputs(), in_quads);
  }

  // The mask, for what the epilogue makes of the sums.
  __device__ unsigned outputs() const { return P::kPaired ? (mask & 1) | (mask >> 1 & 2) : mask; }

  __device__ __forceinline__ void write_pair(Element* at, const float (&x)[4]) const {
    if (in_quads) *reinterpret_cast<Run<Element, 2>*>(at) = {{Format::narrow(x[0]), Format::narrow(x[1])}};
#pragma unroll
    for (int i = 0; i < 2 * !kAligned; ++i)
      if (!in_quads && outputs() >> i & 1) at[i] = Format::narrow(x[i]);
  }

  template <typename As>
  __device__ __forceinline__ void write(typename As::Element* at, const float (&x)[4]) const {
    if (in_quads) store_quad(at, As::narrow(x));
#pragma unroll
    for (int i = 0; i < 4 * !kAligned; ++i)
      if (!in_quads && mask >> i & 1) at[i * kStep] = As::narrow(x[i]);
  }
};

constexpr int kReduceThreads = 128, kSlicesAtOnce = 12;

// Where nothing is repaired. workspace.cuh has the others.
struct NoMarks {};
template <typename P>
__device__ inline unsigned marks_of_four(const P&, NoMarks, int, unsigned, unsigned) { return 0; }

// A team of lanes adds the slices of four outputs, so that a lane seldom waits for memory twice. This is its log2.
HOST_DEVICE constexpr int team_bits_for(int slices) {
  int bits = 0;
  while (bits < 5 && kSlicesAtOnce << bits < slices) ++bits;
  return bits;
}

// With extras, a marked output is left to repair, which may need it as its addend.
template <typename P, typename AnyMarks>
__global__ void __launch_bounds__(kReduceThreads, 6) add_slices(const P p, float* partials, const AnyMarks marks) {
  constexpr int kAtOnce = P::kSplitK == kAny || P::kSplitK > kSlicesAtOnce ? kSlicesAtOnce : P::kSplitK;
  let_next_start();
  const unsigned bits = team_bits_for(p.slices()), team = 1 << bits, member = threadIdx.x & team - 1;
  const unsigned across = ceil_div(p.n(), 4), index = blockIdx.x * (kReduceThreads >> bits) + (threadIdx.x >> bits);
  const unsigned line = index / across, batch = line / p.m(), row = line % p.m(), column = index % across * 4;
  const int slices = batch < p.batch() ? p.slices() : 0;
  const int64_t apart = partial_index(p, 0, team, 0, 0);
  const float* from = partials + partial_index(p, batch, member, row, column);
  await_previous();
  float x[4] = {};
#pragma unroll 1
  for (int first = member; first < slices; first += kAtOnce * team) {
    float4 parts[kAtOnce] = {};  // all asked for before the first is added
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, from += apart)
      if (first + i * team < slices) parts[i] = __ldcg(reinterpret_cast<const float4*>(from));
    float group[4] = {};  // two short chains drift less than one long one
#pragma unroll
    for (const float4& part : parts) group[0] += part.x, group[1] += part.y, group[2] += part.z, group[3] += part.w;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] += group[i];
  }
#pragma unroll 1
  for (int distance = 1; distance < team; distance *= 2)
    for (float& sum : x) sum += __shfl_xor_sync(~0u, sum, distance);
  if (member || !slices) return;
  const unsigned marked = p.has_extras ? marks_of_four(p, marks, batch, row, column) : 0;
  Columns<P>(p, batch, column, 15 & ~marked).put(row, x);
}

template <typename P, typename AnyMarks = NoMarks>
void queue_reduction(Queue& queue, const P& p, float* partials, const AnyMarks& marks = {}) {
  if constexpr (P::kSplitK != 1) {
    const int64_t threads = int64_t(p.batch()) * p.m() * ceil_div(p.n(), 4) << team_bits_for(p.slices());
    const int blocks = int((threads + kReduceThreads - 1) / kReduceThreads);
    if (p.slices() > 1) queue.launch<add_slices<P, AnyMarks>>({blocks, kReduceThreads}, p, partials, marks);
  }
}

}  // namespace gemmsmith
