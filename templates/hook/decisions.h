// What Python has decided about each kind of call, kept so that any thread finds it with no lock and no allocation.

#include <atomic>
#include <cstdint>
#include <cstring>

#include "call.h"

struct Tally {
  int64_t calls, refused;
  const char* refusal;  // why the last launch was refused
};

// Filled by Python: serving/native.py has the same fields.
struct Decision {
  int64_t until_ns;                    // when to ask again, by the monotonic clock. 0 for never
  Tally* tally;                        // null if the call is no product, and torch will say why
  const char* (*launch)(const Call*);  // null leaves the call to torch
  const char* name;                    // for the profiler
  int32_t (*find_stream)(int32_t device, void** stream);  // null on the CPU
  void* allocator;                                        // filled by the hook
  int64_t workspace_bytes;
  int64_t copies_a, copies_b, copies_bias;  // first, to where the kernel can read them
  int64_t takes_bias;                       // the kernel adds the addend itself
  int64_t scales, adds;                     // alpha and the addend follow, in passes of torch's
  int64_t workspace_on_host;                // the GPU has no room for it
  Call call;                                // lacks only addresses
};

// All that a decision depends on.
struct Key {
  static constexpr int kMostWords = 36;

  int length = 0;
  uint64_t hash = 0;
  uint64_t words[kMostWords];

  void add(uint64_t word) {
    words[length++] = word;
    hash = ((hash << 23 | hash >> 41) ^ word) * 0x9e3779b97f4a7c15;
  }
};

// A key has one set of a few slots. A full set gives them up in turn, so a new kind of call costs one old one at most.
// A slot's version is odd while it is written: a reader that sees it change has found nothing, and asks Python.
class Decisions {
 public:
  bool find(const Key& key, Decision& found) const {
    const Set& set = sets_[key.hash >> (64 - kSetBits)];
    for (int way = 0; way < kWays; ++way) {
      if (set.hashes[way].load(std::memory_order_relaxed) != key.hash) continue;
      const Slot& slot = set.slots[way];
      const uint32_t version = slot.version.load(std::memory_order_acquire);
      if (slot.length != key.length || std::memcmp(slot.words, key.words, key.length * sizeof(uint64_t))) continue;
      found.until_ns = slot.decision.until_ns, found.tally = slot.decision.tally;
      if ((found.launch = slot.decision.launch)) found = slot.decision;
      std::atomic_thread_fence(std::memory_order_acquire);
      if (version % 2 == 0 && slot.version.load(std::memory_order_relaxed) == version) return true;
    }
    return false;
  }

  void keep(const Key& key, const Decision& decision) {
    Set& set = sets_[key.hash >> (64 - kSetBits)];
    int way = 0;  // that of the decision which this one replaces, or else the next in turn
    while (way < kWays && set.hashes[way].load(std::memory_order_relaxed) != key.hash) ++way;
    if (way == kWays) way = set.turn.fetch_add(1, std::memory_order_relaxed) % kWays;
    Slot& slot = set.slots[way];
    uint32_t version = slot.version.load(std::memory_order_relaxed) & ~1u;
    if (!slot.version.compare_exchange_strong(version, version + 1)) return;  // another thread is writing it
    std::atomic_thread_fence(std::memory_order_release);
    slot.length = key.length;
    std::memcpy(slot.words, key.words, key.length * sizeof(uint64_t));
    slot.decision = decision;
    set.hashes[way].store(key.hash, std::memory_order_relaxed);
    slot.version.store(version + 2, std::memory_order_release);
  }

 private:
  static constexpr int kSetBits = 13, kWays = 8;  // 65,536 slots, whose pages are touched only as they fill

  struct Slot {
    std::atomic<uint32_t> version;
    int length;
    uint64_t words[Key::kMostWords];
    Decision decision;
  };

  struct Set {
    std::atomic<uint64_t> hashes[kWays];
    std::atomic<uint32_t> turn;
    Slot slots[kWays];
  };

  Set sets_[1 << kSetBits];
};
