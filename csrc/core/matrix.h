// A borrowed two-dimensional array. The extension links no libtorch, so tensors arrive as these.
#pragma once

#include <cstdint>

#include "core/shared.h"

namespace flashgcg {

enum class DType { kFloat32, kBFloat16, kInt64, kBool };

struct Matrix {
  void* data = nullptr;  // null for an optional argument that was left out
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // elements from one row to the next; a row is contiguous
  DType dtype = DType::kFloat32;
};

template <class T>
FLASHGCG_SHARED T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

}  // namespace flashgcg
