// Finds the lines on which float32 is exact, and the split might not be:
//  - A lone line holds one power of two among zeros, as a permutation's do. It must move all 24 bits of its partner.
//  - A whole line holds integers. Past 2^11 they have lo halves, whose product with each other is dropped.
// A line may be taken for either when it is not, which only costs time.
#pragma once
#include "workspace.cuh"

namespace gemmsmith {

__device__ inline bool is_whole(float x) { return truncf(x) == x; }
__device__ inline bool is_power_of_two(uint32_t bits) { return bits << 9 == 0; }

// Any other peak shows that its line is neither, so ordinary lines are not looked at twice.
template <typename P>
__device__ inline bool needs_a_look(uint32_t peak) {
  return P::kPasses > 1 && peak && (is_power_of_two(peak) || is_whole(__uint_as_float(peak)));
}

// What some of a line's values show. That of several threads is added up.
struct Evidence {
  static constexpr uint32_t kOneFraction = 1 << 16;
  uint32_t counts = 0;

  template <int kCount>
  __device__ __forceinline__ void add(const float (&x)[kCount]) {
    uint32_t nonzeros = 0;
    bool whole = true;
#pragma unroll
    for (int i = 0; i < kCount; ++i) nonzeros += x[i] != 0.f, whole &= is_whole(x[i]);
    counts += min(nonzeros, 2u) + !whole * kOneFraction;
  }

  __device__ uint32_t notes() const {
    const uint32_t nonzeros = counts % kOneFraction;
    return (nonzeros > 0) * Line::kAny | (nonzeros > 1) * Line::kSeveral | (counts >= kOneFraction) * Line::kFractions;
  }

  // For a line of which other threads see other parts.
  __device__ void add_to(Line& line) const {
    if (!counts) return;
    if (notes() & Line::kSeveral) atomicOr(&line.notes, notes());
    else if (atomicOr(&line.notes, notes()) & Line::kAny) atomicOr(&line.notes, Line::kSeveral);
  }
};

}  // namespace gemmsmith
