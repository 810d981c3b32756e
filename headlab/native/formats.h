// How the weights and the cache are stored. Whatever the format, they are read as fp32.

#pragma once

#include "vectors.h"

#if defined __AVX2__ && defined __F16C__
#define HAS_AVX2 1
#include <immintrin.h>
#else
#define HAS_AVX2 0
#endif

#define BLOCK 32  // packed elements that share a scale

// PACKED rows are those of model/quantise.py. The last three read some of them faster.
enum { FP32, BF16, FP16, PACKED, BLOCKS_OF_2_OR_3, BLOCKS_OF_4, BLOCKS_OF_8 };

typedef struct {
    uint8_t *start;
    Size stride;  // bytes from one row to the next
    Size format;
    Size bits, scales;     // if packed: a code's width, and the byte where a row's scales start
    const int8_t *levels;  // by code, repeated to fill 256. Past 4 bits they rise evenly from -128
} Matrix;

INLINE Matrix below(Matrix m, Size rows) { return m.start += rows * m.stride, m; }

INLINE Matrix floats(const float *start, Size columns) {
    return (Matrix){.start = (uint8_t *)start, .stride = 4 * columns, .format = FP32};
}

INLINE Size bytes(Matrix m, size_t elements) {
    return m.format < PACKED ? elements * (m.format == FP32 ? 4 : 2) : elements * m.bits / 8;
}

// How many vectors are read together.
INLINE int span(Matrix m) { return m.format > PACKED ? BLOCK / LANES : 1; }

INLINE uint32_t bits_of(float x) { return (union { float x; uint32_t bits; }){x}.bits; }
INLINE float float_of(uint32_t bits) { return (union { uint32_t bits; float x; }){bits}.x; }

INLINE float from_fp16(uint32_t h) {
    uint32_t size = (h & 0x7fff) << 13, special = size >= 0x0f800000 ? 0x7f800000 : 0;
    return float_of(bits_of(float_of(size) * 0x1p112f) | special | (h & 0x8000) << 16);
}

// Packed rows are not aligned.
INLINE uint32_t half_at(const uint8_t *p) { return p[0] | p[1] << 8; }
INLINE uint32_t word_at(const uint8_t *p) { uint32_t word; return memcpy(&word, p, 4), word; }

// Element i of the first row is its value times its scale.
INLINE float value(Matrix m, size_t i) {
    const uint8_t *source = m.start + bytes(m, i);
    if (m.format == FP32) return *(const float *)source;
    if (m.format == BF16) return float_of(half_at(source) << 16);
    if (m.format == FP16) return from_fp16(half_at(source));
    return m.levels[half_at(source) >> i * m.bits % 8 & 0xff];
}

INLINE float scale(Matrix m, size_t i) {
    return m.format < PACKED ? 1 : float_of(half_at(m.start + m.scales + i / BLOCK * 2) << 16);
}

#if HAS_AVX2
INLINE Words each(const void *word) { return (Words)_mm256_set1_epi32(word_at(word)); }
INLINE Words twice(const void *p) { return (Words)_mm256_broadcastsi128_si256(_mm_loadu_si128(p)); }
INLINE Vector as_floats(Words v) { return __builtin_convertvector((Integers)v, Vector); }

// Each byte of `index` picks one of the 16 in its half of `table`, or from 0x80 up gives 0.
INLINE Words pick(Words table, Words index) {
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

// Levels are left in the top byte of their lanes, which saves a shift. A sum makes up for it.
INLINE float unit(Matrix m) { return m.format == PACKED || m.format == BLOCKS_OF_4 ? 0x1p-24f : 1; }

INLINE Vector scales(Matrix m, size_t i) {
    if (m.format < PACKED) return (Vector){0} + 1;
    return (Vector)(each(m.start + m.scales + i / BLOCK * 2 - 2) & 0xffff0000);
}

// Values in the first row: vector k of the span that starts at element i.
INLINE Vector values(Matrix m, Size i, int k) {
    const Words lane = {0, 1, 2, 3, 4, 5, 6, 7};
    const uint8_t *first = m.start + bytes(m, i), *source = first + k * bytes(m, LANES);
    uint32_t bits = m.bits;
    if (m.format == FP32) return load((const float *)source);
    if (m.format == FP16) return _mm256_cvtph_ps(_mm_loadu_si128((const void *)source));
    if (m.format == BF16) return (Vector)pick(twice(source), lane * 0x02020000 + 0x01008080);
    if (m.format == BLOCKS_OF_8)
        return as_floats((Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)source)) - 128);
    if (m.format == BLOCKS_OF_4) {  // one look-up for the block: byte k of each lane is vector k's
        Words codes = pick(twice(first), lane / 2 * 0x01010101 + 0x0c080400) >> lane % 2 * 4;
        Words levels = pick(twice(m.levels), codes & 0x0f0f0f0f);
        return as_floats(pick(levels, (lane % 4 * 4 + k) << 24 | 0x808080));
    }
    // A word may reach past the codes, but not past the scales that follow them.
    if (m.format == BLOCKS_OF_2_OR_3) {
        Words levels = (Words)_mm256_cvtepi8_epi32(_mm_loadu_si128((const void *)m.levels));
        return _mm256_permutevar8x32_ps(as_floats(levels), (__m256i)(each(source) >> lane * bits));
    }
    uint32_t skipped = bits > 4 ? bits - 4 : 0;  // bytes, so that the last four codes lie in a word
    __m256i low = (__m256i)each(source), high = (__m256i)each(source + skipped);
    Words shifts = lane * bits - lane / 4 * 8 * skipped;
    Words codes = (Words)_mm256_blend_epi32(low, high, 0xf0) >> shifts;
    if (bits > 4) return as_floats(codes << (32 - bits) ^ 0x80000000);
    return as_floats(pick(twice(m.levels), codes & 15) << 24);
}
#else
INLINE float unit(Matrix m) { return (void)m, 1; }
INLINE Vector scales(Matrix m, Size i) { return (Vector){0} + scale(m, i); }

INLINE Vector values(Matrix m, Size i, int k) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    const void *source = m.start + bytes(m, i += k * LANES);
    if (m.format == FP32) return load(source);
    if (m.format == BF16) return (Vector)(__builtin_convertvector(*(Halves *)source, Words) << 16);
    Vector v;
    EACH(j, LANES) v[j] = value(m, i + j);
    return v;
}
#endif
