// Writing a cache's entries, in any format.

#pragma once

#include "formats.h"

// A layer's keys, values or latents.
typedef struct {
    Matrix rows;  // (B, G, slots) of them; position p lies in slot p % slots
    // The buffers of a `Codec` in model/quantise.py, or null if the rows are not packed
    const float *centre, *basis, *inverse;
    const uint8_t *nearest;
    const int32_t *tries;
    Size try_count;
} Part;

// Both round to the nearest, and a tie to even, as PyTorch does.
static uint16_t to_bf16(float x) {
    return isnan(x) ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

static uint16_t to_fp16(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000, size = bits_of(fabsf(x));
    if (!(fabsf(x) < 65520)) return sign | (isnan(x) ? 0x7e00 : 0x7c00);
    if (fabsf(x) < 0x1p-14f) return sign | (uint32_t)rintf(fabsf(x) * 0x1p24f);
    return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

// Choose the codes of a block of n, as `Codec.encode` does, and return its scale.
static float encode(const Part *part, uint8_t *codes, const float *y, Size n) {
    float peak = 0, units[BLOCK], square = 0, best = 0, best_dot = 0;
    for (Size i = 0; i < n; i++) peak = fabsf(y[i]) > fabsf(peak) ? y[i] : peak;
    for (Size i = 0; i < n; i++) units[i] = y[i] / (peak ? peak : 1), square += units[i] * units[i];
    for (Size t = 0; t < part->try_count; t++) {
        uint8_t tried[BLOCK];
        float dot = 0, length = 0;
        for (Size i = 0; i < n; i++) {
            float step = floorf(units[i] * (2 * part->tries[t]));
            step = step > 255 ? 255 : step > -256 ? step : -256;  // a NaN too ends in bounds
            tried[i] = part->nearest[(int)step + 256];
            float level = part->rows.levels[tried[i]];
            dot += units[i] * level, length += level * level;
        }
        if (t == 0 || dot * dot / length > best)
            best = dot * dot / length, best_dot = dot, memcpy(codes, tried, n);
    }
    return square ? square / best_dot * peak : 0;
}

INLINE void put_half(uint8_t *p, uint16_t half) { p[0] = half & 0xff, p[1] = half >> 8; }

static void pack(const Part *part, uint8_t *row, const float *y, Size n) {
    uint8_t codes[BLOCK], *next = row;
    uint32_t pending = 0, held = 0, bits = part->rows.bits;
    for (Size first = 0; first < n; first += BLOCK) {
        Size count = MIN(BLOCK, n - first);
        float by = encode(part, codes, y + first, count);
        put_half(row + part->rows.scales + first / BLOCK * 2, to_bf16(by));
        for (Size i = 0; i < count; i++) {
            pending |= codes[i] << held, held += bits;
            if (held >= 8) *next++ = pending & 0xff, pending >>= 8, held -= 8;
        }
    }
    if (held) *next = pending;
}

static void store(const Part *part, uint8_t *row, const float *y, Size n) {
    Size format = part->rows.format;
    if (format == PACKED) pack(part, row, y, n);
    else if (format == FP32) memcpy(row, y, 4 * n);
    else
        for (Size i = 0; i < n; i++)
            put_half(row + 2 * i, format == BF16 ? to_bf16(y[i]) : to_fp16(y[i]));
}
