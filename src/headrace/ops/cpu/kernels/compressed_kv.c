// Compressed KV (DeepSeek-V4), whose heads are keys and values at once: RoPE, store and compress. A task is a token.
#include "cache.h"
#include "elementwise.h"

typedef struct {
    const float *weight;  // of a norm, if there is one
    double eps;
    const float *angles;
    int64_t rotary_dim;  // RoPE applies to so many elements at the end of a head
} Rotary;

INLINE void rope_head(const Rotary *rotary, float *head, int64_t size, int64_t position, float sign) {
    if (rotary->weight) rms_norm(head, head, rotary->weight, size, rotary->eps);
    const float *angles = rotary->angles + position * rotary->rotary_dim;
    rope_pairs(head + size - rotary->rotary_dim, angles, rotary->rotary_dim / 2, 2, 1, sign);
}

// All three structs begin with the number of tokens.
static int64_t token_count(const void *arguments, int64_t threads) { return *(const int64_t *)arguments; }

typedef struct {
    int64_t tokens;
    int64_t heads;
    int64_t size;
    Heads x;
    Rotary rotary;
    const int64_t *positions;
    int64_t backwards;
} Rope;

static void rope_run(const void *arguments, int64_t token, int64_t tasks) {
    const Rope *call = arguments;
    for (int64_t head = 0; head < call->heads; head++) {
        float *x = head_of(call->x, token, head);
        rope_head(&call->rotary, x, call->size, call->positions[token], call->backwards ? -1 : 1);
    }
}

KERNEL(rope, Rope, token_count, rope_run);

typedef struct {
    int64_t tokens;
    Rows values;
    Cache cache;
    Batch batch;
} Store;

static void store_run(const void *arguments, int64_t token, int64_t tasks) {
    const Store *store = arguments;
    const Cache *cache = &store->cache;
    int64_t entry = numbered_entry(cache, store->batch.slots[token], store->batch.positions[token]);
    store_entry(cache, entry, 0, NULL, row_of(store->values, token));
}

KERNEL(store_values, Store, token_count, store_run);

static void recall_run(const void *arguments, int64_t token, int64_t tasks) {
    const Store *store = arguments;
    const Cache *cache = &store->cache;
    int64_t entry = numbered_entry(cache, store->batch.slots[token], larger(store->batch.positions[token] - 1, 0));
    memcpy(row_of(store->values, token), value_at(cache, entry), cache->value_size * sizeof(float));
}

KERNEL(recall_values, Store, token_count, recall_run);

typedef struct {
    int64_t tokens;
    const float *bias;
    Rotary rotary;
    Cache recent;  // in float32
    Cache compressed;
    Batch batch;
} Compress;

static void compress_run(const void *arguments, int64_t token, int64_t tasks) {
    const Compress *compress = arguments;
    const Cache *recent = &compress->recent, *compressed = &compress->compressed;
    int64_t slot = compress->batch.slots[token], end = compress->batch.positions[token] + 1;
    int64_t stride = compressed->stride, size = compressed->value_size, width = recent->value_size / 2;
    if (end % stride) return;
    int64_t start = end - width / size * stride;
    float pooled[size];
    for (int64_t column = 0; column < size; column += LANES) {
        Floats best = splat(-1e30f), total = splat(0.0f), sum = splat(0.0f);
        for (int64_t position = larger(start, 0); position < end; position++) {
            int64_t element = (position - start) / stride * size + column;
            const float *state = (const float *)value_at(recent, numbered_entry(recent, slot, position)) + element;
            Floats gate = load_some(state + width, size - column, 0.0f);
            gate += load_some(compress->bias + position % stride * width + element, size - column, 0.0f);
            Floats peak = maximum(best, gate), decay = exponential(best - peak), weight = exponential(gate - peak);
            total = total * decay + weight;
            sum = sum * decay + weight * load_some(state, size - column, 0.0f);
            best = peak;
        }
        store_some(pooled + column, size - column, sum / total);
    }
    rope_head(&compress->rotary, pooled, size, end - stride, 1);
    store_entry(compressed, numbered_entry(compressed, slot, end / stride - 1), 0, NULL, pooled);
}

KERNEL(compress_runs, Compress, token_count, compress_run);
