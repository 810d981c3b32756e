// Arithmetic on rows of floats, in the vector extension that GCC and Clang share.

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
#define LINE 16    // floats in a cache line
#define AHEAD 512  // floats between a read and its prefetch

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Vector load(const float *x) { return *(const Vector *)x; }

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

// R rows of x against C rows of w, with every sum in a register.
INLINE void dot_tile(Rows y, const float *x, const float *w, Size n, int R, int C) {
    Vector sums[4][3] = {0};
    Size whole = n - n % LANES;
    for (Size i = 0; i < whole; i += LANES) {
        // The CPU does not foresee C rows read side by side, so ask for the rows after them.
        EACH(j, 1 + (C * LANES - 1) / LINE) __builtin_prefetch(w + C * (n + i) + j * LINE + AHEAD);
        EACH(r, R) EACH(c, C) sums[r][c] += load(x + r * n + i) * load(w + c * n + i);
    }
    float totals[4][3];
    EACH(r, R) EACH(c, C) totals[r][c] = total(sums[r][c]);
    for (Size i = whole; i < n; i++)
        EACH(r, R) EACH(c, C) totals[r][c] += x[r * n + i] * w[c * n + i];
    EACH(r, R) EACH(c, C) *at(y, r, c) = totals[r][c];
}

INLINE void dot_rows(Rows y, const float *x, Size rows, const float *w, Size n, int C) {
    Size r = 0;
    for (; r + 4 <= rows; r += 4) dot_tile(from(y, r, 0), x + r * n, w, n, 4, C);
    if (rows - r == 3) dot_tile(from(y, r, 0), x + r * n, w, n, 3, C);
    if (rows - r == 2) dot_tile(from(y, r, 0), x + r * n, w, n, 2, C);
    if (rows - r == 1) dot_tile(from(y, r, 0), x + r * n, w, n, 1, C);
}

// y (rows, count) = x (rows, n) · w (count, n)ᵀ, reading w once.
static void dots(Rows y, const float *x, Size rows, const float *w, Size count, Size n) {
    Size c = 0;
    for (; c + 3 <= count; c += 3) dot_rows(from(y, 0, c), x, rows, w + c * n, n, 3);
    for (; c < count; c++) dot_rows(from(y, 0, c), x, rows, w + c * n, n, 1);
}

// R rows and C vectors of y.
INLINE void blend_tile(Rows y, Rows p, Rows v, Size count, int R, int C) {
    Vector sums[3][8] = {0};
    for (Size s = 0; s < count; s++) {
        EACH(j, 1 + (C * LANES - 1) / LINE) __builtin_prefetch(at(v, s, j * LINE + AHEAD));
        EACH(r, R) EACH(c, C) sums[r][c] += *at(p, r, s) * load(at(v, s, c * LANES));
    }
    EACH(r, R) EACH(c, C) *(Vector *)at(y, r, c * LANES) = sums[r][c];
}

INLINE void blend_rows(Rows y, Rows p, Rows v, Size count, Size n, int R) {
    Size i = 0;
    for (; R == 1 && i + 8 * LANES <= n; i += 8 * LANES)
        blend_tile(from(y, 0, i), p, from(v, 0, i), count, R, 8);
    for (; i + 4 * LANES <= n; i += 4 * LANES)
        blend_tile(from(y, 0, i), p, from(v, 0, i), count, R, 4);
    for (; i + 2 * LANES <= n; i += 2 * LANES)
        blend_tile(from(y, 0, i), p, from(v, 0, i), count, R, 2);
    for (; i + LANES <= n; i += LANES) blend_tile(from(y, 0, i), p, from(v, 0, i), count, R, 1);
    for (; i < n; i++)
        EACH(r, R) {
            float sum = 0;
#pragma omp simd reduction(+ : sum)
            for (Size s = 0; s < count; s++) sum += *at(p, r, s) * *at(v, s, i);
            *at(y, r, i) = sum;
        }
}

// y (rows, n) = p (rows, count) · v (count, n).
static void blend(Rows y, Rows p, Size rows, Rows v, Size count, Size n) {
    Size r = 0;
    for (; r + 3 <= rows; r += 3) blend_rows(from(y, r, 0), from(p, r, 0), v, count, n, 3);
    for (; r < rows; r++) blend_rows(from(y, r, 0), from(p, r, 0), v, count, n, 1);
}
