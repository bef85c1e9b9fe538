// Gated DeltaNet, one token at a time, so that a state's bits do not depend on how a prompt was chunked.
#include "cache.h"
#include "elementwise.h"

#define NULL_PAGE 0
#define LENGTH_EPS 1e-6f
#define STRIP_VECTORS 4  // a state's columns are independent, and a strip of them stays in L1
#define STRIP (STRIP_VECTORS * LANES)

typedef Floats Strip[STRIP_VECTORS];

typedef struct {
    Rows output;
    Heads inputs;
    Heads gates;
    int64_t conv_width;
    const float *conv_weight;
    const float *log_rates;
    const float *bias;
    int64_t key_size;
    int64_t value_size;
    float *states;  // [page][value head][key element][value element]
    Cache cache;    // in float32: gates in place of keys, and inputs in place of values
    Batch batch;
} GatedDelta;

// One row, as one key head sees it.
typedef struct {
    int64_t slot;
    int64_t key_head;
    int64_t start;  // tokens before this position are in the cache
    int64_t shift;  // from a later position to its token in the batch
} Row;

INLINE int64_t group_size(const GatedDelta *gdn) { return gdn->cache.head_size / 2; }

INLINE int64_t page_at(const GatedDelta *gdn, Row row, int64_t position) {
    return gdn->cache.table[row.slot * gdn->cache.table_stride + position / gdn->cache.page_size];
}

INLINE const float *inputs_at(const GatedDelta *gdn, Row row, int64_t position) {
    if (position >= row.start) return head_of(gdn->inputs, position + row.shift, row.key_head);
    return (const float *)value_at(&gdn->cache, entry_index(&gdn->cache, row.slot, row.key_head, position));
}

INLINE float gate_at(const GatedDelta *gdn, Row row, int64_t position, int64_t index) {
    if (position >= row.start) return head_of(gdn->gates, position + row.shift, row.key_head)[index];
    int64_t entry = entry_index(&gdn->cache, row.slot, row.key_head, position);
    return ((const float *)key_at(&gdn->cache, entry))[index * KEY_RUN];
}

static void cache_token(const GatedDelta *gdn, Row row, int64_t position) {
    const Cache *cache = &gdn->cache;
    int64_t entry = entry_index(cache, row.slot, row.key_head, position), token = position + row.shift;
    const float *gates = head_of(gdn->gates, token, row.key_head);
    store_entry(cache, entry, row.key_head, gates, head_of(gdn->inputs, token, row.key_head));
}

// Takes `size` inputs from `first` on. `target` has space for whole vectors.
static void convolve(const GatedDelta *gdn, Row row, int64_t position, int64_t first, int64_t size, float *target) {
    memset(target, 0, ceil_div(size, LANES) * sizeof(Floats));
    for (int64_t k = larger(0, gdn->conv_width - 1 - position); k < gdn->conv_width; k++) {
        const float *x = inputs_at(gdn, row, position + k + 1 - gdn->conv_width) + first;
        const float *conv_weight =
            gdn->conv_weight + (k * gdn->cache.heads + row.key_head) * gdn->cache.value_size + first;
        for (int64_t at = 0; at < size; at++) target[at] += x[at] * conv_weight[at];
    }
    for (int64_t at = 0; at < size; at += LANES) store(target + at, activate(load(target + at), SILU));
}

static void scale_to_length(float *x, int64_t size, float length) {
    float scale = length / sqrtf(size) * inverse_root_mean_square(x, size, LENGTH_EPS / size);
    for (int64_t at = 0; at < size; at++) x[at] *= scale;
}

// Updates one strip of a state, and replaces its `values` by its outputs.
INLINE void advance(Strip *restrict state, int64_t key_size, const float *query, const float *key, float *values,
                    float decay, float beta) {
    Strip change = {0}, output = {0};
    for (int64_t at = 0; at < key_size; at++) {
        UNROLL for (int part = 0; part < STRIP_VECTORS; part++) {
            change[part] = multiply_add(state[at][part], splat(key[at]), change[part]);
        }
    }
    UNROLL for (int part = 0; part < STRIP_VECTORS; part++) {
        change[part] = (load(values + part * LANES) - change[part] * decay) * beta;
    }
    for (int64_t at = 0; at < key_size; at++) {
        UNROLL for (int part = 0; part < STRIP_VECTORS; part++) {
            state[at][part] = multiply_add(change[part], splat(key[at]), state[at][part] * decay);
            output[part] = multiply_add(state[at][part], splat(query[at]), output[part]);
        }
    }
    memcpy(values, output, sizeof output);
}

static void run_token(const GatedDelta *gdn, Row row, int64_t head, int64_t position, Strip *state) {
    int64_t key_size = gdn->key_size, value_size = gdn->value_size, member = head % group_size(gdn);
    int64_t strips = ceil_div(value_size, STRIP);
    float query[key_size + LANES], key[key_size + LANES], values[strips * STRIP];
    memset(values, 0, sizeof values);
    convolve(gdn, row, position, 0, key_size, query);
    convolve(gdn, row, position, key_size, key_size, key);
    convolve(gdn, row, position, 2 * key_size + member * value_size, value_size, values);
    scale_to_length(query, key_size, 1.0f / sqrtf(key_size));
    scale_to_length(key, key_size, 1.0f);

    float beta = 1.0f / (1.0f + expf(-gate_at(gdn, row, position, member)));
    float step = gate_at(gdn, row, position, group_size(gdn) + member) + gdn->bias[head];
    float decay = expf(-expf(gdn->log_rates[head]) * (fmaxf(step, 0.0f) + log1pf(expf(-fabsf(step)))));
    for (int64_t strip = 0; strip < strips; strip++) {
        advance(state + strip * key_size, key_size, query, key, values + strip * STRIP, decay, beta);
    }
    if (position >= row.start) {
        memcpy(row_of(gdn->output, position + row.shift) + head * value_size, values, value_size * sizeof(float));
    }
}

INLINE void move_state(const GatedDelta *gdn, Strip *state, int64_t page, int64_t head, int saves) {
    int64_t key_size = gdn->key_size, value_size = gdn->value_size;
    float *kept = gdn->states + (page * gdn->cache.heads * group_size(gdn) + head) * key_size * value_size;
    for (int64_t at = 0; at < key_size; at++, kept += value_size) {
        for (int64_t column = 0; column < value_size; column += LANES) {
            Floats *own = &state[column / STRIP * key_size + at][column % STRIP / LANES];
            if (saves) store_some(kept + column, value_size - column, *own);
            else *own = load_some(kept + column, value_size - column, 0.0f);
        }
    }
}

// A task is one value head of one row.
static int64_t gated_delta_count(const void *arguments, int64_t threads) {
    const GatedDelta *gdn = arguments;
    return gdn->batch.rows * gdn->cache.heads * group_size(gdn);
}

static void gated_delta_run(const void *arguments, int64_t task, int64_t tasks) {
    const GatedDelta *gdn = arguments;
    int64_t heads = tasks / gdn->batch.rows, head = task % heads, page_size = gdn->cache.page_size;
    int64_t first = gdn->batch.starts[task / heads], count = gdn->batch.starts[task / heads + 1] - first;
    if (!count) return;
    int64_t start = gdn->batch.positions[first], boundary = start - start % page_size;
    Row row = {gdn->batch.slots[first], head / group_size(gdn), start, first - start};

    Strip state[ceil_div(gdn->value_size, STRIP) * gdn->key_size];
    memset(state, 0, sizeof state);
    if (boundary) move_state(gdn, state, page_at(gdn, row, boundary - 1), head, 0);
    for (int64_t position = boundary; position < start + count; position++) {
        run_token(gdn, row, head, position, state);
        int64_t page = page_at(gdn, row, position);
        if (page == NULL_PAGE) continue;
        if (position >= start && head % group_size(gdn) == 0) cache_token(gdn, row, position);
        if ((position + 1) % page_size == 0) move_state(gdn, state, page, head, 1);
    }
}

KERNEL(gated_delta_rule, GatedDelta, gated_delta_count, gated_delta_run);
