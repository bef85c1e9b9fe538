// Norms and rotates queries and keys in place, and writes keys and values to the cache.
#include "cache.h"
#include "elementwise.h"

typedef struct {
    Rows qkv;
    int64_t tokens;
    int64_t query_heads;
    const float *angles;
    const float *query_weight;
    const float *key_weight;
    double eps;
    Cache cache;
    Batch batch;
} Rotate;

INLINE void rotate_head(const Rotate *rotate, float *restrict head, const float *weight, const float *restrict angles) {
    int64_t half = rotate->cache.head_size / 2;
    if (weight) rms_norm(head, head, weight, 2 * half, rotate->eps);
    for (int64_t pair = 0; pair < half; pair++) {
        float first = head[pair];
        float second = head[half + pair];
        head[pair] = first * angles[pair] - second * angles[half + pair];
        head[half + pair] = second * angles[pair] + first * angles[half + pair];
    }
}

INLINE void store_head(const Cache *cache, char *target, int64_t stride, const float *head) {
    int64_t size = cache->head_size;
    if (cache->format == FLOAT32) {
        for (int64_t element = 0; element < size; element++) ((float *)target)[element * stride] = head[element];
        return;
    }
    for (int64_t first = 0; first < size; first += LANES) {
        Halves halves = to_float16(load_some(head + first, size - first, 0.0f));
        int64_t count = smaller(LANES, size - first);
        for (int lane = 0; lane < count; lane++) ((uint16_t *)target)[(first + lane) * stride] = halves[lane];
    }
}

// A task is one KV head, with its queries, for a run of tokens.
static int64_t rotate_count(const void *arguments, int64_t threads) {
    const Rotate *rotate = arguments;
    return ceil_div(rotate->tokens, KEY_RUN) * rotate->cache.heads;
}

static void rotate_run(const void *arguments, int64_t task, int64_t tasks) {
    const Rotate *rotate = arguments;
    const Cache *cache = &rotate->cache;
    int64_t size = cache->head_size;
    int64_t group = rotate->query_heads / cache->heads;
    int64_t head = task % cache->heads;
    int64_t first = task / cache->heads * KEY_RUN;
    for (int64_t token = first; token < smaller(first + KEY_RUN, rotate->tokens); token++) {
        int64_t position = rotate->batch.positions[token];
        const float *angles = rotate->angles + position * size;
        float *row = row_of(rotate->qkv, token);
        for (int64_t query = head * group; query < (head + 1) * group; query++) {
            rotate_head(rotate, row + query * size, rotate->query_weight, angles);
        }
        float *key = row + (rotate->query_heads + head) * size;
        rotate_head(rotate, key, rotate->key_weight, angles);
        int64_t entry = entry_index(cache, rotate->batch.slots[token], head, position);
        store_head(cache, key_at(cache, entry), KEY_RUN, key);
        store_head(cache, value_at(cache, entry), 1, key + cache->heads * size);
    }
}

const Kernel rotate_and_store = {rotate_count, rotate_run};
