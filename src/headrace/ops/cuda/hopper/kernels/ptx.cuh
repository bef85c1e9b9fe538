// The instructions of sm_90 that C++ has no words for. HALF names the 16-bit format of the activations.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr int WARPGROUP = 128;  // threads
constexpr float LOG2_E = 1.4426950408889634f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// From a shuffle, so that the compiler knows it to be the same across the warp.
int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// ---- Arithmetic. A u32 holds two 16-bit values.

u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

float to_float(u16 half) {
    float value;
    asm("cvt.f32." HALF " %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

u32 add_pairs(u32 a, u32 b) {
    asm("add." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

u32 subtract_pairs(u32 a, u32 b) {
    asm("sub." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

u32 multiply_pairs(u32 a, u32 b) {
    asm("mul." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// (a & mask) | bits, in one instruction.
u32 and_or(u32 a, u32 mask, u32 bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(a) : "r"(mask), "r"(bits));
    return a;
}

float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

// ---- Synchronisation

// Programmatic dependent launch, by the rule in pdl.py.
void pdl_wait() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
}

void barrier_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
void barrier_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Between a thread's own stores to shared memory, and TMA or wgmma reading them.
void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int REGISTERS>
void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS>
void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// The same place in the shared memory of another block of the cluster.
u32 cluster_address(const void *pointer, int rank) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
    return address;
}

struct MBarrier {
    u64 state;

    void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    void arrive_at(int rank) {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank)) : "memory");
    }
    void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    void arrive_after_copies() {  // this thread's, by `copy_async`
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
    void wait(int parity) {
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// The barriers of a ring of buffers. The n-th item to pass through it lies in buffer n % STAGES.
template <int STAGES> struct Pipeline {
    MBarrier fulls[STAGES], empties[STAGES];

    void init(int producers, int consumers) {
        for (int stage = 0; stage < STAGES; stage++) {
            fulls[stage].init(producers);
            empties[stage].init(consumers);
        }
    }
    MBarrier &full(u32 n) { return fulls[n % STAGES]; }
    MBarrier &empty(u32 n) { return empties[n % STAGES]; }
    void wait_full(u32 n) { full(n).wait(n / STAGES % 2); }
    void wait_empty(u32 n) { empty(n).wait(n / STAGES % 2 ^ 1); }
    void release(u32 n) {  // once for each warp
        if (threadIdx.x % 32 == 0) empty(n).arrive();
    }
};

// ---- Copies

// 16 bytes, or else as many zeros.
void copy_async(void *target, const void *source, bool real = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(target)), "l"(source), "r"(real ? 16 : 0) : "memory");
}

void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

struct alignas(64) TensorMap {
    u64 opaque[16];

    void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

    void load(void *target, MBarrier &done, int x, int y) const {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %4}], [%2];"
                     ::"r"(shared_address(target)), "l"(this), "r"(shared_address(&done)), "r"(x), "r"(y) : "memory");
    }
    // To the same place, and the same barrier, in each of the cluster's first `blocks` blocks.
    void multicast(void *target, MBarrier &done, int x, int y, int blocks) const {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1, {%3, %4}], [%2], %5;"
                     ::"r"(shared_address(target)), "l"(this), "r"(shared_address(&done)), "r"(x), "r"(y),
                     "h"(u16((1 << blocks) - 1)) : "memory");
    }
    // The box spans the two middle axes.
    void load_4d(void *target, MBarrier &done, int x, int w) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %5, %5, %4}], [%2];"
                     ::"r"(shared_address(target)), "l"(this), "r"(shared_address(&done)), "r"(x), "r"(w), "r"(0)
                     : "memory");
    }
    void store(const void *source, int x, int y) const {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                     "cp.async.bulk.commit_group;" ::"l"(this), "r"(shared_address(source)), "r"(x), "r"(y) : "memory");
    }
    void add(const void *source, int x, int y) const {
        asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%2, %3}], [%1];"
                     "cp.async.bulk.commit_group;" ::"l"(this), "r"(shared_address(source)), "r"(x), "r"(y) : "memory");
    }
};

// Until this thread's TMA stores have read their sources.
void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Where TMA puts a byte of a box whose rows have ROW_BYTES.
template <int ROW_BYTES> int swizzle(int offset) { return offset ^ (offset >> 3 & (ROW_BYTES - 16)); }

// ---- wgmma. Of d[64, n], a thread has d[4 j + 2 r + c] = element (16 warp + 8 r + lane / 4, 8 j + 2 (lane % 4) + c).

// An operand in shared memory, as swizzled blocks of 8 rows of 128 bytes. `stride` leads to the next 8 rows, and in a
// transposed operand the next 128 bytes of a row come 1,024 bytes on. Adding n to a descriptor moves it by 16 n bytes.
u64 descriptor(const void *operand, int stride) {
    return (shared_address(operand) & 0x3FFFF) >> 4 | 64 << 16 | u64(stride >> 4) << 32 | 1ull << 62;
}

void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving any use of these registers across a fence or a wait.
void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }
void pin(int &value) { asm volatile("" : "+r"(value)::"memory"); }
void pin(u32 &value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T, int N> void pin(T (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) pin(values[i]);
}
