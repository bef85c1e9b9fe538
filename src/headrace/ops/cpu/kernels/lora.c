// A product in which each row chooses its matrix from a stack. Neighbours that choose alike are multiplied together.
#include "matrix.h"

#define TASKS_PER_THREAD 2

typedef struct {
    Linear all;
    const int32_t *ids;     // counted from 1; a row with 0 is left alone
    const int32_t *places;  // where each id's row lies, or null if they are in order
} Chosen;

INLINE int64_t place_of(const Chosen *chosen, int64_t row) { return chosen->places ? chosen->places[row] : row; }

// A task is a block of rows and, if rows are few, a run of panels.
static int64_t chosen_count(const void *arguments, int64_t threads) {
    int64_t rows = ((const Chosen *)arguments)->all.tokens;
    return rows < threads ? rows * ceil_div(threads, rows) : smaller(rows, threads * TASKS_PER_THREAD);
}

static void chosen_run(const void *arguments, int64_t task, int64_t tasks) {
    const Chosen *chosen = arguments;
    int64_t rows = chosen->all.tokens, blocks = smaller(rows, tasks), parts = tasks / blocks;
    int64_t end = part_start(rows, task / parts + 1, blocks);
    for (int64_t row = part_start(rows, task / parts, blocks), run; row < end; row += run) {
        int32_t id = chosen->ids[row];
        run = 1;
        if (!id) continue;
        int64_t place = place_of(chosen, row);
        while (row + run < end && chosen->ids[row + run] == id && place_of(chosen, row + run) == place + run) run++;
        Linear own = chosen->all;
        own.output.data = row_of(own.output, place);
        own.x.data = row_of(own.x, place);
        own.tokens = run;
        own.matrix = stacked(own.matrix, id - 1);
        linear_part(&own, task % parts, parts);
    }
}

const Kernel chosen_linear = {chosen_count, chosen_run};
