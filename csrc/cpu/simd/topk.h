// The k lowest values of each row, without sorting the row.
#pragma once

#include "core/candidates.h"
#include "cpu/kernels.h"
#include "cpu/simd/vector.h"
#include "cpu/threads.h"

namespace flashgcg {
namespace {

// Keeps a pool of up to 2k keys. Once k are known, whole vectors above the k-th are skipped.
void lowest_k(const TopKArgs& args, int threads) {
  const int64_t k = args.out.cols, size = args.values.cols, capacity = 2 * k + kLanes;
  const uint8_t* banned = static_cast<const uint8_t*>(args.banned.data);
  auto* const pools = static_cast<uint64_t*>(scratch(kThreadScratch, 8 * threads * capacity));
  parallel_for(threads, args.values.rows, [&](int thread, int64_t row) {
    const float* values = row_of<float>(args.values, row);
    uint64_t* const pool = pools + thread * capacity;
    int64_t count = 0;
    uint64_t worst_key = ~uint64_t{0};
    float worst = kInfinity;
    for (int64_t at = 0; at < size; at += kLanes) {
      if (sum_lanes(select(load(values + at, size - at) > worst, Vec{}, splat(1.0f))) == 0) continue;
      for (int64_t i = at; i < lesser(size, at + kLanes); ++i) {
        const uint64_t key = selection_key(values[i], banned && banned[i], i);
        if (key < worst_key) pool[count++] = key;
      }
      if (count >= 2 * k) {
        keep_lowest(pool, count, k);
        count = k;
        worst_key = pool[k - 1];
        const int64_t index = selected_index(worst_key);
        worst = banned && banned[index] ? kInfinity : values[index];
      }
    }
    keep_lowest(pool, count, k);
    for (int64_t i = 0; i < k; ++i) row_of<int64_t>(args.out, row)[i] = selected_index(pool[i]);
  });
}

}  // namespace
}  // namespace flashgcg
