// Writing a cache's entries, in any format. model/quantise.py describes the packed ones.

#pragma once

#include "formats.h"

// To the nearest, and a tie to even, as PyTorch rounds.
INLINE uint16_t to_bf16(float x) {
    return isnan(x) ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

// Write n floats into the first row of m, which is not packed.
static void store(Matrix m, const float *x, Size n) {
    void *to = m.start;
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
            levels[i] = part->rows.levels[tried[i]];
        }
        float product = dot(units, levels, n), fit = product * product / dot(levels, levels, n);
        if (t == 0 || fit > best) best = fit, best_product = product, memcpy(codes, tried, n);
    }
    float square = dot(units, units, n);
    return square ? square / best_product * peak : 0;
}

// As `store`, for a packed row.
static void pack(const Part *part, Matrix m, const float *y, Size n) {
    uint8_t codes[BLOCK], *next = m.start;
    uint32_t pending = 0, held = 0;
    FOR(i, n) {
        if (i % BLOCK == 0) *scale(m, i) = to_bf16(encode(part, codes, y + i, MIN(BLOCK, n - i)));
        pending |= codes[i % BLOCK] << held, held += m.bits;
        if (held >= 8) *next++ = pending, pending >>= 8, held -= 8;
    }
    if (held) *next = pending;
}
