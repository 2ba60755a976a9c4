// The k lowest values of a row, as the work of one thread block.
//
// A Block offers each(count, body), which runs body(i) for every i in any order with a barrier before and
// after, and an atomic increment. Only bodies write, so between two of them every thread reads the same
// state. The host has such a Block too, which is how this is tested without a GPU.
#pragma once

#include "core/candidates.h"
#include "core/matrix.h"

namespace flashgcg {

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;

// Lives in the block's shared memory.
struct SelectionState {
  uint32_t counts[kDigits];
  uint32_t digit;  // of the k-th key, in this pass
  uint32_t below;  // keys of this pass with a lower digit
  uint32_t kept;
};

// Writes the k lowest of `count` distinct keys to `kept`, in any order. A radix selection from the top digit.
template <class Block, class KeyAt>
FLASHGCG_SHARED void keep_lowest_keys(const Block& block, SelectionState& state, const KeyAt& key_at,
                                      int64_t count, int64_t k, uint64_t* kept) {
  uint64_t prefix = 0, known = 0;  // the k-th key's digits so far, and their mask
  int64_t wanted = k;              // among the keys that have that prefix
  for (int shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    block.each(kDigits, [&](int64_t digit) { state.counts[digit] = 0; });
    block.each(count, [&](int64_t i) {
      const uint64_t key = key_at(i);
      if ((key & known) == prefix) block.increment(state.counts[(key >> shift) % kDigits]);
    });
    block.each(kDigits, [&](int64_t digit) {
      int64_t below = 0;
      for (int64_t lower = 0; lower < digit; ++lower) below += state.counts[lower];
      if (below < wanted && wanted <= below + state.counts[digit]) {
        state.digit = uint32_t(digit);
        state.below = uint32_t(below);
      }
    });
    prefix |= uint64_t(state.digit) << shift;
    known |= uint64_t(kDigits - 1) << shift;
    wanted -= state.below;
    if (wanted == state.counts[state.digit]) break;
  }
  block.each(1, [&](int64_t) { state.kept = 0; });
  block.each(count, [&](int64_t i) {
    const uint64_t key = key_at(i);
    if ((key & known) > prefix) return;
    const int64_t place = block.increment(state.kept);
    if (place < k) kept[place] = key;
  });
}

struct LowestK {
  Matrix values, banned;
  // Optional: for each heat of neighbouring values, its lowest selection key as a signed number, with the
  // heat as the index. The k lowest values lie in the k heats with the lowest winners.
  Matrix winners;
  int64_t heat;
  Matrix scratch;  // [rows, 2k]
  Matrix out;

  template <class Block>
  FLASHGCG_METHOD void operator()(const Block& block, SelectionState& state, int64_t row) const {
    const int64_t k = out.cols;
    uint64_t* const kept = row_of<uint64_t>(scratch, row);
    uint64_t* const heats = kept + k;
    const bool narrowed = winners.data && winners.cols > k;
    if (narrowed) {
      const auto winner_at = [&](int64_t i) {
        return ((row_of<uint64_t>(winners, row)[i] ^ (1ull << 63)) >> 32 << 32) | uint64_t(i);
      };
      keep_lowest_keys(block, state, winner_at, winners.cols, k, heats);
    }
    const auto key_at = [&](int64_t i) {
      const int64_t index = narrowed ? selected_index(heats[i / heat]) * heat + i % heat : i;
      if (index >= values.cols) return selection_key(0.0f, true, index);  // after every real one
      const bool is_banned = banned.data && row_of<uint8_t>(banned, 0)[index];
      return selection_key(row_of<float>(values, row)[index], is_banned, index);
    };
    keep_lowest_keys(block, state, key_at, narrowed ? k * heat : values.cols, k, kept);
    block.each(k, [&](int64_t i) {
      int64_t rank = 0;
      for (int64_t other = 0; other < k; ++other) rank += kept[other] < kept[i];
      row_of<int64_t>(out, row)[rank] = selected_index(kept[i]);
    });
  }
};

}  // namespace flashgcg
