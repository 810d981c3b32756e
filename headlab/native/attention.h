// Attention over the cache, which is read as it is stored.

#pragma once

#include "kinds.h"

#define CHUNK 192  // cached tokens in one piece of work, so that even one KV head is shared out
#define HEADS 4    // query heads in one piece of work, when they change basis

// The slots of row b's sequence in group g.
static Matrix cached(const Layer *l, const Step *s, const Part *part, Size b, Size g) {
    return below(part->rows, ((s->in.first + b / s->in.tokens) * l->kv_heads + g) * l->slots);
}

// The slots that a token at position p reads, and the chunks that they make.
INLINE Size filled(const Layer *l, Size p) { return MIN(p + 1, l->slots); }
INLINE Size chunks_of(const Layer *l, Size p) { return (filled(l, p) - 1) / CHUNK + 1; }

static void cache_entries(const Layer *l, const Step *s) {
    Size G = l->kv_heads, count = l->kind == GROUPED ? 2 * G : 1, n = l->key_dim;
#pragma omp for
    for (Size task = 0; task < s->in.rows * count; task++) {
        Size b = task / count, g = task % G;
        const Part *part = task % count < G ? &l->keys : &l->values;
        float *x = s->entries + task * n, *y = part->basis ? s->spare + task * n : x;
        if (part->basis) {
            for (Size i = 0; i < n; i++) x[i] -= part->centre[g * n + i];
            blend((Rows){y, n}, (Rows){x, n}, 1, floats(part->basis + g * n * n, n), n, n);
        }
        store(part, below(cached(l, s, part, b, g), s->in.positions[b] % l->slots).start, y, n);
    }
}

// For a packed cache, from x to y (N, H, key_dim): queries go into the keys' basis, or with
// `restore` the sums of values come out of theirs.
static void change_basis(const Layer *l, const Step *s, float *y, float *x, int restore) {
    Size G = l->kv_heads, H = heads(l), n = l->key_dim, pieces = (H - G) / HEADS + 1;
    const Part *part = restore ? &l->values : &l->keys;
#pragma omp for
    for (Size task = 0; task < G * s->in.rows * pieces; task++) {
        Size b = task / pieces % s->in.rows, g = task / pieces / s->in.rows;
        Size h = l->first_head[g] + task % pieces * HEADS;
        Size rows = MIN(HEADS, l->first_head[g + 1] - h);
        if (rows <= 0) continue;
        Rows to = {y + (b * H + h) * n, n}, source = {x + (b * H + h) * n, n};
        (restore ? blend : dots)(to, source, rows, floats(part->inverse + g * n * n, n), n, n);
        for (Size r = 0; restore && r < rows; r++) add(at(to, r, 0), part->centre + g * n, n);
    }
}

// Turn scores into e^((score - peak) × factor), and return their sum.
static float exponentiate(float *scores, Size count, float factor, float *peak) {
    float most = -INFINITY, sum = 0;
#pragma omp simd reduction(max : most)
    for (Size i = 0; i < count; i++) most = scores[i] > most ? scores[i] : most;
#pragma omp simd reduction(+ : sum)
    for (Size i = 0; i < count; i++) sum += scores[i] = exponential((scores[i] - most) * factor);
    *peak = most;
    return sum;
}

// Add to scores (rows, CHUNK) what the keys' mean gives, for the heads from `head` on.
static void add_mean(const Model *m, const Step *s, Rows scores, Size head, Size rows, Size chunk,
                     Size count) {
    Size n = m->rotary_dim;
    float room[ROWS * CHUNK];
    Matrix turns = floats(m->turns + chunk * CHUNK * n, n);
    dots((Rows){room, CHUNK}, (Rows){s->phases + head * n, n}, rows, turns, count, n);
    for (Size r = 0; r < rows; r++) add(at(scores, r, 0), room + r * CHUNK, count);
}

// Each chunk of a KV head is read once for its whole group, and leaves a partial softmax.
static void attend_chunks(const Model *m, const Layer *l, const Step *s, float *queries) {
    Size G = l->kv_heads, H = heads(l), chunks = chunks_of(l, s->last), n = l->value_dim;
#pragma omp for schedule(guided)
    for (Size task = 0; task < s->in.rows * G * chunks; task++) {
        Size chunk = task % chunks, g = task / chunks % G, b = task / chunks / G;
        Size count = MIN(CHUNK, filled(l, s->in.positions[b]) - chunk * CHUNK);
        Matrix keys = below(cached(l, s, &l->keys, b, g), chunk * CHUNK);
        Matrix values = below(cached(l, s, &l->values, b, g), chunk * CHUNK);
        for (Size h = l->first_head[g]; count > 0 && h < l->first_head[g + 1]; h += ROWS) {
            Size rows = MIN(ROWS, l->first_head[g + 1] - h), head = b * H + h;
            float room[ROWS * CHUNK];
            Rows scores = {room, CHUNK}, group = {queries + head * l->key_dim, l->key_dim};
            dots(scores, group, rows, keys, count, l->key_dim);
            if (l->key_mean) add_mean(m, s, scores, head, rows, chunk, count);
            for (Size r = 0, i = head * chunks + chunk; r < rows; r++, i += chunks)
                s->sums[i] = exponentiate(at(scores, r, 0), count, m->scale, s->peaks + i);
            Rows partial = {s->partial + (head * chunks + chunk) * n, chunks * n};
            blend(partial, scores, rows, values, count, n);
        }
    }
}

// Weigh each head's chunks against each other, which gives its sum in y (N, H, value_dim).
static void join_chunks(const Model *m, const Layer *l, const Step *s, float *y) {
    Size H = heads(l), n = l->value_dim;
#pragma omp for
    for (Size head = 0; head < s->in.rows * H; head++) {
        Size first = head * chunks_of(l, s->last), count = chunks_of(l, s->in.positions[head / H]);
        float *weights = s->peaks + first, peak, sum = 0;
        exponentiate(weights, count, m->scale, &peak);
        for (Size i = 0; i < count; i++) sum += weights[i] * s->sums[first + i];
        for (Size i = 0; i < count; i++) weights[i] /= sum;
        Matrix partial = floats(s->partial + first * n, n);
        blend((Rows){y + head * n, n}, (Rows){weights, count}, 1, partial, count, n);
    }
}

static void gate(const Layer *l, const Step *s) {
    linear(s->spare, s->normed, s->in.rows, l->gate, 0);
#pragma omp for simd
    for (Size i = 0; i < s->in.rows * l->gate.outputs; i++) s->mixed[i] *= sigmoid(s->spare[i]);
}

// Each head's output, in `mixed` (N, H, d).
static void mix(const Model *m, const Layer *l, const Step *s) {
    int packed = l->keys.basis != NULL;
    norm(m, s, l->attn_norm, 1);
    linear(s->qkv, s->normed, s->in.rows, l->qkv, 0);
    if (l->kind == GROUPED) project_grouped(m, l, s);
    if (l->kind == MLA) project_mla(m, l, s);
    if (l->kind == LOW_RANK) project_low_rank(m, l, s);
    if (!l->borrows && !m->frozen) cache_entries(l, s);
    if (packed) change_basis(l, s, s->spare, s->queries, 0);
    attend_chunks(m, l, s, packed ? s->spare : s->queries);
    float *sums = l->kind == GROUPED ? s->mixed : s->queries;  // the queries are spent
    join_chunks(m, l, s, packed ? s->spare : sums);
    if (packed) change_basis(l, s, sums, s->spare, 1);
    if (l->kind != GROUPED) expand_values(m, l, s, sums);
    if (l->gate.outputs) gate(l, s);
}
