/* Tensor-core products, a warp's 16 rows at a time. A wgmma reads its operands when awaited. */
#include "ptx.h"
#include <immintrin.h>

enum { SIDE = 16, MAX_COLUMNS = 256 };

/* A lane's two columns of two rows. */
typedef float Four __attribute__((vector_size(16), aligned(4)));
/* Eight columns, which are also one vector of 16-bit elements. */
typedef float Eight __attribute__((vector_size(32), aligned(4)));
typedef uint16_t EightHalves __attribute__((vector_size(16), aligned(2)));
typedef uint32_t EightWords __attribute__((vector_size(32)));

typedef struct Operands {
    float a[SIDE][SIDE], b[SIDE][MAX_COLUMNS];
    float *sums[WARP];
} Operands;

static Eight widen_eight(int32_t dtype, const void *elements) {
    if (dtype == RAPT_FLOAT16) return _mm256_cvtph_ps(_mm_loadu_si128(elements));
    return (Eight)(__builtin_convertvector(*(const EightHalves *)elements, EightWords) << 16);
}

static void read_a_registers(Operands *operands, int32_t lane, int32_t dtype, const uint32_t *a) {
    const Eight own = widen_eight(dtype, a);
    for (int32_t i = 0; i < 8; i++)
        operands->a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i / 4 * 8 + i % 2] = own[i];
}

static void multiply(const Operands *operands, int32_t columns, bool accumulate) {
    for (int32_t column = 0; column < columns; column += 8) {
        for (int32_t row = 0; row < 8; row++) {
            Eight upper = {0}, lower = {0};
            for (int32_t k = 0; k < SIDE; k++) {
                const Eight b = *(const Eight *)&operands->b[k][column];
                upper += operands->a[row][k] * b;
                lower += operands->a[row + 8][k] * b;
            }
            for (int32_t i = 0; i < 8; i += 2) {
                Four *sums = (Four *)(operands->sums[row * 4 + i / 2] + column / 2);
                const Four terms = {upper[i], upper[i + 1], lower[i], lower[i + 1]};
                *sums = (accumulate ? *sums : (Four){0}) + terms;
            }
        }
    }
}

typedef struct Mma {
    int32_t dtype;
    float *sums;
    const uint32_t *a, *b;
} Mma;

/* Only every other step of the depth is used. */
static void read_tf32_registers(Operands *operands, int32_t lane, const Mma *mma) {
    for (int32_t i = 0; i < 4; i++) {
        const int32_t k = lane % 4 * 2 + i / 2 * 8, row = lane / 4 + i % 2 * 8;
        operands->a[row][k] = float_from_bits(mma->a[i] & ~0x1fffU);
        operands->b[k][lane / 4] = float_from_bits(mma->b[i / 2] & ~0x1fffU);
        operands->a[row][k + 1] = operands->b[k + 1][lane / 4] = 0;
    }
}

static void run_mma(Thread *lanes) {
    static Operands operands;
    for (int32_t lane = 0; lane < WARP; lane++) {
        const Mma *mma = lanes[lane].operands;
        operands.sums[lane] = mma->sums;
        if (mma->dtype == RAPT_FLOAT32) {
            read_tf32_registers(&operands, lane, mma);
            continue;
        }
        read_a_registers(&operands, lane, mma->dtype, mma->a);
        const Eight b = widen_eight(mma->dtype, (uint32_t[4]){mma->b[0], mma->b[1]});
        for (int32_t i = 0; i < 4; i++)
            operands.b[lane % 4 * 2 + i / 2 * 8 + i % 2][lane / 4] = b[i];
    }
    multiply(&operands, 8, true);
}

void emulate_mma(int32_t dtype, float *sums, const uint32_t *a, const uint32_t *b) {
    join_warp(run_mma, &(Mma){dtype, sums, a, b}, "mma");
}

/* `line` picks a 128-byte row of the operand, and `along` counts elements across its slabs. */
static Eight described_vector(uint64_t descriptor, int32_t dtype, uint32_t line, uint32_t along) {
    const uint32_t start = descriptor & 0x3fff, leading = descriptor >> 16 & 0x3fff;
    const uint32_t stride = descriptor >> 32 & 0x3fff;
    uint32_t address =
        16 * (start + along / 64 * leading + line / 8 * stride) + line % 8 * 128 + along % 64 * 2;
    address ^= address / 128 % 8 * 16;
    REQUIRE(address < (uint32_t)running_block->shared_bytes, "a wgmma reads outside shared memory");
    return widen_eight(dtype, running_block->shared + address);
}

/* Reads `count` rows or columns from `first` on, each SIDE deep, into to[i * step + k * k_step]. */
static inline void read_operand(float *to, int32_t step, int32_t k_step, uint64_t descriptor,
                                const Deferred *product, bool transposed, int32_t first,
                                int32_t count) {
    for (int32_t i = 0; i < count; i += transposed ? 8 : 1) {
        for (int32_t k = 0; k < SIDE; k += transposed ? 1 : 8) {
            const Eight x = transposed ? described_vector(descriptor, product->dtype, k, first + i)
                                       : described_vector(descriptor, product->dtype, first + i, k);
            for (int32_t n = 0; n < 8; n++)
                to[i * step + k * k_step + n * (transposed ? step : k_step)] = x[n];
        }
    }
}

static void run_wgmma(Thread *lanes, int32_t entry) {
    static Operands operands;
    const Deferred *first = &lanes->products.entries[entry];
    REQUIRE(first->b >> 62 == 1, "only the 128-byte swizzle is emulated");
    for (int32_t lane = 0; lane < WARP; lane++) {
        const Deferred *own = &lanes[lane].products.entries[entry];
        REQUIRE(own->a == first->a && own->b == first->b, "lanes disagree on a descriptor");
        operands.sums[lane] = own->destination;
        if (own->source) read_a_registers(&operands, lane, own->dtype, own->source);
    }
    const int32_t first_row = lanes->index % WARPGROUP / WARP * SIDE;
    if (!first->source)
        read_operand((float *)operands.a, SIDE, 1, first->a, first, first->transposes_a, first_row,
                     SIDE);
    read_operand((float *)operands.b, 1, MAX_COLUMNS, first->b, first, first->transposes_b, 0,
                 first->n);
    multiply(&operands, first->n, first->accumulate);
}

void start_wgmma(Deferred product) {
    REQUIRE(running_thread->fenced, "a batch of wgmmas does not start with a fence");
    defer(&running_thread->products, product);
}

void wgmma_commit(void) {
    running_thread->products.committed_groups++;
    running_thread->fenced = false;
}

static void finish_wgmmas(Thread *lanes) {
    const int32_t due = count_due(&lanes->products, *(const int32_t *)lanes->operands);
    for (int32_t entry = 0; entry < due; entry++)
        run_wgmma(lanes, entry);
    for (int32_t lane = 0; lane < WARP; lane++)
        drop_first(&lanes[lane].products, due);
}

void wgmma_wait(int32_t pending) { join_warp(finish_wgmmas, &pending, "a wgmma"); }
