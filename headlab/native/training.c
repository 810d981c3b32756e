// Operations of a training step that PyTorch runs slowly on a CPU when the model is small.
// training.py says which function of model/ each stands in for, and lays out its arrays.
//
// A kernel does one task, which is mostly one sequence. It reads a, b and c, and writes y. Given
// `da`, it goes backward: y holds the output's gradient, and it writes da, db and dc.

#include "threads.h"
#include "vectors.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"  // every kernel has the one signature

// WIDE floats make a vector, and a product keeps ACROSS of them for each row in registers.
#ifdef __AVX512F__
enum { WIDE = 16, ACROSS = 4 };
#else
enum { WIDE = LANES, ACROSS = 2 };
#endif

// training.py pads to whole tiles of queries or heads, and to whole blocks of tokens.
enum { TILE = WIDE > 8 ? WIDE : 8, BLOCK = 64 };
const int tile = TILE;

#define KERNEL(name)                                                                   \
    void name(float *scratch, float *y, float *a, float *b, float *c, float *da, float *db, \
              float *dc, const Size *size)

typedef float Tile __attribute__((vector_size(4 * TILE), may_alias));
typedef float Wide __attribute__((vector_size(4 * WIDE), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
typedef int Mask __attribute__((vector_size(4 * WIDE)));

INLINE void clear(void *x, Size floats) { memset(x, 0, 4 * floats); }

INLINE void transpose(Rows to, Rows source, Size rows, Size columns) {
    FOR(j, columns) FOR(i, rows) *at(to, j, i) = *at(source, i, j);
}

// c = a b or c += a b, for a (rows, depth) and b (depth, columns), in pieces of R rows and C
// vectors. With a stride each way, `a` can be a transpose.
#define PRODUCT(name, Type, R, C)                                                             \
    INLINE void name(Rows c, float *a, Size down, Size across, Rows b, Size rows, Size depth, \
                     Size columns, int adds) {                                                \
        for (Size row = 0; row < rows; row += R)                                              \
            for (Size left = 0; left < columns; left += C * sizeof(Type) / 4) {               \
                Type sums[R][C];                                                              \
                EACH(i, R) EACH(j, C)                                                         \
                    sums[i][j] = adds ? ((Type *)at(c, row + i, left))[j] : (Type){0};        \
                FOR(n, depth) EACH(i, R) EACH(j, C)                                           \
                    sums[i][j] += a[(row + i) * down + n * across] * ((Type *)at(b, n, left))[j]; \
                EACH(i, R) EACH(j, C) ((Type *)at(c, row + i, left))[j] = sums[i][j];         \
            }                                                                                 \
    }
PRODUCT(block_product, Wide, 4, ACROSS)
PRODUCT(tile_product, Wide, 8, 1)
PRODUCT(narrow_product, Vector, 8, 1)  // for a head's few features

// The next three work on p (rows, n), whose columns are n tokens: a TILE or a BLOCK of them.

// p = w xᵀ, for w (rows, d) and x (n, d).
INLINE void project(float *p, float *w, Rows x, Size rows, Size d, Size n) {
    _Alignas(LINE) float turned[d * n];
    transpose((Rows){turned, n}, x, n, d);
    if (n == BLOCK) block_product((Rows){p, n}, w, d, 1, (Rows){turned, n}, rows, d, n, 0);
    else tile_product((Rows){p, n}, w, d, 1, (Rows){turned, n}, rows, d, n, 0);
}

// y (n, d) = pᵀ w.
INLINE void mix(Rows y, float *p, float *w, Size rows, Size d, Size n) {
    if (n == BLOCK) {  // a few rows of w at a time, which then stay in the nearest cache
        for (Size i = 0; i < rows; i += 32)
            block_product(y, p + i * n, 1, n, (Rows){w + i * d, d}, n, MIN(32, rows - i), d, i > 0);
        return;
    }
    Tile turned[d];
    tile_product((Rows){(float *)turned, n}, w, 1, d, (Rows){p, n}, d, rows, n, 0);
    transpose(y, (Rows){(float *)turned, n}, d, n);
}

// dw (rows, d) += p x.
INLINE void gather(float *dw, float *p, Rows x, Size rows, Size d, Size n) {
    if (n == BLOCK) block_product((Rows){dw, d}, p, n, 1, x, rows, n, d, 1);
    else narrow_product((Rows){dw, d}, p, n, 1, x, rows, n, d, 1);
}

INLINE Wide pick(Mask mask, Wide yes, Wide no) {
    return (Wide)((mask & (Mask)yes) | (~mask & (Mask)no));
}

// 2^x for x ≤ 60. Below 2^-60 it gives 0, since a tiny weight leads to denormals, which are slow.
INLINE Wide power_of_2(Wide x) {
    Wide shifted = x + 0x1.8p23f, r = x - (shifted - 0x1.8p23f);  // x = a whole number + r
    Wide whole = (Wide)(((Mask)shifted + 127) << 23);
    Wide tail = 0.0555073375f + r * (0.00967151305f + r * 0.00132647273f);
    Wide rest = 1 + r * (0.693146978f + r * (0.240222421f + r * tail));  // a minimax fit of 2^r
    return pick(x < -60, (Wide){0}, whole * rest);
}

INLINE Wide sigmoids(Wide x) {
    return 1 / (1 + power_of_2(pick(x < -40, (Wide){0} - 40, x) * -1.44269504f));
}

// Down the columns of p (rows, n), in place. It adds each one's log-sum-exp to `logs`, if given.
INLINE void softmax(Wide *p, Size rows, Size n, float *logs) {
    Size parts = n / WIDE;
    Wide top[BLOCK / WIDE], sum[BLOCK / WIDE] = {0};
    EACH(k, parts) top[k] = p[k];
    FOR(j, rows) EACH(k, parts) top[k] = pick(p[j * parts + k] > top[k], p[j * parts + k], top[k]);
    FOR(j, rows) EACH(k, parts)
        sum[k] += p[j * parts + k] = power_of_2((p[j * parts + k] - top[k]) * 1.44269504f);
    if (logs) FOR(i, n) logs[i] += top[i / WIDE][i % WIDE] + logf(sum[i / WIDE][i % WIDE]);
    FOR(j, rows) EACH(k, parts) p[j * parts + k] *= 1 / sum[k];
}

// Rows of m floats, scaled, as rows of n: cut short, or filled with zeros.
INLINE void resize(float *to, Size n, float *source, Size m, Size rows, float scale) {
    if (n > m) clear(to, rows * n);
    FOR(i, rows) for (Size j = 0; j < MIN(n, m); j += 4)
        *(Four *)(to + i * n + j) = *(Four *)(source + i * m + j) * scale;
}

// Queries (H, T, d), keys (G, T, d) and values (G, T, dv) to (T, H, dv). Each lane of a vector
// holds another query, so a small head fills the vectors too.
KERNEL(attention) {
    Size T = size[0], H = size[1], G = size[2], d = size[3], dv = size[4], window = size[5];
    Size dk = pieces(d, 8) * 8;  // padding costs less here, where a sequence stays in the cache
    float scale = size[6] * 0x1p-40f;  // sizes are integers, so it comes in fixed point
    float *p = scratch, *ds = p + T * TILE;  // the weights, and the gradient of the scores
    float *queries = ds + T * TILE, *keys = queries + T * dk, *dkeys = keys + G * T * dk;
    resize(keys, dk, b, d, G * T, scale);
    if (da) clear(dkeys, G * T * dk), clear(dc, G * T * dv);
    FOR(h, H) {
        resize(queries, dk, a + h * T * d, d, T, 1);
        for (Size t = 0; t < T; t += TILE) {
            Size first = t < window ? 0 : (t - window + 1) / 8 * 8, n = t + TILE - first;
            Size key = h * G / H * T + first;  // it sees n keys from there on
            Rows q = {queries + t * dk, dk}, out = {y + (t * H + h) * dv, H * dv};
            float *k = keys + key * dk, *v = c + key * dv;
            project(p, k, q, n, dk, TILE);
            FOR(j, n) {
                int back = t - first - j;  // from the first query to this key
                if (back >= 0 && back + TILE <= window) continue;
                SIMD(i, TILE) {
                    unsigned distance = back + (int)i;  // one that is negative wraps around
                    p[j * TILE + i] = distance < (unsigned)window ? p[j * TILE + i] : -INFINITY;
                }
            }
            softmax((Wide *)p, n, TILE, NULL);
            if (!da) {
                mix(out, p, v, n, dv, TILE);
                continue;
            }
            project(ds, v, out, n, dv, TILE);
            Tile *weights = (Tile *)p, *grads = (Tile *)ds, mean = {0};
            FOR(j, n) mean += weights[j] * grads[j];
            FOR(j, n) grads[j] = weights[j] * (grads[j] - mean);
            gather(dkeys + key * dk, ds, q, n, dk, TILE);
            gather(dc + key * dv, p, out, n, dv, TILE);
            mix(q, ds, k, n, dk, TILE);  // the queries give way to their gradient
        }
        if (da) resize(da + h * T * d, d, queries, dk, T, 1);
    }
    if (da) resize(db, d, dkeys, dk, G * T, scale);
}

// Tokens (T, D) through the gate and up (2 n, D), SwiGLU, and the transpose of down (n, D). The
// hidden units never leave the CPU's cache: the backward pass works them out again.
KERNEL(mlp) {
    Size T = size[0], D = size[1], n = size[2];
    Size vectors = n * BLOCK / WIDE;
    float *both = scratch, *units = both + 2 * n * BLOCK;
    Wide *gate = (Wide *)both, *up = gate + vectors, *hidden = (Wide *)units;
    if (da) clear(db, 2 * n * D), clear(dc, n * D);
    for (Size t = 0; t < T; t += BLOCK) {
        Rows x = {a + t * D, D}, out = {y + t * D, D};
        project(both, b, x, 2 * n, D, BLOCK);
        if (!da) {
            FOR(i, vectors) gate[i] *= sigmoids(gate[i]) * up[i];
            mix(out, both, c, n, D, BLOCK);
            continue;
        }
        project(units, c, out, n, D, BLOCK);
        FOR(i, vectors) {  // `hidden` goes from gradient to value, and the others the other way
            Wide g = gate[i], open = sigmoids(g), passed = hidden[i] * open;
            hidden[i] = g * open * up[i];
            gate[i] = passed * up[i] * (1 + g * (1 - open));
            up[i] = passed * g;
        }
        mix((Rows){da + t * D, D}, both, b, 2 * n, D, BLOCK);
        gather(db, both, x, 2 * n, D, BLOCK);
        gather(dc, units, out, n, D, BLOCK);
    }
}

// Tokens (T, D), the head's weight (V, D) and targets (T,) to each token's loss. Given `da`, it
// writes the gradients of their sum as well.
KERNEL(cross_entropy) {
    Size T = size[0], D = size[1], V = size[2], rows = pieces(V, 4) * 4;
    float *p = scratch;
    if (da) clear(db, rows * D);
    for (Size t = 0; t < T; t += BLOCK) {
        Rows x = {a + t * D, D};
        float *target = c + t;
        project(p, b, x, rows, D, BLOCK);
        FOR(i, BLOCK) y[t + i] = target[i] < 0 ? 0 : -p[(Size)target[i] * BLOCK + i];
        softmax((Wide *)p, V, BLOCK, y + t);
        if (!da) continue;
        // The gradient of the logits is the predicted distribution less the wanted one.
        FOR(i, BLOCK)
            if (target[i] >= 0) p[(Size)target[i] * BLOCK + i] -= 1;
            else FOR(j, V) p[j * BLOCK + i] = 0;
        mix((Rows){da + t * D, D}, p, b, V, D, BLOCK);
        gather(db, p, x, rows, D, BLOCK);
    }
}

// (T, heads, d), with cosines and signed sines (T, d). Backward, it turns the other way.
KERNEL(rotate) {
    Size heads = size[1], d = size[2], half = d / 2;
    float *from = da ? y : a, *to = da ? da : y, sign = da ? -1 : 1;
    FOR(t, size[0]) FOR(h, heads) {
        SIMD(i, half) {
            float cos = b[t * d + i], sin = sign * c[t * d + i], u = from[i], v = from[half + i];
            to[i] = u * cos + v * sin, to[half + i] = v * cos - u * sin;
        }
        from += d, to += d;
    }
}

// Tokens (T, C) with a filter (taps, C), whose last row is for the newest token.
KERNEL(short_conv) {
    Size T = size[0], C = size[1], taps = size[2];
    if (da) clear(da, T * C), clear(db, taps * C);
    else clear(y, T * C);
    FOR(t, T) FOR(back, MIN(taps, t + 1)) {
        Size x = (t - back) * C, w = (taps - 1 - back) * C;
        float *out = y + t * C;
        if (!da) SIMD(i, C) out[i] += b[w + i] * a[x + i];
        else SIMD(i, C) da[x + i] += b[w + i] * out[i], db[w + i] += a[x + i] * out[i];
    }
}

// The rule in model/kinds/delta.py for TILE heads, one to each lane. `a` (TILE, T, ·) holds each
// token's q, k, v, β and α side by side, and y is (TILE, T, dv). A state is stored as Sᵀ.
KERNEL(delta_rule) {
    Size T = size[0], dk = size[1], dv = size[2], n = 2 * dk + dv + 2, area = dk * dv;
    Tile *x = (Tile *)scratch, *dx = x + T * n, *o = dx + T * n, *dS = o + T * dv;
    Tile *states = dS + area;  // for the backward pass, it keeps that of every token
    transpose((Rows){(float *)x, TILE}, (Rows){a, T * n}, TILE, T * n);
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
        transpose((Rows){y, T * dv}, (Rows){(float *)o, TILE}, T * dv, TILE);
        return;
    }
    clear(dx, T * n * TILE);
    for (Size t = T; t--;) FOR(j, dv) {
        Tile *q = x + t * n, *k = q + dk, *v = k + dk, beta = v[dv], alpha = v[dv + 1];
        Tile *q_grad = dx + t * n, *k_grad = q_grad + dk, *v_grad = k_grad + dk;
        Tile *S = states + t * area + j * dk, *g = dS + j * dk, dout = {0}, du = {0}, dalpha = {0};
        FOR(i, TILE) dout[i] = y[(i * T + t) * dv + j];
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
    transpose((Rows){da, T * n}, (Rows){(float *)dx, TILE}, T * n, TILE);
}

INLINE void norm_rows(float *restrict y, float *restrict a, float *restrict b, float eps,
                      float *restrict da, float *restrict db, Size rows, Size D) {
    if (da) clear(db, D);
    for (Size row = 0; row < rows * D; row += D) {
        float *x = a + row, by = 1 / sqrtf(dot(x, x, D) / D + eps);
        if (!da) {
            SIMD(i, D) y[row + i] = x[i] * by * b[i];
            continue;
        }
        SIMD(i, D) da[row + i] = y[row + i] * by * b[i], db[i] += y[row + i] * by * x[i];
        float along = dot(da + row, x, D) * by * by / D;
        SIMD(i, D) da[row + i] -= along * x[i];
    }
}

// (rows, D), with a weight (D,) and ε. The few features of a study's heads need no loop.
KERNEL(rms_norm) {
    if (size[1] == 8) norm_rows(y, a, b, *c, da, db, size[0], 8);
    else if (size[1] == 4) norm_rows(y, a, b, *c, da, db, size[0], 4);
    else norm_rows(y, a, b, *c, da, db, size[0], size[1]);
}

// For an MLP too wide for `mlp`: (rows, 2 n), which is the gate and then up, to (rows, n).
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
