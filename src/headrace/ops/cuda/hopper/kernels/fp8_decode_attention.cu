// Attention of short rows over an FP8 paged cache, at the speed of reading it.
//
// A block takes one KV head of one row, or with few rows a split of its keys, and the block's warps take turns at runs
// of 16 keys, each through a pipeline of its own. A sum may go in any order, so a thread takes whole pieces of a key,
// and converts each byte once. Scores are Q Kᵀ and the output is Vᵀ Pᵀ, so that the first GEMM leaves P as the second
// takes it.
//
// queries and output [T, KV_HEADS * GROUP, HEAD]. keys and values [pages, KV_HEADS, PAGE, HEAD].

#include "ptx.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int RUN = 16;                    // keys
constexpr int Q_TILES = QUERIES / 8;       // a thread's queries are lane / 4 + 8 r
constexpr int K_PIECES = HEAD / 64;        // of 16 bytes, that a thread has of a key
constexpr int V_WORDS = HEAD > 64 ? 4 : 2; // in a piece of a value
constexpr int V_PIECES = HEAD / 32 / V_WORDS;
constexpr int SHORTEST_SPLIT = 4 * WARPS * RUN;
constexpr float LOWEST = -1e30f;  // a finite start for the maximum, so that a fully masked run makes no NaN

template <int WORDS> struct alignas(4 * WORDS) Piece { u32 words[WORDS]; };

// A lane reads the keys lane / 4 + 8 j, and the values 2 (lane % 4) + j % 2 + 8 (j / 2). Rows are swizzled for that.
struct Stage {
    u8 k[RUN * HEAD], v[RUN * HEAD];

    static int key_at(int key, int byte) { return key * HEAD + (byte ^ (key & 1) * 64 % HEAD); }
    static int value_at(int key, int byte) { return key * HEAD + (byte ^ (key & 6) * 16 % HEAD); }
};

union alignas(16) WarpShared {
    Stage stages[STAGES];
    struct {
        float weighted[QUERIES][HEAD + 4];
        float2 sums[QUERIES];
    } result;
};
static_assert(WARPS * sizeof(WarpShared) <= SHARED_BYTES);

// Softmax states in memory, as softmax.py lays them out.
struct Partials {
    float2 *sums;
    float *vectors;
};

// The online softmax of one query, in base 2, for four elements of its output.
struct State {
    float best = LOWEST, total = 0;
    float4 weighted = {};

    void merge(float2 sums, float4 other) {
        float most = fmaxf(best, sums.x), own = fast_exp2(best - most), share = fast_exp2(sums.x - most);
        best = most;
        total = total * own + sums.y * share;
        weighted = {weighted.x * own + other.x * share, weighted.y * own + other.y * share,
                    weighted.z * own + other.z * share, weighted.w * own + other.w * share};
    }
    void merge(Partials partials, int first, int stride, int count, int element) {
#pragma unroll 8
        for (int i = 0; i < count; i++) {
            i64 index = first + i * stride;
            merge(__ldcg(partials.sums + index), __ldcg((const float4 *)(partials.vectors + index * HEAD + element)));
        }
    }
};

// What cascade.py has already folded of a row.
struct Prefix {
    int length = 0, parts = 0, splits = 0, first_query = 0;

    Prefix() = default;
    Prefix(const i64 *starts, const i64 *live_groups, int whole_length, int offset) {
        int groups = *live_groups, tiles = max(ceil_div(starts[groups] * GROUP, PREFIX_QUERIES), max(groups, 1));
        int blocks = whole_length / PREFIX_KEYS;
        splits = min(max(PREFIX_BUDGET / tiles, 1), PREFIX_MOST_SPLITS);
        parts = ceil_div(blocks, max(ceil_div(blocks, splits), PREFIX_FEWEST_BLOCKS));
        length = blocks * PREFIX_KEYS;
        first_query = offset * GROUP;
    }
};

struct Row {
    int start, queries, position, kv_head;
    int first_key, key_end;  // no other key may affect the result

    i64 head(int query) const { return (i64(start + query / GROUP) * KV_HEADS + kv_head) * GROUP + query % GROUP; }
    int first_visible(int query) const {
        if (WINDOW == 0) return 0;
        int own = position + query / GROUP;
        return CHUNKED ? own - own % max(WINDOW, 1) : max(own - WINDOW + 1, 0);
    }
};

// Two codes to float16, which holds them exactly.
u32 from_fp8(u32 codes) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(codes)));
    return pair;
}

u32 pack_float16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// d[16, 8] += a[16, 16] b[16, 8], in float16.
void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

// One warp's queries, and their softmax over its runs.
struct Warp {
    int lane = threadIdx.x % 32;
    u32 q[Q_TILES][HEAD / 8];
    float scales[Q_TILES], best[Q_TILES], total[Q_TILES];
    int first[Q_TILES], last[Q_TILES];  // the keys that they see
    float o[Q_TILES][HEAD / 16][4] = {};

    // A power of two brings each query into float16's range, and is undone in its scale.
    void load_queries(const u16 *queries, const Row &row, const i64 *ahead, float scale) {
#pragma unroll
        for (int r = 0; r < Q_TILES; r++) {
            int query = min(lane / 4 + 8 * r, row.queries - 1);
            const u16 *source = queries + row.head(query) * HEAD + lane % 4 * 16;
            float values[HEAD / 4], peak = 1e-30f;
#pragma unroll
            for (int i = 0; i < HEAD / 4; i += 8) {
                Piece<4> piece = *(const Piece<4> *)(source + i / 16 * 64 + i % 16);
#pragma unroll
                for (int j = 0; j < 8; j++) {
                    values[i + j] = to_float(piece.words[j / 2] >> j % 2 * 16);
                    peak = fmaxf(peak, fabsf(values[i + j]));
                }
            }
            float unit = __uint_as_float(__float_as_uint(quad_max(peak)) & 0x7F800000) / 256, gain = 1 / unit;
#pragma unroll
            for (int i = 0; i < HEAD / 8; i++) q[r][i] = pack_float16(values[2 * i] * gain, values[2 * i + 1] * gain);
            scales[r] = scale * unit;
            best[r] = LOWEST;
            total[r] = 0;
            first[r] = max(row.first_visible(query), row.first_key);
            last[r] = row.position + query / GROUP + (ahead ? int(ahead[row.start + query / GROUP]) : 0);
        }
    }

    // The run from key `start` on. Keys out of reach become zeros, since they may be NaN.
    void copy(Stage &stage, const u8 *keys, const u8 *values, int start, const Row &row) const {
#pragma unroll
        for (int first = 0; first < RUN * HEAD; first += 32 * 16) {
            u32 at = first + 16 * lane, key = at / HEAD, byte = at % HEAD;
            bool real = start + key - row.first_key < u32(row.key_end - row.first_key);
            copy_async(stage.k + Stage::key_at(key, byte), keys + at, real);
            copy_async(stage.v + Stage::value_at(key, byte), values + at, real);
        }
    }

    int element(int piece) const { return 4 * V_WORDS * (8 * piece + lane / 4); }

    void fold(const Stage &stage, int start) {
        float s[2][4] = {};
#pragma unroll
        for (int piece = 0; piece < K_PIECES; piece++) {
            const u8 *source = stage.k + Stage::key_at(lane / 4, 64 * piece + lane % 4 * 16);
            Piece<4> k[2] = {*(const Piece<4> *)source, *(const Piece<4> *)(source + 8 * HEAD)};
#pragma unroll
            for (int i = 0; i < 8; i++) {
                int at = 8 * piece + i / 2 * 2;
                u32 codes = k[i % 2].words[i / 2];
                const u32 *upper = q[Q_TILES - 1];
                mma(s[i % 2], q[0][at], upper[at], q[0][at + 1], upper[at + 1], from_fp8(codes), from_fp8(codes >> 16));
            }
        }
        u32 p[Q_TILES][2];
#pragma unroll
        for (int r = 0; r < Q_TILES; r++) update_softmax(r, s, p[r], start + lane % 4 * 2);
#pragma unroll
        for (int piece = 0; piece < V_PIECES; piece++) {
            const u8 *source = stage.v + Stage::value_at(lane % 4 * 2, element(piece));
            Piece<V_WORDS> v[4];
#pragma unroll
            for (int j = 0; j < 4; j++) v[j] = *(const Piece<V_WORDS> *)(source + (j % 2 + j / 2 * 8) * HEAD);
#pragma unroll
            for (int i = 0; i < 2 * V_WORDS; i++) {  // two elements at a time, each paired over neighbouring keys
                u32 bytes = i % 2 ? 0x7362 : 0x5140;
                u32 early = __byte_perm(v[0].words[i / 2], v[1].words[i / 2], bytes);
                u32 late = __byte_perm(v[2].words[i / 2], v[3].words[i / 2], bytes);
                u32 a[4] = {from_fp8(early), from_fp8(early >> 16), from_fp8(late), from_fp8(late >> 16)};
#pragma unroll
                for (int r = 0; r < Q_TILES; r++)
                    mma(o[r][2 * V_WORDS * piece + i], a[0], a[1], a[2], a[3], p[r][0], p[r][1]);
            }
        }
    }

    // Turns a query's four scores, from `key` on, into the weights `p`.
    void update_softmax(int r, const float (&s)[2][4], u32 (&p)[2], int key) {
        float x[4], most = best[r];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            x[i] = s[i / 2][2 * r + i % 2] * scales[r];
            if (CAP > 0) x[i] = CAP * LOG2_E * (2 * sigmoid(x[i] * (2 / (CAP ? CAP : 1) / LOG2_E)) - 1);
            int own = key + i / 2 * 8 + i % 2;
            if (own > last[r] || (WINDOW && own < first[r])) x[i] = -__int_as_float(0x7F800000);
            most = fmaxf(most, x[i]);
        }
        most = quad_max(most);
        if (__any_sync(ALL_LANES, most != best[r])) {
            float decay = fast_exp2(best[r] - most), decays[2];
            best[r] = most;
            total[r] *= decay;
#pragma unroll
            for (int c = 0; c < 2; c++) decays[c] = __shfl_sync(ALL_LANES, decay, 4 * (lane % 4 * 2 + c));
#pragma unroll
            for (int i = 0; i < HEAD / 4; i++) o[r][i / 4][i % 4] *= decays[i % 2];
        }
#pragma unroll
        for (int i = 0; i < 4; i++) total[r] += x[i] = fast_exp2(x[i] - most);
        p[0] = pack_float16(x[0], x[1]);
        p[1] = pack_float16(x[2], x[3]);
    }

    void store(WarpShared &shared, int queries) {
#pragma unroll
        for (int r = 0; r < Q_TILES; r++) {
            total[r] += __shfl_xor_sync(ALL_LANES, total[r], 1);
            total[r] += __shfl_xor_sync(ALL_LANES, total[r], 2);
            shared.result.sums[lane / 4 + 8 * r] = {best[r], total[r]};
#pragma unroll
            for (int i = 0; i < HEAD / 16; i++) {
                int word = i / 2, c = i % 2, query = 8 * r + lane % 4 * 2 + c;
                const float *low = o[r][2 * word], *high = o[r][2 * word + 1];
                float *target = shared.result.weighted[query] + element(word / V_WORDS) + word % V_WORDS * 4;
                if (query < queries) *(float4 *)target = {low[c], low[2 + c], high[c], high[2 + c]};
            }
        }
    }
};

// Blocks are numbered by row, then split, then KV head, and the rows with the most keys come first.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) fp8_decode_attention(
    u16 *output, const u16 *queries, const float *sinks, float scale, const u8 *keys, const u8 *values,
    const float *cache_scales, const int *table, int table_stride, const i64 *slots, const i64 *starts,
    const i64 *positions, const i64 *ahead, const i64 *order, const i64 *live_rows, const i64 *group_starts,
    const i64 *live_groups, const i64 *prefix_lengths, const i64 *prefix_offsets, float2 *prefix_sums,
    float *prefix_vectors, float2 *split_sums, float *split_vectors, int *arrivals) {
    extern __shared__ __align__(16) u8 memory[];
    WarpShared *shared = (WarpShared *)memory;
    int rows = *live_rows, splits = min(max(BUDGET / max(rows, 1), 1), MOST_SPLITS);
    int rank = blockIdx.x / KV_HEADS / splits, split = blockIdx.x / KV_HEADS % splits;
    int number = order[rank < rows ? rank : 0], start = starts[number], tokens = starts[number + 1] - start;
    if (rank >= rows || tokens == 0 || tokens * GROUP > QUERIES) return pdl_wait();

    Row row{start, tokens * GROUP, int(positions[start]), int(blockIdx.x % KV_HEADS)};
    Prefix prefix;
    if (prefix_sums) prefix = Prefix(group_starts, live_groups, prefix_lengths[number], prefix_offsets[number]);
    row.first_key = WINDOW ? row.first_visible(0) : prefix.length;
    row.key_end = row.position + tokens;
    int base = row.first_key / RUN * RUN;
    int span = max(ceil_div(row.key_end - base, splits * WARPS * RUN) * WARPS * RUN, SHORTEST_SPLIT);
    int used_splits = max(ceil_div(row.key_end - base, span), 1);
    if (split >= used_splits) return pdl_wait();

    int warp_number = warp_index(), end = min(base + (split + 1) * span, row.key_end);
    int next = base + split * span + warp_number * RUN;  // the first key of the next run to copy
    const int *pages = table + slots[start] * table_stride;
    auto page_of = [&](int key) { return key < end ? pages[key / PAGE] : 0; };
    int next_page = page_of(next);
    float2 gains = cache_scales ? ((const float2 *)cache_scales)[row.kv_head] : float2{1, 1};
    pdl_wait();

    Warp warp;
    WarpShared &own = shared[warp_number];
    auto copy_next = [&](Stage &stage) {
        i64 offset = ((i64(next_page) * KV_HEADS + row.kv_head) * PAGE + next % PAGE) * HEAD;
        next_page = page_of(next + WARPS * RUN);
        if (next < end) warp.copy(stage, keys + offset, values + offset, next, row);
        asm volatile("cp.async.commit_group;" ::: "memory");
        next += WARPS * RUN;
    };
    int key = next;
#pragma unroll
    for (Stage &stage : own.stages) copy_next(stage);
    warp.load_queries(queries, row, ahead, scale * LOG2_E * gains.x);
    for (int stage = 0; key < end; key += WARPS * RUN, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
        __syncwarp();
        warp.fold(own.stages[stage], key);
        __syncwarp();
        copy_next(own.stages[stage]);
    }
    warp.store(own, row.queries);
    __syncthreads();

    // From here on a thread has four elements of one query.
    auto for_each_piece = [&](auto work) {
        for (int i = 4 * threadIdx.x; i < row.queries * HEAD; i += 4 * THREADS) work(i / HEAD, i % HEAD);
    };
    auto of_warps = [&](int query, int element) {
        State state;
#pragma unroll
        for (int w = 0; w < WARPS; w++)
            state.merge(shared[w].result.sums[query], *(float4 *)&shared[w].result.weighted[query][element]);
        return state;
    };
    int first_partial = (row.kv_head * BUDGET + rank * splits) * QUERIES;
    if (used_splits > 1) {  // each split leaves its state in memory, and whichever arrives last merges them all
        for_each_piece([&](int query, int element) {
            State state = of_warps(query, element);
            i64 index = first_partial + split * QUERIES + query;
            split_sums[index] = {state.best, state.total};
            *(float4 *)(split_vectors + index * HEAD + element) = state.weighted;
        });
        __threadfence();
        __syncthreads();
        int *arrival = arrivals + rank * KV_HEADS + row.kv_head;
        if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrival, 1) == used_splits - 1)) return;
        __threadfence();
        if (threadIdx.x == 0) *arrival = 0;
    }
    for_each_piece([&](int query, int element) {
        State state;
        if (used_splits > 1) {
            state.merge({split_sums, split_vectors}, first_partial + query, QUERIES, used_splits, element);
        } else {
            state = of_warps(query, element);
        }
        int first_part = (prefix.first_query + query) * prefix.splits * KV_HEADS + row.kv_head;
        state.merge({prefix_sums, prefix_vectors}, first_part, KV_HEADS, prefix.parts, element);
        if (sinks) state.total += fast_exp2(fmaf(sinks[row.kv_head * GROUP + query % GROUP], LOG2_E, -state.best));
        float share = gains.y / fmaxf(state.total, 1e-30f);
        float4 sum = state.weighted;
        *(uint2 *)(output + row.head(query) * HEAD + element) = {pack(sum.x * share, sum.y * share),
                                                                 pack(sum.z * share, sum.w * share)};
    });
}
