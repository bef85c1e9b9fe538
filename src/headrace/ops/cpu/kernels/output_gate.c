// The output gate of attention and Gated DeltaNet, with an optional RMSNorm. A task is one token.
#include "elementwise.h"

typedef struct {
    Rows x;
    Heads gates;
    int64_t tokens;
    int64_t parts;  // of a token's gates
    int64_t part_size;
    const float *weight;  // of a norm, if there is one
    double eps;
    int64_t head_size;
    int64_t swish;
} Gate;

static int64_t gate_count(const void *arguments, int64_t threads) { return ((const Gate *)arguments)->tokens; }

static void gate_run(const void *arguments, int64_t token, int64_t tasks) {
    const Gate *gate = arguments;
    int64_t size = gate->part_size;
    for (int64_t part = 0; part < gate->parts; part++) {
        float *x = row_of(gate->x, token) + part * size;
        for (int64_t at = 0; gate->weight && at < size; at += gate->head_size) {
            rms_norm(x + at, x + at, gate->weight, gate->head_size, gate->eps);
        }
        for (int64_t at = 0; at < size; at += LANES) {
            Floats gates = load_some(head_of(gate->gates, token, part) + at, size - at, 0.0f);
            Floats factors = gate->swish ? activate(gates, SILU) : sigmoids(gates);
            store_some(x + at, size - at, load_some(x + at, size - at, 0.0f) * factors);
        }
    }
}

KERNEL(gate_heads, Gate, gate_count, gate_run);
