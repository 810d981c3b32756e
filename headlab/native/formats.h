// Reading the weights and the cache. Whatever their format, they are read as fp32.

#pragma once

#include "vectors.h"

#define BLOCK 32  // packed elements that share a scale

// Run a statement in which m's format is a constant, so that each format gets loops of its own.
#define AS(m, constant, statement) if (m.format == constant) m.format = constant, statement; else
#define BY_FORMAT(m, statement)                                                    \
    AS(m, FP32, statement) AS(m, BF16, statement) AS(m, FP16, statement)           \
    AS(m, BITS_2_OR_3, statement) AS(m, BLOCKS_OF_4, statement) AS(m, BITS_8, statement) \
    AS(m, BITS_1, statement) m.format = BITS_4_TO_6, statement

INLINE Matrix below(Matrix m, Size rows) { return m.start += rows * m.stride, m; }
INLINE Matrix floats(const void *x, Size n) { return (Matrix){(void *)x, .stride = 4 * n}; }
INLINE int is_packed(Matrix m) { return m.format > FP16; }

INLINE uint32_t bits(Matrix m) {
    if (!is_packed(m)) return m.format == FP32 ? 32 : 16;
    return m.format == BLOCKS_OF_4 ? 4 : m.format == BITS_8 ? 8 : m.bits;
}

// The byte in which element i of the first row starts.
INLINE uint8_t *element(Matrix m, size_t i) {
    return m.start + (is_packed(m) ? i * bits(m) / 8 : i * (bits(m) / 8));
}

typedef uint16_t Half __attribute__((aligned(1), may_alias));  // packed rows are not aligned

INLINE float from_bf16(uint32_t half) { return float_of(half << 16); }
INLINE Half *scale(Matrix m, size_t i) { return (Half *)(m.start + m.scales) + i / BLOCK; }

// Element i of the first row.
INLINE float value(Matrix m, size_t i) {
    void *source = element(m, i);
    if (m.format == FP32) return *(float *)source;
    if (m.format == BF16) return from_bf16(*(Half *)source);
#ifdef __F16C__  // on x86, _Float16 came only with GCC 12 and Clang 15
    if (m.format == FP16) return _cvtsh_ss(*(Half *)source);
#else
    if (m.format == FP16) return *(_Float16 *)source;
#endif
    float by = from_bf16(*scale(m, i));
    if (m.format == BITS_8) return (*(uint8_t *)source - 128) * by;
    return m.levels[*(Half *)source >> i * bits(m) % 8 & 0xff] * by;
}

#if LANES == 8
typedef uint32_t Word __attribute__((aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(32)));

static const Words TOP_HALVES = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};

INLINE Vector as_floats(Words v) { return _mm256_cvtepi32_ps((__m256i)v); }
INLINE Words each(void *p) { return (Words){0} + *(Word *)p; }
INLINE Words twice(const void *p) { return (Words)_mm256_broadcastsi128_si256(_mm_loadu_si128(p)); }

// Each byte of `index` picks one of the 16 in its half of `table`, or from 0x80 up gives 0.
INLINE Words pick(Words table, Words index) {
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

// Vector k of those from element i on. Unless k is 0, a packed i starts a block.
INLINE Vector values(Matrix m, Size i, int k) {
    const Words lane = {0, 1, 2, 3, 4, 5, 6, 7};
    uint32_t b = bits(m);  // also the bytes of a vector
    void *source = element(m, i) + k * b;
    if (m.format == FP32) return load(source);
    if (m.format == FP16) return _mm256_cvtph_ps(_mm_loadu_si128(source));
#ifdef __AVX512VL__  // it has 32 registers, so one can hold the index
    if (m.format == BF16) return (Vector)pick(twice(source), TOP_HALVES);
#else
    if (m.format == BF16) {  // `pick`, with its index left in memory: a tile needs every register
        Vector v;
        __asm__("vpshufb %2, %1, %0" : "=x"(v) : "x"(twice(source)), "m"(TOP_HALVES));
        return v;
    }
#endif

    // The word that ends with the scale, unless it could begin before a row of 1-bit codes.
    Half *half = scale(m, i) + k / 4;
    Words word = m.format == BITS_1 ? (Words){0} + ((uint32_t)*half << 16) : each(half - 1);
    Vector by = (Vector)(word & 0xffff0000);
    if (m.format == BITS_8)
        return as_floats((Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(source))) * by - 128 * by;
    // A level of 4 bits goes to the top byte of its lane, for its sign.
    if (m.format == BLOCKS_OF_4) {  // one look-up for a block: byte k of each lane is vector k's
        Words codes = pick(twice(element(m, i) + k / 4 * 16), lane / 2 * 0x01010101 + 0x0c080400);
        Words levels = pick(twice(m.levels), codes >> lane % 2 * 4 & 0x0f0f0f0f);
        return as_floats(pick(levels, (lane % 4 * 4 + k % 4) << 24 | 0x808080)) * (by * 0x1p-24f);
    }
    // A word may reach past the codes, but not past the scales that follow them.
    if (m.format == BITS_2_OR_3 || m.format == BITS_1) {
        Words codes = m.format == BITS_1 ? (Words){0} + *(uint8_t *)source : each(source);
        Vector levels = as_floats((Words)_mm256_cvtepi8_epi32(_mm_loadu_si128((void *)m.levels)));
        return _mm256_permutevar8x32_ps(levels * by, (__m256i)(codes >> lane * b));
    }
    // The last four codes come from the word that ends with them.
    Words words = (Words)_mm256_blend_ps((Vector)each(source), (Vector)each(source + b - 4), 0xf0);
    Words codes = words >> (lane * b - lane / 4 * 8 * (b - 4)) & ((1 << b) - 1);
    if (b == 4) return as_floats(pick(twice(m.levels), codes) << 24) * (by * 0x1p-24f);
    return as_floats(codes) * (by * (float)(256 >> b)) - 128 * by;
}
#else
INLINE Vector values(Matrix m, Size i, int k) {
    if (m.format == FP32) return load((float *)m.start + i + k * LANES);
    Vector v;
    EACH(j, LANES) v[j] = value(m, i + k * LANES + j);
    return v;
}
#endif

INLINE void unpack_row(float *restrict y, Matrix m, Size n) {
    Size i = 0;
    for (; i + BLOCK <= n; i += BLOCK)
        EACH(k, BLOCK / LANES) ((Vector *)(y + i))[k] = values(m, i, k);
    for (; i + LANES <= n; i += LANES) *(Vector *)(y + i) = values(m, i, 0);
    for (; i < n; i++) y[i] = value(m, i);
}

// The first n elements of m's first `count` rows, as floats in y.
static Matrix unpack(Rows y, Matrix m, Size count, Size n) {
    BY_FORMAT(m, ({ FOR(row, count) unpack_row(at(y, row, 0), below(m, row), n); }));
    return floats(y.start, y.stride);
}
