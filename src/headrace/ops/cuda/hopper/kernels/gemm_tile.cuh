// One tile of output[M, N] = x[M, K] weights[N, K]ᵀ, for the dense and the grouped GEMM.
//
// The weights are wgmma's left operand, which alone can come from registers, and must have 64 rows. So they can be
// dequantised on their way in, and a tile may have as few as 16 tokens. CONSUMERS warpgroups take 64 rows each, and one
// more warp loads. Under GATED, 8 gate rows alternate with their 8 up rows, so that one thread has both.

#include "ptx.cuh"

enum Code { PLAIN = -1, INT8, FP8, INT4, FP4 };  // as in quant.py
enum Activation { NONE, SILU, GELU_TANH = 3 };   // as in activation.py

constexpr int BLOCK_N = 64 * CONSUMERS;
constexpr int W_BITS = CODE == PLAIN ? 16 : CODE < INT4 ? 8 : 4;
constexpr int W_ROW = BLOCK_K * W_BITS / 8;       // bytes of a row in a stage
constexpr int W_BOX = W_ROW < 128 ? W_ROW : 128;  // and in one TMA copy
constexpr int X_ROW = QUANTIZED_X ? BLOCK_K : 2 * BLOCK_K;
constexpr int K_BLOCKS = ceil_div(K, BLOCK_K);
constexpr int GROUPS = CODE == PLAIN ? 0 : ceil_div(K, GROUP);
constexpr bool ROW_SCALES = GROUPS == 1 && W_BITS == 8;  // they apply to the sums
constexpr int OUT_ROW = GATED ? 64 : 128;                // bytes of a token's outputs in one warpgroup
constexpr int OWN_BARRIER = 2;                           // the first warpgroup's

template <bool FIRST, class A, class B> struct Select { using Type = A; };
template <class A, class B> struct Select<false, A, B> { using Type = B; };
using Sum = Select<QUANTIZED_X && CODE == INT8, int, float>::Type;
using Scale = Select<W_BITS == 4, u16, float>::Type;

struct Stage {
    u8 w[W_ROW / W_BOX][BLOCK_N * W_BOX];
    u8 x[X_ROW / 128][BLOCK_M * 128];

    // `weights` is [N / 16, 2, 8 rows, bytes], where the second axis leads to the up rows, or to the next 8 rows.
    void load_weights(const TensorMap &weights, MBarrier &done, int expert, int n, int block) {
        int rows = expert * (N / (GATED ? 8 : 16)) + n / 16;
        for (int box = 0; box < W_ROW / W_BOX; box++) weights.load_4d(w[box], done, block * W_ROW + box * W_BOX, rows);
    }
};

#include "dequantize.cuh"

// What belongs to a thread's two rows of weights.
struct Rows {
    const Scale *scales[2], *zeros[2];
    float row_scales[2], biases[2];

    Rows(int expert, int n, const Scale *all_scales, const Scale *all_zeros, const u16 *bias) {
        int sixteen = min(n / 16 + int(threadIdx.x / 32), N / 16 - 1);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            i64 row = expert * N + 8 * (GATED ? sixteen + r * (N / 16) : 2 * sixteen + r) + threadIdx.x % 32 / 4;
            scales[r] = all_scales + row * GROUPS;
            zeros[r] = all_zeros + row * GROUPS;
            row_scales[r] = ROW_SCALES ? float(*scales[r]) : SUM_GAIN;
            biases[r] = bias ? to_float(bias[row]) : 0;
            constexpr int SECTOR = 32 / sizeof(Scale);
            for (int group = threadIdx.x % 4 * SECTOR; GROUPS > 1 && group < GROUPS; group += 4 * SECTOR) {
                asm volatile("prefetch.global.L2 [%0];" ::"l"(scales[r] + group));
                if (ZEROS) asm volatile("prefetch.global.L2 [%0];" ::"l"(zeros[r] + group));
            }
        }
    }
};

// A warpgroup's end of the pipeline. Each block of the cluster must know when a multicast stage is free.
struct Consumer {
    const Stage *stages;
    Pipeline<STAGES> &pipe;
    int warpgroup = warp_index() / 4;
    u32 step = 0;

    const Stage &acquire() {
        pipe.wait_full(step);
        if (EXPERTS) fence_async_proxy();  // their tokens did not come by TMA
        return stages[step % STAGES];
    }
    void release(u32 done) {
        if (MULTICAST == 1) {
            pipe.release(done);
        } else if (threadIdx.x % 32 < MULTICAST) {
            pipe.empty(done).arrive_at(threadIdx.x % 32);
        }
    }

    // Over those blocks of K.
    template <class T, int SUMS> void multiply(T (&sums)[SUMS], const Rows &rows, int first, int end) {
        pin(sums);
        if constexpr (CODE != PLAIN && !QUANTIZED_X) {
            multiply_dequantized(sums, rows, first, end);
        } else if constexpr (GROUPS > 1) {
            multiply_block_scaled(sums, rows, first, end);
        } else {
            for (int block = first; block < end; block++, step++) {
                start(sums, acquire());
                wgmma_wait<1>();
                if (block > first) release(step - 1);
            }
            wgmma_wait<0>();
            release(step - 1);
        }
        pin(sums);
    }

    template <class T, int SUMS> void start(T (&sums)[SUMS], const Stage &stage) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < X_ROW / 32; i++) {
            u64 a = descriptor(stage.w[i / 4] + warpgroup * 64 * 128, 1024), b = descriptor(stage.x[i / 4], 1024);
            mma(sums, a + i % 4 * 2, b + i % 4 * 2, 1);
        }
        wgmma_commit();
    }

    // The sums are kept in units of the present block's scale, which saves a second set of registers.
    template <class T, int SUMS> void multiply_block_scaled(T (&sums)[SUMS], const Rows &rows, int first, int end) {
        auto scale_of = [&](int r, int block) -> float {
            return block < end ? rows.scales[r][block * BLOCK_K / GROUP] : 1;
        };
        auto nonzero = [](float scale) { return fabsf(scale) < 1e-20f ? 1e-20f : scale; };
        float units[2] = {scale_of(0, first), scale_of(1, first)};
        for (int block = first; block < end; block++, step++) {
            float next[2] = {scale_of(0, block + 1), scale_of(1, block + 1)};
            start(sums, acquire());
            float ratios[2];
#pragma unroll
            for (int r = 0; r < 2; r++) {
                ratios[r] = __fdividef(nonzero(units[r]), nonzero(next[r]));
                units[r] = next[r];
            }
            wgmma_wait<0>();
            pin(sums);
            release(step);
#pragma unroll
            for (int i = 0; i < SUMS; i++) sums[i] *= ratios[i / 2 % 2];
            pin(sums);
        }
    }

    template <class T, int SUMS> void multiply_dequantized(T (&sums)[SUMS], const Rows &rows, int first, int end) {
        RowTables next[2];
        auto load_tables = [&](int block) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                if (!ROW_SCALES) next[r].scales.load(rows.scales[r], block);
                if (ZEROS) next[r].zeros.load(rows.zeros[r], block);
            }
        };
        load_tables(first);
        for (int block = first; block < end; block++, step++) {
            RowTables tables[2] = {next[0], next[1]};
            load_tables(min(block + 1, K_BLOCKS - 1));
            const Stage &stage = acquire();
            u32 a[2][16];  // one is filled while wgmma reads the other
#pragma unroll
            for (int part = 0; part < BLOCK_K / 64; part++) {
                if (part >= 2) wgmma_wait<1>();
                dequantize(a[part % 2], stage, 64 * part, tables);
                pin(a[part % 2]);
                wgmma_fence();
#pragma unroll
                for (int i = 0; i < 4; i++) mma(sums, a[part % 2] + 4 * i, descriptor(stage.x[part], 1024) + 2 * i, 1);
                wgmma_commit();
            }
            wgmma_wait<0>();
            release(step);
        }
    }

    void sync() const { barrier_sync(OWN_BARRIER + warpgroup, WARPGROUP); }
};

float activate(float x) {
    if (ACTIVATION == SILU) return x * sigmoid(SLOPE * x);
    if (ACTIVATION == GELU_TANH) return x * sigmoid(1.5957691216f * x * (1 + 0.044715f * x * x));
    return x;
}

float gate(float x, float up) {
    if (LIMIT > 0) {
        x = x > LIMIT ? LIMIT : x;
        up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;
    }
    return activate(x) * (SHIFT ? up + SHIFT : up);
}

// Scales and activates the sums of STORE_M tokens from `first` on, and writes them to `buffer`, a token in each row.
template <class T, int SUMS>
void write_transposed(u8 *buffer, const T (&sums)[SUMS], int first, const Rows &rows, const float *x_scales) {
    int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    int piece = GATED ? warp : 2 * warp + lane / 8 % 2;
    u32 target = shared_address(buffer + swizzle<OUT_ROW>(lane % 8 * OUT_ROW + 16 * piece));
#pragma unroll
    for (int j = first / 8; j < (first + STORE_M) / 8 && j < SUMS / 4; j++, target += 8 * OUT_ROW) {
        float2 scales = QUANTIZED_X ? *(const float2 *)(x_scales + 8 * j + lane % 4 * 2) : float2{1, 1};
        float v[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            v[i] = fmaf(sums[4 * j + i] * (i % 2 ? scales.y : scales.x), rows.row_scales[i / 2], rows.biases[i / 2]);
        if (GATED) {
            u32 pair = pack(gate(v[0], v[2]), gate(v[1], v[3]));
            asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(target), "r"(pair));
        } else {
            u32 low = pack(activate(v[0]), activate(v[1])), high = pack(activate(v[2]), activate(v[3]));
            asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                         ::"r"(target), "r"(low), "r"(high));
        }
    }
}
