// One GEMM of an MoE layer. A pair is a token and one of its TOP_K experts, and `order` lists the pairs by expert.
//
// The output has a row for each pair. x has one for each token if GATED, and else for each pair. Blocks are persistent,
// and gather and scatter the rows themselves.

#include "gemm_tile.cuh"
#include "runs.cuh"

constexpr int TILES_N = ceil_div(N, BLOCK_N);
constexpr int OUT_N = GATED ? N / 2 : N;
constexpr int X_BYTES = QUANTIZED_X ? K : 2 * K;
constexpr int PRODUCERS = THREADS - CONSUMERS * WARPGROUP;
static_assert(BLOCK_M <= WARPGROUP && (PRODUCERS == 32 || CONSUMERS >= 3));

struct Shared {
    Stage stages[STAGES];
    u8 output[CONSUMERS][ceil_div(STORE_M * OUT_ROW, 1024) * 1024];
    float x_scales[CONSUMERS][BLOCK_M];
    int pairs[CONSUMERS][BLOCK_M];
    Pipeline<STAGES> pipe;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Tile {
    int expert, n;
    int first, count;  // of its pairs, in `order`
};

// Calls `work` with each tile of this block. An expert's pairs are divided evenly among its tiles.
template <class Work> void for_each_tile(const int *starts, Work work) {
    RunFinder<int> finder{starts, EXPERTS};
    for (int number = blockIdx.x;; number += gridDim.x) {
        Run run = finder.find(number, [](int, int pairs) { return ceil_div(pairs, BLOCK_M) * TILES_N; });
        if (run.length == 0) return;
        int tiles = ceil_div(run.length, BLOCK_M), m = run.tile / TILES_N;
        int first = run.length * m / tiles, end = run.length * (m + 1) / tiles;
        work(Tile{run.number, run.tile % TILES_N * BLOCK_N, run.start + first, end - first});
    }
}

u32 x_row(int pair) { return GATED ? u32(pair) / TOP_K : pair; }

// Eight threads copy 128 bytes of a row. Rows past the tile's last pair keep whatever they held.
void produce(Shared &shared, const TensorMap &weights, const u8 *x, const int *order, const int *starts) {
    constexpr int ROWS_AT_ONCE = PRODUCERS / 8, COPIES = BLOCK_M / ROWS_AT_ONCE;
    int thread = threadIdx.x % PRODUCERS;
    u32 step = 0;
    for_each_tile(starts, [&](Tile tile) {
        u32 rows[COPIES];
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            rows[i] = x_row(order[tile.first + min(i * ROWS_AT_ONCE + thread / 8, tile.count - 1)]);
        for (int block = 0; block < K_BLOCKS; block++, step++) {
            Stage &stage = shared.stages[step % STAGES];
            MBarrier &full = shared.pipe.full(step);
            shared.pipe.wait_empty(step);
            if (thread == 0) {
                full.arrive_expecting(sizeof(stage.w));
                stage.load_weights(weights, full, tile.expert, tile.n, block);
            }
#pragma unroll
            for (int box = 0; box < X_ROW / 128; box++) {
                int column = block * X_ROW + box * 128 + thread % 8 * 16;
                bool inside = X_BYTES % X_ROW == 0 || column < X_BYTES;
                const u8 *source = x + (inside ? column : 0);
#pragma unroll
                for (int i = 0; i < COPIES; i++) {
                    int row = i * ROWS_AT_ONCE;
                    u8 *target = stage.x[box] + row / 8 * 1024 + swizzle<128>(row % 8 * 128 + 16 * thread);
                    if (row < tile.count) copy_async(target, source + u64(rows[i]) * X_BYTES, inside);
                }
            }
            full.arrive_after_copies();
        }
    });
    wait_for_copies();
}

// For a tile of at most M pairs.
template <int M>
void compute(Shared &shared, Consumer &consumer, const Tile &tile, const Rows &rows, u16 *output, const float *x_scales,
             const int *order) {
    constexpr int PIECES = OUT_ROW / 16;
    int thread = threadIdx.x % WARPGROUP, warpgroup = consumer.warpgroup;
    int pair = order[tile.first + min(thread, tile.count - 1)];
    float x_scale = QUANTIZED_X ? x_scales[x_row(pair)] : 1;

    Sum sums[M / 2] = {};
    consumer.multiply(sums, rows, 0, K_BLOCKS);

    consumer.sync();  // the last tile's rows have been stored
    if (thread < M) {
        shared.pairs[warpgroup][thread] = pair;
        shared.x_scales[warpgroup][thread] = x_scale;
    }
    int column = (tile.n + 64 * warpgroup) / (GATED ? 2 : 1) + thread % PIECES * 8;
#pragma unroll
    for (int first = 0; first < M; first += STORE_M) {
        consumer.sync();
        write_transposed(shared.output[warpgroup], sums, first, rows, shared.x_scales[warpgroup]);
        consumer.sync();
#pragma unroll
        for (int i = 0; i < ceil_div(STORE_M * PIECES, WARPGROUP); i++) {
            int piece = i * WARPGROUP + thread, row = first + piece / PIECES;
            if (row < min(tile.count, first + STORE_M) && column < OUT_N) {
                *(uint4 *)(output + i64(shared.pairs[warpgroup][row]) * OUT_N + column) =
                    *(const uint4 *)(shared.output[warpgroup] + swizzle<OUT_ROW>(16 * piece));
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) grouped_gemm(
    const __grid_constant__ TensorMap weights, u16 *output, const u8 *x, const Scale *scales, const Scale *zeros,
    const u16 *bias, const float *x_scales, const int *order, const int *starts) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared &shared = *(Shared *)memory;
    if (threadIdx.x == 0) {
        weights.prefetch();
        shared.pipe.init(1 + PRODUCERS, 4 * CONSUMERS);
        fence_async_proxy();
    }
    __syncthreads();
    pdl_wait();
    if (warp_index() >= 4 * CONSUMERS) {
        if (PRODUCERS == WARPGROUP) lower_registers<56>();
        produce(shared, weights, x, order, starts);
    } else {
        if (PRODUCERS == WARPGROUP) raise_registers<CONSUMERS == 3 ? 152 : 104>();
        Consumer consumer{shared.stages, shared.pipe};
        for_each_tile(starts, [&](Tile tile) {
            Rows rows(tile.expert, tile.n, scales, zeros, bias);
            if (SHORT_M < BLOCK_M && tile.count <= SHORT_M) {
                compute<SHORT_M>(shared, consumer, tile, rows, output, x_scales, order);
            } else if (MIDDLE_M < BLOCK_M && tile.count <= MIDDLE_M) {
                compute<MIDDLE_M>(shared, consumer, tile, rows, output, x_scales, order);
            } else {
                compute<BLOCK_M>(shared, consumer, tile, rows, output, x_scales, order);
            }
        });
    }
}
