// The two matrix products, of a few rows of floats with a matrix in any format.

#pragma once

#include "formats.h"

#define AHEAD 2048  // bytes between a read and its prefetch
#define PIECE 64    // elements of a column that are unpacked at once

// Run a statement in which m's format is a constant, so that each format gets loops of its own.
#define BY_FORMAT(m, n, statement)                                                      \
    int blocks = HAS_AVX2 && n % BLOCK == 0;                                            \
    if (m.format == FP32) m.format = FP32, statement;                                   \
    else if (m.format == BF16) m.format = BF16, statement;                              \
    else if (m.format == FP16) m.format = FP16, statement;                              \
    else if (blocks && m.bits <= 3) m.format = BLOCKS_OF_2_OR_3, statement;             \
    else if (blocks && m.bits == 4) m.format = BLOCKS_OF_4, m.bits = 4, statement;      \
    else if (blocks && m.bits == 8) m.format = BLOCKS_OF_8, m.bits = 8, statement;      \
    else m.format = PACKED, statement

// Ask for enough of m's bytes to hold `count` elements.
INLINE void prefetch(Matrix m, Size offset, int count) {
    int lines = 1 + (count * (m.format == FP32 ? 4 : m.format < PACKED ? 2 : 1) - 1) / LINE;
    EACH(j, lines) __builtin_prefetch(m.start + offset + j * LINE + AHEAD);
}

// R rows of x against a block of w's first row. One row's sum takes the scale just once.
INLINE void dot_block(Vector sums[4][3], Rows x, Matrix w, Size i, int R, int c) {
    Vector sum = {0};
    EACH(k, span(w)) EACH(r, R) {
        if (R == 1) sum += load(at(x, r, k * LANES)) * values(w, i, k);
        else sums[r][c] += load(at(x, r, k * LANES)) * (values(w, i, k) * scales(w, i));
    }
    if (R == 1) sums[0][c] += sum * scales(w, i);
}

// R rows of x against C rows of w, with every sum in a register. Each turn of the loop
// prefetches, from `next` bytes after the tile and at `pace` bytes per turn.
INLINE void dot_tile(Rows y, Rows x, Matrix w, Size n, int R, int C, Size next, Size pace) {
    Vector sums[4][3] = {0};
    for (Size i = 0; i < n; i += span(w) * LANES, next += pace) {
        prefetch(below(w, C), next, C * span(w) * LANES);
        if (span(w) > 1) EACH(c, C) dot_block(sums, from(x, 0, i), below(w, c), i, R, c);
        else {
            Vector weights[3];
            EACH(c, C) weights[c] = values(below(w, c), i, 0) * scales(below(w, c), i);
            EACH(r, R) {
                Vector inputs = in_register(load(at(x, r, i)));
                EACH(c, C) sums[r][c] += inputs * weights[c];
            }
        }
    }
    EACH(r, R) EACH(c, C) *at(y, r, c) = total(sums[r][c]) * unit(w);
}

INLINE void dot_tiles(Rows y, Rows x, Size rows, Matrix w, Size count, Size n) {
    // The CPU does not foresee rows read side by side, so each tile asks for its share of the next.
    Size c = 0, tiles = (rows + 3) / 4, share = 3 * w.stride / tiles;
    Size pace = (3 * bytes(w, span(w) * LANES) + tiles - 1) / tiles;
    for (; c + 3 <= count; c += 3, w = below(w, 3)) {
        Size r = 0, next = 0;
        for (; r + 4 <= rows; r += 4, next += share)
            dot_tile(from(y, r, c), from(x, r, 0), w, n, 4, 3, next, pace);
        if (rows - r == 3) dot_tile(from(y, r, c), from(x, r, 0), w, n, 3, 3, next, pace);
        if (rows - r == 2) dot_tile(from(y, r, c), from(x, r, 0), w, n, 2, 3, next, pace);
        if (rows - r == 1) dot_tile(from(y, r, c), from(x, r, 0), w, n, 1, 3, next, pace);
    }
    for (; c < count; c++, w = below(w, 1))
        for (Size r = 0; r < rows; r++) dot_tile(from(y, r, c), from(x, r, 0), w, n, 1, 1, 0, 0);
}

// Column i of m's first rows, for the columns that fill no vector.
static void column(float *y, Matrix m, Size count, Size i) {
    for (Size s = 0; s < count; s++, m = below(m, 1)) y[s] = value(m, i) * scale(m, i);
}

// y (rows, count) = x (rows, n) · w (count, n)ᵀ, reading w once.
static void dots(Rows y, Rows x, Size rows, Matrix w, Size count, Size n) {
    Size whole = n - n % LANES;
    BY_FORMAT(w, whole, dot_tiles(y, x, rows, w, count, whole));
    for (Size i = whole; i < n; i++)
        for (Size first = 0; first < count; first += PIECE) {
            float weights[PIECE];
            Size taken = MIN(PIECE, count - first);
            column(weights, below(w, first), taken, i);
            for (Size r = 0; r < rows; r++) {
                float *to = at(y, r, first), input = *at(x, r, i);
#pragma omp simd
                for (Size c = 0; c < taken; c++) to[c] += input * weights[c];
            }
        }
}

// R rows of y, and C vectors of each from column i.
INLINE void blend_tile(Rows y, Rows p, Matrix v, Size count, Size i, int R, int C) {
    Vector sums[3][8] = {0};
    for (Size s = 0; s < count; s++, v = below(v, 1)) {
        prefetch(v, bytes(v, i), C * LANES);
        EACH(c, C) {
            Size first = i + c / span(v) * span(v) * LANES;
            Vector row = values(v, first, c % span(v));
            // Tiles start at multiples of their width, so the vectors of a block share this scale.
            Vector by = scales(v, i + c * LANES / BLOCK * BLOCK);
            EACH(r, R) sums[r][c] += *at(p, r, s) * by * row;
        }
    }
    EACH(r, R) EACH(c, C) *(Vector *)at(y, r, i + c * LANES) = sums[r][c] * unit(v);
}

INLINE void blend_rows(Rows y, Rows p, Matrix v, Size count, Size n, int R) {
    Size i = 0;
    for (; R == 1 && i + 8 * LANES <= n; i += 8 * LANES) blend_tile(y, p, v, count, i, R, 8);
    for (; i + 4 * LANES <= n; i += 4 * LANES) blend_tile(y, p, v, count, i, R, 4);
    if (span(v) > 1) return;
    for (; i + 2 * LANES <= n; i += 2 * LANES) blend_tile(y, p, v, count, i, R, 2);
    for (; i < n; i += LANES) blend_tile(y, p, v, count, i, R, 1);
}

INLINE void blend_tiles(Rows y, Rows p, Size rows, Matrix v, Size count, Size n) {
    Size r = 0;
    for (; r + 3 <= rows; r += 3) blend_rows(from(y, r, 0), from(p, r, 0), v, count, n, 3);
    for (; r < rows; r++) blend_rows(from(y, r, 0), from(p, r, 0), v, count, n, 1);
}

// y (rows, n) = p (rows, count) · v (count, n).
static void blend(Rows y, Rows p, Size rows, Matrix v, Size count, Size n) {
    Size whole = n - n % LANES;
    BY_FORMAT(v, whole, blend_tiles(y, p, rows, v, count, whole));
    for (Size i = whole; i < n; i++)
        for (Size first = 0; first < count; first += PIECE) {
            float entries[PIECE];
            Size taken = MIN(PIECE, count - first);
            column(entries, below(v, first), taken, i);
            for (Size r = 0; r < rows; r++) {
                float sum = first ? *at(y, r, i) : 0, *weights = at(p, r, first);
#pragma omp simd reduction(+ : sum)
                for (Size s = 0; s < taken; s++) sum += weights[s] * entries[s];
                *at(y, r, i) = sum;
            }
        }
}
