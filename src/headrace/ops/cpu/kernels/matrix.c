// Packs weights into a matrix, and reads its rows back for the embedding.
#include "matrix.h"

#define TASKS_PER_THREAD 2

const int64_t panel_width = PANEL;

// Packing: writes `count` plain rows, already in the matrix's format, to the outputs from `first` on. A 4-bit code
// comes in a byte of its own.

typedef struct {
    Matrix matrix;
    const char *rows;
    int64_t first;
    int64_t count;
} Pack;

// Tasks are runs of whole panels, since two outputs of a panel can share a byte.
INLINE int64_t touched_panels(const Pack *pack) {
    return ceil_div(pack->first + pack->count, PANEL) - pack->first / PANEL;
}

static int64_t pack_count(const void *arguments, int64_t threads) {
    return smaller(touched_panels(arguments), threads * TASKS_PER_THREAD);
}

static void pack_integer_row(const Matrix *matrix, int64_t output, const uint8_t *source) {
    int64_t column = output % PANEL, shift = column / LANES * 4, step = DOT_INPUTS * input_bytes(matrix->format);
    char *target = panel_of(matrix, output / PANEL) + DOT_INPUTS * (matrix->format == INT8 ? column : column % LANES);
    for (int64_t input = 0; input < matrix->inputs; input += DOT_INPUTS, target += step) {
        uint32_t codes, *word = (uint32_t *)target;
        memcpy(&codes, source + input, sizeof codes);
        if (matrix->format == INT8) {
            *word = codes ^ INT8_BIAS * 0x01010101u;
        } else {
            *word = (*word & ~(0x0f0f0f0fu << shift)) | codes << shift;
        }
    }
}

static void pack_row(const Matrix *matrix, int64_t output, const char *source) {
    if (matrix->integer) return pack_integer_row(matrix, output, (const uint8_t *)source);
    char *panel = panel_of(matrix, output / PANEL);
    int64_t column = output % PANEL, inputs = matrix->inputs;
    if (matrix->format == BFLOAT16) column = column % LANES * 2 + column / LANES;
#define COPY(type) \
    for (int64_t at = 0; at < inputs; at++) ((type *)panel)[at * PANEL + column] = ((const type *)source)[at]
    switch (format_bits(matrix->format)) {
        case 32: COPY(float); break;
        case 16: COPY(uint16_t); break;
        case 8: COPY(uint8_t); break;
        default:
            for (int64_t input = 0, shift = column / LANES * 4; input < inputs; input++) {
                uint8_t *pair = (uint8_t *)panel + input * LANES + column % LANES;
                *pair = (*pair & ~(15 << shift)) | source[input] << shift;
            }
    }
}

static void pack_run(const void *arguments, int64_t task, int64_t tasks) {
    const Pack *pack = arguments;
    int64_t row_bytes = pack->matrix.inputs * larger(format_size(pack->matrix.format), 1);
    int64_t start = (pack->first / PANEL + part_start(touched_panels(pack), task, tasks)) * PANEL;
    int64_t end = (pack->first / PANEL + part_start(touched_panels(pack), task + 1, tasks)) * PANEL;
    for (int64_t output = larger(start, pack->first); output < smaller(end, pack->first + pack->count); output++) {
        pack_row(&pack->matrix, output, pack->rows + (output - pack->first) * row_bytes);
    }
}

KERNEL(pack, Pack, pack_count, pack_run);

// Embedding: reads outputs back as rows, so that a tied head and embedding are stored once. They are never quantised.

typedef struct {
    Rows output;
    Matrix matrix;
    const int32_t *token_ids;
    int64_t tokens;
} Embed;

static int64_t embed_count(const void *arguments, int64_t threads) { return ((const Embed *)arguments)->tokens; }

static void embed_run(const void *arguments, int64_t token, int64_t tasks) {
    const Embed *embed = arguments;
    const Matrix *matrix = &embed->matrix;
    int64_t id = embed->token_ids[token];
    for (int64_t input = 0; input < matrix->inputs; input++) {
        Floats halves[2];
        load_panel_row(matrix->format, panel_of(matrix, id / PANEL) + input * input_bytes(matrix->format), halves);
        row_of(embed->output, token)[input] = halves[id % PANEL / LANES][id % LANES];
    }
}

KERNEL(embed, Embed, embed_count, embed_run);
