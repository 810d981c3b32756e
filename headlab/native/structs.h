// What Python hands to the step. structs.py reads this file, so keep to these plain forms.
// Shapes are named as in model/__init__.py. N = B × T: each new token is a row of the work.

#pragma once

#include <stdint.h>

typedef int64_t Size;

// BLOCKS_OF_4 is a faster way to read rows of 4 bits, if their blocks are whole.
enum { FP32, BF16, FP16, BITS_2_OR_3, BITS_4_TO_6, BITS_8, BLOCKS_OF_4, BITS_1 };
enum { GROUPED, MLA, LOW_RANK, DELTA };

typedef struct {
    uint8_t *start;
    Size stride;  // bytes from one row to the next
    Size format;
    // If it is packed, as in model/quantise.py:
    Size bits, scales;     // a code's width, and the byte at which a row's scales start
    const int8_t *levels;  // by code, repeated to fill 256. Past 4 bits they rise evenly from -128
} Matrix;

typedef struct {
    const float *weight, *bias;  // either is null where the model has none
    Size size;
    float eps;
} Norm;

typedef struct {
    Matrix weight;
    const float *bias;
    Size outputs, inputs;  // 0 where the layer has no such matrix
} Linear;

// A layer's cached keys, values or latents. The fields from `basis` on are the `Codec` of packed ones.
typedef struct {
    Matrix rows;            // (B, G, slots) of them; position p lies in slot p % slots
    Matrix exact;           // (B, G, 1 + recent) of them in bf16, as in model/recent.py
    Matrix basis, inverse;  // (G, n) rows each
    const float *centre;    // null where these three would change nothing
    const uint8_t *nearest;
    const int32_t *tries;
    Size try_count;
} Part;

typedef struct {
    // step.py fills these from the attributes of the same names in a block, its attention or its
    // MLP. They are 0 where there is no such attribute.
    Norm attn_norm, q_norm, k_norm, latent_norm, norm, mlp_norm;
    Linear qkv, expand, gate, beta, step, out, up, down;
    const float *sinks, *key_mean, *log_rate, *step_bias;
    Size heads, key_heads, head_dim, key_dim, rotary_dim, rope_dim, rotary, borrows_kv, recent;
    float scale;

    Size kind;
    const float *turns;       // (capacity, rotary_dim): each position's cosines, then its sines
    const Size *frequencies;  // of a low-rank latent's pairs
    const float *filter;      // (taps, channels), of the convolution
    Matrix tail;              // (B, taps - 1) rows: its last inputs
    Size taps;

    Part keys, values;       // a latent serves as both, with one KV head for all query heads
    const Size *first_head;  // (G + 1): where each group's query heads start, and then H
    Size groups, slots;
    Size features, value_features;  // of a cached vector, and how many of them are its value
    Size chunk;                     // cached tokens in one task
    Size expansions;                // the heads of each part of `expand`

    float *memory;  // DeltaNet's S, (B, H, key_dim, head_dim)
    Size negative;
} Layer;

typedef struct {
    const Layer *layers;
    Size layer_count;
    Norm norm;
    Linear head;

    float *x;               // (N, D): the embeddings, and then the residual stream
    float *logits;          // (B, V), of each sequence's last token
    const Size *positions;  // (N)
    Size rows, tokens;      // N and T
    Size first;             // the cache's row for the first sequence
    Size last;              // the highest position

    // Room to work in, which step.py allocates
    float *normed, *projected, *queries, *phases, *mixed, *spare;
    float *partial, *peaks, *sums;  // for each head and chunk
    float *scalars;  // for each head: its score for the keys' centre, then the tokens' total weight
} Step;
