// The 16-bit formats. Their elements are handled as bits, and Casts says what those mean.
#pragma once
#include <cuda_runtime.h>
#include <stdint.h>

namespace gemmsmith {

template <typename Casts>
struct SixteenBits {
  using Element = uint16_t;
  using Quad = uint2;  // four elements

  __device__ static float widen(Element x) { return Casts::widen(x); }
  __device__ static uint32_t narrow_pair(float x, float y) {
    const auto pair = Casts::narrow(x, y);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  __device__ static Element narrow(float x) { return Element(narrow_pair(x, 0.f)); }
  __device__ static Element load(const Element* from) { return __ldg(from); }
  __device__ static Quad quad_of(Element x, Element y, Element z, Element w) {
    return {x | uint32_t(y) << 16, z | uint32_t(w) << 16};
  }
  __device__ static Quad narrow(const float (&x)[4]) { return {narrow_pair(x[0], x[1]), narrow_pair(x[2], x[3])}; }
  __device__ static void widen(Quad quad, float* x) {
    x[0] = widen(quad.x), x[1] = widen(quad.x >> 16), x[2] = widen(quad.y), x[3] = widen(quad.y >> 16);
  }
};

}  // namespace gemmsmith
