// C = 8205x5921 @ (2949x5921).T in float32, for sm_90a.
//
// Template: cuda/wgmma.cu.j2
// Config:   wgmma block_m=128 block_n=128 stages=6 cluster=1 promote_every=4 raster=4 split_k=1 direct=0 overlap=1
// Command:  gemmsmith tune 8205x2949 2949x5921 --name irregular --device cuda --trials 32 --seed 0
//
// float32 on FP16 tensor cores, in four steps:
//  1. Pack. Each line (a row of A, a column of B) is scaled by a power of two that suits its largest value.
//     Each value is split into two halves, hi = half(x) and lo = half((x - hi) * 2^11). Together they hold 22 bits
//     and a sign each, so these conversions are no drop to half precision.
//  2. Multiply. hi*hi is summed apart from hi*lo + lo*hi. Tensor cores truncate as they accumulate, so short runs of
//     the first are added up in ordinary float32. The split and this promotion are Ootomo and Yokota's (2022).
//  3. Doubt. Values far below their line's peak lose bits in FP16. How many there are bounds the harm to
//     each output. An output that is too small for that bound, or that met an Inf or NaN, is marked.
//  4. Repair. Marked outputs are summed again in plain float32, without waiting for the host.
//
// The multiplying kernel is persistent. In each block one thread feeds a ring of k-blocks by TMA, and each of the
// other warpgroups sums 64 rows of the tile with wgmma. The blocks of a cluster lie along M and share their B tile.

#include <cuda.h>
#include <cuda_runtime.h>
#include <stdint.h>
#include <type_traits>
#include <cuda_fp16.h>

#pragma nv_diag_suppress 177  // the shared parts hold helpers that this kernel may not use

// Only the two entry points are exported. Many libraries with these same names live in one process.
#pragma GCC visibility push(hidden)
namespace {

using Element = float;
using Quad = float4;  // four elements

__device__ inline float widen(Element x) { return x; }
__device__ inline Element narrow(float x) { return x; }
__device__ inline Element load(const Element* from) { return __ldg(from); }
__device__ inline Quad quad_of(Element x, Element y, Element z, Element w) { return {x, y, z, w}; }
__device__ inline Quad narrow(const float (&x)[4]) { return {x[0], x[1], x[2], x[3]}; }
__device__ inline void widen(Quad quad, float* x) { x[0] = quad.x, x[1] = quad.y, x[2] = quad.z, x[3] = quad.w; }

// What the caller hands over. Operands are dense and start on 16-byte boundaries.
struct Call {
  void* workspace;
  const Element *a, *b, *bias;  // bias may be null
  Element *c, *sums;            // sums may be null; it receives C before the activation
  void* stream;
  int64_t device, threads, batch, m, n, k, transpose_a, transpose_b, shared_a, shared_b, activate;
};

struct Product {
  const Element *a, *b;
  Element* c;
  static constexpr int batch = 1;
  static constexpr int m = 8205;
  static constexpr int n = 2949;
  static constexpr int k = 5921;
  // Elements from one stored row to the next (ld), and from one matrix of the batch to the next (step).
  static constexpr int64_t lda = 5921;
  static constexpr int64_t ldb = 5921;
  static constexpr int64_t ldc = 2949;
  static constexpr int64_t a_step = 0;
  static constexpr int64_t b_step = 0;
  static constexpr int64_t c_step = 0;
};

Product describe(const Call& call) {
  Product p{call.a, call.b, call.c};
  return p;
}

__host__ __device__ constexpr int ceil_div(int size, int step) { return (size + step - 1) / step; }

// One matrix of A or B, seen as lines (rows of A, columns of B) of k terms each.
template <bool kLayout>
struct Operand {
  static constexpr bool kKMajor = kLayout;  // a line's terms are neighbours in memory
  const Element* data;
  int64_t ld;
  int lines;

  __host__ __device__ const Element* at(int line, int k) const {
    return data + (kKMajor ? line * ld + k : k * ld + line);
  }

  // Four neighbours in memory, of which `count` exist; the others read as zero. kOnce spares the caches.
  template <bool kOnce = false>
  __device__ Quad load_quad(const Element* from, int count) const {
    if (ld % 4 == 0) {
      const Quad* whole = reinterpret_cast<const Quad*>(from);
      return count <= 0 ? Quad{} : kOnce ? __ldcs(whole) : __ldg(whole);
    }
    return gather_quad(from, 1, count);
  }

  __device__ static Quad gather_quad(const Element* from, int64_t stride, int count) {
    const auto one = [&](int i) { return i < count ? load(from + i * stride) : Element{}; };
    return quad_of(one(0), one(1), one(2), one(3));
  }
};

using OperandA = Operand<true>;
using OperandB = Operand<true>;
__host__ __device__ inline OperandA operand_a(const Product& p, int batch) {
  return {p.a + batch * p.a_step, p.lda, p.m};
}
__host__ __device__ inline OperandB operand_b(const Product& p, int batch) {
  return {p.b + batch * p.b_step, p.ldb, p.n};
}

// A call's kernels are launched early: each may start once the one before has said so, and must await that one
// before it touches its results.
__device__ inline void let_next_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Queues work on the caller's stream and keeps the first failure, after which it does nothing.
struct Queue {
  cudaStream_t stream;
  int device;
  const char* failure = nullptr;
  bool follows_kernel = false;

  // Setting the device also binds its context, which a new thread (autograd's, say) does not have yet.
  explicit Queue(const Call& call) : stream(static_cast<cudaStream_t>(call.stream)), device(int(call.device)) {
    check(cudaSetDevice(device));
  }

  void check(cudaError_t status) {
    if (status != cudaSuccess && !failure) failure = cudaGetErrorString(status);
  }

  // How many blocks of this kernel the device holds at once. Also grants the kernel its shared memory.
  template <auto kKernel>
  int resident_blocks(int threads, int smem_bytes) {
    static thread_local int known_device = -1, blocks = 0;
    if (known_device != device && !failure) {
      int units = 0, each = 0;
      check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, smem_bytes));
      check(cudaDeviceGetAttribute(&units, cudaDevAttrMultiProcessorCount, device));
      check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kKernel, threads, smem_bytes));
      blocks = units * each;
      known_device = failure ? -1 : device;
    }
    return blocks;
  }

  template <auto kKernel, typename... Arguments>
  void launch(int blocks, int threads, int smem_bytes, const Arguments&... arguments) {
    if (smem_bytes) resident_blocks<kKernel>(threads, smem_bytes);
    if (failure) return;
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t shape = {dim3(blocks), dim3(threads), size_t(smem_bytes), stream, &early, follows_kernel};
    check(cudaLaunchKernelEx(&shape, kKernel, arguments...));
    follows_kernel = true;
  }
};

// ---- PTX

__device__ inline uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Makes the compiler have a value at this very point: it neither works it out later, nor anything from it earlier.
template <typename Word>
__device__ __forceinline__ Word in_place(Word x) {
  asm volatile("" : "+r"(x));
  return x;
}

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Where a shared variable lies in another block of the cluster.
__device__ inline uint32_t address_in_block(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

__device__ inline uint32_t load_from_block(const uint32_t* pointer, int rank) {
  uint32_t value;
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(value) : "r"(address_in_block(pointer, rank)) : "memory");
  return value;
}

struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __device__ void wait(int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
};

// Copies a box to the same place in the first kBlocks blocks of the cluster, or with 1 to this block.
template <int kBlocks>
__device__ inline void tma_load(void* to, const CUtensorMap& map, Barrier& done, int x, int y, int z) {

  if constexpr (kBlocks == 1) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5}], [%2];"
                 ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z),
                 "h"(uint16_t((1 << kBlocks) - 1)) : "memory");
  }
}
__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

template <int kCount>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

using Sums = float[64];  // a thread's share of 64 x 128

// Keeps the compiler from moving its own use of the sums across this point.
__device__ __forceinline__ void pin(Sums& sums) {
#pragma unroll
  for (int i = 0; i < 64; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
__device__ __forceinline__ void clear(Sums& sums) {
#pragma unroll
  for (int i = 0; i < 64; ++i) sums[i] = 0.f;
}
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

template <bool kAKMajor, bool kBKMajor>
__device__ __forceinline__ void wgmma(Sums& d, uint64_t a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred keep; setp.ne.b32 keep, %64, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, %66, %65, keep, 1, 1, %67, %68; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
        "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]),
        "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]),
        "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]),
        "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
        "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
      : "r"(int(accumulate)), "l"(b), "l"(a), "n"(int(!kAKMajor)), "n"(int(!kBKMajor)));
}

// ---- Tile order

constexpr int kRaster = 4;  // tiles go down this many rows before moving right, to share operands in L2
constexpr int kSplitK = 1;  // slices of k that are summed apart, then added in order

struct Tile {
  int batch, slice, row, column;
};

template <int kRows, int kColumns>
struct Tiles {
  __host__ __device__ static int count(const Product& p) {
    return p.batch * kSplitK * ceil_div(p.m, kRows) * ceil_div(p.n, kColumns);
  }

  __device__ static Tile at(const Product& p, unsigned index) {
    const unsigned down = ceil_div(p.m, kRows), across = ceil_div(p.n, kColumns);
    const unsigned matrix = index / (down * across), inside = index % (down * across);
    const unsigned top = inside / (kRaster * across) * kRaster, place = inside % (kRaster * across);
    const unsigned height = down % kRaster ? min(unsigned(kRaster), down - top) : kRaster;
    return {int(matrix / kSplitK), int(matrix % kSplitK), int((top + place % height) * kRows),
            int(place / height * kColumns)};
  }
};

// How many steps of kStep terms make up a slice. Steps past the end of k add zeros.
template <int kStep>
__host__ __device__ constexpr int slice_steps(int k) { return ceil_div(ceil_div(k, kStep), kSplitK); }

// ---- Output

// Outputs travel in fours: columns `column + i * kStep` of one row. Bit i of a mask says that number i is meant.
template <int kStep>
__device__ inline unsigned inside_mask(const Product& p, int row, int column) {
  if (row >= p.m) return 0;
  if (kStep == 1 && p.ldc % 4 == 0) return column < p.n ? 15 : 0;
  unsigned mask = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) mask |= unsigned(column + i * kStep < p.n) << i;
  return mask;
}

template <int kStep>
__device__ inline void write_four(const Product& p, Element* to, const float (&x)[4], unsigned mask) {
  if (kStep == 1 && p.ldc % 4 == 0 && mask == 15) {
    *reinterpret_cast<Quad*>(to) = narrow(x);
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (mask >> i & 1) to[i * kStep] = narrow(x[i]);
}

// Every whole sum reaches C through here.
template <int kStep>
__device__ inline void finish(const Product& p, int batch, int row, int column, float (&x)[4], unsigned mask) {
  const int64_t at = batch * p.c_step + row * p.ldc + column;
  write_four<kStep>(p, p.c + at, x, mask);
}

constexpr int64_t partial_bytes(int, int, int) { return 0; }

// With one slice, its sums are whole.
template <int kStep>
__device__ inline void deliver(const Product& p, float*, const Tile& tile, int row, int column, float (&x)[4],
                               unsigned mask) {
  finish<kStep>(p, tile.batch, row, column, x, mask);
}

inline void queue_reduction(Queue&, const Product&, float*) {}

// ---- Operands as the tensor cores read them

// They come in k-blocks of 128 bytes a line: 32 hi halves, then 32 lo halves.
constexpr int kBlockK = 32;

__host__ __device__ constexpr int slice_blocks(int k) { return slice_steps<kBlockK>(k); }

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
  uint32_t* marks;  // [patch][row][word]: one bit an output, in patches of kPatch x kPatch
  uint32_t* flags;  // [patch]: whether any of its bits is set
};

constexpr int kPatch = 128, kPatchWords = kPatch * kPatch / 32;
__host__ __device__ constexpr int patch_count(int batch, int m, int n) {
  return batch * ceil_div(m, kPatch) * ceil_div(n, kPatch);
}

struct SideA {
  using Source = OperandA;
  static constexpr bool kShared = true, kPacked = true;
  static constexpr bool kSurveyed = false;  // a line is too long to hold, so its peak is found beforehand
  static constexpr int kThreads = 256, kTeam = 256, kHold = 6, kCluster = 1;
  static constexpr bool kClearsMarks = true;
  __host__ __device__ static Source source(const Product& p, int matrix) { return operand_a(p, matrix); }
  __host__ __device__ static Packed packed(const Workspace& w) { return w.a; }
};

struct SideB {
  using Source = OperandB;
  static constexpr bool kShared = true, kPacked = true;
  static constexpr bool kSurveyed = false;  // a line is too long to hold, so its peak is found beforehand
  static constexpr int kThreads = 256, kTeam = 256, kHold = 6, kCluster = 1;
  static constexpr bool kClearsMarks = false;
  __host__ __device__ static Source source(const Product& p, int matrix) { return operand_b(p, matrix); }
  __host__ __device__ static Packed packed(const Workspace& w) { return w.b; }
};

template <typename Side>
__host__ __device__ constexpr int matrix_count(int batch) { return Side::kShared ? 1 : batch; }

// Which of an operand's matrices a tile reads. Each slice of a packed operand is a matrix of its own.
template <typename Side>
__device__ inline int matrix_of(const Tile& tile) {
  const int matrix = Side::kShared ? 0 : tile.batch;
  return Side::kPacked ? matrix * kSplitK + tile.slice : matrix;
}

// An operand as matrices of stored values, packed or where it lies.
template <typename Side>
struct Feed {
  static constexpr bool kKMajor = Side::kPacked || Side::Source::kKMajor;
  using Value = std::conditional_t<Side::kPacked || sizeof(Element) == 2, uint16_t, float>;
  static constexpr int kBlockValues = 128 / sizeof(Value);  // a line's share of a k-block
  const Value* data;
  int matrices, lines, length;  // length: a line's values
  int64_t pitch;                // from one stored row to the next

  __host__ __device__ Feed(const Product& p, const Workspace& w) {
    const auto source = Side::source(p, 0);
    data = Side::kPacked ? reinterpret_cast<const Value*>(Side::packed(w).blocks)
                         : reinterpret_cast<const Value*>(source.data);
    matrices = matrix_count<Side>(p.batch) * (Side::kPacked ? kSplitK : 1);
    lines = source.lines;
    length = Side::kPacked ? slice_blocks(p.k) * kBlockValues : p.k;
    pitch = Side::kPacked ? length : source.ld;
  }

  __host__ __device__ int64_t matrix_step() const { return pitch * (kKMajor ? lines : length); }
  __device__ static int first_value(const Product& p, const Tile& tile) {
    return Side::kPacked ? 0 : tile.slice * slice_blocks(p.k) * kBlockValues;
  }
};

// Offsets into the workspace.
struct Layout {
  int64_t bytes = 0;
  int64_t a_blocks, b_blocks, partials, a_lines, b_lines, marks, flags;

  constexpr int64_t take(int64_t size) {
    const int64_t start = bytes;
    bytes += (size + 255) / 256 * 256;
    return start;
  }
  template <typename Side>
  static constexpr int64_t line_count(int batch, int lines) {
    return Side::kPacked * int64_t(matrix_count<Side>(batch)) * kSplitK * lines;
  }

  constexpr Layout(int batch, int m, int n, int k)
      : a_blocks(take(line_count<SideA>(batch, m) * slice_blocks(k) * 128)),
        b_blocks(take(line_count<SideB>(batch, n) * slice_blocks(k) * 128)),
        partials(take(partial_bytes(batch, m, n))),
        a_lines(take(line_count<SideA>(batch, m) * sizeof(Line))),
        b_lines(take(line_count<SideB>(batch, n) * sizeof(Line))),
        marks(take(int64_t(patch_count(batch, m, n)) * kPatchWords * 4)),
        flags(take(int64_t(patch_count(batch, m, n)) * 4)) {}

  Workspace inside(void* memory) const {
    char* base = static_cast<char*>(memory);
    return {
        {reinterpret_cast<uint4*>(base + a_blocks), reinterpret_cast<Line*>(base + a_lines)},
        {reinterpret_cast<uint4*>(base + b_blocks), reinterpret_cast<Line*>(base + b_lines)},
        reinterpret_cast<float*>(base + partials),
        reinterpret_cast<uint32_t*>(base + marks),
        reinterpret_cast<uint32_t*>(base + flags),
    };
  }
};

// ---- Pack

// A survey only finds the lines' peaks.
enum class Job { kSurvey, kPack };

constexpr uint32_t kInfinityBits = 0x7f800000;

__device__ inline uint32_t magnitude(float x) { return __float_as_uint(x) & 0x7fffffff; }
__device__ inline float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// A line is multiplied twice by 2^half_shift, which brings its peak into [2^13, 2^15). Two equal steps reach every
// float32 exponent, and neither can overflow or underflow before the result does.
__device__ inline int half_shift(uint32_t peak) {
  const int exponent = peak >> 23 ? int(peak >> 23) - 127 : -118 - __clz(peak);
  return peak == 0 || peak >= kInfinityBits ? 0 : (14 - exponent) >> 1;
}

constexpr float kSmallestNormalHalf = 0x1p-14f;

__device__ inline void to_halves(float2 scaled, uint32_t& hi, uint32_t& lo) {
  const __half2 rounded = __float22half2_rn(scaled);
  hi = reinterpret_cast<const uint32_t&>(rounded);
  const float2 back = __half22float2(rounded);
  const __half2 rest = __floats2half2_rn((scaled.x - back.x) * 2048.f, (scaled.y - back.y) * 2048.f);
  lo = reinterpret_cast<const uint32_t&>(rest);
}

// Turns two values into halves, and returns how many of them lost bits to underflow.
__device__ inline int convert(float x, float y, float scale, uint32_t& hi, uint32_t& lo) {
  const float2 scaled = {x * scale * scale, y * scale * scale};
  to_halves(scaled, hi, lo);
  return (x != 0.f && fabsf(scaled.x) < kSmallestNormalHalf) + (y != 0.f && fabsf(scaled.y) < kSmallestNormalHalf);
}

// A packing kernel clears the marks on its way, unless it has too few blocks to do that quickly.
__host__ __device__ inline bool clears_marks(const Product& p, int blocks) {
  return blocks >= 128 || patch_count(p.batch, p.m, p.n) <= 32 * blocks;
}

// Only packing after a survey needs the kernel before it; other packing runs beside that one. One thread waits all
// the same, so that whoever awaits this kernel has awaited every earlier one.
template <typename Side, Job kJob>
__device__ inline void begin_packing(const Product& p, const Workspace& w) {
  let_next_start();
  if ((Side::kSurveyed && kJob == Job::kPack) || (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0)) await_previous();
  __syncwarp();
  if (Side::kClearsMarks && kJob == Job::kPack && clears_marks(p, gridDim.x)) {
    const int64_t first = int64_t(blockIdx.x) * Side::kThreads + threadIdx.x;
    const int64_t stride = int64_t(gridDim.x) * Side::kThreads;
    const int64_t patches = patch_count(p.batch, p.m, p.n);
    for (int64_t i = first; i < patches * kPatchWords / 4; i += stride) reinterpret_cast<uint4*>(w.marks)[i] = {};
    for (int64_t i = first; i < patches; i += stride) w.flags[i] = 0;
  }
}

// Packing walks backwards after a survey, whose last reads are still in L2.
template <typename Side, Job kJob>
__device__ inline unsigned packing_block() {
  return Side::kSurveyed && kJob == Job::kPack ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// For lines that are contiguous: a team of kTeam threads holds a piece of one line, kHold quads each.
template <typename Side>
struct Rows {
  static constexpr int kPieceQuads = Side::kTeam * Side::kHold, kTeams = Side::kThreads / Side::kTeam;
  __host__ __device__ static int quads(const Product& p) { return slice_blocks(p.k) * (kBlockK / 4); }
  __host__ __device__ static int pieces(const Product& p) { return ceil_div(quads(p), kPieceQuads); }
  __host__ __device__ static int teams(const Product& p) {
    return matrix_count<Side>(p.batch) * kSplitK * Side::source(p, 0).lines * pieces(p);
  }
  static int blocks(const Product& p) { return ceil_div(teams(p), kTeams); }
};

template <typename Side, Job kJob>
__global__ void __launch_bounds__(Side::kThreads) pack_rows(const Product p, const Workspace w) {
  using Plan = Rows<Side>;
  begin_packing<Side, kJob>(p, w);
  const unsigned team = packing_block<Side, kJob>() * Plan::kTeams + threadIdx.x / Side::kTeam;
  const unsigned member = threadIdx.x % Side::kTeam;
  const unsigned lines = Side::source(p, 0).lines, index = team / Plan::pieces(p), slab = index / lines;
  const bool active = team < Plan::teams(p);
  const auto source = Side::source(p, slab / kSplitK);
  const int first_quad = team % Plan::pieces(p) * Plan::kPieceQuads + member;
  const int first_k = slab % kSplitK * Plan::quads(p) * 4;
  const int terms = active ? min(Plan::quads(p) * 4, p.k - first_k) : 0;

  Quad held[Side::kHold];
#pragma unroll
  for (int i = 0; i < Side::kHold; ++i) {
    const int k = (first_quad + i * Side::kTeam) * 4;
    held[i] = source.template load_quad<kJob == Job::kPack>(source.at(index % lines, first_k + k), terms - k);
  }

  Line& line = Side::packed(w).lines[index];
  uint32_t peak = 0;
  if constexpr (Side::kSurveyed && kJob == Job::kPack) {
    if (active) peak = __ldcg(&line.peak);
  } else {
    __shared__ uint32_t warp_peaks[Side::kThreads / 32];
#pragma unroll
    for (const Quad& x : held)
      peak = max(peak, max(max(magnitude(x.x), magnitude(x.y)), max(magnitude(x.z), magnitude(x.w))));
#pragma unroll
    for (int distance = min(Side::kTeam, 32) / 2; distance; distance /= 2)
      peak = max(peak, __shfl_xor_sync(~0u, peak, distance));
    if constexpr (kJob == Job::kSurvey) {
      if (active && member % 32 == 0) atomicMax(&line.peak, peak);
      return;
    }
    if (threadIdx.x % 32 == 0) warp_peaks[threadIdx.x / 32] = peak;
    if (active && member == 0) line.lossy = 0;
    __syncthreads();  // the warps' peaks are in, and the count is zero before anyone adds to it
#pragma unroll
    for (int i = 0; i < Side::kTeam / 32; ++i) peak = max(peak, warp_peaks[(threadIdx.x - member) / 32 + i]);
    if (active && member == 0) line.peak = peak;
  }
  const float scale = power_of_two(half_shift(peak));
  int lossy = 0;

  uint2* to = reinterpret_cast<uint2*>(Side::packed(w).blocks) + int64_t(index) * slice_blocks(p.k) * 16;
#pragma unroll
  for (int i = 0; i < Side::kHold; ++i) {
    const unsigned quad = first_quad + i * Side::kTeam;
    if (!active || quad >= Plan::quads(p)) break;
    uint2 hi, lo;
    lossy += convert(held[i].x, held[i].y, scale, hi.x, lo.x) + convert(held[i].z, held[i].w, scale, hi.y, lo.y);
    to[quad / 8 * 16 + quad % 8] = hi, to[quad / 8 * 16 + quad % 8 + 8] = lo;
  }
  if (lossy) atomicAdd(&line.lossy, lossy);
}

void queue_packing(Queue& queue, const Product& p, const Workspace& w) {
  if (!clears_marks(p, Rows<SideA>::blocks(p))) {
    const size_t flag_bytes = size_t(patch_count(p.batch, p.m, p.n)) * 4;
    queue.check(cudaMemsetAsync(w.marks, 0, flag_bytes * kPatchWords, queue.stream));
    queue.check(cudaMemsetAsync(w.flags, 0, flag_bytes, queue.stream));
  }
  queue.launch<pack_rows<SideB, Job::kPack>>(Rows<SideB>::blocks(p), SideB::kThreads, 0, p, w);
  queue.launch<pack_rows<SideA, Job::kPack>>(Rows<SideA>::blocks(p), SideA::kThreads, 0, p, w);
}

// ---- A tile in plain float32

// Carries kLines x kTerms of an operand from global memory, through registers, into shared memory as [term][line].
template <typename Source, int kLines, int kTerms, int kThreads>
struct Carrier {
  static constexpr int kAcross = (Source::kKMajor ? kTerms : kLines) / 4;  // quads in one stored row of the tile
  static constexpr int kDown = Source::kKMajor ? kLines : kTerms;
  static constexpr int kQuads = ceil_div(kAcross * kDown, kThreads);

  const Source source;
  const Element* from;
  const int lines_left;
  Quad held[kQuads];

  __device__ static int across(int i) { return (threadIdx.x % kAcross + i * kThreads % kAcross) * 4; }
  __device__ static int down(int i) { return threadIdx.x / kAcross + i * kThreads / kAcross; }
  __device__ static bool has_work() { return kAcross * kDown >= kThreads || threadIdx.x < kAcross * kDown; }

  __device__ Carrier(Source source, int line, int k)
      : source(source), from(source.at(line, k) + down(0) * source.ld + across(0)), lines_left(source.lines - line) {}

  __device__ void fetch(int terms_left) {
    const int across_left = Source::kKMajor ? terms_left : lines_left;
    const int down_left = Source::kKMajor ? lines_left : terms_left;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const Element* at = from + (i * kThreads / kAcross) * source.ld + i * kThreads % kAcross * 4;
      held[i] = source.load_quad(at, has_work() && down(i) < down_left ? across_left - across(i) : 0);
    }
    from += Source::kKMajor ? kTerms : kTerms * source.ld;
  }

  __device__ void deposit(float (&tile)[kTerms][kLines + 4]) const {
    if (!has_work()) return;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      float x[4];
      widen(held[i], x);
      if constexpr (Source::kKMajor) {
#pragma unroll
        for (int j = 0; j < 4; ++j) tile[across(i) + j][down(i)] = x[j];
      } else {
        reinterpret_cast<float4&>(tile[down(i)][across(i)]) = {x[0], x[1], x[2], x[3]};
      }
    }
  }
};

// A block sums kRows x kColumns outputs, each thread kThreadM x kThreadN of them in groups of 4 x 4. Every output
// is one chain of fused multiply-adds in the order of k.
template <int kRows, int kColumns, int kTerms, int kThreadM, int kThreadN, int kUnroll>
struct FfmaTile {
  static constexpr int kDown = kRows / kThreadM, kAcross = kColumns / kThreadN, kThreads = kDown * kAcross;
  static constexpr int kLanesAcross = kAcross < 8 ? kAcross : kDown < 4 ? 32 / kDown : 8;

  struct alignas(16) Shared {
    float a[2][kTerms][kRows + 4], b[2][kTerms][kColumns + 4];  // padded against bank conflicts in deposit()
  };

  // Where in the tile this thread's sums[i][j] lies.
  __device__ static int row(int i) {
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    return (i / 4 * kDown + warp / (kAcross / kLanesAcross) * (32 / kLanesAcross) + lane / kLanesAcross) * 4 + i % 4;
  }
  __device__ static int column(int j) {
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    return (j / 4 * kAcross + warp % (kAcross / kLanesAcross) * kLanesAcross + lane % kLanesAcross) * 4 + j % 4;
  }

  template <typename A, typename B>
  __device__ __forceinline__ static void sum(Shared& shared, A a, B b, int top, int left, int first_k, int terms,
                                             float (&sums)[kThreadM][kThreadN]) {
    Carrier<A, kRows, kTerms, kThreads> a_carrier(a, top, first_k);
    Carrier<B, kColumns, kTerms, kThreads> b_carrier(b, left, first_k);
    a_carrier.fetch(terms), b_carrier.fetch(terms);
#pragma unroll 1
    for (int side = 0; terms > 0; side ^= 1) {
      a_carrier.deposit(shared.a[side]), b_carrier.deposit(shared.b[side]);
      terms -= kTerms;
      a_carrier.fetch(terms), b_carrier.fetch(terms);
      __syncthreads();  // this side is full; and everyone has left the other, which is filled next
#pragma unroll kUnroll
      for (int k = 0; k < kTerms; ++k) {
        alignas(16) float x[kThreadM], y[kThreadN];
#pragma unroll
        for (int i = 0; i < kThreadM; i += 4)
          reinterpret_cast<float4&>(x[i]) = reinterpret_cast<float4&>(shared.a[side][k][row(i)]);
#pragma unroll
        for (int j = 0; j < kThreadN; j += 4)
          reinterpret_cast<float4&>(y[j]) = reinterpret_cast<float4&>(shared.b[side][k][column(j)]);
#pragma unroll
        for (int i = 0; i < kThreadM; ++i)
#pragma unroll
          for (int j = 0; j < kThreadN; ++j) sums[i][j] = fmaf(x[i], y[j], sums[i][j]);
      }
    }
  }

  // Calls take(row, column, four sums) for all that this thread holds.
  template <typename Take>
  __device__ __forceinline__ static void each_four(const float (&sums)[kThreadM][kThreadN], Take take) {
#pragma unroll
    for (int i = 0; i < kThreadM; ++i)
#pragma unroll
      for (int j = 0; j < kThreadN; j += 4) {
        float x[4] = {sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]};
        take(row(i), column(j), x);
      }
  }
};

// ---- Doubt and repair

// What the epilogue needs of a line.
struct Trust {
  float unscale;  // applied twice; NaN for a packed line that holds an Inf or NaN
  float doubt;    // a scaled sum must be at least its two lines' doubts to stand
};

__device__ inline Trust trust_of(bool all_zero, int half_shift, int lossy, int k) {
  // One lossy value moves a scaled sum by at most 12 * 2^-24: 2^-36 times a partner below 2^15, and the dropped
  // lo*lo. At worst, all together may move it by a quarter of what k roundings usually do, max(16, sqrt(k)) * 2^-24.
  const float doubt_each = 48.f / fmaxf(16.f, sqrtf(float(k)));
  return {power_of_two(-half_shift), all_zero ? -1e30f : lossy * doubt_each};  // zeros times anything finite are exact
}

__device__ inline Trust trust_of(Line line, int k) {
  line = {in_place(line.peak), in_place(line.lossy)};
  const Trust trust = trust_of(line.peak == 0, half_shift(line.peak), line.lossy, k);
  return line.peak < kInfinityBits ? trust : Trust{__uint_as_float(0x7fc00000), 0.f};
}

// The last line stands in for those past the edge.
template <typename Side>
__device__ inline Line load_line(const Product& p, const Workspace& w, const Tile& tile, int line) {
  const int lines = Side::source(p, 0).lines;
  const Line* from = Side::packed(w).lines + int64_t(matrix_of<Side>(tile)) * lines + min(line, lines - 1);
  const uint2 bits = __ldcg(reinterpret_cast<const uint2*>(from));
  return {bits.x, int(bits.y)};
}

__device__ inline Trust from_lane(Trust trust, int lane) {
  return {__shfl_sync(~0u, trust.unscale, lane), __shfl_sync(~0u, trust.doubt, lane)};
}

constexpr float kLargest = 0x1p127f;  // from here up, a result might have been rounded to Inf

__device__ inline float unscaled(float sum, float factor) { return sum * factor * factor; }

__device__ inline bool can_stand(float sum, Trust one, Trust other) {
  return (fabsf(sum) >= one.doubt + other.doubt) & (fabsf(unscaled(sum, one.unscale * other.unscale)) < kLargest);
}

// Unscales sums, and finds out cheaply whether all of a warp's can stand, as they nearly always do: it holds the least
// of them against the greatest doubts, and their total against kLargest.
struct Screen {
  float least = kLargest, total = 0.f;

  __device__ __forceinline__ void unscale(float (&x)[4], float row, const Trust (&columns)[4]) {
    least = fminf(least, fminf(fminf(fabsf(x[0]), fabsf(x[1])), fminf(fabsf(x[2]), fabsf(x[3]))));
#pragma unroll
    for (int j = 0; j < 4; ++j) x[j] = unscaled(x[j], row * columns[j].unscale);
    total += (fabsf(x[0]) + fabsf(x[1])) + (fabsf(x[2]) + fabsf(x[3]));
  }

  __device__ bool passes(Trust row, const Trust (&columns)[4]) const {
    const float doubt = __int_as_float(__reduce_max_sync(~0u, __float_as_int(row.doubt))) +
                        fmaxf(fmaxf(columns[0].doubt, columns[1].doubt), fmaxf(columns[2].doubt, columns[3].doubt));
    return __all_sync(~0u, (least >= doubt) & (total < kLargest));
  }
};

template <int kStep>
__device__ inline void mark(const Product& p, const Workspace& w, int batch, unsigned row, unsigned column,
                            unsigned mask) {
#pragma unroll
  for (int i = 0; i < (kStep == 1 ? 1 : 4); ++i, column += kStep) {
    const unsigned bits = kStep == 1 ? mask : mask >> i & 1;  // four neighbours share a word
    if (!bits) continue;
    const int patch = (batch * ceil_div(p.m, kPatch) + row / kPatch) * ceil_div(p.n, kPatch) + column / kPatch;
    atomicOr(w.marks + int64_t(patch) * kPatchWords + (row % kPatch * kPatch + column % kPatch) / 32,
             bits << column % 32);
    w.flags[patch] = 1;
  }
}

using RepairTile = FfmaTile<kPatch, kPatch, 8, 8, 8, 8>;
constexpr int kRepairThreads = RepairTile::kThreads;
constexpr int kMostSparseMarks = 64;  // both ways cost in proportion to k; past this many, the whole patch is cheaper
constexpr int kChainTerms = 256;

// One output by one warp. It loads together, but sums in FfmaTile's order, so that both give the same bits.
__device__ inline float sum_one(const Product& p, int batch, int row, int column, float (&staged)[2][kChainTerms]) {
  const OperandA a = operand_a(p, batch);
  const OperandB b = operand_b(p, batch);
  const int lane = threadIdx.x % 32;
  float x[kChainTerms / 32], y[kChainTerms / 32], sum = 0.f;
  const auto fetch = [&](int first_k) {
#pragma unroll
    for (int i = 0; i < kChainTerms / 32; ++i) {
      const int k = first_k + i * 32 + lane;
      x[i] = k < p.k ? __ldg(a.at(row, k)) : 0.f, y[i] = k < p.k ? __ldg(b.at(column, k)) : 0.f;
    }
  };
  fetch(0);
#pragma unroll 1
  for (int first_k = 0; first_k < p.k; first_k += kChainTerms) {
#pragma unroll
    for (int i = 0; i < kChainTerms / 32; ++i) staged[0][i * 32 + lane] = x[i], staged[1][i * 32 + lane] = y[i];
    fetch(first_k + kChainTerms);
    __syncwarp();  // all terms are staged
#pragma unroll 8
    for (int i = 0; i < kChainTerms; i += 4) {
      const float4 u = reinterpret_cast<float4&>(staged[0][i]), v = reinterpret_cast<float4&>(staged[1][i]);
      sum = fmaf(u.w, v.w, fmaf(u.z, v.z, fmaf(u.y, v.y, fmaf(u.x, v.x, sum))));
    }
    __syncwarp();  // and read
  }
  return sum;
}

__global__ void __launch_bounds__(kRepairThreads, 2) repair(const Product p, const Workspace w) {
  __shared__ union {
    RepairTile::Shared tile;
    float chains[kRepairThreads / 32][2][kChainTerms];
  } shared;
  __shared__ int found[kMostSparseMarks], found_count;
  await_previous();
  const int patches = patch_count(p.batch, p.m, p.n), across = ceil_div(p.n, kPatch), down = ceil_div(p.m, kPatch);
  bool any = false;
  for (int patch = blockIdx.x + threadIdx.x * gridDim.x; patch < patches; patch += kRepairThreads * gridDim.x)
    any |= __ldcg(w.flags + patch);
  if (!__syncthreads_or(any)) return;

#pragma unroll 1
  for (int patch = blockIdx.x; patch < patches; patch += gridDim.x) {
    if (!__ldcg(w.flags + patch)) continue;
    const uint32_t* marks = w.marks + int64_t(patch) * kPatchWords;
    const int batch = patch / across / down, top = patch / across % down * kPatch, left = patch % across * kPatch;
    if (threadIdx.x == 0) found_count = 0;
    __syncthreads();  // the list is empty
    for (int word = threadIdx.x; word < kPatchWords; word += kRepairThreads) {
      uint32_t bits = __ldcg(marks + word);
      for (int slot = bits ? atomicAdd(&found_count, __popc(bits)) : 0; bits && slot < kMostSparseMarks;
           bits &= bits - 1)
        found[slot++] = word * 32 + __ffs(bits) - 1;
    }
    __syncthreads();  // the list is complete

    // The two ways pad k differently; adding 0 makes them agree on the sign of a zero as well.
    if (found_count <= kMostSparseMarks) {
      for (int i = threadIdx.x / 32; i < found_count; i += kRepairThreads / 32) {
        const int row = top + found[i] / kPatch, column = left + found[i] % kPatch;
        float x[4] = {sum_one(p, batch, row, column, shared.chains[threadIdx.x / 32]) + 0.f};
        if (threadIdx.x % 32 == 0) finish<1>(p, batch, row, column, x, 1);
      }
    } else {
      float sums[8][8] = {};
      RepairTile::sum(shared.tile, operand_a(p, batch), operand_b(p, batch), top, left, 0, p.k, sums);
      RepairTile::each_four(sums, [&](int i, int j, float (&x)[4]) {
        for (float& value : x) value += 0.f;
        const unsigned mask = __ldcg(marks + (i * kPatch + j) / 32) >> j % 32 & 15;
        if (mask) finish<1>(p, batch, top + i, left + j, x, mask);
      });
    }
    __syncthreads();  // everyone is done with the list and the shared tile
  }
}

void queue_repair(Queue& queue, const Product& p, const Workspace& w) {
  const int blocks = min(patch_count(p.batch, p.m, p.n), queue.resident_blocks<repair>(kRepairThreads, 0));
  queue.launch<repair>(blocks, kRepairThreads, 0, p, w);
}

// ---- Epilogue

// Takes a warp's sums, 16 x kWidth of C, from the tensor cores' layout to stores along rows. They go through shared
// memory a panel at a time.
template <int kWidth>
struct Epilogue {
  static constexpr int kRows = 8, kColumns = kWidth % 128 == 0 ? 128 : kWidth % 64 == 0 ? 64 : 32, kPad = 8;
  static constexpr int kPanels = 16 * kWidth / (kRows * kColumns), kRowLanes = kColumns / 4;
  // Where rows are not aligned, a lane's four outputs are spread out, so that each store still covers neighbours.
  static constexpr int kStep = Product::ldc % 4 == 0 ? 1 : kRowLanes;

  struct alignas(16) Staging {
    float rows[kRows][kColumns + kPad];  // padded against bank conflicts
  };

  Tile tile;  // with the warp's own first row and column
  Line row_lines[2];  // of the two rows that this lane has sums of
  Line column_lines[kPanels / 2][4];  // of the columns that this lane stores

  // Worked out afresh, so that no address that depends on the lane takes a register while a tile is summed.
  __device__ static int lane_here() { return in_place(threadIdx.x) % 32; }
  __device__ static int first_column(int lane) { return lane % kRowLanes * (kStep == 1 ? 4 : 1); }

  // Asks for the lines, and does not wait for them.
  __device__ __forceinline__ void begin(const Product& p, const Workspace& w, const Tile& part) {
    tile = part;
    const int lane = lane_here();
#pragma unroll
    for (int i = 0; i < 2; ++i) row_lines[i] = load_line<SideA>(p, w, tile, tile.row + 8 * i + lane / 4);
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i)
      column_lines[i / 4][i % 4] =
          load_line<SideB>(p, w, tile, tile.column + i / 4 * kColumns + first_column(lane) + i % 4 * kStep);
  }

  __device__ __forceinline__ static void stage(const float (&sums)[kWidth / 2], int panel, int lane, Staging& staging) {
#pragma unroll
    for (int j = 0; j < kColumns; j += 8) {
      const float* x = sums + (panel / 2 * kColumns + j) / 2 + panel % 2 * 2;
      reinterpret_cast<float2&>(staging.rows[lane / 4][j + lane % 4 * 2]) = {x[0], x[1]};
    }
  }

  // Stores the panels from `first` to before `end`.
  __device__ __forceinline__ void store(const Product& p, const Workspace& w, const float (&sums)[kWidth / 2],
                                        Staging& staging, int first = 0, int end = kPanels) const {
    const int lane = lane_here(), offset = first_column(lane);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel < first || panel >= end) continue;
      const int top = in_place(tile.row) + panel % 2 * 8;
      const int column = in_place(tile.column) + panel / 2 * kColumns + offset;
      stage(sums, panel, lane, staging);
      __syncwarp();  // the panel is staged
      const Trust rows = trust_of(row_lines[panel % 2], p.k);
      Trust columns[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        columns[j] = trust_of(column_lines[panel / 2][j], p.k);
      Screen screen;
#pragma unroll
      for (int first_row = 0; first_row < kRows; first_row += 32 / kRowLanes) {
        const int i = first_row + lane / kRowLanes, row = top + i;
        const float* from = &staging.rows[i][offset];
        const float4 four = kStep == 1 ? *reinterpret_cast<const float4*>(from)
                                       : float4{from[0], from[kStep], from[2 * kStep], from[3 * kStep]};
        float x[4] = {four.x, four.y, four.z, four.w};
        screen.unscale(x, __shfl_sync(~0u, rows.unscale, 4 * i), columns);
        if (const unsigned mask = inside_mask<kStep>(p, row, column))
          deliver<kStep>(p, w.partials, tile, row, column, x, mask);
      }
      if (!screen.passes(rows, columns)) {
#pragma unroll 1
        for (int first_row = 0; first_row < kRows; first_row += 32 / kRowLanes) {
          const int i = first_row + lane / kRowLanes, row = top + i;
          const Trust trust = from_lane(rows, 4 * i);
          unsigned doubted = 0;
#pragma unroll
          for (int j = 0; j < 4; ++j)
            doubted |= unsigned(!can_stand(staging.rows[i][offset + j * kStep], trust, columns[j])) << j;
          mark<kStep>(p, w, tile.batch, row, column, doubted & inside_mask<kStep>(p, row, column));
        }
      }
      __syncwarp();  // and read
    }
  }
};

// ---- Multiply

constexpr int kBlockM = 128, kBlockN = 128, kStages = 6, kCluster = 1;
constexpr int kPromoteEvery = 4;  // k-blocks that the tensor cores sum by themselves
constexpr int kGroups = kBlockM / 64, kThreads = 128 * (kGroups + 1);

using Left = SideA;
using Right = SideB;
using Order = Tiles<kBlockM * kCluster, kBlockN>;
__device__ inline int& left_line(Tile& tile) { return tile.row; }
__device__ inline int& right_line(Tile& tile) { return tile.column; }

// A stage holds 128-byte rows under the 128-byte swizzle: one a line if the operand is k-major, else one a term, in
// square panels. A stage is refilled only after every summing warp of the cluster has read it.
struct alignas(1024) Shared {
  uint8_t left[kStages][kBlockM * 128], right[kStages][kBlockN * 128];
  Epilogue<kBlockN>::Staging staging[4 * kGroups];
  Barrier full[kStages], empty[kStages];
};
static_assert(sizeof(Shared) == 232448, "Wgmma.smem_bytes disagrees with Shared");

constexpr int kPanelBytes = 64 * 128;

struct RingPlace {
  int stage = 0, parity = 0;
  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

__device__ inline Tile my_tile(const Product& p, int index) {
  Tile tile = Order::at(p, index);
  left_line(tile) += blockIdx.x % kCluster * kBlockM;
  return tile;
}

// Loads this block's share of kLines lines, for all kSharers blocks that need them.
template <typename Side, int kLines, int kSharers>
__device__ inline void load_share(uint8_t* to, const CUtensorMap& map, Barrier& full, int matrix, int line, int value) {
  constexpr int kSide = Feed<Side>::kBlockValues;
  const int rank = blockIdx.x % kSharers;
  if constexpr (Feed<Side>::kKMajor) {
    const int first = rank * (kLines / kSharers);
    tma_load<kSharers>(to + first * 128, map, full, value, line + first, matrix);
  } else {
    const int first = rank * (kSide / kSharers);
#pragma unroll
    for (int panel = 0; panel < kLines; panel += kSide)
      tma_load<kSharers>(to + (panel + first) * 128, map, full, line + panel, value + first, matrix);
  }
}

struct Maps {
  CUtensorMap left, right;
};

__device__ __forceinline__ void load_tiles(const Product& p, const Maps& maps, Shared& shared) {
  RingPlace place;
  for (int index = blockIdx.x / kCluster; index < Order::count(p); index += gridDim.x / kCluster) {
    Tile tile = my_tile(p, index);
#pragma unroll 1
    for (int block = 0; block < slice_blocks(p.k); ++block, place.advance()) {
      Barrier& full = shared.full[place.stage];
      shared.empty[place.stage].wait(place.parity ^ 1);
      full.arrive_expecting((kBlockM + kBlockN) * 128);
      load_share<Left, kBlockM, 1>(shared.left[place.stage], maps.left, full, matrix_of<Left>(tile), left_line(tile),
                                   Feed<Left>::first_value(p, tile) + block * Feed<Left>::kBlockValues);
      load_share<Right, kBlockN, kCluster>(shared.right[place.stage], maps.right, full, matrix_of<Right>(tile),
                                           right_line(tile),
                                           Feed<Right>::first_value(p, tile) + block * Feed<Right>::kBlockValues);
    }
  }
}

// Describes to wgmma the 16 halves along k that are number `step` of a stage's four.
template <typename Side>
__device__ inline uint64_t descriptor(const uint8_t* stage, int step) {
  constexpr uint64_t kSwizzle128 = 1ull << 62, kNextEightRows = uint64_t(1024 / 16) << 32;
  constexpr uint64_t kNextPanel = uint64_t(Feed<Side>::kKMajor ? 1 : kPanelBytes / 16) << 16;
  constexpr int kStepBytes = Feed<Side>::kKMajor ? 32 : 16 * 128;
  return ((shared_address(stage) & 0x3ffff) / 16 | kNextPanel | kNextEightRows | kSwizzle128) +
         step * (kStepBytes / 16);
}

__device__ inline void release(Barrier& empty) {
  const int lane = threadIdx.x % 32;
  if (lane < kCluster) kCluster == 1 ? empty.arrive() : empty.arrive_in_block(lane);
}

// Runs `count` k-blocks through the tensor cores and waits for them. issue(multiply, i) starts number i, and
// meanwhile(i) is what the warp does while that one runs.
template <typename Issue, typename Meanwhile>
__device__ __forceinline__ void run_blocks(Shared& shared, RingPlace& place, int group, int count, Issue issue,
                                           Meanwhile meanwhile) {
  int previous = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i, place.advance()) {
    const uint8_t *a = shared.left[place.stage] + group * kPanelBytes, *b = shared.right[place.stage];
    const auto multiply = [&](Sums& sums, int a_step, int b_step, bool accumulate) {
      wgmma<Feed<SideA>::kKMajor, Feed<SideB>::kKMajor>(sums, descriptor<SideA>(a, a_step),
                                                        descriptor<SideB>(b, b_step), accumulate);
    };
    shared.full[place.stage].wait(place.parity);
    wgmma_fence();
    issue(multiply, i);
    wgmma_commit();
    wgmma_wait<1>();
    if (i > 0) release(shared.empty[previous]);
    previous = place.stage;
    meanwhile(i);
  }
  wgmma_wait<0>();
  release(shared.empty[previous]);
}

// store(i, count) sends off part i of `count` of the tile before. Its sums are in `total` until the first promotion.
template <typename Store>
__device__ __forceinline__ void sum_tile(Shared& shared, RingPlace& place, int group, int blocks, Sums& total,
                                         Store store) {
  Sums run, correction;
#pragma unroll 1
  for (int first = 0; first < blocks; first += kPromoteEvery) {
    const int count = min(kPromoteEvery, blocks - first);
    const auto issue = [&](auto multiply, int i) {
      multiply(correction, 2, 0, first + i > 0), multiply(correction, 3, 1, true);  // lo * hi
      multiply(correction, 0, 2, true), multiply(correction, 1, 3, true);           // hi * lo
      multiply(run, 0, 0, i > 0), multiply(run, 1, 1, true);                        // hi * hi
    };
    pin(run), pin(correction);
    run_blocks(shared, place, group, count, issue, [&](int i) {
      if (first == 0) store(i, min(kPromoteEvery, blocks));
    });
    pin(run), pin(correction);
    if (first == 0) clear(total), pin(total);  // the pin keeps this a branch
#pragma unroll
    for (int i = 0; i < kBlockN / 2; ++i) total[i] += run[i];
  }
#pragma unroll
  for (int i = 0; i < kBlockN / 2; ++i) total[i] = fmaf(correction[i], 1.f / 2048, total[i]);
}

// A summing warp's whole work.
__device__ __forceinline__ void sum_tiles(const Product& p, const Workspace& w, const Maps&, Shared& shared,
                                          int warp) {
  RingPlace place;
  Epilogue<kBlockN> epilogue = {};
  Sums total = {};
  bool waiting = false;  // whether the tile before has yet to be stored
  const auto store = [&](int part, int parts) {
    constexpr int kPanels = Epilogue<kBlockN>::kPanels;
    const int each = ceil_div(kPanels, parts), first = part * each;
    if (waiting && first < kPanels)
      epilogue.store(p, w, total, shared.staging[warp], first, first + each);
  };
  for (int index = blockIdx.x / kCluster; index < Order::count(p); index += gridDim.x / kCluster) {
    sum_tile(shared, place, warp / 4, slice_blocks(p.k), total, store);
    Tile tile = my_tile(p, index);
    left_line(tile) += 16 * warp;
    epilogue.begin(p, w, tile);
    waiting = true;
  }
  store(0, 1);
}

__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
wgmma_multiply(const __grid_constant__ Maps maps, const Product p, const Workspace w) {
  extern __shared__ Shared memory[];
  Shared& shared = *memory;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that the roles are warp-uniform
  if (threadIdx.x < kStages) shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(4 * kGroups * kCluster);
  if (threadIdx.x == 32) prefetch_map(maps.left), prefetch_map(maps.right);
  __syncthreads();
  if (kCluster > 1) cluster_arrive(), cluster_wait();  // the barriers exist before a neighbour signals them
  let_next_start();
  await_previous();

  if (warp / 4 == kGroups) {
    if constexpr (kGroups == 2) shrink_registers<24>();
    if (threadIdx.x % 128 == 0) load_tiles(p, maps, shared);
    __syncwarp();
  } else {
    if constexpr (kGroups == 2) grow_registers<240>();
    sum_tiles(p, w, maps, shared, warp);
  }
  if (kCluster > 1) cluster_arrive(), cluster_wait();  // and until its last signal
}

struct Extent {
  int64_t columns, rows, matrices, pitch;
};

// Describes matrices to TMA, which moves them in boxes of `box_rows` rows of 128 bytes.
template <typename Value>
CUtensorMap tensor_map(Queue& queue, const Value* data, Extent extent, int box_rows) {
  static const auto encode = [] {  // looked up at run time, so that nothing links against the driver
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    const cudaError_t status =
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    const cudaError_t status = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(status == cudaSuccess ? function : nullptr);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(extent.columns), cuuint64_t(extent.rows), cuuint64_t(extent.matrices)};
  const cuuint64_t strides[] = {extent.pitch * sizeof(Value), extent.rows * extent.pitch * sizeof(Value)};
  const cuuint32_t box[] = {128 / sizeof(Value), cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  const auto type = sizeof(Value) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map = {};
  if (queue.failure) return map;
  if (!encode || encode(&map, type, 3, const_cast<Value*>(data), sizes, strides, box, steps,
                        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    queue.failure = "the driver could not encode a tensor map";
  return map;
}

template <typename Side>
CUtensorMap operand_map(Queue& queue, const Feed<Side>& feed, int lines, int sharers) {
  if (feed.kKMajor)
    return tensor_map(queue, feed.data, Extent{feed.length, feed.lines, feed.matrices, feed.pitch}, lines / sharers);
  return tensor_map(queue, feed.data, Extent{feed.lines, feed.length, feed.matrices, feed.pitch},
                    feed.kBlockValues / sharers);
}

void queue_multiply(Queue& queue, const Product& p, const Workspace& w) {
  const Maps maps = {
      operand_map(queue, Feed<Left>(p, w), kBlockM, 1),
      operand_map(queue, Feed<Right>(p, w), kBlockN, kCluster),
  };
  const int clusters = min(Order::count(p), queue.resident_blocks<wgmma_multiply>(kThreads, sizeof(Shared)) / kCluster);
  queue.launch<wgmma_multiply>(clusters * kCluster, kThreads, sizeof(Shared), maps, p, w);
}

// ---- Entry points

// The most that is packed at once, which bounds the workspace. A larger product is done in slabs.
constexpr int kSlabBatch = 1, kSlabM = 8205, kSlabN = 2949;

constexpr Layout layout_for(int batch, int m, int n, int k) {
  return {batch < kSlabBatch ? batch : kSlabBatch, m < kSlabM ? m : kSlabM, n < kSlabN ? n : kSlabN, k};
}
static_assert(layout_for(1, 8205, 2949, 5921).bytes == 268845312, "workspace_bytes disagrees with Layout");

void queue_slab(Queue& queue, const Product& p, const Workspace& w) {
  queue.follows_kernel = false;  // the slab before must be done with the workspace
  queue_packing(queue, p, w);
  queue_multiply(queue, p, w);
  queue_reduction(queue, p, w.partials);
  queue_repair(queue, p, w);
}

}  // namespace
#pragma GCC visibility pop

extern "C" int64_t gemmsmith_workspace_bytes(const void* arguments) {
  const Call* call = static_cast<const Call*>(arguments);
  return layout_for(call->batch, call->m, call->n, call->k).bytes;
}

// Returns null, or the reason for a failure.
extern "C" const char* gemmsmith_launch(const void* arguments) {
  const Call* call = static_cast<const Call*>(arguments);
  const Product whole = describe(*call);
  const Workspace w = layout_for(whole.batch, whole.m, whole.n, whole.k).inside(call->workspace);
  Queue queue(*call);
  queue_slab(queue, whole, w);
  return queue.failure;
}
