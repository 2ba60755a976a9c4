// Candidate kernels as the work of one thread. No item reads what another writes, so any order will do.
#pragma once

#include "core/candidates.h"
#include "core/matrix.h"

namespace flashgcg {

// An item is one token of `out`.
struct DrawCandidates {
  Matrix base, top;
  uint64_t seed, step;
  Matrix out;

  FLASHGCG_METHOD void operator()(int64_t item) const {
    const int64_t candidate = item / out.cols, position = item % out.cols;
    const Swap swap = draw_swap(seed, step, candidate, top.rows, top.cols);
    row_of<int64_t>(out, candidate)[position] = position == swap.position
                                                    ? row_of<int64_t>(top, position)[swap.rank]
                                                    : row_of<int64_t>(base, 0)[position];
  }
};

struct HashRows {
  Matrix candidates, out;

  FLASHGCG_METHOD void operator()(int64_t row) const {
    uint64_t hash = 0;
    for (int64_t i = 0; i < candidates.cols; ++i) hash = mix(hash ^ row_of<uint64_t>(candidates, row)[i]);
    row_of<uint64_t>(out, 0)[row] = hash;
  }
};

// The hashes only save comparisons: rows are equal when their tokens are.
struct FirstOccurrences {
  Matrix candidates, hashes, out;

  FLASHGCG_METHOD bool equal(int64_t a, int64_t b) const {
    if (row_of<int64_t>(hashes, 0)[a] != row_of<int64_t>(hashes, 0)[b]) return false;
    for (int64_t i = 0; i < candidates.cols; ++i)
      if (row_of<int64_t>(candidates, a)[i] != row_of<int64_t>(candidates, b)[i]) return false;
    return true;
  }

  FLASHGCG_METHOD void operator()(int64_t row) const {
    int64_t first = 0;
    while (first < row && !equal(first, row)) ++first;
    row_of<int64_t>(out, 0)[row] = first;
  }
};

// An item is one row of the plan.
struct PackRows {
  Matrix tokens, spans;
  int64_t origin;
  Matrix plan;

  FLASHGCG_METHOD const Span& span(int64_t index) const {
    return *reinterpret_cast<const Span*>(row_of<int64_t>(spans, index));
  }

  FLASHGCG_METHOD void operator()(int64_t row) const {
    int64_t low = 0, high = spans.rows;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (span(middle).first_row <= row ? low : high) = middle;
    }
    const Span& found = span(low);
    pack_row(found, row_of<int64_t>(tokens, found.candidate), found.begin + row - found.first_row, origin,
             row_of<int64_t>(plan, 0), plan.stride);
  }
};

}  // namespace flashgcg
