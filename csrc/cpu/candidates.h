// Integer work on candidates: the same code for every instruction set.
#pragma once

#include "core/matrix.h"

namespace flashgcg {

void draw_candidates(const Matrix& base, const Matrix& top, uint64_t seed, uint64_t step, const Matrix& out,
                     int threads);
void first_occurrences(const Matrix& candidates, const Matrix& out);
void pack_rows(const Matrix& tokens, const Matrix& spans, int64_t origin, const Matrix& plan, int threads);

}  // namespace flashgcg
