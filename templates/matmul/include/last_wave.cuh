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
  int steps, resident;
  int tiles = 0, rests = 0, rest_steps = 0;  // those that are cut, and how
  int turns = 0;                             // the most rests that one block sums
  int saved_steps = 0;

  // The cut that ends soonest, if any is worth it. The rests are done a little before the heads.
  static LastWave of(int64_t all_tiles, int steps, int resident) {
    constexpr int kMostRests = 7, kLeadCost = 4, kTurnCost = 8, kAddingCost = 5;
    const int tiles = int(all_tiles % resident), idle = resident - tiles;
    LastWave best = {all_tiles, steps, resident};
    for (int rests = 1; tiles && rests <= kMostRests && (rests == 1 || rests * tiles <= idle); ++rests) {
      const int turns = ceil_div(rests * tiles, idle);
      const int rest_steps = (steps - kLeadCost - (turns - 1) * kTurnCost) / (turns + rests);
      const int saved = rests * (rest_steps - kAddingCost);
      if (saved > best.saved_steps && saved > kAddingCost)
        best = {all_tiles - tiles, steps, resident, tiles, rests, rest_steps, turns, saved};
    }
    return best;
  }

  // Some parts have no steps, so that a block that takes every `resident`th gets a head or rests, and not both.
  HOST_DEVICE int parts() const { return int(tiles_before) + turns * resident; }

  __device__ Part part(int index) const {
    const int before = int(tiles_before), head_steps = steps - rests * rest_steps;
    if (index < before) return {index, Part::kWhole, 0, steps};
    const unsigned tiles = in_place(this->tiles), resident = in_place(this->resident);  // to spare registers
    const unsigned turn = (index - before) / resident, place = (index - before) % resident;
    if (place < tiles) return {before + int(place), 0, 0, turn ? 0 : head_steps};
    const unsigned rest = turn * (resident - tiles) + place - tiles;
    const int number = rest / tiles;
    return {before + int(rest % tiles), number + 1, head_steps + number * rest_steps, number < rests ? rest_steps : 0};
  }
};

}  // namespace gemmsmith
