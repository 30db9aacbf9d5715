// A call, seen through what its kernel knows at compile time.
#pragma once
#include <stdint.h>

#include "call.h"

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#define DEVICE __device__ __forceinline__
#pragma nv_diag_suppress 177  // the headers hold constants that one kernel or another does not use
#else
#define HOST_DEVICE
#define DEVICE inline
#endif

namespace gemmsmith {

constexpr int kAny = -1;  // in place of a size or stride that the call gives

HOST_DEVICE constexpr int ceil_div(int size, int step) { return int((unsigned(size) + step - 1) / step); }

template <typename Number>
HOST_DEVICE constexpr Number known_or(Number known, Number given) { return known == kAny ? given : known; }

template <typename A, typename B, typename C>
struct Formats {
  using FormatA = A;
  using FormatB = B;
  using Format = C;  // also of the bias
  using Element = typename C::Element;
};

// Which of C's entries are multiplied, where the call allows it. Of a symmetric C, those of the lower triangle.
enum class Structure { kFull, kSymmetric, kUpper, kLower };

struct Span {
  int first, end;
};

// The operands of an epilogue, for a C of `rows` x `columns`, of which a kernel may be working on a later part.
template <int kCount>
struct Inputs {
  const void* inputs[kCount];
  int rows, columns, first_batch = 0, first_row = 0, first_column = 0;

  Inputs(const Call& call, int64_t width) : rows(int(call.m)), columns(int(width)) {
    for (int i = 0; i < kCount; ++i) inputs[i] = call.operands ? call.operands[i] : nullptr;
  }
};

template <>
struct Inputs<0> {
  Inputs(const Call&, int64_t) {}
};

// The two weights of a gated pair, where they lie apart. Whichever is first in memory stands for B's even columns,
// since TMA has no negative strides. If that is the second weight, the epilogue exchanges the two sums of each pair.
template <bool kPaired>
struct Halves {
  int64_t gap;  // elements from the first to the second, or 0 if B is one matrix
  bool exchanged;

  Halves(const Call& call, int64_t element_bytes) {
    const int64_t bytes = call.b_odd ? int64_t(intptr_t(call.b_odd) - intptr_t(call.b)) : 0;
    exchanged = bytes < 0, gap = (exchanged ? -bytes : bytes) / element_bytes;
  }
};

template <>
struct Halves<false> {
  static constexpr int64_t gap = 0;
  static constexpr bool exchanged = false;
  Halves(const Call&, int64_t) {}
};

enum class Rectifier { kNone, kRelu, kGelu };

// What a library's kernel also takes: C = rectifier(alpha * sums + beta * addend + bias), with strides of its own.
template <typename Element, bool kWanted>
struct Extras {
  const Element* addend = nullptr;  // it may be C, so an output is written only once
  int64_t addend_step = 0, addend_row = 0, addend_column = 0;
  float alpha = 1.f, beta = -0.f;  // adding -0 changes no bit
  Rectifier rectifier = Rectifier::kNone;
  bool has_extras = false;  // beside the strides
  bool c_in_quads, c_is_orderly;  // the second: also, each matrix lies after the one before, as TMA wants

  explicit Extras(const Call& call) {
    const int64_t strides = call.extras ? call.ldc | call.c_step : 0;
    c_in_quads = (call.n | strides) % 4 == 0 && uintptr_t(call.c) % (4 * sizeof(Element)) == 0;
    c_is_orderly = c_in_quads && (!call.extras || call.c_step >= call.m * call.ldc);
    if (!call.extras) return;
    alpha = float(call.alpha), rectifier = Rectifier(call.rectifier);
    if (call.addend && call.beta != 0) addend = static_cast<const Element*>(call.addend), beta = float(call.beta);
    addend_step = call.addend_step, addend_row = call.addend_row, addend_column = call.addend_column;
    has_extras = addend || alpha != 1.f || rectifier != Rectifier::kNone;
  }

  HOST_DEVICE const Element* addend_at(int64_t batch, int64_t row, int64_t column) const {
    return addend + batch * addend_step + row * addend_row + column * addend_column;
  }
};

template <typename Element>
struct Extras<Element, false> {
  static constexpr bool has_extras = false;
  explicit Extras(const Call&) {}
};

// Elements from B's column 0 to a column, where one is `ld` after the one before it in its own weight.
HOST_DEVICE inline int64_t column_offset(int column, int64_t ld, int64_t gap) {
  return gap ? (column >> 1) * ld + (column & 1) * gap : column * ld;
}

template <int kCount>
DEVICE void exchange_pairs(float (&sums)[kCount], bool wanted) {
  for (int i = 0; i < kCount; i += 2) {
    const float even = sums[i], odd = sums[i + 1];
    sums[i] = wanted ? odd : even, sums[i + 1] = wanted ? even : odd;
  }
}

// A complex product is seen as a real one with twice the columns and terms: see embedding.h.
template <typename Spec>
struct Product : Spec, Inputs<Spec::kInputs>, Halves<Spec::kPaired>, Extras<typename Spec::Element, Spec::kExtras> {
  using Element = typename Spec::Element;
  static constexpr int kParts = 1 + Spec::kComplex;
  const typename Spec::FormatA::Element* a;
  const typename Spec::FormatB::Element* b;
  const Element* bias;
  Element *c, *sums;
  bool activate, symmetric, conjugate_a, conjugate_b;
  int diagonal = 0;  // the column in which row 0 meets it, since this may be a part of C
  struct {
    int batch, m, n, k;
    int64_t lda, ldb, ldc, a_step, b_step, c_step;
  } given;

  explicit Product(const Call& call)
      : Inputs<Spec::kInputs>(call, call.n >> Spec::kPaired),
        Halves<Spec::kPaired>(call, sizeof(*b)),
        Extras<Element, Spec::kExtras>(call),
        a(static_cast<decltype(a)>(call.a)),
        b(static_cast<decltype(b)>(this->exchanged ? call.b_odd : call.b)),
        bias(static_cast<const Element*>(call.bias)),
        c(static_cast<Element*>(call.c)),
        sums(static_cast<Element*>(call.sums)),
        activate(call.activate),
        symmetric(call.symmetric && !Spec::kComplex),
        conjugate_a(call.conjugate_a),
        conjugate_b(call.conjugate_b),
        given{int(call.batch), int(call.m), int(kParts * call.n), int(kParts * call.k),
              kParts * call.lda, kParts * call.ldb, kParts * call.n,
              kParts * call.a_step, kParts * call.b_step, kParts * call.m * call.n} {
    if constexpr (Spec::kExtras) {
      if (call.extras) given.ldc = call.ldc, given.c_step = call.c_step;
      if (this->addend) symmetric = false;
    }
  }

  // Null, or why the call cannot be made.
  static const char* refusal(const Call& call) {
    const bool too_long = Spec::kComplex && (call.n > 1e9 || call.k > 1e9);
    return too_long ? "a complex n or k is past the limit of 1000000000" : nullptr;
  }

  // Whether C's rows are whole, aligned fours.
  HOST_DEVICE bool rows_in_quads() const {
    if constexpr (Spec::kExtras) return this->c_in_quads;
    else return ldc() % 4 == 0;
  }

  // Whether this call makes one output of two sums. An index into the sums, shifted by it, is one into C.
  HOST_DEVICE bool halves() const { return Spec::kPaired && activate; }

  // Whether this call multiplies only a triangle.
  HOST_DEVICE bool skips() const {
    return Spec::kStructure == Structure::kSymmetric ? symmetric : Spec::kStructure != Structure::kFull && activate;
  }

  // Of the tiles in row number `row` of tiles, those that touch that triangle. Both ends grow with the row.
  template <int kRows, int kColumns>
  HOST_DEVICE Span live_tiles(int row) const {
    const auto within = [&](int64_t column) { return int(column < 0 ? 0 : column < n() ? column : n()); };
    const int across = ceil_div(n(), kColumns), top = row * kRows, bottom = m() - top < kRows ? m() : top + kRows;
    if (Spec::kStructure != Structure::kUpper) return {0, ceil_div(within(int64_t(bottom) + diagonal), kColumns)};
    const int left = within(int64_t(top) + diagonal);
    return {left < n() ? left / kColumns : across, across};
  }

  HOST_DEVICE int batch() const { return known_or(Spec::kBatch, given.batch); }
  HOST_DEVICE int m() const { return known_or(Spec::kM, given.m); }
  HOST_DEVICE int n() const { return known_or(Spec::kN, given.n); }
  HOST_DEVICE int k() const { return known_or(Spec::kK, given.k); }
  // Elements from one stored row to the next (ld), and from one matrix of the batch to the next (step).
  HOST_DEVICE int64_t lda() const { return known_or(Spec::kLda, given.lda); }
  HOST_DEVICE int64_t ldb() const { return known_or(Spec::kLdb, given.ldb); }
  HOST_DEVICE int64_t ldc() const { return known_or(Spec::kLdc, given.ldc); }
  HOST_DEVICE int64_t a_step() const { return known_or(Spec::kAStep, given.a_step); }
  HOST_DEVICE int64_t b_step() const { return known_or(Spec::kBStep, given.b_step); }
  HOST_DEVICE int64_t c_step() const { return known_or(Spec::kCStep, given.c_step); }
};

}  // namespace gemmsmith
