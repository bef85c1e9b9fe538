// Paged attention. A task is one KV head and a tile of the queries that share it, in token order.
//
// Keys are folded into an online softmax in blocks at absolute positions, and a key that a query cannot see adds an
// exact zero. So a query's result depends neither on its tile nor on where its prompt was cut into chunks.
#include "cache.h"
#include "elementwise.h"

#define TILE_QUERIES 48
#define BLOCK_KEYS 128
#define BLOCK_RUNS (BLOCK_KEYS / KEY_RUN)
#define GEMM_ROWS 6
#define STRIPS (REGISTERS == 32 ? 4 : 2)  // vectors side by side in a GEMM tile
#define STRIP_WIDTH (STRIPS * LANES)
#define STRIP_RUNS ((STRIP_WIDTH + KEY_RUN - 1) / KEY_RUN)
#define LOWEST -1e30f  // a finite start for the running maximum, so that a fully masked block makes no NaN

typedef struct {
    Rows output;
    Heads queries;
    Rows latent_queries;
    const float *sinks;
    const int32_t *selected;
    int64_t budget;
    int64_t group;
    double scale;
    double cap;  // 0 is none
    const float *slopes;
    int64_t sharpens_after;  // 0 is never
    const int64_t *ahead;
    Cache cache;
    Batch batch;
    Cache compressed;  // all zeros if there is none
} Attend;

// Sparse or compressed KV: each token counts as a row. Its keys are numbered in a list, with its window's first.
INLINE int lists_keys(const Attend *attend) { return attend->selected || attend->compressed.values; }

INLINE const Cache *listed_cache(const Attend *attend) {
    return attend->compressed.values ? &attend->compressed : &attend->cache;
}

INLINE int64_t window_keys(const Attend *attend, int64_t position) {
    return attend->compressed.values ? position + 1 - first_visible(&attend->cache, position) : 0;
}

INLINE int64_t listed_keys(const Attend *attend, int64_t position) {
    int64_t entries = (position + 1) / listed_cache(attend)->stride;
    return window_keys(attend, position) + (attend->selected ? smaller(entries, attend->budget) : entries);
}

// The keys of one block that a tile can reach, from `start` to `end`, counted from the block's first.
typedef struct {
    int64_t start;
    int64_t end;
    const char *keys[BLOCK_RUNS];
    const char *values[BLOCK_RUNS];
    Exponents exponents[BLOCK_KEYS];
} Block;

typedef float Scores[BLOCK_KEYS];

// sums[row][strip] += the sum over i below `depth` of left[row][i] * the vector at right[strip] + i * right_stride
// Meanwhile it prefetches the same offsets from the 2 * STRIP_RUNS `later` addresses, if there are any.
INLINE void accumulate(Floats sums[][STRIPS], const float *left, int64_t left_stride, const char *const *right,
                       int64_t right_stride, const char *const *later, int64_t depth, int rows, Format format) {
    for (int64_t index = 0; index < depth; index++) {
        int64_t offset = index * right_stride * format_size(format);
        if (later) {
            UNROLL for (int run = 0; run < 2 * STRIP_RUNS; run++) __builtin_prefetch(later[run] + offset, 0, 2);
        }
        Floats vectors[STRIPS];
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            vectors[strip] = load_cached(right[strip] + offset, format);
        }
        UNROLL for (int row = 0; row < rows; row++) {
            Floats factor = splat(left[row * left_stride + index]);
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                sums[row][strip] = multiply_add(factor, vectors[strip], sums[row][strip]);
            }
        }
    }
}

// Scores whole strips. Those of unreachable keys are junk, and are masked later.
INLINE void score_keys(Scores *scores, const float *queries, int64_t size, const Block *block, int rows, Format format) {
    for (int64_t first = block->start / STRIP_WIDTH * STRIP_WIDTH; first < block->end; first += STRIP_WIDTH) {
        const char *keys[STRIPS];
        Floats sums[GEMM_ROWS][STRIPS];
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            int64_t key = first + strip * LANES;
            keys[strip] = block->keys[key / KEY_RUN] + key % KEY_RUN * format_size(format);
            UNROLL for (int row = 0; row < rows; row++) sums[row][strip] = splat(0.0f);
        }
        // Runs are too short and scattered for the hardware prefetcher: prefetch their values, and the next keys.
        const char *later[2 * STRIP_RUNS];
        UNROLL for (int run = 0; run < STRIP_RUNS; run++) {
            later[2 * run] = block->values[first / KEY_RUN + run];
            later[2 * run + 1] = block->keys[smaller(first / KEY_RUN + run + STRIP_RUNS, BLOCK_RUNS - 1)];
        }
        accumulate(sums, queries, size, keys, KEY_RUN, later, size, rows, format);
        UNROLL for (int row = 0; row < rows; row++) {
            UNROLL for (int strip = 0; strip < STRIPS; strip++) store(&scores[row][first + strip * LANES], sums[row][strip]);
        }
    }
}

// Reads only reachable values: zero times the junk in the others could be NaN.
INLINE void accumulate_values(float *weighted, int64_t padded, Scores *weights, int64_t width, const Block *block,
                              int rows, Format format) {
    for (int64_t first = 0; first < width; first += STRIP_WIDTH) {
        Floats sums[GEMM_ROWS][STRIPS];
        UNROLL for (int row = 0; row < rows; row++) {
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                sums[row][strip] = load(weighted + row * padded + first + strip * LANES);
            }
        }
        for (int64_t key = block->start, next; key < block->end; key = next) {
            next = smaller(block->end, (key / KEY_RUN + 1) * KEY_RUN);
            const char *values[STRIPS];
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                int64_t element = smaller(first + strip * LANES, width - LANES);  // a strip past the end repeats one
                values[strip] = block->values[key / KEY_RUN] + (key % KEY_RUN * width + element) * format_size(format);
            }
            accumulate(sums, &weights[0][key], BLOCK_KEYS, values, width, NULL, next - key, rows, format);
        }
        UNROLL for (int row = 0; row < rows; row++) {
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                store(weighted + row * padded + first + strip * LANES, sums[row][strip]);
            }
        }
    }
}

INLINE int has_exponents(const Block *block) {
    static const Exponents zeros[BLOCK_KEYS];
    return memcmp(block->exponents, zeros, sizeof zeros) != 0;
}

// An exponent of 0 changes no bit, so it does not matter to a query what others its block has.
static void restore_keys(float *scores, const Block *block) {
    for (int64_t key = block->start; key < block->end; key++) scores[key] *= power_of_two(block->exponents[key].key);
}

static void restore_values(float *weights, const Block *block) {
    for (int64_t key = block->start; key < block->end; key++) weights[key] *= power_of_two(block->exponents[key].value);
}

INLINE float sharpness_at(const Attend *attend, int64_t position) {
    return attend->sharpens_after && position > attend->sharpens_after ? log(position) / log(attend->sharpens_after) : 1;
}

// Applies the `ScoreMod`. The query stands `position` keys after the block's first.
INLINE void apply_score_mod(float *scores, const Block *block, float cap, float sharpness, float slope,
                            int64_t position) {
    for (int64_t key = block->start / LANES * LANES; key < block->end; key += LANES) {
        Floats score = sharpness * (cap ? cap * hyperbolic_tangent(load(scores + key) / cap) : load(scores + key));
        store(scores + key, score + slope * __builtin_convertvector(lane_numbers() + (int32_t)(key - position), Floats));
    }
}

// Turns one query's scores into weights, given that it sees the keys from `start` to `end`. Returns the factor by which
// what was summed before must shrink.
INLINE float online_softmax(float *scores, const Block *block, int32_t start, int32_t end, float *running_max,
                            Floats *total) {
    int64_t first = block->start / LANES * LANES;
    Floats peak = splat(*running_max);
    for (int32_t key = first; key < block->end; key += LANES) {
        Floats score = load(scores + key);
        if (key < start || key + LANES > end) {
            Ints keys = lane_numbers() + key;
            score = choose((keys >= start) & (keys < end), score, splat(-INFINITY));
            store(scores + key, score);
        }
        peak = maximum(score, peak);
    }
    float new_max = max_lanes(peak);
    float decay = exponential(splat(*running_max - new_max))[0];
    Floats sum = *total * decay;
    for (int64_t key = first; key < block->end; key += LANES) {
        Floats weight = exponential(load(scores + key) - new_max);
        store(scores + key, weight);
        sum += weight;
    }
    *running_max = new_max;
    *total = sum;
    return decay;
}

INLINE Block find_block(const Cache *cache, int64_t slot, int64_t head, int64_t base, int64_t start, int64_t end) {
    Block block = {larger(start - base, 0), smaller(end - base, BLOCK_KEYS)};
    for (int64_t run = 0; run < BLOCK_RUNS; run++) {
        // A run out of reach may have no page, so it stands for the nearest that has.
        int64_t key = smaller(larger(run * KEY_RUN, block.start), block.end - 1) / KEY_RUN * KEY_RUN;
        int64_t entry = entry_index(cache, slot, head, base + key);
        block.keys[run] = key_at(cache, entry);
        block.values[run] = value_at(cache, entry);
        if (cache->exponents) {
            memcpy(&block.exponents[run * KEY_RUN], &cache->exponents[entry], KEY_RUN * sizeof(Exponents));
        }
    }
    return block;
}

// The same for a token's listed keys from `base` on, which it copies to `space`.
INLINE Block gather_block(const Attend *attend, int64_t token, int64_t base, char *space, Format format) {
    const Cache *cache = &attend->cache;
    int64_t position = attend->batch.positions[token], recent = window_keys(attend, position);
    Block block = {0, smaller(listed_keys(attend, position) - base, BLOCK_KEYS)};
    int64_t bytes = format_size(format), key_size = cache->head_size, value_bytes = value_width(cache) * bytes;
    char *values = space + BLOCK_KEYS * key_size * bytes;
    for (int64_t run = 0; run < BLOCK_RUNS; run++) {
        block.keys[run] = space + run * KEY_RUN * key_size * bytes;
        block.values[run] = values + run * KEY_RUN * value_bytes;
    }
    for (int64_t key = 0; key < block.end; key++) {
        int64_t number = base + key - recent;
        cache = number < 0 ? &attend->cache : listed_cache(attend);
        if (number < 0) number += position + 1;
        else if (attend->selected) number = attend->selected[token * attend->budget + number];
        int64_t entry = numbered_entry(cache, attend->batch.slots[token], number);
        char *target = (char *)block.keys[key / KEY_RUN] + key % KEY_RUN * bytes, *source = key_at(cache, entry);
        for (int64_t at = 0; at < key_size * KEY_RUN * bytes; at += KEY_RUN * bytes) {
            memcpy(target + at, source + at, bytes);
        }
        memcpy(values + key * value_bytes, value_at(cache, entry), value_bytes);
        if (cache->exponents) block.exponents[key] = cache->exponents[entry];
    }
    return block;
}

INLINE void transpose_run(char *target, const char *values, int64_t size, int64_t width, int64_t bytes) {
    for (int64_t element = 0; element < size; element++) {
        UNROLL for (int key = 0; key < KEY_RUN; key++) {
            memcpy(target + (element * KEY_RUN + key) * bytes, values + (key * width + element) * bytes, bytes);
        }
    }
}

// An MLA key is the cached key and then the value. This lays a block's out as keys are, in `space`.
INLINE void join_keys(const Cache *cache, Block *block, char *space, Format format) {
    int64_t bytes = format_size(format), key_bytes = cache->head_size * KEY_RUN * bytes;
    int64_t run_bytes = key_bytes + cache->latent * KEY_RUN * bytes;
    int64_t first = block->start / KEY_RUN, last = (block->end - 1) / KEY_RUN;
    for (int64_t run = 0; run < BLOCK_RUNS; run++) {
        char *target = space + smaller(larger(run, first), last) * run_bytes;
        if (run >= first && run <= last) {
            memcpy(target, block->keys[run], key_bytes);
            transpose_run(target + key_bytes, block->values[run], cache->latent, value_width(cache), bytes);
        }
        block->keys[run] = target;
    }
}

INLINE void attend_tile(const Attend *attend, int64_t row, int64_t head, int64_t first, int64_t count, Format format) {
    const Cache *cache = &attend->cache;
    int64_t size = cache->head_size + cache->latent, outputs = cache->value_size;
    int64_t padded = ceil_div(value_width(cache), STRIP_WIDTH) * STRIP_WIDTH;
    int64_t row_start = lists_keys(attend) ? row : attend->batch.starts[row];
    int64_t slot = attend->batch.slots[row_start];
    int64_t starts[TILE_QUERIES] = {0}, ends[TILE_QUERIES] = {0};  // the keys that each query sees
    float *targets[TILE_QUERIES];
    float running_max[TILE_QUERIES], sharpness[TILE_QUERIES], slopes[TILE_QUERIES];
    Floats totals[TILE_QUERIES];
    float queries[count][size];
    float weighted[count][padded] __attribute__((aligned(64)));
    Scores scores[GEMM_ROWS] __attribute__((aligned(64)));
    char joined[cache->latent ? BLOCK_KEYS * size * format_size(format) : 1] __attribute__((aligned(64)));
    char gathered[lists_keys(attend) ? BLOCK_KEYS * (cache->head_size + padded) * format_size(format) : 1];
    float score_scale = attend->scale * key_scale(cache, head);

    memset(weighted, 0, sizeof weighted);
    for (int64_t query = 0; query < count; query++) {
        int64_t token = row_start + (first + query) / attend->group;
        int64_t query_head = head * attend->group + (first + query) % attend->group;
        memcpy(queries[query], head_of(attend->queries, token, query_head), 4 * cache->head_size);
        if (cache->latent) {
            const float *latent = row_of(attend->latent_queries, token) + query_head * cache->latent;
            memcpy(queries[query] + cache->head_size, latent, 4 * cache->latent);
        }
        for (int64_t element = 0; element < size; element++) queries[query][element] *= score_scale;
        targets[query] = row_of(attend->output, token) + query_head * outputs;
        slopes[query] = attend->slopes ? attend->slopes[query_head] : 0;
        int64_t position = attend->batch.positions[cache->bidirectional ? attend->batch.starts[row + 1] - 1 : token];
        sharpness[query] = sharpness_at(attend, position);
        starts[query] = lists_keys(attend) ? 0 : first_visible(cache, position);
        ends[query] = lists_keys(attend) ? listed_keys(attend, position) : position + 1;
        if (attend->ahead) ends[query] += attend->ahead[token];
        running_max[query] = attend->sinks ? attend->sinks[query_head] : LOWEST;
        totals[query] = splat(0.0f);
        totals[query][0] = attend->sinks ? 1.0f : 0.0f;
    }

    for (int64_t base = starts[0] / BLOCK_KEYS * BLOCK_KEYS; base < ends[count - 1]; base += BLOCK_KEYS) {
        Block block = lists_keys(attend) ? gather_block(attend, row, base, gathered, format)
                                         : find_block(cache, slot, head, base, starts[0], ends[count - 1]);
        if (cache->latent) join_keys(cache, &block, joined, format);
        int restores = format == FLOAT16 && has_exponents(&block);
        for (int64_t top = 0; top < count; top += GEMM_ROWS) {
            int rows = smaller(GEMM_ROWS, count - top);
#define SCORE(n) score_keys(scores, queries[top], size, &block, n, format)
            WITH_LITERAL_UP_TO_6(rows, SCORE)
            for (int64_t query = top; query < top + rows; query++) {
                if (restores) restore_keys(scores[query - top], &block);
                if (attend->cap || attend->slopes || attend->sharpens_after) {
                    apply_score_mod(scores[query - top], &block, attend->cap, sharpness[query], slopes[query],
                                 ends[query] - 1 - base);
                }
                float decay = online_softmax(scores[query - top], &block, starts[query] - base, ends[query] - base,
                                     &running_max[query], &totals[query]);
                if (restores) restore_values(scores[query - top], &block);
                for (int64_t element = 0; element < padded; element += LANES) {
                    store(&weighted[query][element], load(&weighted[query][element]) * decay);
                }
            }
#define WEIGH(n) accumulate_values(weighted[top], padded, scores, value_width(cache), &block, n, format)
            WITH_LITERAL_UP_TO_6(rows, WEIGH)
        }
    }

    for (int64_t query = 0; query < count; query++) {
        float scale = value_scale(cache, head) / sum_lanes(totals[query]);
        for (int64_t at = 0; at < outputs; at++) targets[query][at] = weighted[query][at] * scale;
    }
}

INLINE int64_t row_queries(const Attend *attend, int64_t row) {
    return (lists_keys(attend) ? 1 : attend->batch.starts[row + 1] - attend->batch.starts[row]) * attend->group;
}

static int64_t attend_count(const void *arguments, int64_t threads) {
    const Attend *attend = arguments;
    int64_t tiles = 0;
    int64_t rows = lists_keys(attend) ? attend->batch.starts[attend->batch.rows] : attend->batch.rows;
    for (int64_t row = 0; row < rows; row++) tiles += ceil_div(row_queries(attend, row), TILE_QUERIES);
    return tiles * attend->cache.heads;
}

static void attend_run(const void *arguments, int64_t task, int64_t tasks) {
    const Attend *attend = arguments;
    int64_t head = task % attend->cache.heads;
    int64_t tile = (tasks - 1 - task) / attend->cache.heads;  // the last tile has the most keys, so it goes first
    int64_t row = 0;
    while (tile * TILE_QUERIES >= row_queries(attend, row)) tile -= ceil_div(row_queries(attend, row++), TILE_QUERIES);
    int64_t first = tile * TILE_QUERIES;
    int64_t count = smaller(TILE_QUERIES, row_queries(attend, row) - first);
    switch (attend->cache.format) {
        case FLOAT32: return attend_tile(attend, row, head, first, count, FLOAT32);
        case FLOAT16: return attend_tile(attend, row, head, first, count, FLOAT16);
        default: return attend_tile(attend, row, head, first, count, FLOAT8);
    }
}

KERNEL(attend, Attend, attend_count, attend_run);
