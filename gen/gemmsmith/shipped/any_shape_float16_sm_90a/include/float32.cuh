// A format says how values are loaded and stored. Sums are always float32.
#pragma once
#include <cuda_runtime.h>

namespace gemmsmith {

struct Float32 {
  using Element = float;
  using Quad = float4;  // four elements

  __device__ static float widen(Element x) { return x; }
  __device__ static Element narrow(float x) { return x; }
  __device__ static Element load(const Element* from) { return __ldg(from); }
  __device__ static Quad quad_of(Element x, Element y, Element z, Element w) { return {x, y, z, w}; }
  __device__ static Quad narrow(const float (&x)[4]) { return {x[0], x[1], x[2], x[3]}; }
  __device__ static void widen(Quad quad, float* x) { x[0] = quad.x, x[1] = quad.y, x[2] = quad.z, x[3] = quad.w; }
};

}  // namespace gemmsmith
