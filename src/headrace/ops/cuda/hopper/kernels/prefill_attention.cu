// Attention of long rows over the paged cache, scheduled as in FlashAttention-3.
//
// A tile is BLOCK_M queries that share a KV head, numbered token by token. Blocks are persistent, and take tiles from
// a counter. In each, one warp finds tiles and loads their pages by TMA, three load queries, and CONSUMERS warpgroups
// of 64 queries take turns at the tensor cores, so that one's softmax hides under another's GEMMs.
//
// queries [T, HEADS, HEAD_K] and output [T, HEADS, HEAD_V], of which the first KV_HEADS * GROUP heads are computed.
// keys and values [pages, KV_HEADS, PAGE, HEAD_K or HEAD_V]. A row whose slot is negative is left out.

#include "ptx.cuh"
#include "runs.cuh"

constexpr int BLOCK_M = 64 * CONSUMERS;
constexpr int BOX = 16;  // keys in one TMA copy
constexpr int QUERY_LOADERS = 96;
constexpr int L2_BYTES = 24 << 20;  // for the keys and values of the heads that run side by side
constexpr float LOWEST = -1e30f;    // a finite start for the maximum, so that a fully masked block makes no NaN
#define INFINITE __int_as_float(0x7F800000)
constexpr int TURN_BARRIER = 1, OWN_BARRIER = TURN_BARRIER + CONSUMERS;

struct Tile {
    int kv_head;
    int row_start, row_tokens;  // of its row, in the batch; no tokens means that there are no more tiles
    int position;               // of the row's first token
    int first_query;            // in the row
    int first_key, key_end;     // no other key may affect the result

    int base() const { return first_key / BOX * BOX; }
    int blocks() const { return ceil_div(key_end - base(), BLOCK_N); }
    // Queries past the row's end repeat its last one.
    int query(int index) const { return min(first_query + index, row_tokens * GROUP - 1); }
    i64 head(int query) const { return i64(row_start + query / GROUP) * HEADS + kv_head * GROUP + query % GROUP; }

    int first_visible(int query) const {
        if (WINDOW == 0) return 0;
        int own = position + query / GROUP;
        return CHUNKED ? own - own % max(WINDOW, 1) : max(own - WINDOW + 1, 0);
    }
    int last_visible(int query, const i64 *ahead) const {
        if (BIDIRECTIONAL) return position + row_tokens - 1;
        return position + query / GROUP + (ahead ? int(ahead[row_start + query / GROUP]) : 0);
    }
};

// Each matrix is [rows / 8, head size / 64, 8 rows, 128 bytes].
struct Shared {
    u8 q[Q_STAGES][BLOCK_M * HEAD_K * 2];
    u8 k[KV_STAGES][BLOCK_N * HEAD_K * 2];
    u8 v[KV_STAGES][BLOCK_N * HEAD_V * 2];
    Tile tiles[Q_STAGES];
    MBarrier tile_found[Q_STAGES];
    Pipeline<Q_STAGES> q_pipe;
    Pipeline<KV_STAGES> k_pipe, v_pipe;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Batch {
    const i64 *slots, *starts, *positions, *ahead;
    int rows;
};

// Within a row the last tile comes first, since it has the most keys.
Tile find_tile(RunFinder<i64> &finder, int number, const Batch &batch) {
    Run row = finder.find(number, [&](int start, int tokens) {
        bool is_ours = tokens * GROUP > SHORT_QUERIES && batch.slots[start] >= 0;
        return is_ours ? ceil_div(tokens * GROUP, BLOCK_M) * KV_HEADS : 0;
    });
    if (row.length == 0) return {};
    Tile tile{0, row.start, row.length, int(batch.positions[row.start])};
    int tiles = ceil_div(row.length * GROUP, BLOCK_M);
    int together = max(1, min(KV_HEADS, L2_BYTES / (2 * (HEAD_K + HEAD_V)) / (tile.position + row.length)));
    int first_head = row.tile / (tiles * together) * together, index = row.tile - first_head * tiles;
    together = min(together, KV_HEADS - first_head);
    tile.kv_head = first_head + index % together;
    tile.first_query = (tiles - 1 - index / together) * BLOCK_M;
    tile.first_key = tile.first_visible(tile.first_query);
    tile.key_end = tile.last_visible(tile.query(BLOCK_M - 1), batch.ahead) + 1;
    return tile;
}

template <int BYTES>
void load_block(u8 (&buffers)[KV_STAGES][BYTES], Pipeline<KV_STAGES> &pipe, u32 n, const TensorMap &map, int entry) {
    int lane = threadIdx.x % 32;
    pipe.wait_empty(n);
    if (lane == 0) pipe.full(n).arrive_expecting(BYTES);
    __syncwarp();
    u8 *target = buffers[n % KV_STAGES] + lane * (BYTES / BLOCK_N * BOX);
    if (lane < BLOCK_N / BOX) map.load_4d(target, pipe.full(n), 0, entry);
}

void load_pages(Shared &shared, const TensorMap &keys, const TensorMap &values, const int *table, int table_stride,
                const Batch &batch, int *counter) {
    int lane = threadIdx.x % 32;
    RunFinder<i64> finder{batch.starts, batch.rows};
    u32 n = 0;
    for (u32 taken = 0, number = blockIdx.x;; taken++) {
        Tile tile = find_tile(finder, number, batch);
        if (taken == 0) pdl_wait();
        shared.q_pipe.wait_empty(taken);
        if (lane == 0) {
            shared.tiles[taken % Q_STAGES] = tile;
            shared.tile_found[taken % Q_STAGES].arrive();
        }
        if (tile.row_tokens == 0) {
            // Each tile is followed by one draw, so this was the last of all, and the next launch can start from zero.
            if (taken > 0 && lane == 0 && number - gridDim.x == finder.passed - 1) *counter = 0;
            return;
        }

        const int *pages = table + batch.slots[tile.row_start] * table_stride;
        auto entry_of = [&](int block) {  // of this lane's box, in units of 8 keys
            int key = min(tile.base() + block * BLOCK_N + lane * BOX, tile.key_end - 1) / BOX * BOX;
            return (pages[key / PAGE] * KV_HEADS + tile.kv_head) * (PAGE / 8) + key % PAGE / 8;
        };
        int entry = entry_of(0);
        load_block(shared.k, shared.k_pipe, n, keys, entry);
        for (int block = 1; block <= tile.blocks(); block++, n++) {  // keys are needed one block ahead of values
            int next = entry_of(block);
            if (block < tile.blocks()) load_block(shared.k, shared.k_pipe, n + 1, keys, next);
            load_block(shared.v, shared.v_pipe, n, values, entry);
            entry = next;
        }
        if (lane == 0) number = gridDim.x + atomicAdd(counter, 1);
        number = __shfl_sync(ALL_LANES, number, 0);
    }
}

void load_queries(Shared &shared, const u16 *queries) {
    constexpr int PIECES = HEAD_K / 8;  // of 16 bytes, in a head
    for (u32 taken = 0;; taken++) {
        shared.tile_found[taken % Q_STAGES].wait(taken / Q_STAGES % 2);
        Tile tile = shared.tiles[taken % Q_STAGES];
        for (u32 i = threadIdx.x - 32; tile.row_tokens && i < BLOCK_M * PIECES; i += QUERY_LOADERS) {
            u32 row = i / PIECES, piece = i % PIECES;
            int offset = swizzle<128>((row / 8 * (HEAD_K / 64) + piece / 8) * 1024 + row % 8 * 128 + piece % 8 * 16);
            copy_async(shared.q[taken % Q_STAGES] + offset, queries + tile.head(tile.query(row)) * HEAD_K + piece * 8);
        }
        wait_for_copies();
        fence_async_proxy();
        shared.q_pipe.full(taken).arrive();
        if (tile.row_tokens == 0) return;
    }
}

// A thread's share of two queries, in base 2.
struct Softmax {
    int first[2], last[2];  // the keys that they see
    float best[2] = {LOWEST, LOWEST}, total[2] = {0, 0}, decay[2];

    // Turns the scores of the keys from `start` on into weights.
    void update(float (&s)[BLOCK_N / 2], int start, bool masked, float scale) {
        if (CAP > 0) {
#pragma unroll
            for (int i = 0; i < BLOCK_N / 2; i++) s[i] = 2 * sigmoid(s[i] * (2 / (CAP ? CAP : 1) * scale)) - 1;
            scale = CAP;
        }
        scale *= LOG2_E;
        if (masked) {
            start += threadIdx.x % 4 * 2;
#pragma unroll
            for (int i = 0; i < BLOCK_N / 2; i++) {
                int r = i / 2 % 2, column = i / 4 * 8 + i % 2;
                if (column > last[r] - start || (WINDOW && column < first[r] - start)) s[i] = -INFINITE;
            }
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float most = fmaxf(s[2 * r], s[2 * r + 1]);
#pragma unroll
            for (int j = 1; j < BLOCK_N / 8; j++) most = fmaxf(most, fmaxf(s[4 * j + 2 * r], s[4 * j + 2 * r + 1]));
            most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 1));
            most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 2));
            most = fmaxf(best[r], most * scale);
            decay[r] = fast_exp2(best[r] - most);
            best[r] = most;
            total[r] *= decay[r];
        }
#pragma unroll
        for (int i = 0; i < BLOCK_N / 2; i++) {
            s[i] = fast_exp2(fmaf(s[i], scale, -best[i / 2 % 2]));
            total[i / 2 % 2] += s[i];
        }
    }
};

void start_scores(float (&s)[BLOCK_N / 2], const u8 *q, const u8 *k) {
    u64 a = descriptor(q, 16 * HEAD_K), b = descriptor(k, 16 * HEAD_K);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < HEAD_K / 16; i++) mma_scores(s, a + i / 4 * 64 + i % 4 * 2, b + i / 4 * 64 + i % 4 * 2, i > 0);
    wgmma_commit();
}

void start_values(float (&o)[HEAD_V / 2], u32 (&p)[BLOCK_N / 4], const u8 *v) {
    u64 b = descriptor(v, 16 * HEAD_V);
    pin(o);
    pin(p);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < BLOCK_N / 16; i++) mma_values(o, p + 4 * i, b + i * 2 * HEAD_V, 1);
    wgmma_commit();
}

void round_weights(u32 (&p)[BLOCK_N / 4], float (&s)[BLOCK_N / 2]) {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; i++) p[i] = pack(s[2 * i], s[2 * i + 1]);
}

// A value out of reach may be NaN, which a weight of zero would not cancel. Each warpgroup writes the same zeros.
void clear_values(u8 *v, int first, int end, int consumer) {
    constexpr int PIECES = HEAD_V / 8;
    if (first >= end) return;
    for (u32 i = first * PIECES + threadIdx.x % WARPGROUP; i < end * PIECES; i += WARPGROUP) {
        u32 row = i / PIECES, piece = i % PIECES;
        *(uint4 *)(v + (row / 8 * (HEAD_V / 64) + piece / 8) * 1024 + row % 8 * 128 + piece % 8 * 16) = {};
    }
    fence_async_proxy();
    barrier_sync(OWN_BARRIER + consumer, WARPGROUP);
}

// Among four neighbouring lanes, so that each can store 16 bytes.
void transpose_quad(u32 (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        bool upper = threadIdx.x & bit;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (i & bit) continue;
            u32 received = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i + bit], bit);
            words[i] = upper ? received : words[i];
            words[i + bit] = upper ? words[i + bit] : received;
        }
    }
}

void store_output(u16 *output, float (&o)[HEAD_V / 2], Softmax &softmax, const Tile &tile, int index,
                  const float *sinks) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        i64 head = tile.head(tile.query(index + 8 * r));
        float total = softmax.total[r];
        total += __shfl_xor_sync(ALL_LANES, total, 1);
        total += __shfl_xor_sync(ALL_LANES, total, 2);
        if (sinks) total += fast_exp2(fmaf(sinks[head % HEADS], LOG2_E, -softmax.best[r]));
        float share = __fdividef(1.0f, total);
#pragma unroll
        for (int j = 0; j < HEAD_V / 8; j += 4) {
            u32 words[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                words[i] = pack(o[4 * (j + i) + 2 * r] * share, o[4 * (j + i) + 2 * r + 1] * share);
            transpose_quad(words);
            u16 *target = output + head * HEAD_V + 8 * (j + threadIdx.x % 4);
            if (tile.first_query + index + 8 * r < tile.row_tokens * GROUP)
                *(uint4 *)target = {words[0], words[1], words[2], words[3]};
        }
    }
}

void attend(Shared &shared, u16 *output, const i64 *ahead, const float *sinks, float scale) {
    int warp = warp_index() - 4, consumer = warp / 4;
    int index = 16 * warp + threadIdx.x % 32 / 4;  // in the tile, of the first of this thread's queries
    if (consumer == CONSUMERS - 1) barrier_arrive(TURN_BARRIER, 2 * WARPGROUP);
    u32 n = 0;
    for (u32 taken = 0;; taken++, n++) {
        shared.q_pipe.wait_full(taken);
        Tile tile = shared.tiles[taken % Q_STAGES];
        if (__shfl_sync(ALL_LANES, tile.row_tokens, 0) == 0) return;
        const u8 *q = shared.q[taken % Q_STAGES] + consumer * 64 * HEAD_K * 2;
        int start = __shfl_sync(ALL_LANES, tile.base(), 0), key_end = __shfl_sync(ALL_LANES, tile.key_end, 0);

        float s[BLOCK_N / 2], o[HEAD_V / 2] = {};
        u32 p[BLOCK_N / 4];
        shared.k_pipe.wait_full(n);
        start_scores(s, q, shared.k[n % KV_STAGES]);
        Softmax softmax;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            softmax.first[r] = tile.first_visible(tile.query(index + 8 * r));
            softmax.last[r] = tile.last_visible(tile.query(index + 8 * r), ahead);
        }
        // Every query of the warp sees the keys between these two.
        int plain_first = __reduce_max_sync(ALL_LANES, softmax.first[1]);
        int plain_last = __reduce_min_sync(ALL_LANES, softmax.last[0]);
        wgmma_wait<0>();
        pin(s);
        shared.k_pipe.release(n);
        softmax.update(s, start, true, scale);
        round_weights(p, s);
        if (WINDOW) {
            shared.v_pipe.wait_full(n);
            clear_values(shared.v[n % KV_STAGES], 0, tile.first_key - start, consumer);
        }

        for (start += BLOCK_N; start < key_end; start += BLOCK_N, n++) {
            shared.k_pipe.wait_full(n + 1);
            barrier_sync(TURN_BARRIER + consumer, 2 * WARPGROUP);
            start_scores(s, q, shared.k[(n + 1) % KV_STAGES]);
            shared.v_pipe.wait_full(n);
            start_values(o, p, shared.v[n % KV_STAGES]);
            barrier_arrive(TURN_BARRIER + (consumer + 1) % CONSUMERS, 2 * WARPGROUP);
            wgmma_wait<1>();
            pin(s);
            shared.k_pipe.release(n + 1);
            softmax.update(s, start, start + BLOCK_N - 1 > plain_last || (WINDOW && start < plain_first), scale);
            pin(s);
            wgmma_wait<0>();
            pin(o);
            shared.v_pipe.release(n);
            round_weights(p, s);
            if (__any_sync(ALL_LANES, softmax.decay[0] != 1 || softmax.decay[1] != 1)) {
#pragma unroll
                for (int i = 0; i < HEAD_V / 2; i++) o[i] *= softmax.decay[i / 2 % 2];
            }
        }

        shared.q_pipe.release(taken);
        shared.v_pipe.wait_full(n);
        clear_values(shared.v[n % KV_STAGES], key_end - (start - BLOCK_N), BLOCK_N, consumer);
        start_values(o, p, shared.v[n % KV_STAGES]);
        wgmma_wait<0>();
        pin(o);
        shared.v_pipe.release(n);
        store_output(output, o, softmax, tile, index, sinks);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) prefill_attention(
    const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values, u16 *output, const u16 *queries,
    const float *sinks, float scale, const int *table, int table_stride, const i64 *slots, const i64 *starts,
    const i64 *positions, const i64 *ahead, int rows, int *counter) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared &shared = *(Shared *)memory;
    if (threadIdx.x == 0) {
        keys.prefetch();
        values.prefetch();
        for (MBarrier &each : shared.tile_found) each.init(1);
        shared.q_pipe.init(QUERY_LOADERS, 4 * CONSUMERS);
        shared.k_pipe.init(1, 4 * CONSUMERS);
        shared.v_pipe.init(1, 4 * CONSUMERS);
        fence_async_proxy();
    }
    __syncthreads();
    int warp = warp_index();
    if (warp < 4) {
        lower_registers<CONSUMERS == 2 ? 40 : 32>();
        if (warp == 0) {
            Batch batch{slots, starts, positions, ahead, rows};
            load_pages(shared, keys, values, table, table_stride, batch, counter);
        } else {
            load_queries(shared, queries);
        }
    } else {
        raise_registers<CONSUMERS == 2 ? 232 : 160>();
        attend(shared, output, ahead, sinks, scale);
    }
}
