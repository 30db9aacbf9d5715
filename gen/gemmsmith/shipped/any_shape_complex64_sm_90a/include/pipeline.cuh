// The whole call of a tensor-core kernel: pack, multiply, add the slices, repair.
#pragma once
#include <pthread.h>
#include <stdio.h>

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
  const int64_t values = int64_t(Side::matrices(p)) * Side::source(p, 0).lines * p.k();
  return possible ? Side::block_bytes(p) + Side::line_bytes(p) + record_bytes(values) : 0;
}

// Has the operand packed into the memory that the call gives for it, if it gives any and may use it.
template <bool kIsA, typename P>
Kept<Side<P, kIsA>> keep(const Call& call, const P& p, Packed& packed) {
  using S = Side<P, kIsA>;
  static uint64_t calls = 0;
  char* memory = static_cast<char*>(kIsA ? call.packed_a : call.packed_b);
  if (!memory || !kept_bytes<S>(p)) return {};
  packed.blocks = reinterpret_cast<uint4*>(memory);
  packed.lines = reinterpret_cast<Line*>(memory += S::block_bytes(p));
  const Change change = {reinterpret_cast<uint64_t*>(memory + S::line_bytes(p)), ++calls};
  return {stored<kIsA, typename Kept<S>::Bits>(p, call), change, bool(kIsA ? call.reuse_a : call.reuse_b)};
}

// Threads on one stream share a packed copy, so no call may be queued between another's check and its packing.
template <typename P>
struct KeptLock {
  static inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;  // <mutex> is slow to compile
  const bool held;

  explicit KeptLock(const Call& call) : held((call.packed_a || call.packed_b) && !pthread_mutex_lock(&mutex)) {}
  ~KeptLock() {
    if (held) pthread_mutex_unlock(&mutex);
  }
};

// Why a call failed that had begun to write C.
template <typename P>
const char* late_failure(const P& p, const char* failure) {
  if constexpr (P::kExtras) {
    static thread_local char text[256];
    if (p.addend == p.c) return snprintf(text, sizeof(text), "%s, and %s", failure, kOverwritten), text;
  }
  return failure;
}

template <typename P, typename Multiply>
const char* queue_pipeline(const Call& call, Multiply queue_multiply) {
  const P whole(call), slab = largest_slab(whole);
  Workspace parts = {};
  lay_out(slab, call.workspace, parts);
  parts.a.doubt_each = doubt_each<SideA<P>>(whole), parts.b.doubt_each = doubt_each<SideB<P>>(whole);
  const KeptLock<P> lock(call);
  const auto kept_a = keep<true>(call, whole, parts.a);
  const auto kept_b = keep<false>(call, whole, parts.b);
  if (SideA<P>::kMeanwhile ? bool(kept_a) : bool(kept_b)) parts.progress = nullptr;
  Queue queue(call.stream, int(call.device));
  bool wrote = false;
  for (int64_t batch = 0; batch < whole.batch(); batch += slab.batch())
    for (int64_t row = 0; row < whole.m(); row += slab.m())
      for (int64_t column = 0; column < whole.n(); column += slab.n()) {
        const int64_t origin = batch * whole.c_step() + row * whole.ldc() + column;
        P p = whole;
        p.a = whole.operand_a(batch).from_line(row), p.b = whole.operand_b(batch).from_line(column);
        p.c += origin >> p.halves();
        if (p.bias) p.bias += column;
        if constexpr (P::kExtras) p.addend = p.addend ? p.addend_at(batch, row, column) : nullptr;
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
        queue_packing(queue, p, w, kept_a, kept_b);
        queue_multiply(queue, p, w);
        if constexpr (P::kExtras && P::kScaled) queue_reduction(queue, p, w.partials, w.marks);
        else queue_reduction(queue, p, w.partials);
        wrote |= !queue.failure;
        if constexpr (P::kScaled) queue_repair(queue, p, w);
      }
  // The three passes add hi*lo and lo*hi in one order on both sides of the diagonal, so x @ x.T would differ from its
  // transpose in the last bit. So it would where stream-K cuts the tiles of one side.
  constexpr bool kUneven = (P::kPasses == 3 || P::kStreamK) && !P::kComplex;
  queue_other_half<kUneven && (P::kM == P::kN || P::kM == kAny || P::kN == kAny)>(queue, whole);
  if (queue.failure) kept_a.forget(queue), kept_b.forget(queue);
  return queue.failure && wrote ? late_failure(whole, queue.failure) : queue.failure;
}

}  // namespace gemmsmith
