// model/layers.py and model/conv.py.

#pragma once

#include "products.h"
#include "store.h"
#include "threads.h"

#define SLAB 48  // a matrix's rows in one task
#define ROWS 16  // the inputs that meet a slab at once

// The cache's row for row b of the work.
INLINE Size sequence(const Step *s, Size b) { return s->first + b / s->tokens; }

// In place: LayerNorm if there is a bias, RMSNorm if not, and nothing if there is no norm.
static void normalise(float *x, Norm w) {
    Size n = w.size;
    if (w.bias) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        FOR(i, n) sum += x[i];
        SIMD(i, n) x[i] -= sum / n;
    }
    float factor = 1 / sqrtf(dot(x, x, n) / n + w.eps);
    SIMD(i, n) x[i] *= factor * w.weight[i];
    if (w.bias) add(x, w.bias, n);
}

// Fill `normed` from the last of every `stride` rows of the stream.
static void norm(const Step *s, Norm w, Size stride) {
    SHARE(b, s->rows / stride) {
        copy(s->normed + b * w.size, s->x + ((b + 1) * stride - 1) * w.size, w.size);
        normalise(s->normed + b * w.size, w);
    }
}

// y (rows, outputs) becomes x (rows, inputs) · wᵀ + bias, or grows by it.
static void linear(float *y, float *x, Size rows, Linear w, int grows) {
    SHARE(slab, pieces(w.outputs, SLAB))
        for (Size b = 0; b < rows; b += ROWS) {
            Size first = slab * SLAB, count = MIN(SLAB, w.outputs - first);
            Size taken = MIN(ROWS, rows - b);
            float products[ROWS][SLAB];
            Rows inputs = {x + b * w.inputs, w.inputs};
            dots((Rows){products[0], SLAB}, inputs, taken, below(w.weight, first), count, w.inputs);
            FOR(r, taken) {
                if (w.bias) add(products[r], w.bias + first, count);
                (grows ? add : copy)(y + (b + r) * w.outputs + first, products[r], count);
            }
        }
}

static void mlp(const Layer *l, const Step *s) {
    Size n = l->down.inputs;
    norm(s, l->mlp_norm, 1);
    linear(s->projected, s->normed, s->rows, l->up, 0);
    SHARE(b, s->rows) {
        float *u = s->projected + b * l->up.outputs, *y = s->spare + b * n;
        if (l->up.outputs == n) {
            SIMD(i, n) y[i] = gelu(u[i]);
        } else {
            SIMD(i, n) y[i] = silu(u[i]) * u[n + i];
        }
    }
    linear(s->x, s->spare, s->rows, l->down, 1);
}

// The short convolution on `projected`, which then joins the tail.
static void convolve(const Layer *l, const Step *s) {
    Size channels = l->qkv.outputs, past = l->taps - 1;
    SHARE(piece, pieces(channels, PIECE))
        FOR(b, s->rows) {
            Size first = piece * PIECE, n = MIN(PIECE, channels - first);
            Matrix tail = below(l->tail, sequence(s, b) * past);
            tail.start = element(tail, first);
            float *x = s->projected + b * channels + first, y[PIECE] = {0}, seen[PIECE];
            FOR(t, l->taps) {
                if (t == past) copy(seen, x, n);
                else unpack((Rows){seen, n}, below(tail, t), 1, n);
                SIMD(i, n) y[i] += seen[i] * l->filter[t * channels + first + i];
                if (t) store(below(tail, t - 1), seen, n);
            }
            SIMD(i, n) x[i] = l->kind == DELTA ? silu(y[i]) : x[i] + y[i];
        }
}
