// Finds out on the device whether a weight that stays packed has changed, since torch does not count every write.
//
// Reading a large weight whole would cost nearly half as much as packing it. So the weight is cut into groups of 1,024
// values, and most calls check two runs of 16 in each group: a fixed one, and the one with the group's largest
// magnitude, which is what clamping or replacing NaN changes. A group is read whole in every 32nd call, and in every
// call if the weight is small or if a sample would say little, as when the group is mostly zeros.
#pragma once
#include <type_traits>

#include "queue.cuh"
#include "stored.h"

namespace gemmsmith {
namespace {

constexpr int kGroupValues = 1024, kGroupQuads = kGroupValues / 4, kRunQuads = 4, kGroupRuns = kGroupQuads / kRunQuads;
constexpr int kCallsBetweenFullReads = 31, kCheckingWarps = 4;
constexpr int64_t kSmallWeightBytes = 4 << 20;

struct alignas(16) GroupRecord {
  uint64_t checksum;
  uint32_t sample_checksum;
  uint8_t peak_run;
  uint8_t interval;       // the calls that take a sample between two full reads
  uint8_t sampled_calls;  // how many of them are left
};

// A call that finds a change writes its own number to `flag`, so nobody has to clear that.
struct Change {
  uint64_t* flag;  // null for an operand that is packed in any case
  uint64_t call;

  // Whether a kernel that packs has nothing to do. It must have awaited the check.
  __device__ bool ruled_out() const { return flag && __ldcg(flag) != call; }
};

// What is kept beside a packed copy: the flag in the place of one record, and then each group's.
inline int64_t record_bytes(int64_t values) { return (values / kGroupValues + 2) * sizeof(GroupRecord); }

// A weight, read as quads of bits with the sign on top. Past its end it has zeros.
template <typename Bits>
struct Checked : Stored<Bits> {
  static constexpr int kShift = 32 - 8 * sizeof(Bits);
  int64_t values, whole_quads;  // the first `whole_quads` can each be read at once

  Checked(const Stored<Bits>& weight = {})
      : Stored<Bits>(weight), values(weight.count()), whole_quads(weight.dense() ? values / 4 : 0) {}

  HOST_DEVICE bool small() const { return values * sizeof(Bits) <= kSmallWeightBytes; }
  // Four samples a warp keep the grid within one wave, so that the next kernel can start at once.
  HOST_DEVICE int groups_a_warp() const { return small() ? 1 : 4; }

  __device__ uint4 whole_quad(int64_t index) const {
    const auto x = __ldg(reinterpret_cast<const std::conditional_t<kShift != 0, ushort4, uint4>*>(this->data) + index);
    return {uint32_t(x.x) << kShift, uint32_t(x.y) << kShift, uint32_t(x.z) << kShift, uint32_t(x.w) << kShift};
  }

  __device__ uint4 quad(int64_t index) const { return index < whole_quads ? whole_quad(index) : gather_quad(index); }

  __device__ uint4 gather_quad(int64_t index) const {
    uint4 x = {};
#pragma unroll 1
    for (int64_t i = 4 * index; i < 4 * index + 4; ++i) {
      const uint32_t bits = i < values ? __ldg(this->row(i / this->width) + i % this->width) : 0;
      x = {x.y, x.z, x.w, bits << kShift};
    }
    return x;
  }
};

__device__ inline uint64_t quad_checksum(uint4 x, int position) {
  return checksum_term(uint64_t(x.y) << 32 | x.x, 2 * position) +
         checksum_term(uint64_t(x.w) << 32 | x.z, 2 * position + 1);
}

// Each eight lanes take one group, and a lane one quad of its two runs.
template <typename Bits>
__device__ inline uint32_t sample_checksum(const Checked<Bits>& weight, int64_t group, int peak_run) {
  const int member = threadIdx.x % 8, fixed_run = uint32_t(group) * 0x9e3779b9u >> 26;  // scattered over the columns
  const int quad = (member < kRunQuads ? fixed_run : peak_run) * kRunQuads + member % kRunQuads;
  uint32_t sum = quad_checksum(weight.quad(group * kGroupQuads + quad), member);
  for (int distance = 1; distance < 8; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// A warp reads a whole group. The record lacks its sample.
template <typename Bits>
__device__ inline GroupRecord read_group(const Checked<Bits>& weight, int64_t group) {
  const int lane = threadIdx.x % 32;
  uint64_t checksum = 0;
  uint32_t peak = 0, differing = 0;
  const auto add = [&](uint4 x, int quad) {
    checksum += quad_checksum(x, quad);
    x = {2 * x.x, 2 * x.y, 2 * x.z, 2 * x.w};  // magnitudes: NaN is the largest, and a mask's zeros are all equal
    const uint32_t largest = max(max(x.x, x.y), max(x.z, x.w));
    peak = max(peak, largest / kGroupRuns * kGroupRuns + quad / kRunQuads);  // with its run in the last bits
    differing += (x.x != x.z) + (x.y != x.w);  // not neighbours, which may be a complex number's parts
  };
  if ((group + 1) * kGroupQuads <= weight.whole_quads) {
#pragma unroll
    for (int i = 0; i < kGroupQuads; i += 32) add(weight.whole_quad(group * kGroupQuads + i + lane), i + lane);
  } else {
#pragma unroll 1
    for (int i = 0; i < kGroupQuads; i += 32) add(weight.gather_quad(group * kGroupQuads + i + lane), i + lane);
  }
  const uint64_t high = __reduce_add_sync(~0u, uint32_t(checksum >> 32));
  const bool varied = __reduce_add_sync(~0u, differing) > kGroupValues / 16;  // an eighth of the pairs
  const uint8_t peak_run = __reduce_max_sync(~0u, peak) % kGroupRuns;
  const uint8_t interval = varied && !weight.small() ? kCallsBetweenFullReads : 0;
  return {high << 32 | __reduce_add_sync(~0u, uint32_t(checksum)), 0, peak_run, interval};
}

// Without `recorded`, there is nothing to compare with yet.
template <typename Bits>
__global__ void __launch_bounds__(32 * kCheckingWarps)
find_changes(const Checked<Bits> weight, const Change change, const bool recorded) {
  let_next_start();
  const int each = weight.groups_a_warp(), mine = threadIdx.x % 32 / 8;
  const int64_t first = (int64_t(blockIdx.x) * kCheckingWarps + threadIdx.x / 32) * each, group = first + mine;
  const bool active = mine < each && group * kGroupValues < weight.values;
  GroupRecord* const place = reinterpret_cast<GroupRecord*>(change.flag) + 1 + group;
  GroupRecord record = active && recorded ? *place : GroupRecord{};

  bool suspect = active && record.sampled_calls-- == 0, changed = false;
  if (!weight.small()) suspect |= active & (sample_checksum(weight, group, record.peak_run) != record.sample_checksum);
#pragma unroll 1
  for (unsigned lanes = __ballot_sync(~0u, suspect) & 0x01010101; lanes; lanes &= lanes - 1) {
    const int which = __ffs(lanes) / 8;
    const GroupRecord now = read_group(weight, first + which);
    if (which != mine) continue;
    changed = !recorded || now.checksum != record.checksum;
    if (changed) record = now;
    // The blocks take turns, with one group of each warp at a time. So most blocks soon make way for the next kernel.
    record.sampled_calls = record.interval & (changed ? blockIdx.x * 4 + mine : ~0u);
  }
  if (__any_sync(~0u, changed)) {
    const uint32_t sample = sample_checksum(weight, group, record.peak_run);
    if (changed) record.sample_checksum = sample, *change.flag = change.call;
  }
  if (active && threadIdx.x % 8 == 0) *place = record;
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) await_previous();  // see begin_packing
}

// An operand that stays packed from one call to the next, if `change` has a flag.
template <typename Side>
struct Kept {
  using Bits = std::conditional_t<sizeof(typename Side::Source::Element) == 4, uint32_t, uint16_t>;
  Checked<Bits> weight;
  Change change;
  bool recorded;  // an earlier call has packed it

  explicit operator bool() const { return change.flag; }

  void queue_check(Queue& queue) const {
    if constexpr (Side::kPacked) {
      const int blocks = int((weight.values - 1) / (kGroupValues * weight.groups_a_warp() * kCheckingWarps) + 1);
      if (*this) queue.launch<find_changes<Bits>>({blocks, 32 * kCheckingWarps}, weight, change, recorded);
    }
  }

  // After a launch has failed, the records may describe values that were never packed.
  void forget(const Queue& queue) const {
    if (*this) cudaMemsetAsync(change.flag, 0, record_bytes(weight.values), queue.stream);
  }
};

}  // namespace
}  // namespace gemmsmith
