// QK norm and RoPE in place, fused with the write to the KV cache, or of queries alone.
#include "cache.h"
#include "elementwise.h"

typedef struct {
    Heads queries;
    Heads keys;
    Heads values;
    int64_t tokens;
    int64_t query_heads;
    const float *angles;
    const float *own_angles;  // by token, in place of those
    int64_t rotary_dim;  // elements of a head
    int64_t interleaved;
    const float *query_weight;
    const float *key_weight;
    double eps;
    Cache cache;
    Batch batch;
} Rotate;

INLINE void apply_rope(float *head, const float *angles, int64_t rotary_dim, int64_t interleaved) {
    int64_t pairs = rotary_dim / 2;
    interleaved ? rope_pairs(head, angles, pairs, 2, 1, 1) : rope_pairs(head, angles, pairs, 1, pairs, 1);
}

INLINE void rotate_head(const Rotate *rotate, float *head, const float *weight, const float *angles) {
    if (weight) rms_norm(head, head, weight, rotate->cache.head_size, rotate->eps);
    apply_rope(head, angles, rotate->rotary_dim, rotate->interleaved);
}

// A task is one KV head, with its queries, for a run of tokens.
static int64_t rotate_count(const void *arguments, int64_t threads) {
    const Rotate *rotate = arguments;
    return ceil_div(rotate->tokens, KEY_RUN) * rotate->cache.heads;
}

static void rotate_run(const void *arguments, int64_t task, int64_t tasks) {
    const Rotate *rotate = arguments;
    const Cache *cache = &rotate->cache;
    int64_t group = rotate->query_heads / cache->heads;
    int64_t head = task % cache->heads;
    int64_t first = task / cache->heads * KEY_RUN;
    for (int64_t token = first; token < smaller(first + KEY_RUN, rotate->tokens); token++) {
        int64_t position = rotate->batch.positions[token];
        const float *angles = rotate->own_angles ? rotate->own_angles + token * rotate->rotary_dim
                                                 : rotate->angles + position * rotate->rotary_dim;
        for (int64_t query = head * group; query < (head + 1) * group; query++) {
            rotate_head(rotate, head_of(rotate->queries, token, query), rotate->query_weight, angles);
        }
        float *key = head_of(rotate->keys, token, head);
        rotate_head(rotate, key, rotate->key_weight, angles);
        int64_t entry = entry_index(cache, rotate->batch.slots[token], head, position);
        store_entry(cache, entry, head, key, head_of(rotate->values, token, head));
    }
}

KERNEL(rotate_and_store, Rotate, rotate_count, rotate_run);

typedef struct {
    Heads queries;
    int64_t tokens;
    int64_t heads;
    int64_t head_size;
    const float *weight;
    double eps;
    const float *angles;
    int64_t rotary_dim;
    const float *own_angles;
    int64_t interleaved;
    const int64_t *positions;
} RotateQueries;

// A task is one head, for a run of tokens.
static int64_t rotate_queries_count(const void *arguments, int64_t threads) {
    const RotateQueries *rotate = arguments;
    return ceil_div(rotate->tokens, KEY_RUN) * rotate->heads;
}

static void rotate_queries_run(const void *arguments, int64_t task, int64_t tasks) {
    const RotateQueries *rotate = arguments;
    int64_t first = task / rotate->heads * KEY_RUN;
    for (int64_t token = first; token < smaller(first + KEY_RUN, rotate->tokens); token++) {
        const float *angles = rotate->own_angles ? rotate->own_angles + token * rotate->rotary_dim
                                                 : rotate->angles + rotate->positions[token] * rotate->rotary_dim;
        float *query = head_of(rotate->queries, token, task % rotate->heads);
        if (rotate->weight) rms_norm(query, query, rotate->weight, rotate->head_size, rotate->eps);
        apply_rope(query, angles, rotate->rotary_dim, rotate->interleaved);
    }
}

KERNEL(rotate_queries, RotateQueries, rotate_queries_count, rotate_queries_run);
