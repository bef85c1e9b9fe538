// Chooses each token's experts. A task is one token.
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
    const float *correction;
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

static void keep_best_groups(const Route *route, float *merits) {
    int64_t size = route->experts / route->groups;
    float worth[route->groups];
    for (int64_t group = 0; group < route->groups; group++) {
        float *own = merits + group * size, *best = own + best_of(own, size), top = *best;
        *best = -INFINITY;
        worth[group] = route->group_top == 2 ? top + own[best_of(own, size)] : top;
        *best = top;
    }
    for (int64_t group = 0; group < route->groups; group++) {
        int64_t rank = 0;
        for (int64_t other = 0; other < route->groups; other++) {
            rank += worth[other] > worth[group] || (worth[other] == worth[group] && other < group);
        }
        if (rank < route->kept_groups) continue;
        for (int64_t member = 0; member < size; member++) merits[group * size + member] = -INFINITY;
    }
}

static int64_t route_count(const void *arguments, int64_t threads) { return ((const Route *)arguments)->tokens; }

static void route_run(const void *arguments, int64_t token, int64_t tasks) {
    const Route *route = arguments;
    int64_t width = route->top_k + route->shared;
    int32_t *ids = route->ids + token * width;
    float *weights = route->weights + token * width;
    float scores[route->experts], merits[route->experts], total = 0.0f;
    score(route, row_of(route->logits, token), scores);
    for (int64_t expert = 0; expert < route->experts; expert++) {
        merits[expert] = route->correction ? scores[expert] + route->correction[expert] : scores[expert];
    }
    if (route->kept_groups < route->groups) keep_best_groups(route, merits);

    const int32_t *listed = route->table ? route->table + route->token_ids[token] * route->top_k : NULL;
    for (int64_t place = 0; place < route->top_k; place++) {
        ids[place] = listed ? listed[place] : best_of(merits, route->experts);
        merits[ids[place]] = -INFINITY;
        total += weights[place] = scores[ids[place]];
    }
    for (int64_t place = 0; place < width; place++) {
        if (place < route->top_k) {
            weights[place] = weights[place] / (route->normalizes ? total + 1e-20f : 1.0f) * (float)route->scale;
        } else {
            ids[place] = route->experts + place - route->top_k;
            weights[place] = 1.0f;
        }
        if (token >= *route->live_tokens) ids[place] = NO_EXPERT;
    }
}

const Kernel route = {route_count, route_run};
