// A linear layer, with its scales, bias, activation and residual.
//
// Blocks are persistent. Those of a cluster either divide one tile's K (SPLITS), or take neighbouring tiles and load
// the tokens once for all (MULTICAST).

#include "gemm_tile.cuh"

constexpr int OWN_M = BLOCK_M / SPLITS;  // the tokens that this block finishes
constexpr int CLUSTER = SPLITS * MULTICAST;
constexpr int GROUP_M = 2048 / BLOCK_M;          // so many tiles in a row share their weights, through L2
constexpr bool MANY_REGISTERS = THREADS == 3 * WARPGROUP;  // which the producer's warpgroup gives up
constexpr int CONSUMERS_BARRIER = 1;

struct Shared {
    union {
        Stage stages[STAGES];
        float4 partials[SPLITS > 1 ? BLOCK_M / 8 : 1][CONSUMERS * WARPGROUP];
    };
    u8 output[CONSUMERS][ceil_div(STORE_M * OUT_ROW, 1024) * 1024];
    float x_scales[CONSUMERS][OWN_M];
    Pipeline<STAGES> pipe;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The tiles of this block, and its part of K.
struct Work {
    static constexpr int TILES_N = ceil_div(N, BLOCK_N * MULTICAST);
    int tiles_m, number = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER;

    bool done() const { return number >= tiles_m * TILES_N; }
    void advance() { number += gridDim.x / CLUSTER; }
    int band_start() const { return number / (GROUP_M * TILES_N) * GROUP_M; }
    int band_height() const { return min(tiles_m - band_start(), GROUP_M); }
    int m() const { return (band_start() + number % (GROUP_M * TILES_N) % band_height()) * BLOCK_M; }
    int n() const { return (number % (GROUP_M * TILES_N) / band_height() * MULTICAST + rank % MULTICAST) * BLOCK_N; }
    int first_block() const { return rank % SPLITS * K_BLOCKS / SPLITS; }
    int end_block() const { return (rank % SPLITS + 1) * K_BLOCKS / SPLITS; }
};

void produce(Shared &shared, Work work, const TensorMap &weights, const TensorMap &x) {
    auto load_weights = [&](u32 step, int n, int block) {
        shared.pipe.full(step).arrive_expecting(sizeof(Stage));
        shared.stages[step % STAGES].load_weights(weights, shared.pipe.full(step), 0, n, block);
    };
    // The first weights are on their way while the kernel before this one still runs.
    u32 early = min(STAGES, work.end_block() - work.first_block()), step = 0;
    for (int i = 0; i < early; i++) load_weights(i, work.n(), work.first_block() + i);
    x.prefetch();
    pdl_wait();
    for (; !work.done(); work.advance()) {
        int m = work.m(), n = work.n();
        for (int block = work.first_block(); block < work.end_block(); block++, step++) {
            if (step >= early) {
                shared.pipe.wait_empty(step);
                load_weights(step, n, block);
            }
            for (int box = 0; box < X_ROW / 128; box++) {
                u8 *target = shared.stages[step % STAGES].x[box];
                int column = block * X_ROW + box * 128, part = work.rank * (BLOCK_M / MULTICAST);
                if (MULTICAST > 1) {
                    x.multicast(target + part * 128, shared.pipe.full(step), column, m + part, MULTICAST);
                } else {
                    x.load(target, shared.pipe.full(step), column, m);
                }
            }
        }
    }
}

// Each block of the cluster adds up one part of the tokens, in the order of the ranks.
void reduce_splits(float (&own)[OWN_M / 2], const Sum (&sums)[BLOCK_M / 2], Shared &shared, int rank) {
    barrier_sync(CONSUMERS_BARRIER, CONSUMERS * WARPGROUP);  // the partial sums take the place of the stages
#pragma unroll
    for (int j = 0; j < BLOCK_M / 8; j++)
        shared.partials[j][threadIdx.x] = make_float4(sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]);
    cluster_arrive();
    cluster_wait();
#pragma unroll
    for (int j = 0; j < OWN_M / 8; j++) {
#pragma unroll
        for (int other = 0; other < SPLITS; other++) {
            float part[4];
            asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                         : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3])
                         : "r"(cluster_address(&shared.partials[rank * (OWN_M / 8) + j][threadIdx.x], other)));
#pragma unroll
            for (int i = 0; i < 4; i++) own[4 * j + i] = other ? own[4 * j + i] + part[i] : part[i];
        }
    }
    cluster_arrive();
}

template <class T, int SUMS>
void store(const T (&sums)[SUMS], Shared &shared, const Consumer &consumer, const Rows &rows, const TensorMap &output,
           int m, int n) {
    bool leader = threadIdx.x % WARPGROUP == 0;
    u8 *buffer = shared.output[consumer.warpgroup];
    int column = (n + 64 * consumer.warpgroup) / (GATED ? 2 : 1);
#pragma unroll
    for (int first = 0; first < 2 * SUMS; first += STORE_M) {
        if (leader) wait_for_stores();
        consumer.sync();
        write_transposed(buffer, sums, first, rows, shared.x_scales[consumer.warpgroup]);
        fence_async_proxy();
        consumer.sync();
        if (leader && ADDS) output.add(buffer, column, m + first);
        if (leader && !ADDS) output.store(buffer, column, m + first);
    }
}

void consume(Shared &shared, Work work, const TensorMap &output, const Scale *scales, const Scale *zeros,
             const u16 *bias, const float *x_scales, int tokens) {
    constexpr int OWN_SCALES = QUANTIZED_X ? ceil_div(OWN_M, WARPGROUP) : 0;
    int thread = threadIdx.x % WARPGROUP;
    if (threadIdx.x == 0) output.prefetch();
    for (Consumer consumer{shared.stages, shared.pipe}; !work.done(); work.advance()) {
        int m = work.m() + work.rank % SPLITS * OWN_M, n = work.n();
        Rows rows(0, n, scales, zeros, bias);
        float own_scales[2];
        if (QUANTIZED_X && consumer.step == 0) pdl_wait();
#pragma unroll
        for (int i = 0; i < OWN_SCALES; i++) own_scales[i] = x_scales[min(m + i * WARPGROUP + thread, tokens - 1)];

        Sum sums[BLOCK_M / 2] = {};
        consumer.multiply(sums, rows, work.first_block(), work.end_block());

#pragma unroll
        for (int i = 0; i < OWN_SCALES; i++) {
            int token = i * WARPGROUP + thread;
            if (token < OWN_M) shared.x_scales[consumer.warpgroup][token] = own_scales[i];
        }
        if (SPLITS > 1) {
            float own[OWN_M / 2];
            reduce_splits(own, sums, shared, work.rank);
            store(own, shared, consumer, rows, output, m, n);
        } else {
            store(sums, shared, consumer, rows, output, m, n);
        }
    }
    // A block's shared memory must outlive every use of it.
    if (MULTICAST > 1) cluster_arrive();
    if (CLUSTER > 1) cluster_wait();
    wait_for_stores();
}

// With SPLITS, there must be a cluster for each tile.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) CLUSTER_DIMS gemm(
    const __grid_constant__ TensorMap output, const __grid_constant__ TensorMap x,
    const __grid_constant__ TensorMap weights, const Scale *scales, const Scale *zeros, const u16 *bias,
    const float *x_scales, int tokens) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared &shared = *(Shared *)memory;
    if (threadIdx.x == CONSUMERS * WARPGROUP) {
        weights.prefetch();
        shared.pipe.init(1, 4 * CONSUMERS * MULTICAST);
        fence_async_proxy();
    }
    if (MULTICAST > 1) {
        cluster_arrive();
        cluster_wait();
    } else {
        __syncthreads();
    }
    Work work{ceil_div(tokens, BLOCK_M)};
    if (warp_index() >= 4 * CONSUMERS) {
        if (MANY_REGISTERS) lower_registers<40>();
        if (threadIdx.x == CONSUMERS * WARPGROUP) produce(shared, work, weights, x);
    } else {
        if (MANY_REGISTERS) raise_registers<232>();
        consume(shared, work, output, scales, zeros, bias, x_scales, tokens);
    }
}
