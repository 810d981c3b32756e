// model/gpt.py on a CPU with fp32 sums: a few new tokens for each sequence, over its KV cache.
// All threads run `decode` together. Each `omp for` shares out a stage, and waits for its end.
// The pieces of work are the same for any number of threads, and so are the results.

#include <stdlib.h>

#include "attention.h"

// Not 0 if memory ran out. A sequence's new tokens must not overwrite slots that they read.
int decode(const Model *m, const Inputs *in, int threads) {
    const Layer *end = m->layers + m->layer_count;
    Step s = {.in = *in};
    for (Size b = 0; b < in->rows; b++) s.last = MAX(s.last, in->positions[b]);
    Size qkv = 0, wide = 0, chunks = 0, partial = 0, up = 0;  // the most that a row needs
    for (const Layer *l = m->layers; l < end; l++) {
        qkv = MAX(qkv, l->qkv.outputs), up = MAX(up, l->up.outputs);
        wide = MAX(wide, heads(l) * MAX(l->key_dim, m->head_dim));
        chunks = MAX(chunks, heads(l) * chunks_of(l, s.last));
        partial = MAX(partial, heads(l) * chunks_of(l, s.last) * l->value_dim);
    }
    struct { float **start; Size size; } buffers[] = {
        {&s.normed, m->width}, {&s.qkv, qkv},        {&s.queries, wide},    {&s.entries, 2 * wide},
        {&s.mixed, wide},      {&s.spare, 2 * wide}, {&s.partial, partial}, {&s.peaks, chunks},
        {&s.sums, chunks},     {&s.up, up},          {&s.hidden, up},       {&s.phases, wide},
    };
    int count = sizeof buffers / sizeof *buffers, failed = 0;
    for (int i = 0; i < count; i++) {
        void *memory = NULL;
        failed |= posix_memalign(&memory, LINE, 4 * in->rows * buffers[i].size);
        *buffers[i].start = memory;
    }
#pragma omp parallel num_threads(threads)
    if (!failed) {
        for (const Layer *l = m->layers; l < end; l++) {
            if (l->kv_heads) mix(m, l, &s);  // pruning can leave a layer no heads
            linear(in->x, s.mixed, in->rows, l->out, 1);
            mlp(m, l, &s);
        }
        norm(m, &s, m->norm, in->tokens);
        linear(in->logits, s.normed, in->rows / in->tokens, m->head, 0);
    }
    for (int i = 0; i < count; i++) free(*buffers[i].start);
    return failed;
}

INLINE uint64_t scramble(uint64_t word, Size place) {
    word = (word ^ word >> 32 ^ place * 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
    return word ^ word >> 32;
}

// A hash that keeps up with memory. Any change to one word changes it: `scramble` is one-to-one.
uint64_t fingerprint(const uint8_t *start, Size size, int threads) {
    uint64_t sum = 0;
    Size whole = size - size % LINE;
#pragma omp parallel for num_threads(threads) reduction(+ : sum) if (size > 1 << 18)
    for (Size i = 0; i < whole; i += LINE) {
        uint64_t words[LINE / 8];
        __builtin_prefetch(start + i + AHEAD);
        EACH(j, LINE / 8) memcpy(words + j, start + i + 8 * j, 8);
        EACH(j, LINE / 8) sum += scramble(words[j], i + 8 * j);
    }
    for (Size i = whole; i < size; i++) sum += scramble(start[i], i);
    return sum;
}
