// MoE top-k routing. A task is one token.
#include "kernel.h"

#define NO_EXPERT -1

typedef enum { SOFTMAX, SIGMOID, ROOT_SOFTPLUS } Scoring;

typedef struct {
    int32_t *ids;
    float *weights;
    Rows logits;
    int64_t tokens;
    int64_t experts;
    const int64_t *live_tokens;
    const int32_t *token_ids;
    const float *correction_bias;
    const int32_t *table;
    // RoutingRule
    int64_t top_k;
    int64_t scoring;
    int64_t normalizes;
    double scale;
    int64_t groups;
    int64_t kept_groups;
    int64_t group_top;
    int64_t shared;
} Route;

// The first of the best. It is inside the run even if all are NaN.
static int64_t best_of(const float *values, int64_t count) {
    int64_t best = 0;
    for (int64_t index = 1; index < count; index++) best = values[index] > values[best] ? index : best;
    return best;
}

static void score(const Route *route, const float *logits, float *scores) {
    float peak = logits[best_of(logits, route->experts)], total = 0.0f;
    for (int64_t expert = 0; expert < route->experts; expert++) {
        float logit = logits[expert];
        switch (route->scoring) {
            case SOFTMAX: total += scores[expert] = expf(logit - peak); break;
            case SIGMOID: scores[expert] = 1.0f / (1.0f + expf(-logit)); break;
            default: scores[expert] = sqrtf(fmaxf(logit, 0.0f) + log1pf(expf(-fabsf(logit))));
        }
    }
    for (int64_t expert = 0; route->scoring == SOFTMAX && expert < route->experts; expert++) scores[expert] /= total;
}

static void keep_best_groups(const Route *route, float *biased) {
    int64_t size = route->experts / route->groups;
    float group_scores[route->groups];
    for (int64_t group = 0; group < route->groups; group++) {
        float *own = biased + group * size, *best = own + best_of(own, size), top = *best;
        *best = -INFINITY;
        group_scores[group] = route->group_top == 2 ? top + own[best_of(own, size)] : top;
        *best = top;
    }
    for (int64_t group = 0; group < route->groups; group++) {
        int64_t rank = 0;
        for (int64_t other = 0; other < route->groups; other++) {
            rank += group_scores[other] > group_scores[group] ||
                    (group_scores[other] == group_scores[group] && other < group);
        }
        if (rank < route->kept_groups) continue;
        for (int64_t member = 0; member < size; member++) biased[group * size + member] = -INFINITY;
    }
}

static int64_t route_count(const void *arguments, int64_t threads) { return ((const Route *)arguments)->tokens; }

static void route_run(const void *arguments, int64_t token, int64_t tasks) {
    const Route *route = arguments;
    int64_t width = route->top_k + route->shared;
    int32_t *ids = route->ids + token * width;
    float *weights = route->weights + token * width;
    float scores[route->experts], biased[route->experts], total = 0.0f;
    score(route, row_of(route->logits, token), scores);
    for (int64_t expert = 0; expert < route->experts; expert++) {
        biased[expert] = route->correction_bias ? scores[expert] + route->correction_bias[expert] : scores[expert];
    }
    if (route->kept_groups < route->groups) keep_best_groups(route, biased);

    const int32_t *listed = route->table ? route->table + route->token_ids[token] * route->top_k : NULL;
    for (int64_t k = 0; k < route->top_k; k++) {
        ids[k] = listed ? listed[k] : best_of(biased, route->experts);
        biased[ids[k]] = -INFINITY;
        total += weights[k] = scores[ids[k]];
    }
    for (int64_t k = 0; k < width; k++) {
        if (k < route->top_k) {
            weights[k] = weights[k] / (route->normalizes ? total + 1e-20f : 1.0f) * (float)route->scale;
        } else {
            ids[k] = route->experts + k - route->top_k;
            weights[k] = 1.0f;
        }
        if (token >= *route->live_tokens) ids[k] = NO_EXPERT;
    }
}

KERNEL(route, Route, route_count, route_run);
