// Reading and writing floats of 16 and 32 bits, and reading INT8. All is computed in fp32.

#pragma once

#include "vectors.h"

#define BLOCK 32  // elements that share a scale
#define AHEAD 2048

INLINE Matrix below(Matrix m, Size rows) { return m.start += rows * m.stride, m; }
INLINE Matrix floats(const float *x, Size n) { return (Matrix){(uint8_t *)x, 4 * n, FP32, 0, AHEAD}; }
INLINE Size bytes(Matrix m, Size n) { return n * (m.format == FP32 ? 4 : m.format == INT8 ? 1 : 2); }

// Packed rows are not aligned.
typedef uint16_t Half __attribute__((aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINE float from_bf16(uint32_t half) { return float_of(half << 16); }

// To the nearest, and a tie to even, as PyTorch rounds.
INLINE uint16_t to_bf16(float x) {
    return isnan(x) ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

// Element i of the first row is its value times its scale.
INLINE float value(Matrix m, Size i) {
    void *source = m.start + bytes(m, i);
    if (m.format == FP32) return *(float *)source;
    if (m.format == BF16) return from_bf16(*(Half *)source);
    if (m.format == INT8) return *(int8_t *)source;
#ifdef __F16C__  // on x86, _Float16 came only with GCC 12 and Clang 15
    return _cvtsh_ss(*(Half *)source);
#else
    return *(_Float16 *)source;
#endif
}

INLINE float scale(Matrix m, size_t i) {
    return m.format < INT8 ? 1 : from_bf16(((Half *)(m.start + m.scales))[i / BLOCK]);
}

// The values from i on.
INLINE Vector values(Matrix m, Size i) {
    void *source = m.start + bytes(m, i);
    if (m.format == FP32) return load(source);
#if LANES == 8
    if (m.format == INT8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(source)));
    __m128i halves = _mm_loadu_si128(source);
    if (m.format == FP16) return _mm256_cvtph_ps(halves);
    return (Vector)((Words)_mm256_cvtepu16_epi32(halves) << 16);
#else
    Vector v;
    EACH(j, LANES) v[j] = value(m, i + j);
    return v;
#endif
}

// Write n floats into the first row, from element `first` on.
static void store(Matrix m, Size first, const float *x, Size n) {
    void *to = m.start + bytes(m, first);
    if (m.format == FP32) copy(to, x, n);
    if (m.format == BF16) FOR(i, n) ((Half *)to)[i] = to_bf16(x[i]);
    if (m.format == FP16) FOR(i, n) {
        // A NaN always reaches the logits. An infinite key could quietly get a weight of 0.
        float held = fabsf(x[i]) < 65520 ? x[i] : NAN;
#ifdef __F16C__
        ((Half *)to)[i] = _cvtss_sh(held, 0);
#else
        ((_Float16 *)to)[i] = held;
#endif
    }
}
