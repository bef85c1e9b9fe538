// GEMM: output[M, N] = x[M, K] @ matrix[N, K]^T, where M is `tokens`, N is `outputs` and K is `inputs`.
// Each output is one chain of multiply-adds in the order of K, whatever tile it is in.
#include <stdlib.h>

#include "gemm.h"

#define TILE_ROWS (REGISTERS == 32 ? 12 : 6)  // two accumulators a row, and some registers to spare
#define BLOCK_BYTES (256 << 10)               // the rows that meet each panel in turn should stay in L2
#define MIN_BLOCK_ROWS 48                     // fewer, and reading the weights again costs more than that saves
#define TASKS_PER_THREAD 2                    // each starts its stream of weights cold
#define PREFETCH_BYTES 2048                   // over a tile's streams

void finish_panel(const Linear *linear, int64_t token, int64_t panel, int rows, Floats sums[][2]) {
    Dequant whole = {.scales = {splat(1.0f), splat(1.0f)}};
    if (scales_sums(&linear->matrix)) whole = stored_dequant(&linear->matrix, panel, 0, linear->matrix.format);
    for (int half = 0; half < 2; half++) {
        int64_t first = panel * PANEL + half * LANES;
        int64_t count = linear->matrix.outputs - first;
        Floats bias = linear->bias ? load_some(linear->bias + first, count, 0.0f) : splat(0.0f);
        for (int row = 0; row < rows; row++) {
            float *target = row_of(linear->output, token + row) + first;
            Floats result = sums[row][half] * whole.scales[half] + bias;
            store_some(target, count, linear->adds ? load_some(target, count, 0.0f) + result : result);
        }
    }
}

INLINE void gemm_tile(const Linear *linear, Tile tile, int rows, int panels, Format format, int dequantizes) {
    const Matrix *matrix = &linear->matrix;
    const char *weights = tile.weights;
    int64_t apart = tile.partner * panel_bytes(matrix);
    const float *x = row_of(linear->x, tile.token), *x_end = x + matrix->inputs;
    int64_t stride = linear->x.stride;
    Floats sums[TILE_ROWS][2];  // the first panel's rows, then the second's
    UNROLL for (int row = 0; row < panels * rows; row++) sums[row][0] = sums[row][1] = splat(0.0f);

    for (int64_t group = 0; x < x_end; group++) {
        Dequant dequants[2];
        UNROLL for (int panel = 0; dequantizes && panel < panels; panel++) {
            dequants[panel] = group_dequant(matrix, tile.panel + panel * tile.partner, group, format);
        }
        const float *end = dequantizes ? x + smaller(matrix->group, x_end - x) : x_end;
        UNROLL_PARTLY for (; x < end; x++) {
            UNROLL for (int panel = 0; panel < panels; panel++) {
                Floats halves[2];
                dequantize_panel_row(format, weights + panel * apart, dequantizes ? &dequants[panel] : NULL, halves);
                __builtin_prefetch(tile.prefetch + panel * apart, 0, 2);
                UNROLL for (int row = 0; row < rows; row++) {
                    Floats value = splat(x[row * stride]);
                    sums[panel * rows + row][0] = multiply_add(value, halves[0], sums[panel * rows + row][0]);
                    sums[panel * rows + row][1] = multiply_add(value, halves[1], sums[panel * rows + row][1]);
                }
            }
            weights += input_bytes(format);
            tile.prefetch += tile.prefetch_step;
        }
    }

    Floats results[TILE_ROWS][2];  // a copy, since `sums` stays in registers only while nothing takes its address
    UNROLL for (int row = 0; row < panels * rows; row++) results[row][0] = sums[row][0], results[row][1] = sums[row][1];
    for (int panel = 0; panel < panels; panel++) {
        finish_panel(linear, tile.token, tile.panel + panel * tile.partner, rows, results + panel * rows);
    }
}

INLINE void gemm_rows(const Linear *linear, Tile tile, int rows, Format format) {
#define FEW(n) gemm_tile(linear, tile, n, 1, format, format >= INT8)
#define MANY(n) gemm_tile(linear, tile, TILE_ROWS - 6 + n, 1, format, 0)
    if (tile.partner && rows == 1 && format_bits(format) == 8 && scales_sums(&linear->matrix)) {
        gemm_tile(linear, tile, 1, 2, format, 0);
    } else if (tile.partner && rows == 1) {
        gemm_tile(linear, tile, 1, 2, format, format >= INT8);
    } else if (tile.partner) {
        gemm_tile(linear, tile, PAIRED_ROWS, 2, format, format >= INT8);
    } else if (format >= INT8) {
        rows == 1 ? FEW(1) : FEW(PAIRED_ROWS);
    } else if (TILE_ROWS == 6 || rows <= 6) {
        WITH_LITERAL_UP_TO_6(rows, FEW)
    } else {
        WITH_LITERAL_UP_TO_6(rows - 6, MANY)
    }
}

static __attribute__((noinline)) void gemm(const Linear *linear, Tile tile, int rows, Format format) {
    switch (format) {
        case BFLOAT16: return gemm_rows(linear, tile, rows, BFLOAT16);
        case FLOAT16: return gemm_rows(linear, tile, rows, FLOAT16);
        default: return gemm_rows(linear, tile, rows, FLOAT32);
    }
}

#define WITH_LITERAL_CODE(format, BODY)   \
    switch (format) {                     \
        case INT8: BODY(INT8); break;     \
        case FLOAT8: BODY(FLOAT8); break; \
        case INT4: BODY(INT4); break;     \
        default: BODY(FLOAT4); break;     \
    }

// For up to PAIRED_ROWS rows. More share the work of dequantising: see `dequantize_panel`.
static __attribute__((noinline)) void gemm_quantized(const Linear *linear, Tile tile, int rows) {
#define MULTIPLY(code) gemm_rows(linear, tile, rows, code)
    WITH_LITERAL_CODE(linear->matrix.format, MULTIPLY)
}

INLINE void dequantize_panel(const Matrix *matrix, int64_t panel, float *target, Format format) {
    for (int64_t first = 0; first < matrix->inputs; first += matrix->group) {
        Dequant dequant = group_dequant(matrix, panel, first / matrix->group, format);
        const char *source = panel_of(matrix, panel);
        for (int64_t input = first, end = smaller(first + matrix->group, matrix->inputs); input < end; input++) {
            Floats halves[2];
            dequantize_panel_row(format, source + input * input_bytes(format), &dequant, halves);
            store(target + input * PANEL, halves[0]);
            store(target + input * PANEL + LANES, halves[1]);
        }
    }
}

// A tile's stores go to as many pages as it has rows, and would hold up the next tile.
INLINE void prefetch_outputs(const Linear *linear, Tile tile, int64_t rows) {
    for (int64_t row = 0; row < rows; row++) {
        const float *target = row_of(linear->output, tile.token + row) + tile.panel * PANEL;
        UNROLL for (int line = 0; line < PANEL; line += 16) __builtin_prefetch(target + line, 1, 3);
    }
}

static int64_t row_blocks(const Linear *linear) {
    int64_t rows = larger(MIN_BLOCK_ROWS, BLOCK_BYTES / ((linear->matrix.integer ? 2 : 4) * linear->matrix.inputs));
    return ceil_div(linear->tokens, rows);
}

// How many panels tasks are made of. Any after those are their partners.
static int64_t leading_panels(const Linear *linear) {
    return ceil_div(linear->matrix.outputs, linear->tokens <= PAIRED_ROWS ? 2 * PANEL : PANEL);
}

// A task is a block of rows and a run of panels.
static int64_t linear_count(const void *arguments, int64_t threads) {
    const Linear *linear = arguments;
    return row_blocks(linear) * smaller(leading_panels(linear), threads * TASKS_PER_THREAD);
}

static void linear_run(const void *arguments, int64_t task, int64_t tasks) {
    const Linear *linear = arguments;
    const Matrix *matrix = &linear->matrix;
    int64_t blocks = row_blocks(linear);
    int64_t runs = tasks / blocks;
    int64_t panels = leading_panels(linear);
    int64_t all_tiles = ceil_div(linear->tokens, matrix->integer ? INTEGER_ROWS : TILE_ROWS);
    int64_t first_tile = part_start(all_tiles, task / runs, blocks);
    int64_t tiles = part_start(all_tiles, task / runs + 1, blocks) - first_tile;
    int64_t step = input_bytes(matrix->format) / tiles;
    int dequantizes = matrix->format >= INT8 && !matrix->integer && linear->tokens > PAIRED_ROWS;
    float *dequantized = dequantizes ? aligned_alloc(4 * PANEL, 4 * PANEL * matrix->inputs) : NULL;

    int64_t end = part_start(panels, task % runs + 1, runs);
    for (int64_t panel = part_start(panels, task % runs, runs); panel < end; panel++) {
        int64_t partner = (panel + panels) * PANEL < matrix->outputs ? panels : 0;
        // A lone tile reads a little ahead of itself. Several take turns at fetching the next panel.
        int64_t lead = tiles > 1 ? panel_bytes(matrix) : PREFETCH_BYTES / (partner ? 2 : 1);
        const char *ahead = panel_of(matrix, panel) + lead;
        const char *weights = dequantizes ? (char *)dequantized : panel_of(matrix, panel);
#define DEQUANTIZE(code) dequantize_panel(matrix, panel, dequantized, code)
        if (dequantizes) WITH_LITERAL_CODE(matrix->format, DEQUANTIZE)
        for (int64_t index = 0; index < tiles; index++) {
            int64_t token = part_start(linear->tokens, first_tile + index, all_tiles);
            int64_t rows = part_start(linear->tokens, first_tile + index + 1, all_tiles) - token;
            Tile tile = {token, panel, partner, ahead + index * step * matrix->inputs, step, weights};
            if (tiles > 1) prefetch_outputs(linear, tile, rows);
            if (matrix->integer) {
                integer_gemm(linear, tile, rows);
            } else if (matrix->format >= INT8 && !dequantizes) {
                gemm_quantized(linear, tile, rows);
            } else {
                gemm(linear, tile, rows, dequantizes ? FLOAT32 : matrix->format);
            }
        }
    }
    free(dequantized);
}

KERNEL(linear, Linear, linear_count, linear_run);

void linear_part(const Linear *linear, int64_t part, int64_t parts) {
    for (int64_t block = 0, blocks = row_blocks(linear); block < blocks; block++) {
        linear_run(linear, block * parts + part, blocks * parts);
    }
}

// A task is one head, whose inputs lie `head_stride` after the last one's.
typedef struct {
    Linear first;
    int64_t head_stride;
    int64_t heads;
} ByHead;

static int64_t by_head_count(const void *arguments, int64_t threads) { return ((const ByHead *)arguments)->heads; }

static void by_head_run(const void *arguments, int64_t head, int64_t tasks) {
    const ByHead *by_head = arguments;
    Linear own = by_head->first;
    own.output.data += head * own.matrix.outputs;
    own.x.data += head * by_head->head_stride;
    own.matrix = stacked(own.matrix, head);
    linear_part(&own, 0, 1);
}

KERNEL(linear_by_head, ByHead, by_head_count, by_head_run);
