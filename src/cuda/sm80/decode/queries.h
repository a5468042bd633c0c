/* A thread's two rows of Q, which go from memory straight to registers. */
#pragma once

#include "cuda/common/decode_tiles.h"
#include "cuda/sm80/fragments.h"

enum {
    QUERY_BLOCKS = QK_WIDTH / 16 / COLUMN_WARPS,
    BLOCK_WORDS = 2 * ELEMENT_BYTES /* of both rows, in turn */
};

typedef struct Queries {
    uint32_t words[QUERY_BLOCKS][BLOCK_WORDS];
} Queries;

/* A lane has a word of each vector or, to match FP8 keys, two neighbours from each block. */
DEVICE const uint32_t *query_words(const Problem *p, const DecodeTile *work, Row row) {
    const int64_t index = view_index(&p->q, work->sequence.q_batch, row.head,
                                     work->sequence.q_start + row.position, 0);
    return (const uint32_t *)((const Element *)p->q.data + opaque(index)) +
           lane_index() % 4 * (FP8_KV ? 2 : 1);
}

DEVICE void load_queries(Queries *queries, const uint32_t *const *rows, int32_t width) {
    UNROLL
    for (int32_t i = 0; i < QUERY_BLOCKS * BLOCK_WORDS; i++) {
        const int32_t first = own_block(i / BLOCK_WORDS) * ELEMENT_BYTES,
                      pair = i % BLOCK_WORDS / 2;
        const int32_t vector = first + (FP8_KV ? lane_index() % 4 / 2 : pair);
        queries->words[i / BLOCK_WORDS][i % BLOCK_WORDS] =
            vector * (16 / ELEMENT_BYTES) < width ? rows[i % 2][4 * first + (FP8_KV ? 1 : 4) * pair]
                                                  : 0;
    }
}

/* Weights of at most 1 are multiplied by this, so that small ones stay within fp16's range. */
#define FP8_WEIGHT_LIFT 0x1p15F

/* What turns each row's products, and the sums, into those of the true keys and values. */
typedef struct Fp8Factors {
    float scores[2], values;
} Fp8Factors;

#if FP8_KV
/* Turns a row of bf16 into fp16, with its largest element between 2^14 and 2^15, and returns the
 * power of two that it was divided by. Only elements below 2^-31 of the largest are rounded. */
DEVICE float narrow_range(Queries *queries, int32_t row) {
    float largest = 0x1p-112F;
    UNROLL
    for (int32_t i = row; i < 4 * QUERY_BLOCKS; i += 2)
        largest = fmaxf(fmaxf(largest, fabsf(float_from_bits(queries->words[i / 4][i % 4] << 16))),
                        fabsf(float_from_bits(queries->words[i / 4][i % 4] & ~0xffffU)));
    const uint32_t divisor = (bits_of_float(quad_maximum(largest)) & 0x7f800000) - (14U << 23);
    const float factor = float_from_bits((254U << 23) - divisor);
    UNROLL
    for (int32_t i = row; i < 4 * QUERY_BLOCKS; i += 2) {
        uint32_t *word = &queries->words[i / 4][i % 4];
        *word = pack_elements(float_from_bits(*word << 16) * factor,
                              float_from_bits(*word & ~0xffffU) * factor);
    }
    return float_from_bits(divisor);
}
#endif

DEVICE Fp8Factors prepare_for_fp8(Queries *queries, const Problem *p, const DecodeTile *work) {
    Fp8Factors factors = {{1, 1}, 1};
#if FP8_KV
    const float k_scale = cache_scale(p, &p->k_scale, work->sequence_index, work->kv_head);
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        factors.scores[row] =
            (p->q.dtype == RAPT_BFLOAT16 ? narrow_range(queries, row) : 1) * E4M3_UNIT * k_scale;
    factors.values = cache_scale(p, &p->v_scale, work->sequence_index, work->kv_head) *
                     (E4M3_UNIT / FP8_WEIGHT_LIFT);
#endif
    return factors;
}
