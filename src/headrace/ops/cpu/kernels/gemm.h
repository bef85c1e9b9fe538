// What the GEMM's floating-point and integer tiles share.
#pragma once

#include "matrix.h"

#define PAIRED_ROWS 2                           // so few rows take two panels at once: two streams get more bandwidth
#define INTEGER_ROWS (REGISTERS == 32 ? 6 : 4)  // in a tile; two integer sums a row, and registers to unpack codes

typedef struct {
    int64_t token;
    int64_t panel;
    int64_t partner;       // how many panels on the second of a pair lies, or 0
    const char *prefetch;  // moves on by `prefetch_step` bytes for each input
    int64_t prefetch_step;
    const char *weights;  // the panel's, or their dequantised copy
} Tile;

// Scales the sums of a tile's rows, adds the bias, and stores them.
void finish_panel(const Linear *linear, int64_t token, int64_t panel, int rows, Floats sums[][2]);

void integer_gemm(const Linear *linear, Tile tile, int rows);
