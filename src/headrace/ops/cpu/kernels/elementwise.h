#pragma once

#include "kernel.h"

INLINE void rms_norm(float *target, const float *x, const float *weight, int64_t width, float eps) {
    Floats squares = splat(0.0f);
    for (int64_t column = 0; column < width; column += LANES) {
        Floats value = load_some(x + column, width - column, 0.0f);
        squares = multiply_add(value, value, squares);
    }
    float scale = 1.0f / sqrtf(sum_lanes(squares) / width + eps);
    for (int64_t column = 0; column < width; column++) target[column] = x[column] * scale * weight[column];
}
