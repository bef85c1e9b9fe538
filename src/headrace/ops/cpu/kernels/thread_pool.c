// The thread pool, which runs a list of kernel calls.
//
// There are no barriers. Tasks are numbered through the pool's life, any thread claims the next one that is open, and
// whoever finishes a call's last task opens the next call. So a thread that loses its core delays the others only if it
// was inside a task.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "kernel.h"

#define SPINS_BEFORE_YIELD 64
#define SPINS_BEFORE_SLEEP 2048  // under a millisecond: enough to bridge the Python between two steps
#define STACK_BYTES (4 << 20)

typedef struct {
    _Atomic int64_t claimed;
    _Atomic int64_t open;  // the end of the current call's tasks
    _Atomic int64_t finished;
    int64_t first;  // the number of the current call's first task
    const Call *call;
    const Call *end;
    _Atomic bool busy;
    _Atomic bool closing;
    int64_t started;
    _Atomic int64_t threads;   // those in use: the first so many of the started ones
    _Atomic int64_t numbered;  // the workers that have taken a number, which counts from 1
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    pthread_cond_t resized;
    pthread_t workers[];
} Pool;

static void open_call(Pool *pool, const Call *call) {
    for (; call < pool->end; call++) {
        int64_t tasks = call->kernel->count(call->arguments, pool->threads);
        if (tasks == 1) call->kernel->run(call->arguments, 0, 1);  // not worth telling the others
        if (tasks <= 1) continue;
        pool->call = call;
        pool->first = pool->open;
        pool->open = pool->first + tasks;
        return;
    }
    pool->busy = false;
}

static bool run_a_task(Pool *pool) {
    int64_t task = pool->claimed;
    if (task >= pool->open || !atomic_compare_exchange_strong(&pool->claimed, &task, task + 1)) return false;
    // The call cannot change until this task is counted as finished.
    const Call *call = pool->call;
    int64_t open = pool->open;
    call->kernel->run(call->arguments, task - pool->first, open - pool->first);
    if (++pool->finished == open) open_call(pool, call + 1);
    return true;
}

static void relax(int64_t spins) {
    if (spins >= SPINS_BEFORE_YIELD) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void *work(void *argument) {
    Pool *pool = argument;
    int64_t number = ++pool->numbered;
    for (int64_t spins = 0; !pool->closing; spins++) {
        if (number >= pool->threads) {
            pthread_mutex_lock(&pool->mutex);
            while (number >= pool->threads && !pool->closing) pthread_cond_wait(&pool->resized, &pool->mutex);
            pthread_mutex_unlock(&pool->mutex);
        } else if (run_a_task(pool)) {
            spins = 0;
        } else if (spins < SPINS_BEFORE_SLEEP || pool->busy) {
            relax(spins);
        } else {
            pthread_mutex_lock(&pool->mutex);
            while (!pool->busy && !pool->closing) pthread_cond_wait(&pool->wake, &pool->mutex);
            pthread_mutex_unlock(&pool->mutex);
            spins = 0;
        }
    }
    return NULL;
}

static void raise_flag(Pool *pool, _Atomic bool *flag) {
    pthread_mutex_lock(&pool->mutex);
    *flag = true;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

// Between runs.
void pool_resize(Pool *pool, int64_t threads) {
    threads = smaller(threads, pool->started);
    if (threads == pool->threads) return;
    pthread_mutex_lock(&pool->mutex);
    pool->threads = threads;
    pthread_cond_broadcast(&pool->resized);
    pthread_mutex_unlock(&pool->mutex);
}

// The caller of `pool_run` counts as one of the threads. If no more can be started, the pool makes do.
Pool *pool_create(int64_t threads) {
    Pool *pool = calloc(1, sizeof(Pool) + threads * sizeof(pthread_t));
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pthread_cond_init(&pool->resized, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        if (pthread_create(&pool->workers[pool->started], &attributes, work, pool)) break;
    }
    pthread_attr_destroy(&attributes);
    pool_resize(pool, threads);
    return pool;
}

void pool_run(Pool *pool, const Call *calls, int64_t count) {
    pool->end = calls + count;
    raise_flag(pool, &pool->busy);
    open_call(pool, calls);
    for (int64_t spins = 0; pool->busy; spins++) {
        if (run_a_task(pool)) {
            spins = 0;
        } else {
            relax(spins);
        }
    }
}

void pool_destroy(Pool *pool) {
    raise_flag(pool, &pool->closing);
    pthread_cond_broadcast(&pool->resized);
    for (int64_t worker = 1; worker < pool->started; worker++) pthread_join(pool->workers[worker], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_cond_destroy(&pool->resized);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}
