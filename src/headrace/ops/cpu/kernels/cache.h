// The KV cache, in float32, float16 or e4m3. For each page and head:
//   keys    [page size / KEY_RUN][element][KEY_RUN]   so that one vector holds an element of several keys
//   values  [page size][element, padded to KEY_RUN]   so that one vector holds several elements of a value
#pragma once

#include "kernel.h"

#define KEY_RUN 16

typedef struct {
    char *keys;
    char *values;
    int64_t format;
    const int32_t *table;
    int64_t table_stride;
    int64_t page_size;
    int64_t heads;
    int64_t head_size;
    int64_t window;  // 0 is none
    int64_t chunked;
    int64_t both_ways;
    int64_t latent;  // the size of values that are a part of the keys too, or 0
    int64_t value_size;
    int64_t stride;  // the tokens that an entry stands for; only caches of values alone have more than 1
    int64_t skips_first;
} Cache;

typedef struct {
    const int64_t *slots;
    const int64_t *positions;
    const int64_t *starts;
    int64_t rows;
} Batch;

INLINE int64_t value_width(const Cache *cache) { return ceil_div(cache->value_size, KEY_RUN) * KEY_RUN; }

INLINE int64_t first_visible(const Cache *cache, int64_t position) {
    if (!cache->window) return smaller(position, cache->skips_first);
    return cache->chunked ? position / cache->window * cache->window : larger(position + 1 - cache->window, 0);
}

INLINE Floats load_cached(const char *source, Format format) {
    if (format == FLOAT8) return load_small_float8(source) * FLOAT8_FACTOR;
    return format == FLOAT32 ? load(source) : load_float16(source);
}

// How many keys, of any head, precede this one in memory.
INLINE int64_t entry_index(const Cache *cache, int64_t slot, int64_t head, int64_t position) {
    int64_t page = cache->table[slot * cache->table_stride + position / cache->page_size];
    return (page * cache->heads + head) * cache->page_size + position % cache->page_size;
}

// The same for a cache of one head, by the entry's number. It lies in the page of its last token.
INLINE int64_t numbered_entry(const Cache *cache, int64_t slot, int64_t number) {
    int64_t position = (number + 1) * cache->stride - 1;
    int64_t page = cache->table[slot * cache->table_stride + position / cache->page_size];
    return page * ceil_div(cache->page_size, cache->stride) + position % cache->page_size / cache->stride;
}

// The key's first element. Each next one is KEY_RUN elements on.
INLINE char *key_at(const Cache *cache, int64_t entry) {
    return cache->keys + (entry / KEY_RUN * KEY_RUN * cache->head_size + entry % KEY_RUN) * format_size(cache->format);
}

INLINE char *value_at(const Cache *cache, int64_t entry) {
    return cache->values + entry * value_width(cache) * format_size(cache->format);
}

INLINE void store_head(const Cache *cache, char *target, int64_t stride, const float *head, int64_t size) {
    if (cache->format == FLOAT32) {
        for (int64_t element = 0; element < size; element++) ((float *)target)[element * stride] = head[element];
        return;
    }
    for (int64_t first = 0; first < size; first += LANES) {
        Floats vector = load_some(head + first, size - first, 0.0f);
        int64_t count = smaller(LANES, size - first);
        if (cache->format == FLOAT8) {
            Words codes = to_float8(vector);
            for (int lane = 0; lane < count; lane++) ((uint8_t *)target)[(first + lane) * stride] = codes[lane];
        } else {
            Halves halves = to_float16(vector);
            for (int lane = 0; lane < count; lane++) ((uint16_t *)target)[(first + lane) * stride] = halves[lane];
        }
    }
}
