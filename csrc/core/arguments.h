// Matrices from Python, and the checks that keep a wrong call from reaching a kernel.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "core/matrix.h"

// A matrix arrives as (address, rows, cols, stride, dtype), or as None when it is left out.
template <>
struct pybind11::detail::type_caster<flashgcg::Matrix> {
  PYBIND11_TYPE_CASTER(flashgcg::Matrix, const_name("Matrix"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const auto [address, rows, cols, stride, dtype] =
        source.cast<std::tuple<uintptr_t, int64_t, int64_t, int64_t, int>>();
    value = {reinterpret_cast<void*>(address), rows, cols, stride, flashgcg::DType(dtype)};
    return true;
  }
};

namespace flashgcg {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline void require_shape(const Matrix& matrix, int64_t rows, int64_t cols, DType dtype, const char* name) {
  if (matrix.rows == rows && matrix.cols == cols && matrix.dtype == dtype && (matrix.data || !(rows && cols)))
    return;
  const auto describe = [](int64_t r, int64_t c, DType d) {
    static const char* const kNames[] = {"float32", "bfloat16", "int64", "bool"};
    return std::string(kNames[int(d)]) + " [" + std::to_string(r) + ", " + std::to_string(c) + "]";
  };
  throw std::invalid_argument(std::string(name) + " is " + describe(matrix.rows, matrix.cols, matrix.dtype) +
                              ", expected " + describe(rows, cols, dtype));
}

inline void require_like(const Matrix& matrix, const Matrix& other, const char* name) {
  require_shape(matrix, other.rows, other.cols, other.dtype, name);
}

inline void require_dtype(const Matrix& matrix, DType dtype, const char* name) {
  require_shape(matrix, matrix.rows, matrix.cols, dtype, name);
}

}  // namespace flashgcg
