/* The wrappers of ptx.h that need Hopper: mbarriers, TMA and wgmma. */
#pragma once

#include "cuda/common/ptx.h"

/* A whole warpgroup gives up or claims registers. Immediate operands need macros. */
#define release_registers(count) \
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"((int)(count)))
#define claim_registers(count) \
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((int)(count)))

/* True in one lane. Unlike a test of the lane's index, it lets ptxas see that the warp rejoins. */
DEVICE bool is_elected(void) {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

/* ---- mbarriers. A phase ends once `arrivals` threads and all expected bytes have arrived. ---- */

DEVICE void barrier_init(Barrier *barrier, int32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

/* Publishes this thread's earlier writes to whoever waits for the phase. */
DEVICE void barrier_arrive(Barrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

DEVICE void barrier_arrive_expecting(Barrier *barrier, int32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

/* Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
 * With RAPT_BARRIER_TIMEOUT a stuck wait faults; a trap would serialise the wgmmas. */
DEVICE void barrier_wait(Barrier *barrier, uint32_t parity) {
#ifdef RAPT_BARRIER_TIMEOUT
    asm volatile(
        "{ .reg .pred p; .reg .u32 n; mov.u32 n, 0;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
        "add.u32 n, n, 1; setp.gt.u32 p, n, 4000000; @p st.shared.u32 [%0 + 0x7ffff0], n;\n"
        "bra again; done: }" ::"r"(shared_address(barrier)),
        "r"(parity)
        : "memory");
#else
    asm volatile(
        "{ .reg .pred p;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
            shared_address(barrier)),
        "r"(parity)
        : "memory");
#endif
}

/* Whether barrier_wait would return at once. If so, it has the same effect. */
DEVICE bool barrier_test(Barrier *barrier, uint32_t parity) {
    uint32_t has_ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 "
                 "%0, 1, 0, p; }"
                 : "=r"(has_ended)
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
    return has_ended;
}

/* Starts to copy a word as copy_async does a vector. */
DEVICE void copy_word_async(void *destination, const void *source, bool present) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(destination)),
                 "l"(source), "r"(present ? 4 : 0)
                 : "memory");
}

/* Arrives once all of this thread's copies have landed. */
DEVICE void barrier_arrive_after_copies(Barrier *barrier) {
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
        : "memory");
}

/* Orders this thread's ordinary shared-memory accesses before later ones by TMA or wgmma. */
DEVICE void fence_async_proxy(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* What a warp wrote before one lane publishes a count is visible to whoever has awaited that. */
DEVICE void publish_global(uint32_t *word, uint32_t count) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(count) : "memory");
}
DEVICE void await_global(const uint32_t *word, uint32_t count) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 n;\n"
        "again: ld.acquire.gpu.global.u32 n, [%0]; setp.lt.u32 p, n, %1; @p bra again; }" ::"l"(
            word),
        "r"(count)
        : "memory");
}

/* The inverse of load_matrices. */
DEVICE void store_matrices(void *row, const uint32_t *pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

/* ---- TMA ---- */

/* Starts to add floats in shared memory, atomically, to those in global memory. */
DEVICE void start_bulk_add(FloatQuad *sums, const FloatQuad *terms, int32_t bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
                 "cp.async.bulk.commit_group;" ::"l"(sums),
                 "r"(shared_address(terms)), "r"(bytes)
                 : "memory");
}

#define TMA_STORE(hint, policy, ...)                                                        \
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group" hint               \
                 " [%0, {%2, %3, %4, %5}], [%1]" policy                                     \
                 "; cp.async.bulk.commit_group;" ::"l"(map),                                \
                 "r"(shared_address(source)), "r"(column), "r"(row), "r"(head), __VA_ARGS__ \
                 : "memory")

/* The inverse of tma_load. Elements out of bounds are left out. */
DEVICE void tma_store(const TensorMap *map, const void *source, int32_t column, int32_t row,
                      int32_t head, int32_t batch, bool streams) {
    if (streams)
        TMA_STORE(".L2::cache_hint", ", %6", "r"(batch), "l"(evict_first()));
    else
        TMA_STORE("", "", "r"(batch));
}

/* Waits until this thread's additions and stores have read their shared memory. */
DEVICE void await_bulk_reads(void) {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* Starts to bring a box into the L2 cache. */
DEVICE void tma_prefetch(const TensorMap *map, int32_t column, int32_t row, int32_t head,
                         int32_t batch) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
                 "r"(column), "r"(row), "r"(head), "r"(batch)
                 : "memory");
}

DEVICE void prefetch_tensor_map(const TensorMap *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

#define TMA_LOAD(hint, policy, ...)                                                           \
    asm volatile(                                                                             \
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" hint    \
        " [%0], [%1, {%3, %4, %5, %6}], [%2]" policy ";" ::"r"(shared_address(destination)),  \
        "l"(map), "r"(shared_address(barrier)), "r"(column), "r"(row), "r"(head), __VA_ARGS__ \
        : "memory")

/* Starts to copy one box of a rank-4 map, and counts all its bytes on the barrier. Elements out
 * of bounds arrive as zeros. The destination is aligned to 128 bytes; the swizzle is a function
 * of the shared address. What `streams` is the first to leave the L2 cache. */
DEVICE void tma_load(void *destination, const TensorMap *map, Barrier *barrier, int32_t column,
                     int32_t row, int32_t head, int32_t batch, bool streams) {
    if (streams)
        TMA_LOAD(".L2::cache_hint", ", %7", "r"(batch), "l"(evict_first()));
    else
        TMA_LOAD("", "", "r"(batch));
}

/* ---- wgmma: a warpgroup's asynchronous (64 x 16) (16 x n) product ----
 *
 * Lane l of warp w holds n / 2 accumulators. Element i is row 16 w + l / 4 + 8 (i / 2 % 2) and
 * column 8 (i / 4) + 2 (l % 4) + i % 2. An A operand in registers is 8 such elements, packed. */

/* Precedes each batch of products. */
DEVICE void wgmma_fence(void) { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit(void) { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/* Waits until at most `pending` of the latest committed batches are unfinished. */
#define wgmma_wait(pending) \
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory")

/* Keeps the compiler from moving the use of accumulators across an issue or a wait. */
DEVICE void pin_registers(float *values, int32_t count) {
    UNROLL
    for (int32_t i = 0; i < count; i++)
        asm volatile("" : "+f"(values[i])::"memory");
}

/* Keeps it from packing an operand after the fence. */
DEVICE void pin_words(uint32_t *words, int32_t count) {
    UNROLL
    for (int32_t i = 0; i < count; i++)
        asm volatile("" : "+r"(words[i])::"memory");
}

#if ELEMENT_BYTES == 2
/* sums = A B, plus sums if `accumulate`. A and B are descriptors of K-major tiles. */
#define wgmma_shared(n, sums, a, b, accumulate) JOIN(wgmma_shared_, n)(sums, a, b, accumulate)
/* The same with an M-major A and an N-major B. */
#define wgmma_transposed(n, sums, a, b, accumulate) \
    JOIN(wgmma_transposed_, n)(sums, a, b, accumulate)
/* The same with a K-major A and an N-major B. */
#define wgmma_mixed(n, sums, a, b, accumulate) JOIN(wgmma_mixed_, n)(sums, a, b, accumulate)
/* The same with A in four registers and an N-major B. */
#define wgmma_registers(n, sums, a, b, accumulate) JOIN(wgmma_registers_, n)(sums, a, b, accumulate)
/* The same with A in four registers and a K-major B. */
#define wgmma_held(n, sums, a, b, accumulate) JOIN(wgmma_held_, n)(sums, a, b, accumulate)
#include "cuda/sm90/wgmma.h"
#endif
