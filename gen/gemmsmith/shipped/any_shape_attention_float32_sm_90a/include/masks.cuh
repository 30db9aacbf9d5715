// The additive mask, its gradient, and the entries that causality or a ragged edge hides.
#pragma once
#include "fragment.cuh"

namespace gemmsmith {

// The nearest entry stands in for one past an edge.
template <typename Spec>
__device__ inline float mask_entry(const Problem<Spec>& p, int batch, int head, int query, int key) {
  return __ldg(row_of(p.mask, batch, head, min(query, p.queries - 1)) + min(key, p.keys - 1) * p.mask_key_step);
}

template <int kColumns, typename Spec>
__device__ __forceinline__ Fragment<kColumns> load_mask(const Problem<Spec>& p, const Patch& patch) {
  Fragment<kColumns> mask;
  const bool whole = p.mask_in_quads && patch.streamed + kColumns <= p.streamed_rows();
  const int own = patch.own + own_row(0), streamed = patch.streamed + lane_column();
  if constexpr (Problem<Spec>::kOwnsKeys) {
    if (whole && patch.own + kWarpRows <= p.keys) {
      const float* from = row_of(p.mask, patch.batch, patch.head, streamed) + own;
      mask.each([&](float& value, int r, int i) {
        if (r) return;
        const float2 pair = __ldg(reinterpret_cast<const float2*>(from + mask.column(i) * p.mask.row_step));
        value = pair.x, mask.x[i + 2] = pair.y;
      });
    } else {
      mask.each([&](float& value, int r, int i) {
        value = mask_entry(p, patch.batch, patch.head, streamed + mask.column(i), own + r);
      });
    }
  } else if (whole) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      mask.load_row(r, row_of(p.mask, patch.batch, patch.head, min(own + r, p.queries - 1)) + patch.streamed, kColumns);
  } else {
    mask.each([&](float& value, int r, int i) {
      value = mask_entry(p, patch.batch, patch.head, own + r, streamed + mask.column(i));
    });
  }
  return mask;
}

// Its rows are padded to a multiple of 16 keys, as torch's are.
template <int kColumns, typename Spec>
__device__ __forceinline__ void store_mask_gradient(const Problem<Spec>& p, const Patch& patch,
                                                    const Fragment<kColumns>& gradient) {
  if constexpr (Spec::kPass == kQueryGrad && Spec::kMask == kFullMask) {
    Strided to = p.grad_mask;
    if (!to.data) return;
    to.data += patch.streamed;
    store_rows(to, patch.batch, patch.head, patch.own, p.queries, p.keys - patch.streamed, gradient, 1.f, 1.f);
  }
}

// Whether all the 64 own rows of this warp's group are past the edge, or hidden from a tile.
template <typename Spec>
__device__ inline bool group_is_hidden(const Problem<Spec>& p, const Patch& patch) {
  const int own = patch.own / 64 * 64;
  const bool later = Problem<Spec>::kOwnsKeys ? patch.streamed + Spec::kBlockN <= own : patch.streamed >= own + 64;
  return __shfl_sync(~0u, own >= p.own_rows() || (p.causal && later), 0);
}

// Sets the scores of hidden keys to -inf. Queries past the edge need none of this: their logsumexp is +inf.
template <int kColumns, typename Spec>
__device__ __forceinline__ void hide(const Problem<Spec>& p, const Patch& patch, Fragment<kColumns>& scores) {
  const int diagonal = patch.own + own_row(0) - patch.streamed - lane_column();  // its column in the lane's row 0
  if constexpr (Problem<Spec>::kOwnsKeys) {
    if (!p.causal || patch.streamed >= patch.own + kWarpRows - 1) return;
    scores.each([&](float& score, int r, int i) { score = scores.column(i) - r < diagonal ? -INFINITY : score; });
  } else {
    if (patch.streamed + kColumns <= (p.causal ? min(p.keys, patch.own + 1) : p.keys)) return;
    const int edge = p.keys - patch.streamed - lane_column();
    const int ends[] = {p.causal ? min(edge, diagonal + 1) : edge, p.causal ? min(edge, diagonal + 2) : edge};
    scores.each([&](float& score, int r, int i) { score = scores.column(i) < ends[r] ? score : -INFINITY; });
  }
}

}  // namespace gemmsmith
