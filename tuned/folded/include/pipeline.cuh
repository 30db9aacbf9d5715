// The whole call of a tensor-core kernel: pack, multiply, add the slices, repair.
#pragma once
#include "doubt.cuh"
#include "pack.cuh"
#include "repair.cuh"

namespace gemmsmith {

template <typename P>
int64_t workspace_bytes(const P& p) {
  Workspace w;
  return lay_out(p, nullptr, w);
}

// The largest part of a product whose workspace is within the limit, or else the smallest there is. Only the sizes that
// the kernel takes at run time can be cut.
template <typename P>
P largest_slab(P p) {
  const auto halved = [](int size) { return least(size, ceil_div(size, 512) * 256); };
  while (workspace_bytes(p) > P::kWorkspaceLimitBytes) {
    if (P::kBatch == kAny && p.batch() > 1) {
      p.given.batch = ceil_div(p.batch(), 2);
      continue;
    }
    P shorter = p, narrower = p;
    shorter.given.m = halved(p.m()), narrower.given.n = halved(p.n());
    const bool cuts_m = shorter.m() < p.m(), cuts_n = narrower.n() < p.n();
    if (!cuts_m && !cuts_n) break;
    p = cuts_m && (!cuts_n || workspace_bytes(shorter) <= workspace_bytes(narrower)) ? shorter : narrower;
  }
  return p;
}

template <typename P, typename Multiply>
const char* queue_pipeline(const Call& call, Multiply queue_multiply) {
  const P whole(call), slab = largest_slab(whole);
  Workspace parts = {};
  lay_out(slab, call.workspace, parts);
  parts.doubt_each = doubt_each(whole);
  Queue queue(call);
  for (int64_t batch = 0; batch < whole.batch(); batch += slab.batch())
    for (int64_t row = 0; row < whole.m(); row += slab.m())
      for (int64_t column = 0; column < whole.n(); column += slab.n()) {
        const int64_t origin = batch * whole.c_step() + row * whole.ldc() + column;
        P p = whole;
        p.a = whole.operand_a(batch).at(row, 0), p.b = whole.operand_b(batch).at(column, 0), p.c += origin >> p.halves();
        if (p.bias) p.bias += column;
        if (p.sums) p.sums += origin;
        if constexpr (P::kInputs > 0) p.first_batch = batch, p.first_row = row, p.first_column = column >> P::kPaired;
        p.given.batch = least(slab.batch(), whole.batch() - batch);
        p.given.m = least(slab.m(), whole.m() - row), p.given.n = least(slab.n(), whole.n() - column);
        p.diagonal = int(row - column), p.count_live();
        if (!p.tiles()) continue;
        Workspace w = parts;
        if (packs_once(p)) w.b = w.a;
        queue.follows_kernel = false;  // the slab before must be done with the workspace
        queue_packing(queue, p, w);
        queue_multiply(queue, p, w);
        queue_reduction(queue, p, w.partials);
        if constexpr (P::kScaled) queue_repair(queue, p, w);
      }
  queue_other_half(queue, whole);
  // The three passes add hi*lo and lo*hi in one order on both sides of the diagonal, so x @ x.T would differ from its
  // transpose in the last bit.
  if constexpr (P::kPasses == 3 && (P::kM == P::kN || P::kM == kAny || P::kN == kAny)) {
    const bool symmetric = call.symmetric && !whole.skips() && !(call.activate && (P::kInputs || P::kPaired));
    if (symmetric) queue_mirror(queue, whole, whole.c);
    if (symmetric && P::kActivation && whole.sums) queue_mirror(queue, whole, whole.sums);
  }
  return queue.failure;
}

}  // namespace gemmsmith
