// The sparse attention indexer: selects the top-k keys that each token attends to. A task is one token.
#include <stdlib.h>

#include "cache.h"

#define STRIPS (KEY_RUN / LANES)

typedef struct {
    int32_t *selected;
    int64_t budget;
    Heads queries;
    Rows weights;
    int64_t tokens;
    int64_t heads;
    Cache cache;
    Batch batch;
} Select;

INLINE int64_t key_size(const Cache *cache) { return cache->head_size ? cache->head_size : cache->latent; }

// The run of keys from `first` on, of which `count` exist. Values are first laid out as keys, in `space`.
static const char *find_run(const Cache *cache, int64_t slot, int64_t first, int64_t count, char *space) {
    if (cache->head_size) return key_at(cache, numbered_entry(cache, slot, first));
    int64_t bytes = format_size(cache->format);
    for (int64_t key = 0; key < KEY_RUN; key++) {
        const char *value = value_at(cache, numbered_entry(cache, slot, first + smaller(key, count - 1)));
        for (int64_t element = 0; element < cache->latent; element++) {
            memcpy(space + (element * KEY_RUN + key) * bytes, value + element * bytes, bytes);
        }
    }
    return space;
}

// What the keys of that run were divided by, each for itself.
static void find_factors(const Cache *cache, int64_t slot, int64_t first, int64_t count, float *factors) {
    for (int64_t key = 0; key < KEY_RUN; key++) {
        factors[key] = 1;
        if (cache->exponents && key < count) {
            factors[key] = power_of_two(cache->exponents[numbered_entry(cache, slot, first + key)].key);
        }
    }
}

// The scores of one run of keys, as words that are in the same order as the floats.
static void score_run(const Select *select, int64_t token, const char *keys, const float *factors, uint32_t *ranks) {
    int64_t size = key_size(&select->cache), bytes = format_size(select->cache.format);
    Floats elements[size][STRIPS], totals[STRIPS] = {0};
    for (int64_t index = 0; index < size * STRIPS; index++) {
        elements[index / STRIPS][index % STRIPS] = load_cached(keys + index * LANES * bytes, select->cache.format);
    }
    for (int64_t head = 0; head < select->heads; head++) {
        const float *query = head_of(select->queries, token, head);
        Floats scores[STRIPS] = {0}, weight = splat(row_of(select->weights, token)[head]);
        for (int64_t element = 0; element < size; element++) {
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                scores[strip] = multiply_add(splat(query[element]), elements[element][strip], scores[strip]);
            }
        }
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            totals[strip] = multiply_add(weight, maximum(scores[strip], splat(0.0f)), totals[strip]);
        }
    }
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
        totals[strip] *= load(factors + strip * LANES);
        Words bits = (Words)totals[strip] ^ ((Words)((Ints)totals[strip] >> 31) | 0x80000000);
        memcpy(ranks + strip * LANES, &bits, sizeof bits);
    }
}

static int64_t count_from(const uint32_t *ranks, int64_t keys, uint32_t least) {
    int32_t count = 0;
    for (int64_t key = 0; key < keys; key++) count += ranks[key] >= least;
    return count;
}

static int64_t select_count(const void *arguments, int64_t threads) { return ((const Select *)arguments)->tokens; }

static void select_run(const void *arguments, int64_t token, int64_t tasks) {
    const Select *select = arguments;
    int32_t *selected = select->selected + token * select->budget;
    int64_t keys = (select->batch.positions[token] + 1) / select->cache.stride;
    if (keys <= select->budget) {
        for (int64_t key = 0; key < keys; key++) selected[key] = key;
        return;
    }
    uint32_t *ranks = malloc(4 * (keys + KEY_RUN)), last = 0;
    for (int64_t first = 0; first < keys; first += KEY_RUN) {
        char space[4 * KEY_RUN * key_size(&select->cache)];
        const char *run = find_run(&select->cache, select->batch.slots[token], first, keys - first, space);
        float factors[KEY_RUN];
        find_factors(&select->cache, select->batch.slots[token], first, keys - first, factors);
        score_run(select, token, run, factors, ranks + first);
    }
    for (uint32_t bit = 1u << 31; bit; bit >>= 1) {  // finds the rank of the last key that fits the budget
        if (count_from(ranks, keys, last | bit) >= select->budget) last |= bit;
    }
    int64_t ties = select->budget - (last == UINT32_MAX ? 0 : count_from(ranks, keys, last + 1));
    for (int64_t key = 0; key < keys; key++) {
        if (ranks[key] > last || (ranks[key] == last && ties-- > 0)) *selected++ = key;
    }
    free(ranks);
}

KERNEL(select_keys, Select, select_count, select_run);
