// Gated DeltaNet, a token at a time: `recurrent` in model/kinds/delta.py.

#pragma once

#include "layers.h"

#define UNIT_EPS 1e-6f
#define LOG_FLOOR -30.0f

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// From `projected` to each head's output in `mixed` (N, H, dv). A task takes one head's S through
// the new tokens of one sequence.
static void delta_rule(const Layer *l, const Step *s) {
    Size H = l->heads, dk = l->key_dim, dv = l->head_dim, keys = l->key_heads * dk;
    float *betas = s->peaks, *steps = s->sums;  // (N, H)
    linear(betas, s->normed, s->rows, l->beta, 0);
    linear(steps, s->normed, s->rows, l->step, 0);
    SHARE(task, s->rows / s->tokens * H)
        FOR(t, s->tokens) {
            Size b = task / H * s->tokens + t, h = task % H;
            float *x = s->projected + b * l->qkv.outputs;
            float *q = x + h * l->key_heads / H * dk, *k = q + keys, *v = x + 2 * keys + h * dv;
            float *S = l->memory + (sequence(s, b) * H + h) * dk * dv;
            float *u = s->spare + (b * H + h) * dv, *o = s->mixed + (b * H + h) * dv;
            // Other heads may share q and k, so their lengths are set by factors.
            float by_q = l->scale / sqrtf(dot(q, q, dk) + UNIT_EPS);
            float by_k = 1 / sqrtf(dot(k, k, dk) + UNIT_EPS);
            float beta = (1 + l->negative) * sigmoid(betas[b * H + h]);
            float step = softplus(steps[b * H + h] + l->step_bias[h]);
            float log_alpha = -expf(l->log_rate[h]) * step;
            float alpha = expf(log_alpha < LOG_FLOOR ? LOG_FLOOR : log_alpha);

            blend((Rows){u, dv}, (Rows){k, dk}, 1, floats(S, dv), dk, dv);
            SIMD(j, dv) u[j] = beta * (v[j] - alpha * by_k * u[j]);
            FOR(i, dk) {
                float key = by_k * k[i];
                SIMD(j, dv) S[i * dv + j] = alpha * S[i * dv + j] + key * u[j];
            }
            blend((Rows){o, dv}, (Rows){q, dk}, 1, floats(S, dv), dk, dv);
            SIMD(j, dv) o[j] *= by_q;
            normalise(o, l->norm);
        }
}
