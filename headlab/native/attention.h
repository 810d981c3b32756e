// Softmax attention over the cache. It is cut into chunks, so that even one KV head is shared out.

#pragma once

#include "kinds.h"

#define HEADS 3  // query heads in one task, when they change basis

// Where the slots end that a token at position p reads, and the chunks that they make. With
// `recent`, chunk 0 is the exact slots, and the next starts at slot 1.
INLINE Size filled(const Layer *l, Size p) { return MIN(p + 1, l->slots) - MIN(p, l->recent); }
INLINE Size chunks_of(const Layer *l, Size p) {
    return pieces(filled(l, p) + (l->recent ? l->chunk - 1 : 0), l->chunk);
}

// For a packed cache, from x to y (N, H, features): queries go into the keys' basis, or with
// `restore` the sums of values come out of theirs.
static void change_basis(const Layer *l, const Step *s, float *y, float *x, int restore) {
    Size H = l->heads, n = l->features, most = pieces(H - l->groups + 1, HEADS);  // in a group
    const Part *part = restore ? &l->values : &l->keys;
    SHARE(task, l->groups * s->rows * most) {
        Size b = task / most % s->rows, g = task / most / s->rows;
        Size h = l->first_head[g] + task % most * HEADS;
        Size rows = MIN(HEADS, l->first_head[g + 1] - h);
        if (rows <= 0) continue;
        Rows to = {y + (b * H + h) * n, n}, source = {x + (b * H + h) * n, n};
        (restore ? blend : dots)(to, source, rows, below(part->inverse, g * n), n, n);
        // Softmax ignores the keys' centre, and returns the values' whole, unless there is a sink.
        FOR(r, rows) {
            const float *centre = part->centre + g * n;
            float *sum = at(to, r, 0), *scalar = s->scalars + b * H + h + r;
            if (!restore) *scalar = dot(at(source, r, 0), centre, n);
            else SIMD(i, n) sum[i] += *scalar * centre[i];
        }
    }
}

// Turn scores into e^((score - peak) × factor), and return their sum.
static float exponentiate(float *scores, Size count, float factor, float *peak) {
    float most = -INFINITY, sum = 0;
#pragma omp simd reduction(max : most)
    FOR(i, count) most = scores[i] > most ? scores[i] : most;
#pragma omp simd reduction(+ : sum)
    FOR(i, count) sum += scores[i] = exponential((scores[i] - most) * factor);
    *peak = most;
    return sum;
}

// Each chunk of a KV head is read once for its whole group, and leaves a partial softmax.
static void attend_chunks(const Layer *l, const Step *s, float *queries) {
    Size G = l->groups, chunks = chunks_of(l, s->last), n = l->features, v = l->value_features;
    Size stride = (pieces(n, 16) | 1) * 16;  // an odd number of lines, so that rows share no set
    // A product decodes packed rows once for every few heads. For more, that is done beforehand.
    int unpacks = is_packed(l->keys.rows) && (n % BLOCK || l->heads > 4 * G);
    _Alignas(LINE) float unpacked[2][unpacks ? l->chunk * stride : 1], room[2][ROWS * l->chunk];
    Rows scores = {room[0], l->chunk}, means = {room[1], l->chunk};
    SHARE(task, s->rows * G * chunks) {
        Size chunk = task % chunks, g = task / chunks % G, b = task / chunks / G;
        Size p = s->positions[b], first = chunk * l->chunk - (l->recent ? l->chunk - 1 : 0);
        Size count = first < 0 ? 1 + MIN(p, l->recent) : MIN(l->chunk, filled(l, p) - first);
        if (count <= 0) continue;
        Matrix keys = cached(l, s, &l->keys, b, g), values = cached(l, s, &l->values, b, g);
        if (first < 0) keys = exact(l, s, &l->keys, b, g), values = exact(l, s, &l->values, b, g);
        else keys = below(keys, first), values = below(values, first);
        if (unpacks) {
            keys = unpack((Rows){unpacked[0], stride}, keys, count, n);
            if (l->kind != GROUPED) values = keys;
            else values = unpack((Rows){unpacked[1], stride}, values, count, n);
        }
        for (Size h = l->first_head[g]; h < l->first_head[g + 1]; h += ROWS) {
            Size rows = MIN(ROWS, l->first_head[g + 1] - h), head = b * l->heads + h;
            dots(scores, (Rows){queries + head * n, n}, rows, keys, count, n);
            if (l->key_mean) {  // its share of the scores, as `phases` has it
                Size r = l->rotary_dim;
                Matrix turns = floats(l->turns + first * r, r);
                dots(means, (Rows){s->phases + head * r, r}, rows, turns, count, r);
                FOR(i, rows) add(at(scores, i, 0), at(means, i, 0), count);
            }
            for (Size r = 0, i = head * chunks + chunk; r < rows; r++, i += chunks)
                s->sums[i] = exponentiate(at(scores, r, 0), count, l->scale, s->peaks + i);
            Rows partial = {s->partial + (head * chunks + chunk) * v, chunks * v};
            blend(partial, scores, rows, values, count, v);
        }
    }
}

// Weigh each head's chunks and sink against each other, for its sum in y (N, H, value_features).
static void join_chunks(const Layer *l, const Step *s, float *y) {
    Size H = l->heads, n = l->value_features;
    SHARE(head, s->rows * H) {
        Size first = head * chunks_of(l, s->last), count = chunks_of(l, s->positions[head / H]);
        float *weights = s->peaks + first, peak;
        exponentiate(weights, count, l->scale, &peak);
        float tokens = dot(weights, s->sums + first, count), sum = tokens;
        if (l->keys.centre) peak += s->scalars[head];
        if (l->sinks) sum += exponential(l->sinks[head % H] - peak * l->scale);
        s->scalars[head] = tokens / sum;
        FOR(i, count) weights[i] /= sum;
        Matrix partial = floats(s->partial + first * n, n);
        blend((Rows){y + head * n, n}, (Rows){weights, count}, 1, partial, count, n);
    }
}

// From `projected` to each head's output in `mixed` (N, H, d).
static void attend(const Layer *l, const Step *s) {
    if (l->kind == GROUPED) project_grouped(l, s);
    if (l->kind == MLA) project_mla(l, s);
    if (l->kind == LOW_RANK) project_low_rank(l, s);
    if (l->keys.centre) change_basis(l, s, s->spare, s->queries, 0);
    attend_chunks(l, s, l->keys.centre ? s->spare : s->queries);
    float *sums = l->kind == GROUPED ? s->mixed : s->queries;  // the queries are spent
    join_chunks(l, s, l->values.centre ? s->spare : sums);
    if (l->values.centre) change_basis(l, s, sums, s->spare, 1);
    if (l->kind != GROUPED) expand_values(l, s, sums);
}
