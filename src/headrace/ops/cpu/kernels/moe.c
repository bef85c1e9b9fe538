// Fused MoE: sort, permute, grouped GEMM, gate and combine. A token-expert pair gets a row, sorted by expert.
//
// How many rows an expert has is read as each step begins, so one graph serves any routing.
#include "elementwise.h"
#include "matrix.h"

#define TASKS_PER_THREAD 4

typedef struct {
    const int32_t *ids;
    const float *weights;
    int64_t tokens;
    int64_t width;    // top-k, with the shared experts
    int64_t experts;  // any id past these is identity
    int32_t *starts;  // [experts + 1], the first row of each
    int32_t *busy;    // how many experts have rows, and then those
    int32_t *rows;    // of each pair
} Pairs;

INLINE int has_matrix(const Pairs *pairs, int64_t pair) {
    return pairs->ids[pair] >= 0 && pairs->ids[pair] < pairs->experts;
}

static int64_t one_task(const void *arguments, int64_t threads) { return 1; }
static int64_t token_count(const void *arguments, int64_t threads) { return ((const Pairs *)arguments)->tokens; }

static void sort_run(const void *arguments, int64_t task, int64_t tasks) {
    const Pairs *pairs = arguments;
    int32_t next[pairs->experts];
    memset(next, 0, sizeof next);
    for (int64_t pair = 0; pair < pairs->tokens * pairs->width; pair++) {
        if (has_matrix(pairs, pair)) next[pairs->ids[pair]]++;
    }
    pairs->starts[0] = pairs->busy[0] = 0;
    for (int64_t expert = 0; expert < pairs->experts; expert++) {
        if (next[expert]) pairs->busy[++pairs->busy[0]] = expert;
        pairs->starts[expert + 1] = pairs->starts[expert] + next[expert];
        next[expert] = pairs->starts[expert];
    }
    for (int64_t pair = 0; pair < pairs->tokens * pairs->width; pair++) {
        if (has_matrix(pairs, pair)) pairs->rows[pair] = next[pairs->ids[pair]]++;
    }
}

KERNEL(sort_pairs, Pairs, one_task, sort_run);

typedef struct {
    Pairs pairs;
    Rows sorted;
    Rows x;
    int64_t size;
} Permute;

static void permute_run(const void *arguments, int64_t token, int64_t tasks) {
    const Permute *permute = arguments;
    const Pairs *pairs = &permute->pairs;
    for (int64_t pair = token * pairs->width; pair < (token + 1) * pairs->width; pair++) {
        if (!has_matrix(pairs, pair)) continue;
        memcpy(row_of(permute->sorted, pairs->rows[pair]), row_of(permute->x, token), 4 * permute->size);
    }
}

KERNEL(permute_pairs, Permute, token_count, permute_run);

// A task is one busy expert and a run of its panels.
typedef struct {
    Pairs pairs;
    Linear all;
} Grouped;

static int64_t grouped_count(const void *arguments, int64_t threads) {
    int64_t busy = ((const Pairs *)arguments)->busy[0];
    return busy * ceil_div(threads * TASKS_PER_THREAD, larger(busy, 1));
}

static void grouped_run(const void *arguments, int64_t task, int64_t tasks) {
    const Grouped *grouped = arguments;
    const Pairs *pairs = &grouped->pairs;
    int64_t parts = tasks / pairs->busy[0];
    int64_t expert = pairs->busy[1 + task / parts];
    Linear own = grouped->all;
    own.output.data = row_of(own.output, pairs->starts[expert]);
    own.x.data = row_of(own.x, pairs->starts[expert]);
    own.tokens = pairs->starts[expert + 1] - pairs->starts[expert];
    own.matrix = stacked(own.matrix, expert);
    if (own.bias) own.bias += expert * own.matrix.outputs;
    linear_part(&own, task % parts, parts);
}

KERNEL(grouped_linear, Grouped, grouped_count, grouped_run);

typedef struct {
    Pairs pairs;
    Rows output;
    Rows x;
    int64_t size;
    Gating gating;
    int64_t weighs_inputs;
} Gate;

static void gate_run(const void *arguments, int64_t token, int64_t tasks) {
    const Gate *gate = arguments;
    const Pairs *pairs = &gate->pairs;
    for (int64_t pair = token * pairs->width; pair < (token + 1) * pairs->width; pair++) {
        if (!has_matrix(pairs, pair)) continue;
        float weight = gate->weighs_inputs ? pairs->weights[pair] : 1.0f;
        int64_t row = pairs->rows[pair];
        gate_row(row_of(gate->output, row), row_of(gate->x, row), gate->size, gate->gating, weight);
    }
}

KERNEL(gate_pairs, Gate, token_count, gate_run);

typedef struct {
    Pairs pairs;
    Rows residual;
    Rows sorted;
    Rows x;
    int64_t size;
    int64_t weighs_inputs;
} Combine;

static void combine_run(const void *arguments, int64_t token, int64_t tasks) {
    const Combine *combine = arguments;
    const Pairs *pairs = &combine->pairs;
    int64_t size = combine->size;
    float *residual = row_of(combine->residual, token);
    for (int64_t pair = token * pairs->width; pair < (token + 1) * pairs->width; pair++) {
        if (pairs->ids[pair] < 0) continue;
        int computed = has_matrix(pairs, pair);
        const float *output = computed ? row_of(combine->sorted, pairs->rows[pair]) : row_of(combine->x, token);
        float weight = combine->weighs_inputs && computed ? 1.0f : pairs->weights[pair];
        for (int64_t column = 0; column < size; column++) residual[column] += weight * output[column];
    }
}

KERNEL(combine_pairs, Combine, token_count, combine_run);
