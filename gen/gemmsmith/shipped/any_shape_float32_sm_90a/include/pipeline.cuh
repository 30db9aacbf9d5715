// The whole call of a tensor-core kernel: pack, multiply, add the slices, repair.
#pragma once
#include "doubt.cuh"
#include "packer.cuh"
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

// The bytes in which an operand can stay packed from one call to the next, or 0.
template <typename Side>
int64_t kept_bytes(const typename Side::P& p) {
  const bool possible = Side::kPacked && workspace_bytes(p) <= Side::P::kWorkspaceLimitBytes && !packs_once(p);
  return possible ? Side::block_bytes(p) + Side::line_bytes(p) : 0;
}

// Has the operand packed into `memory`, if there is any and the call allows it.
template <typename Side>
bool keep_in(void* memory, const typename Side::P& p, Packed& packed) {
  if (!memory || !kept_bytes<Side>(p)) return false;
  packed.blocks = static_cast<uint4*>(memory);
  packed.lines = reinterpret_cast<Line*>(static_cast<char*>(memory) + Side::block_bytes(p));
  return true;
}

template <typename P, typename Multiply>
const char* queue_pipeline(const Call& call, Multiply queue_multiply) {
  const P whole(call), slab = largest_slab(whole);
  Workspace parts = {};
  lay_out(slab, call.workspace, parts);
  parts.a.doubt_each = doubt_each<SideA<P>>(whole), parts.b.doubt_each = doubt_each<SideB<P>>(whole);
  const bool ready_a = keep_in<SideA<P>>(call.packed_a, whole, parts.a) && call.reuse_a;
  const bool ready_b = keep_in<SideB<P>>(call.packed_b, whole, parts.b) && call.reuse_b;
  if (SideA<P>::kMeanwhile ? ready_a : ready_b) parts.progress = nullptr;
  Queue queue(call);
  for (int64_t batch = 0; batch < whole.batch(); batch += slab.batch())
    for (int64_t row = 0; row < whole.m(); row += slab.m())
      for (int64_t column = 0; column < whole.n(); column += slab.n()) {
        const int64_t origin = batch * whole.c_step() + row * whole.ldc() + column;
        P p = whole;
        p.a = whole.operand_a(batch).from_line(row), p.b = whole.operand_b(batch).from_line(column);
        p.c += origin >> p.halves();
        if (p.bias) p.bias += column;
        if (p.sums) p.sums += origin;
        if constexpr (P::kInputs > 0) p.first_batch = batch, p.first_row = row, p.first_column = column >> P::kPaired;
        p.given.batch = least(slab.batch(), whole.batch() - batch);
        p.given.m = least(slab.m(), whole.m() - row), p.given.n = least(slab.n(), whole.n() - column);
        if (row != column || p.m() < whole.m() || p.n() < whole.n()) p.move_diagonal(int(row - column));
        if (!p.tiles()) continue;
        Workspace w = parts;
        if (packs_once(p)) w.b = w.a;
        if (P::kStreamK && p.tiles() != slab.tiles()) w.last_wave = {p.tiles(), p.steps()};  // none is cut
        queue.follows_kernel = false;  // the slab before must be done with the workspace
        queue_packing(queue, p, w, ready_a, ready_b || packs_once(p));
        queue_multiply(queue, p, w);
        queue_reduction(queue, p, w.partials);
        if constexpr (P::kScaled) queue_repair(queue, p, w);
      }
  // The three passes add hi*lo and lo*hi in one order on both sides of the diagonal, so x @ x.T would differ from its
  // transpose in the last bit. So it would where stream-K cuts the tiles of one side.
  constexpr bool kUneven = (P::kPasses == 3 || P::kStreamK) && !P::kComplex;
  queue_other_half<kUneven && (P::kM == P::kN || P::kM == kAny || P::kN == kAny)>(queue, whole);
  return queue.failure;
}

}  // namespace gemmsmith
