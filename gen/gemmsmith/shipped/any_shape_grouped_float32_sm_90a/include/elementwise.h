// The operands of an epilogue, and the functions that its steps call. For the GPU and the CPU alike.
#pragma once
#include <math.h>
#include <string.h>

#include "product.h"

namespace gemmsmith {

template <typename To, typename From>
DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// To the nearest bfloat16.
DEVICE float to_brain(float x) {
  const uint32_t bits = same_bits<uint32_t>(x);
  return x != x ? NAN : same_bits<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

struct Brain {
  uint16_t bits;
  DEVICE static Brain of(float x) { return {uint16_t(same_bits<uint32_t>(to_brain(x)) >> 16)}; }
  DEVICE explicit operator float() const { return same_bits<float>(uint32_t(bits) << 16); }
};

struct Half {
  uint16_t bits;
#ifdef __CUDACC__
  DEVICE static Half of(float x) {
    Half half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
    return half;
  }
  DEVICE explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
#else
  static Half of(float x) {
    const int sign = signbit(x) << 15, exponent = ilogbf(fmaxf(fabsf(x), 0x1p-14f));
    if (!(fabsf(x) < 65520.f)) return {uint16_t(sign | (x != x ? 0x7e00 : 0x7c00))};
    return {uint16_t(sign + ((exponent + 14) << 10) + int(rintf(ldexpf(fabsf(x), 10 - exponent))))};
  }
  explicit operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return copysignf(exponent < 31 ? finite : fraction ? NAN : INFINITY, bits >> 15 ? -1.f : 1.f);
  }
#endif
};

DEVICE float to_half(float x) { return float(Half::of(x)); }

// As in GELU. On a GPU it has half of erff's instructions: the polynomial is a fit of log2 erfc, which leaves that off
// by 6e-8, and falls without end.
DEVICE float one_plus_erf(float x) {
#ifdef __CUDACC__
  constexpr float kLogTail[] = {-3.75127602e-5f, 3.88362823e-4f, -1.3266264e-3f, -1.00627542e-3f,
                                2.84277275e-2f,  -0.148548618f,  -0.918404698f,  -1.6279093f};
  float tail = kLogTail[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) tail = fmaf(tail, fabsf(x), kLogTail[i]);
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(tail) : "f"(tail * fabsf(x)));
  return x < 0.f ? tail : 2.f - tail;
#else
  return 1.f + erff(x);
#endif
}

// With the divisor's sign.
DEVICE float floored_remainder(float x, float y) {
  const float rest = fmodf(x, y);
  return rest != 0.f && (rest < 0.f) != (y < 0.f) ? rest + y : rest;
}

// Neighbours that are read or written at once.
template <typename Value, int kCount>
struct alignas(sizeof(Value) * kCount) Run {
  Value values[kCount];
};

template <int kCount, typename Value>
DEVICE Run<Value, kCount> load_run(const Value* from) {
  using Whole = Run<Value, kCount>;
#ifdef __CUDACC__  // as read-only, so that it need not wait for the stores before it
  if constexpr (sizeof(Whole) == 16) return same_bits<Whole>(__ldg(reinterpret_cast<const uint4*>(from)));
  else if constexpr (sizeof(Whole) == 8) return same_bits<Whole>(__ldg(reinterpret_cast<const uint2*>(from)));
  else if constexpr (sizeof(Whole) == 4) return same_bits<Whole>(__ldg(reinterpret_cast<const uint32_t*>(from)));
  else if constexpr (sizeof(Whole) == 2) return same_bits<Whole>(__ldg(reinterpret_cast<const uint16_t*>(from)));
  else return same_bits<Whole>(__ldg(reinterpret_cast<const uint8_t*>(from)));
#else
  Whole whole;
  memcpy(&whole, from, sizeof(Whole));
  return whole;
#endif
}

constexpr int kAlongBatch = 4, kAlongM = 2, kAlongN = 1;

// Operand number kIndex. It is dense, and has only those axes of C along which it varies.
template <int kIndex, typename Stored, int kAxes>
struct Input {
  using Value = Stored;
  static constexpr int kNumber = kIndex;
  static constexpr bool kByRow = kAxes & kAlongM, kByColumn = kAxes & kAlongN;

  template <int kInputs>
  DEVICE static const Value* at(const Inputs<kInputs>& from, int batch, int row, int column) {
    int64_t index = kAxes & kAlongBatch ? from.first_batch + batch : 0;
    if (kAxes & kAlongM) index = index * from.rows + from.first_row + row;
    if (kAxes & kAlongN) index = index * from.columns + from.first_column + column;
    return static_cast<const Value*>(from.inputs[kIndex]) + index;
  }

  // Its values for kCount neighbouring outputs, of which the first is at a multiple of kCount.
  template <int kCount, int kInputs>
  DEVICE static void load(const Inputs<kInputs>& from, int batch, int row, int column, float (*to)[kInputs]) {
    constexpr int kLoaded = kAxes & kAlongN ? kCount : 1;
    const auto run = load_run<kLoaded>(at(from, batch, row, column));
    for (int i = 0; i < kCount; ++i) to[i][kIndex] = float(run.values[i % kLoaded]);
  }
};

// The operands' values at kCount outputs of one row, and the epilogue on them.
template <typename P, int kCount, bool kMayBeNull = false>
struct InputValues {
  float values[kCount][P::kInputs + !P::kInputs] = {};

  // Loads the operands that vary by row, or else the others. Output i is at column + i * kStep, if bit i of `mask` is
  // set. `together` says that all are there, side by side and aligned.
  template <bool kByRow, int kStep = 1>
  DEVICE void load(const P& p, int batch, int row, int column, unsigned mask, bool together, int skipped = -1) {
    if constexpr (P::kInputs > 0) {
      P::each_input([&](auto input) {
        using Operand = decltype(input);
        if (Operand::kByRow != kByRow || Operand::kNumber == skipped) return;
        if (kMayBeNull && !p.inputs[Operand::kNumber]) return;
        if (together) return Operand::template load<kCount>(p, batch, row, column, values);
        for (int i = 0; i < kCount; ++i)
          if (mask >> i & 1) Operand::template load<1>(p, batch, row, column + i * kStep, values + i);
      });
    }
  }

  DEVICE void load_all(const P& p, int batch, int row, int column, int skipped = -1) {
    load<false>(p, batch, row, column, 0, true), load<true>(p, batch, row, column, 0, true, skipped);
  }
};

}  // namespace gemmsmith
