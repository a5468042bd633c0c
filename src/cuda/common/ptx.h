/* One named wrapper for each CUDA construct and PTX instruction that the kernels use. The emulator
 * gives the same names to a C compiler, so kernels use nothing else that is not C11. */
#pragma once

#include "cuda/runtime/types.h"

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY(count) _Pragma(STRING(unroll count))
#define NO_UNROLL _Pragma("unroll 1")

/* Heads a kernel's body, which reads its one argument as `params`. */
#define KERNEL(name, Params, threads, blocks_per_sm)                           \
    extern "C" __global__ __launch_bounds__(threads, blocks_per_sm) void name( \
        const __grid_constant__ Params params)

/* ---- Threads. Grids and blocks have one dimension. Warp operations need all 32 lanes. ---- */

DEVICE int32_t thread_index(void) { return (int32_t)threadIdx.x; }
DEVICE int32_t block_index(void) { return (int32_t)blockIdx.x; }
DEVICE int32_t block_count(void) { return (int32_t)gridDim.x; }
DEVICE void sync_block(void) { __syncthreads(); }
/* The same, where warps may come from different places in the code. */
DEVICE void sync_block_anywhere(void) { asm volatile("barrier.sync 0;" ::: "memory"); }
DEVICE void sync_warp(void) { __syncwarp(); }
DEVICE bool warp_any(bool x) { return __any_sync(~0U, x); }
DEVICE uint32_t warp_ballot(bool x) { return __ballot_sync(~0U, x); }
DEVICE uint32_t warp_or(uint32_t x) { return __reduce_or_sync(~0U, x); }
DEVICE uint32_t shuffle(uint32_t x, int32_t lane) { return __shfl_sync(~0U, x, lane); }
DEVICE uint32_t shuffle_xor(uint32_t x, int32_t mask) { return __shfl_xor_sync(~0U, x, mask); }
DEVICE int32_t atomic_add(int32_t *counter, int32_t x) { return atomicAdd(counter, x); }
DEVICE void atomic_add_float(float *sum, float x) { atomicAdd(sum, x); }
DEVICE void atomic_or(uint32_t *word, uint32_t x) { atomicOr(word, x); }

/* Named barriers 1 to 15 open when `threads` have arrived. Only sync waits for that. */
DEVICE void named_barrier_sync(int32_t id, int32_t threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void named_barrier_arrive(int32_t id, int32_t threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/* On sm_90 a kernel may start before the stream's previous one ends. It must not read or write
 * global memory before pdl_wait. pdl_launch_dependents lets its successor start likewise.
 */
DEVICE void pdl_wait(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void pdl_launch_dependents(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* ---- Memory ---- */

/* The block's dynamic shared memory, aligned to 1,024 bytes. Kernels have no other. */
DEVICE void *shared_memory(void) {
    extern __shared__ __align__(1024) char dynamic_shared[];
    return dynamic_shared;
}
DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}
/* Starts to copy 16 aligned bytes to shared memory. Without `present` it writes zeros and reads
 * nothing. A thread sees its own copies after copy_async_wait; others after a barrier too. */
DEVICE void copy_async(void *destination, const void *source, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(destination)),
                 "l"(source), "r"(present ? 16 : 0)
                 : "memory");
}
/* The L2 cache's policy for data that is read once. */
DEVICE uint64_t evict_first(void) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}
/* copy_async for such data. */
DEVICE void stream_async(void *destination, const void *source, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                     shared_address(destination)),
                 "l"(source), "r"(present ? 16 : 0), "l"(evict_first())
                 : "memory");
}
/* On sm_90, starts to bring whole vectors of it into the L2 cache. */
DEVICE void prefetch_stream(const void *source, int32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source),
                 "r"(bytes), "l"(evict_first()));
#endif
}
DEVICE void prefetch_line(const void *source) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}
DEVICE void copy_async_commit(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
/* Waits until at most `pending` of the thread's latest committed groups are unfinished. */
#define copy_async_wait(pending) asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory")

/* Loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane l points to row l % 8 of
 * matrix l / 8, and gets elements 2 (l % 4) and the next of row l / 4 of each. */
DEVICE void load_matrices(uint32_t *pairs, const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}
/* The same, with each matrix transposed. */
DEVICE void load_matrices_transposed(uint32_t *pairs, const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* The same two for the first two matrices alone. */
DEVICE void load_two_matrices(uint32_t *pairs, const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(pairs[0]), "=r"(pairs[1])
                 : "r"(shared_address(row))
                 : "memory");
}
DEVICE void load_two_matrices_transposed(uint32_t *pairs, const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(pairs[0]), "=r"(pairs[1])
                 : "r"(shared_address(row))
                 : "memory");
}

/* ---- Arithmetic ---- */

/* Returns x. Nothing computed from the result is hoisted out of a loop, where it would hold
 * registers for the sake of a rare path. */
DEVICE int64_t opaque(int64_t x) {
    asm volatile("" : "+l"(x));
    return x;
}
/* A product that is never fused with a later sum. */
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
/* 2^x within 2 ulp; results below 2^-126 are 0. */
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
/* log2 x within 2^-22, for normal x. */
DEVICE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
/* 1 / x within 1 ulp, for normal x and results. */
DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float widen_f16(uint16_t bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
DEVICE uint16_t round_to_f16(float x) {
    uint16_t rounded;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
    return rounded;
}
DEVICE uint16_t round_to_bf16(float x) {
    uint16_t rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
    return rounded;
}
#if __CUDA_ARCH__ >= 890
#define CONVERTS_E4M3
/* Two e4m3 numbers as a pair of fp16 ones. */
DEVICE uint32_t convert_e4m3(uint16_t bytes) {
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    return pair;
}
#endif
/* Byte i of the result is the one of x that hexadecimal digit i of `order` names, or 0 for a 4. */
DEVICE uint32_t permute_bytes(uint32_t x, uint32_t order) { return __byte_perm(x, 0, order); }
/* The low word of (high:low) >> (count % 32). */
DEVICE uint32_t funnel_shift_right(uint32_t low, uint32_t high, uint32_t count) {
    return __funnelshift_r(low, high, count);
}
/* The lowest `count` bits; all 32 if count is larger. */
DEVICE uint32_t low_bits(uint32_t count) { return __funnelshift_lc(~0U, 0, count); }
DEVICE int32_t count_bits(uint32_t x) { return __popc(x); }
/* The position of the highest set bit; x is not 0. */
DEVICE int32_t highest_bit(uint32_t x) { return 31 - __clz((int32_t)x); }

#define MMA(shape, type)                                                   \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32"     \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/* A warp's sums += A B in TF32, which ignores each float's low 13 bits. A is 16 x 8 and B is 8 x 8.
 * With r = lane / 4 and c = lane % 4: a[i] is (r + 8 (i % 2), c + 4 (i / 2)); b[i] is
 * (c + 4 i, r); sums are as in mma_16x8x16. */
DEVICE void mma_16x8x8(float *sums, const uint32_t *a, const uint32_t *b) {
    MMA("m16n8k8", "tf32");
}

/* A kernel file is compiled with ELEMENT as f16 or bf16 if it uses the wrappers below. */
#if ELEMENT_BYTES == 2
/* Rounds two floats to nearest and packs them, `low` into the low half. */
DEVICE uint32_t pack_elements(float low, float high) {
    uint32_t pair;
    asm("cvt.rn." STRING(ELEMENT) "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
/* Widens the low (0) or high (1) half of a pair. */
DEVICE float unpack_element(uint32_t pair, int32_t half) {
    if (ELEMENT_DTYPE == RAPT_BFLOAT16) return __uint_as_float(half ? pair & ~0xffffU : pair << 16);
    return widen_f16((uint16_t)(pair >> 16 * half));
}
/* A warp's sums += A B, for a 16 x 16 A and a 16 x 8 B. With r = lane / 4 and c = 2 (lane % 4):
 * sums[i] is (r + 8 (i / 2), c + i % 2); a[i] is the pair from (r + 8 (i % 2), c + 8 (i / 2));
 * b[i] is the pair from row c + 8 i of column r. */
DEVICE void mma_16x8x16(float *sums, const uint32_t *a, const uint32_t *b) {
    MMA("m16n8k16", STRING(ELEMENT));
}
#endif
