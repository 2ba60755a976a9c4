// The Python face of the CUDA kernels: every shape is checked here, and the GIL is released.
//
// Each function first takes (device, stream). With a device of -1 the matrices are the host's, and the same
// kernel bodies run there.
#include <pybind11/pybind11.h>

#include <utility>

#include "core/arguments.h"
#include "cuda/launch.h"

namespace flashgcg {
namespace {

using Where = std::pair<int, uintptr_t>;

struct HostBlock {
  // Odd items downward, then even ones upward: a body that relies on an order fails its tests.
  template <class Body>
  void each(int64_t count, const Body& body) const {
    for (int64_t i = count - 1 - count % 2; i > 0; i -= 2) body(i);
    for (int64_t i = 0; i < count; i += 2) body(i);
  }

  uint32_t increment(uint32_t& counter) const { return counter++; }
};

template <class Job>
void run_items(Where where, const Job& job, int64_t count) {
  if (where.first < 0) return HostBlock{}.each(count, job);
  launch_items({where.first, where.second}, job, count);
}

void lowest_k(Where where, Matrix values, Matrix banned, Matrix winners, int64_t heat, Matrix scratch,
              Matrix out) {
  require_dtype(values, DType::kFloat32, "values");
  require(0 < out.cols && out.cols <= values.cols, "k must be between 1 and the row's length");
  require(values.cols <= INT32_MAX && 0 < heat && heat <= INT32_MAX, "the row or the heat is out of range");
  if (banned.data) require_shape(banned, 1, values.cols, DType::kBool, "banned");
  if (winners.data)
    require_shape(winners, values.rows, (values.cols + heat - 1) / heat, DType::kInt64, "winners");
  require_shape(scratch, values.rows, 2 * out.cols, DType::kInt64, "scratch");
  require_shape(out, values.rows, out.cols, DType::kInt64, "out");
  const LowestK job{values, banned, winners, heat, scratch, out};
  if (where.first >= 0) return launch_selection({where.first, where.second}, job);
  SelectionState state;
  memset(&state, 0xFF, sizeof state);  // shared memory does not start at zero either
  for (int64_t row = 0; row < values.rows; ++row) job(HostBlock{}, state, row);
}

void draw_candidates(Where where, Matrix base, Matrix top, uint64_t seed, uint64_t step, Matrix out) {
  require(top.rows > 0 && top.cols > 0, "there is nothing to draw from");
  require_dtype(top, DType::kInt64, "top");
  require_shape(base, 1, top.rows, DType::kInt64, "base");
  require_shape(out, out.rows, top.rows, DType::kInt64, "out");
  run_items(where, DrawCandidates{base, top, seed, step, out}, out.rows * out.cols);
}

void hash_rows(Where where, Matrix candidates, Matrix out) {
  require_dtype(candidates, DType::kInt64, "candidates");
  require_shape(out, 1, candidates.rows, DType::kInt64, "out");
  run_items(where, HashRows{candidates, out}, candidates.rows);
}

void first_occurrences(Where where, Matrix candidates, Matrix hashes, Matrix out) {
  require_dtype(candidates, DType::kInt64, "candidates");
  require_shape(hashes, 1, candidates.rows, DType::kInt64, "hashes");
  require_like(out, hashes, "out");
  run_items(where, FirstOccurrences{candidates, hashes, out}, candidates.rows);
}

// The spans' contents are checked in Python, before they leave the host.
void pack_rows(Where where, Matrix tokens, Matrix spans, int64_t origin, Matrix plan) {
  require_dtype(tokens, DType::kInt64, "tokens");
  require_shape(spans, spans.rows, sizeof(Span) / sizeof(int64_t), DType::kInt64, "spans");
  require_shape(plan, kPlanLines, spans.rows ? plan.cols : 0, DType::kInt64, "plan");
  run_items(where, PackRows{tokens, spans, origin, plan}, plan.cols);
}

}  // namespace
}  // namespace flashgcg

PYBIND11_MODULE(_cuda, module) {
  const auto without_gil = pybind11::call_guard<pybind11::gil_scoped_release>();
  module.def("lowest_k", flashgcg::lowest_k, without_gil);
  module.def("draw_candidates", flashgcg::draw_candidates, without_gil);
  module.def("hash_rows", flashgcg::hash_rows, without_gil);
  module.def("first_occurrences", flashgcg::first_occurrences, without_gil);
  module.def("pack_rows", flashgcg::pack_rows, without_gil);
}
