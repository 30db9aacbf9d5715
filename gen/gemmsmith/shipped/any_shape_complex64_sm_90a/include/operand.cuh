// One matrix of A or B, seen as lines (rows of A, columns of B) of k terms each.
#pragma once
#include "embedding.h"
#include "float32.cuh"

namespace gemmsmith {

// Four values from `from` on, `stride` apart, of which `count` exist. The others read as zero.
template <typename Source, typename Place, typename Stride>
__device__ inline typename Source::Quad gather_quad(const Source& source, Place from, Stride stride, int count) {
  const auto one = [&](int i) { return i < count ? source.load(from + i * stride) : typename Source::Element{}; };
  return Source::Format::quad_of(one(0), one(1), one(2), one(3));
}

template <typename Stored, bool kLayout>
struct Operand {
  using Format = Stored;
  using Element = typename Format::Element;
  using Quad = typename Format::Quad;
  using Place = const Element*;
  static constexpr bool kKMajor = kLayout;  // a line's terms are neighbours in memory
  const Element* data;
  int64_t ld;
  int lines;
  bool in_quads;  // every stored row is made of whole, aligned quads

  HOST_DEVICE Place at(int line, int k) const { return data + (kKMajor ? line * ld + k : k * ld + line); }
  HOST_DEVICE const Element* from_line(int line) const { return at(line, 0); }
  HOST_DEVICE int64_t offset(int rows, int columns) const { return rows * ld + columns; }  // as stored
  __device__ int64_t along(int terms) const { return kKMajor ? terms : terms * ld; }

  // kOnce spares the caches.
  template <bool kOnce = false>
  __device__ Element load(Place from) const { return kOnce ? __ldcs(from) : __ldg(from); }

  // Calls work(load), where load(from, count) gives four neighbours in a stored row, of which `count` exist.
  // Alignment is asked about once for all of work's loads.
  template <bool kOnce = false, typename Work>
  __device__ __forceinline__ void with_loader(Work work) const {
    if (!in_quads) return work([this](Place from, int count) { return gather_quad(*this, from, 1, count); });
    work([](Place from, int count) {
      const Quad* whole = reinterpret_cast<const Quad*>(from);
      return count <= 0 ? Quad{} : kOnce ? __ldcs(whole) : __ldg(whole);
    });
  }
};

// The same for the k-major B of a gated pair, whose lines may lie in two weights. Kernels step over lines in twos.
template <typename Stored>
struct PairedOperand : Operand<Stored, true> {
  using Place = const typename Stored::Element*;
  int64_t gap;

  HOST_DEVICE Place at(int line, int k) const { return this->data + offset(line, k); }
  HOST_DEVICE Place from_line(int line) const { return at(line, 0); }
  HOST_DEVICE int64_t offset(int rows, int columns) const { return column_offset(rows, this->ld, gap) + columns; }
};

// The same for the real matrix that stands for a complex one, but lies nowhere in memory.
template <bool kIsA, bool kLayout>
struct EmbeddedOperand {
  using Format = Float32;
  using Element = float;
  using Quad = float4;
  struct Place {
    int row, column;  // as it would be stored
    __device__ Place operator+(Place by) const { return {row + by.row, column + by.column}; }
    __device__ friend Place operator*(int times, Place by) { return {times * by.row, times * by.column}; }
  };
  static constexpr bool kKMajor = kLayout;
  const float* data;
  int64_t ld;
  int lines;
  bool in_quads;
  unsigned signs;

  __device__ Place at(int line, int k) const { return kKMajor ? Place{line, k} : Place{k, line}; }
  HOST_DEVICE const float* from_line(int line) const { return data + embedding().index(line, 0); }
  __device__ Place offset(int rows, int columns) const { return {rows, columns}; }
  __device__ Place along(int terms) const { return at(0, terms); }

  template <bool kOnce = false>  // of no use, since each cache line is read twice
  __device__ float load(Place from) const {
    const int line = kKMajor ? from.row : from.column, k = kKMajor ? from.column : from.row;
    return embedding().signed_as(__ldg(data + embedding().index(line, k)), line, k);
  }

  template <bool kOnce = false, typename Work>
  __device__ __forceinline__ void with_loader(Work work) const {
    if (kIsA || !in_quads)
      return work([this](Place from, int count) { return gather_quad(*this, from, Place{0, 1}, count); });
    work([this](Place from, int count) {
      if (count <= 0) return Quad{};
      const int odd = from.row & 1;
      const Quad x = __ldg(reinterpret_cast<const Quad*>(data + (from.row >> 1) * ld + from.column));
      const auto term = [&](float value, int column) {
        return embedding().signed_as(value, kKMajor ? odd : column, kKMajor ? column : odd);
      };
      return Quad{term(odd ? x.y : x.x, 0), term(odd ? x.x : x.y, 1),
                  term(odd ? x.w : x.z, 0), term(odd ? x.z : x.w, 1)};
    });
  }

 private:
  HOST_DEVICE Embedding<kIsA> embedding() const { return {kKMajor, ld, signs}; }
};

}  // namespace gemmsmith
