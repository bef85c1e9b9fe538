// The packed layout of weight matrices, and their dequantisation.
//
// Outputs are cut into panels two vectors wide, and a panel is laid out [input][output], so that a GEMM reads it
// front to back. In bfloat16 the two vectors share their 32-bit lanes, and in 4 bits their bytes. Scales and zero
// points are matrices of the same kind, with a group in place of each input.
//
// For integer dot products a panel is [input / 4][output][input % 4], so that a lane holds four inputs of one output.
#pragma once

#include "kernel.h"

#define PANEL (2 * LANES)
#define DOT_INPUTS 4
#define INPUT_BLOCK 32  // the inputs that share a scale

#if defined(__AVX512BW__) || LANES == 8 || defined(__ARM_FEATURE_DOTPROD)
#define INTEGER_DOT 1
#else
#define INTEGER_DOT 0
#endif

#if (LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__))
#define INT8_BIAS 128  // VNNI takes unsigned weights, so each is stored with this added
#else
#define INT8_BIAS 0
#endif

typedef struct {
    char *data;
    int64_t format;
    int64_t outputs;
    int64_t inputs;
    char *scales;  // these are for the formats of 8 bits or fewer
    char *zeros;   // may be null
    int64_t scale_format;
    int64_t group;
    int64_t integer;  // it is laid out for integer dot products, and its inputs come from `quantize_inputs`
} Matrix;

typedef struct {
    Rows output;
    Rows x;
    int64_t tokens;
    Matrix matrix;
    const float *bias;
    int64_t adds;  // to what the output holds
} Linear;

// Computes all rows of the GEMM for one of `parts` runs of its panels.
void linear_part(const Linear *linear, int64_t part, int64_t parts);

INLINE int64_t input_bytes(Format format) { return PANEL * format_bits(format) / 8; }
INLINE int64_t panel_bytes(const Matrix *matrix) { return matrix->inputs * input_bytes(matrix->format); }
INLINE char *panel_of(const Matrix *matrix, int64_t panel) { return matrix->data + panel * panel_bytes(matrix); }
INLINE int64_t table_bytes(const Matrix *matrix) {
    return ceil_div(matrix->inputs, matrix->group) * input_bytes(matrix->scale_format);
}

// One matrix of a stack.
INLINE Matrix stacked(Matrix matrix, int64_t index) {
    int64_t panels = index * ceil_div(matrix.outputs, PANEL);
    matrix.data = panel_of(&matrix, panels);
    if (matrix.scales) matrix.scales += panels * table_bytes(&matrix);
    if (matrix.zeros) matrix.zeros += panels * table_bytes(&matrix);
    return matrix;
}

// The small floats come out divided by `code_factor`.
INLINE void load_panel_row(Format format, const char *source, Floats vectors[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        if (format == BFLOAT16) {
            Words pairs = (Words)load(source);
            vectors[half] = (Floats)(half ? pairs & 0xffff0000 : pairs << 16);
        } else if (format == FLOAT16) {
            vectors[half] = load_float16(source + half * 2 * LANES);
        } else if (format == INT8) {
            vectors[half] = __builtin_convertvector(load_bytes_as_ints(source + half * LANES), Floats);
        } else if (format == FLOAT8) {
            vectors[half] = load_small_float8(source + half * LANES);
        } else if (format == INT4) {
            vectors[half] = __builtin_convertvector(load_bytes_as_ints(source) >> 4 * half & 15, Floats);
        } else if (format == FLOAT4) {
            Halves codes = load_bytes_as_halves(source) >> 4 * half;
            vectors[half] = from_float16((codes & 8) << 12 | (codes & 7) << 9);
        } else {
            vectors[half] = load(source + half * 4 * LANES);
        }
    }
}

INLINE float code_factor(Format format) { return format == FLOAT8 ? FLOAT8_FACTOR : format == FLOAT4 ? 0x1p14f : 1.0f; }

// For one group of one panel: a weight is its code * scale + offset.
typedef struct {
    Floats scales[2];
    Floats offsets[2];
} Dequant;

INLINE Dequant stored_dequant(const Matrix *matrix, int64_t panel, int64_t group, Format format) {
    int64_t offset = panel * table_bytes(matrix) + group * input_bytes(matrix->scale_format);
    Dequant dequant = {.offsets = {splat(format == INT4 ? 8.0f : 0.0f), splat(format == INT4 ? 8.0f : 0.0f)}};
    Format scale_format = smaller(matrix->scale_format, BFLOAT16);  // which spares the compiler the other formats
    load_panel_row(scale_format, matrix->scales + offset, dequant.scales);
    if (matrix->zeros) load_panel_row(scale_format, matrix->zeros + offset, dequant.offsets);
    UNROLL for (int half = 0; half < 2; half++) {
        dequant.offsets[half] *= -dequant.scales[half];
        dequant.scales[half] *= code_factor(format);
    }
    return dequant;
}

// With one scale for an output and no zero point, it is the sum that is scaled, and not each weight.
INLINE int scales_sums(const Matrix *matrix) {
    return format_bits(matrix->format) == 8 && !matrix->zeros && matrix->group >= matrix->inputs;
}

INLINE Dequant group_dequant(const Matrix *matrix, int64_t panel, int64_t group, Format format) {
    if (scales_sums(matrix)) return (Dequant){.scales = {splat(1.0f), splat(1.0f)}};
    return stored_dequant(matrix, panel, group, format);
}

// With no `dequant`, codes are taken as they are.
INLINE void dequantize_panel_row(Format format, const char *source, const Dequant *dequant, Floats weights[2]) {
    load_panel_row(format, source, weights);
    if (!dequant) return;
    UNROLL for (int half = 0; half < 2; half++) {
        weights[half] = multiply_add(weights[half], dequant->scales[half], dequant->offsets[half]);
    }
}
