// What a step is given, and the layers besides attention. structs.py mirrors the first structs.
// Shapes are named as in model/__init__.py. N = B × T: each new token is a row of the work.

#pragma once

#include "products.h"
#include "store.h"

#define SLAB 48  // a matrix's rows in one piece of work
#define ROWS 16  // the inputs that meet a slab at once

typedef struct {
    const float *weight, *bias;  // either is null where the model has none
} Norm;

typedef struct {
    Matrix weight;
    const float *bias;
    Size outputs, inputs;
} Linear;

enum { GROUPED, MLA, LOW_RANK };

typedef struct {
    Norm attn_norm, q_norm, k_norm, latent_norm, mlp_norm;
    Linear qkv, expand, gate, out, up, down;
    Part keys, values;        // a latent serves as both, with one KV head for all query heads
    const Size *first_head;   // (G + 1): where each group's query heads start, and then H
    const Size *frequencies;  // of a low-rank latent's pairs
    const float *key_mean;    // which a centred one adds to its keys before RoPE, or null
    Size kind, kv_heads, slots;
    Size key_dim, value_dim;  // how much of a cached row each takes
    Size rope_dim;            // a latent's features that turn
    Size group;               // query heads that share a latent's expansion
    Size borrows;             // the cache is an earlier layer's, and `qkv` holds Q alone
} Layer;

typedef struct {
    const Layer *layers;
    Norm norm;
    Linear head;
    const float *turns;  // (slots, rotary_dim): each position's cosines, then sines, for `key_mean`
    Size layer_count, width, head_dim, rotary_dim;
    Size gpt2;    // LayerNorm and GELU, in place of RMSNorm and SwiGLU
    Size frozen;  // the cache holds the new tokens already, and is not written
    float norm_eps, latent_eps, scale;
} Model;

typedef struct {
    float *x;                // (N, D): the embeddings, and then the residual stream
    float *logits;           // (B, V), of each sequence's last token
    const Size *positions;   // (N)
    const float *cos, *sin;  // (N, rotary_dim) as in model/rope.py, or null
    Size rows, tokens;       // N and T
    Size first;              // the cache's row for the first sequence
} Inputs;

typedef struct {
    Inputs in;
    Size last;  // the highest position
    float *normed, *qkv, *queries, *phases, *entries, *mixed, *spare;
    float *partial, *peaks, *sums, *up, *hidden;
} Step;

static void normalise(float *y, const float *x, Norm w, Size n, float eps) {
    float mean = 0, square = 0;
    if (w.bias) {  // LayerNorm
#pragma omp simd reduction(+ : mean)
        for (Size i = 0; i < n; i++) mean += x[i];
        mean /= n;
    }
#pragma omp simd reduction(+ : square)
    for (Size i = 0; i < n; i++) square += (x[i] - mean) * (x[i] - mean);
    float factor = 1 / sqrtf(square / n + eps);
#pragma omp simd
    for (Size i = 0; i < n; i++) y[i] = (x[i] - mean) * factor * w.weight[i];
    if (w.bias) add(y, w.bias, n);
}

// Fill `normed` from the last of every `stride` rows of the stream.
static void norm(const Model *m, const Step *s, Norm w, Size stride) {
    Size n = m->width;
#pragma omp for
    for (Size b = 0; b < s->in.rows / stride; b++)
        normalise(s->normed + b * n, s->in.x + ((b + 1) * stride - 1) * n, w, n, m->norm_eps);
}

// y (rows, outputs) becomes x (rows, inputs) · wᵀ + bias, or grows by it.
static void linear(float *y, float *x, Size rows, Linear w, int grows) {
#pragma omp for schedule(guided)
    for (Size first = 0; first < w.outputs; first += SLAB)
        for (Size b = 0; b < rows; b += ROWS) {
            Size taken = MIN(ROWS, rows - b), count = MIN(SLAB, w.outputs - first);
            float products[ROWS][SLAB];
            Rows inputs = {x + b * w.inputs, w.inputs};
            dots((Rows){products[0], SLAB}, inputs, taken, below(w.weight, first), count, w.inputs);
            for (Size r = 0; r < taken; r++) {
                float *to = y + (b + r) * w.outputs + first;
                if (w.bias) add(products[r], w.bias + first, count);
                if (grows) add(to, products[r], count);
                else memcpy(to, products[r], count * sizeof(float));
            }
        }
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// The tanh form, since (1 + tanh z) / 2 = sigmoid(2z).
INLINE float gelu(float x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); }

static void mlp(const Model *m, const Layer *l, const Step *s) {
    Size n = l->down.inputs;
    norm(m, s, l->mlp_norm, 1);
    linear(s->up, s->normed, s->in.rows, l->up, 0);
#pragma omp for
    for (Size b = 0; b < s->in.rows; b++) {
        const float *u = s->up + b * l->up.outputs;
        float *y = s->hidden + b * n;
        if (m->gpt2) {
#pragma omp simd
            for (Size i = 0; i < n; i++) y[i] = gelu(u[i]);
        } else {
#pragma omp simd
            for (Size i = 0; i < n; i++) y[i] = u[i] * sigmoid(u[i]) * u[n + i];
        }
    }
    linear(s->in.x, s->hidden, s->in.rows, l->down, 1);
}
