// Arithmetic on rows of floats, in the vector extension that GCC and Clang share.

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX__
#define LANES 8
#else
#define LANES 4
#endif
#define INLINE static inline __attribute__((always_inline))  // so that tile sizes are constants
#define EACH(i, n) _Pragma("GCC unroll 8") for (int i = 0; i < (n); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LINE 64  // bytes in a cache line

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

INLINE Vector load(const float *x) { return *(const Vector *)x; }

// GCC would load a vector again for each product that it takes part in.
INLINE Vector in_register(Vector v) {
#ifdef __AVX__
    __asm__("" : "+x"(v));
#endif
    return v;
}

INLINE float total(Vector v) {
#if LANES == 8
    typedef float Half __attribute__((vector_size(16)));
    Half h = (Half){v[0], v[1], v[2], v[3]} + (Half){v[4], v[5], v[6], v[7]};
#else
    Vector h = v;
#endif
    h += (__typeof__(h)){h[2], h[3], h[2], h[3]};
    return h[0] + h[1];
}

INLINE void add(float *y, const float *x, Size n) {
#pragma omp simd
    for (Size i = 0; i < n; i++) y[i] += x[i];
}

// e^x to a few roundings, held within e^±80. Unlike expf, a loop over it is vectorised.
INLINE float exponential(float x) {
    x = x < -80.0f ? -80.0f : x > 80.0f ? 80.0f : x;
    float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;  // n = round(x / ln 2)
    float r = x - n * 0.693359375f + n * 2.12194440e-4f, power;  // ln 2 in two parts
    uint32_t bits;
    memcpy(&bits, &shifted, 4);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, 4);
    float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    return power * (1 + r * (1 + r * (1 / 2.0f + r * (1 / 6.0f + r * tail))));
}

// Rows of floats that lie `stride` apart.
typedef struct {
    float *start;
    Size stride;
} Rows;

INLINE float *at(Rows m, Size row, Size column) { return m.start + row * m.stride + column; }
INLINE Rows from(Rows m, Size row, Size column) { return (Rows){at(m, row, column), m.stride}; }
