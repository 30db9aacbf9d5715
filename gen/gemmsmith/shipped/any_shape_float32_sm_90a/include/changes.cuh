// Finds out on the device whether a weight that stays packed has changed, since torch does not count every write.
//
// Reading a large weight whole would cost nearly half as much as packing it. So the weight is cut into groups of 32
// runs of 32 values, and most calls compare the checksum of two runs in each group: a fixed one, and the one with the
// group's largest magnitude, which is what clamping or replacing NaN changes. A group is read whole in every 32nd call,
// and in every call if the weight is small or if a sample would say little, as when it is mostly zeros.
#pragma once
#include <type_traits>

#include "queue.cuh"
#include "stored.h"

namespace gemmsmith {
namespace {

constexpr int kRunValues = 32, kGroupRuns = 32, kGroupValues = kGroupRuns * kRunValues;
constexpr int kCallsBetweenFullReads = 31, kCheckingWarps = 8;
constexpr int64_t kSmallWeightBytes = 4 << 20;

struct GroupRecord {
  uint64_t checksum, sample_checksum;
  int peak_run;
  int sampled_calls;  // that are left before it is read whole again
};

// A call that finds a change writes its own number to `flag`, so nobody has to clear that.
struct Change {
  uint64_t* flag;  // null for an operand that is packed in any case
  uint64_t call;

  // Whether a kernel that packs has nothing to do. It must have awaited the check.
  __device__ bool ruled_out() const { return flag && __ldcg(flag) != call; }
};

// What is kept beside a packed copy: the flag, and then the records.
inline int64_t record_bytes(int64_t values) { return 8 + (values / kGroupValues + 1) * sizeof(GroupRecord); }

__device__ inline uint64_t warp_checksum(uint64_t x) {
  return uint64_t(__reduce_add_sync(~0u, uint32_t(x >> 32))) << 32 | __reduce_add_sync(~0u, uint32_t(x));
}

// A warp takes a group, and a lane one value of each run. Without `recorded`, there is nothing to compare with yet.
template <typename Bits>
__global__ void __launch_bounds__(32 * kCheckingWarps)
find_changes(const Stored<Bits> weight, const Change change, const bool recorded) {
  let_next_start();
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) await_previous();  // see begin_packing
  __syncwarp();
  const unsigned group = blockIdx.x * kCheckingWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int64_t first = int64_t(group) * kGroupValues, count = weight.count();
  if (first >= count) return;
  const bool dense = weight.dense();
  const auto bits_at = [](const Bits* from) { return uint32_t(__ldg(from)) << (32 - 8 * sizeof(Bits)); };
  const auto load = [&](int run) -> uint32_t {
    const int64_t index = first + run * kRunValues + lane;
    if (index >= count) return 0;
    return bits_at(dense ? weight.data + index : weight.row(index / weight.width) + index % weight.width);
  };
  const auto term = [&](uint32_t bits, int run) { return checksum_term(bits, run * kRunValues + lane); };
  const int fixed_run = group * 0x9e3779b9u >> 27;  // scattered, so that every column is in the sample
  const auto sample = [&](int peak_run) {
    const uint32_t x = load(fixed_run), y = load(peak_run);
    return warp_checksum(term(x, fixed_run) + term(y, kGroupRuns + peak_run));
  };

  GroupRecord& record = reinterpret_cast<GroupRecord*>(change.flag + 1)[group];
  const GroupRecord old = recorded ? record : GroupRecord{};
  if (old.sampled_calls > 0 && sample(old.peak_run) == old.sample_checksum) {
    if (lane == 0) record.sampled_calls = old.sampled_calls - 1;
    return;
  }

  uint64_t checksum = 0;
  uint32_t peak = 0, before = 0, differing = 0;
  const auto add = [&](uint32_t bits, int run) {
    checksum += term(bits, run);
    peak = max(peak, 2 * bits / kGroupRuns * kGroupRuns + run);  // the magnitude, with its run in the last bits
    differing += bits != before, before = bits;
  };
  if (dense && first + kGroupValues <= count) {
#pragma unroll 16
    for (int run = 0; run < kGroupRuns; ++run) add(bits_at(weight.data + first + run * kRunValues + lane), run);
  } else {
#pragma unroll 1
    for (int run = 0; run < kGroupRuns; ++run) add(load(run), run);
  }
  GroupRecord now = {warp_checksum(checksum)};
  if (count * sizeof(Bits) > kSmallWeightBytes && __reduce_add_sync(~0u, differing) > kGroupValues / 8) {
    now.peak_run = __reduce_max_sync(~0u, peak) % kGroupRuns;
    now.sample_checksum = sample(now.peak_run);
    now.sampled_calls = kCallsBetweenFullReads;
  }
  const bool changed = !recorded || now.checksum != old.checksum;
  if (changed) now.sampled_calls = group % (now.sampled_calls + 1);  // so that the groups take turns
  if (lane == 0) record = now;
  if (lane == 0 && changed) *change.flag = change.call;
}

// An operand that stays packed from one call to the next, if `change` has a flag.
template <typename Side>
struct Kept {
  using Bits = std::conditional_t<sizeof(typename Side::Source::Element) == 4, uint32_t, uint16_t>;
  Stored<Bits> weight;
  Change change;
  bool recorded;  // an earlier call has packed it

  explicit operator bool() const { return change.flag; }

  void queue_check(Queue& queue) const {
    if constexpr (Side::kPacked) {
      const int blocks = int((weight.count() - 1) / (kGroupValues * kCheckingWarps) + 1);
      if (*this) queue.launch<find_changes<Bits>>({blocks, 32 * kCheckingWarps}, weight, change, recorded);
    }
  }

  // After a launch has failed, the records may describe values that were never packed.
  void forget(const Queue& queue) const {
    if (*this) cudaMemsetAsync(change.flag, 0, record_bytes(weight.count()), queue.stream);
  }
};

}  // namespace
}  // namespace gemmsmith
