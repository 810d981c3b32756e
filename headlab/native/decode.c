// model/gpt.py on a CPU with fp32 sums: a few new tokens for each sequence, over its cache.

#include "attention.h"
#include "delta.h"

static void gate(const Layer *l, const Step *s) {
    Size n = l->gate.outputs;
    linear(s->spare, s->normed, s->rows, l->gate, 0);
    SHARE(b, s->rows) {
        float *y = s->mixed + b * n, *z = s->spare + b * n;
        SIMD(i, n) y[i] *= sigmoid(z[i]) * (l->kind == DELTA ? z[i] : 1);  // DeltaNet's is SiLU
    }
}

// Each head's output, in `mixed` (N, H, d).
static void mix(const Layer *l, const Step *s) {
    norm(s, l->attn_norm, 1);
    linear(s->projected, s->normed, s->rows, l->qkv, 0);
    if (l->taps) convolve(l, s);
    if (l->kind == DELTA) delta_rule(l, s);
    else attend(l, s);
    if (l->gate.outputs) gate(l, s);
}

static void forward(const void *step) {
    const Step *s = step;
    for (const Layer *l = s->layers; l < s->layers + s->layer_count; l++) {
        if (l->heads) mix(l, s);  // pruning can leave a layer no heads
        linear(s->x, s->mixed, s->rows, l->out, 1);
        mlp(l, s);
    }
    norm(s, s->norm, s->tokens);
    linear(s->logits, s->normed, s->rows / s->tokens, s->head, 0);
}

// A sequence's new tokens must not overwrite slots that they read.
void decode(const Step *s, int threads) { together(forward, s, threads); }
