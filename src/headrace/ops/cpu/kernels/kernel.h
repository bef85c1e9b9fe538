// A kernel is a number of independent tasks. Its arguments are a struct of 8-byte fields, which Python fills by name.
#pragma once

#include "vector.h"

#define ARGUMENT_WORDS 63

typedef struct {
    int64_t (*count)(const void *arguments, int64_t threads);
    void (*run)(const void *arguments, int64_t task, int64_t tasks);
} Kernel;

typedef struct {
    const Kernel *kernel;
    int64_t arguments[ARGUMENT_WORDS];
} Call;

// Exports a kernel. structs.py finds its struct here, whose fields are pointers, int64_t, double or such structs.
#define KERNEL(name, Arguments, count, run)                                                        \
    _Static_assert(sizeof(Arguments) <= ARGUMENT_WORDS * sizeof(int64_t), "raise ARGUMENT_WORDS"); \
    const Kernel name = {count, run}

// A float32 tensor of two axes.
typedef struct {
    float *data;
    int64_t stride;
} Rows;

INLINE float *row_of(Rows rows, int64_t index) { return rows.data + index * rows.stride; }

// A float32 tensor of [tokens, heads, elements].
typedef struct {
    float *data;
    int64_t stride;
    int64_t head_stride;
} Heads;

INLINE float *head_of(Heads heads, int64_t token, int64_t head) {
    return heads.data + token * heads.stride + head * heads.head_stride;
}

// Where part `index` begins, when `size` things are cut into `parts` that differ by at most one.
INLINE int64_t part_start(int64_t size, int64_t index, int64_t parts) { return size * index / parts; }

// Calls BODY(n) with the literal n that equals `count`, so that a tile's accumulators become registers.
#define WITH_LITERAL_UP_TO_6(count, BODY) \
    switch (count) {                      \
        case 1: BODY(1); break;           \
        case 2: BODY(2); break;           \
        case 3: BODY(3); break;           \
        case 4: BODY(4); break;           \
        case 5: BODY(5); break;           \
        default: BODY(6); break;          \
    }
