/* What happens to a thread's scores between Q K^T and the softmax. */
#pragma once

#include "cuda/common/params.h"
#include "cuda/common/rows.h"

#ifndef SCORE_FUNCTION
#define SCORE_FUNCTION 0 /* see score_function.h */
#define TRACKED_LOADS 0
#define HAS_SLOPES ALL_MODS /* so apply_score_mods needs the weights' gradients, centred */
#endif
#define BUILT_IN_MODS (SCORE_MODS && !SCORE_FUNCTION)
#define ALL_MODS (SCORE_MODS && !ONLY_BIAS)

/* Where a thread's scores lie. */
typedef struct ScoreTile {
    const Sequence *sequence;
    int32_t sequence_index, first_key; /* the key counts within the sequence */
    Row rows[2];
    bool biased, is_bias_staged;
    const Vector *staged_bias; /* if TMA has brought the bias to shared memory */
} ScoreTile;

/* The batch index of the mask and the bias, which is that of the queries. */
DEVICE int32_t overlay_batch(const Sequence *s) { return TRANSPOSED ? s->k_batch : s->q_batch; }

/* Bit n of a row's words says whether it sees the tile's key quad_column() + n. */
enum { VISIBILITY_WORDS = (TILE_KEYS + 31) / 32 };

/* The range is counted from the tile's first key, and may reach past either end of the tile. */
DEVICE void set_visibility(uint32_t *words, int32_t begin, int32_t end) {
    UNROLL
    for (int32_t i = 0; i < VISIBILITY_WORDS; i++)
        words[i] = low_bits(max_i32(end - quad_column() - 32 * i, 0)) &
                   ~low_bits(max_i32(begin - quad_column() - 32 * i, 0));
}

/* Replaces scores rather than adding to them, because a hidden key may hold NaN. */
DEVICE void hide_scores(float *scores, int32_t row, const uint32_t *words) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        if (row_of(i) == row && !(words[column_of(i) / 32] >> column_of(i) % 32 & 1))
            scores[i] = -INFINITY;
}

/* The hardware's tanh is only good to 2^-11. Near 0 this is the Taylor series, within 1e-6. */
#define SERIES_LIMIT 0.5F

DEVICE float tanh_near_zero(float x) {
    const float square = x * x;
    float sum = fmaf(square, -1382.0F / 155925, 62.0F / 2835);
    sum = fmaf(sum, square, -17.0F / 315);
    sum = fmaf(sum, square, 2.0F / 15);
    sum = fmaf(sum, square, -1.0F / 3);
    return fmaf(sum * square, x, x);
}

DEVICE float tanh_far_from_zero(float x) {
    return fmaf(fast_reciprocal(fast_exp2(x * (2 * LOG2_E)) + 1), -2, 1);
}

/* scores = tanh(scores * scale) */
DEVICE void squash_scores(float *scores, float scale) {
    enum { BATCHED = 8 };
    UNROLL
    for (int32_t first = 0; first < SCORE_COUNT; first += BATCHED) {
        float inputs[BATCHED], largest = 0;
        UNROLL
        for (int32_t i = 0; i < BATCHED; i++) {
            inputs[i] = scores[first + i] * scale;
            largest = fmaxf(largest, fabsf(inputs[i]));
            scores[first + i] = tanh_near_zero(inputs[i]);
        }
        if (!warp_any(largest > SERIES_LIMIT)) continue;
        UNROLL
        for (int32_t i = 0; i < BATCHED; i++)
            if (fabsf(inputs[i]) > SERIES_LIMIT) scores[first + i] = tanh_far_from_zero(inputs[i]);
    }
}

DEVICE void scale_scores(float *scores, float factor) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        scores[i] = rounded_product(scores[i], factor);
}

/* Only under FP8_KV can the queries' dtype differ from the kernel's. */
DEVICE float float_from_bias(const View *bias, Element x) {
    return FP8_KV && bias->dtype == RAPT_BFLOAT16 ? float_from_bf16((uint16_t)x)
                                                  : float_from_element(x);
}

/* scores = scores * factor + bias, for a bias in any layout. */
DEVICE void add_bias(float *scores, int32_t row, float factor, const Problem *p,
                     const Sequence *sequence, Row query, int32_t first_key) {
    const View *bias = &p->bias;
    const int32_t keys = sequence->k_len - first_key - quad_column();
    const int64_t stride = opaque(bias->stride[COLUMN]);
    const int64_t start =
        view_index(bias, overlay_batch(sequence), query.head, sequence->q_start + query.position,
                   (int64_t)sequence->k_start + first_key + quad_column());
    const float *floats = (const float *)bias->data + start;
    const Element *elements = (const Element *)bias->data + start;
#define ADD_EACH(element)                                          \
    UNROLL                                                         \
    for (int32_t i = 2 * row; i < SCORE_COUNT; i += i % 2 * 2 + 1) \
    scores[i] = fmaf(scores[i], factor, column_of(i) < keys ? (element) : 0)
    if (stride == 1 && bias->dtype == RAPT_FLOAT32) {
        ADD_EACH(floats[column_of(i)]);
    } else if (stride == 1) {
        ADD_EACH(float_from_bias(bias, elements[column_of(i)]));
    } else if (bias->dtype == RAPT_FLOAT32) {
        ADD_EACH(floats[column_of(i) * stride]);
    } else {
        ADD_EACH(float_from_bias(bias, elements[column_of(i) * stride]));
    }
#undef ADD_EACH
}

/* `rows` are the warp's. In a transposed problem, it is the lane's vector of the first block. */
DEVICE void add_staged_bias(float *scores, float factor, const Vector *rows) {
#if ELEMENT_BYTES == 2
    UNROLL
    for (int32_t block = 0; block < TILE_KEYS / 16; block++) {
        uint32_t pairs[4];
        if (TRANSPOSED)
            load_matrices_transposed(pairs, rows + block * 16 * ROW_VECTORS);
        else
            load_matrices(pairs, rows + matrix_index(TILE_ROWS, 0, block));
        UNROLL
        for (int32_t i = 0; i < 8; i++)
            scores[8 * block + i] =
                fmaf(scores[8 * block + i], factor, unpack_element(pairs[i / 2], i % 2));
    }
#endif
}

DEVICE void add_alibi(float *scores, int32_t row, const Problem *p, const ScoreTile *tile) {
    const Row query = tile->rows[row];
    const float slope =
        load_float(&p->alibi, view_index(&p->alibi, tile->sequence_index, query.head, 0, 0));
    const float distance =
        (float)((int64_t)query.position + tile->sequence->shift - tile->first_key - quad_column());
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        if (row_of(i) == row)
            scores[i] = fmaf(-slope, fabsf(distance - (float)column_of(i)), scores[i]);
}

#if SCORE_FUNCTION
#include "cuda/common/score_function.h"
#else
/* Turns products into logits: the scale, the softcap, the bias and ALiBi, in that order. The
 * softcap's slope goes into `gradients`, unless that is NULL. */
DEVICE void apply_score_mods(float *scores, float *gradients, const Problem *p,
                             const Scaling *scaling, const ScoreTile *tile) {
    float factor = scaling->scale;
    if (ALL_MODS && scaling->softcap != 0) {
        squash_scores(scores, factor);
        factor = scaling->softcap;
        UNROLL
        for (int32_t i = 0; gradients && i < SCORE_COUNT; i++)
            gradients[i] *= fmaf(-scores[i], scores[i], 1);
    }
    if (tile->is_bias_staged) {
        add_staged_bias(scores, factor, tile->staged_bias);
    } else if (tile->biased) {
        UNROLL
        for (int32_t row = 0; row < 2; row++)
            add_bias(scores, row, factor, p, tile->sequence, tile->rows[row], tile->first_key);
    } else {
        scale_scores(scores, factor);
    }
    if (!ALL_MODS || !p->alibi.dtype || tile->first_key >= tile->sequence->k_len) return;
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        add_alibi(scores, row, p, tile);
}
#endif

DEVICE uint32_t stream_of(const Problem *p, const Sequence *s, Row query) {
    return dropout_stream(p, s->q_batch, query.head, s->q_start + query.position);
}

/* `first_column` is the tile's, in the whole of k. */
DEVICE void drop_row(float *weights, int32_t row, const Problem *p, uint32_t stream,
                     uint32_t first_column) {
    UNROLL
    for (int32_t i = 2 * row; i < SCORE_COUNT; i += i % 2 * 2 + 1)
        if (is_dropped(p, stream, first_column + quad_column() + column_of(i))) weights[i] = 0;
}

DEVICE void apply_dropout(float *weights, const Problem *p, const ScoreTile *tile) {
    const Sequence *s = tile->sequence;
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        drop_row(weights, row, p, stream_of(p, s, tile->rows[row]),
                 (uint32_t)s->k_start + tile->first_key);
}
