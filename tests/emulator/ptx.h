/* The wrappers of src/cuda/common/ptx.h and sm90/ptx.h, which document them, for a C compiler. */
#pragma once

#include "block.h"

#define DEVICE static inline
#define UNROLL
#define UNROLL_BY(count)
#define NO_UNROLL

#define KERNEL(name, Params, threads, blocks_per_sm)                         \
    static void body(Params params);                                         \
    static void enter(const void *params) { body(*(const Params *)params); } \
    __attribute__((visibility("default")))                                   \
    const EmulatedKernel JOIN(emulated_, name) = {enter, threads};           \
    static void body(const Params params)

DEVICE int32_t thread_index(void) { return running_thread->index; }
DEVICE int32_t block_index(void) { return running_block->index; }
DEVICE int32_t block_count(void) { return running_block->count; }
DEVICE void named_barrier_sync(int32_t id, int32_t threads) {
    arrive(&running_block->named_barriers[id], threads, true, "a named barrier");
}
DEVICE void sync_warp(void) { join_warp(NULL, NULL, "sync_warp"); }
DEVICE void named_barrier_arrive(int32_t id, int32_t threads) {
    sync_warp();
    arrive(&running_block->named_barriers[id], threads, false, NULL);
}
DEVICE void sync_block(void) { named_barrier_sync(0, running_block->thread_count); }
DEVICE void sync_block_anywhere(void) { sync_block(); }
uint32_t warp_ballot(bool x);
uint32_t warp_or(uint32_t x);
uint32_t shuffle(uint32_t x, int32_t lane);
DEVICE bool warp_any(bool x) { return warp_ballot(x); }
DEVICE uint32_t shuffle_xor(uint32_t x, int32_t mask) { return shuffle(x, thread_index() ^ mask); }
DEVICE int32_t atomic_add(int32_t *counter, int32_t x) { return (*counter += x) - x; }
DEVICE void atomic_add_float(float *sum, float x) { *sum += x; }
DEVICE float widen_f16(uint16_t bits) { return float_from_f16(bits); }
DEVICE void atomic_or(uint32_t *word, uint32_t x) { *word |= x; }
DEVICE void pdl_wait(void) { running_block->has_waited = true; }
DEVICE void pdl_launch_dependents(void) {}

DEVICE void *shared_memory(void) { return running_block->shared; }
DEVICE uint32_t shared_address(const void *pointer) { return shared_offset(pointer, 0, 1); }
void copy_async(void *destination, const void *source, bool present);
#define stream_async copy_async
/* Reads the last byte, so that a sanitizer checks it. */
DEVICE void prefetch_stream(const void *source, int32_t bytes) {
    REQUIRE(((uintptr_t)source | (uintptr_t)bytes) % sizeof(Vector) == 0,
            "a prefetch is misaligned");
    if (bytes) (void)((const volatile char *)source)[bytes - 1];
}
DEVICE void prefetch_line(const void *source) { (void)*(const volatile char *)source; }
DEVICE void copy_async_commit(void) { running_thread->copies.committed_groups++; }
void copy_async_wait(int32_t pending);
void load_matrices(uint32_t *pairs, const void *row);
void load_matrices_transposed(uint32_t *pairs, const void *row);
void load_two_matrices(uint32_t *pairs, const void *row);
void load_two_matrices_transposed(uint32_t *pairs, const void *row);

DEVICE float flush_to_zero(float x) { return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x; }
DEVICE int64_t opaque(int64_t x) { return x; }
DEVICE float rounded_product(float a, float b) { return a * b; }
DEVICE float fast_exp2(float x) { return flush_to_zero(exp2f(x)); }
DEVICE float fast_log2(float x) { return log2f(flush_to_zero(x)); }
DEVICE float fast_reciprocal(float x) { return flush_to_zero(1 / flush_to_zero(x)); }
DEVICE uint16_t round_to_f16(float x) { return f16_from_float(x); }
DEVICE uint16_t round_to_bf16(float x) { return bf16_from_float(x); }
DEVICE uint32_t permute_bytes(uint32_t x, uint32_t order) {
    uint32_t result = 0;
    for (int32_t i = 0; i < 4; i++)
        result |= (uint32_t)((uint64_t)x >> (order >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return result;
}
DEVICE uint32_t funnel_shift_right(uint32_t low, uint32_t high, uint32_t count) {
    return (uint32_t)(((uint64_t)high << 32 | low) >> count % 32);
}
DEVICE uint32_t low_bits(uint32_t count) { return count < 32 ? (1U << count) - 1 : ~0U; }
DEVICE int32_t count_bits(uint32_t x) { return __builtin_popcount(x); }
DEVICE int32_t highest_bit(uint32_t x) { return 31 - __builtin_clz(x); }

DEVICE float widen(int32_t dtype, uint16_t x) {
    return dtype == RAPT_FLOAT16 ? float_from_f16(x) : float_from_bf16(x);
}
DEVICE uint32_t narrow(int32_t dtype, float x) {
    return dtype == RAPT_FLOAT16 ? f16_from_float(x) : bf16_from_float(x);
}
void emulate_mma(int32_t dtype, float *sums, const uint32_t *a, const uint32_t *b);
#define pack_elements(low, high) (narrow(ELEMENT_DTYPE, low) | narrow(ELEMENT_DTYPE, high) << 16)
#define unpack_element(pair, half) widen(ELEMENT_DTYPE, (uint16_t)((pair) >> 16 * (half)))
#define mma_16x8x8(sums, a, b) emulate_mma(RAPT_FLOAT32, sums, a, b)
#define mma_16x8x16(sums, a, b) emulate_mma(ELEMENT_DTYPE, sums, a, b)

DEVICE bool is_elected(void) { return thread_index() % WARP == 0; }
DEVICE void release_registers(int32_t count) {}
DEVICE void claim_registers(int32_t count) {}
void barrier_init(Barrier *barrier, int32_t arrivals);
void barrier_arrive_expecting(Barrier *barrier, int32_t bytes);
DEVICE void barrier_arrive(Barrier *barrier) { barrier_arrive_expecting(barrier, 0); }
DEVICE void copy_word_async(void *destination, const void *source, bool present) {
    memcpy(destination, present ? source : &(uint32_t){0}, sizeof(uint32_t));
}
DEVICE void barrier_arrive_after_copies(Barrier *barrier) {
    copy_async_commit();
    copy_async_wait(0);
    barrier_arrive(barrier);
}
DEVICE uint32_t convert_e4m3(uint16_t bytes) {
    return f16_from_float(float_from_e4m3(bytes & 0xff)) |
           (uint32_t)f16_from_float(float_from_e4m3(bytes >> 8)) << 16;
}
bool barrier_test(Barrier *barrier, uint32_t parity);
void barrier_wait(Barrier *barrier, uint32_t parity);
DEVICE void fence_async_proxy(void) {}
DEVICE void publish_global(uint32_t *word, uint32_t count) { *word = count; }
DEVICE void await_global(const uint32_t *word, uint32_t count) {
    while (*word < count)
        await_change(word, "a count in global memory");
}
void store_matrices(void *row, const uint32_t *pairs);
void start_bulk_add(FloatQuad *sums, const FloatQuad *terms, int32_t bytes);
void await_bulk_reads(void);
void tma_store(const TensorMap *map, void *source, int32_t column, int32_t row, int32_t head,
               int32_t batch, bool streams);
DEVICE void tma_prefetch(const TensorMap *map, int32_t column, int32_t row, int32_t head,
                         int32_t batch) {}
DEVICE void prefetch_tensor_map(const TensorMap *map) {}
void tma_load(void *destination, const TensorMap *map, Barrier *barrier, int32_t column,
              int32_t row, int32_t head, int32_t batch, bool streams);

DEVICE void wgmma_fence(void) { running_thread->fenced = true; }
void wgmma_commit(void);
void wgmma_wait(int32_t pending);
void start_wgmma(Deferred product);
DEVICE void pin_words(const uint32_t *words, int32_t count) {}
DEVICE void pin_registers(const float *values, int32_t count) {}
#define wgmma_shared(n, sums, a, b, accumulate) \
    start_wgmma((Deferred){sums, NULL, a, b, n, ELEMENT_DTYPE, 0, accumulate})
#define wgmma_transposed(n, sums, a, b, accumulate) \
    start_wgmma((Deferred){sums, NULL, a, b, n, ELEMENT_DTYPE, 0, accumulate, true, true})
#define wgmma_mixed(n, sums, a, b, accumulate) \
    start_wgmma((Deferred){sums, NULL, a, b, n, ELEMENT_DTYPE, 0, accumulate, true})
#define wgmma_held(n, sums, a, b, accumulate) \
    start_wgmma((Deferred){sums, a, 0, b, n, ELEMENT_DTYPE, 0, accumulate})
#define wgmma_registers(n, sums, a, b, accumulate) \
    start_wgmma((Deferred){sums, a, 0, b, n, ELEMENT_DTYPE, 0, accumulate, true})
