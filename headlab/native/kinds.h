// Each kind of softmax attention, from `projected` to its `queries` (N, H, features) and the new
// entries of its cache. model/kinds/ has their plain forms.

#pragma once

#include "layers.h"

// The slots of row b's sequence in group g.
static Matrix cached(const Layer *l, const Step *s, const Part *part, Size b, Size g) {
    return below(part->rows, (sequence(s, b) * l->groups + g) * l->slots);
}

// And its exact slots.
static Matrix exact(const Layer *l, const Step *s, const Part *part, Size b, Size g) {
    return below(part->exact, (sequence(s, b) * l->groups + g) * (1 + l->recent));
}

// Cache x, which it may overwrite.
static void remember(const Layer *l, const Step *s, const Part *part, Size b, Size g, float *x) {
    Size n = l->features, p = s->positions[b];
    Matrix slot = below(cached(l, s, part, b, g), p % l->slots);
    float y[part->centre ? n : 1];
    if (part->centre) {
        SIMD(i, n) x[i] -= part->centre[g * n + i];
        blend((Rows){y, n}, (Rows){x, n}, 1, below(part->basis, g * n), n, n);
        x = y;
    }
    if (l->recent) store(below(exact(l, s, part, b, g), p ? 1 + (p - 1) % l->recent : 0), x, n);
    if (is_packed(slot)) pack(part, slot, x, n);
    else store(slot, x, n);
}

// RoPE for row b, on the first n of x. Pair i turns at frequency i, or at `frequencies[i]`.
static void rotate_by(const Layer *l, const Step *s, Size b, float *x, Size n,
                      const Size *frequencies) {
    FOR(i, n / 2) {
        const float *turn = l->turns + s->positions[b] * l->rotary_dim;
        turn += frequencies ? frequencies[i] : i;
        float cos = turn[0], sin = turn[l->rotary_dim / 2], low = x[i], high = x[i + n / 2];
        x[i] = low * cos - high * sin;
        x[i + n / 2] = high * cos + low * sin;
    }
}

static void rotate(const Layer *l, const Step *s, Size b, float *x) {
    rotate_by(l, s, b, x, l->rotary_dim, NULL);
}

static void project_grouped(const Layer *l, const Step *s) {
    Size H = l->heads, G = l->groups, d = l->head_dim, vectors = l->qkv.outputs / d;
    SHARE(task, s->rows * vectors) {
        Size b = task / vectors, h = task % vectors;  // H queries, then any G keys and G values
        float *x = s->projected + task * d;
        if (h < H + G) normalise(x, h < H ? l->q_norm : l->k_norm), rotate(l, s, b, x);
        if (h < H) copy(s->queries + (b * H + h) * d, x, d);
        else remember(l, s, h < H + G ? &l->keys : &l->values, b, (h - H) % G, x);
    }
}

// Head h's rows (d, c) in a part of `expand`. The values' part is the last.
static Matrix expansion(const Layer *l, Size h, Size part_from_end) {
    Size before = (part_from_end + 1) * l->expansions - h * l->expansions / l->heads;
    return below(l->expand.weight, l->expand.outputs - before * l->head_dim);
}

// Head h's part of each row in a buffer (N, H, n).
INLINE Rows of_head(const Layer *l, float *buffer, Size h, Size n) {
    return (Rows){buffer + h * n, l->heads * n};
}

// The queries absorb the keys' expansion. A task for each head, and a last one for the latents.
static void project_mla(const Layer *l, const Step *s) {
    Size H = l->heads, N = s->rows, d = l->head_dim, c = l->expand.inputs, r = l->rope_dim;
    Rows projected = {s->projected, l->qkv.outputs};
    SHARE(h, H + !l->borrows_kv)
        if (h < H) {
            Rows q = of_head(l, s->spare, h, d + r), queries = of_head(l, s->queries, h, c + r);
            FOR(b, N) {
                copy(at(q, b, 0), at(projected, b, h * d), d);
                copy(at(q, b, d), at(projected, b, H * d + h * r), r);
                normalise(at(q, b, 0), l->q_norm), rotate(l, s, b, at(q, b, d));
                copy(at(queries, b, c), at(q, b, d), r);
            }
            blend(queries, q, N, expansion(l, h, 1), d, c);
        } else FOR(b, N) {
            float *key = at(projected, b, H * (d + r)), *entry = s->mixed;
            normalise(key + r, l->latent_norm);
            normalise(key, l->k_norm), rotate(l, s, b, key);
            copy(entry, key + r, c), copy(entry + c, key, r);
            remember(l, s, &l->keys, b, 0, entry);
        }
}

// A turned query's product with the keys' mean at position p is y · turns[p].
static void phases(float *y, const float *q, const float *mean, Size n) {
    for (Size i = 0, j = n / 2; j < n; i++, j++) {
        y[i] = q[i] * mean[i] + q[j] * mean[j];
        y[j] = q[j] * mean[i] - q[i] * mean[j];
    }
}

// As for MLA. With RoPE, the turned query has an expansion of its own.
static void project_low_rank(const Layer *l, const Step *s) {
    Size H = l->heads, N = s->rows, d = l->head_dim, c = l->features, n = l->rotary_dim;
    SHARE(h, H + 1) {
        Rows x = {s->projected + h * d, l->qkv.outputs};
        if (h == H) {
            FOR(b, N) {
                rotate_by(l, s, b, at(x, b, 0), l->rotary, l->frequencies);
                remember(l, s, &l->keys, b, 0, at(x, b, 0));
            }
            continue;
        }
        Rows queries = of_head(l, s->queries, h, c), turned = of_head(l, s->spare, h, c);
        blend(queries, x, N, expansion(l, h, 1), d, c);
        if (!l->rotary) continue;
        FOR(b, N) rotate(l, s, b, at(x, b, 0));
        blend(turned, x, N, expansion(l, h, 2), d, c);
        FOR(b, N) add(at(queries, b, 0), at(turned, b, 0), c);
        if (!l->key_mean) continue;
        const float *mean = l->key_mean + h * l->expansions / H * d;
        FOR(b, N) phases(s->phases + (b * H + h) * n, at(x, b, 0), mean, n);
    }
}

// From each head's weighted sum of latents (N, H, value_features) to its output in `mixed`.
static void expand_values(const Layer *l, const Step *s, float *latents) {
    Size d = l->head_dim;
    SHARE(h, l->heads)
        dots(of_head(l, s->mixed, h, d), of_head(l, latents, h, l->value_features), s->rows,
             expansion(l, h, 0), d, l->expand.inputs);
}
