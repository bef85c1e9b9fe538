#pragma once

#include "kernel.h"

INLINE float inverse_root_mean_square(const float *x, int64_t width, float eps) {
    Floats squares = splat(0.0f);
    for (int64_t column = 0; column < width; column += LANES) {
        Floats value = load_some(x + column, width - column, 0.0f);
        squares = multiply_add(value, value, squares);
    }
    return 1.0f / sqrtf(sum_lanes(squares) / width + eps);
}

INLINE void rms_norm(float *target, const float *x, const float *weight, int64_t width, float eps) {
    float scale = inverse_root_mean_square(x, width, eps);
    for (int64_t column = 0; column < width; column++) target[column] = x[column] * scale * weight[column];
}

typedef struct {
    double slope;
    double limit;  // 0 is none
    double shift;
} Gating;

// `x` is the gates and then what they gate, both yet to be multiplied by `weight`.
INLINE void gate_row(float *target, const float *x, int64_t width, Gating gating, float weight) {
    for (int64_t column = 0; column < width; column += LANES) {
        Floats gate = load_some(x + column, width - column, 0.0f) * weight;
        Floats up = load_some(x + width + column, width - column, 0.0f) * weight;
        if (gating.limit) {
            gate = minimum(gate, splat(gating.limit));
            up = maximum(minimum(up, splat(gating.limit)), splat(-gating.limit));
        }
        Floats gated = gate / (1.0f + exponential(gate * -(float)gating.slope));
        store_some(target + column, width - column, gated * (up + (float)gating.shift));
    }
}

// Pair i is the elements i * step and i * step + apart. `way` is 1, or -1 to turn back.
INLINE void turn_pairs(float *restrict head, const float *restrict angles, int64_t pairs, int64_t step, int64_t apart,
                       float way) {
    for (int64_t pair = 0; pair < pairs; pair++) {
        float first = head[pair * step];
        float second = head[pair * step + apart];
        float sine = way * angles[pairs + pair];
        head[pair * step] = first * angles[pair] - second * sine;
        head[pair * step + apart] = second * angles[pair] + first * sine;
    }
}
