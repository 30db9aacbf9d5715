// A complex product as a real one. A and C are read as they lie, with two floats an entry. An entry x + iy of B stands
// for two terms in each of two columns:
//
//                  real   imaginary   (the column)
//     real           x        y
//     imaginary     -y        x
//     (the term)
//
// Conjugates of either operand only change these signs.
#pragma once
#include "product.h"

namespace gemmsmith {

// A bit for each cell of that table, row after row.
HOST_DEVICE inline unsigned embedded_signs(bool conjugate_a, bool conjugate_b) {
  return conjugate_b << 1 | (conjugate_a == conjugate_b) << 2 | conjugate_a << 3;
}

template <bool kIsA>
struct Embedding {
  bool k_major;
  int64_t ld;  // floats from one stored row to the next
  unsigned signs;

  HOST_DEVICE int64_t index(int line, int k) const {
    if (kIsA) return k_major ? line * ld + k : (k >> 1) * ld + 2 * int64_t(line) + (k & 1);
    return k_major ? (line >> 1) * ld + (k ^ (line & 1)) : (k >> 1) * ld + (line ^ (k & 1));
  }

  // The term, from the float at its index.
  HOST_DEVICE float signed_as(float x, int line, int k) const {
    return !kIsA && signs >> (2 * (k & 1) + (line & 1)) & 1 ? -x : x;
  }
};

}  // namespace gemmsmith
