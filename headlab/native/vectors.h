// Arithmetic on rows of floats, in the vector extension that GCC and Clang share.

#pragma once

#include <math.h>
#include <string.h>

#include "structs.h"

#if defined __FAST_MATH__ || defined __ASSOCIATIVE_MATH__
#error "fast math would undo the rounding in `exponential`, and hide a NaN"
#endif

#ifdef __F16C__
#include <immintrin.h>
#endif

#if defined __AVX2__ && defined __F16C__
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))  // so that tile sizes are constants
#define FOR(i, n) for (Size i = 0; i < (n); i++)
#define SIMD(i, n) _Pragma("omp simd") FOR(i, n)
#ifdef __clang__  // which would unroll by 8 before it knows n
#define EACH(i, n) _Pragma("clang loop unroll(full)") FOR(i, n)
#else
#define EACH(i, n) _Pragma("GCC unroll 8") FOR(i, n)
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define LINE 64  // bytes in a cache line

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Rows of floats that lie `stride` apart.
typedef struct {
    float *start;
    Size stride;
} Rows;

INLINE float *at(Rows m, Size row, Size column) { return m.start + row * m.stride + column; }
INLINE Rows from(Rows m, Size row, Size column) { return (Rows){at(m, row, column), m.stride}; }

// How many pieces of `size` it takes to hold n.
INLINE Size pieces(Size n, Size size) { return (n + size - 1) / size; }

INLINE Vector load(const float *x) { return *(const Vector *)x; }
INLINE void copy(float *y, const float *x, Size n) { memmove(y, x, 4 * n); }
INLINE void add(float *y, const float *x, Size n) { SIMD(i, n) y[i] += x[i]; }

// GCC would load a vector again for each product that it takes part in.
INLINE Vector in_register(Vector v) {
#if LANES == 8 && !defined __clang__
    __asm__("" : "+x"(v));
#endif
    return v;
}

INLINE float dot(const float *x, const float *y, Size n) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    FOR(i, n) sum += x[i] * y[i];
    return sum;
}

INLINE float total(Vector v) {
#if LANES == 8
    __m128 h = _mm256_extractf128_ps(v, 0) + _mm256_extractf128_ps(v, 1);
#else
    Vector h = v;
#endif
    h += (__typeof__(h)){h[2], h[3], h[2], h[3]};
    return h[0] + h[1];
}

typedef union {
    float value;
    uint32_t bits;
} Float;

INLINE uint32_t bits_of(float x) { return (Float){x}.bits; }
INLINE float float_of(uint32_t bits) { return (Float){.bits = bits}.value; }

// e^x to a few roundings, held within e^±80. Unlike expf, a loop over it is vectorised.
INLINE float exponential(float x) {
    x = x < -80.0f ? -80.0f : x > 80.0f ? 80.0f : x;
    float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;  // n = round(x / ln 2)
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;                   // ln 2 in two parts
    float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    float power = float_of((bits_of(shifted) + 127) << 23);  // 2^n
    return power * (1 + r * (1 + r * (1 / 2.0f + r * (1 / 6.0f + r * tail))));
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

// The tanh form, since (1 + tanh z) / 2 = sigmoid(2z).
INLINE float gelu(float x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); }
