// The exact GELU, x * Phi(x), on a CPU's vectors. erff takes one value at a time, and as long as hundreds of terms.
#pragma once

namespace gemmsmith {

// The highest power's coefficient comes first.
template <typename Vector, int kCount>
Vector polynomial(Vector x, const float (&coefficients)[kCount]) {
  Vector y = {};
  for (const float coefficient : coefficients) y = y * x + coefficient;
  return y;
}

// The polynomials are fits: of log2 Phi(-t) up to kFar, which leaves Phi off by 4e-8, and of 2^t for |t| <= 1/2.
template <typename Vector>
Vector gelu(Vector x) {
  constexpr float kFar = 6.f;
  constexpr float kLogTail[] = {-1.44121896e-6f, 2.3489858e-5f, -1.15190516e-4f, -2.95565173e-4f, 7.25068338e-3f,
                                -5.26092686e-2f, -0.459177405f, -1.15110791f,    -1.f};
  constexpr float kPower[] = {1.536333e-4f, 1.33947493e-3f, 9.61836521e-3f, 5.55034205e-2f,
                              0.240226492f, 0.693147182f,   1.f};
  using Integers = decltype(x < x);
  const Vector size = x < 0.f ? -x : x, zero = {};
  const Vector exponent = polynomial(size < kFar ? size : zero, kLogTail);
  const Integers whole = __builtin_convertvector(exponent - 0.5f, Integers);
  const Vector power = polynomial(exponent - __builtin_convertvector(whole, Vector), kPower);
  const Vector tail = size < kFar ? power * Vector((whole + 127) << 23) : zero;
  return x * (x < 0.f ? tail : 1.f - tail);
}

}  // namespace gemmsmith
