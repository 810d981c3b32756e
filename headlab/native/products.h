// The two matrix products, of a few rows of floats with a matrix in any format.
// A packed matrix must have rows of whole blocks.

#pragma once

#include "formats.h"

#define AHEAD 2048  // bytes between a read and its prefetch
#define PIECE 64    // elements of a column that are read at once

// The most bytes that so many elements take.
INLINE Size bytes(Matrix m, Size count) { return count * (is_packed(m) ? 1 : bits(m) / 8); }

INLINE void prefetch(const uint8_t *start, Size size) {
    EACH(j, pieces(size, LINE)) __builtin_prefetch(start + j * LINE + AHEAD);
}

// R rows of x against C rows of w, with every sum in a register. Each turn of the loop
// prefetches, from `next` bytes after the tile and at `pace` bytes for each vector.
INLINE void dot_tile(Rows y, Rows x, Matrix w, Size n, int R, int C, Size next, Size pace) {
    Size span = is_packed(w) ? BLOCK / LANES : 1;  // vectors in a turn, which share a scale
    Vector sums[4][3] = {0};
    for (Size i = 0; i < n; i += span * LANES, next += span * pace) {
        prefetch(below(w, C).start + next, bytes(w, C * span * LANES));
        EACH(k, span) {
            Vector weights[3];
            EACH(c, C) weights[c] = values(below(w, c), i, k);
            if (R > 1) EACH(c, C) weights[c] = in_register(weights[c]);
            EACH(r, R) {
                Vector inputs = in_register(load(at(x, r, i + k * LANES)));
                EACH(c, C) sums[r][c] += inputs * weights[c];
            }
        }
    }
    EACH(r, R) EACH(c, C) *at(y, r, c) = total(sums[r][c]);
}

INLINE void dot_tiles(Rows y, Rows x, Size rows, Matrix w, Size count, Size n) {
    // The CPU does not foresee rows read side by side, so each tile asks for its share of the next.
    Size c = 0, tiles = pieces(rows, 4), pace = pieces(bytes(w, 3 * LANES), tiles);
    Size share = 3 * w.stride / tiles;
    for (; c + 3 <= count; c += 3, w = below(w, 3))
        for (Size r = 0; r < rows; r += 4) {
            Rows to = from(y, r, c), inputs = from(x, r, 0);
            Size taken = MIN(4, rows - r), next = r / 4 * share;
            EACH(R, 5) if (R && R == taken) dot_tile(to, inputs, w, n, R, 3, next, pace);
        }
    for (; c < count; c++, w = below(w, 1))
        FOR(r, rows) dot_tile(from(y, r, c), from(x, r, 0), w, n, 1, 1, 0, 0);
}

// Column i of m's first rows, for the columns that fill no vector.
static void column(float *y, Matrix m, Size count, Size i) {
    FOR(s, count) y[s] = value(below(m, s), i);
}

// y (rows, count) = x (rows, n) · w (count, n)ᵀ, reading w once.
static void dots(Rows y, Rows x, Size rows, Matrix w, Size count, Size n) {
    Size whole = n - n % LANES;
    BY_FORMAT(w, dot_tiles(y, x, rows, w, count, whole));
    for (Size i = whole; i < n; i++)
        for (Size first = 0; first < count; first += PIECE) {
            float weights[PIECE];
            Size taken = MIN(PIECE, count - first);
            column(weights, below(w, first), taken, i);
            FOR(r, rows) {
                float *to = at(y, r, first), input = *at(x, r, i);
                SIMD(c, taken) to[c] += input * weights[c];
            }
        }
}

// R rows of y, and C vectors of each from column i.
INLINE void blend_tile(Rows y, Rows p, Matrix v, Size count, Size i, int R, int C) {
    Vector sums[3][8] = {0};
    for (Size s = 0; s < count; s++, v = below(v, 1)) {
        prefetch(element(v, i), bytes(v, C * LANES));
        EACH(c, C) {
            Vector row = in_register(values(v, i, c));
            EACH(r, R) sums[r][c] += *at(p, r, s) * row;
        }
    }
    EACH(r, R) EACH(c, C) *(Vector *)at(y, r, i + c * LANES) = sums[r][c];
}

// C vectors of all rows, from column i on, as long as so many are left. It returns where it ended.
INLINE Size blend_strips(Rows y, Rows p, Size rows, Matrix v, Size count, Size n, Size i, int C) {
    for (; i + C * LANES <= n; i += C * LANES) {
        Size r = 0;
        for (; r + 3 <= rows; r += 3) blend_tile(from(y, r, 0), from(p, r, 0), v, count, i, 3, C);
        for (; r < rows; r++) blend_tile(from(y, r, 0), from(p, r, 0), v, count, i, 1, C);
    }
    return i;
}

INLINE void blend_tiles(Rows y, Rows p, Size rows, Matrix v, Size count, Size n) {
    // Under three rows, a wider tile keeps more sums under way.
    Size i = rows < 3 ? blend_strips(y, p, rows, v, count, n, 0, 8) : 0;
    i = blend_strips(y, p, rows, v, count, n, i, 4);
    if (is_packed(v)) return;
    i = blend_strips(y, p, rows, v, count, n, i, 2);
    blend_strips(y, p, rows, v, count, n, i, 1);
}

// y (rows, n) = p (rows, count) · v (count, n).
static void blend(Rows y, Rows p, Size rows, Matrix v, Size count, Size n) {
    BY_FORMAT(v, blend_tiles(y, p, rows, v, count, n));
    for (Size i = n - n % LANES; i < n; i++)
        for (Size first = 0; first < count; first += PIECE) {
            float entries[PIECE];
            Size taken = MIN(PIECE, count - first);
            column(entries, below(v, first), taken, i);
            FOR(r, rows)
                *at(y, r, i) = (first ? *at(y, r, i) : 0) + dot(at(p, r, first), entries, taken);
        }
}
