// The KV cache, in float32, float16 or e4m3. For each page and head:
//   keys    [page size / KEY_RUN][element][KEY_RUN]   so that one vector holds an element of several keys
//   values  [page size][element, padded to KEY_RUN]   so that one vector holds several elements of a value
//
// Float16 has 3 more bits than bfloat16, but a far smaller range. So a key or a value that does not fit is divided by a
// power of two, whose exponent is kept beside it. That is rare, and until then the exponents are pages of zeros.
#pragma once

#include "kernel.h"

#define KEY_RUN 16

typedef struct {
    int8_t key;
    int8_t value;
} Exponents;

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
    int64_t bidirectional;
    int64_t latent;  // MLA: the size of values that are a part of the keys too, or 0
    int64_t value_size;
    int64_t stride;  // the tokens that an entry stands for; only value-only caches have more than 1
    int64_t skips_first;
    const float *scales;  // of an e4m3 cache, or null: for each head, what its keys and its values were divided by
    Exponents *exponents;  // of a float16 cache, or null: for each entry
} Cache;

typedef struct {
    const int64_t *slots;
    const int64_t *positions;
    const int64_t *starts;
    int64_t rows;
} Batch;

INLINE int64_t value_width(const Cache *cache) { return ceil_div(cache->value_size, KEY_RUN) * KEY_RUN; }

INLINE float key_scale(const Cache *cache, int64_t head) { return cache->scales ? cache->scales[2 * head] : 1; }
INLINE float value_scale(const Cache *cache, int64_t head) { return cache->scales ? cache->scales[2 * head + 1] : 1; }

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

INLINE float power_of_two(int8_t exponent) {
    uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

INLINE float largest_magnitude(const float *head, int64_t size) {
    Floats peak = splat(0.0f);
    for (int64_t first = 0; first < size; first += LANES) {
        peak = maximum((Floats)((Words)load_some(head + first, size - first, 0.0f) & 0x7fffffff), peak);
    }
    return max_lanes(peak);
}

// 0 if the largest element is a normal float16, or else what brings it to float16's top.
INLINE int8_t fitting_exponent(float peak) {
    if ((peak >= 0x1p-14f && peak <= 65504.0f) || peak == 0 || !isfinite(peak)) return 0;
    return larger(ilogbf(peak) - 14, -100);
}

INLINE Exponents fitting_exponents(const Cache *cache, const float *key, const float *value) {
    float key_peak = largest_magnitude(key, cache->head_size), value_peak = largest_magnitude(value, cache->value_size);
    if (cache->latent) key_peak = value_peak = key_peak > value_peak ? key_peak : value_peak;  // they form one key
    return (Exponents){fitting_exponent(key_peak), fitting_exponent(value_peak)};
}

INLINE void store_head(const Cache *cache, char *target, int64_t stride, const float *head, int64_t size, float scale) {
    if (cache->format == FLOAT32) {
        for (int64_t element = 0; element < size; element++) ((float *)target)[element * stride] = head[element];
        return;
    }
    for (int64_t first = 0; first < size; first += LANES) {
        Floats vector = load_some(head + first, size - first, 0.0f);
        int64_t count = smaller(LANES, size - first);
        if (cache->format == FLOAT8) {
            Words codes = to_float8(vector / scale);
            for (int lane = 0; lane < count; lane++) ((uint8_t *)target)[(first + lane) * stride] = codes[lane];
        } else {
            Halves halves = to_float16(vector / scale);
            for (int lane = 0; lane < count; lane++) ((uint16_t *)target)[(first + lane) * stride] = halves[lane];
        }
    }
}

// A cache without keys reads no `key`, and one without values no `value`.
INLINE void store_entry(const Cache *cache, int64_t entry, int64_t head, const float *key, const float *value) {
    float key_divisor = key_scale(cache, head), value_divisor = value_scale(cache, head);
    if (cache->exponents) {
        Exponents exponents = fitting_exponents(cache, key, value), *stored = &cache->exponents[entry];
        if (memcmp(stored, &exponents, sizeof exponents)) *stored = exponents;  // zeros take memory only once written
        key_divisor = power_of_two(exponents.key);
        value_divisor = power_of_two(exponents.value);
    }
    store_head(cache, key_at(cache, entry), KEY_RUN, key, cache->head_size, key_divisor);
    store_head(cache, value_at(cache, entry), 1, value, cache->value_size, value_divisor);
}
