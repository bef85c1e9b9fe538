// The passes between matrix products. A task is a run of tokens.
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
        float *output = row_of(norm->output, token);
        const float *x = row_of(norm->x, token);
        if (norm->centers) center(output, x, norm->width);
        rms_norm(output, norm->centers ? output : x, norm->weight, norm->width, norm->eps);
    }
}

const Kernel norm = {norm_count, norm_run};

typedef struct {
    Rows output;
    Rows x;
    int64_t tokens;
    int64_t width;
} Swiglu;

static int64_t swiglu_count(const void *arguments, int64_t threads) {
    const Swiglu *swiglu = arguments;
    return token_tasks(swiglu->tokens, swiglu->width);
}

static void swiglu_run(const void *arguments, int64_t task, int64_t tasks) {
    const Swiglu *swiglu = arguments;
    int64_t width = swiglu->width;
    int64_t end = part_start(swiglu->tokens, task + 1, tasks);
    for (int64_t token = part_start(swiglu->tokens, task, tasks); token < end; token++) {
        gate_row(row_of(swiglu->output, token), row_of(swiglu->x, token), width, (Gating){.slope = 1}, 1.0f);
    }
}

const Kernel swiglu = {swiglu_count, swiglu_run};
