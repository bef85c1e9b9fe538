// The gated delta rule, one token after the other, so that a state's bits do not depend on where rows were cut.
#include "cache.h"
#include "elementwise.h"

#define NULL_PAGE 0
#define LENGTH_EPS 1e-6f
#define STRIP_VECTORS 4  // a state's columns are independent, and a strip of them stays in the first cache
#define STRIP (STRIP_VECTORS * LANES)

typedef Floats Strip[STRIP_VECTORS];

typedef struct {
    Rows output;
    Heads inputs;
    Heads gates;
    int64_t tap_count;
    const float *taps;
    const float *log_rates;
    const float *bias;
    int64_t key_size;
    int64_t value_size;
    float *states;  // [page][value head][key element][value element]
    Cache cache;    // in float32: gates in place of keys, and inputs in place of values
    Batch batch;
} Recur;

// One row, as one key head sees it.
typedef struct {
    int64_t slot;
    int64_t key_head;
    int64_t start;  // tokens before this position are in the cache
    int64_t shift;  // from a later position to its token in the batch
} Row;

INLINE int64_t group_size(const Recur *recur) { return recur->cache.head_size / 2; }

INLINE int64_t page_at(const Recur *recur, Row row, int64_t position) {
    return recur->cache.table[row.slot * recur->cache.table_stride + position / recur->cache.page_size];
}

INLINE const float *inputs_at(const Recur *recur, Row row, int64_t position) {
    if (position >= row.start) return head_of(recur->inputs, position + row.shift, row.key_head);
    return (const float *)value_at(&recur->cache, entry_index(&recur->cache, row.slot, row.key_head, position));
}

INLINE float gate_at(const Recur *recur, Row row, int64_t position, int64_t index) {
    if (position >= row.start) return head_of(recur->gates, position + row.shift, row.key_head)[index];
    int64_t entry = entry_index(&recur->cache, row.slot, row.key_head, position);
    return ((const float *)key_at(&recur->cache, entry))[index * KEY_RUN];
}

static void keep_token(const Recur *recur, Row row, int64_t position) {
    const Cache *cache = &recur->cache;
    int64_t entry = entry_index(cache, row.slot, row.key_head, position), token = position + row.shift;
    const float *gates = head_of(recur->gates, token, row.key_head);
    store_entry(cache, entry, row.key_head, gates, head_of(recur->inputs, token, row.key_head));
}

// Takes `size` inputs from `first` on. `target` has room for whole vectors.
static void convolve(const Recur *recur, Row row, int64_t position, int64_t first, int64_t size, float *target) {
    memset(target, 0, ceil_div(size, LANES) * sizeof(Floats));
    for (int64_t tap = larger(0, recur->tap_count - 1 - position); tap < recur->tap_count; tap++) {
        const float *x = inputs_at(recur, row, position + tap + 1 - recur->tap_count) + first;
        const float *taps = recur->taps + (tap * recur->cache.heads + row.key_head) * recur->cache.value_size + first;
        for (int64_t at = 0; at < size; at++) target[at] += x[at] * taps[at];
    }
    for (int64_t at = 0; at < size; at += LANES) store(target + at, activate(load(target + at), SILU));
}

static void scale_to_length(float *x, int64_t size, float length) {
    float scale = length / sqrtf(size) * inverse_root_mean_square(x, size, LENGTH_EPS / size);
    for (int64_t at = 0; at < size; at++) x[at] *= scale;
}

// Updates one strip of a state, and replaces its `values` by its outputs.
INLINE void advance(Strip *restrict state, int64_t key_size, const float *query, const float *key, float *values,
                    float decay, float strength) {
    Strip change = {0}, output = {0};
    for (int64_t at = 0; at < key_size; at++) {
        UNROLL for (int part = 0; part < STRIP_VECTORS; part++) {
            change[part] = multiply_add(state[at][part], splat(key[at]), change[part]);
        }
    }
    UNROLL for (int part = 0; part < STRIP_VECTORS; part++) {
        change[part] = (load(values + part * LANES) - change[part] * decay) * strength;
    }
    for (int64_t at = 0; at < key_size; at++) {
        UNROLL for (int part = 0; part < STRIP_VECTORS; part++) {
            state[at][part] = multiply_add(change[part], splat(key[at]), state[at][part] * decay);
            output[part] = multiply_add(state[at][part], splat(query[at]), output[part]);
        }
    }
    memcpy(values, output, sizeof output);
}

static void run_token(const Recur *recur, Row row, int64_t head, int64_t position, Strip *state) {
    int64_t key_size = recur->key_size, value_size = recur->value_size, member = head % group_size(recur);
    int64_t strips = ceil_div(value_size, STRIP);
    float query[key_size + LANES], key[key_size + LANES], values[strips * STRIP];
    memset(values, 0, sizeof values);
    convolve(recur, row, position, 0, key_size, query);
    convolve(recur, row, position, key_size, key_size, key);
    convolve(recur, row, position, 2 * key_size + member * value_size, value_size, values);
    scale_to_length(query, key_size, 1.0f / sqrtf(key_size));
    scale_to_length(key, key_size, 1.0f);

    float strength = 1.0f / (1.0f + expf(-gate_at(recur, row, position, member)));
    float step = gate_at(recur, row, position, group_size(recur) + member) + recur->bias[head];
    float decay = expf(-expf(recur->log_rates[head]) * (fmaxf(step, 0.0f) + log1pf(expf(-fabsf(step)))));
    for (int64_t strip = 0; strip < strips; strip++) {
        advance(state + strip * key_size, key_size, query, key, values + strip * STRIP, decay, strength);
    }
    if (position >= row.start) {
        memcpy(row_of(recur->output, position + row.shift) + head * value_size, values, value_size * sizeof(float));
    }
}

INLINE void move_state(const Recur *recur, Strip *state, int64_t page, int64_t head, int saves) {
    int64_t key_size = recur->key_size, value_size = recur->value_size;
    float *kept = recur->states + (page * recur->cache.heads * group_size(recur) + head) * key_size * value_size;
    for (int64_t at = 0; at < key_size; at++, kept += value_size) {
        for (int64_t column = 0; column < value_size; column += LANES) {
            Floats *own = &state[column / STRIP * key_size + at][column % STRIP / LANES];
            if (saves) store_some(kept + column, value_size - column, *own);
            else *own = load_some(kept + column, value_size - column, 0.0f);
        }
    }
}

// A task is one value head of one row.
static int64_t recur_count(const void *arguments, int64_t threads) {
    const Recur *recur = arguments;
    return recur->batch.rows * recur->cache.heads * group_size(recur);
}

static void recur_run(const void *arguments, int64_t task, int64_t tasks) {
    const Recur *recur = arguments;
    int64_t heads = tasks / recur->batch.rows, head = task % heads, page_size = recur->cache.page_size;
    int64_t first = recur->batch.starts[task / heads], count = recur->batch.starts[task / heads + 1] - first;
    if (!count) return;
    int64_t start = recur->batch.positions[first], boundary = start - start % page_size;
    Row row = {recur->batch.slots[first], head / group_size(recur), start, first - start};

    Strip state[ceil_div(recur->value_size, STRIP) * recur->key_size];
    memset(state, 0, sizeof state);
    if (boundary) move_state(recur, state, page_at(recur, row, boundary - 1), head, 0);
    for (int64_t position = boundary; position < start + count; position++) {
        run_token(recur, row, head, position, state);
        int64_t page = page_at(recur, row, position);
        if (page == NULL_PAGE) continue;
        if (position >= start && head % group_size(recur) == 0) keep_token(recur, row, position);
        if ((position + 1) % page_size == 0) move_state(recur, state, page, head, 1);
    }
}

const Kernel recur = {recur_count, recur_run};
