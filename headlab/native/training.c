// Operations of a training step that PyTorch runs slowly on a CPU when the model is small.
// training.py says which function of model/ each stands in for, and lays out its arrays.
//
// A kernel does one task, which is mostly one sequence. It reads a, b and c, and writes y. Given
// `da`, it goes backward: y holds the output's gradient, and it writes da, db and dc.

#include "threads.h"
#include "vectors.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"  // every kernel has the one signature

#define TILE 8  // training.py pads sizes to multiples of this

#define KERNEL(name)                                                                   \
    void name(float *scratch, float *y, float *a, float *b, float *c, float *da, float *db, \
              float *dc, const Size *size)

typedef float Tile __attribute__((vector_size(4 * TILE), may_alias));
typedef int Mask __attribute__((vector_size(4 * LANES)));

INLINE void clear(void *x, Size floats) { memset(x, 0, 4 * floats); }

INLINE void transpose(void *to, Rows source, Size rows, Size columns) {
    FOR(j, columns) FOR(i, rows) ((float *)to)[j * rows + i] = *at(source, i, j);
}

// c = a b or c += a b, for a (rows, depth) and b (depth, columns). With a stride each way, `a` can
// be a transpose.
INLINE void product(Rows c, float *a, Size down, Size across, Rows b, Size rows, Size depth,
                    Size columns, int adds) {
    for (Size row = 0; row < rows; row += TILE)
        for (Size column = 0; column < columns; column += LANES) {
            Vector sums[TILE];
            EACH(i, TILE) sums[i] = adds ? load(at(c, row + i, column)) : (Vector){0};
            FOR(n, depth)
                EACH(i, TILE) sums[i] += a[(row + i) * down + n * across] * load(at(b, n, column));
            EACH(i, TILE) *(Vector *)at(c, row + i, column) = sums[i];
        }
}

// out (keys, TILE) = k qᵀ, for k (keys, d) and q (TILE, d).
static void scores(float *out, float *k, Rows q, Size keys, Size d) {
    float turned[d * TILE];
    transpose(turned, q, TILE, d);
    product((Rows){out, TILE}, k, d, 1, (Rows){turned, TILE}, keys, d, TILE, 0);
}

INLINE Vector pick(Mask mask, Vector yes, Vector no) {
    return (Vector)((mask & (Mask)yes) | (~mask & (Mask)no));
}

// 2^x for x ≤ 0. Below 2^-60 it gives 0, since a tiny weight leads to denormals, which are slow.
INLINE Vector power_of_2(Vector x) {
    Vector shifted = x + 0x1.8p23f, r = x - (shifted - 0x1.8p23f);  // x = a whole number + r
    Vector whole = (Vector)(((Mask)shifted + 127) << 23);
    Vector tail = 0.0555073375f + r * (0.00967151305f + r * 0.00132647273f);
    Vector rest = 1 + r * (0.693146978f + r * (0.240222421f + r * tail));  // a minimax fit of 2^r
    return pick(x < -60, (Vector){0}, whole * rest);
}

// Scores (keys, TILE) to weights. The queries are at the places of the last TILE keys.
static void weigh(Vector p[][TILE / LANES], int keys, int window) {
    FOR(part, TILE / LANES) {
        Vector sum = {0}, never = sum - INFINITY, top = never;
        Mask distance = {0};
        FOR(i, LANES) distance[i] = keys - TILE + part * LANES + i;
        FOR(j, keys) {
            Mask seen = (distance >= 0) & (distance < window);
            Vector score = p[j][part] = pick(seen, p[j][part], never);
            top = pick(score > top, score, top);
            distance -= 1;
        }
        FOR(j, keys) sum += p[j][part] = power_of_2((p[j][part] - top) * 1.44269504f);
        sum = 1 / sum;
        FOR(j, keys) p[j][part] *= sum;
    }
}

// Queries (T, H, dk), scaled keys (G, T, dk) and values (G, T, dv) to (T, H, dv). Each lane of a
// vector holds another query, so a small head fills the vectors too.
KERNEL(attention) {
    Size T = size[0], H = size[1], G = size[2], dk = size[3], dv = size[4], window = size[5];
    float *p = scratch, *ds = p + T * TILE;  // the weights, and the gradient of the scores
    if (da) clear(db, G * T * dk), clear(dc, G * T * dv);
    FOR(h, H)
        for (Size t = 0; t < T; t += TILE) {
            Size first = t < window ? 0 : (t - window + 1) / TILE * TILE, n = t + TILE - first;
            Size query = t * H + h, key = h * G / H * T + first;  // it sees n keys from there on
            Rows q = {a + query * dk, H * dk}, out = {y + query * dv, H * dv};
            float *k = b + key * dk, *v = c + key * dv;
            scores(p, k, q, n, dk);
            weigh((void *)p, n, window);
            if (!da) {
                product(out, p, 1, TILE, (Rows){v, dv}, TILE, n, dv, 0);
                continue;
            }
            scores(ds, v, out, n, dv);
            Tile *weights = (Tile *)p, *grads = (Tile *)ds, mean = {0};
            FOR(j, n) mean += weights[j] * grads[j];
            FOR(j, n) grads[j] = weights[j] * (grads[j] - mean);
            product((Rows){da + query * dk, H * dk}, ds, 1, TILE, (Rows){k, dk}, TILE, n, dk, 0);
            product((Rows){db + key * dk, dk}, ds, TILE, 1, q, n, TILE, dk, 1);
            product((Rows){dc + key * dv, dv}, p, TILE, 1, out, n, TILE, dv, 1);
        }
}

// The rule in model/kinds/delta.py for TILE heads, one to each lane. `a` (TILE, T, ·) holds each
// token's q, k, v, β and α side by side, and y is (TILE, T, dv). A state is stored as Sᵀ.
KERNEL(delta_rule) {
    Size T = size[0], dk = size[1], dv = size[2], n = 2 * dk + dv + 2, area = dk * dv;
    Tile *x = (Tile *)scratch, *dx = x + T * n, *o = dx + T * n, *dS = o + T * dv;
    Tile *states = dS + area;  // for the backward pass, it keeps that of every token
    transpose(x, (Rows){a, T * n}, TILE, T * n);
    clear(dS, 2 * area * TILE);
    FOR(t, T) FOR(j, dv) {
        Tile *q = x + t * n, *k = q + dk, *v = k + dk, beta = v[dv], alpha = v[dv + 1];
        Tile *S = states + (da ? t * area : 0) + j * dk, *next = da ? S + area : S;
        Tile held = {0}, out = {0};
        FOR(i, dk) held += S[i] * k[i];
        Tile u = beta * (v[j] - alpha * held);
        FOR(i, dk) out += q[i] * (next[i] = alpha * S[i] + k[i] * u);
        o[t * dv + j] = da ? held : out;  // the backward pass needs Sᵀk, and not the output
    }
    if (!da) {
        transpose(y, (Rows){(float *)o, TILE}, T * dv, TILE);
        return;
    }
    clear(dx, T * n * TILE);
    for (Size t = T; t--;) FOR(j, dv) {
        Tile *q = x + t * n, *k = q + dk, *v = k + dk, beta = v[dv], alpha = v[dv + 1];
        Tile *q_grad = dx + t * n, *k_grad = q_grad + dk, *v_grad = k_grad + dk;
        Tile *S = states + t * area + j * dk, *g = dS + j * dk, dout = {0}, du = {0}, dalpha = {0};
        EACH(i, TILE) dout[i] = y[(i * T + t) * dv + j];
        FOR(i, dk) {
            q_grad[i] += S[area + i] * dout;
            du += k[i] * (g[i] += q[i] * dout);
        }
        Tile error = v[j] - alpha * o[t * dv + j], derror = v_grad[j] = beta * du;
        FOR(i, dk) {
            Tile decayed = g[i] - derror * k[i];  // the gradient of α S
            k_grad[i] += beta * error * g[i] - alpha * derror * S[i];
            dalpha += decayed * S[i];
            g[i] = alpha * decayed;
        }
        v_grad[dv] += du * error, v_grad[dv + 1] += dalpha;
    }
    transpose(da, (Rows){(float *)dx, TILE}, T * n, TILE);
}

// (rows, D), with a weight (D,) and ε.
KERNEL(rms_norm) {
    Size D = size[1];
    if (da) clear(db, D);
    for (Size row = 0; row < size[0] * D; row += D) {
        float *x = a + row, by = 1 / sqrtf(dot(x, x, D) / D + *c);
        if (!da) {
            SIMD(i, D) y[row + i] = x[i] * by * b[i];
            continue;
        }
        SIMD(i, D) da[row + i] = y[row + i] * by * b[i], db[i] += y[row + i] * by * x[i];
        float along = dot(da + row, x, D) * by * by / D;
        SIMD(i, D) da[row + i] -= along * x[i];
    }
}

// (rows, 2 n), which is the gate and then up, to (rows, n).
KERNEL(swiglu) {
    Size n = size[1];
    for (Size row = 0; row < size[0] * n; row += n) {
        float *gate = a + 2 * row, *up = gate + n;
        if (!da) SIMD(i, n) y[row + i] = silu(gate[i]) * up[i];
        else SIMD(i, n) {
            float open = sigmoid(gate[i]), passed = y[row + i] * open;
            da[2 * row + i] = passed * up[i] * (1 + gate[i] * (1 - open));
            da[2 * row + n + i] = passed * gate[i];
        }
    }
}

typedef struct {
    KERNEL((*kernel));
    float **arrays;        // the eight that a kernel takes, but for all tasks
    Size *strides, *size;  // of each array, and as the kernel takes it
    Size tasks;
    _Atomic Size threads;  // how many have taken their row of the scratch
} Call;

static void work(const void *call) {
    Call *c = (Call *)call;
    float *x[8];
    Size thread = c->threads++;
    SHARE(task, c->tasks) {
        FOR(n, 8) x[n] = c->arrays[n] ? c->arrays[n] + c->strides[n] * (n ? task : thread) : 0;
        c->kernel(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], c->size);
    }
}

void run(KERNEL((*kernel)), float **arrays, Size *strides, Size *size, int tasks, int threads) {
    together(work, &(Call){kernel, arrays, strides, size, tasks, 0}, threads);
}
