// Each kind of attention's way from `qkv` to `queries` (N, H, key_dim), and to the new `entries`
// of its cache (N, parts × G, key_dim).

#pragma once

#include "layers.h"

INLINE Size heads(const Layer *l) { return l->first_head[l->kv_heads]; }

// RoPE for row b, on the first n of x's features. The rest are copied.
static void rotate_by(const Model *m, const Step *s, Size b, float *y, const float *x,
                      Size features, Size n, const Size *frequencies) {
    memcpy(y + n, x + n, (features - n) * sizeof(float));
    for (Size i = 0, j = n / 2; j < n; i++, j++) {
        Size f = b * m->rotary_dim + (frequencies ? frequencies[i] : i), g = f + m->rotary_dim / 2;
        y[i] = x[i] * s->in.cos[f] + x[j] * s->in.sin[f];
        y[j] = x[j] * s->in.cos[g] + x[i] * s->in.sin[g];
    }
}

INLINE void rotate(const Model *m, const Step *s, Size b, float *y, const float *x, Size features) {
    rotate_by(m, s, b, y, x, features, m->rotary_dim, NULL);
}

static void project_grouped(const Model *m, const Layer *l, const Step *s) {
    Size G = l->borrows ? 0 : l->kv_heads, H = heads(l), d = m->head_dim;
#pragma omp for
    for (Size b = 0; b < s->in.rows; b++) {
        float *q = s->qkv + b * l->qkv.outputs, *k = q + H * d;
        float *entries = s->entries + b * 2 * G * d;
        for (Size h = 0; l->q_norm.weight && h < H + G; h++)
            normalise(q + h * d, q + h * d, h < H ? l->q_norm : l->k_norm, d, m->norm_eps);
        for (Size h = 0; h < H; h++) rotate(m, s, b, s->queries + (b * H + h) * d, q + h * d, d);
        for (Size g = 0; g < G; g++) rotate(m, s, b, entries + g * d, k + g * d, d);
        memcpy(entries + G * d, k + G * d, G * d * sizeof(float));
    }
}

// Head h's rows (d, c) in a part of `expand`. The values' part is the last.
static Matrix expansion(const Model *m, const Layer *l, Size h, Size part_from_end) {
    Size before = (part_from_end + 1) * (heads(l) / l->group) - h / l->group;
    return below(l->expand.weight, l->expand.outputs - before * m->head_dim);
}

// Head h's part of each row in a buffer (N, H, n).
INLINE Rows of_head(const Layer *l, float *buffer, Size h, Size n) {
    return (Rows){buffer + h * n, heads(l) * n};
}

// The queries absorb the keys' expansion, as in model/latent.py.
static void project_mla(const Model *m, const Layer *l, const Step *s) {
    Size H = heads(l), N = s->in.rows, d = m->head_dim, c = l->expand.inputs, r = l->rope_dim;
    Rows qkv = {s->qkv, l->qkv.outputs};
#pragma omp for nowait
    for (Size h = 0; h < H; h++) {
        Rows queries = of_head(l, s->queries, h, c + r);
        blend(queries, from(qkv, 0, h * d), N, expansion(m, l, h, 1), d, c);
        for (Size b = 0; b < N; b++)
            rotate(m, s, b, at(queries, b, c), at(qkv, b, H * d + h * r), r);
    }
#pragma omp for
    for (Size b = 0; b < N; b++) {
        float *k_rope = at(qkv, b, H * (d + r)), *entry = s->entries + b * (c + r);
        normalise(entry, k_rope + r, l->latent_norm, c, m->latent_eps);
        rotate(m, s, b, entry + c, k_rope, r);
    }
}

// A turned query's product with the keys' mean at position p is y · turns[p].
static void phases(float *y, const float *q, const float *mean, Size n) {
    for (Size i = 0, j = n / 2; j < n; i++, j++) {
        y[i] = q[i] * mean[i] + q[j] * mean[j];
        y[j] = q[j] * mean[i] - q[i] * mean[j];
    }
}

// As for MLA, after model/lowrank.py. With RoPE, the turned query has an expansion of its own.
static void project_low_rank(const Model *m, const Layer *l, const Step *s) {
    Size H = heads(l), N = s->in.rows, d = m->head_dim, c = l->key_dim;
    Rows qkv = {s->qkv, l->qkv.outputs};
#pragma omp for nowait
    for (Size h = 0; h < H; h++) {
        Rows queries = of_head(l, s->queries, h, c);
        blend(queries, from(qkv, 0, h * d), N, expansion(m, l, h, 1), d, c);
        if (!l->rope_dim) continue;
        Rows turned = of_head(l, s->mixed, h, d), absorbed = of_head(l, s->spare, h, c);
        for (Size b = 0; b < N; b++) rotate(m, s, b, at(turned, b, 0), at(qkv, b, h * d), d);
        blend(absorbed, turned, N, expansion(m, l, h, 2), d, c);
        for (Size b = 0; b < N; b++) add(at(queries, b, 0), at(absorbed, b, 0), c);
        Rows y = of_head(l, s->phases, h, m->rotary_dim);
        for (Size b = 0; l->key_mean && b < N; b++)
            phases(at(y, b, 0), at(turned, b, 0), l->key_mean + h / l->group * d, m->rotary_dim);
    }
#pragma omp for
    for (Size b = 0; b < N; b++)
        rotate_by(m, s, b, s->entries + b * c, at(qkv, b, H * d), c, l->rope_dim, l->frequencies);
}

// From each head's weighted sum of latents (N, H, value_dim) to its output in `mixed` (N, H, d).
static void expand_values(const Model *m, const Layer *l, const Step *s, float *latents) {
    Size d = m->head_dim;
#pragma omp for
    for (Size h = 0; h < heads(l); h++)
        dots(of_head(l, s->mixed, h, d), of_head(l, latents, h, l->value_dim), s->in.rows,
             expansion(m, l, h, 0), d, l->expand.inputs);
}
