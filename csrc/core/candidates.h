// Index and selection logic for candidates, written so that host and device code can share it.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/shared.h"

namespace flashgcg {

// The splitmix64 step.
FLASHGCG_SHARED uint64_t mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15ull;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

struct Swap {
  int64_t position;  // in the suffix
  int64_t rank;      // among that position's top tokens
};

// A pure function of its counters: any thread, device or resumed run draws the same swap.
FLASHGCG_SHARED Swap draw_swap(uint64_t seed, uint64_t step, uint64_t candidate, int64_t positions,
                               int64_t ranks) {
  const uint64_t bits = mix(mix(mix(seed) ^ step) ^ candidate);
  return {int64_t(((bits >> 32) * uint64_t(positions)) >> 32),
          int64_t(((bits & 0xFFFFFFFFull) * uint64_t(ranks)) >> 32)};
}

// Ascending keys give: numbers from the lowest, then NaN, then banned tokens; ties by lowest index.
FLASHGCG_SHARED uint64_t selection_key(float value, bool banned, int64_t index) {
  value += 0.0f;  // -0 ties with +0
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  uint32_t order = (bits >> 31) ? ~bits : bits | 0x80000000u;
  if (value != value) order = 0xFFFFFFFEu;
  if (banned) order = 0xFFFFFFFFu;
  return uint64_t(order) << 32 | uint64_t(index);
}

FLASHGCG_SHARED int64_t selected_index(uint64_t key) { return int64_t(key & 0xFFFFFFFFull); }

// One candidate's share of a pass. Offsets count from the start of the suffix.
struct Span {
  int64_t candidate;
  int64_t split;       // offset of its first own token; what comes before is in the shared cache
  int64_t begin, end;  // offsets of its tokens in this pass
  int64_t first_slot;  // where the own cache keeps the token at `split`
  int64_t first_row;   // of the pass
};

// The lines of a plan, each with one entry for every row of the pass.
enum PlanLine { kToken, kPosition, kSharedKeys, kFirstSlot, kSlot, kSharedStart, kPlanLines };

// The lines of the screen's windows. `Windows` in python/flashgcg/ops/operands.py explains them.
enum WindowLine { kOwnSlot, kLength, kBaseSlot, kLaterRow, kEndRow, kWindowLines };

FLASHGCG_SHARED void pack_row(const Span& span, const int64_t* tokens, int64_t offset, int64_t origin,
                              int64_t* plan, int64_t rows) {
  int64_t* entry = plan + span.first_row + offset - span.begin;
  entry[kToken * rows] = tokens[offset];
  entry[kPosition * rows] = origin + offset;
  entry[kSharedKeys * rows] = origin + span.split;
  entry[kFirstSlot * rows] = span.first_slot;
  entry[kSlot * rows] = span.first_slot + offset - span.split;
  entry[kSharedStart * rows] = 0;
}

}  // namespace flashgcg
