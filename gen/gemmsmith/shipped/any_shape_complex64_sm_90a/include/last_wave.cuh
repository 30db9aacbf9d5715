// Stream-K for the last wave. Where that has fewer tiles than the device holds, each of them is cut along k into a head
// and some rests, and the blocks that would have idled sum the rests.
#pragma once
#include "product.h"
#include "ptx.cuh"

namespace gemmsmith {

// Steps of k of one tile. Number 0 is a head, and the rests follow it.
struct Part {
  static constexpr int kWhole = -1;
  int tile, number, first_step, steps;
};

struct LastWave {
  int64_t tiles_before;
  int steps;
  int tiles = 0, rests = 0, rest_steps = 0;  // those that are cut, and how
  int saved_steps = 0;

  // The cut that ends soonest, if any is worth it. The rests are done a little before the heads.
  static LastWave of(int64_t all_tiles, int steps, int resident) {
    constexpr int kMostRests = 7, kLeadCost = 4, kTurnCost = 8, kAddingCost = 5;
    const int tiles = int(all_tiles % resident), idle = resident - tiles;
    LastWave best = {all_tiles, steps};
    for (int rests = 1; tiles && rests <= kMostRests && (rests == 1 || rests * tiles <= idle); ++rests) {
      const int turns = ceil_div(rests * tiles, idle);  // the most rests that one block sums
      const int rest_steps = (steps - kLeadCost - (turns - 1) * kTurnCost) / (turns + rests);
      const int saved = rests * (rest_steps - kAddingCost);
      if (saved > best.saved_steps && saved > kAddingCost)
        best = {all_tiles - tiles, steps, tiles, rests, rest_steps, saved};
    }
    return best;
  }

  // The whole tiles come first, then the heads, then the rests.
  HOST_DEVICE int parts() const { return int(tiles_before) + tiles * (1 + rests); }

  __device__ Part part(int index) const {
    const int before = int(tiles_before), head_steps = steps - rests * rest_steps;
    if (index < before) return {index, Part::kWhole, 0, steps};
    const int tile = before + unsigned(index - before) % tiles, number = unsigned(index - before) / tiles;
    if (number == 0) return {tile, 0, 0, head_steps};
    return {tile, number, head_steps + (number - 1) * rest_steps, rest_steps};
  }
};

}  // namespace gemmsmith
