// Cuts a pass into jobs, which blocks take as they become free, and lays out its workspace.
#pragma once
#include "stage.cuh"

namespace gemmsmith {

// The bits of two magnitudes that are the greatest in one head's gradient, so that an integer maximum finds them.
struct Verdict {
  uint32_t doubt, size;

  __device__ bool stands() const {
    return __uint_as_float(size) < INFINITY && __uint_as_float(doubt) <= 0x1p-22f * __uint_as_float(size);
  }
};

// Which of a pass's results are repaired. The second is logsumexp or dV. The gradients' scores are truncated as the
// forward pass's were, and the two errors cancel in P only if logsumexp came from the same scores. So those two stay
// wherever they can.
enum Mark : uint8_t { kStands, kRepairFirst, kRepairAll };

struct Span {
  int begin, end;
};

// kBlockM own rows of one head, and the tiles that they meet. There is always one, even if all its keys are hidden.
struct Job {
  int batch, head, row;
  Span tiles;
  int steps;  // 0 once no job is left
};

template <typename Spec>
struct Work {
  static constexpr bool kOwnsKeys = Problem<Spec>::kOwnsKeys;
  static constexpr int kVerdictsEach = Spec::kPass == kKeyGrad ? 2 : Spec::kPass == kQueryGrad;
  static constexpr int64_t kCachedBytes = 16 << 20;  // of streamed tiles, which should stay in L2 while jobs read them

  int heads;       // with own rows, over the whole batch
  int blocks;      // of kBlockM own rows, in a head
  int bands;       // of kWarpRows own rows, in a head
  int tiles;       // streamed, in a head
  int section;     // so many heads' jobs are dealt out together, the longest first
  bool by_batch;   // whether sequences that share a mask follow one another, so that it is read from memory once
  int stage_count, packed_first;  // the streamed tiles, and how many of them are packed before the summing starts
  int64_t bytes;   // of workspace

  int* taken;            // how many jobs have been taken, and how many tensors of later stages for packing
  uint32_t* ready;       // how many of a stage's two tensors are packed
  Verdict* verdicts;     // of the gradients: kVerdictsEach for a head
  Mark* marks;           // forward: one a band
  Span* visible;         // under a key mask: the keys from a sequence's first visible one to its last
  Stage<Spec>* stages;   // in the order in which jobs need them

  Work(const Problem<Spec>& p, int multiprocessors)
      : heads(p.batch * p.own_heads()), blocks(tiles_of(p.own_rows(), Spec::kBlockM)),
        bands(tiles_of(p.own_rows(), kWarpRows)), tiles(tiles_of(p.streamed_rows(), Spec::kBlockN)), section(1),
        by_batch(Spec::kMask == kFullMask && p.mask.batch_step == 0 && p.mask.head_step != 0),
        bytes(Spec::kPass == kForward ? 0 : p.delta_bytes()) {
    if (p.causal) {
      const int64_t head_bytes = int64_t(sizeof(Stage<Spec>)) * tiles * p.streamed_heads() / p.own_heads();
      const int wanted = max(int(kCachedBytes / head_bytes), tiles_of(2 * multiprocessors, blocks));
      section = tiles_of(heads, max(heads / wanted, 1));
    }
    stage_count = Spec::kStageSplit ? 0 : p.batch * p.streamed_heads() * tiles;
    // Idle warps pack as many as they can without keeping a job waiting. They are too late for the first wave.
    const int first_heads = min(heads, tiles_of(tiles_of(multiprocessors, blocks), section) * section);
    const float uses = float(blocks) * (kOwnsKeys ? 1 : p.group) / (p.causal ? 2 : 1);
    packed_first = stage_count -
                   int(int64_t(stage_count) * (heads - first_heads) / heads * fminf(uses * Spec::kMeanwhile / 8, 1.f));
    take(p, taken, 2);
    take(p, verdicts, heads * kVerdictsEach);
    take(p, marks, Spec::kPass == kForward ? int64_t(heads) * bands : 0);
    take(p, visible, Spec::kMask == kKeyMask ? p.batch : 0);
    take(p, ready, stage_count);
    take(p, stages, stage_count);
  }

  HOST_DEVICE int jobs() const { return heads * blocks; }

  __device__ Job job(const Problem<Spec>& p, int index) const {
    if (index >= jobs()) return {};
    const int first = index / (section * blocks) * section, within = index - first * blocks;
    const int count = min(section, heads - first), rank = within / count, pair = first + within % count;
    Job job;
    job.batch = by_batch ? pair % p.batch : pair / p.own_heads();
    job.head = by_batch ? pair / p.batch : pair % p.own_heads();
    job.row = (kOwnsKeys ? rank : blocks - 1 - rank) * Spec::kBlockM;
    const Span keys = Spec::kMask == kKeyMask ? visible[job.batch] : Span{0, p.keys};
    if constexpr (kOwnsKeys) {
      const bool hidden = job.row >= keys.end || job.row + Spec::kBlockM <= keys.begin;
      job.tiles = {hidden ? tiles - 1 : min(p.causal ? job.row / Spec::kBlockN : 0, tiles - 1), tiles};
    } else {
      const int end = p.causal ? min(keys.end, min(job.row + Spec::kBlockM, p.queries)) : keys.end;
      job.tiles = end > keys.begin ? Span{keys.begin / Spec::kBlockN, tiles_of(end, Spec::kBlockN)} : Span{0, 1};
    }
    job.steps = (job.tiles.end - job.tiles.begin) * (kOwnsKeys ? p.group : 1);
    return job;
  }

  // The number of the first stage of a streamed head.
  __device__ int first_stage(const Problem<Spec>& p, int batch, int head) const {
    return (by_batch ? head * p.batch + batch : batch * p.streamed_heads() + head) * tiles;
  }
  __device__ TilePlace place_of(const Problem<Spec>& p, int stage) const {
    const int pair = stage / tiles, inner = by_batch ? p.batch : p.streamed_heads();
    const int row = stage % tiles * Spec::kBlockN;
    return by_batch ? TilePlace{pair % inner, pair / inner, row} : TilePlace{pair / inner, pair % inner, row};
  }
  __device__ Verdict& verdict(const Problem<Spec>& p, int batch, int head, int which) const {
    return verdicts[(batch * p.own_heads() + head) * kVerdictsEach + which];
  }

 private:
  template <typename Part>
  void take(const Problem<Spec>& p, Part*& part, int64_t count) {
    part = reinterpret_cast<Part*>(reinterpret_cast<uintptr_t>(p.workspace) + bytes);
    bytes += (count * int64_t(sizeof(Part)) + 127) / 128 * 128;
  }
};

}  // namespace gemmsmith
