// A quantised cache. model/quantise.py describes its rows.

#pragma once

#include "formats.h"

// Choose the codes of a block of n, as `Codec.encode` does, and return its scale.
static float encode(const Part *part, uint8_t *codes, const float *y, Size n) {
    float peak = 0, units[BLOCK], best = 0, best_product = 0;
    FOR(i, n) peak = fabsf(y[i]) > fabsf(peak) ? y[i] : peak;
    SIMD(i, n) units[i] = y[i] / (peak ? peak : 1);
    FOR(t, part->try_count) {
        uint8_t tried[BLOCK];
        float levels[BLOCK];
        FOR(i, n) {
            float step = floorf(units[i] * (2 * part->tries[t]));
            step = step > 255 ? 255 : step > -256 ? step : -256;  // a NaN too ends in bounds
            tried[i] = part->nearest[(int)step + 256];
            levels[i] = part->levels[tried[i]];
        }
        float product = dot(units, levels, n), fit = product * product / dot(levels, levels, n);
        if (t == 0 || fit > best) best = fit, best_product = product, memcpy(codes, tried, n);
    }
    float square = dot(units, units, n);
    return square ? square / best_product * peak : 0;
}

// Write n floats as the first row of m.
static void pack(const Part *part, Matrix m, const float *y, Size n) {
    uint8_t codes[BLOCK], *next = m.start;
    Half *scales = (Half *)(m.start + m.scales);
    uint32_t pending = 0, held = 0;
    FOR(i, n) {
        if (i % BLOCK == 0) *scales++ = to_bf16(encode(part, codes, y + i, MIN(BLOCK, n - i)));
        pending |= codes[i % BLOCK] << held, held += part->bits;
        if (held >= 8) *next++ = pending, pending >>= 8, held -= 8;
    }
    if (held) *next = pending;
}

#if LANES == 8
// Eight codes take `bits` bytes. A word may reach past the codes, but not past the scales.
INLINE Vector eight(const Part *part, const uint8_t *source, uint32_t bits, float by) {
    const Words lane = {0, 1, 2, 3, 4, 5, 6, 7};
    uint32_t skipped = bits > 4 ? bits - 4 : 0;  // bytes, so that the last four codes lie in a word
    Vector low = _mm256_broadcast_ss((void *)source);
    Vector words = _mm256_blend_ps(low, _mm256_broadcast_ss((void *)(source + skipped)), 0xf0);
    __m256i codes = (__m256i)((Words)words >> (lane * bits - lane / 4 * 8 * skipped));
    __m128i table = _mm_loadu_si128((void *)part->levels);
    if (bits < 4)
        return _mm256_permutevar8x32_ps(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(table)) * by, codes);
    codes = (__m256i)((Words)codes & ((1 << bits) - 1));
    if (bits > 4) return _mm256_cvtepi32_ps(codes) * (by * (256 >> bits)) - 128 * by;
    // The level goes to the top byte, for its sign.
    codes = _mm256_slli_epi32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), codes), 24);
    return _mm256_cvtepi32_ps(codes) * (by * 0x1p-24f);
}
#endif

INLINE void unpack_row(const Part *part, float *restrict y, Matrix m, Size n, Size bits) {
    Size i = 0;
#if LANES == 8
    for (; i + BLOCK <= n; i += BLOCK)
        EACH(k, 4) *(Vector *)(y + i + 8 * k) = eight(part, m.start + (i / 8 + k) * bits, bits, scale(m, i));
    for (; i + 8 <= n; i += 8) *(Vector *)(y + i) = eight(part, m.start + i / 8 * bits, bits, scale(m, i));
#endif
    for (; i < n; i++)
        y[i] = part->levels[*(Half *)(m.start + i * bits / 8) >> i * bits % 8 & 0xff] * scale(m, i);
}

// The first `count` rows of m, as n floats each in y.
static Matrix unpack(const Part *part, Rows y, Matrix m, Size count, Size n) {
    m.format = PACKED;
    FOR(row, count) {
        EACH(bits, 8)  // so that each width gets a loop of its own
            if (bits + 1 == part->bits) unpack_row(part, at(y, row, 0), below(m, row), n, bits + 1);
    }
    return floats(y.start, y.stride);
}
