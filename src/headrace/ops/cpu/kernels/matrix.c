// Weight matrices: their layout, and the three kernels that know it.
//
// Outputs are cut into panels two vectors wide, and a panel is laid out [input][output], so that a product reads it
// front to back. In bfloat16 the two vectors share their 32-bit lanes, and a shift and a mask widen them.
#include "kernel.h"

#define PANEL (2 * LANES)
#define TILE_ROWS (REGISTERS == 32 ? 12 : 6)  // two accumulators a row, and some registers to spare
#define BLOCK_BYTES (256 << 10)               // the rows that meet each panel in turn should stay in L2
#define MIN_BLOCK_ROWS 48                     // fewer, and reading the weights again costs more than that saves
#define TASKS_PER_THREAD 2                    // each starts its stream of weights cold
#define PAIRED_ROWS 2                         // so few take two panels at once, since two streams draw more from memory
#define PREFETCH_BYTES 2048                   // over a tile's streams

const int64_t panel_width = PANEL;

typedef struct {
    char *data;
    int64_t format;
    int64_t outputs;
    int64_t inputs;
} Matrix;

INLINE int64_t panel_bytes(const Matrix *matrix) { return matrix->inputs * PANEL * format_size(matrix->format); }

// The element for `output` and the first input. That for each next input is PANEL elements on.
INLINE char *locate(const Matrix *matrix, int64_t output) {
    int64_t column = output % PANEL;
    if (matrix->format == BFLOAT16) column = column % LANES * 2 + column / LANES;
    return matrix->data + output / PANEL * panel_bytes(matrix) + column * format_size(matrix->format);
}

INLINE void load_panel_row(Format format, const char *source, Floats *left, Floats *right) {
    if (format == BFLOAT16) {
        Words pairs = (Words)load(source);
        *left = (Floats)(pairs << 16);
        *right = (Floats)(pairs & 0xffff0000);
    } else if (format == FLOAT16) {
        *left = load_float16(source);
        *right = load_float16(source + 2 * LANES);
    } else {
        *left = load(source);
        *right = load(source + 4 * LANES);
    }
}

// Packing: writes `count` plain rows, already in the matrix's format, to the outputs from `first` on.

typedef struct {
    Matrix matrix;
    const char *rows;
    int64_t first;
    int64_t count;
} Pack;

static int64_t pack_count(const void *arguments, int64_t threads) {
    const Pack *pack = arguments;
    return smaller(ceil_div(pack->count, PANEL), threads * TASKS_PER_THREAD);
}

static void pack_run(const void *arguments, int64_t task, int64_t tasks) {
    const Pack *pack = arguments;
    int64_t inputs = pack->matrix.inputs;
    for (int64_t row = part_start(pack->count, task, tasks); row < part_start(pack->count, task + 1, tasks); row++) {
        char *target = locate(&pack->matrix, pack->first + row);
        if (pack->matrix.format == FLOAT32) {
            const float *source = (const float *)pack->rows + row * inputs;
            for (int64_t input = 0; input < inputs; input++) ((float *)target)[input * PANEL] = source[input];
        } else {
            const uint16_t *source = (const uint16_t *)pack->rows + row * inputs;
            for (int64_t input = 0; input < inputs; input++) ((uint16_t *)target)[input * PANEL] = source[input];
        }
    }
}

const Kernel pack = {pack_count, pack_run};

// Embedding: reads outputs back as rows, so that a tied head and embedding are stored once.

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
    const char *panel = locate(matrix, id / PANEL * PANEL);
    for (int64_t input = 0; input < matrix->inputs; input++) {
        Floats halves[2];
        load_panel_row(matrix->format, panel + input * PANEL * format_size(matrix->format), &halves[0], &halves[1]);
        row_of(embed->output, token)[input] = halves[id % PANEL / LANES][id % LANES];
    }
}

const Kernel embed = {embed_count, embed_run};

// The product. Each output is one chain of multiply-adds in the order of the inputs, whatever tile it is in.

typedef struct {
    Rows output;
    Rows x;
    int64_t tokens;
    Matrix matrix;
    const float *bias;
    int64_t adds;  // to what the output holds
} Linear;

typedef struct {
    int64_t token;
    int64_t panel;
    int64_t partner;       // how many panels on the second of a pair lies, or 0
    const char *prefetch;  // moves on by `prefetch_step` bytes for each input
    int64_t prefetch_step;
} Tile;

static void finish_panel(const Linear *linear, int64_t token, int64_t panel, int rows, Floats sums[][2]) {
    for (int half = 0; half < 2; half++) {
        int64_t first = panel * PANEL + half * LANES;
        int64_t count = linear->matrix.outputs - first;
        Floats bias = linear->bias ? load_some(linear->bias + first, count, 0.0f) : splat(0.0f);
        for (int row = 0; row < rows; row++) {
            float *target = row_of(linear->output, token + row) + first;
            Floats result = sums[row][half] + bias;
            store_some(target, count, linear->adds ? load_some(target, count, 0.0f) + result : result);
        }
    }
}

INLINE void multiply_tile(const Linear *linear, Tile tile, int rows, int panels, Format format) {
    const char *weights = locate(&linear->matrix, tile.panel * PANEL);
    int64_t apart = tile.partner * panel_bytes(&linear->matrix);
    const float *x = row_of(linear->x, tile.token);
    int64_t stride = linear->x.stride;
    Floats sums[TILE_ROWS][2];  // the first panel's rows, then the second's
    UNROLL for (int row = 0; row < panels * rows; row++) sums[row][0] = sums[row][1] = splat(0.0f);

    UNROLL_PARTLY for (const float *end = x + linear->matrix.inputs; x < end; x++) {
        UNROLL for (int panel = 0; panel < panels; panel++) {
            Floats left, right;
            load_panel_row(format, weights + panel * apart, &left, &right);
            __builtin_prefetch(tile.prefetch + panel * apart, 0, 2);
            UNROLL for (int row = 0; row < rows; row++) {
                Floats value = splat(x[row * stride]);
                sums[panel * rows + row][0] = multiply_add(value, left, sums[panel * rows + row][0]);
                sums[panel * rows + row][1] = multiply_add(value, right, sums[panel * rows + row][1]);
            }
        }
        weights += PANEL * format_size(format);
        tile.prefetch += tile.prefetch_step;
    }

    Floats results[TILE_ROWS][2];  // a copy, since `sums` stays in registers only while nothing takes its address
    UNROLL for (int row = 0; row < panels * rows; row++) results[row][0] = sums[row][0], results[row][1] = sums[row][1];
    for (int panel = 0; panel < panels; panel++) {
        finish_panel(linear, tile.token, tile.panel + panel * tile.partner, rows, results + panel * rows);
    }
}

INLINE void multiply_rows(const Linear *linear, Tile tile, int rows, Format format) {
#define FEW(n) multiply_tile(linear, tile, n, 1, format)
#define MANY(n) multiply_tile(linear, tile, TILE_ROWS - 6 + n, 1, format)
    if (tile.partner && rows == 1) {
        multiply_tile(linear, tile, 1, 2, format);
    } else if (tile.partner) {
        multiply_tile(linear, tile, PAIRED_ROWS, 2, format);
    } else if (TILE_ROWS == 6 || rows <= 6) {
        WITH_LITERAL_UP_TO_6(rows, FEW)
    } else {
        WITH_LITERAL_UP_TO_6(rows - 6, MANY)
    }
}

static __attribute__((noinline)) void multiply(const Linear *linear, Tile tile, int rows) {
    switch (linear->matrix.format) {
        case BFLOAT16: return multiply_rows(linear, tile, rows, BFLOAT16);
        case FLOAT16: return multiply_rows(linear, tile, rows, FLOAT16);
        default: return multiply_rows(linear, tile, rows, FLOAT32);
    }
}

static int64_t row_blocks(const Linear *linear) {
    int64_t rows = larger(MIN_BLOCK_ROWS, BLOCK_BYTES / (4 * linear->matrix.inputs));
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
    int64_t all_tiles = ceil_div(linear->tokens, TILE_ROWS);
    int64_t first_tile = part_start(all_tiles, task / runs, blocks);
    int64_t tiles = part_start(all_tiles, task / runs + 1, blocks) - first_tile;
    int64_t step = PANEL * format_size(matrix->format) / tiles;

    int64_t end = part_start(panels, task % runs + 1, runs);
    for (int64_t panel = part_start(panels, task % runs, runs); panel < end; panel++) {
        int64_t partner = (panel + panels) * PANEL < matrix->outputs ? panels : 0;
        // A lone tile reads a little ahead of itself. Several take turns at fetching the next panel.
        int64_t lead = tiles > 1 ? panel_bytes(matrix) : PREFETCH_BYTES / (partner ? 2 : 1);
        const char *ahead = locate(matrix, panel * PANEL) + lead;
        for (int64_t index = 0; index < tiles; index++) {
            int64_t token = part_start(linear->tokens, first_tile + index, all_tiles);
            int64_t rows = part_start(linear->tokens, first_tile + index + 1, all_tiles) - token;
            multiply(linear, (Tile){token, panel, partner, ahead + index * step * matrix->inputs, step}, rows);
        }
    }
}

const Kernel linear = {linear_count, linear_run};
