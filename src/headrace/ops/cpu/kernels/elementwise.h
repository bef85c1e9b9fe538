// Inline RMSNorm, activations and RoPE, shared by the kernels.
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

typedef enum { NONE, SILU, GELU, GELU_TANH, QUICK_GELU, RELU, RELU_SQUARED, TANH } Activation;

INLINE Floats sigmoids(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE Floats hyperbolic_tangent(Floats x) {
    Floats square = x * x, series = x * (1.0f + square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315))));
    return choose(square < 0.04f, series, 2.0f * sigmoids(2.0f * x) - 1.0f);  // the second loses its digits near 0
}

// The normal distribution's upper tail is good to 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats gelu(Floats x) {
    Floats size = maximum(x, -x), t = 1.0f / multiply_add(size, splat(0.3275911f * 0.70710678f), splat(1.0f));
    Floats series = splat(1.061405429f);
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    UNROLL for (int term = 0; term < 4; term++) series = multiply_add(series, t, splat(terms[term]));
    return 0.5f * (x + size - size * series * t * exponential(-0.5f * x * x));
}

INLINE Floats activate(Floats x, Activation activation) {
    switch (activation) {
        case SILU: return x / (1.0f + exponential(-x));
        case GELU: return gelu(x);
        case GELU_TANH: return x * sigmoids(1.5957691216f * x * (1.0f + 0.044715f * x * x));
        case QUICK_GELU: return x * sigmoids(1.702f * x);
        case RELU: return maximum(splat(0.0f), x);
        case RELU_SQUARED: return maximum(splat(0.0f), x) * x;
        case TANH: return hyperbolic_tangent(x);
        default: return x;
    }
}

typedef struct {
    double slope;
    double limit;  // 0 is none
    double shift;
    int64_t activation;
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
        Floats gated = activate(gate * (float)gating.slope, gating.activation) * (float)(1 / gating.slope);
        store_some(target + column, width - column, gated * (up + (float)gating.shift));
    }
}

// RoPE. Pair i is the elements i * step and i * step + apart. `sign` is 1, or -1 for the inverse rotation.
INLINE void rope_pairs(float *restrict head, const float *restrict angles, int64_t pairs, int64_t step, int64_t apart,
                       float sign) {
    for (int64_t pair = 0; pair < pairs; pair++) {
        float first = head[pair * step];
        float second = head[pair * step + apart];
        float sine = sign * angles[pairs + pair];
        head[pair * step] = first * angles[pair] - second * sine;
        head[pair * step + apart] = second * angles[pair] + first * sine;
    }
}
