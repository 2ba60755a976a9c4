#include "cpu/candidates.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "core/candidates.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace flashgcg {
namespace {

// These bodies take nanoseconds, so a task holds many.
template <class Body>
void for_each_item(int threads, int64_t count, const Body& body) {
  constexpr int64_t kItems = 256;
  parallel_for(threads, (count + kItems - 1) / kItems, [&](int, int64_t task) {
    for (int64_t i = task * kItems; i < std::min(count, (task + 1) * kItems); ++i) body(i);
  });
}

}  // namespace

void keep_lowest(uint64_t* keys, int64_t count, int64_t k) {
  std::nth_element(keys, keys + k - 1, keys + count);
  std::sort(keys, keys + k);
}

void draw_candidates(const Matrix& base, const Matrix& top, uint64_t seed, uint64_t step, const Matrix& out,
                     int threads) {
  for_each_item(threads, out.rows, [&](int64_t candidate) {
    int64_t* tokens = row_of<int64_t>(out, candidate);
    std::copy_n(row_of<int64_t>(base, 0), base.cols, tokens);
    const Swap swap = draw_swap(seed, step, candidate, top.rows, top.cols);
    tokens[swap.position] = row_of<int64_t>(top, swap.position)[swap.rank];
  });
}

void first_occurrences(const Matrix& candidates, const Matrix& out) {
  std::unordered_map<std::string_view, int64_t> seen(2 * candidates.rows);
  for (int64_t i = 0; i < candidates.rows; ++i) {
    const std::string_view bytes(reinterpret_cast<const char*>(row_of<int64_t>(candidates, i)),
                                 candidates.cols * sizeof(int64_t));
    row_of<int64_t>(out, 0)[i] = seen.emplace(bytes, i).first->second;
  }
}

void pack_rows(const Matrix& tokens, const Matrix& spans, int64_t origin, const Matrix& plan, int threads) {
  for_each_item(threads, spans.rows, [&](int64_t i) {
    const Span& span = *reinterpret_cast<const Span*>(row_of<int64_t>(spans, i));
    for (int64_t offset = span.begin; offset < span.end; ++offset)
      pack_row(span, row_of<int64_t>(tokens, span.candidate), offset, origin, row_of<int64_t>(plan, 0),
               plan.stride);
  });
}

}  // namespace flashgcg
