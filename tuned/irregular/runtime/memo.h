// Remembers what Python has decided about each kind of call.
#pragma once
#include <ATen/core/Tensor.h>
#include <pthread.h>

#include <atomic>
#include <bit>
#include <deque>
#include <thread>
#include <unordered_map>

namespace gemmsmith {
namespace {

// All that a decision may depend on. In a file this large the compiler inlines too little unless it is told to flatten.
class Key {
 public:
  C10_ALWAYS_INLINE void add(uint64_t word) {
    *grown_by(1) = word;
    hash_ = mixed(hash_, word);
  }

  // Everything about a tensor but its address and its values. `flag` is one more bit, for the caller.
  [[gnu::flatten]] C10_NOINLINE void add(const at::Tensor& tensor, bool flag = false) {
    const c10::TensorImpl& x = *tensor.unsafeGetTensorImpl();
    const uint64_t keys = x.key_set().raw_repr();  // the kind of device, and whether it is negated, conjugated or named
    if (!tensor.defined()) return add(keys);
    const c10::IntArrayRef sizes = x.sizes(), strides = x.strides();
    const uint64_t device = uint8_t(x.device().index()), misalignment = uintptr_t(x.data()) % ALIGNMENT_BYTES;
    const uint64_t dtype = int(tensor.scalar_type());

    // Two words a step, with one check for room and the hash in a register.
    uint64_t *next = grown_by(2 + 2 * sizes.size()), hash = hash_;
    const auto pair = [&](uint64_t a, uint64_t b) {
      *next++ = a, *next++ = b;
      hash = mixed(hash, std::rotl(a, 32) ^ b);
    };
    pair(keys, sizes.size() << 32 | device << 24 | dtype << 16 | misalignment << 1 | flag);
    for (size_t axis = 0; axis < sizes.size(); ++axis) pair(sizes[axis], strides[axis]);
    hash_ = hash;
  }

  bool operator==(const Key& other) const {
    return words_.size() == other.words_.size() && !std::memcmp(words_.data(), other.words_.data(), 8 * words_.size());
  }

  struct Hash {
    size_t operator()(const Key& key) const { return key.hash_; }
  };

 private:
  static uint64_t mixed(uint64_t hash, uint64_t word) { return (std::rotl(hash, 23) ^ word) * 0x9e3779b97f4a7c15; }

  // Returns the first of the new words.
  C10_ALWAYS_INLINE uint64_t* grown_by(size_t more) {
    const size_t before = words_.size();
    if (C10_UNLIKELY(before + more > words_.capacity())) words_.reserve(before + more);
    words_.set_size(before + more);
    return words_.data() + before;
  }

  c10::SmallVector<uint64_t, 52> words_;  // room for attention with a mask
  uint64_t hash_ = 0;
};

// Guards every Memo, at half the cost of a std::mutex. It is held only for a lookup, and never while a decision is
// destroyed, which may wait for the GIL. A fork takes it too, so that no child inherits it from another thread.
class MemoLock {
 public:
  MemoLock() { lock(); }
  ~MemoLock() { unlock(); }

 private:
  static void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  static void unlock() { held_.store(false, std::memory_order_release); }

  static inline std::atomic<bool> held_ = false;
  static inline const int taken_by_forks_ = pthread_atfork(lock, unlock, unlock);
};

// When it is full, each new decision replaces the oldest.
template <typename Decision>
class Memo {
 public:
  using Kept = std::shared_ptr<const Decision>;

  [[gnu::flatten]] std::optional<Kept> find(const Key& key) const {
    const MemoLock lock;
    const auto found = kept_.find(key);
    return found == kept_.end() ? std::nullopt : std::optional(found->second);
  }

  void keep(const Key& key, Kept decision) {
    const MemoLock lock;
    const auto [place, is_new] = kept_.try_emplace(key);
    place->second.swap(decision);
    if (is_new) oldest_first_.push_back(&place->first);
    if (kept_.size() <= kMostDecisions) return;
    decision = std::move(kept_.extract(*oldest_first_.front()).mapped());
    oldest_first_.pop_front();
  }

  void clear() {
    decltype(kept_) forgotten;
    const MemoLock lock;
    forgotten.swap(kept_), oldest_first_.clear();
  }

 private:
  static constexpr size_t kMostDecisions = 1 << 16;

  std::unordered_map<Key, Kept, Key::Hash> kept_;
  std::deque<const Key*> oldest_first_;
};

}  // namespace
}  // namespace gemmsmith
