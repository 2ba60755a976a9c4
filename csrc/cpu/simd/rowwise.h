// Kernels that treat each row alone: residual + norm, rotary, gated activation.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"
#include "cpu/threads.h"

namespace flashgcg {
namespace {

template <class Body>
void for_each_row(int threads, int64_t rows, const Body& body) {
  constexpr int64_t kRows = 32;
  parallel_for(threads, ceil_div(rows, kRows), [&](int, int64_t task) {
    for (int64_t row = task * kRows; row < lesser(rows, (task + 1) * kRows); ++row) body(row);
  });
}

template <class T>
FLASHGCG_INLINE float inverse_rms(const T* x, int64_t size, float eps) {
  Vec squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec value = load(x + i, size - i);
    squares += value * value;
  }
  return 1.0f / __builtin_sqrtf(sum_lanes(squares) / float(size) + eps);
}

// An RMS norm fitted to one row; without a weight it is the identity.
struct FittedNorm {
  const float* weight;
  float scale;

  template <class T>
  FLASHGCG_INLINE FittedNorm(const Norm& norm, const T* x, int64_t size)
      : weight(static_cast<const float*>(norm.weight.data)),
        scale(weight ? inverse_rms(x, size, norm.eps) : 1.0f) {}

  template <class T>
  FLASHGCG_INLINE Vec apply(const T* x, int64_t at, int64_t count) const {
    const Vec value = load(x + at, count);
    return weight ? value * scale * load(weight + at, count) : value;
  }
};

constexpr int64_t kRowsAhead = 2;

void add_norm(const AddNormArgs& args, int threads) {
  const int64_t size = args.residual.cols;
  with_element(args.out, [&](auto element) {
    using T = decltype(element);
    for_each_row(threads, args.residual.rows, [&](int64_t row) {
      float* residual = row_of<float>(args.residual, row);
      T* out = row_of<T>(args.out, row);
      if (row + kRowsAhead < args.residual.rows) {
        fetch(residual + kRowsAhead * args.residual.stride, size);
        fetch(out + kRowsAhead * args.out.stride, size);
        if (args.update.data) fetch(row_of<T>(args.update, row + kRowsAhead), size);
      }
      if (args.update.data) {
        const T* update = row_of<T>(args.update, row);
        const FittedNorm norm(args.update_norm, update, size);
        for (int64_t i = 0; i < size; i += kLanes)
          store(residual + i, load(residual + i, size - i) + norm.apply(update, i, size - i), size - i);
      }
      const FittedNorm norm(args.norm, residual, size);
      for (int64_t i = 0; i < size; i += kLanes) store(out + i, norm.apply(residual, i, size - i), size - i);
    });
  });
}

// Normalises and rotates the heads of one row. `to` may be `from`.
template <class T>
FLASHGCG_INLINE void rotate_row(const RotaryArgs& args, const Norm& head_norm, int64_t row, const T* from,
                                T* to, int64_t width) {
  const int64_t size = args.head_size, half = args.cos.cols;
  const int64_t position = row_of<int64_t>(args.positions, 0)[row];
  const float* cosines = row_of<float>(args.cos, position);
  const float* sines = row_of<float>(args.sin, position);
  for (const T* const end = from + width; from < end; from += size, to += size) {
    const FittedNorm norm(head_norm, from, size);
    for (int64_t i = 0; i < half; i += kLanes) {
      const int64_t count = half - i;
      const Vec first = norm.apply(from, i, count), second = norm.apply(from, half + i, count);
      const Vec cos = load(cosines + i, count), sin = load(sines + i, count);
      store(to + i, first * cos - second * sin, count);
      store(to + half + i, second * cos + first * sin, count);
    }
    for (int64_t i = 2 * half; (norm.weight || to != from) && i < size; i += kLanes)
      store(to + i, norm.apply(from, i, size - i), size - i);
  }
}

void rotary(const RotaryArgs& args, int threads) {
  with_element(args.x, [&](auto element) {
    using T = decltype(element);
    for_each_row(threads, args.x.rows, [&](int64_t row) {
      rotate_row(args, args.norm, row, row_of<T>(args.x, row), row_of<T>(args.x, row), args.x.cols);
    });
  });
}

void rotate_and_cache(const CacheArgs& args, int threads) {
  const RotaryArgs& turn = args.queries;
  with_element(args.keys, [&](auto element) {
    using T = decltype(element);
    for_each_row(threads, args.keys.rows, [&](int64_t row) {
      const int64_t slot = row_of<int64_t>(args.slots, 0)[row];
      if (turn.x.data)
        rotate_row(turn, turn.norm, row, row_of<T>(turn.x, row), row_of<T>(turn.x, row), turn.x.cols);
      rotate_row(turn, args.key_norm, row, row_of<T>(args.keys, row), row_of<T>(args.cached_keys, slot),
                 args.keys.cols);
      memcpy(row_of<T>(args.cached_values, slot), row_of<T>(args.values, row), args.values.cols * sizeof(T));
    });
  });
}

constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.0713548163f;

// Both activations are x * sigmoid(something): tanh(u) = 2 * sigmoid(2u) - 1.
FLASHGCG_INLINE Vec gate_logit(Vec gate, Activation activation) {
  return activation == Activation::kSilu ? gate : gate * (kGeluLinear + kGeluCubic * gate * gate);
}

template <class T>
FLASHGCG_INLINE Vec gated(Vec gate, Vec up, Activation activation) {
  return gate * up * reciprocal<T>(1.0f + exp<T>(-gate_logit(gate, activation)));
}

void gated_activation(const GateArgs& args, int threads) {
  const int64_t size = args.out.cols;
  with_element(args.out, [&](auto element) {
    using T = decltype(element);
    for_each_row(threads, args.out.rows, [&](int64_t row) {
      const T *gate = row_of<T>(args.gate, row), *up = row_of<T>(args.up, row);
      T* out = row_of<T>(args.out, row);
      for (int64_t i = 0; i < size; i += kLanes)
        store(out + i, gated<T>(load(gate + i, size - i), load(up + i, size - i), args.activation), size - i);
    });
  });
}

}  // namespace
}  // namespace flashgcg
