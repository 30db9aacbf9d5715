// The operands as the tensor cores read them, and the workspace that holds them. They come in k-blocks of 128 bytes
// a line: 32 hi halves and then 32 lo halves for three passes, 64 halves for one, or 32 floats that are not yet split.
#pragma once
#include <type_traits>

#include "output.cuh"

namespace gemmsmith {

// What packing learns about one slice of one line.
struct alignas(8) Line {
  uint32_t peak;  // the bits of the largest magnitude
  int lossy;      // how many values lost bits to underflow
};

struct Packed {
  uint4* blocks;  // [matrix][slice][line][k-block][8]
  Line* lines;    // [matrix][slice][line]
};

struct Workspace {
  Packed a, b;
  float* partials;
  uint32_t* marks;   // [patch][row][word]: one bit an output, in patches of kPatch x kPatch
  uint32_t* flags;   // [patch]: whether any of its bits is set
  float doubt_each;  // what one lossy value adds to its line's doubt
};

constexpr int kPatch = 128, kPatchWords = kPatch * kPatch / 32;

template <typename P>
HOST_DEVICE inline int64_t patch_count(const P& p) {
  return int64_t(p.batch()) * ceil_div(p.m(), kPatch) * ceil_div(p.n(), kPatch);
}

template <typename Problem, bool kIsA>
struct Side {
  using P = Problem;
  using Source = std::conditional_t<kIsA, typename P::A, typename P::B>;
  static constexpr bool kPacked = kIsA ? P::kPackA : P::kPackB;
  static constexpr bool kClearsMarks = P::kScaled && kIsA == P::kPackA;  // the side that is packed last

  HOST_DEVICE static Source source(const P& p, int matrix) {
    if constexpr (kIsA) return p.operand_a(matrix);
    else return p.operand_b(matrix);
  }
  HOST_DEVICE static Packed packed(const Workspace& w) { return kIsA ? w.a : w.b; }
  HOST_DEVICE static int64_t step(const P& p) { return kIsA ? p.a_step() : p.b_step(); }
  HOST_DEVICE static int matrices(const P& p) { return step(p) ? p.batch() : 1; }
  static int64_t packed_lines(const P& p) { return kPacked * int64_t(matrices(p)) * p.slices() * source(p, 0).lines; }

  // Which of its matrices a tile reads. Each slice of a packed operand is a matrix of its own.
  __device__ static int matrix(const P& p, const Tile& tile) {
    const int matrix = step(p) ? tile.batch : 0;
    return kPacked ? matrix * p.slices() + tile.slice : matrix;
  }
};
template <typename P>
using SideA = Side<P, true>;
template <typename P>
using SideB = Side<P, false>;

// An operand as matrices of stored values, packed or where it lies.
template <typename Side>
struct Feed {
  using P = typename Side::P;
  using Value = std::conditional_t<Side::kPacked, uint16_t, typename P::Element>;
  static constexpr bool kKMajor = Side::kPacked || Side::Source::kKMajor;
  static constexpr int kBlockValues = 128 / sizeof(Value);  // a line's share of a k-block
  const Value* data;
  int matrices, lines;
  int64_t length;       // a line's values
  int64_t pitch, step;  // from one stored row to the next, and from one matrix to the next

  HOST_DEVICE Feed(const P& p, const Workspace& w) {
    const auto source = Side::source(p, 0);
    data = Side::kPacked ? reinterpret_cast<const Value*>(Side::packed(w).blocks)
                         : reinterpret_cast<const Value*>(source.data);
    matrices = Side::matrices(p) * (Side::kPacked ? p.slices() : 1);
    lines = source.lines;
    length = Side::kPacked ? int64_t(p.steps()) * kBlockValues : p.k();
    pitch = Side::kPacked ? length : source.ld;
    step = Side::kPacked ? pitch * lines : Side::step(p);
  }

  HOST_DEVICE bool aligned() const { return (pitch | step) * sizeof(Value) % 16 == 0; }
  __device__ static int first_value(const P& p, const Tile& tile) {
    return Side::kPacked ? 0 : tile.slice * p.steps() * kBlockValues;
  }
};

// Lays the workspace out from `memory` on, and returns its size.
template <typename P>
int64_t lay_out(const P& p, void* memory, Workspace& w) {
  int64_t bytes = 0;
  const auto take = [&](auto*& part, int64_t size) {
    part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(reinterpret_cast<uintptr_t>(memory) + bytes);
    bytes += (size + 255) / 256 * 256;
  };
  const int64_t a_lines = SideA<P>::packed_lines(p), b_lines = SideB<P>::packed_lines(p);
  take(w.a.blocks, a_lines * p.steps() * 128), take(w.b.blocks, b_lines * p.steps() * 128);
  take(w.partials, partial_bytes(p));
  if (P::kScaled) {
    take(w.a.lines, a_lines * sizeof(Line)), take(w.b.lines, b_lines * sizeof(Line));
    take(w.marks, patch_count(p) * kPatchWords * 4), take(w.flags, patch_count(p) * 4);
  }
  return bytes;
}

}  // namespace gemmsmith
