// One decoding step of model/gpt.py on a CPU, in fp32: a new token for each row, over its KV cache.
// Shapes are named as in model/__init__.py. step.py mirrors the first three structs.
// All threads run `decode` together. Each `omp for` shares out a stage, and waits for its end.
// The pieces of work are the same for any number of threads, and so are the results.

#include <stdlib.h>

#include "vectors.h"

#define SLAB 48    // a matrix's rows in one piece of work
#define ROWS 16    // the inputs that meet a slab at once
#define CHUNK 192  // cached tokens in one piece of work, so that even one KV head is shared out

typedef struct {
    float *weight, *bias;  // either is null where the model has none
} Weights;

typedef struct {
    Weights attn_norm, qkv, q_norm, k_norm, latent_norm, expand, gate, out, mlp_norm, up, down;
    float *cache;            // (parts, B, G, slots, key_dim); position p lies in slot p % slots
    const Size *first_head;  // (G + 1): where each group's query heads start, and then H
    Size kv_heads, slots;
    Size borrows;  // the cache is an earlier layer's, and `qkv` holds Q alone
} Layer;

typedef struct {
    const Layer *layers;
    Weights norm, head;
    Size layer_count, batch, width, mlp_width, vocab_size, most_heads, head_dim, rotary_dim;
    Size latent_dim, rope_dim;  // 0 but for MLA
    Size gpt2;                  // LayerNorm and GELU, in place of RMSNorm and SwiGLU
    float norm_eps, latent_eps, scale;
} Model;

typedef struct {
    const Size *positions;   // (B)
    const float *cos, *sin;  // (B, rotary_dim) as in model/rope.py, or null
    Size key_dim, value_dim, last;  // `last` is the highest position
    float *normed, *qkv, *queries, *partial, *peaks, *sums, *mixed, *up, *hidden;
} Step;

static void normalise(float *y, const float *x, Weights w, Size n, float eps) {
    float mean = 0, square = 0;
    if (w.bias) {  // LayerNorm
#pragma omp simd reduction(+ : mean)
        for (Size i = 0; i < n; i++) mean += x[i];
        mean /= n;
    }
#pragma omp simd reduction(+ : square)
    for (Size i = 0; i < n; i++) square += (x[i] - mean) * (x[i] - mean);
    float scale = 1 / sqrtf(square / n + eps);
    for (Size i = 0; i < n; i++)
        y[i] = (x[i] - mean) * scale * w.weight[i] + (w.bias ? w.bias[i] : 0);
}

static void norm(const Model *m, float *y, const float *x, Weights w) {
#pragma omp for
    for (Size b = 0; b < m->batch; b++)
        normalise(y + b * m->width, x + b * m->width, w, m->width, m->norm_eps);
}

// y (B, outputs) becomes x (B, inputs) · wᵀ + bias, or with `add` grows by it.
static void linear(const Model *m, float *y, Size outputs, const float *x, Size inputs,
                   Weights w, int add) {
#pragma omp for schedule(guided)
    for (Size first = 0; first < outputs; first += SLAB)
        for (Size b = 0; b < m->batch; b += ROWS) {
            Size rows = MIN(ROWS, m->batch - b), count = MIN(SLAB, outputs - first);
            float products[ROWS][SLAB];
            const float *slab = w.weight + first * inputs;
            dots((Rows){products[0], SLAB}, x + b * inputs, rows, slab, count, inputs);
            for (Size r = 0; r < rows; r++) {
                float *to = y + (b + r) * outputs + first;
                for (Size c = 0; c < count; c++)
                    to[c] = products[r][c] + (w.bias ? w.bias[first + c] : 0) + (add ? to[c] : 0);
            }
        }
}

// RoPE on the first of x's features. The rest are copied.
static void rotate(const Model *m, const Step *s, Size b, float *y, const float *x, Size features) {
    Size n = m->rotary_dim;
    if (n < features) memcpy(y + n, x + n, (features - n) * sizeof(float));
    if (!n) return;
    const float *cos = s->cos + b * n, *sin = s->sin + b * n;
    for (Size i = 0, j = n / 2; j < n; i++, j++) {
        y[i] = x[i] * cos[i] + x[j] * sin[i];
        y[j] = x[j] * cos[j] + x[i] * sin[j];
    }
}

// Row b's keys (part 0) or values (part 1) in group g. MLA's latent serves as both.
static Rows cached(const Model *m, const Layer *l, const Step *s, int part, Size b, Size g) {
    Size head = ((m->latent_dim ? 0 : part) * m->batch + b) * l->kv_heads + g;
    return (Rows){l->cache + head * l->slots * s->key_dim, s->key_dim};
}

// The slots that a token at position p reads, and the chunks that they make.
INLINE Size filled(const Layer *l, Size p) { return MIN(p + 1, l->slots); }
INLINE Size chunks_of(const Layer *l, Size p) { return (filled(l, p) - 1) / CHUNK + 1; }

// Fill in the queries (B, H, key_dim), and cache the new keys and values.
static void project_grouped(const Model *m, const Layer *l, const Step *s) {
    Size G = l->borrows ? 0 : l->kv_heads, H = l->first_head[l->kv_heads], d = m->head_dim;
    Size outputs = (H + 2 * G) * d;
    linear(m, s->qkv, outputs, s->normed, m->width, l->qkv, 0);
#pragma omp for
    for (Size b = 0; b < m->batch; b++) {
        float *q = s->qkv + b * outputs, *k = q + H * d, *v = k + G * d;
        Size slot = s->positions[b] % l->slots;
        for (Size h = 0; l->q_norm.weight && h < H + G; h++)
            normalise(q + h * d, q + h * d, h < H ? l->q_norm : l->k_norm, d, m->norm_eps);
        for (Size h = 0; h < H; h++) rotate(m, s, b, s->queries + (b * H + h) * d, q + h * d, d);
        for (Size g = 0; g < G; g++) {
            rotate(m, s, b, at(cached(m, l, s, 0, b, g), slot, 0), k + g * d, d);
            memcpy(at(cached(m, l, s, 1, b, g), slot, 0), v + g * d, d * sizeof(float));
        }
    }
}

// The same for MLA, whose queries absorb the keys' expansion, as in model/latent.py.
static void project_latent(const Model *m, const Layer *l, const Step *s) {
    Size H = l->first_head[1], d = m->head_dim, c = m->latent_dim, r = m->rope_dim;
    Size outputs = H * (d + r) + r + c;
    linear(m, s->qkv, outputs, s->normed, m->width, l->qkv, 0);
#pragma omp for collapse(2)
    for (Size h = 0; h < H; h++)
        for (Size b = 0; b < m->batch; b++) {
            float *q = s->qkv + b * outputs, *q_rope = q + H * d, *k_rope = q_rope + H * r;
            float *query = s->queries + (b * H + h) * (c + r);
            Rows to_key = {l->expand.weight + h * d * c, c};
            blend((Rows){query, c}, (Rows){q + h * d, d}, 1, to_key, d, c);
            rotate(m, s, b, query + c, q_rope + h * r, r);
            if (h == 0) {
                float *slot = at(cached(m, l, s, 0, b, 0), s->positions[b], 0);
                normalise(slot, k_rope + r, l->latent_norm, c, m->latent_eps);
                rotate(m, s, b, slot + c, k_rope, r);
            }
        }
}

// Turn scores into e^((score - peak) × scale), and return their sum.
static float exponentiate(float *scores, Size count, float scale, float *peak) {
    float most = -INFINITY, sum = 0;
#pragma omp simd reduction(max : most)
    for (Size i = 0; i < count; i++) most = scores[i] > most ? scores[i] : most;
#pragma omp simd reduction(+ : sum)
    for (Size i = 0; i < count; i++) sum += scores[i] = exponential((scores[i] - most) * scale);
    *peak = most;
    return sum;
}

// Each chunk of a KV head is read once for its whole group, and leaves a partial softmax.
static void attend_chunks(const Model *m, const Layer *l, const Step *s) {
    Size G = l->kv_heads, H = l->first_head[G], chunks = chunks_of(l, s->last), n = s->value_dim;
#pragma omp for schedule(guided)
    for (Size task = 0; task < m->batch * G * chunks; task++) {
        Size chunk = task % chunks, g = task / chunks % G, b = task / chunks / G;
        Size count = MIN(CHUNK, filled(l, s->positions[b]) - chunk * CHUNK);
        Rows keys = from(cached(m, l, s, 0, b, g), chunk * CHUNK, 0);
        Rows values = from(cached(m, l, s, 1, b, g), chunk * CHUNK, 0);
        for (Size h = l->first_head[g]; count > 0 && h < l->first_head[g + 1]; h += ROWS) {
            Size rows = MIN(ROWS, l->first_head[g + 1] - h), head = b * H + h;
            float room[ROWS * CHUNK];
            Rows scores = {room, CHUNK};
            dots(scores, s->queries + head * s->key_dim, rows, keys.start, count, s->key_dim);
            for (Size r = 0, i = head * chunks + chunk; r < rows; r++, i += chunks)
                s->sums[i] = exponentiate(at(scores, r, 0), count, m->scale, s->peaks + i);
            Rows partial = {s->partial + (head * chunks + chunk) * n, chunks * n};
            blend(partial, scores, rows, values, count, n);
        }
    }
}

// Weigh each head's chunks against each other, which gives its output in `mixed` (B, H, d).
static void join_chunks(const Model *m, const Layer *l, const Step *s) {
    Size H = l->first_head[l->kv_heads], d = m->head_dim, c = m->latent_dim, n = s->value_dim;
#pragma omp for collapse(2)
    for (Size h = 0; h < H; h++)
        for (Size b = 0; b < m->batch; b++) {
            Size head = b * H + h, first = head * chunks_of(l, s->last);
            Size count = chunks_of(l, s->positions[b]);
            float *weights = s->peaks + first, *y = s->mixed + head * d, peak, sum = 0;
            exponentiate(weights, count, m->scale, &peak);
            for (Size i = 0; i < count; i++) sum += weights[i] * s->sums[first + i];
            for (Size i = 0; i < count; i++) weights[i] /= sum;
            // MLA has yet to expand its result, and keeps it where its spent query was.
            float *joined = c ? s->queries + head * s->key_dim : y;
            Rows partial = {s->partial + first * n, n};
            blend((Rows){joined, n}, (Rows){weights, count}, 1, partial, count, n);
            if (c) dots((Rows){y, d}, joined, 1, l->expand.weight + (H + h) * d * c, d, c);
        }
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

static void gate(const Model *m, const Layer *l, const Step *s) {
    Size n = l->first_head[l->kv_heads] * m->head_dim;
    linear(m, s->qkv, n, s->normed, m->width, l->gate, 0);  // Q, K and V are spent
#pragma omp for
    for (Size b = 0; b < m->batch; b++)
        for (Size i = b * n; i < (b + 1) * n; i++) s->mixed[i] *= sigmoid(s->qkv[i]);
}

// The tanh form, since (1 + tanh z) / 2 = sigmoid(2z).
INLINE float gelu(float x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); }

static void mlp(const Model *m, const Layer *l, const Step *s, float *x) {
    Size n = m->mlp_width, outputs = m->gpt2 ? n : 2 * n;
    linear(m, s->up, outputs, s->normed, m->width, l->up, 0);
#pragma omp for
    for (Size b = 0; b < m->batch; b++) {
        const float *u = s->up + b * outputs;
        float *y = s->hidden + b * n;
        if (m->gpt2)
            for (Size i = 0; i < n; i++) y[i] = gelu(u[i]);
        else
            for (Size i = 0; i < n; i++) y[i] = u[i] * sigmoid(u[i]) * u[n + i];
    }
    linear(m, x, m->width, s->hidden, n, l->down, 1);
}

// From embeddings x (B, D), which are overwritten, to logits (B, V). Not 0 if memory ran out.
int decode(const Model *m, float *x, const Size *positions, const float *cos, const float *sin,
           float *logits, int threads) {
    Size H = m->most_heads, d = m->head_dim, c = m->latent_dim, r = m->rope_dim, last = 0;
    for (Size b = 0; b < m->batch; b++) last = positions[b] > last ? positions[b] : last;
    Size chunks = 1;
    for (const Layer *l = m->layers; l < m->layers + m->layer_count; l++)
        chunks = chunks_of(l, last) > chunks ? chunks_of(l, last) : chunks;
    Step s = {positions, cos, sin, c ? c + r : d, c ? c : d, .last = last};
    struct { float **start; Size size; } buffers[] = {  // sizes are for one row
        {&s.normed, m->width},       {&s.qkv, c ? H * (d + r) + r + c : 3 * H * d},
        {&s.queries, H * s.key_dim}, {&s.partial, H * chunks * s.value_dim},
        {&s.peaks, H * chunks},      {&s.sums, H * chunks},
        {&s.mixed, H * d},           {&s.up, 2 * m->mlp_width},
        {&s.hidden, m->mlp_width},
    };
    int count = sizeof buffers / sizeof *buffers, failed = 0;
    for (int i = 0; i < count; i++) {
        void *memory = NULL;
        failed |= posix_memalign(&memory, 4 * LINE, 4 * m->batch * buffers[i].size);
        *buffers[i].start = memory;
    }
#pragma omp parallel num_threads(threads)
    if (!failed) {
        for (const Layer *l = m->layers; l < m->layers + m->layer_count; l++) {
            if (l->kv_heads) {  // pruning can leave a layer none
                norm(m, s.normed, x, l->attn_norm);
                (c ? project_latent : project_grouped)(m, l, &s);
                attend_chunks(m, l, &s);
                join_chunks(m, l, &s);
                if (l->gate.weight) gate(m, l, &s);
            }
            linear(m, x, m->width, s.mixed, l->first_head[l->kv_heads] * d, l->out, 1);
            norm(m, s.normed, x, l->mlp_norm);
            mlp(m, l, &s, x);
        }
        norm(m, s.normed, x, m->norm);
        linear(m, logits, m->vocab_size, s.normed, m->width, m->head, 0);
    }
    for (int i = 0; i < count; i++) free(*buffers[i].start);
    return failed;
}
