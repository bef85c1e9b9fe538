// The LoRA GEMM: each row has its own matrix of a stack. Adjacent rows with the same id are multiplied together.
#include "matrix.h"

#define TASKS_PER_THREAD 2

typedef struct {
    Linear all;
    const int32_t *ids;      // counted from 1; a row with 0 is left alone
    const int32_t *row_map;  // where each id's row lies, or null if they are in order
} Lora;

INLINE int64_t mapped_row(const Lora *lora, int64_t row) { return lora->row_map ? lora->row_map[row] : row; }

// A task is a block of rows and, if rows are few, a run of panels.
static int64_t lora_count(const void *arguments, int64_t threads) {
    int64_t rows = ((const Lora *)arguments)->all.tokens;
    return rows < threads ? rows * ceil_div(threads, rows) : smaller(rows, threads * TASKS_PER_THREAD);
}

static void lora_run(const void *arguments, int64_t task, int64_t tasks) {
    const Lora *lora = arguments;
    int64_t rows = lora->all.tokens, blocks = smaller(rows, tasks), parts = tasks / blocks;
    int64_t end = part_start(rows, task / parts + 1, blocks);
    for (int64_t row = part_start(rows, task / parts, blocks), run; row < end; row += run) {
        int32_t id = lora->ids[row];
        run = 1;
        if (!id) continue;
        int64_t mapped = mapped_row(lora, row);
        while (row + run < end && lora->ids[row + run] == id && mapped_row(lora, row + run) == mapped + run) run++;
        Linear own = lora->all;
        own.output.data = row_of(own.output, mapped);
        own.x.data = row_of(own.x, mapped);
        own.tokens = run;
        own.matrix = stacked(own.matrix, id - 1);
        linear_part(&own, task % parts, parts);
    }
}

KERNEL(lora_linear, Lora, lora_count, lora_run);
