// One vector type as wide as this variant's registers, with loads, stores and elementary functions.
// Everything in simd/ has internal linkage and avoids the standard library's templates, so that the
// linker can never hand one variant's instructions to another.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "core/matrix.h"

#define FLASHGCG_INLINE inline __attribute__((always_inline))
#define FLASHGCG_UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
#define FLASHGCG_LANES 16
#define FLASHGCG_ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define FLASHGCG_ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#define FLASHGCG_LANES 8
#define FLASHGCG_ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define FLASHGCG_ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define FLASHGCG_LANES 4
#define FLASHGCG_ZIP_LOW 0, 4, 1, 5
#define FLASHGCG_ZIP_HIGH 2, 6, 3, 7
#endif

#if defined(__clang__)
#define FLASHGCG_SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define FLASHGCG_SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, Ints{lanes})
#endif

namespace flashgcg {
namespace {

constexpr int64_t kLanes = FLASHGCG_LANES;
constexpr float kInfinity = __builtin_inff();

using bf16 = uint16_t;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Calls body with a value of the matrix's element type.
template <class Body>
auto with_element(const Matrix& matrix, const Body& body) {
  return matrix.dtype == DType::kFloat32 ? body(float{}) : body(bf16{});
}

FLASHGCG_INLINE Vec splat(float x) { return x - Vec{}; }
FLASHGCG_INLINE Vec select(Ints mask, Vec yes, Vec no) { return mask ? yes : no; }
FLASHGCG_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

FLASHGCG_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

FLASHGCG_INLINE Vec load(const float* from) {
  Vec x;
  memcpy(&x, from, sizeof x);
  return x;
}

FLASHGCG_INLINE Vec load(const bf16* from) {
  Halves halves;
  memcpy(&halves, from, sizeof halves);
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(halves))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#else
  return Vec(__builtin_convertvector(halves, Bits) << 16);
#endif
}

FLASHGCG_INLINE void store(float* to, Vec x) { memcpy(to, &x, sizeof x); }

FLASHGCG_INLINE void store(bf16* to, Vec x) {
#if defined(__AVX512BF16__)
  const Halves halves = Halves(_mm512_cvtneps_pbh(__m512(x)));
#else
  const Bits nearest_even = (Bits(x) + 0x7FFF + ((Bits(x) >> 16) & 1)) >> 16;
  const Halves halves = __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7FC0, Halves);
#endif
  memcpy(to, &halves, sizeof halves);
}

// `count` elements remain at `from`; lanes past them are zero.
template <class T>
FLASHGCG_INLINE Vec load(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  const __mmask16 mask = __mmask16((1 << greater(count, 0)) - 1);
  if constexpr (sizeof(T) == 4) return Vec(_mm512_maskz_loadu_ps(mask, from));
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(mask, _mm256_maskz_loadu_epi16(mask, from))) << 16);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof(T) == 4)
    return Vec(_mm256_maskload_ps(from, __m256i(lane_numbers() < int32_t(greater(count, 0)))));
#endif
  T padded[kLanes] = {};
  if (count > 0) memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
FLASHGCG_INLINE void store(T* to, Vec x, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, x);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof(T) == 4)
    return _mm512_mask_storeu_ps(to, __mmask16((1 << greater(count, 0)) - 1), __m512(x));
#endif
  T padded[kLanes];
  store(padded, x);
  // Pieces of fixed size are single moves. A call to memcpy, or AVX2's masked store, costs ten times as much.
  const T* from = padded;
  FLASHGCG_UNROLL
  for (int64_t piece = kLanes / 2; piece > 0; piece /= 2)
    if (count > 0 && count & piece) memcpy(to, from, piece * sizeof(T)), to += piece, from += piece;
}

template <class T>
FLASHGCG_INLINE void fetch(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i, 0, 2);
}

FLASHGCG_INLINE Vec zip_low(Vec a, Vec b) { return FLASHGCG_SHUFFLE(a, b, FLASHGCG_ZIP_LOW); }
FLASHGCG_INLINE Vec zip_high(Vec a, Vec b) { return FLASHGCG_SHUFFLE(a, b, FLASHGCG_ZIP_HIGH); }

FLASHGCG_INLINE void transpose(Vec (&block)[kLanes]) {
  FLASHGCG_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    FLASHGCG_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip_low(block[i], block[i + kLanes / 2]);
      zipped[2 * i + 1] = zip_high(block[i], block[i + kLanes / 2]);
    }
    FLASHGCG_UNROLL
    for (int i = 0; i < kLanes; ++i) block[i] = zipped[i];
  }
}

FLASHGCG_INLINE float sum_lanes(Vec x) {
  FLASHGCG_UNROLL
  for (int round = 1; round < kLanes; round *= 2) x = zip_low(x, x) + zip_high(x, x);
  return x[0];
}

FLASHGCG_INLINE float max_lanes(Vec x) {
  FLASHGCG_UNROLL
  for (int round = 1; round < kLanes; round *= 2) x = maximum(zip_low(x, x), zip_high(x, x));
  return x[0];
}

// Precise enough for a result that is stored as T: a relative error of 2e-7 for float, 6e-5 for bf16.
// Exactly 0 below -87, saturates above 88, and NaN stays NaN.
template <class T = float>
FLASHGCG_INLINE Vec exp(Vec x) {
  const Ints vanishes = x < -87.0f;
  x = select(x > 88.0f, splat(88.0f), x);
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  Vec r, series;
  if constexpr (sizeof(T) == 4) {
    r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
    series = (r * (1.0f / 720) + 1.0f / 120) * r + 1.0f / 24;
  } else {
    r = x - n * 0.693147181f;
    series = splat(1.0f / 24);
  }
  series = (((series * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
  return select(vanishes, Vec{}, series * Vec((Bits(shifted) + 127) << 23));
}

template <class T>
FLASHGCG_INLINE Vec reciprocal(Vec x) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) return Vec(_mm512_maskz_rcp14_ps(0xFFFF, __m512(x)));
#endif
  return 1.0f / x;
}

// cap * tanh(x / cap)
FLASHGCG_INLINE Vec soft_cap(Vec x, float cap) { return cap - 2 * cap / (exp(x * (2 / cap)) + 1.0f); }

}  // namespace
}  // namespace flashgcg
