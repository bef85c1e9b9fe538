// The GEMM of 8-bit and 4-bit weights on integer dot products (VNNI, AVX2 or NEON's), with inputs rounded to int8 in
// blocks. A block's sum is exact, and blocks are added in the order of K, so no result depends on its tile.
#include "gemm.h"

#define TASKS_PER_THREAD 2
#define FEWEST_TASK_INPUTS 16384  // fewer are not worth another thread
#define STEPS (INPUT_BLOCK / DOT_INPUTS)

const int64_t input_block = INTEGER_DOT ? INPUT_BLOCK : 0;

// A row of these stands in for a row of floats. ops.py knows its size.
typedef struct {
    int8_t codes[INPUT_BLOCK];
    float scale;
    float sum;     // of the rounded inputs, which a zero point multiplies
    int32_t bias;  // what undoes `code_bias`
} InputBlock;
_Static_assert(sizeof(InputBlock) == 11 * sizeof(float), "see BLOCK_FLOATS");

// Plain AVX2 saves an instruction by summing in each half of a lane, where a block of 4-bit integers just fits.
INLINE int sums_halves(Format format) { return LANES == 8 && !INT8_BIAS && format == INT4; }

// To each lane it adds four products of bytes. `weights` are stored int8 codes, or else are from 0 to 24.
INLINE Ints dot(Ints sum, Ints weights, Ints x, Format format) {
#if LANES == 16 && INT8_BIAS
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
#elif LANES == 8 && INT8_BIAS
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)x);
#elif LANES == 16 && INTEGER_DOT
    __m512i w = (__m512i)weights, inputs = (__m512i)x;
    if (format == INT8) {  // the first factor is unsigned, so its sign moves to the second
        inputs = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(w), _mm512_setzero_si512(), inputs);
        w = _mm512_abs_epi8(w);
    }
    return sum + (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16(w, inputs), _mm512_set1_epi16(1));
#elif LANES == 8
    __m256i w = (__m256i)weights, inputs = (__m256i)x;
    if (sums_halves(format)) return (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16(w, inputs));
    if (format == INT8) inputs = _mm256_sign_epi8(inputs, w), w = _mm256_abs_epi8(w);
    return sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(w, inputs), _mm256_set1_epi16(1));
#elif INTEGER_DOT
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
#else
    __builtin_trap();
#endif
}

// Each e2m1 code becomes twice its value plus 12.
INLINE Ints from_float4(Ints codes) {
    Words table;
    const uint32_t words[] = {0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608};
    UNROLL for (int lane = 0; lane < LANES; lane++) table[lane] = words[lane % 4];
#if LANES == 16 && INTEGER_DOT
    return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif LANES == 8
    return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif INTEGER_DOT
    return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
    return (Ints)table;
#endif
}

INLINE Ints load_codes(const char *source, int half, Format format) {
    if (format == INT8) return (Ints)load(source + half * sizeof(Ints));
    Ints codes = (Ints)((Words)load(source) >> 4 * half & 0x0f0f0f0f);
    return format == FLOAT4 ? from_float4(codes) : codes;
}

// What the codes of `load_codes` have more than the values that they stand for, apart from any zero point.
INLINE int32_t code_bias(const Matrix *matrix) {
    return matrix->format == INT8 ? INT8_BIAS : matrix->format == FLOAT4 ? 12 : matrix->zeros ? 0 : 8;
}

INLINE const InputBlock *in_row(const InputBlock *first, int row, int64_t stride) {
    return (const InputBlock *)((const float *)first + row * stride);
}

// The exact sums of one block. `x` is the first row's, and the second panel's weights lie `apart` bytes on.
INLINE void multiply_block(Ints dots[][2], const InputBlock *x, int64_t stride, const char *weights, int64_t apart,
                           int rows, int panels, Format format) {
    UNROLL for (int at = 0; at < panels * rows; at++) {
        dots[at][0] = dots[at][1] = (sums_halves(format) ? 0 : in_row(x, at % rows, stride)->bias) - (Ints){0};
    }
    _Pragma("GCC unroll 2") for (int step = 0; step < STEPS; step++, weights += DOT_INPUTS * input_bytes(format)) {
        UNROLL for (int panel = 0; panel < panels; panel++) {
            const char *source = weights + panel * apart;
            Ints low = load_codes(source, 0, format), high = load_codes(source, 1, format);
            UNROLL for (int row = 0; row < rows; row++) {
                Ints four = ((const int32_t *)in_row(x, row, stride)->codes)[step] - (Ints){0};
                Ints *own = dots[panel * rows + row];
                own[0] = dot(own[0], low, four, format);
                own[1] = dot(own[1], high, four, format);
            }
        }
    }
    if (!sums_halves(format)) return;
    UNROLL for (int at = 0; at < 2 * panels * rows; at++) {
        Ints *sum = &dots[at / 2][at % 2];
        *sum = ((Ints)((Words)*sum << 16) >> 16) + (*sum >> 16) + in_row(x, at / 2 % rows, stride)->bias;
    }
}

// Scales a block's sums for one panel, and adds them to its totals.
INLINE void add_block(Floats totals[][2], Ints dots[][2], const InputBlock *x, int64_t stride, int rows,
                      const Dequant *dequant, int has_zeros) {
    UNROLL for (int row = 0; row < rows; row++) {
        const InputBlock *own = in_row(x, row, stride);
        UNROLL for (int half = 0; half < 2; half++) {
            Floats total = totals[row][half], scales = splat(own->scale);
            if (dequant) scales *= dequant->scales[half];
            if (has_zeros) total = multiply_add(splat(own->sum), dequant->offsets[half], total);
            totals[row][half] = multiply_add(__builtin_convertvector(dots[row][half], Floats), scales, total);
        }
    }
}

// Its offsets count only where there are zero points.
static __attribute__((noinline)) void load_group(Dequant *dequant, const Matrix *matrix, int64_t panel, int64_t group) {
    *dequant = stored_dequant(matrix, panel, group, INT8);
    if (matrix->format == FLOAT4) dequant->scales[0] *= 0.5f, dequant->scales[1] *= 0.5f;
}

INLINE void integer_tile(const Linear *linear, Tile tile, int rows, int panels, Format format) {
    const Matrix *matrix = &linear->matrix;
    int64_t apart = tile.partner * panel_bytes(matrix), stride = linear->x.stride;
    int scales_blocks = format != INT8 || !scales_sums(matrix);
    const InputBlock *x = (const InputBlock *)row_of(linear->x, tile.token);
    Floats totals[INTEGER_ROWS][2];  // the first panel's rows, then the second's
    UNROLL for (int at = 0; at < panels * rows; at++) totals[at][0] = totals[at][1] = splat(0.0f);
    Dequant dequants[2];

    for (int64_t input = 0, group = 0; input < matrix->inputs; input += INPUT_BLOCK, x++) {
        if (scales_blocks && input == group * matrix->group) {
            for (int panel = 0; panel < panels; panel++) {
                load_group(&dequants[panel], matrix, tile.panel + panel * tile.partner, group);
            }
            group++;
        }
        for (int64_t line = 0; line < INPUT_BLOCK * tile.prefetch_step; line += 64) {
            const char *ahead = tile.prefetch + input * tile.prefetch_step + line;
            UNROLL for (int panel = 0; panel < panels; panel++) __builtin_prefetch(ahead + panel * apart, 0, 2);
        }
        Ints dots[INTEGER_ROWS][2];
        multiply_block(dots, x, stride, tile.weights + input * input_bytes(format), apart, rows, panels, format);
        // The totals stay in memory, or GCC would rather spill the integer sums.
        __asm__ volatile("" ::"r"(totals) : "memory");
        UNROLL for (int at = 0; at < panels * rows; at += rows) {
            if (!scales_blocks) {
                add_block(totals + at, dots + at, x, stride, rows, NULL, 0);
            } else if (format != FLOAT4 && matrix->zeros) {
                add_block(totals + at, dots + at, x, stride, rows, &dequants[at / rows], 1);
            } else {
                add_block(totals + at, dots + at, x, stride, rows, &dequants[at / rows], 0);
            }
        }
    }
    for (int panel = 0; panel < panels; panel++) {
        finish_panel(linear, tile.token, tile.panel + panel * tile.partner, rows, totals + panel * rows);
    }
}

INLINE void integer_rows(const Linear *linear, Tile tile, int rows, Format format) {
#define ALONE(n) integer_tile(linear, tile, n < INTEGER_ROWS ? n : INTEGER_ROWS, 1, format)
    if (tile.partner) {
        rows == 1 ? integer_tile(linear, tile, 1, 2, format) : integer_tile(linear, tile, PAIRED_ROWS, 2, format);
    } else {
        WITH_LITERAL_UP_TO_6(rows, ALONE)
    }
}

void integer_gemm(const Linear *linear, Tile tile, int rows) {
    if (!INTEGER_DOT) return;
    switch (linear->matrix.format) {
        case INT8: return integer_rows(linear, tile, rows, INT8);
        case INT4: return integer_rows(linear, tile, rows, INT4);
        default: return integer_rows(linear, tile, rows, FLOAT4);
    }
}

// Rounds each row of `x` to a row of blocks, as quant.py's `quantize` does.
typedef struct {
    Rows blocks;
    Rows x;
    int64_t tokens;
    Matrix matrix;  // that they are for
} QuantizeInputs;

static void quantize_block(InputBlock *block, const float *x, int32_t bias) {
    // Compared as integers, a NaN is the largest. So it reaches the scale, and from there every output of the token.
    union { int32_t bits; float value; } peak = {0};
    for (int at = 0; at < INPUT_BLOCK; at++) {
        int32_t magnitude = ((const int32_t *)x)[at] & 0x7fffffff;
        peak.bits = magnitude > peak.bits ? magnitude : peak.bits;
    }
    float scale = peak.value / 127 == 0 ? 1 : peak.value / 127;
    int32_t sum = 0;
    for (int at = 0; at < INPUT_BLOCK; at += LANES) {
        const float rounder = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits
        Floats steps = maximum(minimum(load(x + at) / scale, splat(127.0f)), splat(-127.0f));
        Ints codes = (Ints)(steps + rounder) - (Ints)splat(rounder);
        Bytes bytes = __builtin_convertvector(codes, Bytes);
        memcpy(block->codes + at, &bytes, sizeof bytes);
    }
    for (int at = 0; at < INPUT_BLOCK; at++) sum += block->codes[at];
    block->scale = scale;
    block->sum = scale * sum;
    block->bias = -bias * sum;
}

static int64_t quantize_count(const void *arguments, int64_t threads) {
    const QuantizeInputs *all = arguments;
    return smaller(ceil_div(all->tokens * all->matrix.inputs, FEWEST_TASK_INPUTS), threads * TASKS_PER_THREAD);
}

static void quantize_run(const void *arguments, int64_t task, int64_t tasks) {
    const QuantizeInputs *all = arguments;
    int64_t end = part_start(all->tokens, task + 1, tasks);
    for (int64_t token = part_start(all->tokens, task, tasks); token < end; token++) {
        InputBlock *blocks = (InputBlock *)row_of(all->blocks, token);
        for (int64_t block = 0; block < all->matrix.inputs / INPUT_BLOCK; block++) {
            quantize_block(blocks + block, row_of(all->x, token) + block * INPUT_BLOCK, code_bias(&all->matrix));
        }
    }
}

KERNEL(quantize_inputs, QuantizeInputs, quantize_count, quantize_run);
