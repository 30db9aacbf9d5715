// C = A @ B in float32, for sizes and layouts that are given at run time.
//
// Template: cuda/simt.cu.j2
// Config:   simt block_m=64 block_n=128 block_k=8 thread_m=8 thread_n=8 unroll=8 raster=8 split_k=1
// Command:  gemmsmith tune 2048x8192 4096x8192 --transpose-b --name transposed --device cuda --trials 32 --seed 0
//
// Register-tiled FFMA. A block owns one tile of C. While it multiplies kBlockK terms out of one half of its shared
// memory, the next kBlockK are on their way into registers, and from there into the other half.

#include <cuda_runtime.h>
#include <stdint.h>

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
  int batch;
  int m;
  int n;
  int k;
  // Elements from one stored row to the next (ld), and from one matrix of the batch to the next (step).
  int64_t lda;
  int64_t ldb;
  int64_t ldc;
  int64_t a_step;
  int64_t b_step;
  int64_t c_step;
};

Product describe(const Call& call) {
  Product p{call.a, call.b, call.c};
  p.batch = int(call.batch);
  p.m = int(call.m);
  p.n = int(call.n);
  p.k = int(call.k);
  p.lda = call.transpose_a ? call.m : call.k;
  p.ldb = call.transpose_b ? call.k : call.n;
  p.ldc = call.n;
  p.a_step = call.shared_a ? 0 : call.m * call.k;
  p.b_step = call.shared_b ? 0 : call.k * call.n;
  p.c_step = call.m * call.n;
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

template <bool kKMajor>
__device__ Operand<kKMajor> operand_a(const Product& p, int batch) { return {p.a + batch * p.a_step, p.lda, p.m}; }
template <bool kKMajor>
__device__ Operand<kKMajor> operand_b(const Product& p, int batch) { return {p.b + batch * p.b_step, p.ldb, p.n}; }

// Kernels run strictly one after the other here; from sm_90 on, these two let their launches overlap.
__device__ inline void let_next_start() {}
__device__ inline void await_previous() {}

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
    void* addresses[] = {const_cast<Arguments*>(&arguments)...};
    check(cudaLaunchKernel(reinterpret_cast<void*>(kKernel), dim3(blocks), dim3(threads), addresses, smem_bytes,
                           stream));
    follows_kernel = true;
  }
};

// ---- Tile order

constexpr int kRaster = 8;  // tiles go down this many rows before moving right, to share operands in L2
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

// ---- Multiply

constexpr int kBlockM = 64, kBlockN = 128, kBlockK = 8;
constexpr int kThreadM = 8, kThreadN = 8, kUnroll = 8;
constexpr int kResidentBlocks = 3;

using Block = FfmaTile<kBlockM, kBlockN, kBlockK, kThreadM, kThreadN, kUnroll>;
using Order = Tiles<kBlockM, kBlockN>;
static_assert(sizeof(Block::Shared) == 12800, "Simt.smem_bytes disagrees with Shared");

template <bool kAKMajor, bool kBKMajor>
__global__ void __launch_bounds__(Block::kThreads, kResidentBlocks) simt_multiply(const Product p, float* partials) {
  extern __shared__ Block::Shared shared[];
  let_next_start();
  const Tile tile = Order::at(p, blockIdx.x);
  const int slice_terms = slice_steps<kBlockK>(p.k) * kBlockK, first_k = tile.slice * slice_terms;
  const auto a = operand_a<kAKMajor>(p, tile.batch);
  const auto b = operand_b<kBKMajor>(p, tile.batch);
  float sums[kThreadM][kThreadN] = {};
  Block::sum(*shared, a, b, tile.row, tile.column, first_k, min(slice_terms, p.k - first_k), sums);
  Block::each_four(sums, [&](int i, int j, float (&x)[4]) {
    const int row = tile.row + i, column = tile.column + j;
    if (const unsigned mask = inside_mask<1>(p, row, column)) deliver<1>(p, partials, tile, row, column, x, mask);
  });
}

template <bool kAKMajor, bool kBKMajor>
void queue_multiply(Queue& queue, const Product& p, float* partials) {
  queue.launch<simt_multiply<kAKMajor, kBKMajor>>(Order::count(p), Block::kThreads, sizeof(Block::Shared), p, partials);
}

static_assert(partial_bytes(1, 1, 1) == 0, "workspace_bytes disagrees with partial_bytes");

}  // namespace
#pragma GCC visibility pop

extern "C" int64_t gemmsmith_workspace_bytes(const void* arguments) {
  const Call* call = static_cast<const Call*>(arguments);
  return partial_bytes(call->batch, call->m, call->n);
}

// Returns null, or the reason for a failure.
extern "C" const char* gemmsmith_launch(const void* arguments) {
  const Call* call = static_cast<const Call*>(arguments);
  const Product p = describe(*call);
  float* partials = static_cast<float*>(call->workspace);
  Queue queue(*call);
  if (call->transpose_a) {
    call->transpose_b ? queue_multiply<false, true>(queue, p, partials)
                      : queue_multiply<false, false>(queue, p, partials);
  } else {
    call->transpose_b ? queue_multiply<true, true>(queue, p, partials)
                      : queue_multiply<true, false>(queue, p, partials);
  }
  queue_reduction(queue, p, partials);
  return queue.failure;
}
