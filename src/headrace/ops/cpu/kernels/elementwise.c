// Norms, activations and mean pooling. A task is a run of tokens.
#include "elementwise.h"

#define TASK_ELEMENTS 8192  // less work than this is done sooner than it is handed over

INLINE int64_t token_tasks(int64_t tokens, int64_t width) {
    return smaller(tokens, ceil_div(tokens * width, TASK_ELEMENTS));
}

typedef struct {
    Rows output;
    Rows x;
    const float *weight;
    double eps;
    int64_t centers;
    const float *bias;
    int64_t adds;  // to the output
    int64_t tokens;
    int64_t width;
} Norm;

static int64_t norm_count(const void *arguments, int64_t threads) {
    const Norm *norm = arguments;
    return token_tasks(norm->tokens, norm->width);
}

static void center(float *target, const float *x, int64_t width) {
    Floats sums = splat(0.0f);
    for (int64_t column = 0; column < width; column += LANES) sums += load_some(x + column, width - column, 0.0f);
    float mean = sum_lanes(sums) / width;
    for (int64_t column = 0; column < width; column++) target[column] = x[column] - mean;
}

static void norm_run(const void *arguments, int64_t task, int64_t tasks) {
    const Norm *norm = arguments;
    int64_t end = part_start(norm->tokens, task + 1, tasks);
    for (int64_t token = part_start(norm->tokens, task, tasks); token < end; token++) {
        float normed[norm->adds ? norm->width : 1], *target = row_of(norm->output, token);
        float *output = norm->adds ? normed : target;
        const float *x = row_of(norm->x, token);
        if (norm->centers) center(output, x, norm->width);
        rms_norm(output, norm->centers ? output : x, norm->weight, norm->width, norm->eps);
        for (int64_t column = 0; norm->bias && column < norm->width; column++) output[column] += norm->bias[column];
        for (int64_t column = 0; norm->adds && column < norm->width; column++) target[column] += output[column];
    }
}

KERNEL(norm, Norm, norm_count, norm_run);

typedef struct {
    Rows output;
    Rows x;
    int64_t tokens;
    int64_t width;
    int64_t activation;
    int64_t gated;
} Activate;

static int64_t activate_count(const void *arguments, int64_t threads) {
    const Activate *pass = arguments;
    return token_tasks(pass->tokens, pass->width);
}

static void activate_run(const void *arguments, int64_t task, int64_t tasks) {
    const Activate *pass = arguments;
    int64_t width = pass->width, end = part_start(pass->tokens, task + 1, tasks);
    for (int64_t token = part_start(pass->tokens, task, tasks); token < end; token++) {
        float *output = row_of(pass->output, token), *x = row_of(pass->x, token);
        if (pass->gated) gate_row(output, x, width, (Gating){.slope = 1, .activation = pass->activation}, 1.0f);
        for (int64_t at = 0; !pass->gated && at < width; at += LANES) {
            store_some(output + at, width - at, activate(load_some(x + at, width - at, 0.0f), pass->activation));
        }
    }
}

KERNEL(activate_rows, Activate, activate_count, activate_run);

typedef struct {
    Rows output;
    int64_t rows;
    int64_t width;
    Rows x;
    const int64_t *lasts;
    const int64_t *positions;
} Average;

static int64_t average_count(const void *arguments, int64_t threads) { return ((const Average *)arguments)->rows; }

static void average_run(const void *arguments, int64_t row, int64_t tasks) {
    const Average *average = arguments;
    int64_t last = average->lasts[row], length = average->positions[last] + 1;
    float *output = row_of(average->output, row);
    memset(output, 0, 4 * average->width);
    for (int64_t token = last + 1 - length; token <= last; token++) {
        const float *x = row_of(average->x, token);
        for (int64_t column = 0; column < average->width; column++) output[column] += x[column];
    }
    for (int64_t column = 0; column < average->width; column++) output[column] /= length;
}

KERNEL(average, Average, average_count, average_run);
